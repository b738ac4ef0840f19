//! A hold, as the cache's users have it.

use std::fmt;

use crate::id::Id;
use crate::store;

/// Keeps an object or a tree from every collector, until it is dropped or its process ends.
#[must_use = "a hold ends when it is dropped"]
pub struct Hold {
    pub(super) id: Id,
    pub(super) _lock: store::Hold,
}

impl Hold {
    /// What is held.
    pub fn id(&self) -> Id {
        self.id
    }

    /// Lets `status` name the process that a door holds this for.
    pub(crate) fn name_opener(&self, thread: u32) -> Option<store::Opener> {
        self._lock.name_opener(thread)
    }
}

impl fmt::Debug for Hold {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Hold").field(&self.id).finish()
    }
}
