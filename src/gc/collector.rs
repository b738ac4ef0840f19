//! Making space while the cache is in use: for a writer, or ahead of need.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant, SystemTime};

use super::candidates::{Candidate, Class, Scan, Victim};
use super::evict::{Outcome, evict};
use super::protection::Protections;
use super::queue::{Next, Queue};
use crate::backoff::Backoff;
use crate::digest::Digest;
use crate::error::Result;
use crate::store::{Area, Cause, Domain, LockKey, Protector, Removal, Space, Store};
use crate::{clock, failpoint};

/// How long a remover waits for a hold to end. The kernel reports a close a little after it returns.
pub(super) const HOLD_TIMEOUT: Duration = Duration::from_millis(100);
/// Before it evicts for more than this, a writer makes sure that enough can go.
const LARGE: u64 = 1 << 20;

pub(crate) struct Collector {
    pub(super) store: Arc<Store>,
    pub(super) protections: Protections,
    queue: Queue,
    has_evicted: AtomicBool,
    began: Instant,
}

#[derive(Clone, Copy)]
enum Goal {
    /// This many more bytes fit within the limits.
    Space(u64),
    /// There is space for the next writers.
    Headroom,
    /// This many bytes have gone, whatever the limits say.
    Freed(u64),
    /// The cache is no larger than the free space, or has only what waits for upload or was used after this time.
    Half(SystemTime),
}

impl Goal {
    /// How much more has to go, and why. `kept` bytes cannot.
    fn owed(self, space: &Space, freed: u64, kept: u64) -> (u64, Cause) {
        let wanted = match self {
            Self::Space(bytes) => bytes,
            // In small steps, so that no burst of unlinks competes with the writers.
            Self::Headroom => headroom(space, kept) + (headroom(space, kept) / 2).min(2 << 20),
            Self::Freed(bytes) => return (bytes.saturating_sub(freed), cause_of(space, 0)),
            Self::Half(_) => return (space.beyond_half(), Cause::MaxSize),
        };
        (space.shortfall(wanted), cause_of(space, wanted))
    }

    /// Headroom is not worth an upload, or a large part of the cache.
    fn is_worth(self, candidate: &Candidate, space: &Space) -> bool {
        let is_ready = candidate.class != Class::AwaitingUpload;
        match self {
            Self::Headroom => is_ready && candidate.disk <= space.capacity() / 4,
            Self::Half(time) => is_ready && candidate.used < time,
            Self::Space(_) | Self::Freed(_) => true,
        }
    }
}

/// A share of the space that pins and holds leave, so that it can be had and spares what is fresh.
fn headroom(space: &Space, kept: u64) -> u64 {
    (space.capacity().saturating_sub(kept) / 20).min(256 << 20)
}

pub(super) fn cause_of(space: &Space, wanted: u64) -> Cause {
    if space.over_max_size(wanted) > 0 { Cause::MaxSize } else { Cause::MinFree }
}

impl Collector {
    pub fn new(store: Arc<Store>) -> Self {
        let (queue, protections) = (Queue::new(store.clone()), Protections::default());
        Self { store, protections, queue, has_evicted: false.into(), began: Instant::now() }
    }

    /// Removes one object because someone asked for that.
    pub fn remove(&self, digest: Digest) -> Result<Removal> {
        let (store, mut backoff) = (&self.store, None);
        let begin_waiting = || {
            failpoint::reach("hold-awaited");
            Backoff::new(HOLD_TIMEOUT)
        };
        loop {
            let outcome =
                self.protections.remove(store, digest, Cause::Request, None, Duration::ZERO)?;
            match outcome {
                Removal::Protected(_) if backoff.get_or_insert_with(begin_waiting).wait() => {}
                Removal::Protected(protector) => {
                    return Ok(Removal::Protected(self.name_the_job(digest, protector)));
                }
                outcome => return Ok(outcome),
            }
        }
    }

    /// A mount holds things for others.
    fn name_the_job(&self, digest: Digest, protector: Protector) -> Protector {
        let job = |domain, digest, holder| {
            let jobs = self.store.locks.openers().behind(LockKey::of(domain, digest), holder);
            jobs.into_iter().find(|&job| job != holder).unwrap_or(holder)
        };
        match protector {
            Protector::Hold(holder) => {
                Protector::Hold(holder.map(|it| job(Domain::Object, digest, it)))
            }
            Protector::Tree(root, holder) => Protector::Tree(root, job(Domain::Tree, root, holder)),
            other => other,
        }
    }

    /// Evicts until `wanted` more bytes fit. False if they cannot be made to.
    pub fn make_space(&self, wanted: u64) -> Result<bool> {
        // Emptying the cache for something that then does not fit would be all loss.
        if wanted > LARGE.min(self.store.space()?.capacity() / 8) {
            // Holds may be about to end, and staged files to become objects.
            let mut backoff = Backoff::new(2 * HOLD_TIMEOUT);
            while !self.could_make_space(wanted)? {
                if !backoff.wait() {
                    return Ok(false);
                }
                self.store.sweep_leftovers(false)?;
                self.store.audit_all()?;
            }
        }
        self.evict_until(Goal::Space(wanted), 2 * HOLD_TIMEOUT)
    }

