//! Hashing a stored copy before the first of its bytes is served.

use super::{FileId, Health, MAPPABLE_SIZE, Meta, Store, StoredFile};
use crate::digest::{Blob, Digest};
use crate::error::{Queue, Result};
use crate::recent::Recent;
use crate::single_flight::SingleFlight;
use crate::{failpoint, wait};

/// Whether `verify-reads = false` may spare a check.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Verify {
    AsSet,
    Always,
}

#[derive(Default)]
pub(super) struct Verified {
    /// The copies that this process has hashed or written. Each entry records which copy it applies
    /// to, so one that arrives after a removal cannot vouch for whatever lies there next.
    copies: Recent<FileId, 65_536>,
    in_progress: SingleFlight,
}

impl Store {
    /// Whether the copy that `meta` describes may be served without hashing it first.
    pub fn is_trusted(&self, digest: Digest, meta: &Meta, verify: Verify) -> bool {
        self.verified.copies.get(digest) == Some(meta.checked_as())
            || verify == Verify::AsSet && meta.size > 0 && !self.config().verify_reads
    }

    pub fn checked_copy(&self, digest: Digest) -> Option<FileId> {
        self.verified.copies.get(digest)
    }

    pub fn trust(&self, digest: Digest, copy: FileId) {
        self.verified.copies.put(digest, copy, 1);
    }

    /// Whether `bytes`, which are all of a checked copy, are still right. If not, the check no longer counts.
    pub fn confirm(&self, digest: Digest, bytes: &[u8]) -> bool {
        let is_right = !self.config().verify_reads || Digest::of(bytes) == digest;
        if !is_right {
            self.verified.copies.forget(digest);
        }
        is_right
    }

    /// All of a small local object, which is read only once even if it has to be hashed. `None` leaves an
    /// absent or damaged one to [`Self::open_valid`].
    pub fn read_valid(&self, blob: Blob, verify: Verify) -> Result<Option<Vec<u8>>> {
        let Some(file) = self.open_copy(blob.digest)?.filter(|file| file.blob() == blob) else {
            return Ok(None);
        };
        let Ok(bytes) = file.read(0, usize::MAX) else { return Ok(None) };
        if !self.is_trusted(blob.digest, &file.meta, verify) {
            if Digest::of(&bytes) != blob.digest {
                return Ok(None);
            }
            self.trust_hashed(&file);
        }
        Ok(Some(bytes))
    }

    /// The local copy, if it is valid. A damaged one is quarantined.
    pub fn open_valid(&self, digest: Digest, verify: Verify) -> Result<Option<StoredFile>> {
        let Some(file) = self.open_copy(digest)? else { return Ok(None) };
        let is_trusted = || self.is_trusted(digest, &file.meta, verify);
        if is_trusted() {
            return Ok(Some(file));
        }
        let mut _flight = None;
        if file.meta.size >= MAPPABLE_SIZE || !matches!(file.check()?, Health::Valid) {
            let _blocking = wait::turn(Queue::Check(digest.prefix()))?;
            _flight = Some(self.verified.in_progress.enter(digest));
            if is_trusted() {
                return Ok(Some(file));
            }
            if !self.verify_copy(&file)? {
                return Ok(None);
            }
        }
        self.trust_hashed(&file);
        Ok(Some(file))
    }

    fn trust_hashed(&self, file: &StoredFile) {
        failpoint::reach("copy-checked");
        self.trust(file.digest, file.meta.checked_as());
    }
}
