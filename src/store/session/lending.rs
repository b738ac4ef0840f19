//! A session that outlasts the processes which work in it.
//!
//! A mount's supervisor joins the store and lends its session to one worker after another. To all other
//! processes nothing changes when a worker goes: its holds, staged files and reservations stay.

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering;

use serde::{Deserialize, Serialize};

use super::Session;
use super::descriptions::MOUNT;
use crate::error::{Result, err};
use crate::store::Store;
use crate::store::locks::Locks;
use crate::store::shared::SLOTS;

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
    /// The supervisor's [`Locks::descriptions`].
    pub lock_files: Vec<OwnedFd>,
}

/// What earlier workers have left, until this one has taken what it needs of it.
pub(super) struct Inheritance {
    reserved: u64,
    files: HashSet<OsString>,
}

impl Session {
    /// The worker before this one must be gone.
    pub fn borrow(locks: &mut Locks, Loan { seat, lock_files }: Loan) -> Result<Self> {
        let Seat { slot, token, first_number } = seat;
        if slot >= SLOTS {
            return Err(err!(Invalid, "the store has no slot {slot}"));
        }
        locks.inherit(slot, lock_files)?;
        Ok(Self { token, files_made: first_number.into(), ..Self::default() })
    }
}

impl Store {
    /// From here on, this process must itself neither hold nor stage anything.
    pub fn lend(&self) -> Seat {
        let first_number =
            self.session.files_made.fetch_add(FILES_A_LOAN, Ordering::Relaxed) + FILES_A_LOAN;
        Seat { slot: self.locks.slot, token: self.session.token, first_number }
    }

    /// Takes note of what the workers before this one have left.
    pub(super) fn inherit(&self) -> Result<()> {
        let (reserved, mut files) =
            (self.own_slot().staged.get(), HashSet::from_iter(self.own_files()?));
        files.remove(OsStr::new(&self.file_name(self.locks.slot, MOUNT)));
        *self.session.reserved.lock() = Some(reserved);
        *self.session.inheritance.lock() = Some(Inheritance { reserved, files });
        Ok(())
    }

    /// Takes over the file `name` in `staging/`, with the bytes that are reserved for it.
    pub(in crate::store) fn resume_file(&self, name: &str, reserved: u64) {
        if let Some(inheritance) = &mut *self.session.inheritance.lock() {
            inheritance.files.remove(OsStr::new(name));
            let covered = reserved.min(inheritance.reserved);
            inheritance.reserved -= covered;
            self.change_reserved(|total| total.saturating_add(reserved - covered));
        }
    }

    /// Gives up the files, space and holds of earlier workers that this one has not resumed.
    pub fn settle_inheritance(&self) -> Result<()> {
        let Some(inheritance) = self.session.inheritance.lock().take() else { return Ok(()) };
        let removed =
            (inheritance.files.iter()).try_for_each(|name| self.staging_dir()?.remove(name));
        self.change_reserved(|total| total.saturating_sub(inheritance.reserved));
        self.locks.release_strays().and(removed)
    }
}
