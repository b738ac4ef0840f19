//! Getting a tree ready for the kernel, which will read the store's files with no check of its own.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;

use derive_new::new;

use super::checks::{Checks, Rigour};
use super::{Hold, Trees, lost, missing};
use crate::digest::{Blob, Digest};
use crate::error::Result;
use crate::id::Id;
use crate::progress::Progress;
use crate::store::{Anchors, Dir, Domain, Limits, LockKey, Locks, Marks, Meta, Objects, Uses};
use crate::tree::{self, Kind, Outline};
use crate::wait::Wait;
use crate::{clock, parallel, seam};

#[derive(new)]
#[new(visibility = "pub(super)")]
pub(crate) struct Exports {
    root: Arc<Dir>,
    locks: Arc<Locks>,
    limits: Arc<Limits>,
    objects: Arc<Objects>,
    uses: Arc<Uses>,
    anchors: Arc<Anchors>,
    marks: Arc<Marks>,
    checks: Arc<Checks>,
    trees: Arc<Trees>,
}

/// A tree whose every member is here, checked and held.
pub(crate) struct Export {
    pub root: Digest,
    pub outline: Outline,
    /// The hold lasts for as long as this is open anywhere.
    pub anchor: File,
    _hold: Hold,
}

impl Exports {
    pub fn export(
        &self,
        wait: Wait,
        root: Digest,
        mount_point: &Path,
        progress: &dyn Progress,
    ) -> Result<Export> {
        let _hold = self.trees.protect(*wait, root)?;
        let outline = self
            .check(wait, root, progress)
            .or_else(|_| self.fetch_and_check(wait, root, progress))?;
        self.anchors.sweep()?;
        seam::reach("tree-checked");
        let anchor = self.anchors.add(wait, root, mount_point)?;
        // A collector that has found neither the root nor an anchor for the hold would not look again.
        if !self.objects.has(root)? {
            return Err(missing(Id::Tree(root)));
        }
        Ok(Export { root, outline, anchor, _hold })
    }

    /// A check puts damaged copies in quarantine, so the second round fetches those.
    fn fetch_and_check(
        &self,
        wait: Wait,
        root: Digest,
        progress: &dyn Progress,
    ) -> Result<Outline> {
        let round = || {
            self.trees.doubt(root);
            self.trees.obtain(wait, root, progress).map(|_held| self.check(wait, root, progress))
        };
        round()?.or_else(|_| round()?)
    }

    /// Fails unless every member is here and sound. That counts as a use.
    fn check(&self, wait: Wait, root: Digest, progress: &dyn Progress) -> Result<Outline> {
        let mut directories = HashMap::new();
        let mut load = |digest, size: Option<u64>| {
            if let Entry::Vacant(unread) = directories.entry(digest) {
                let loaded = tree::load(wait, &self.objects, digest)?;
                loaded.map(|(directory, size)| unread.insert((Arc::new(directory), size)));
            }
            let found = directories.get(&digest).filter(|it| size.is_none_or(|size| size == it.1));
            found.map(|it| it.0.clone()).ok_or_else(|| missing(digest.into()))
        };
        let outline = Outline::of(load(root, None)?, |blob| load(blob.digest, Some(blob.size)))?;
        let messages = directories.iter().map(|(&digest, &(_, size))| Blob { digest, size });
        let files = directories.values().flat_map(|(directory, _)| directory.entries()).filter_map(
            |entry| match entry.kind {
                Kind::File { blob, .. } => Some(blob),
                _ => None,
            },
        );
        let mut members =
            Vec::from_iter(messages.chain(files).filter(|&blob| blob != Blob::of(&[])));
        members.sort_unstable_by_key(|blob| (blob.digest, blob.size));
        members.dedup();
        // A removal that has not seen the whole tree held still has its lock.
        let locked = self.locks.locked_keys(Domain::Object)?;
        for member in
            members.iter().filter(|it| locked.contains(&LockKey::of(Domain::Object, it.digest)))
        {
            self.locks.hold_object(*wait, member.digest)?;
        }
        self.check_copies(wait, &members, progress).map(|()| outline)
    }

    /// Hashes those of `members` whose copies have no mark.
    fn check_copies(&self, wait: Wait, members: &[Blob], progress: &dyn Progress) -> Result<()> {
        let mark_of = self.marks.marker()?;
        let mark = |blob: Blob, copy: Option<Meta>| {
            let copy = copy.filter(|meta| meta.size == blob.size);
            copy.map(|meta| mark_of(blob.digest, &meta)).ok_or_else(|| lost(blob))
        };
        let shards = members.chunk_by(|one, other| one.digest.shard() == other.digest.shard());
        let marks = parallel::map(parallel::cores(), shards, |shard| {
            let digests = Vec::from_iter(shard.iter().map(|blob| blob.digest));
            self.uses.write_in_shard(&digests, clock::now());
            let copies = self.objects.stat_in_shard(&digests)?;
            shard
                .iter()
                .zip(copies)
                .map(|(&blob, copy)| mark(blob, copy))
                .collect::<Result<Vec<_>>>()
        })?;
        let mut unknown = HashSet::from_iter(marks.iter().flatten().copied());
        self.marks.strike_known(&mut unknown)?;
        if unknown.is_empty() {
            return Ok(());
        }

        progress.expect(unknown.len() as u64);
        let marked = members.iter().zip(marks.iter().flatten());
        let new = parallel::map(
            parallel::cores(),
            marked.filter(|it| unknown.contains(it.1)),
            |(&blob, _)| {
                let copy = self.checks.sound_file(*wait, blob.digest, Rigour::Always)?;
                progress.advance();
                Ok(mark(blob, copy.map(|copy| copy.meta)))
            },
        )?;
        let new = new.into_iter().collect::<Result<Vec<_>>>()?;
        let kept =
            Vec::from_iter(marks.into_iter().flatten().filter(|mark| !unknown.contains(mark)));
        if let Err(error) = self.marks.record(&new, &kept) {
            log::warn!("the next mount will hash these files again: {error}");
        }
        Ok(())
    }

    /// The directory from which [`crate::store::path_in_shard`] leads to each object.
    pub fn objects(&self) -> Result<impl AsFd + Sync + use<>> {
        self.objects.directory()
    }

    /// Up to `len` bytes from the start of a member.
    pub fn head_of(&self, member: Blob, len: usize) -> Result<Vec<u8>> {
        self.objects.open(member.digest)?.ok_or_else(|| lost(member))?.read(0, len)
    }

    /// A file on the store's disk that no other user can reach, not even the store's owner. With it comes
    /// how large it may grow before the disk has less than half of `min-free`.
    pub fn private_file(&self) -> Result<(File, u64)> {
        let space = self.limits.space()?;
        // A full cache keeps the disk just at that bound, and a small image must still fit.
        Ok((self.root.nameless_file()?, space.free.saturating_sub(space.min_free / 2)))
    }

    pub fn store_path(&self) -> &Path {
        self.root.path()
    }
}
