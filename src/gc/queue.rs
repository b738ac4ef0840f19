//! The candidates that a process's writers and its background thread all draw from.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};

use super::candidates::{Candidate, Class, Scan};
use super::protection::Protections;
use crate::error::{Error, ErrorKind, Result};
use crate::store::{BLOCK, Bin, Counter, Store};

/// Up to this many objects, every one is looked at, and the order of eviction is exact.
const EXACT_UP_TO: u64 = 50_000;
/// Above, whole shards are looked at until this many candidates are found, and the oldest eighth
/// of them is taken. Digests are uniform, so any shard is a fair sample.
const SAMPLE: usize = 16_384;
const LONGEST_QUEUE: usize = 65_536;

pub(super) struct Queue {
    store: Arc<Store>,
    /// Locked through a scan, so that threads which need one at the same time share it.
    state: Mutex<State>,
}

pub(super) enum Next {
    Candidate(Candidate),
    /// A scan also corrects the usage, so there may be nothing to evict after all.
    Rescanned,
    /// The next in line is one that the caller would rather keep.
    TooDear,
    Nothing,
}

/// What the last scan found. It stays in the right order: whatever is used after the scan is newer
/// than all of it, and is spared when its turn comes.
#[derive(Default)]
struct State {
    /// The next to go is last.
    candidates: Vec<Candidate>,
    scanned: Option<Scanned>,
    /// When a scan last gave up waiting for another process, and what it said.
    stuck: Option<(Instant, String)>,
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

impl Queue {
    pub fn new(store: Arc<Store>) -> Self {
        Self { store, state: Mutex::default() }
    }

    /// The next candidate. An empty or stale queue is filled again, unless that was done after
    /// `since`.
    pub fn next(
        &self,
        protections: &Protections,
        since: Instant,
        may_go: impl Fn(&Candidate) -> bool,
    ) -> Result<Next> {
        self.in_turn(|state| {
            let is_empty = state.candidates.is_empty();
            if !state.was_scanned_after(since) && (is_empty || !state.is_current(&self.store)) {
                return state.rescan(&self.store, protections).map(|()| Next::Rescanned);
            }
            Ok(match state.candidates.pop_if(|candidate| may_go(candidate)) {
                Some(candidate) => Next::Candidate(candidate),
                None if is_empty => Next::Nothing,
                None => Next::TooDear,
            })
        })
    }

    /// The most that evicting everything could free. `None` in a store too large to tell.
    pub fn evictable_bytes(&self, protections: &Protections) -> Result<Option<u64>> {
        if self.store.object_count() > EXACT_UP_TO {
            return Ok(None);
        }
        self.in_turn(|state| {
            state.rescan(&self.store, protections)?;
            let is_whole = state.scanned.is_some_and(|scanned| scanned.is_whole);
            Ok(is_whole.then(|| state.candidates.iter().map(|c| c.disk + BLOCK).sum()))
        })
    }

    /// Gives back the memory of a scan that is too old to use.
    pub fn forget_stale(&self) {
        if let Some(mut state) = self.state.try_lock()
            && !state.is_current(&self.store)
        {
            state.candidates = Vec::new();
        }
    }

    /// Runs `work` under the mutex. Threads that lined up behind a scan which was waiting for a
    /// stopped process share its error, or each would wait as long again, one after another.
    fn in_turn<T>(&self, work: impl FnOnce(&mut State) -> Result<T>) -> Result<T> {
        let arrived = Instant::now();
        let mut state = self.state.lock();
        let outcome = match &state.stuck {
            Some((at, message)) if *at > arrived => {
                Err(Error::new(ErrorKind::Stuck, message.clone()))
            }
            _ => work(&mut state).inspect_err(|error| {
                if error.kind() == ErrorKind::Stuck {
                    state.stuck = Some((Instant::now(), error.to_string()));
                }
            }),
        };
        if outcome.is_err() {
            // No newcomer may start another wait ahead of those in line.
            MutexGuard::unlock_fair(state);
        }
        outcome
    }
}

impl State {
    fn was_scanned_after(&self, time: Instant) -> bool {
        self.scanned.is_some_and(|scanned| scanned.at >= time)
    }

    fn is_current(&self, store: &Store) -> bool {
        let next = self.candidates.last().map(|next| next.class);
        self.scanned.is_some_and(|scanned| {
            let something_may_come_first =
                scanned.pin_edits != store.edits(Bin::Pins) || next == Some(Class::AwaitingUpload);
            let newly_quarantined = store.entries(Bin::Quarantine) > 0
                && scanned.quarantine_edits != store.edits(Bin::Quarantine)
                && next.is_none_or(|next| next > Class::Quarantined);
            !(newly_quarantined
                || scanned.is_older_than(Duration::from_secs(1), 100)
                || something_may_come_first && scanned.is_older_than(Duration::from_millis(20), 5))
        })
    }

    fn rescan(&mut self, store: &Store, protections: &Protections) -> Result<()> {
        let started = Instant::now();
        self.candidates = Vec::new();
        store.flush_uses();
        store.fit_log();
        store.sweep_leftovers(false)?;
        store.audit_all()?;
        let (pin_edits, quarantine_edits) = (store.edits(Bin::Pins), store.edits(Bin::Quarantine));
        let is_exact = store.object_count() <= EXACT_UP_TO;
        let mut scan = Scan::new(store, protections, LONGEST_QUEUE)?;
        scan.add(Bin::Quarantine)?;
        self.candidates = if is_exact { survey(store, scan) } else { sample(store, scan) }?;
        self.candidates.reverse();
        let is_whole = is_exact && self.candidates.len() < LONGEST_QUEUE;
        let (at, took) = (Instant::now(), started.elapsed());
        self.scanned = Some(Scanned { at, took, pin_edits, quarantine_edits, is_whole });
        Ok(())
    }
}

fn survey(store: &Store, mut scan: Scan<'_>) -> Result<Vec<Candidate>> {
    (0..=u8::MAX).try_for_each(|shard| add_shard(store, &mut scan, shard))?;
    Ok(scan.finish())
}

/// Each sample starts where the last one ended, in whatever process. Otherwise short-lived
/// commands would all evict from the same few shards.
fn sample(store: &Store, mut scan: Scan<'_>) -> Result<Vec<Candidate>> {
    let first = store.counted(Counter::SampledShards) as u8;
    for step in 0..=u8::MAX {
        add_shard(store, &mut scan, first.wrapping_add(step))?;
        store.count(Counter::SampledShards, 1);
        if scan.ready >= SAMPLE {
            break;
        }
    }
    let mut candidates = scan.finish();
    candidates.truncate((candidates.len() / 8).max(64));
    candidates.shrink_to_fit();
    Ok(candidates)
}

/// Pins and refs have no shards, and go with the first.
fn add_shard(store: &Store, scan: &mut Scan<'_>, shard: u8) -> Result<()> {
    let names = if shard == 0 { &[Bin::Pins, Bin::Refs][..] } else { &[] };
    let bins = [Bin::Objects(shard), Bin::Actions(shard)];
    bins.iter()
        .chain(names)
        .filter(|&&bin| store.entries(bin) > 0)
        .try_for_each(|&bin| scan.add(bin))
}
