//! Evicting one candidate, if it still deserves it.

use std::sync::Arc;
use std::time::Duration;

use super::candidates::{Candidate, Standing, Victim, standing};
use super::protection::Protections;
use crate::error::Result;
use crate::failpoint;
use crate::names::NameKey;
use crate::store::{Cause, Removal, Store, Update};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Outcome {
    Evicted,
    /// Someone else removed it.
    Gone,
    Protected,
    /// It was used or written after it was chosen.
    Spared,
}

/// Waits up to `timeout` for a hold to end.
pub(super) fn evict(
    store: &Arc<Store>,
    protections: &Protections,
    candidate: &Candidate,
    cause: Cause,
    timeout: Duration,
) -> Result<Outcome> {
    failpoint::reach("victim-chosen");
    match &candidate.victim {
        &Victim::Object(digest) => {
            Ok(match protections.remove(store, digest, cause, Some(candidate.used), timeout)? {
                Removal::Removed => Outcome::Evicted,
                Removal::Absent => Outcome::Gone,
                Removal::Protected(_) => Outcome::Protected,
                Removal::Used => Outcome::Spared,
            })
        }
        Victim::Quarantined(name) => {
            Ok(store.discard_quarantined(name)?.map_or(Outcome::Gone, |_| Outcome::Evicted))
        }
        Victim::Name(key) => evict_name(store, key, candidate),
    }
}

fn evict_name(store: &Arc<Store>, key: &NameKey, candidate: &Candidate) -> Result<Outcome> {
    let mut outcome = Outcome::Gone;
    store.update_name(key, None, |_| {
        outcome = match store.last_use_of_name(key)? {
            None => Outcome::Gone,
            Some(used) if used > candidate.used => Outcome::Spared,
            Some(_) if standing(store, key)? == Standing::Needed => Outcome::Spared,
            Some(_) => Outcome::Evicted,
        };
        let discard = Update::Discard("it was evicted before its turn");
        Ok(if outcome == Outcome::Evicted { discard } else { Update::Keep })
    })?;
    Ok(outcome)
}
