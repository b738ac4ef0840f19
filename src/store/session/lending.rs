//! A session that outlasts the processes which work in it.
//!
//! A mount's keeper joins the store and lends its session to one worker after another. To all other
//! processes nothing changes when a worker goes: its holds, staged files and reservations stay.

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use serde::{Deserialize, Serialize};

use super::descriptions::MOUNT;
use super::{Session, own_version};
use crate::error::{Result, err};
use crate::store::dir::Dir;
use crate::store::locks::Locks;
use crate::store::presence::Presence;
use crate::store::shared::{Mapping, SLOTS};
use crate::wait::Wait;

/// How many files one worker can name.
const FILES_A_LOAN: u64 = 1 << 40;

/// A session's place in the store, as one worker is told of it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Seat {
    slot: usize,
    token: u64,
    /// The first number that no earlier worker has used: for a file, or for anything else.
    pub first_number: u64,
}

pub(crate) struct Loan {
    pub seat: Seat,
    /// The keeper's [`Locks::descriptions`].
    pub lock_files: Vec<OwnedFd>,
}

/// What earlier workers have left, until this one has taken what it needs of it.
pub(super) struct Inheritance {
    reserved: u64,
    files: HashSet<OsString>,
}

impl Session {
    /// From here on, this process must itself neither hold nor stage anything.
    pub fn lend(&self) -> Seat {
        let first_number =
            self.files_made.fetch_add(FILES_A_LOAN, Ordering::Relaxed) + FILES_A_LOAN;
        Seat { slot: self.locks.slot, token: self.token, first_number }
    }

    /// The worker before this one must be gone.
    pub(in crate::store) fn borrow(
        root: &Arc<Dir>,
        mut locks: Locks,
        shared: &Arc<Mapping>,
        presence: &Arc<Presence>,
        Loan { seat: Seat { slot, token, first_number }, lock_files }: Loan,
    ) -> Result<Self> {
        if slot >= SLOTS {
            return Err(err!(Invalid, "the store has no slot {slot}"));
        }
        locks.inherit(slot, lock_files)?;
        let session = Self::seated(root, locks, shared, presence, token, None)?;
        let reserved = session.own_slot().staged.get();
        let mut files = HashSet::from_iter(session.own_files()?);
        files.remove(OsStr::new(&session.file_name(slot, MOUNT)));
        *session.reserved.lock() = Some(reserved);
        *session.inheritance.lock() = Some(Inheritance { reserved, files });
        session.files_made.store(first_number, Ordering::Relaxed);
        session.own_slot().stuck.set(0);
        shared.greetings[slot].write(token, own_version());
        shared.workers[slot].set(token >> 32 << 32 | u64::from(std::process::id()));
        session.check_peers().map(|()| session)
    }

    /// Takes over the file `name` in `staging/`, with the bytes that are reserved for it.
    pub(in crate::store) fn resume_file(&self, name: &str, reserved: u64) {
        if let Some(inheritance) = &mut *self.inheritance.lock() {
            inheritance.files.remove(OsStr::new(name));
            let covered = reserved.min(inheritance.reserved);
            inheritance.reserved -= covered;
            self.change_reserved(|total| total.saturating_add(reserved - covered));
        }
    }

    /// Gives up the files, space and holds of earlier workers that this one has not resumed.
    pub fn settle_inheritance(&self, _: Wait) -> Result<()> {
        let Some(inheritance) = self.inheritance.lock().take() else { return Ok(()) };
        let removed =
            (inheritance.files.iter()).try_for_each(|name| self.staging_dir()?.remove(name));
        self.change_reserved(|total| total.saturating_sub(inheritance.reserved));
        self.locks.release_strays().and(removed)
    }
}
