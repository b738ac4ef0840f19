//! Objects and trees as wholes, without their bytes: whether one is there, holding it, removing it.

use std::fmt;

use super::{Cache, Size, missing};
use crate::digest::{Blob, Digest};
use crate::error::{ErrorKind, Result, err};
use crate::id::Id;
use crate::policy::Policy;
use crate::progress::Progress;
use crate::store::{self, Domain, LockKey, RemoteItem, Removal};

/// Keeps an object or a tree from every collector, until it is dropped or its process ends.
#[must_use = "a hold ends when it is dropped"]
pub struct Hold {
    id: Id,
    lock: store::Hold,
}

impl Hold {
    /// What is held.
    pub fn id(&self) -> Id {
        self.id
    }

    /// Lets `status` name the process that a mount holds this for.
    pub(crate) fn name_opener(&self, thread: u32) -> Option<store::Opener> {
        self.lock.name_opener(thread)
    }
}

impl fmt::Debug for Hold {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Hold").field(&self.id).finish()
    }
}

fn lock_key(id: Id) -> LockKey {
    LockKey::of(if let Id::Tree(_) = id { Domain::Tree } else { Domain::Object }, id.digest())
}

impl Cache {
    /// Protects whatever of `id` is here or comes here. It does not say that anything is.
    pub(super) fn protect(&self, id: Id) -> Result<Hold> {
        Ok(Hold { id, lock: self.store.locks.hold(lock_key(id))? })
    }

    /// `id` must have been held when the worker before this one ended.
    pub(crate) fn resume_hold(&self, id: Id) -> Hold {
        Hold { id, lock: self.store.locks.resume_hold(lock_key(id)) }
    }

    /// Fails unless `id` is here, or can be read from the remote. Of a tree, that shows for the root alone.
    pub(super) fn require(&self, policy: Policy, id: Id) -> Result<()> {
        match id {
            Id::Object(digest) => self.find(policy, digest)?.map(drop).ok_or_else(|| missing(id)),
            Id::Tree(root) => self.find_tree(policy, root).map(drop),
        }
    }

    /// Whether all of `id` is here or on the remote.
    pub(crate) fn contains(&self, policy: Policy, id: Id) -> Result<bool> {
        is_present(match id {
            Id::Object(_) => self.require(policy, id),
            Id::Tree(root) => self.require_members(policy, root),
        })
    }

    /// Holds `id`, which may stay on the remote.
    pub(crate) fn hold_available(&self, policy: Policy, id: Id) -> Result<Hold> {
        let hold = self.protect(id)?;
        self.require(policy, id).map(|()| hold)
    }

    /// Holds `id`, with all of it here. That counts as a use.
    pub(crate) fn obtain(&self, policy: Policy, id: Id, progress: &dyn Progress) -> Result<Hold> {
        let hold = self.protect(id)?;
        match id {
            Id::Tree(root) => self.fetch_tree(policy, root, root, progress)?,
            Id::Object(digest) if self.fetch(policy, digest, Size::Unknown)? => {
                self.store.record_use(digest)
            }
            Id::Object(digest) => {
                let (root, size) = self.pin_within(digest)?.ok_or_else(|| missing(id))?;
                self.fetch_files(policy, root, &[Blob { digest, size }], false, progress)?;
            }
        }
        Ok(hold)
    }

    /// Evicts the local copy of an object, unless it is [`Busy`](crate::ErrorKind::Busy).
    pub fn remove(&self, digest: Digest) -> Result<()> {
        if digest == Digest::EMPTY {
            return Err(err!(Denied, "the empty object always exists, and cannot be removed"));
        }
        let removal = self.collector.remove(digest)?;
        if let Removal::Protected(protector) = removal {
            return Err(err!(Busy, "{digest} is busy: {protector}"));
        }
        // Or `tar`, which unlinks until the name is gone, would find it on the remote for ever.
        self.store.note_absence(RemoteItem::Object(digest));
        if let Removal::Removed = removal { Ok(()) } else { Err(missing(digest.into())) }
    }

    /// As [`Self::remove`], for one who may have found the object on the remote, and for a moment
    /// will not.
    pub(crate) fn unlink(&self, digest: Digest) -> Result<()> {
        match self.remove(digest) {
            Err(error) if error.kind() == ErrorKind::Missing && self.has_remote() => Ok(()),
            removed => removed,
        }
    }
}

/// Turns the errors that mean "no such thing" into `false`.
pub(super) fn is_present(found: Result<()>) -> Result<bool> {
    match found {
        Err(error) if error.is_absence() => Ok(false),
        found => found.map(|()| true),
    }
}
