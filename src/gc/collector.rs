//! Making room while the cache is in use: for a writer, or ahead of need.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use super::candidates::{Candidate, Class};
use super::evict::{Outcome, evict};
use super::protection::Protections;
use super::queue::{Next, Queue};
use crate::clock::Backoff;
use crate::digest::Digest;
use crate::error::Result;
use crate::store::{Cause, Removal, Space, Store};

/// How long a remover waits for a hold to end. The kernel reports a close a little after it returns.
pub(super) const HOLD_PATIENCE: Duration = Duration::from_millis(100);
/// XFS reports blocks as free a moment after the unlink.
const FREEING_LAG: Duration = Duration::from_millis(5);

pub(crate) struct Collector {
    pub(super) store: Arc<Store>,
    pub(super) protections: Protections,
    queue: Queue,
    has_evicted: AtomicBool,
}

#[derive(Clone, Copy)]
enum Goal {
    /// This many more bytes fit within the limits.
    Room(u64),
    /// The same, though nobody needs the room yet.
    Headroom(u64),
    /// This many bytes have gone, whatever the limits say.
    Freed(u64),
}

impl Goal {
    /// How much more has to go, and why.
    fn owed(self, space: &Space, freed: u64) -> (u64, Cause) {
        match self {
            Self::Room(bytes) | Self::Headroom(bytes) => {
                (space.shortfall(bytes), cause_of(space, bytes))
            }
            Self::Freed(bytes) => (bytes.saturating_sub(freed), cause_of(space, 0)),
        }
    }

    /// Headroom is not worth an upload, or a large part of the cache.
    fn is_worth(self, candidate: &Candidate, space: &Space) -> bool {
        !matches!(self, Self::Headroom(_))
            || candidate.class != Class::AwaitingUpload && candidate.disk <= space.capacity() / 4
    }
}

pub(super) fn cause_of(space: &Space, wanted: u64) -> Cause {
    if space.over_max_size(wanted) > 0 { Cause::MaxSize } else { Cause::MinFree }
}

impl Collector {
    pub fn new(store: Arc<Store>) -> Self {
        let (queue, protections) = (Queue::new(store.clone()), Protections::default());
        Self { store, protections, queue, has_evicted: false.into() }
    }

    /// Removes one object because someone asked for that.
    pub fn remove(&self, digest: Digest) -> Result<Removal> {
        // Any slow walk of a pinned tree happens here, where it keeps no reader waiting.
        drop(self.protections.current(&self.store)?);
        let mut backoff = Backoff::new(HOLD_PATIENCE);
        loop {
            let protector = || Ok(self.protections.current(&self.store)?.protector(digest));
            match self.store.remove(digest, Cause::Request, None, Duration::ZERO, protector)? {
                Removal::Protected(_) if backoff.wait() => {}
                outcome => return Ok(outcome),
            }
        }
    }

    /// Evicts until `wanted` more bytes fit. False if they cannot be made to.
    pub fn make_room(&self, wanted: u64) -> Result<bool> {
        let space = self.store.space()?;
        // Emptying the cache for something that then does not fit would be all loss.
        if wanted > space.capacity() / 8
            && space.shortfall(wanted) > 0
            && let Some(evictable) = self.queue.evictable_bytes(&self.protections)?
            && evictable + self.store.staged_bytes() < self.store.space()?.shortfall(wanted)
        {
            return Ok(false);
        }
        self.evict_until(Goal::Room(wanted), 2 * HOLD_PATIENCE)
    }

    /// Evicts at least `bytes`, whatever the limits say. False if nothing could go.
    pub fn free_disk(&self, bytes: u64) -> Result<bool> {
        let before = self.store.usage();
        Ok(self.evict_until(Goal::Freed(bytes), HOLD_PATIENCE)? || self.store.usage() < before)
    }

    /// Gets back within the limits, and then frees a little more, so that writers need not wait.
    /// False if that could not be done.
    pub fn trim(&self) -> Result<bool> {
        let within = self.evict_until(Goal::Room(0), Duration::ZERO)?;
        let space = self.store.space()?;
        let headroom = (space.capacity() / 20).min(256 << 20);
        if !within || space.shortfall(headroom) == 0 {
            return Ok(within);
        }
        // In small steps, so that no burst of unlinks competes with the writers.
        let step = (headroom / 2).min(2 << 20);
        self.evict_until(Goal::Headroom(headroom + step), Duration::ZERO)
    }

    /// Whether this process has had to evict.
    pub fn has_evicted(&self) -> bool {
        self.has_evicted.load(Ordering::Relaxed)
    }

    /// Gives back memory that has gone unused for a while.
    pub fn forget_idle(&self) {
        self.protections.forget_idle();
        self.queue.forget_stale();
    }

    /// False if `goal` is out of reach, even after waiting `patience` for holds and writes to end.
    fn evict_until(&self, goal: Goal, patience: Duration) -> Result<bool> {
        let mut eviction = Eviction::new(self, goal, patience);
        // What will have been freed when the debt, as last seen, is paid.
        let mut paid_at = 0;
        loop {
            let space = self.store.space()?;
            let (owed, cause) = goal.owed(&space, eviction.freed);
            if owed == 0 {
                return Ok(true);
            }
            if eviction.freed >= paid_at {
                paid_at = eviction.freed.saturating_add(owed);
                if eviction.freed > 0 && cause == Cause::MinFree {
                    thread::sleep(FREEING_LAG);
                }
            } else if !eviction.step(&space, cause)? {
                return Ok(false);
            }
        }
    }
}

/// One thread's way towards a goal.
struct Eviction<'a> {
    collector: &'a Collector,
    goal: Goal,
    patience: Duration,
    freed: u64,
    /// A scan from before this is worth repeating.
    changed_at: Instant,
    /// Runs while there is nothing to evict.
    waiting: Option<Backoff>,
}

impl<'a> Eviction<'a> {
    fn new(collector: &'a Collector, goal: Goal, patience: Duration) -> Self {
        Self { collector, goal, patience, freed: 0, changed_at: Instant::now(), waiting: None }
    }

    /// Tries one candidate, scans for more, or waits a moment. False if it is time to give up.
    fn step(&mut self, space: &Space, cause: Cause) -> Result<bool> {
        let Collector { queue, protections, .. } = self.collector;
        match queue.next(protections, self.changed_at, |next| self.goal.is_worth(next, space))? {
            Next::Candidate(candidate) => self.evict(&candidate, cause).map(|()| true),
            Next::Rescanned => Ok(true),
            Next::TooDear => Ok(false),
            Next::Nothing => Ok(self.wait()),
        }
    }

    fn evict(&mut self, candidate: &Candidate, cause: Cause) -> Result<()> {
        let Collector { store, protections, has_evicted, .. } = self.collector;
        match evict(store, protections, candidate, cause, Duration::ZERO)? {
            Outcome::Evicted => {
                has_evicted.store(true, Ordering::Relaxed);
                self.freed += candidate.disk;
            }
            Outcome::Gone => {}
            Outcome::Protected | Outcome::Spared => return Ok(()),
        }
        (self.changed_at, self.waiting) = (Instant::now(), None);
        Ok(())
    }

    /// All that is left is held or being written, and some of that may be about to end.
    fn wait(&mut self) -> bool {
        let has_waited = self.waiting.get_or_insert_with(|| Backoff::new(self.patience)).wait();
        self.changed_at = Instant::now();
        has_waited
    }
}
