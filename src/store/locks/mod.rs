//! Holds and locks, as byte-range locks on empty files in `run/`.
//!
//! They are the kernel's, so they end with their process, and they need no disk space. Each key owns
//! a range of bytes. A hold is a read lock on the one byte that has its process's slot number; a
//! lock is a write lock on all those bytes and as many more as the slot number. Either way, whoever
//! runs into it learns from the range who is in the way.

mod held_trees;
mod inherited;
mod openers;
mod waiting;

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;
use std::{fmt, fs};

use parking_lot::Mutex;

pub(crate) use held_trees::HoldCursor;
pub(super) use held_trees::unannounced_holds;
pub(crate) use openers::Opener;
pub(crate) use waiting::LOCK_TIMEOUT;

use super::dir::Dir;
use super::shared::{Mapping, SLOTS, open_runtime_file};
use crate::backoff::Backoff;
use crate::digest::Digest;
use crate::error::{Context, Queue, Result};
use crate::os::lock_range;
use crate::wait;

pub(super) const RANGE: u64 = 2 * SLOTS as u64;
const KEY_BITS: u32 = 50;
/// The kernel searches a file's locks in a list, so the many on objects are spread out.
const OBJECT_FILES: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Domain {
    Object,
    Tree,
    TempRoot,
    /// Work that one process at a time should do: a fetch, an upload, a change of settings.
    Task,
    Area,
    Session,
}

impl Domain {
    fn files(self) -> Range<usize> {
        match self {
            Self::Object => 0..OBJECT_FILES,
            other => OBJECT_FILES + other as usize - 1..OBJECT_FILES + other as usize,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct LockKey {
    domain: Domain,
    number: u64,
}

impl LockKey {
    /// Digests that agree in their first 50 bits share a key, and so each other's holds.
    pub fn of(domain: Domain, digest: Digest) -> Self {
        Self { domain, number: digest.prefix() >> (64 - KEY_BITS) }
    }

    pub(super) fn numbered(domain: Domain, number: u64) -> Self {
        Self { domain, number: number % (1 << KEY_BITS) }
    }

    pub fn number(self) -> u64 {
        self.number
    }

    /// The shard of the digests that have this key.
    pub fn shard(self) -> u8 {
        (self.number >> (KEY_BITS - 8)) as u8
    }

    fn file(self) -> usize {
        let files = self.domain.files();
        files.start + self.number as usize % files.len()
    }

    fn start(self) -> u64 {
        self.number * RANGE
    }
}

pub(super) fn slot_key(slot: usize) -> LockKey {
    LockKey::numbered(Domain::Session, slot as u64)
}

/// A process that has the store open.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Process {
    pub(super) slot: usize,
    pub pid: u32,
    /// The process that does its work, if it is the supervisor of a mount.
    worker: Option<u32>,
}

impl Process {
    pub fn command(&self) -> Option<String> {
        let name = fs::read_to_string(format!("/proc/{}/comm", self.pid)).ok()?;
        Some(name.trim_end().to_owned())
    }
}

impl fmt::Display for Process {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "process {}", self.pid)?;
        self.command().map_or(Ok(()), |name| write!(f, " ({})", name.escape_debug()))?;
        self.worker.map_or(Ok(()), |worker| write!(f, " with its worker {worker}"))
    }
}

struct LockFile {
    /// Carries this process's holds.
    file: File,
    /// The kernel does not count a description's locks, so this does.
    holds: Mutex<BTreeMap<u64, usize>>,
}

pub(crate) struct Locks {
    pub(super) run: Dir,
    files: Vec<LockFile>,
    shared: Arc<Mapping>,
    pub(super) slot: usize,
    /// While a worker counts its predecessor's holds, it ends none: it may yet come to that one.
    is_inheriting: AtomicBool,
}

/// Keeps its key from being locked, until dropped.
pub(crate) struct Hold {
    locks: Arc<Locks>,
    key: LockKey,
}

/// Excludes every other thread and process from its key, until dropped.
pub(crate) struct Lock(File);

impl Locks {
    pub(super) fn open(run: Dir, shared: Arc<Mapping>) -> Result<Self> {
        let files = (0..Domain::Session.files().end)
            .map(|index| {
                Ok(LockFile { file: open_for_holds(&run, index)?, holds: Mutex::default() })
            })
            .collect::<Result<_>>()?;
        Ok(Self { run, files, shared, slot: 0, is_inheriting: false.into() })
    }

    pub fn try_lock(&self, key: LockKey) -> Result<Option<Lock>> {
        // A description of its own makes the kernel exclude this process's other threads too.
        let file = open_file(&self.run, key.file())?;
        Ok(set(&file, libc::F_WRLCK, key.start(), (SLOTS + self.slot) as u64)?.then(|| Lock(file)))
    }

    pub(super) fn lock_within(&self, key: LockKey, timeout: Duration) -> Result<Option<Lock>> {
        wait::assert_allowed();
        let mut backoff = Backoff::new(timeout);
        loop {
            match self.try_lock(key)? {
                None if backoff.wait() => {}
                lock => return Ok(lock),
            }
        }
    }

    /// Someone who holds or has locked `key`, this process included.
    pub fn holder(&self, key: LockKey) -> Result<Option<Process>> {
        let file = open_file(&self.run, key.file())?;
        Ok(self.find(&file, libc::F_WRLCK, key.start(), RANGE)?.map(|(_, process)| process))
    }

