//! Making room while the cache is in use: for a writer, or ahead of need.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::candidates::{Candidate, Class, Scan};
use super::evict::{Outcome, evict};
use super::protection::Protections;
use crate::clock::Backoff;
use crate::digest::Digest;
use crate::error::Result;
use crate::store::{BLOCK, Bin, Cause, Removal, Space, Store};

/// How long a remover waits for a hold to end. The kernel reports a close a little after it returns.
pub(super) const HOLD_PATIENCE: Duration = Duration::from_millis(100);

/// Up to this many objects, every one is looked at, and the order of eviction is exact.
const EXACT_UP_TO: u64 = 50_000;
/// Above, whole shards are looked at until this many candidates are found, and the oldest eighth
/// of them is taken. Digests are uniform, so any shard is a fair sample.
const SAMPLE: usize = 16_384;
const LONGEST_QUEUE: usize = 65_536;

pub(crate) struct Collector {
    pub(super) store: Arc<Store>,
    pub(super) protections: Protections,
    queue: Mutex<Queue>,
    has_evicted: AtomicBool,
}

/// What the last scan found. It stays in the right order: whatever is used after the scan is newer
/// than all of it, and is spared when its turn comes.
#[derive(Default)]
struct Queue {
    /// The next to go is last.
    candidates: Vec<Candidate>,
    scanned: Option<Scanned>,
    next_shard: u8,
}

#[derive(Clone, Copy)]
struct Scanned {
    at: Instant,
    took: Duration,
    pin_edits: u64,
    quarantine_edits: u64,
    /// Whether the queue had everything that can be evicted.
    is_whole: bool,
}

impl Scanned {
    /// Whether the scan is at least `least` old, and `times` as old as it took.
    fn is_older_than(&self, least: Duration, times: u32) -> bool {
        self.at.elapsed() > least.max(self.took * times)
    }
}

pub(super) fn cause_of(space: &Space, wanted: u64) -> Cause {
    match space.max_size {
        Some(max) if space.usage.saturating_add(wanted) > max => Cause::MaxSize,
        _ => Cause::MinFree,
    }
}

impl Collector {
    pub fn new(store: Arc<Store>) -> Self {
        Self {
            store,
            protections: Protections::default(),
            queue: Mutex::default(),
            has_evicted: false.into(),
        }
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
        if wanted > space.capacity() / 8 && space.shortfall(wanted) > 0 {
            let mut queue = self.queue.lock();
            self.rescan(&mut queue)?;
            let evictable: u64 = queue.candidates.iter().map(|c| c.disk + BLOCK).sum();
            let may_come_free = evictable + self.store.staged_bytes();
            let is_whole = queue.scanned.is_some_and(|scanned| scanned.is_whole);
            if is_whole && may_come_free < self.store.space()?.shortfall(wanted) {
                return Ok(false);
            }
        }
        self.evict_while(|space, _| space.shortfall(wanted), wanted, 2 * HOLD_PATIENCE, |_| true)
    }

    /// Evicts at least `bytes`, whatever the limits say. False if nothing could go.
    pub fn free_disk(&self, bytes: u64) -> Result<bool> {
        let before = self.store.usage();
        let owed = |_: &Space, freed| bytes.saturating_sub(freed);
        Ok(self.evict_while(owed, 0, HOLD_PATIENCE, |_| true)? || self.store.usage() < before)
    }

    /// Gets back within the limits, and then frees a little more, so that writers need not wait.
    /// False if that could not be done.
    pub fn trim(&self) -> Result<bool> {
        let within =
            self.evict_while(|space, _| space.shortfall(0), 0, Duration::ZERO, |_| true)?;
        let space = self.store.space()?;
        let headroom = (space.capacity() / 20).min(256 << 20);
        if !within || space.shortfall(headroom) == 0 {
            return Ok(within);
        }
        // Nobody needs this room yet, so it is not worth an upload, or a large part of the cache.
        let is_cheap =
            |c: &Candidate| c.class != Class::AwaitingUpload && c.disk <= space.capacity() / 4;
        let wanted = headroom + headroom / 2;
        self.evict_while(|space, _| space.shortfall(wanted), wanted, Duration::ZERO, is_cheap)
    }

    /// Whether this process has had to evict.
    pub fn has_evicted(&self) -> bool {
        self.has_evicted.load(Ordering::Relaxed)
    }

    /// Gives back memory that has gone unused for a while.
    pub fn forget_idle(&self) {
        self.protections.forget_idle();
        if let Some(mut queue) = self.queue.try_lock()
            && !self.is_current(&queue)
        {
            queue.candidates = Vec::new();
        }
    }

