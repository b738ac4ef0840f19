//! Checking a store as fsck checks a filesystem. It is safe beside running mounts, and changes
//! nothing unless asked to repair.

mod finding;
mod mounts;
mod names;
mod structure;

use std::sync::atomic::{AtomicU64, Ordering};

use finding::{Fault, Findings};
pub use finding::{Finding, VerifyReport};

use crate::digest::Digest;
use crate::error::Result;
use crate::id::Id;
use crate::parallel;
use crate::progress::Progress;
use crate::store::{Area, Health, Store, object_path};

pub(crate) enum Mode<'a> {
    Check,
    /// With a way to get what a pin or a mount has lost.
    Repair(&'a (dyn Fn(Id) -> Result<()> + Sync)),
}

impl Mode<'_> {
    fn restore(&self, id: Id) -> Result<()> {
        match self {
            Self::Repair(restore) => restore(id),
            Self::Check => Ok(()),
        }
    }
}

pub(crate) fn verify(
    store: &Store,
    mode: &Mode<'_>,
    progress: &dyn Progress,
) -> Result<VerifyReport> {
    let findings = Findings::new(store, matches!(mode, Mode::Repair(_)));
    let (objects, bytes) = (AtomicU64::new(0), AtomicU64::new(0));
    progress.expect(store.object_count());
    structure::check(store, &findings)?;

    // A shard at a time is listed, and the threads share its objects.
    let digests = (0..=u8::MAX).flat_map(|shard| match store.list_shard(shard) {
        Ok(digests) => digests.into_iter().map(Ok).collect(),
        Err(error) => vec![Err(error)],
    });
    parallel::for_each(parallel::cores(), digests, |digest| {
        if let Some(size) = check_object(store, digest?, &findings)? {
            objects.fetch_add(1, Ordering::Relaxed);
            bytes.fetch_add(size, Ordering::Relaxed);
        }
        progress.advance();
        Ok(())
    })?;

    names::check(store, mode, &findings)?;
    mounts::check(store, mode, &findings)?;
    if let Mode::Repair(_) = mode {
        store.sweep_leftovers(false)?;
        Area::all().try_for_each(|area| store.recount(area))?;
    }
    let quarantined = store.list_area(Area::Quarantine)?;
    Ok(VerifyReport {
        objects: objects.into_inner(),
        bytes: bytes.into_inner(),
        findings: findings.into_sorted(),
        quarantined: quarantined
            .map(|name| Ok(name?.to_string_lossy().into_owned()))
            .collect::<Result<_>>()?,
    })
}

/// Returns the object's size, unless it has gone.
fn check_object(store: &Store, digest: Digest, findings: &Findings<'_>) -> Result<Option<u64>> {
    let (meta, health) = match store.open_copy(digest) {
        Ok(copy) => {
            (copy.as_ref().map(|copy| copy.meta), copy.map_or(Ok(Health::Valid), |c| c.check()))
        }
        // A stopped remover's lease, or a lack of descriptors, says nothing about the object.
        Err(error) if matches!(error.errno(), Some(libc::EAGAIN | libc::EMFILE | libc::ENFILE)) => {
            return Err(error);
        }
        Err(error) => (store.stat_object(digest)?, Err(error)),
    };
    let Some(meta) = meta else { return Ok(None) };
    let (fault, actual) = match health {
        Ok(Health::Valid) => return Ok(Some(meta.size)),
        Ok(Health::Damaged(actual)) => (Fault::Damaged { actual, size: meta.size }, Some(actual)),
        Err(error) => (Fault::Unreadable(error), None),
    };
    // Also without a repair, no later mount may rely on an earlier hash of this copy.
    if let Err(error) = store.forget_marks() {
        log::warn!("a --kernel mount may still take {digest} for valid: {error}");
    }
    let path = object_path(digest);
    findings.add(&path, &fault, || store.quarantine(digest, &meta, actual));
    Ok(Some(meta.size))
}
