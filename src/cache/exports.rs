//! Getting a tree ready for the kernel, which will read the store's files with no check of its own.

use std::collections::HashSet;
use std::fs::File;
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::Arc;

use derive_new::new;

use super::checks::{Checks, Rigour};
use super::{Directories, Hold, Trees, lost};
use crate::digest::{Blob, Digest};
use crate::error::{Result, err};
use crate::id::Id;
use crate::parallel;
use crate::progress::Progress;
use crate::store::{Anchors, Dir, Mark, Marks, Objects};
use crate::tree::Outline;
use crate::wait::Wait;

#[derive(new)]
#[new(visibility = "pub(super)")]
pub(crate) struct Exports {
    root: Arc<Dir>,
    objects: Arc<Objects>,
    anchors: Arc<Anchors>,
    marks: Arc<Marks>,
    checks: Arc<Checks>,
    trees: Arc<Trees>,
    directories: Arc<Directories>,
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
        let _hold = self.trees.obtain(wait, root, progress)?;
        let load = |digest| self.directories.get(*wait, Some(root), digest);
        let outline = Outline::of(load(root)?, |blob| load(blob.digest))?;
        let mut files =
            Vec::from_iter(outline.files().map(|file| file.blob).filter(|blob| blob.size > 0));
        files.sort_unstable_by_key(|blob| blob.digest);
        files.dedup();
        let damaged = self.check(wait, &files, progress)?;
        if let Some(first) = damaged.first() {
            // They are in quarantine now, and a remote may have them.
            self.trees.doubt(root);
            let _again = self.trees.obtain(wait, root, progress).map_err(|error| {
                match error.is_absence() {
                    true => err!(
                        Missing,
                        "{} has lost its member {} to damage; put it again",
                        Id::Tree(root),
                        first.digest
                    ),
                    false => error,
                }
            })?;
            self.check(wait, &damaged, progress)?
                .first()
                .map_or(Ok(()), |&blob| Err(lost(blob)))?;
        }
        self.anchors.sweep()?;
        Ok(Export { root, outline, anchor: self.anchors.add(wait, root, mount_point)?, _hold })
    }

    /// Hashes those of `files` whose copies have no mark. Gives those that have no sound copy.
    fn check(&self, wait: Wait, files: &[Blob], progress: &dyn Progress) -> Result<Vec<Blob>> {
        let mark_of = self.marks.marker()?;
        let shards = files.chunk_by(|one, other| one.digest.shard() == other.digest.shard());
        let marks = parallel::map(parallel::cores(), shards, |shard| {
            let copies = self.objects.stat_in_shard(shard.iter().map(|blob| blob.digest))?;
            Ok(Vec::from_iter(
                shard
                    .iter()
                    .zip(copies)
                    .map(|(blob, copy)| copy.map(|meta| mark_of(blob.digest, &meta))),
            ))
        })?
        .concat();
        let mut unknown = HashSet::<Mark>::from_iter(marks.iter().flatten().copied());
        self.marks.strike_known(&mut unknown)?;
        let is_known = |mark: &Option<Mark>| mark.is_some_and(|mark| !unknown.contains(&mark));
        let unchecked =
            Vec::from_iter(files.iter().zip(&marks).filter(|it| !is_known(it.1)).map(|it| *it.0));
        if unchecked.is_empty() {
            return Ok(unchecked);
        }

        progress.expect(unchecked.len() as u64);
        let sound = parallel::map(parallel::cores(), &unchecked, |&blob| {
            let copy = self.checks.sound_file(*wait, blob.digest, Rigour::Always)?;
            progress.advance();
            Ok(copy.filter(|copy| copy.blob() == blob).map(|copy| mark_of(blob.digest, &copy.meta)))
        })?;
        let (new, kept) =
            (sound.iter().flatten().copied(), marks.into_iter().filter(is_known).flatten());
        if let Err(error) = self.marks.record(&Vec::from_iter(new), &Vec::from_iter(kept)) {
            log::warn!("the next mount will hash these files again: {error}");
        }
        Ok(unchecked
            .into_iter()
            .zip(sound)
            .filter(|(_, mark)| mark.is_none())
            .map(|it| it.0)
            .collect())
    }

    /// The directory from which [`crate::store::path_in_shard`] leads to each object.
    pub fn objects(&self) -> Result<impl AsFd + Sync + use<>> {
        self.objects.directory()
    }

    /// Up to `len` bytes from the start of a member.
    pub fn head_of(&self, member: Blob, len: usize) -> Result<Vec<u8>> {
        self.objects.open(member.digest)?.ok_or_else(|| lost(member))?.read(0, len)
    }

    /// A file on the store's disk that no other user can reach, not even the store's owner.
    pub fn private_file(&self) -> Result<File> {
        self.root.nameless_file()
    }

    pub fn store_path(&self) -> &Path {
        self.root.path()
    }
}
