//! The directories of trees, each decoded once, within one budget for all trees.

use std::sync::Arc;

use super::Cache;
use super::reading::missing;
use super::recent::Recent;
use crate::digest::Digest;
use crate::error::Result;
use crate::id::Id;
use crate::tree::{self, Directory, SMALL_MESSAGE};

/// Weighed in bytes. The largest directory that a tree may have fits.
pub(super) type Decoded = Recent<Arc<Directory>, { 128 << 20 }, 0>;

/// What a directory costs in the table, apart from its own weight.
const OVERHEAD: usize = 192;

impl Cache {
    /// The directory, if it is in memory, or small, here and sound. It waits for nothing.
    pub(crate) fn directory_at_hand(&self, digest: Digest) -> Result<Option<Arc<Directory>>> {
        if let Some(directory) = self.inner.directories.get(digest) {
            return Ok(Some(directory));
        }
        if self.store.objects.size(digest)?.is_none_or(|size| size > SMALL_MESSAGE) {
            return Ok(None);
        }
        let loaded = tree::load_with(&self.store, digest, |_| Ok(()))?;
        Ok(loaded.map(|(directory, _)| self.keep_directory(digest, directory)))
    }

    pub(crate) fn directory(&self, digest: Digest) -> Result<Arc<Directory>> {
        let _hold = self.store.locks.hold_object(digest)?;
        if self.store.objects.size(digest)?.is_none()
            && self.inner.directories.get(digest).is_none()
        {
            self.fetch_message(digest)?;
        }
        let _turn = self.inner.directories.turn(digest);
        if let Some(directory) = self.inner.directories.get(digest) {
            return Ok(directory);
        }
        let was_here = self.store.objects.size(digest)?.is_some();
        let mut loaded = tree::load(&self.store, digest)?;
        if loaded.is_none() && was_here && self.fetch_message(digest)? {
            loaded = tree::load(&self.store, digest)?;
        }
        let (directory, _) = loaded.ok_or_else(|| missing(Id::Tree(digest)))?;
        Ok(self.keep_directory(digest, directory))
    }

    fn keep_directory(&self, digest: Digest, directory: Directory) -> Arc<Directory> {
        let directory = Arc::new(directory);
        self.inner.directories.put(digest, directory.clone(), directory.weight() + OVERHEAD);
        directory
    }
}
