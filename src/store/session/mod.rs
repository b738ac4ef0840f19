//! Which processes have the store open, and clearing up after those that died.
//!
//! Each takes a slot, keeps that slot's lock for life, and starts the names of its files in
//! `staging/` with the slot and a token. A file there is a leftover once the slot is unlocked or has
//! another token.

mod lending;
mod mending;
mod peers;

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use rustix::fs::OFlags;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use self::lending::Inheritance;
pub(crate) use self::lending::{Loan, Seat};
use self::peers::own_version;
use super::dir::Dir;
use super::locks::{Domain, Hold, Lock, Locks, Process, slot_key, unannounced_holds};
use super::shared::{Mapping, SLOTS, Slot};
use super::{Presence, RUN, STAGING};
use crate::error::{Context, Result, err};

const LOG: &str = "log";
const MOUNT: &str = "mount";
/// Stands in for the token of a live process after `run/state` was overwritten.
const UNKNOWN_TOKEN: u64 = 1 << 32;

pub(crate) struct Session {
    root: Arc<Dir>,
    shared: Arc<Mapping>,
    pub(super) locks: Arc<Locks>,
    presence: Arc<Presence>,
    token: u64,
    /// The bytes that the slot should show as staged. `None` once the process has left.
    reserved: Mutex<Option<u64>>,
    files_made: AtomicU64,
    /// A worker has none: the slot is its keeper's.
    slot_lock: Option<Lock>,
    inheritance: Mutex<Option<Inheritance>>,
    _unannounced: Option<Hold>,
}

/// What a mount tells `status` about itself.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct MountInfo {
    pub path: String,
    /// The process that was started. A tree that the kernel serves has none.
    pub pid: Option<u32>,
    /// The one that serves. The first release has no other.
    pub worker: Option<u32>,
    pub read_only: bool,
    pub tree: Option<crate::Id>,
    /// Where it logs, if not to its standard error.
    pub log: Option<String>,
    /// Why it takes the remote to be down, if it does.
    pub remote_outage: Option<String>,
}

/// What an HTTP server tells `status` and `env` about itself.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct ServerInfo {
    pub address: std::net::SocketAddr,
    pub pid: u32,
    pub read_only: bool,
    pub no_auth: bool,
}

impl Session {
    pub(super) fn join(
        root: &Arc<Dir>,
        mut locks: Locks,
        shared: &Arc<Mapping>,
        presence: &Arc<Presence>,
    ) -> Result<Self> {
        // A dead writer's slot still accounts for its files, so that is the last choice.
        // Through a read-only bind none can be taken, and holds go by the least likely to be in use.
        let first = if locks.run.is_read_only() { SLOTS - 1 } else { 0 };
        let unused = (first..SLOTS).filter(|&slot| shared.slots[slot].staged.get() == 0);
        for slot in unused.chain(0..SLOTS) {
            locks.slot = slot;
            if let Some(alive) = locks.try_lock(slot_key(slot))? {
                let token = u64::from(fastrand::u32(1..)) << 32 | u64::from(std::process::id());
                shared.slots_used.raise_to(slot as u64 + 1);
                shared.greetings[slot].write(token, own_version());
                shared.slots[slot].token.set(token);
                shared.slots[slot].staged.set(0);
                shared.slots[slot].stuck.set(0);
                let session = Self::seated(root, locks, shared, presence, token, Some(alive))?;
                session.mend_state();
                return session.check_peers().map(|()| session);
            }
        }
        Err(err!(
            Busy,
            "{SLOTS} processes have this store open, which is the limit; try again later"
        ))
    }

    fn seated(
        root: &Arc<Dir>,
        locks: Locks,
        shared: &Arc<Mapping>,
        presence: &Arc<Presence>,
        token: u64,
        slot_lock: Option<Lock>,
    ) -> Result<Self> {
        locks.clear_openers();
        let locks = Arc::new(locks);
        let unannounced = locks.run.is_read_only().then(|| locks.try_hold(unannounced_holds()));
        Ok(Self {
            root: root.clone(),
            shared: shared.clone(),
            locks,
            presence: presence.clone(),
            token,
            reserved: Mutex::new(Some(0)),
            files_made: AtomicU64::new(0),
            slot_lock,
            inheritance: Mutex::default(),
            _unannounced: unannounced.transpose()?.flatten(),
        })
    }

