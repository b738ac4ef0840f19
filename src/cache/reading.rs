//! Getting at an object's bytes, which are hashed before the first of them is served.

use super::Cache;
use super::recent::Recent;
use crate::digest::Digest;
use crate::error::{Error, Result, err};
use crate::id::Id;
use crate::seam;
use crate::store::{Counter, FileId, Health, Meta, RemoteItem, Removal, StoredFile};

/// The copies that this process has hashed or written. A mark names the copy, not only the digest,
/// so one that arrives after a removal cannot vouch for whatever lies there next.
pub(super) type Checked = Recent<FileId, 65_536>;

pub(crate) fn missing(id: Id) -> Error {
    err!(Missing, "{id} is not in the cache")
}

impl Cache {
    /// Whether this copy may be served without hashing it first.
    pub(crate) fn is_trusted(&self, digest: Digest, meta: &Meta) -> bool {
        self.inner.checked.get(digest) == Some(meta.checked_as())
            || !self.store.settings.get().verify_reads
    }

    pub(super) fn trust(&self, digest: Digest, copy: FileId) {
        self.inner.checked.put(digest, copy, 1);
    }

    /// The local copy, if it is sound. With `always_hash`, `verify-reads = false` does not count.
    pub(crate) fn local_copy(
        &self,
        digest: Digest,
        always_hash: bool,
    ) -> Result<Option<StoredFile>> {
        self.store.objects.open(digest)?.map_or(Ok(None), |copy| self.checked(copy, always_hash))
    }

    /// `copy`, unless it is damaged, in which case it is quarantined.
    pub(crate) fn checked(
        &self,
        copy: StoredFile,
        always_hash: bool,
    ) -> Result<Option<StoredFile>> {
        let digest = copy.digest;
        let is_checked = || self.inner.checked.get(digest) == Some(copy.meta.checked_as());
        if is_checked()
            || !always_hash && copy.meta.size > 0 && !self.store.settings.get().verify_reads
        {
            return Ok(Some(copy));
        }
        let _turn = self.inner.checked.turn(digest);
        if !is_checked() {
            if !self.store.objects.vet(&copy)? {
                return Ok(None);
            }
            seam::reach("copy-checked");
            self.trust(digest, copy.meta.checked_as());
        }
        Ok(Some(copy))
    }

    /// Hashes `copy` unless it is trusted, and leaves a damaged one where it is. It waits for nothing.
    pub(crate) fn is_sound(&self, copy: &StoredFile) -> Result<bool> {
        if copy.meta.size > 0 && self.is_trusted(copy.digest, &copy.meta) {
            return Ok(true);
        }
        let is_sound = matches!(copy.check()?, Health::Sound);
        if is_sound {
            seam::reach("copy-checked");
            self.trust(copy.digest, copy.meta.checked_as());
        }
        Ok(is_sound)
    }

    /// A sound copy, fetched if need be. The caller holds `digest`, which is not the empty one.
    pub(crate) fn obtain_copy(
        &self,
        digest: Digest,
        size: Option<u64>,
        always_hash: bool,
    ) -> Result<Option<StoredFile>> {
        if let Some(copy) = self.local_copy(digest, always_hash)? {
            return Ok(Some(copy));
        }
        if self.has_remote() {
            self.fetch(digest, size)?;
        }
        // Also without a remote: a damaged copy may just have been replaced by a sound one.
        self.local_copy(digest, always_hash)
    }

    pub(crate) fn count_hit(&self, size: u64) {
        self.store.counters.add(Counter::Hits, 1);
        self.store.counters.add(Counter::HitBytes, size);
    }

    pub(crate) fn count_miss(&self) {
        self.store.counters.add(Counter::Misses, 1);
    }

    /// Evicts the local copy on request.
    pub(crate) fn remove_object(&self, digest: Digest) -> Result<()> {
        if digest == Digest::EMPTY {
            return Err(err!(Denied, "the empty object always exists, and cannot be removed"));
        }
        let removal = self.inner.collector.remove(digest)?;
        if self.has_remote() && !matches!(removal, Removal::Protected(_)) {
            // Or `tar`, which unlinks until the name is gone, would find it on the remote for ever.
            self.store.remote_state.note_absence(RemoteItem::Object(digest));
        }
        match removal {
            Removal::Removed => Ok(()),
            Removal::Absent | Removal::Used => Err(missing(digest.into())),
            Removal::Protected(protector) => Err(err!(Busy, "{digest} is busy: {protector}")),
        }
    }
}
