//! The library's face.

use std::fmt;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use super::{Cache, Caller, Condition, Hold, NameWrite, Reader, Size, missing};
use crate::digest::{Blob, Digest};
use crate::error::Result;
use crate::files::{self, Sink, Source, Verified};
use crate::gc::{GcOptions, GcReport};
use crate::id::{Id, Name};
use crate::names::{NameKey, NameKind};
use crate::policy::Policy;
use crate::progress::Progress;
use crate::store::{IfAbsent, Origin, Verify};
use crate::tree::Directory;
use crate::verify::{self, Mode, VerifyReport};

const POLICY: Policy = Policy::COMMAND;

/// An object whose bytes have been checked against its digest. It is held while this exists.
pub struct Object(Reader);

impl Object {
    /// The length in bytes.
    pub fn size(&self) -> u64 {
        self.0.blob.size
    }
}

impl Read for Object {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        // The empty object has no file.
        self.0.file().map_or(Ok(0), |mut file| file.read(buffer))
    }
}

impl Seek for Object {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.0.file().map_or(Ok(0), |mut file| file.seek(to))
    }
}

impl fmt::Debug for Object {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Blob { digest, size } = &self.0.blob;
        f.debug_struct("Object").field("digest", digest).field("size", size).finish()
    }
}

impl Verified for Object {
    fn file(&self) -> Option<&std::fs::File> {
        self.0.file()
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
        let import = self.import(Some(Caller::own()), false)?;
        let blob = import.add(&mut content, None, Origin::File, expected)?;
        import.commit()?;
        self.hold(blob.digest.into())
    }

    /// Publishes the file at `path`, or the directory as a tree, and holds it.
    pub fn put_path(&self, path: impl AsRef<Path>) -> Result<Hold> {
        let path = path.as_ref();
        let import = self.import(Some(Caller::own()), path.is_dir())?;
        let id = files::import_path(&import, path, Default::default(), None, &())?;
        import.commit()?;
        self.hold(id)
    }

    /// Opens an object for reading, from the remote if it is not here.
    pub fn read(&self, digest: Digest) -> Result<Object> {
        let reader = self.open_object(POLICY, digest, Size::Unknown, Verify::Always)?;
        reader.map(Object).ok_or_else(|| {
            self.count_miss();
            missing(digest.into())
        })
    }

    /// Copies an object or a tree to `destination`, where it appears whole or not at all.
    ///
    /// A device, a FIFO or `/dev/stdout` is written to. A tree fills an empty directory in place
    /// if that is a mount point, the working directory or behind a symlink.
    pub fn get(&self, id: Id, destination: impl AsRef<Path>) -> Result<()> {
        match id {
            Id::Object(digest) => files::export_file(self, digest, destination.as_ref()),
            Id::Tree(root) => {
                let _hold = self.hold(id)?;
                let source =
                    files::Refetching { source: self, refetch: &|| self.hold(id).map(drop) };
                files::export_tree(&source, root, destination.as_ref(), &())
            }
        }
    }

    /// Whether all of `id` is here or on the remote. This is not a use, and hashes no file.
    pub fn has(&self, id: Id) -> Result<bool> {
        self.contains(POLICY, id)
    }

    /// Holds `id`, after fetching whatever of it is not here.
    pub fn hold(&self, id: Id) -> Result<Hold> {
        self.obtain(POLICY, id, &())
    }

    /// Protects `id` under `name`: for good, or with `ttl` as a lease.
    pub fn pin(&self, name: &Name, id: Id, ttl: Option<Duration>) -> Result<()> {
        self.set(NameKind::Pin.called(name), id, ttl, Condition::None)
    }

    /// Removes a pin.
    pub fn unpin(&self, name: &Name) -> Result<()> {
        self.remove_name(POLICY, &NameKind::Pin.called(name), Caller::own(), &Default::default())
    }

    /// Points the ref `name` at `id`, which it does not protect.
    pub fn set_ref(&self, name: &Name, id: Id, ttl: Option<Duration>) -> Result<()> {
        self.set(NameKind::Ref.called(name), id, ttl, Condition::None)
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
            NameKind::Ref.called(name),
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
        self.set_name(
            POLICY,
            &NameWrite { ttl, condition, ..NameWrite::new(key, target) },
            Caller::own(),
            &(),
        )
    }

    /// What the ref `name` points at. With a remote, a value from over a minute ago is checked
    /// there first, and used as it is only in an outage.
    pub fn get_ref(&self, name: &Name) -> Result<Option<Id>> {
        let record = self.get_name(POLICY, &NameKind::Ref.called(name))?;
        Ok(record.map(|record| record.target))
    }

    /// Removes a ref from this host.
    pub fn remove_ref(&self, name: &Name) -> Result<()> {
        self.remove_name(POLICY, &NameKind::Ref.called(name), Caller::own(), &Default::default())
    }

    /// Uploads until the queue is empty.
    pub fn push(&self) -> Result<()> {
        self.push_for(Caller::own(), false, &())?;
        self.report_failed_uploads(None)
    }

    /// Evicts down to the limits, least recently used first, and clears what dead writers left.
    pub fn gc(&self, options: &GcOptions) -> Result<GcReport> {
        self.collector.collect(options, &|_, _| {}, &())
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
        let restore = |id| self.hold(id).map(drop);
        verify::verify(
            &self.store,
            &if repair { Mode::Repair(&restore) } else { Mode::Check },
            progress,
        )
    }
}

impl Source for Cache {
    fn open(&self, digest: Digest) -> Result<Box<dyn Verified>> {
        Ok(Box::new(self.read(digest)?))
    }

    fn directory(&self, digest: Digest) -> Result<Arc<Directory>> {
        self.directory_in(POLICY, digest, (digest, None))
    }
}
