//! Objects and trees as wholes, without their bytes: whether one is there, holding it, removing it.

use std::sync::Arc;

use derive_new::new;

use super::fetch::Fetcher;
use super::trees::Trees;
use super::upstream::Upstream;
use super::{Hold, missing};
use crate::digest::{Blob, Digest};
use crate::error::{ErrorKind, Result, err};
use crate::gc::Collector;
use crate::id::Id;
use crate::progress::Progress;
use crate::store::{
    Areas, Counter, Counters, Limits, Locks, Objects, RemoteItem, Removal, Space, Uses,
};
use crate::wait::{Budget, Wait};

#[derive(new)]
#[new(visibility = "pub(super)")]
pub(crate) struct Catalog {
    locks: Arc<Locks>,
    areas: Arc<Areas>,
    limits: Arc<Limits>,
    objects: Arc<Objects>,
    uses: Arc<Uses>,
    counters: Arc<Counters>,
    collector: Arc<Collector>,
    upstream: Arc<Upstream>,
    fetcher: Arc<Fetcher>,
    trees: Arc<Trees>,
}

impl Catalog {
    /// The object with its size, here or on the remote.
    pub fn find(&self, budget: Budget, digest: Digest) -> Result<Option<Blob>> {
        self.fetcher.blob(budget, digest)
    }

    /// Whether all of `id` is here or on the remote.
    pub fn has(&self, wait: Wait, id: Id) -> Result<bool> {
        match id {
            Id::Tree(root) => is_present(self.trees.require_members(wait, root)),
            Id::Object(digest) => Ok(self.fetcher.size(*wait, digest)?.is_some()),
        }
    }

    /// Holds `id`, with all of it here. That counts as a use.
    pub fn obtain(&self, wait: Wait, id: Id, progress: &dyn Progress) -> Result<Hold> {
        let Id::Object(digest) = id else { return self.trees.obtain(wait, id.digest(), progress) };
        let _lock = self.locks.hold_object(*wait, digest)?;
        if self.objects.size(*wait, digest)?.is_none() && !self.fetcher.fetch(wait, digest, None)? {
            return Err(missing(id));
        }
        self.record_use(digest);
        Ok(Hold { id, _lock })
    }

    /// Holds `id`, which may stay on the remote.
    pub(super) fn hold_available(&self, wait: Wait, id: Id) -> Result<Hold> {
        let Id::Object(digest) = id else { return self.trees.hold(*wait, id.digest()) };
        let _lock = self.locks.hold_object(*wait, digest)?;
        self.fetcher.size(*wait, digest)?.map(|_| Hold { id, _lock }).ok_or_else(|| missing(id))
    }

    /// Evicts the local copy on request.
    pub fn remove(&self, wait: Wait, digest: Digest) -> Result<()> {
        if digest == Digest::EMPTY {
            return Err(err!(Denied, "the empty object always exists, and cannot be removed"));
        }
        let removal = self.collector.remove(wait, digest)?;
        if let Removal::Protected(protector) = removal {
            return Err(err!(Busy, "{digest} is busy: {protector}"));
        }
        // Or `tar`, which unlinks until the name is gone, would find it on the remote for ever.
        self.upstream.note_absence(RemoteItem::Object(digest));
        if let Removal::Removed = removal { Ok(()) } else { Err(missing(digest.into())) }
    }

    /// As [`Self::remove`], for one who may have found the object on the remote, and for a moment
    /// will not.
    pub fn unlink(&self, wait: Wait, digest: Digest) -> Result<()> {
        match self.remove(wait, digest) {
            Err(error) if error.kind() == ErrorKind::Missing && self.upstream.is_set() => Ok(()),
            removed => removed,
        }
    }

    /// The digests that name files in one shard, in order.
    pub fn in_shard(&self, _: Wait, shard: u8) -> Result<Vec<Digest>> {
        self.objects.in_shard(shard)
    }

    pub fn record_use(&self, digest: Digest) {
        self.uses.record(digest);
    }

    pub fn count_miss(&self) {
        self.counters.add(Counter::Misses, 1);
    }

    /// How the cache stands against its limits, and how many objects it has.
    pub fn space(&self) -> Result<(Space, u64)> {
        Ok((self.limits.space()?, self.areas.object_count()))
    }
}

/// Turns the errors that mean "no such thing" into `false`.
pub(super) fn is_present(found: Result<()>) -> Result<bool> {
    match found {
        Err(error) if error.is_absence() => Ok(false),
        found => found.map(|()| true),
    }
}
