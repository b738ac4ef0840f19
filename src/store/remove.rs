//! The way out of the store for a valid object, which respects every protection.

use std::fmt;
use std::time::{Duration, SystemTime};

use super::KernelMount;
use super::Store;
use super::areas::Area;
use super::dir::Meta;
use super::events::{Cause, EventKind};
use super::lease::is_open_elsewhere;
use super::locks::{Domain, LockKey, Process};
use super::objects::MAPPABLE_SIZE;
use crate::backoff::Backoff;
use crate::digest::Digest;
use crate::error::Result;
use crate::failpoint;
use crate::id::Name;

/// Why an object has to stay.
#[derive(Clone, Debug)]
pub(crate) enum Protector {
    Hold(Option<Process>),
    Mapping,
    Pin(Name),
    Tree(Digest, Process),
    Mount(KernelMount),
    Upload,
}

impl fmt::Display for Protector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Hold(Some(process)) => write!(f, "it is open or held in {process}"),
            Self::Hold(None) => write!(f, "it is open or held"),
            Self::Upload => write!(f, "it waits for upload"),
            Self::Mapping => write!(f, "a process has it mapped or open"),
            Self::Pin(name) => write!(f, "the pin \"{name}\" protects it"),
            Self::Tree(root, process) => write!(f, "it is in trees/{root}, which {process} holds"),
            Self::Mount(KernelMount { root, path, .. }) => {
                write!(f, "it is in trees/{root}, which is mounted at {path:?}")
            }
        }
    }
}

pub(crate) enum Removal {
    Removed,
    Absent,
    Protected(Protector),
    /// It has been used since the remover chose it.
    Used,
}

/// What a last look at the protections found.
pub(crate) enum Look {
    Clear,
    Protected(Protector),
    /// Finding out would take too long to do under a digest's lock.
    Unsure,
}

/// How long a remover waits for a shard while it keeps readers from the object.
const SHARD_TIMEOUT: Duration = Duration::from_millis(50);

impl Store {
    /// Removes an object unless something protects it, or it was used after `last_used`.
    ///
    /// `look` is called under the digest's lock. A protection begins under a hold on the digest, or
    /// is followed by one, so either `look` sees it, or its maker sees the object gone.
    ///
    /// `None` means that something slow stood in the way, and that the caller should try again.
    pub fn remove_object(
        &self,
        digest: Digest,
        cause: Cause,
        last_used: Option<SystemTime>,
        timeout: Duration,
        look: impl Fn() -> Result<Look>,
    ) -> Result<Option<Removal>> {
        let key = LockKey::of(Domain::Object, digest);
        let Some(lock) = self.locks.lock_within(key, timeout)? else {
            return Ok(Some(Removal::Protected(Protector::Hold(self.locks.holder(key)?))));
        };
        let Some(meta) = self.stat_object(digest)? else { return Ok(Some(Removal::Absent)) };
        if last_used.is_some_and(|used| meta.used > used) {
            return Ok(Some(Removal::Used));
        }
        // Before the last look at the protections: whoever holds a tree checks the members that
        // were announced, instead of all of them.
        self.announce_removal(digest);
        let mut backoff = Backoff::new(timeout);
        while self.is_mapped(digest, &meta)? {
            if !backoff.wait() {
                return Ok(Some(Removal::Protected(Protector::Mapping)));
            }
        }
        match look()? {
            Look::Clear => failpoint::reach("remove-checked"),
            Look::Protected(protector) => return Ok(Some(Removal::Protected(protector))),
            Look::Unsure => return Ok(None),
        }

        let area = Area::Objects(digest.shard());
        let Some(mut shard) = self.edit_within(area, SHARD_TIMEOUT)? else {
            drop(lock);
            return self.edit(area).map(|_| None);
        };
        let Some(meta) = shard.remove(digest.to_string().as_ref())? else {
            return Ok(Some(Removal::Absent));
        };
        self.log_event(EventKind::Removed { digest, size: meta.size, cause });
        self.abandon_uploads_of(digest, cause != Cause::Request, "it was removed before its turn");
        Ok(Some(Removal::Removed))
    }

    /// Whether a process has the object's file itself open or mapped.
    pub fn is_mapped(&self, digest: Digest, meta: &Meta) -> Result<bool> {
        if meta.size < MAPPABLE_SIZE {
            return Ok(false);
        }
        Ok(self
            .open_copy(digest)?
            .is_some_and(|copy| is_open_elsewhere(&copy.file).unwrap_or(false)))
    }
}
