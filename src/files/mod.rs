//! Copying files and directories into a cache and out of it, whether that is reached directly or
//! through a mount.

mod destination;
mod disk;
mod export;
mod extractor;
mod import;
#[cfg(feature = "cli")]
pub(crate) mod save;
mod scan;
mod sparse;
#[cfg(feature = "cli")]
pub(crate) mod tar;
mod tree_builder;

use std::fs::File;
use std::io::{self, Read};
use std::sync::Arc;

pub(crate) use destination::open_descriptor;
pub(crate) use export::{export_file, export_tree, write_whole};
pub(crate) use import::{TreeOptions, import_file, import_path};

use crate::digest::{Blob, Digest};
use crate::error::Result;
use crate::store::Origin;
use crate::tree::Directory;

/// Takes objects in, in batches. None is sure to be published before [`Sink::commit`].
pub(crate) trait Sink: Sync {
    /// Takes the stored copy of `digest` instead of new bytes, if there is a valid one.
    fn reuse(&self, digest: Digest, origin: Origin) -> Result<bool>;

    /// Takes all of `content`, which is said to have `size` bytes and must hash to `expected`.
    fn add(
        &self,
        content: &mut dyn Read,
        size: Option<u64>,
        origin: Origin,
        expected: Option<Digest>,
    ) -> Result<Blob>;

    /// Whether taking `size` more bytes would evict nothing.
    fn has_space(&self, size: u64) -> bool;

    /// Evicts until `size` more bytes fit. If they cannot be made to, it evicts nothing.
    fn make_space(&self, size: u64) -> Result<()>;

    /// Publishes all that was taken. The last object stays held until the sink is dropped.
    fn commit(&self) -> Result<()>;
}

/// An object's checked bytes, held while this exists.
pub(crate) trait Verified {
    /// The empty object may have none.
    fn file(&self) -> Option<&File>;

    /// Writes the bytes where `destination` stands.
    fn copy_to(&self, destination: &File) -> io::Result<()> {
        self.file().map_or(Ok(()), |file| sparse::copy(file, destination))
    }
}

/// An open file of a mount is checked and held.
impl Verified for File {
    fn file(&self) -> Option<&File> {
        Some(self)
    }
}

/// Gives objects out, verified.
pub(crate) trait Source: Sync {
    fn open(&self, digest: Digest) -> Result<Box<dyn Verified>>;

    fn directory(&self, digest: Digest) -> Result<Arc<Directory>>;
}

/// For the members of a tree. A damaged copy is a miss to `source`, since the remote has it only in the tree's packs.
pub(crate) struct Refetching<'a> {
    pub source: &'a dyn Source,
    pub refetch: &'a (dyn Fn() -> Result<()> + Sync),
}

impl Refetching<'_> {
    fn retry<T>(&self, read: impl Fn() -> Result<T>) -> Result<T> {
        match read() {
            Err(error) if error.is_absence() => (self.refetch)().and_then(|()| read()),
            outcome => outcome,
        }
    }
}

impl Source for Refetching<'_> {
    fn open(&self, digest: Digest) -> Result<Box<dyn Verified>> {
        self.retry(|| self.source.open(digest))
    }

    fn directory(&self, digest: Digest) -> Result<Arc<Directory>> {
        self.retry(|| self.source.directory(digest))
    }
}