    /// Evicts while `owed`, given the bytes freed so far, is more than nothing.
    fn evict_while(
        &self,
        owed: impl Fn(&Space, u64) -> u64,
        wanted: u64,
        patience: Duration,
        may_go: impl Fn(&Candidate) -> bool,
    ) -> Result<bool> {
        let (mut freed, mut since_pause) = (0, 0);
        let mut backoff = None;
        let mut progress_at = Instant::now();
        let mut owed_at_pause = 0;
        loop {
            let space = self.store.space()?;
            let still_owed = owed(&space, freed);
            if still_owed == 0 {
                return Ok(true);
            }
            let cause = cause_of(&space, wanted);
            if since_pause >= owed_at_pause {
                let must_pause = cause == Cause::MinFree && since_pause > 0;
                (since_pause, owed_at_pause) = (0, still_owed);
                if must_pause {
                    // XFS reports blocks as free a moment after the unlink.
                    thread::sleep(Duration::from_millis(5));
                    continue;
                }
            }
            let candidate = match self.next(progress_at, &may_go)? {
                Next::Candidate(candidate) => candidate,
                Next::Rescanned => continue,
                Next::TooDear => return Ok(false),
                // All that is left is held or being written, and some of that may be about to end.
                Next::Nothing if backoff.get_or_insert_with(|| Backoff::new(patience)).wait() => {
                    progress_at = Instant::now();
                    continue;
                }
                Next::Nothing => return Ok(false),
            };
            match evict(&self.store, &self.protections, &candidate, cause, Duration::ZERO)? {
                Outcome::Evicted => {
                    self.has_evicted.store(true, Ordering::Relaxed);
                    freed += candidate.disk;
                    since_pause += candidate.disk;
                }
                Outcome::Gone => {}
                Outcome::Protected | Outcome::Spared => continue,
            }
            (progress_at, backoff) = (Instant::now(), None);
        }
    }

    fn is_current(&self, queue: &Queue) -> bool {
        queue.scanned.is_some_and(|scanned| {
            let something_may_come_first = scanned.pin_edits != self.store.edits(Bin::Pins)
                || queue.candidates.last().is_some_and(|next| next.class == Class::AwaitingUpload);
            let newly_quarantined = self.store.entries(Bin::Quarantine) > 0
                && scanned.quarantine_edits != self.store.edits(Bin::Quarantine)
                && queue.candidates.last().is_none_or(|next| next.class > Class::Quarantined);
            !(newly_quarantined
                || scanned.is_older_than(Duration::from_secs(1), 100)
                || something_may_come_first && scanned.is_older_than(Duration::from_millis(20), 5))
        })
    }

    /// The next candidate. An empty queue is filled again, unless that was done since `progress_at`.
    fn next(&self, progress_at: Instant, may_go: impl Fn(&Candidate) -> bool) -> Result<Next> {
        let mut queue = self.queue.lock();
        let is_fresh = queue.scanned.is_some_and(|scanned| scanned.at >= progress_at);
        if !is_fresh && (queue.candidates.is_empty() || !self.is_current(&queue)) {
            // The scan also corrects the usage, so there may be nothing to evict after all.
            return self.rescan(&mut queue).map(|()| Next::Rescanned);
        }
        let is_empty = queue.candidates.is_empty();
        Ok(match queue.candidates.pop_if(|candidate| may_go(candidate)) {
            Some(candidate) => Next::Candidate(candidate),
            None if is_empty => Next::Nothing,
            None => Next::TooDear,
        })
    }

    fn rescan(&self, queue: &mut Queue) -> Result<()> {
        let (store, started) = (&*self.store, Instant::now());
        queue.candidates = Vec::new();
        store.flush_uses();
        store.sweep_leftovers(false)?;
        store.audit_all()?;
        let (pin_edits, quarantine_edits) = (store.edits(Bin::Pins), store.edits(Bin::Quarantine));
        let is_exact = store.object_count() <= EXACT_UP_TO;
        let mut scan = Scan::new(store, &self.protections, LONGEST_QUEUE)?;
        scan.add(Bin::Quarantine)?;
        for _ in 0..=u8::MAX {
            let shard = queue.next_shard;
            queue.next_shard = shard.wrapping_add(1);
            let names = if shard == 0 { &[Bin::Pins, Bin::Refs][..] } else { &[] };
            for &bin in [Bin::Objects(shard), Bin::Actions(shard)].iter().chain(names) {
                if store.entries(bin) > 0 {
                    scan.add(bin)?;
                }
            }
            if !is_exact && scan.ready >= SAMPLE {
                break;
            }
        }
        let mut candidates = scan.finish();
        if !is_exact {
            candidates.truncate((candidates.len() / 8).max(64));
            candidates.shrink_to_fit();
        }
        candidates.reverse();
        let is_whole = is_exact && candidates.len() < LONGEST_QUEUE;
        let (at, took) = (Instant::now(), started.elapsed());
        queue.scanned = Some(Scanned { at, took, pin_edits, quarantine_edits, is_whole });
        queue.candidates = candidates;
        Ok(())
    }
}

enum Next {
    Candidate(Candidate),
    Rescanned,
    /// The next in line is one that the caller would rather keep.
    TooDear,
    Nothing,
}
