//! Evicting one candidate, if it still deserves it.

use std::time::Duration;

use super::candidates::{Candidate, Standing, Victim, standing};
use super::protection::Protections;
use crate::error::Result;
use crate::namespace::NameKey;
use crate::seam;
use crate::store::{Cause, Removal, Store};
use crate::wait::Wait;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Outcome {
    Evicted,
    /// Someone else removed it.
    Gone,
    Protected,
    /// It was used or written after it was chosen.
    Spared,
}

/// Waits up to `patience` for a hold to end.
pub(super) fn evict(
    wait: Wait,
    store: &Store,
    protections: &Protections,
    candidate: &Candidate,
    cause: Cause,
    patience: Duration,
) -> Result<Outcome> {
    seam::reach("victim-chosen");
    match &candidate.victim {
        &Victim::Object(digest) => Ok(
            match protections.remove(wait, store, digest, cause, Some(candidate.used), patience)? {
                Removal::Removed => Outcome::Evicted,
                Removal::Absent => Outcome::Gone,
                Removal::Protected(_) => Outcome::Protected,
                Removal::Used => Outcome::Spared,
            },
        ),
        Victim::Quarantined(name) => {
            Ok(store.quarantine.discard(wait, name)?.map_or(Outcome::Gone, |_| Outcome::Evicted))
        }
        Victim::Name(key) => evict_name(wait, store, key, candidate),
    }
}

fn evict_name(wait: Wait, store: &Store, key: &NameKey, candidate: &Candidate) -> Result<Outcome> {
    let version = store.names.version(key);
    let Some(used) = store.names.last_use(key)? else { return Ok(Outcome::Gone) };
    if used > candidate.used || standing(store, key)? == Standing::Needed {
        return Ok(Outcome::Spared);
    }
    let is_gone = store.names.discard(wait, key, version, "it was evicted before its turn")?;
    Ok(if is_gone { Outcome::Evicted } else { Outcome::Spared })
}
