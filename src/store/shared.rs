//! `run/state`: the memory that all processes of a store share.
//!
//! Any bit pattern is safe to find here. What outlives the processes is only a hint, and is checked
//! against the files before anything is evicted on its word.

use std::fs::File;
use std::ops::Deref;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use memmap2::{MmapOptions, MmapRaw};
use rustix::fs::{FallocateFlags, MemfdFlags, OFlags};

use super::Area;
use super::dir::{Dir, attempt};
use crate::error::{Context, Result};

/// How many processes can have one store open at once.
pub(super) const SLOTS: usize = 2048;

/// One shared number. Several protocols store one word and then load another, so every access is
/// sequentially consistent.
#[repr(transparent)]
pub(super) struct Word(AtomicU64);

impl Word {
    pub fn get(&self) -> u64 {
        self.0.load(SeqCst)
    }

    pub fn set(&self, value: u64) {
        self.0.store(value, SeqCst);
    }

    /// Returns the value before.
    pub fn add(&self, amount: u64) -> u64 {
        self.0.fetch_add(amount, SeqCst)
    }

    pub fn subtract(&self, amount: u64) {
        let _ = self.0.fetch_update(SeqCst, SeqCst, |value| Some(value.saturating_sub(amount)));
    }

    pub fn raise_to(&self, value: u64) {
        self.0.fetch_max(value, SeqCst);
    }

    pub fn add_unless_zero(&self, amount: u64) {
        let add = |value: u64| (value != 0).then(|| value.saturating_add(amount));
        let _ = self.0.fetch_update(SeqCst, SeqCst, add);
    }

    pub fn take(&self) -> u64 {
        self.0.swap(0, SeqCst)
    }

    pub fn replace_if(&self, current: u64, new: u64) -> bool {
        self.0.compare_exchange(current, new, SeqCst, SeqCst).is_ok()
    }
}

/// What one area's directory holds. Written only under that area's lock.
#[repr(C)]
pub(super) struct Count {
    pub bytes: Word,
    pub entries: Word,
    /// The directory's change time when the two numbers above were last right; 0 during an edit.
    pub stamp: Word,
    /// Counts edits, and moves before the first change of each.
    pub edits: Word,
    /// Whether the directory's own entry in its parent is known to be on disk: 1 if so.
    pub is_entry_synced: Word,
}

#[repr(C)]
pub(super) struct Slot {
    /// A random number above the process id; 0 once the process has left in good order.
    pub token: Word,
    /// Bytes reserved for the process's staged files.
    pub staged: Word,
    /// 1 if a wait on the process has run out, and it has got no lock since.
    pub stuck: Word,
    /// For a mount, the process id of its worker.
    pub worker: Word,
}

/// Removals that the filesystem may not show as free space yet.
#[repr(C)]
pub(super) struct Freed {
    /// When the count began, in milliseconds.
    pub since: Word,
    /// The free space plus the usage at that time.
    pub free_and_used: Word,
    pub bytes: Word,
}

/// The counters of one space of keys.
#[repr(C)]
pub(super) struct SpaceRow {
    /// A hash of the name, which claims the row; 0 while it is free.
    pub claim: Word,
    pub name: [Word; 4],
    pub counters: [Word; 5],
}

#[repr(C)]
pub(super) struct State {
    /// These three have had their places since format 1, so a migration keeps them.
    pub counters: [Word; 32],
    pub event_segment: Word,
    pub failed_uploads: Word,
    pub counts: [Count; Area::COUNT],
    pub slots_used: Word,
    pub slots: [Slot; SLOTS],
    /// The latest removals, and the latest holds on trees, as rings.
    pub removal_count: Word,
    pub removals: [Word; 4096],
    pub tree_hold_count: Word,
    pub tree_holds: [Word; 1024],
    /// These five are tables indexed by a hash of the digest or name.
    pub name_versions: [Word; 1024],
    pub absences: [Word; 1024],
    pub heartbeats: [Word; 256],
    pub bad_remote_copies: [Word; 256],
    pub sent_trees: [Word; 1024],
    pub freed: Freed,
    /// The state of the store when a scan found only what waits for upload, and until when to
    /// believe that, in milliseconds.
    pub only_uploads: [Word; 2],
    /// Above the disk that what is kept for upload takes, or 0 if that has to be counted.
    pub kept_for_upload: Word,
    /// Moves when a tree joins or leaves the upload queue.
    pub tree_upload_changes: Word,
    /// Moves when a token is renewed.
    pub token_changes: Word,
    /// The threads for which mounts hold something.
    pub openers: [Word; 8192],
    pub spaces: [SpaceRow; 32],
}

impl State {
    /// The slots that have ever been taken.
    pub fn used_slots(&self) -> &[Slot] {
        &self.slots[..self.slots_used.get().min(SLOTS as u64) as usize]
    }

    pub fn staged_bytes(&self) -> u64 {
        self.used_slots().iter().fold(0, |sum, slot| sum.saturating_add(slot.staged.get()))
    }

    /// Disk used by all processes together. A file that is being published counts in its area
    /// before it stops counting as staged, so reading in this order never misses it.
    pub fn usage(&self) -> u64 {
        let staged = self.staged_bytes();
        self.counts.iter().fold(staged, |sum, count| sum.saturating_add(count.bytes.get()))
    }
}

/// The word of `table` that `hash` falls on.
pub(super) fn word_for<const N: usize>(table: &[Word; N], hash: u64) -> &Word {
    &table[(hash % N as u64) as usize]
}

pub(super) struct Mapping(MmapRaw);

impl Mapping {
    pub fn open(run: &Dir) -> Result<Self> {
        let file = open_runtime_file(run, "state")?;
        let (path, size) = (|| run.path().join("state"), size_of::<State>());
        // A store to a hole would raise SIGBUS on a full disk, so every block is allocated first.
        if attempt("stat", path, || file.metadata())?.len() < size as u64 {
            attempt("allocate", path, || {
                match rustix::fs::fallocate(&file, FallocateFlags::empty(), 0, size as u64) {
                    Err(rustix::io::Errno::OPNOTSUPP) => rustix::fs::ftruncate(&file, size as u64),
                    allocated => allocated,
                }
            })?;
        }
        attempt("map", path, || MmapOptions::new().len(size).map_raw(&file)).map(Self)
    }
}

impl Deref for Mapping {
    type Target = State;

    fn deref(&self) -> &State {
        // SAFETY: the mapping is page-aligned, as long as a `State`, and lives as long as `self`.
        // A `State` consists of atomics alone, so every bit pattern is valid, and so is every
        // concurrent change by another process.
        unsafe { &*self.0.as_ptr().cast::<State>() }
    }
}

/// Opens a file in `run/`. On a read-only filesystem this process cannot change the store, so a
/// private file does as well.
pub(super) fn open_runtime_file(run: &Dir, name: &str) -> Result<File> {
    match run.open_writable(name, OFlags::CREATE) {
        Err(error) if error.errno() == Some(libc::EROFS) => {
            let file = rustix::fs::memfd_create(name, MemfdFlags::CLOEXEC);
            Ok(file.cannot(|| format!("stand in for {:?}", run.path().join(name)))?.into())
        }
        opened => opened,
    }
}
