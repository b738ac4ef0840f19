//! Getting a tree ready for the kernel, which will read the store's files with no check of its own.

use std::collections::HashSet;
use std::ffi::OsString;
use std::fs::File;
use std::path::Path;
use std::time::Duration;

use parking_lot::Mutex;

use super::read::lost;
use super::{Cache, Hold, Import, missing};
use crate::digest::{Blob, Digest};
use crate::error::Result;
use crate::files::Sink;
use crate::id::Id;
use crate::pack::{self, Packed, Unpacked};
use crate::policy::Policy;
use crate::progress::Progress;
use crate::store::{BLOCK, Meta, Origin, TempRoot, Verify};
use crate::tree::FlatTree;
use crate::{clock, failpoint, parallel};

/// A volume may be mounted many times a minute, and writing a use for each member would take most of its time.
const USE_LASTS: Duration = Duration::from_secs(600);

/// A tree whose every member is here, checked and held.
pub(crate) struct Export {
    pub flat_tree: FlatTree,
    /// The hold lasts for as long as this is open anywhere.
    pub mount_root: File,
    pub name: OsString,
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
        self.export_unpacked(flat_tree, mount_point)
    }

    /// For a tree that the caller has checked, and holds.
    pub(crate) fn export_unpacked(
        &self,
        flat_tree: FlatTree,
        mount_point: &Path,
    ) -> Result<Export> {
        let root = flat_tree.blob(FlatTree::ROOT).digest;
        let _hold = self.protect(Id::Tree(root))?;
        failpoint::reach("tree-checked");
        let (name, mount_root) = self.store.add_mount_root(root, mount_point)?;
        // A collector that has found neither the root nor a mount root for the hold would not look again.
        if !self.store.has_object(root)? {
            return Err(missing(Id::Tree(root)));
        }
        Ok(Export { flat_tree, mount_root, name, _hold })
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
        match self
            .check_copies(flat_tree.members(FlatTree::ROOT), Duration::ZERO, progress)?
            .first()
        {
            Some(&member) => Err(lost(member)),
            None => Ok(flat_tree),
        }
    }

    /// Has all members of the folders `tops` here and checked, and holds them. It reads only the packs of those that are not.
    pub(crate) fn unpack_for_export(
        &self,
        packed: Packed<'_>,
        tops: &[usize],
        progress: &dyn Progress,
    ) -> Result<Vec<Hold>> {
        let tree = packed.tree;
        let holds = tops
            .iter()
            .map(|&top| self.protect(Id::Tree(tree.blob(top).digest)))
            .collect::<Result<_>>()?;
        let folders = || tops.iter().flat_map(|&top| tree.span(top));
        let mut imports = Vec::new();
        // Until its messages are here a hold covers nothing. So they come first, and files count only if none was absent.
        loop {
            let mut lacking =
                self.check_copies(folders().map(|it| tree.blob(it)), USE_LASTS, &())?;
            let files = folders().flat_map(|it| tree.files_in(it)).map(|file| file.blob);
            lacking.extend(self.check_copies(files, USE_LASTS, &())?);
            match lacking.first() {
                None => return Ok(holds),
                Some(&member) if imports.len() > 2 => return Err(lost(member)),
                Some(_) => imports.push(self.unpack_members(packed, lacking, progress)?),
            }
        }
    }

    fn unpack_members(
        &self,
        Packed { tree, files, read }: Packed<'_>,
        lacking: Vec<Blob>,
        progress: &dyn Progress,
    ) -> Result<Import> {
        // Or making room would evict them.
        let _packs = self.protect_all(files.iter().map(|pack| pack.digest))?;
        self.check_space(
            lacking
                .iter()
                .fold(0, |sum: u64, it| sum.saturating_add(it.size.next_multiple_of(BLOCK))),
        )?;
        progress.expect(lacking.len() as u64);
        let (import, lacking) =
            (self.import(None, true)?, Mutex::new(HashSet::<Blob>::from_iter(lacking)));
        let take = |blob: &Blob| lacking.lock().remove(blob).then(|| progress.advance()).is_some();
        let folders =
            Vec::from_iter(tree.span(FlatTree::ROOT).rev().filter(|&it| take(&tree.blob(it))));
        parallel::for_each(parallel::cores(), folders, |folder| {
            let Blob { digest, size } = tree.blob(folder);
            import
                .add(&mut tree.directory(folder).message(), Some(size), Origin::Part, Some(digest))
                .map(drop)
        })?;
        let ranges = pack::pack_ranges(files, tree.files().map(|file| (file.blob, ())))?;
        parallel::for_each(parallel::cores(), ranges, |range| {
            let files = range.files.iter().map(|&(file, ())| file);
            let (wanted, unpacked) =
                (files.clone().filter(take).collect(), Unpacked::new(range.packs, read));
            self.unpack_files((&import, Origin::Part), files, unpacked, wanted)
        })?;
        import.commit().map(|()| import)
    }

    fn protect_all(&self, digests: impl Iterator<Item = Digest>) -> Result<TempRoot> {
        let mut temp_root = self.with_space(0, || self.store.begin_temp_root())?;
        temp_root.extend(digests).map(|()| temp_root)
    }

    /// Protects `blobs` for as long as the temporary root lasts, and gives those that are absent or damaged.
    pub(crate) fn keep_checked(&self, blobs: &[Blob]) -> Result<(TempRoot, HashSet<Blob>)> {
        let temp_root = self.protect_all(blobs.iter().map(|blob| blob.digest))?;
        let lacking = self.check_copies(blobs.iter().copied(), Duration::ZERO, &())?;
        Ok((temp_root, HashSet::from_iter(lacking)))
    }

    /// Gives those of `members` that are absent or damaged. It hashes the copies that have no mark, and records a use of
    /// those that were last used over `use_lasts` ago.
    fn check_copies(
        &self,
        members: impl Iterator<Item = Blob>,
        use_lasts: Duration,
        progress: &dyn Progress,
    ) -> Result<Vec<Blob>> {
        let mut members =
            Vec::from_iter(members.filter(|blob| blob.digest != Digest::EMPTY || blob.size > 0));
        members.sort_unstable_by_key(|blob| (blob.digest, blob.size));
        members.dedup();
        self.await_removals(members.iter().map(|it| it.digest))?;
        let mark_of = self.store.marker()?;
        let mark = |blob: Blob, copy: Option<Meta>| {
            copy.filter(|meta| meta.size == blob.size).map(|meta| mark_of(blob.digest, &meta))
        };
        let shards = members.chunk_by(|one, other| one.digest.shard() == other.digest.shard());
        let marks = parallel::map(parallel::cores(), shards, |shard| {
            let digests = Vec::from_iter(shard.iter().map(|blob| blob.digest));
            let copies = self.store.use_in_shard(&digests, use_lasts)?;
            // The store dates a copy itself when it publishes or uses it. So these times are those of someone's write.
            let is_written =
                |copy: &Meta| clock::since_epoch(copy.used).as_nanos() == copy.changed.into();
            let unmarked = |copy: Meta| {
                if is_written(&copy) {
                    Meta { id: copy.id.as_of(copy.changed), ..copy }
                } else {
                    copy
                }
            };
            Ok(Vec::from_iter(
                shard.iter().zip(copies).map(|(&blob, copy)| mark(blob, copy.map(unmarked))),
            ))
        })?
        .concat();
        let mut unknown = HashSet::from_iter(marks.iter().flatten().copied());
        self.store.strike_known(&mut unknown)?;

        progress.expect(unknown.len() as u64);
        let doubtful = members
            .iter()
            .zip(&marks)
            .filter(|(_, mark)| mark.is_none_or(|it| unknown.contains(&it)));
        let checked =
            parallel::map(parallel::cores(), Vec::from_iter(doubtful), |(&blob, found)| {
                let copy = found
                    .map(|_| self.store.open_valid(blob.digest, Verify::Always))
                    .transpose()?
                    .flatten();
                progress.advance();
                Ok((blob, mark(blob, copy.map(|copy| copy.meta))))
            })?;
        let new = Vec::from_iter(checked.iter().filter_map(|&(_, mark)| mark));
        let kept =
            || Vec::from_iter(marks.into_iter().flatten().filter(|mark| !unknown.contains(mark)));
        if !new.is_empty()
            && let Err(error) = self.store.record_marks(&new, &kept())
        {
            log::warn!("the next mount will hash these files again: {error}");
        }
        Ok(checked.into_iter().filter(|(_, mark)| mark.is_none()).map(|(blob, _)| blob).collect())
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