    /// The process whose session this is: this one, or a worker's keeper.
    pub fn pid(&self) -> u32 {
        self.token as u32
    }

    fn own_slot(&self) -> &Slot {
        &self.shared.slots[self.locks.slot]
    }

    /// Changes what this process has reserved, and shows that to the others.
    pub(super) fn change_reserved(&self, change: impl FnOnce(u64) -> u64) {
        if let Some(reserved) = &mut *self.reserved.lock() {
            *reserved = change(*reserved);
            self.own_slot().staged.set(*reserved);
        }
    }

    fn restore_own_slot(&self) {
        let (index, slot, token) = (self.locks.slot, self.own_slot(), self.token);
        if let Some(reserved) = *self.reserved.lock()
            && (slot.token.get() != token
                || slot.staged.get() != reserved
                || self.shared.used_slots().len() <= index)
        {
            self.shared.slots_used.raise_to(index as u64 + 1);
            self.shared.greetings[index].write(token, own_version());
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
        let token = if is_own { self.token } else { self.shared.slots[slot].token.get() };
        format!("{slot}.{token:x}.{suffix}")
    }

    pub(super) fn new_file_name(&self) -> String {
        self.file_name(self.locks.slot, self.files_made.fetch_add(1, Ordering::Relaxed))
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
        names.retain(|name| Self::maker_of(name) == Some((self.locks.slot, self.token)));
        Ok(names)
    }

    /// Removes this process's files. Nothing may be staged afterwards.
    pub fn leave(&self) {
        *self.reserved.lock() = None;
        let cleared = || -> Result<()> {
            if self.files_made.load(Ordering::Relaxed) > 0 {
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

    pub fn describe_mount(&self, info: &MountInfo) -> Result<()> {
        self.describe(MOUNT, info)
    }

    pub fn describe_server(&self, info: &ServerInfo) -> Result<()> {
        self.describe("server", info)
    }

    fn describe(&self, kind: &str, info: &impl Serialize) -> Result<()> {
        let text = serde_json::to_vec(info).cannot(|| format!("describe the {kind}"))?;
        let (staging, name) = (self.staging_dir()?, self.file_name(self.locks.slot, kind));
        staging.write_to(&self.new_file_name(), &text, &staging, &name)
    }

    pub fn mounts(&self) -> Result<Vec<MountInfo>> {
        let mut mounts = self.described(MOUNT, |mount: &MountInfo| mount.path.clone())?;
        mounts.iter_mut().for_each(|mount| mount.worker = mount.worker.or(mount.pid));
        Ok(mounts)
    }

    /// Those that take writes come first.
    pub fn servers(&self) -> Result<Vec<ServerInfo>> {
        let mut servers =
            self.described("server", |server: &ServerInfo| (server.read_only, server.address))?;
        // After a reload, the old worker may still be finishing its connections.
        servers.dedup_by_key(|server| (server.address, server.pid));
        Ok(servers)
    }

    fn described<T: DeserializeOwned, K: Ord>(
        &self,
        kind: &str,
        order: fn(&T) -> K,
    ) -> Result<Vec<T>> {
        let mut found = Vec::new();
        for (_, Process { slot, .. }) in self.locks.holders(Domain::Session)? {
            let path = format!("{STAGING}/{}", self.file_name(slot, kind));
            let text = self.root.read(path, 1 << 16)?.unwrap_or_default();
            found.extend(serde_json::from_slice(&text));
        }
        found.sort_by_key(order);
        Ok(found)
    }

    /// The log that daemons in the background share, and its path. A long one is moved aside first.
    pub fn open_log(&self) -> Result<(File, PathBuf)> {
        const LONG: u64 = 128 << 10;
        let run = &self.locks.run;
        if run.stat(LOG)?.is_some_and(|log| log.size > LONG) {
            // Another daemon may be doing the same.
            let _ = run.rename(LOG.as_ref(), run, "log.old".as_ref());
        }
        let file = run.open_writable(LOG, OFlags::CREATE | OFlags::APPEND)?;
        Ok((file, self.root.path().join(RUN).join(LOG)))
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        // Clearing up would make directories in what is no store any more.
        if self.slot_lock.is_some() && self.presence.check_present().is_ok() {
            self.leave();
        }
    }
}
