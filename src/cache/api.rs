//! The library's face.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use super::Cache;
use super::fetch::Asker;
use super::names::{Condition, NameWrite};
use super::reading::missing;
use crate::digest::Digest;
use crate::error::Result;
use crate::gc::{GcOptions, GcReport};
use crate::id::{Id, Name};
use crate::namespace::{NameKey, Namespace};
use crate::progress::Progress;
use crate::store::{self, IfAbsent, Origin};
use crate::transfer::{self, Sink, Source, Verified};
use crate::tree::Directory;
use crate::verify::{self, Mode, VerifyReport};

/// Keeps an object or a tree from every collector, until it is dropped or its process ends.
#[must_use = "a hold ends when it is dropped"]
pub struct Hold {
    id: Id,
    _hold: store::Hold,
}

impl Hold {
    /// What is held.
    pub fn id(&self) -> Id {
        self.id
    }
}

/// An object whose bytes have been checked against its digest. It is held while this exists.
pub struct Object {
    /// The empty object has no file.
    file: Option<File>,
    size: u64,
    _hold: store::Hold,
}

impl Object {
    /// The length in bytes.
    pub fn size(&self) -> u64 {
        self.size
    }
}

impl Read for Object {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.file.as_mut().map_or(Ok(0), |file| file.read(buffer))
    }
}

impl Seek for Object {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.file.as_mut().map_or(Ok(0), |file| file.seek(to))
    }
}

