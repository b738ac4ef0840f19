//! Which processes have the store open, and clearing up after those that died.
//!
//! Each takes a slot, keeps that slot's lock for life, and starts the names of its files in
//! `staging/` with the slot and a token. A file there is a leftover once the slot is unlocked or has
//! another token.

mod descriptions;
mod lending;
mod mending;

use std::ffi::{OsStr, OsString};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;

pub(crate) use self::descriptions::{MountInfo, RemoteView, ServerInfo};
use self::lending::Inheritance;
pub(crate) use self::lending::{Loan, Seat};
use super::dir::Dir;
use super::locks::{Hold, Lock, Locks, slot_key, unannounced_holds};
use super::shared::{Mapping, SLOTS, Slot};
use super::{STAGING, Store};
use crate::error::{Result, err};

/// Stands in for the token of a live process after `run/state` was overwritten.
const UNKNOWN_TOKEN: u64 = 1 << 32;

#[derive(Default)]
pub(super) struct Session {
    token: u64,
    /// The bytes that the slot should show as staged. `None` once the process has left.
    reserved: Mutex<Option<u64>>,
    files_made: AtomicU64,
    /// A worker has none: the slot is its supervisor's.
    slot_lock: Option<Lock>,
    inheritance: Mutex<Option<Inheritance>>,
    unannounced: OnceLock<Option<Hold>>,
}

impl Session {
    pub fn join(locks: &mut Locks, shared: &Mapping) -> Result<Self> {
        // A dead writer's slot still accounts for its files, so that is the last choice.
        // Through a read-only bind none can be taken, and holds go by the least likely to be in use.
        let first = if locks.run.is_read_only() { SLOTS - 1 } else { 0 };
        let unused = (first..SLOTS).filter(|&slot| shared.slots[slot].staged.get() == 0);
        for slot in unused.chain(0..SLOTS) {
            locks.slot = slot;
            if let slot_lock @ Some(_) = locks.try_lock(slot_key(slot))? {
                let token = u64::from(fastrand::u32(1..)) << 32 | u64::from(std::process::id());
                shared.slots_used.raise_to(slot as u64 + 1);
                shared.slots[slot].token.set(token);
                shared.slots[slot].staged.set(0);
                return Ok(Self { token, slot_lock, reserved: Some(0).into(), ..Self::default() });
            }
        }
        Err(err!(
            Busy,
            "{SLOTS} processes have this store open, which is the limit; try again later"
        ))
    }

    pub fn is_own(&self) -> bool {
        self.slot_lock.is_some()
    }
}

impl Store {
    pub(super) fn begin_session(&self, is_borrowed: bool) -> Result<()> {
        self.locks.clear_openers();
        self.own_slot().stuck.set(0);
        self.own_slot().worker.set(if is_borrowed { std::process::id().into() } else { 0 });
        if self.locks.run.is_read_only() {
            let _ = self.session.unannounced.set(self.locks.try_hold(unannounced_holds())?);
        }
        if is_borrowed {
            return self.inherit();
        }
        self.mend_state();
        Ok(())
    }

    /// The process whose session this is: this one, or a worker's supervisor.
    pub fn pid(&self) -> u32 {
        self.session.token as u32
    }

    fn own_slot(&self) -> &Slot {
        &self.shared.slots[self.locks.slot]
    }

    /// Changes what this process has reserved, and shows that to the others.
    pub(super) fn change_reserved(&self, change: impl FnOnce(u64) -> u64) {
        if let Some(reserved) = &mut *self.session.reserved.lock() {
            *reserved = change(*reserved);
            self.own_slot().staged.set(*reserved);
        }
    }

    fn restore_own_slot(&self) {
        let (index, slot, token) = (self.locks.slot, self.own_slot(), self.session.token);
        if let Some(reserved) = *self.session.reserved.lock()
            && (slot.token.get() != token
                || slot.staged.get() != reserved
                || self.shared.used_slots().len() <= index)
        {
            self.shared.slots_used.raise_to(index as u64 + 1);
            slot.token.set(token);
            slot.staged.set(reserved);
        }
    }

    pub(super) fn staging_dir(&self) -> Result<Dir> {
        self.root.require_dir(STAGING)
    }

