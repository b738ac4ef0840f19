//! `run/state`: the memory that all processes of a store share.
//!
//! Any bit pattern is safe to find here. What outlives the processes is only a hint, and is checked
//! against the files before anything is evicted on its word.

use std::fs::File;
use std::ops::Deref;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use memmap2::{MmapOptions, MmapRaw};
use rustix::fs::{FallocateFlags, MemfdFlags, OFlags};

use super::dir::{Dir, attempt};
use crate::error::{Context, Result};

/// How many processes can have one store open at once.
pub(super) const SLOTS: usize = 2048;
/// The first release has counts for this many areas.
const FIRST_AREAS: usize = 2 * 256 + 4;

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
    pub anchored: Word,
}

#[repr(C)]
pub(super) struct Slot {
    /// A random number above the process id; 0 once the process has left in good order.
    pub token: Word,
    /// Bytes reserved for the process's staged files.
    pub staged: Word,
    /// 1 if a wait on the process has run out, and it has got no lock since.
    pub stuck: Word,
}

/// Which version of this file the process in a slot follows.
#[repr(C)]
pub(super) struct Greeting {
    /// Its own version, above the oldest that it can work beside.
    versions: Word,
    /// Ties that to the slot's token, so that neither garbage nor an earlier process's greeting counts.
    seal: Word,
}

/// A version of the shared state and the rules for using it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Version {
    pub number: u32,
    pub oldest_peer: u32,
}

impl Version {
    /// That of the first release, which writes no greeting.
    pub const FIRST: Self = Self { number: 1, oldest_peer: 1 };
    /// It adds all from `freed` on.
    pub const OWN: Self = Self { number: 2, oldest_peer: 1 };
}

impl Greeting {
    const SALT: u64 = u64::from_be_bytes(*b"digestfs");

    pub fn write(&self, token: u64, Version { number, oldest_peer }: Version) {
        let versions = u64::from(number) << 32 | u64::from(oldest_peer);
        self.versions.set(versions);
        self.seal.set(token ^ versions ^ Self::SALT);
    }

    pub fn read(&self, token: u64) -> Version {
        let versions = self.versions.get();
        match self.seal.get() == token ^ versions ^ Self::SALT {
            true => Version { number: (versions >> 32) as u32, oldest_peer: versions as u32 },
            false => Version::FIRST,
        }
    }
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
    pub counters: [Word; 32],
    pub event_segment: Word,
    pub failed_uploads: Word,
    pub slots_used: Word,
    pub removal_count: Word,
    first_counts: [Count; FIRST_AREAS],
    pub slots: [Slot; SLOTS],
    /// The latest removals, as a ring.
    pub removals: [Word; 4096],
    /// These four are tables indexed by a hash of the digest or name.
    pub name_versions: [Word; 1024],
    pub absences: [Word; 1024],
    pub heartbeats: [Word; 256],
    pub bad_remote_copies: [Word; 256],
    /// The first release knows nothing from here on.
    pub freed: Freed,
    /// The state of the store when a scan found only what waits for upload, and until when to
    /// believe that, in milliseconds.
    pub only_uploads: [Word; 2],
    pub tree_hold_count: Word,
    /// The latest holds on trees, as a ring.
    pub tree_holds: [Word; 1024],
    pub greetings: [Greeting; SLOTS],
    pub sent_trees: [Word; 1024],
    /// The threads for which mounts hold something.
    pub openers: [Word; 8192],
    further_counts: [Count; 3 + 256],
    /// Moves when a token is renewed.
    pub token_changes: Word,
    pub spaces: [SpaceRow; 32],
    /// For a mount's slot, the process id of its worker, below the random half of the slot's token.
    pub workers: [Word; SLOTS],
    /// The most disk that the objects which are kept for upload can take: the last count, and all that was queued since.
    pub kept_for_upload: Word,
}

impl State {
    pub fn count(&self, index: usize) -> &Count {
        self.first_counts.get(index).unwrap_or_else(|| &self.further_counts[index - FIRST_AREAS])
    }

    pub fn counts(&self) -> impl Iterator<Item = &Count> {
        self.first_counts.iter().chain(&self.further_counts)
    }

    /// The slots that have ever been taken.
    pub fn used_slots(&self) -> &[Slot] {
        &self.slots[..self.slots_used.get().min(SLOTS as u64) as usize]
    }

    /// Each slot that has a token, with the version of the process that took it.
    pub fn versions(&self) -> impl Iterator<Item = (usize, Version)> {
        let tokens = self.used_slots().iter().map(|slot| slot.token.get()).enumerate();
        tokens
            .filter(|&(_, token)| token != 0)
            .map(|(slot, token)| (slot, self.greetings[slot].read(token)))
    }

    pub fn staged_bytes(&self) -> u64 {
        self.used_slots().iter().fold(0, |sum, slot| sum.saturating_add(slot.staged.get()))
    }

    /// Disk used by all processes together. A file that is being published counts in its area
    /// before it stops counting as staged, so reading in this order never misses it.
    pub fn usage(&self) -> u64 {
        let staged = self.staged_bytes();
        self.counts().fold(staged, |sum, count| sum.saturating_add(count.bytes.get()))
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