    /// Looks at as many areas as it takes to find enough that can be evicted.
    pub fn could_make_space(&self, wanted: u64) -> Result<bool> {
        let store = &*self.store;
        store.show_freed()?;
        let mut owed = store.space()?.shortfall(wanted);
        let mut scan = Scan::without_uploads(store, &self.protections, usize::MAX);
        for area in Area::all().filter(|&area| store.entries(area) > 0) {
            if owed == 0 {
                break;
            }
            scan.add(area)?;
            let (candidates, mut going) = (scan.take(), 0);
            let mut rest = store.area_bytes(area);
            for Candidate { victim, disk, .. } in candidates {
                if owed > 0 && !self.is_in_use(&victim)? {
                    (owed, rest) = (owed.saturating_sub(disk), rest.saturating_sub(disk));
                    going += 1;
                }
            }
            // An area's directory goes with its last entry.
            if going == store.entries(area) {
                owed = owed.saturating_sub(rest);
            }
        }
        Ok(owed == 0)
    }

    /// Whether `victim` is an object that is held, open or mapped.
    pub(super) fn is_in_use(&self, victim: &Victim) -> Result<bool> {
        let (store, &Victim::Object(digest)) = (&self.store, victim) else { return Ok(false) };
        Ok(store.locks.holder(LockKey::of(Domain::Object, digest))?.is_some()
            || store
                .stat_object(digest)?
                .map_or(Ok(false), |meta| store.is_mapped(digest, &meta))?)
    }

    /// A sentence for each pin that may not protect all that it should.
    pub fn broken_pins(&self) -> Result<Vec<String>> {
        self.protections.current(&self.store)?.broken_pins(&self.store)
    }

    /// Evicts at least `bytes`, whatever the limits say. False if nothing could go.
    pub fn free_disk(&self, bytes: u64) -> Result<bool> {
        let before = self.store.usage();
        Ok(self.evict_until(Goal::Freed(bytes), HOLD_TIMEOUT)? || self.store.usage() < before)
    }

    /// Gets back within the limits, and then frees a little more, so that writers need not wait.
    /// False if that could not be done.
    pub fn trim(&self) -> Result<bool> {
        let within = self.evict_until(Goal::Space(0), Duration::ZERO)?;
        let space = self.store.space()?;
        if !within || space.shortfall(headroom(&space, self.queue.kept_bytes())) == 0 {
            return Ok(within);
        }
        self.evict_until(Goal::Headroom, Duration::ZERO)
    }

    /// Evicts for `max-size = auto`. That refuses no write, so it spares what this process may have just been
    /// told to store: all that was used since it began, up to this long ago.
    pub fn leave_half(&self, recent: Duration) -> Result<()> {
        let (limits, since) = (&self.store, clock::now() - recent.min(self.began.elapsed()));
        match limits.beyond_half(&limits.space()?) {
            0 => Ok(()),
            _ => self.evict_until(Goal::Half(since), Duration::ZERO).map(drop),
        }
    }

    /// Whether this process has had to evict.
    pub fn has_evicted(&self) -> bool {
        self.has_evicted.load(Ordering::Relaxed)
    }

    /// Gives back memory that has gone unused for a while.
    pub fn forget_idle(&self) -> Result<()> {
        self.queue.forget_stale();
        self.protections.forget_idle(&self.store)
    }

    /// False if `goal` is out of reach, even after waiting `timeout` for holds and writes to end.
    fn evict_until(&self, goal: Goal, timeout: Duration) -> Result<bool> {
        crate::wait::assert_allowed();
        let mut eviction = Eviction::new(self, goal, timeout);
        loop {
            let space = self.store.space()?;
            let (owed, cause) = goal.owed(&space, eviction.freed, self.queue.kept_bytes());
            if owed == 0 {
                return Ok(true);
            }
            let may_have_space = cause == Cause::MinFree && self.store.show_freed()?;
            if !may_have_space && !eviction.step(&space, cause)? {
                return Ok(false);
            }
        }
    }
}

/// One thread's way towards a goal.
struct Eviction<'a> {
    collector: &'a Collector,
    goal: Goal,
    timeout: Duration,
    freed: u64,
    /// A scan from before this is worth repeating.
    changed_at: Instant,
    /// Runs while there is nothing to evict.
    waiting: Option<Backoff>,
}

impl<'a> Eviction<'a> {
    fn new(collector: &'a Collector, goal: Goal, timeout: Duration) -> Self {
        Self { collector, goal, timeout, freed: 0, changed_at: Instant::now(), waiting: None }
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
        let has_waited = self.waiting.get_or_insert_with(|| Backoff::new(self.timeout)).wait();
        self.changed_at = Instant::now();
        has_waited
    }
}
