//! Hashing a stored copy before the first of its bytes is served.

use std::sync::Arc;

use derive_new::new;

use super::recent::Recent;
use super::turns::Turns;
use crate::digest::{Blob, Digest};
use crate::error::{Line, Result};
use crate::seam;
use crate::store::{FileId, Health, MAPPABLE_SIZE, Meta, Objects, Settings, StoredFile};
use crate::wait::Budget;

/// Whether `verify-reads = false` may spare a check.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Rigour {
    AsSet,
    Always,
}

#[derive(new)]
pub(super) struct Checks {
    settings: Arc<Settings>,
    objects: Arc<Objects>,
    /// The copies that this process has hashed or written. Each entry records which copy it applies
    /// to, so one that arrives after a removal cannot vouch for whatever lies there next.
    #[new(default)]
    checked: Recent<FileId, 65_536>,
    #[new(default)]
    in_progress: Turns,
}

impl Checks {
    /// Whether the copy that `meta` describes may be served without hashing it first.
    pub fn is_trusted(&self, digest: Digest, meta: &Meta, rigour: Rigour) -> bool {
        self.checked.get(digest) == Some(meta.checked_as())
            || rigour == Rigour::AsSet && meta.size > 0 && !self.settings.get().verify_reads
    }

    pub fn checked_copy(&self, digest: Digest) -> Option<FileId> {
        self.checked.get(digest)
    }

    pub fn trust(&self, digest: Digest, copy: FileId) {
        self.checked.put(digest, copy, 1);
    }

    /// Whether `bytes`, which are all of a checked copy, are still right. If not, the check no longer counts.
    pub fn confirm(&self, digest: Digest, bytes: &[u8]) -> bool {
        let is_right = !self.settings.get().verify_reads || Digest::of(bytes) == digest;
        if !is_right {
            self.checked.forget(digest);
        }
        is_right
    }

    /// All of a small local object, which is read only once even if it has to be hashed. `None` leaves an
    /// absent or damaged one to [`Self::sound_file`].
    pub fn small_and_sound(&self, blob: Blob) -> Result<Option<Vec<u8>>> {
        let Some(file) = self.objects.open(blob.digest)?.filter(|file| file.blob() == blob) else {
            return Ok(None);
        };
        let Ok(bytes) = file.read(0, usize::MAX) else { return Ok(None) };
        if !self.is_trusted(blob.digest, &file.meta, Rigour::AsSet) {
            if Digest::of(&bytes) != blob.digest {
                return Ok(None);
            }
            self.trust_hashed(&file);
        }
        Ok(Some(bytes))
    }

    /// The local copy, if it is sound. A damaged one is quarantined.
    pub fn sound_file(
        &self,
        budget: Budget,
        digest: Digest,
        rigour: Rigour,
    ) -> Result<Option<StoredFile>> {
        let Some(file) = self.objects.open(digest)? else { return Ok(None) };
        let is_trusted = || self.is_trusted(digest, &file.meta, rigour);
        if is_trusted() {
            return Ok(Some(file));
        }
        let mut _turn = None;
        if file.meta.size >= MAPPABLE_SIZE || !matches!(file.check(budget)?, Health::Sound) {
            let wait = budget.turn(Line::Check(digest.prefix()))?;
            _turn = Some(self.in_progress.turn(digest));
            if is_trusted() {
                return Ok(Some(file));
            }
            if !self.objects.vet(wait, &file)? {
                return Ok(None);
            }
        }
        self.trust_hashed(&file);
        Ok(Some(file))
    }

    fn trust_hashed(&self, file: &StoredFile) {
        seam::reach("copy-checked");
        self.trust(file.digest, file.meta.checked_as());
    }
}
