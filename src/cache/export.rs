//! Getting a tree ready for the kernel, which will read the store's files with no check of its own.

use std::collections::HashSet;
use std::fs::File;
use std::path::Path;

use super::read::lost;
use super::{Cache, Hold, missing};
use crate::digest::{Blob, Digest};
use crate::error::Result;
use crate::id::Id;
use crate::policy::Policy;
use crate::progress::Progress;
use crate::store::{Domain, LockKey, Meta, Verify};
use crate::tree::FlatTree;
use crate::{clock, failpoint, parallel};

/// A tree whose every member is here, checked and held.
pub(crate) struct Export {
    pub root: Digest,
    pub flat_tree: FlatTree,
    /// The hold lasts for as long as this is open anywhere.
    pub mount_root: File,
    _hold: Hold,
}

impl Cache {
    pub(crate) fn export(
        &self,
        root: Digest,
        mount_point: &Path,
        progress: &dyn Progress,
    ) -> Result<Export> {
        let _hold = self.protect(Id::Tree(root))?;
        let flat_tree =
            self.check_export(root, progress).or_else(|_| self.fetch_and_check(root, progress))?;
        self.store.sweep_mount_roots()?;
        failpoint::reach("tree-checked");
        let mount_root = self.store.add_mount_root(root, mount_point)?;
        // A collector that has found neither the root nor a mount root for the hold would not look again.
        if !self.store.has_object(root)? {
            return Err(missing(Id::Tree(root)));
        }
        Ok(Export { root, flat_tree, mount_root, _hold })
    }

    /// A check puts damaged copies in quarantine, so the second round fetches those.
    fn fetch_and_check(&self, root: Digest, progress: &dyn Progress) -> Result<FlatTree> {
        let round = || {
            self.forget_presence(root);
            self.fetch_tree(Policy::COMMAND, root, root, progress)
                .map(|()| self.check_export(root, progress))
        };
        round()?.or_else(|_| round()?)
    }

    /// Fails unless every member is here and valid. That counts as a use.
    fn check_export(&self, root: Digest, progress: &dyn Progress) -> Result<FlatTree> {
        let flat_tree = FlatTree::load(&self.store, root, u64::MAX)?;
        let messages = flat_tree.span(FlatTree::ROOT).map(|folder| flat_tree.blob(folder));
        let files = flat_tree.files().map(|file| file.blob);
        let mut members =
            Vec::from_iter(messages.chain(files).filter(|&blob| blob != Blob::of(&[])));
        members.sort_unstable_by_key(|blob| (blob.digest, blob.size));
        members.dedup();
        // A removal that has not seen the whole tree held still has its lock.
        let locked = self.store.locks.locked_keys(Domain::Object)?;
        for member in
            members.iter().filter(|it| locked.contains(&LockKey::of(Domain::Object, it.digest)))
        {
            self.store.locks.hold_object(member.digest)?;
        }
        self.check_copies(&members, progress).map(|()| flat_tree)
    }

    /// Hashes those of `members` whose copies have no mark.
    fn check_copies(&self, members: &[Blob], progress: &dyn Progress) -> Result<()> {
        let mark_of = self.store.marker()?;
        let mark = |blob: Blob, copy: Option<Meta>| {
            let copy = copy.filter(|meta| meta.size == blob.size);
            copy.map(|meta| mark_of(blob.digest, &meta)).ok_or_else(|| lost(blob))
        };
        let shards = members.chunk_by(|one, other| one.digest.shard() == other.digest.shard());
        let marks = parallel::map(parallel::cores(), shards, |shard| {
            let digests = Vec::from_iter(shard.iter().map(|blob| blob.digest));
            self.store.write_uses(&digests, clock::now());
            let copies = self.store.stat_in_shard(&digests)?;
            shard
                .iter()
                .zip(copies)
                .map(|(&blob, copy)| mark(blob, copy))
                .collect::<Result<Vec<_>>>()
        })?;
        let mut unknown = HashSet::from_iter(marks.iter().flatten().copied());
        self.store.strike_known(&mut unknown)?;
        if unknown.is_empty() {
            return Ok(());
        }

        progress.expect(unknown.len() as u64);
        let marked = members.iter().zip(marks.iter().flatten());
        let new = parallel::map(
            parallel::cores(),
            marked.filter(|it| unknown.contains(it.1)),
            |(&blob, _)| {
                let copy = self.store.open_valid(blob.digest, Verify::Always)?;
                progress.advance();
                Ok(mark(blob, copy.map(|copy| copy.meta)))
            },
        )?;
        let new = new.into_iter().collect::<Result<Vec<_>>>()?;
        let kept =
            Vec::from_iter(marks.into_iter().flatten().filter(|mark| !unknown.contains(mark)));
        if let Err(error) = self.store.record_marks(&new, &kept) {
            log::warn!("the next mount will hash these files again: {error}");
        }
        Ok(())
    }

    /// Up to `len` bytes from the start of a member.
    pub(crate) fn head_of(&self, member: Blob, len: usize) -> Result<Vec<u8>> {
        self.store.open_copy(member.digest)?.ok_or_else(|| lost(member))?.read(0, len)
    }

    /// A file on the store's disk that no other user can reach, not even the store's owner. With it comes
    /// how large it may grow before the disk has less than half of `min-free`.
    pub(crate) fn private_file(&self) -> Result<(File, u64)> {
        let space = self.store.space()?;
        // A full cache keeps the disk just at that bound, and a small image must still fit.
        Ok((self.store.root.nameless_file()?, space.free.saturating_sub(space.min_free / 2)))
    }
}
