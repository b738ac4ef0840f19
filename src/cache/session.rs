//! What one command has, until it ends.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use parking_lot::Mutex;

use super::Hold;
use crate::digest::Digest;
use crate::id::Id;
use crate::store::{Claim, Claims, EventCursor, EventReader, Lock, Opener};
use crate::wait::Wait;

/// The kernel keeps locks in a list, so each one slows all others. Objects past this many go into a claim.
const MOST_LOCKS: usize = 256;

#[derive(Default)]
pub(crate) struct Session {
    /// The command's thread, if the session is in another process.
    thread: u32,
    holds: Mutex<Holds>,
    pub(super) events: Mutex<Option<EventReader>>,
    /// On the key that the command is making.
    pub(super) claim: Mutex<Option<Lock>>,
}

#[derive(Default)]
struct Holds {
    locked: HashMap<Id, (Option<Opener>, Hold)>,
    claim: Option<(Option<Opener>, Claim)>,
    claimed: HashSet<Digest>,
    /// What [`Session::take_new_holds`] has not given yet.
    new: Vec<Id>,
    new_claim: Option<u64>,
}

impl Session {
    pub fn for_thread(thread: u32) -> Self {
        Self { thread, ..Self::default() }
    }

    pub(super) fn keep(&self, hold: Hold) {
        let (id, mut holds) = (hold.id(), self.holds.lock());
        let is_claimed = matches!(id, Id::Object(digest) if holds.claimed.contains(&digest));
        if !is_claimed && holds.locked.insert(id, (hold.name_opener(self.thread), hold)).is_none() {
            holds.new.push(id);
        }
    }

    /// Moves the new holds on objects into a claim, if there are many. On a full disk they stay locks.
    pub(super) fn gather(&self, wait: Wait, claims: &Arc<Claims>) {
        let Holds { locked, claim, claimed, new, new_claim } = &mut *self.holds.lock();
        let is_object = |id: &Id| matches!(id, Id::Object(_));
        if locked.len() <= MOST_LOCKS || !new.iter().any(is_object) {
            return;
        }
        if claim.is_none() {
            *claim = claims.begin(wait).ok().map(|claim| (claim.name_opener(self.thread), claim));
            *new_claim = claim.as_ref().map(|(_, claim)| claim.number());
        }
        let digests = new.iter().filter(|id| is_object(id)).map(|id| id.digest());
        if claim.as_mut().is_some_and(|(_, claim)| claim.extend(digests).is_ok()) {
            for id in new.extract_if(.., |id| is_object(id)) {
                claimed.insert(id.digest());
                locked.remove(&id);
            }
        }
    }

    pub fn resume_hold(&self, hold: Hold) {
        self.holds.lock().locked.insert(hold.id(), (hold.name_opener(self.thread), hold));
    }

    pub(super) fn resume_claim(&self, claim: Claim) {
        self.holds.lock().claim = Some((claim.name_opener(self.thread), claim));
    }

    /// With the number of the claim, if that is new.
    pub fn take_new_holds(&self) -> (Vec<Id>, Option<u64>) {
        let mut holds = self.holds.lock();
        (std::mem::take(&mut holds.new), holds.new_claim.take())
    }

    pub fn event_cursor(&self) -> Option<EventCursor> {
        self.events.lock().as_ref().map(EventReader::cursor)
    }
}
