//! Finding, reading and checking the objects in `cas/`.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::time::Duration;

use super::Dir;
use super::Store;
use super::areas::Area;
use super::dir::{Meta, attempt};
use super::locks::LockKey;
use crate::digest::{Blob, Digest, Hasher};
use crate::error::{Queue, Result};
use crate::wait;

/// From this size on, a mount may hand the kernel the object's file itself. A mapping of such a
/// file outlives its descriptor unseen by the mount, so removers look for one themselves.
pub(crate) const MAPPABLE_SIZE: u64 = 256 << 10;

/// How long a lookup waits to set an empty file aside.
const GLANCE: Duration = Duration::from_millis(20);

/// An open file that lay under `digest`. Whether its bytes are right is another matter.
pub(crate) struct StoredFile {
    pub digest: Digest,
    pub file: File,
    pub meta: Meta,
}

pub(crate) enum Health {
    Valid,
    /// With what the bytes hash to instead.
    Damaged(Digest),
}

/// An object's path, from the store's root.
pub(crate) fn object_path(digest: Digest) -> PathBuf {
    format!("cas/{}", path_in_shard(digest)).into()
}

/// An object's path, from [`Store::objects_dir`].
pub(crate) fn path_in_shard(digest: Digest) -> String {
    format!("{:02x}/{digest}", digest.shard())
}

/// A copy that cannot be read gets quarantined, pinned or not. One error is too little to go on.
fn with_second_try<T>(read: impl Fn() -> Result<T>) -> Result<T> {
    read().or_else(|_| read())
}

impl StoredFile {
    pub fn blob(&self) -> Blob {
        Blob { digest: self.digest, size: self.meta.size }
    }

    pub(super) fn attempt<T>(
        &self,
        verb: &str,
        operation: impl FnOnce(&File) -> std::io::Result<T>,
    ) -> Result<T> {
        attempt(verb, || object_path(self.digest), || operation(&self.file))
    }

    /// Up to `len` bytes at `offset`. A file that has shrunk is an error, never an early end.
    pub fn read(&self, offset: u64, len: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; self.meta.size.saturating_sub(offset).min(len as u64) as usize];
        self.attempt("read", |file| file.read_exact_at(&mut bytes, offset))?;
        Ok(bytes)
    }

    /// Hashes the whole file. Any thread may do that for a small one.
    pub fn check(&self) -> Result<Health> {
        if self.meta.size >= MAPPABLE_SIZE {
            drop(wait::turn(Queue::Check(self.digest.prefix()))?);
        }
        let actual = with_second_try(|| {
            let mut hasher = Hasher::default();
            self.attempt("read", |file| hasher.catch_up(file, self.meta.size))?;
            Ok(hasher.blob())
        })?;
        Ok(if actual == self.blob() { Health::Valid } else { Health::Damaged(actual.digest) })
    }
}

impl Store {
    /// The regular file under `digest`, if there is one.
    pub fn stat_object(&self, digest: Digest) -> Result<Option<Meta>> {
        Ok(self.root.stat(object_path(digest))?.filter(Meta::is_file))
    }

    /// Whether a file lies under `digest`, or needs not.
    pub fn has_object(&self, digest: Digest) -> Result<bool> {
        Ok(digest == Digest::EMPTY || self.stat_object(digest)?.is_some())
    }

    /// The directory of the shards.
    pub fn objects_dir(&self) -> Result<Dir> {
        self.root.require_dir("cas")
    }

    pub fn open_copy(&self, digest: Digest) -> Result<Option<StoredFile>> {
        let opened = with_second_try(|| self.root.open(object_path(digest)))?;
        Ok(opened.map(|(file, meta)| StoredFile { digest, file, meta }))
    }

    /// The object's size if it is here. The empty object always is. Any other that is empty is
    /// damaged, as power loss leaves it.
    pub fn object_size(&self, digest: Digest) -> Result<Option<u64>> {
        if digest == Digest::EMPTY {
            return Ok(Some(0));
        }
        let Some(meta) = self.stat_object(digest)? else { return Ok(None) };
        if meta.size == 0 {
            let _blocking = wait::turn(Queue::Check(digest.prefix()))?;
            // It is a miss in any case, so it is not worth a long wait. The next look tries again.
            if let Ok(Some(shard)) = self.edit_within(Area::Objects(digest.shard()), GLANCE) {
                log_failure(
                    digest,
                    self.quarantine_from(shard, digest, &meta, Some(Digest::EMPTY)),
                );
            }
        }
        Ok(Some(meta.size).filter(|&size| size > 0))
    }

    /// Hashes `copy`, and quarantines it if it is damaged. True if it is valid.
    pub fn verify_copy(&self, copy: &StoredFile) -> Result<bool> {
        match copy.check()? {
            Health::Valid => Ok(true),
            Health::Damaged(actual) => {
                log_failure(copy.digest, self.quarantine(copy.digest, &copy.meta, Some(actual)));
                Ok(false)
            }
        }
    }

    /// The digests that name files in one shard, in order.
    pub fn list_shard(&self, shard: u8) -> Result<Vec<Digest>> {
        let mut digests = Vec::new();
        for name in self.list_area(Area::Objects(shard))? {
            digests.extend(Digest::in_shard(shard, &name?));
        }
        digests.sort_unstable();
        Ok(digests)
    }

    /// The local objects that a lock key stands for: almost always one, or none.
    pub fn objects_with_key(&self, key: LockKey) -> Result<Vec<Digest>> {
        let mut digests = self.list_shard(key.shard())?;
        digests
            .retain(|&digest| LockKey::of(super::Domain::Object, digest).number() == key.number());
        Ok(digests)
    }
}

/// A damaged copy is a miss to its reader even if it cannot be moved.
fn log_failure(digest: Digest, quarantined: Result<()>) {
    if let Err(error) = quarantined {
        log::error!("{digest} is damaged, and cannot be quarantined: {error}");
    }
}
