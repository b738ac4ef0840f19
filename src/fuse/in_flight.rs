//! Which requests a worker has in its hands, in memory that its supervisor can read when it is dead.
//!
//! Each word is a request's id times four, plus what is at stake if the request is lost.
//! A word is never cleared: the kernel ignores a second answer. A supervisor outlives releases, so this
//! layout never changes.

use std::fs::File;
use std::io;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use fuser::RequestId;
use memmap2::MmapRaw;

use crate::mount::Loss;

const WORDS: usize = 8192;
/// The first words are for the threads that read requests. The others are for requests that wait.
const READERS: usize = 64;

pub(super) struct InFlightTable(MmapRaw);

#[derive(Clone, Copy)]
pub(super) struct InFlight(u64);

impl InFlight {
    pub fn new(id: RequestId, operation: &str) -> Self {
        let at_stake = match operation {
            "write" | "setattr" | "fallocate" => 2,
            "open" | "opendir" | "create" | "release" | "releasedir" => 1,
            _ => 0,
        };
        Self(id.0 << 2 | at_stake)
    }

    pub fn id(self) -> u64 {
        self.0 >> 2
    }

    pub fn at_stake(self) -> Loss {
        match self.0 & 3 {
            0 => Loss::Answers,
            1 => Loss::Handles,
            _ => Loss::Anything,
        }
    }
}

impl InFlightTable {
    pub fn map(file: &File) -> io::Result<Self> {
        file.set_len((WORDS * size_of::<u64>()) as u64)?;
        MmapRaw::map_raw(file).map(Self)
    }

    fn words(&self) -> &[AtomicU64; WORDS] {
        // SAFETY: the mapping is page-aligned, of this size, and lives as long as `self`. Any bits, and
        // any change by another process, are valid for atomics.
        unsafe { &*self.0.as_ptr().cast() }
    }

    /// The request that this thread has just read. One from an earlier worker hides no later one.
    pub fn note_read(&self, entry: InFlight) {
        static THREADS: AtomicUsize = AtomicUsize::new(0);
        thread_local!(static PLACE: usize = THREADS.fetch_add(1, Relaxed) % READERS);
        self.words()[PLACE.with(|place| *place)].fetch_max(entry.0, Relaxed);
    }

    /// No other request that waits has this `place`.
    pub fn note_waiting(&self, place: usize, entry: InFlight) {
        self.words().get(READERS + place).inspect(|word| word.store(entry.0, Relaxed));
    }

    pub fn all(&self) -> impl Iterator<Item = InFlight> {
        self.words().iter().map(|word| InFlight(word.load(Relaxed))).filter(|it| it.id() != 0)
    }

    pub fn latest_id(&self) -> u64 {
        self.all().map(InFlight::id).max().unwrap_or(0)
    }
}
