//! The ways out of the store: removal, which respects every protection, and quarantine, which
//! respects none.

use std::ffi::{OsStr, OsString};
use std::os::fd::AsRawFd;
use std::time::{Duration, SystemTime};
use std::{fmt, io};

use super::Store;
use super::areas::{Area, Edit};
use super::dir::{Dir, Meta};
use super::events::{Cause, EventKind};
use super::locks::{Domain, LockKey, Process};
use super::objects::MAPPABLE_SIZE;
use super::shared::word_for;
use crate::clock::Backoff;
use crate::digest::Digest;
use crate::error::Result;
use crate::id::Name;
use crate::seam;

/// Why an object has to stay.
#[derive(Clone, Debug)]
pub(crate) enum Protector {
    Hold(Option<Process>),
    Mapping,
    Pin(Name),
    Tree(Digest, Process),
    /// A `put` of a directory that has not reached its root yet.
    Claim(Process),
}

impl fmt::Display for Protector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Hold(Some(process)) => write!(f, "it is open or held in {process}"),
            Self::Hold(None) => write!(f, "it is open or held"),
            Self::Mapping => write!(f, "a process has it mapped or open"),
            Self::Pin(name) => write!(f, "the pin \"{name}\" protects it"),
            Self::Tree(root, process) => write!(f, "it is in trees/{root}, which {process} holds"),
            Self::Claim(process) => write!(f, "it is in a tree that {process} is storing"),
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
const SHARD_PATIENCE: Duration = Duration::from_millis(50);

/// A place in the sequence of removals by all processes.
#[derive(Clone, Copy)]
pub(crate) struct RemovalCursor(u64);

/// An entry of the ring of removals is the top of a digest's prefix, over the low bits of its number.
const NUMBER_MASK: u64 = (1 << 24) - 1;

impl Store {
    /// Removes an object unless something protects it, or it was used after `last_used`.
    ///
    /// `look` is called under the digest's lock. A protection begins under a hold on the digest, or
    /// is followed by one, so either `look` sees it, or its maker sees the object gone.
    ///
    /// `None` means that something slow stood in the way, and that the caller should try again.
    pub fn remove(
        &self,
        digest: Digest,
        cause: Cause,
        last_used: Option<SystemTime>,
        patience: Duration,
        look: impl Fn() -> Result<Look>,
    ) -> Result<Option<Removal>> {
        let key = LockKey::of(Domain::Object, digest);
        let Some(lock) = self.lock_within(key, patience)? else {
            return Ok(Some(Removal::Protected(Protector::Hold(self.holder(key)?))));
        };
        let Some(meta) = self.stat_object(digest)? else { return Ok(Some(Removal::Absent)) };
        if last_used.is_some_and(|used| meta.used > used) {
            return Ok(Some(Removal::Used));
        }
        // Before the last look at the protections: whoever holds a tree checks the members that
        // were announced, instead of all of them.
        self.announce_removal(digest);
        let mut backoff = Backoff::new(patience);
        while self.is_mapped(digest, &meta)? {
            if !backoff.wait() {
                return Ok(Some(Removal::Protected(Protector::Mapping)));
            }
        }
        match look()? {
            Look::Clear => seam::reach("remove-checked"),
            Look::Protected(protector) => return Ok(Some(Removal::Protected(protector))),
            Look::Unsure => return Ok(None),
        }

        let area = Area::Objects(digest.shard());
        let Some(mut shard) = self.try_edit(area, SHARD_PATIENCE)? else {
            drop(lock);
            return self.edit(area).map(|_| None);
        };
        let Some(meta) = shard.remove(digest.to_string().as_ref())? else {
            return Ok(Some(Removal::Absent));
        };
        self.record(EventKind::Removed { digest, size: meta.size, cause });
        self.abandon_uploads_of(digest, cause != Cause::Request, "it was removed before its turn");
        Ok(Some(Removal::Removed))
    }

