//! What one command has, until it ends.

use std::collections::HashMap;

use parking_lot::Mutex;

use super::Hold;
use crate::id::Id;
use crate::store::{EventCursor, EventReader, Lock, Opener};

#[derive(Default)]
pub(crate) struct Session {
    /// The command's thread, if the session is in another process.
    thread: u32,
    holds: Mutex<HashMap<Id, (Option<Opener>, Hold)>>,
    /// Those that [`Self::take_new_holds`] has not given yet.
    new_holds: Mutex<Vec<Id>>,
    pub(super) events: Mutex<Option<EventReader>>,
    /// On the key that the command is making.
    pub(super) claim: Mutex<Option<Lock>>,
}

impl Session {
    pub fn for_thread(thread: u32) -> Self {
        Self { thread, ..Self::default() }
    }

    pub(super) fn keep(&self, hold: Hold) {
        let id = hold.id();
        if self.resume_hold(hold) {
            self.new_holds.lock().push(id);
        }
    }

    /// False if the session had one already.
    pub fn resume_hold(&self, hold: Hold) -> bool {
        self.holds.lock().insert(hold.id(), (hold.name_opener(self.thread), hold)).is_none()
    }

    pub fn take_new_holds(&self) -> Vec<Id> {
        std::mem::take(&mut self.new_holds.lock())
    }

    pub fn event_cursor(&self) -> Option<EventCursor> {
        self.events.lock().as_ref().map(EventReader::cursor)
    }
}