    /// What the process in `slot` calls its file `suffix` in `staging/`.
    pub(super) fn file_name(&self, slot: usize, suffix: impl std::fmt::Display) -> String {
        let is_own = slot == self.locks.slot;
        let token = if is_own { self.session.token } else { self.shared.slots[slot].token.get() };
        format!("{slot}.{token:x}.{suffix}")
    }

    pub(super) fn new_file_name(&self) -> String {
        self.file_name(self.locks.slot, self.session.files_made.fetch_add(1, Ordering::Relaxed))
    }

    /// The slot and the token that a name in `staging/` starts with.
    fn maker_of(name: &OsStr) -> Option<(usize, u64)> {
        let mut parts = name.to_str()?.split('.');
        let slot = parts.next()?.parse().ok().filter(|&slot| slot < SLOTS)?;
        Some((slot, u64::from_str_radix(parts.next()?, 16).ok()?))
    }

    fn is_leftover(&self, name: &OsStr) -> Result<bool> {
        let Some((slot, token)) = Self::maker_of(name) else { return Ok(true) };
        let is_anothers = ![token, UNKNOWN_TOKEN, 0].contains(&self.shared.slots[slot].token.get());
        Ok(is_anothers || self.locks.holder(slot_key(slot))?.is_none())
    }

    /// Removes what dead writers left, or with `dry_run` only measures it. Returns files and bytes.
    pub fn sweep_leftovers(&self, dry_run: bool) -> Result<(u64, u64)> {
        self.mend_state();
        let (mut files, mut bytes) = (0, 0);
        let dead: Vec<_> = self.dead_slots()?;
        if let Some(staging) = self.root.dir(STAGING)? {
            for name in staging.names()? {
                let name = name?;
                if self.is_leftover(&name)?
                    && let Some(meta) = staging.stat(&name)?
                {
                    if !dry_run {
                        staging.remove(&name)?;
                    }
                    files += 1;
                    bytes += meta.disk;
                }
            }
        }
        for (index, token) in dead.into_iter().filter(|_| !dry_run) {
            let slot = &self.shared.slots[index];
            // The lock keeps a newcomer out of the slot while it is wiped.
            if let Some(_vacant) = self.locks.try_lock(slot_key(index))?
                && slot.token.get() == token
            {
                slot.staged.set(0);
                slot.token.set(0);
            }
        }
        Ok((files, bytes))
    }

    /// The slots, with their tokens, of processes that did not leave in good order.
    fn dead_slots(&self) -> Result<Vec<(usize, u64)>> {
        let mut dead = Vec::new();
        for (index, slot) in self.shared.used_slots().iter().enumerate() {
            let token = slot.token.get();
            if (token != 0 || slot.staged.get() != 0)
                && self.locks.holder(slot_key(index))?.is_none()
            {
                dead.push((index, token));
            }
        }
        Ok(dead)
    }

    /// Bytes that are still reserved for writers who have died.
    pub fn reserved_by_the_dead(&self) -> Result<u64> {
        let dead = self.dead_slots()?.into_iter();
        Ok(dead.fold(0, |sum, (slot, _)| self.shared.slots[slot].staged.get().saturating_add(sum)))
    }

    fn own_files(&self) -> Result<Vec<OsString>> {
        let Some(staging) = self.root.dir(STAGING)? else { return Ok(Vec::new()) };
        let mut names = staging.names()?.collect::<Result<Vec<_>>>()?;
        names.retain(|name| Self::maker_of(name) == Some((self.locks.slot, self.session.token)));
        Ok(names)
    }

    /// Removes this process's files. Nothing may be staged afterwards.
    pub fn leave(&self) {
        *self.session.reserved.lock() = None;
        let cleared = || -> Result<()> {
            if self.session.files_made.load(Ordering::Relaxed) > 0 {
                let staging = self.staging_dir()?;
                self.own_files()?.iter().try_for_each(|name| staging.remove(name))?;
            }
            Ok(())
        };
        // On failure the slot stays marked, and the next sweep finishes the job.
        if cleared().is_ok() {
            self.own_slot().staged.set(0);
            self.own_slot().token.set(0);
        }
    }

    /// Replaces a small file atomically, by way of `staging/`.
    pub(super) fn write_file(&self, bytes: &[u8], to: &Dir, name: &str) -> Result<()> {
        self.staging_dir()?.write_to(&self.new_file_name(), bytes, to, name)
    }
}