    /// Whether a process has the object's file itself open or mapped. The kernel grants a write
    /// lease only if none has.
    pub fn is_mapped(&self, digest: Digest, meta: &Meta) -> Result<bool> {
        const F_SETSIG: libc::c_int = 10;
        if meta.size < MAPPABLE_SIZE {
            return Ok(false);
        }
        let Some(copy) = self.open_copy(digest)? else { return Ok(false) };
        let fd = copy.file.as_raw_fd();
        // SAFETY: these commands take integers. The lease ends when the file is closed below. An
        // open in between raises the signal set here, which unlike SIGIO is ignored by default.
        let refused = unsafe {
            libc::fcntl(fd, F_SETSIG, libc::SIGURG) == 0
                && libc::fcntl(fd, libc::F_SETLEASE, libc::F_WRLCK) == -1
        };
        Ok(refused && io::Error::last_os_error().raw_os_error() == Some(libc::EAGAIN))
    }

    /// Moves whatever `seen` describes out of `digest`'s place, unless it has been replaced since.
    pub fn quarantine(&self, digest: Digest, seen: &Meta, actual: Option<Digest>) -> Result<()> {
        seam::reach("damage-found");
        self.quarantine_in(self.edit(Area::Objects(digest.shard()))?, digest, seen, actual)
    }

    pub(super) fn quarantine_in(
        &self,
        mut shard: Edit<'_>,
        digest: Digest,
        seen: &Meta,
        actual: Option<Digest>,
    ) -> Result<()> {
        let name = OsString::from(digest.to_string());
        let Some(meta) = shard.stat(&name)?.filter(|meta| meta.id == seen.id) else {
            return Ok(());
        };
        shard.extract(&meta, |dir| self.set_aside(dir, &name, &meta))?;
        self.announce_removal(digest);
        log::warn!("quarantined a damaged copy of {digest}");
        self.record(EventKind::Quarantined { digest, size: meta.size, actual });
        self.abandon_uploads_of(digest, true, "its only copy was damaged");
        Ok(())
    }

    /// For readers: the damaged copy is a miss to them even if it cannot be moved.
    pub(super) fn quarantine_on_sight(&self, digest: Digest, seen: &Meta, actual: Digest) {
        if let Err(error) = self.quarantine(digest, seen, Some(actual)) {
            log::error!("{digest} is damaged, and cannot be quarantined: {error}");
        }
    }

    /// Moves any entry of the store into `quarantine/`.
    pub fn set_aside(&self, dir: &Dir, name: &OsStr, meta: &Meta) -> Result<()> {
        let stem: String = name.to_string_lossy().chars().filter(char::is_ascii).take(64).collect();
        let new_name = OsString::from(format!("{stem}.{:08x}", fastrand::u32(..)));
        let mut quarantine = self.edit(Area::Quarantine)?;
        quarantine.insert(&new_name, |to| dir.rename(name, to, &new_name).map(|()| *meta))
    }

    /// Deletes a file in `quarantine/`, and says what it was.
    pub fn discard_quarantined(&self, name: &OsStr) -> Result<Option<Meta>> {
        self.edit(Area::Quarantine)?.remove(name)
    }

    fn announce_removal(&self, digest: Digest) {
        let number = self.shared.removal_count.add(1);
        let entry = digest.prefix() & !NUMBER_MASK | number & NUMBER_MASK;
        word_for(&self.shared.removals, number).set(entry);
    }

    pub fn removal_cursor(&self) -> RemovalCursor {
        RemovalCursor(self.shared.removal_count.get())
    }

    /// Whether one of these sorted digests may have been removed from `since` up to `until`.
    /// True as well when the ring no longer tells.
    pub fn may_have_removed(
        &self,
        sorted: &[Digest],
        since: RemovalCursor,
        until: RemovalCursor,
    ) -> bool {
        let count = until.0.wrapping_sub(since.0);
        count > self.shared.removals.len() as u64
            || (0..count).map(|step| since.0.wrapping_add(step)).any(|number| {
                let entry = word_for(&self.shared.removals, number).get();
                let top = entry & !NUMBER_MASK;
                entry & NUMBER_MASK != number & NUMBER_MASK
                    || sorted.binary_search_by_key(&top, |d| d.prefix() & !NUMBER_MASK).is_ok()
            })
    }
}