impl Cache {
    /// Opens the store at `path`.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::at(path.as_ref(), IfAbsent::Fail)
    }

    /// Opens the store at `path`, and makes one if that directory is empty or absent.
    pub fn open_or_create(path: impl AsRef<Path>) -> Result<Self> {
        Self::at(path.as_ref(), IfAbsent::Create)
    }

    /// Publishes all that `content` has, and holds it. With `expected`, other bytes are an error of
    /// the kind [`Mismatch`](crate::ErrorKind::Mismatch), and publish nothing.
    pub fn put(&self, mut content: impl Read, expected: Option<Digest>) -> Result<Hold> {
        let import = self.import(self.own_caller().uid, false)?;
        let blob = import.add(&mut content, None, Origin::File, expected)?;
        import.commit()?;
        self.hold(blob.digest.into())
    }

    /// Publishes the file at `path`, or the directory as a tree, and holds it.
    pub fn put_path(&self, path: impl AsRef<Path>) -> Result<Hold> {
        let path = path.as_ref();
        let import = self.import(self.own_caller().uid, path.is_dir())?;
        let id = transfer::import_path(&import, path, None, &())?;
        import.commit()?;
        self.hold(id)
    }

    /// Opens an object for reading, from the remote if it is not here.
    pub fn read(&self, digest: Digest) -> Result<Object> {
        let _hold = self.store.locks.hold_object(digest)?;
        if digest == Digest::EMPTY {
            return Ok(Object { file: None, size: 0, _hold });
        }
        let Some(copy) = self.obtain_copy(digest, None, true)? else {
            self.count_miss();
            return Err(missing(digest.into()));
        };
        self.store.uses.record(digest);
        self.count_hit(copy.meta.size);
        Ok(Object { size: copy.meta.size, file: Some(copy.file), _hold })
    }

    /// Copies an object or a tree to `destination`, where it appears whole or not at all.
    ///
    /// A device, a FIFO or `/dev/stdout` is written to. A tree fills an empty directory in place
    /// if that is a mount point, the working directory or behind a symlink.
    pub fn get(&self, id: Id, destination: impl AsRef<Path>) -> Result<()> {
        match id {
            Id::Object(digest) => transfer::export_file(self, digest, destination.as_ref()),
            Id::Tree(root) => {
                let _hold = self.hold(id)?;
                transfer::export_tree(self, root, destination.as_ref(), &())
            }
        }
    }

    /// Whether all of `id` is here or on the remote. This is not a use, and hashes no file.
    pub fn has(&self, id: Id) -> Result<bool> {
        self.has_id(id, false)
    }

    /// Holds `id`, after fetching whatever of it is not here.
    pub fn hold(&self, id: Id) -> Result<Hold> {
        Ok(Hold { id, _hold: self.obtain(id, &())? })
    }

    /// Evicts the local copy of an object, unless it is [`Busy`](crate::ErrorKind::Busy).
    pub fn remove(&self, digest: Digest) -> Result<()> {
        self.remove_object(digest)
    }

    /// Protects `id` under `name`: for good, or with `ttl` as a lease.
    pub fn pin(&self, name: &Name, id: Id, ttl: Option<Duration>) -> Result<()> {
        self.set(NameKey::new(Namespace::PINS, name.clone()), id, ttl, Condition::None)
    }

    /// Removes a pin.
    pub fn unpin(&self, name: &Name) -> Result<()> {
        self.remove_name(&NameKey::new(Namespace::PINS, name.clone()), self.own_caller())
    }

    /// Points the ref `name` at `id`, which it does not protect.
    pub fn set_ref(&self, name: &Name, id: Id, ttl: Option<Duration>) -> Result<()> {
        self.set(NameKey::new(Namespace::REFS, name.clone()), id, ttl, Condition::None)
    }

    /// As [`Self::set_ref`], if the ref is `current` now, or with `None` if it is absent. Otherwise
    /// the error is a [`Conflict`](crate::ErrorKind::Conflict).
    pub fn swap_ref(
        &self,
        name: &Name,
        current: Option<Id>,
        id: Id,
        ttl: Option<Duration>,
    ) -> Result<()> {
        self.set(
            NameKey::new(Namespace::REFS, name.clone()),
            id,
            ttl,
            current.map_or(Condition::Absent, Condition::Is),
        )
    }

    fn set(
        &self,
        key: NameKey,
        target: Id,
        ttl: Option<Duration>,
        condition: Condition,
    ) -> Result<()> {
        self.write_name(&NameWrite { key, target, ttl, condition }, self.own_caller(), &())
    }

    /// What the ref `name` points at. With a remote, a value from over a minute ago is refreshed
    /// for the next call.
    pub fn get_ref(&self, name: &Name) -> Result<Option<Id>> {
        let record = self.resolve(&NameKey::new(Namespace::REFS, name.clone()), Asker::Command)?;
        self.refresh_names();
        Ok(record.map(|record| record.target))
    }

    /// Removes a ref from this host.
    pub fn remove_ref(&self, name: &Name) -> Result<()> {
        self.remove_name(&NameKey::new(Namespace::REFS, name.clone()), self.own_caller())
    }

    /// Uploads until the queue is empty.
    pub fn push(&self) -> Result<()> {
        self.push_all(&())
    }

    /// Evicts down to the limits, least recently used first, and clears what dead writers left.
    pub fn gc(&self, options: &GcOptions) -> Result<GcReport> {
        self.collector().collect(options, &|_, _| {}, &())
    }

    /// Rehashes every object and checks the store's structure. Changes nothing.
    pub fn verify(&self) -> Result<VerifyReport> {
        self.check(false, &())
    }

    /// As [`Self::verify`], but quarantines what is damaged and fetches what pins have lost.
    pub fn repair(&self) -> Result<VerifyReport> {
        self.check(true, &())
    }

    pub(crate) fn check(&self, repair: bool, progress: &dyn Progress) -> Result<VerifyReport> {
        let restore = |id| self.obtain(id, &()).map(drop);
        verify::verify(
            &self.store,
            &if repair { Mode::Repair(&restore) } else { Mode::Check },
            progress,
        )
    }
}

impl Source for Cache {
    fn open(&self, digest: Digest) -> Result<Verified> {
        let Object { file, _hold, .. } = self.read(digest)?;
        Ok(Verified { file, _hold: Some(_hold) })
    }

    fn directory(&self, digest: Digest) -> Result<Arc<Directory>> {
        Cache::directory(self, digest)
    }
}
