//! The directories of trees, each decoded once, within one budget for all trees.

use std::sync::Arc;

use derive_new::new;

use super::fetch::Fetcher;
use super::missing;
use super::recent::Recent;
use super::turns::Turns;
use super::unpacking::Unpacker;
use super::upstream::Upstream;
use crate::digest::Digest;
use crate::error::{Line, Result};
use crate::id::Id;
use crate::store::{Locks, Objects};
use crate::tree::{self, Directory};
use crate::wait::{Budget, Wait};

/// What a directory costs in the table, apart from its own weight.
const OVERHEAD: usize = 192;

#[derive(new)]
#[new(visibility = "pub(super)")]
pub(crate) struct Directories {
    locks: Arc<Locks>,
    objects: Arc<Objects>,
    upstream: Arc<Upstream>,
    fetcher: Arc<Fetcher>,
    unpacker: Arc<Unpacker>,
    /// Weighed in bytes. The largest directory that a tree may have fits.
    #[new(default)]
    decoded: Recent<Arc<Directory>, { 128 << 20 }, 0>,
    #[new(default)]
    in_progress: Turns,
}

impl Directories {
    /// A directory of the tree at `root`, if that is known. Its parent gives its size.
    pub fn get(
        &self,
        budget: Budget,
        root: Option<Digest>,
        (digest, size): (Digest, Option<u64>),
    ) -> Result<Arc<Directory>> {
        if let Some(directory) = self.decoded.get(digest) {
            return Ok(directory);
        }
        if self.objects.size(budget, digest)?.is_none() && self.upstream.is_set() {
            let wait = budget.remote()?;
            let _hold = self.locks.hold_object(*wait, digest)?;
            root.map_or(Ok(()), |root| self.unpacker.fetch_around(wait, root, digest))?;
            self.fetcher.fetch_message(wait, digest, size)?;
            return self.load(wait, digest);
        }
        let loaded = match budget.turn(Line::Check(digest.prefix())) {
            Ok(wait) => return self.load(wait, digest),
            // A small message that is sound takes no budget.
            Err(need) => tree::load_with(budget, &self.objects, digest, |_| Ok(()))?.ok_or(need)?,
        };
        Ok(self.keep(digest, loaded.0))
    }

    fn load(&self, wait: Wait, digest: Digest) -> Result<Arc<Directory>> {
        let _hold = self.locks.hold_object(*wait, digest)?;
        let _turn = self.in_progress.turn(digest);
        if let Some(directory) = self.decoded.get(digest) {
            return Ok(directory);
        }
        let was_here = self.objects.stat(digest)?.is_some();
        let mut loaded = tree::load(wait, &self.objects, digest)?;
        if loaded.is_none() && was_here && self.fetcher.fetch_message(wait, digest, None)? {
            loaded = tree::load(wait, &self.objects, digest)?;
        }
        Ok(self.keep(digest, loaded.ok_or_else(|| missing(Id::Tree(digest)))?.0))
    }

    fn keep(&self, digest: Digest, directory: Directory) -> Arc<Directory> {
        let directory = Arc::new(directory);
        self.decoded.put(digest, directory.clone(), directory.weight() + OVERHEAD);
        directory
    }
}
