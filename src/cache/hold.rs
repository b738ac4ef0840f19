//! A hold, as the cache's users have it.

use std::fmt;
use std::sync::Arc;

use derive_new::new;

use crate::id::Id;
use crate::store::{self, Domain, LockKey, Locks};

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

/// The holds that a mount's worker finds in place when it takes over.
#[derive(new)]
#[new(visibility = "pub(super)")]
pub(crate) struct InheritedHolds {
    locks: Arc<Locks>,
}

impl InheritedHolds {
    /// `id` must have been held when the worker before this one ended.
    pub fn resume(&self, id: Id) -> Hold {
        let domain = if let Id::Tree(_) = id { Domain::Tree } else { Domain::Object };
        Hold { id, _lock: self.locks.resume_hold(LockKey::of(domain, id.digest())) }
    }
}

impl fmt::Debug for Hold {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Hold").field(&self.id).finish()
    }
}