    /// Something in the given bytes of `file` that a lock of this `kind` would run into: its bytes,
    /// and whose it is.
    fn find(
        &self,
        file: &File,
        kind: libc::c_int,
        start: u64,
        len: u64,
    ) -> Result<Option<(Range<u64>, Process)>> {
        let lock = lock_range(file, libc::F_OFD_GETLK, kind, start, len)
            .cannot(|| "look for the store's locks")?;
        let slot = match lock.l_type.into() {
            libc::F_UNLCK => return Ok(None),
            libc::F_RDLCK => lock.l_start as usize % SLOTS,
            _ => lock.l_len as usize % SLOTS,
        };
        let (pid, worker) = (&self.shared.slots[slot].token, &self.shared.slots[slot].worker);
        let (pid, worker) = (pid.get() as u32, Some(worker.get() as u32).filter(|&it| it != 0));
        let end = if lock.l_len == 0 { u64::MAX } else { (lock.l_start + lock.l_len) as u64 };
        Ok(Some((lock.l_start as u64..end, Process { slot, pid, worker })))
    }

    /// Holds `key`, unless someone has it locked at this moment.
    pub(super) fn try_hold(self: &Arc<Self>, key: LockKey) -> Result<Option<Hold>> {
        let LockFile { file, holds } = &self.files[key.file()];
        let mut holds = holds.lock();
        let byte = key.start() + self.slot as u64;
        if !holds.contains_key(&key.number) {
            if !set(file, libc::F_RDLCK, byte, 1)? {
                return Ok(None);
            }
            if key.domain == Domain::Tree {
                self.announce_hold(key);
            }
        }
        *holds.entry(key.number).or_default() += 1;
        self.note_progress();
        Ok(Some(Hold { locks: self.clone(), key }))
    }

    pub fn hold(self: &Arc<Self>, key: LockKey) -> Result<Hold> {
        match self.try_hold(key)? {
            Some(hold) => Ok(hold),
            None => {
                let _blocking = wait::turn(Queue::Hold(key.number))?;
                self.wait_for(key, || self.try_hold(key))
            }
        }
    }

    /// Keeps removers away from `digest`, whether or not the object is there yet.
    pub fn hold_object(self: &Arc<Self>, digest: Digest) -> Result<Hold> {
        self.hold(LockKey::of(Domain::Object, digest))
    }

    pub(super) fn lock(&self, key: LockKey) -> Result<Lock> {
        self.wait_for(key, || self.try_lock(key))
    }

    /// The keys in `domain` that are locked, not just held, throughout the call.
    pub fn locked_keys(&self, domain: Domain) -> Result<Vec<LockKey>> {
        let mut found = Vec::new();
        for LockFile { file, .. } in &self.files[domain.files()] {
            found.extend(self.search(file, domain, libc::F_RDLCK)?.into_iter().map(|(key, _)| key));
        }
        Ok(found)
    }

    /// All that is held in `domain`, and by whom. It covers every hold that lasts through the call.
    pub fn holders(&self, domain: Domain) -> Result<Vec<(LockKey, Process)>> {
        let mut found = Vec::new();
        for index in domain.files() {
            found.extend(self.search(&open_file(&self.run, index)?, domain, libc::F_WRLCK)?);
        }
        Ok(found)
    }

    /// The kernel names one lock at a time, so this searches on either side of each.
    fn search(
        &self,
        file: &File,
        domain: Domain,
        kind: libc::c_int,
    ) -> Result<Vec<(LockKey, Process)>> {
        let (mut found, mut unsearched) = (Vec::new(), vec![(0, RANGE << KEY_BITS)]);
        while let Some((from, to)) = unsearched.pop() {
            if from < to
                && let Some((range, process)) = self.find(file, kind, from, to - from)?
            {
                found.push((LockKey::numbered(domain, range.start / RANGE), process));
                unsearched.extend([(from, range.start), (range.end, to)]);
            }
        }
        Ok(found)
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        let LockFile { file, holds } = &self.locks.files[self.key.file()];
        let mut holds = holds.lock();
        match holds.get_mut(&self.key.number) {
            Some(count) if *count > 1 => *count -= 1,
            _ => {
                holds.remove(&self.key.number);
                if !self.locks.is_inheriting.load(SeqCst) {
                    let _ = set(file, libc::F_UNLCK, self.key.start() + self.locks.slot as u64, 1);
                }
            }
        }
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        // Closing is not enough while a forked child has a copy of the descriptor.
        let _ = set(&self.0, libc::F_UNLCK, 0, 0);
    }
}

fn open_file(run: &Dir, index: usize) -> Result<File> {
    open_runtime_file(run, &format!("locks.{index}"))
}

/// A hold is a read lock, so one that is taken through a read-only bind of the store can be real.
fn open_for_holds(run: &Dir, index: usize) -> Result<File> {
    let real = if run.is_read_only() { run.open(format!("locks.{index}"))? } else { None };
    real.map_or_else(|| open_file(run, index), |(file, _)| Ok(file))
}

/// Sets or clears a lock without waiting. False means that another is in the way.
fn set(file: &File, kind: libc::c_int, start: u64, len: u64) -> Result<bool> {
    match lock_range(file, libc::F_OFD_SETLK, kind, start, len) {
        Err(cause) if matches!(cause.raw_os_error(), Some(libc::EAGAIN | libc::EACCES)) => {
            Ok(false)
        }
        result => result.map(|_| true).cannot(|| "lock a file in the store's run/ directory"),
    }
}
