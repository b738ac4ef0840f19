//! What one command has until it ends.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use parking_lot::Mutex;

use super::Hold;
use crate::digest::Digest;
use crate::id::Id;
use crate::store::{EventCursor, EventReader, Lock, Opener, Store, TempRoot};

/// The kernel keeps locks in a list, so each one slows all others. Objects past this many go into a temporary root.
const MAX_LOCKS: usize = 256;

#[derive(Default)]
pub(crate) struct Session {
    /// The command's thread, if the session is in another process.
    thread: u32,
    holds: Mutex<Holds>,
    pub(super) events: Mutex<Option<EventReader>>,
    /// On the key that the command is making.
    pub(super) key_lock: Mutex<Option<Lock>>,
}

#[derive(Default)]
struct Holds {
    locked: HashMap<Id, (Option<Opener>, Hold)>,
    temp_root: Option<(Option<Opener>, TempRoot)>,
    in_temp_root: HashSet<Digest>,
    /// What [`Session::take_new_holds`] has not given yet.
    new: Vec<Id>,
    new_temp_root: Option<u64>,
}

impl Session {
    pub fn for_thread(thread: u32) -> Self {
        Self { thread, ..Self::default() }
    }

    pub(super) fn keep(&self, hold: Hold) {
        let (id, mut holds) = (hold.id(), self.holds.lock());
        let is_in_temp_root =
            matches!(id, Id::Object(digest) if holds.in_temp_root.contains(&digest));
        if !is_in_temp_root
            && holds.locked.insert(id, (hold.name_opener(self.thread), hold)).is_none()
        {
            holds.new.push(id);
        }
    }

    /// Says whether there was one.
    pub(super) fn keep_if(&self, hold: Option<Hold>) -> bool {
        hold.map(|hold| self.keep(hold)).is_some()
    }

    /// Moves the new holds on objects into a temporary root, if there are many. On a full disk they stay locks.
    pub(super) fn gather(&self, store: &Arc<Store>) {
        let Holds { locked, temp_root, in_temp_root, new, new_temp_root } = &mut *self.holds.lock();
        let is_object = |id: &Id| matches!(id, Id::Object(_));
        if locked.len() <= MAX_LOCKS || !new.iter().any(is_object) {
            return;
        }
        if temp_root.is_none() {
            *temp_root = store
                .begin_temp_root()
                .ok()
                .map(|temp_root| (temp_root.name_opener(self.thread), temp_root));
            *new_temp_root = temp_root.as_ref().map(|(_, temp_root)| temp_root.number());
        }
        let digests = new.iter().filter(|id| is_object(id)).map(|id| id.digest());
        if temp_root.as_mut().is_some_and(|(_, temp_root)| temp_root.extend(digests).is_ok()) {
            for id in new.extract_if(.., |id| is_object(id)) {
                in_temp_root.insert(id.digest());
                locked.remove(&id);
            }
        }
    }

    pub fn resume_hold(&self, hold: Hold) {
        self.holds.lock().locked.insert(hold.id(), (hold.name_opener(self.thread), hold));
    }

    pub fn resume_temp_root(&self, temp_root: TempRoot) {
        self.holds.lock().temp_root = Some((temp_root.name_opener(self.thread), temp_root));
    }

    /// With the number of the temporary root, if that is new.
    pub fn take_new_holds(&self) -> (Vec<Id>, Option<u64>) {
        let mut holds = self.holds.lock();
        (std::mem::take(&mut holds.new), holds.new_temp_root.take())
    }

    pub fn resume_events(&self, reader: EventReader) {
        *self.events.lock() = Some(reader);
    }

    pub fn event_cursor(&self) -> Option<EventCursor> {
        self.events.lock().as_ref().map(EventReader::cursor)
    }
}
