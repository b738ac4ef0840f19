//! The candidates that a process's writers and its background thread all draw from.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};

use super::candidates::{Candidate, Class, Scan};
use super::protection::Protections;
use crate::error::{Error, ErrorKind, Result};
use crate::names::NameKind;
use crate::store::{Area, Counter, Store};

/// Up to this many objects, every one is looked at, and the order of eviction is exact.
const EXACT_UP_TO: u64 = 50_000;
/// Above, whole shards are looked at until this many candidates are found, and the oldest eighth
/// of them is taken. Digests are uniform, so any shard is a fair sample.
const SAMPLE: usize = 16_384;
/// With more uploads than this, and nothing else to evict, a sample of this size does. An outage
/// would otherwise cost every writer a scan, since no upload is given up for headroom.
const SAMPLE_OF_UPLOADS: usize = 512;
const MAX_QUEUE: usize = 65_536;

pub(super) struct Queue {
    store: Arc<Store>,
    /// Locked through a scan, so that threads which need one at the same time share it.
    state: Mutex<State>,
    /// What the last scan found that no eviction can free.
    kept_bytes: AtomicU64,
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
    /// What was last logged about broken pins.
    broken_pins: Vec<String>,
}

#[derive(Clone, Copy)]
struct Scanned {
    at: Instant,
    took: Duration,
    pin_edits: u64,
    quarantine_edits: u64,
}

impl Scanned {
    /// Whether the scan is at least `least` old, and `times` as old as it took.
    fn is_older_than(&self, least: Duration, times: u32) -> bool {
        self.at.elapsed() > least.max(self.took * times)
    }
}

impl Queue {
    pub fn new(store: Arc<Store>) -> Self {
        Self { store, state: Mutex::default(), kept_bytes: 0.into() }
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
                self.kept_bytes.store(state.rescan(&self.store, protections)?, Ordering::Relaxed);
                return Ok(Next::Rescanned);
            }
            Ok(match state.candidates.pop_if(|candidate| may_go(candidate)) {
                Some(candidate) => Next::Candidate(candidate),
                None if is_empty => Next::Nothing,
                None => Next::TooDear,
            })
        })
    }

    pub fn kept_bytes(&self) -> u64 {
        self.kept_bytes.load(Ordering::Relaxed)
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
                scanned.pin_edits != store.edits(Area::PINS) || next == Some(Class::AwaitingUpload);
            let newly_quarantined = store.entries(Area::Quarantine) > 0
                && scanned.quarantine_edits != store.edits(Area::Quarantine)
                && next.is_none_or(|next| next > Class::Quarantined);
            !(newly_quarantined
                || scanned.is_older_than(Duration::from_secs(1), 100)
                || something_may_come_first && scanned.is_older_than(Duration::from_millis(20), 5))
        })
    }

    /// Returns how many bytes no eviction can free.
    fn rescan(&mut self, store: &Store, protections: &Protections) -> Result<u64> {
        let started = Instant::now();
        self.candidates = Vec::new();
        store.flush_uses();
        store.trim_events();
        store.sweep_leftovers(false)?;
        store.audit_all()?;
        let (pin_edits, quarantine_edits) =
            (store.edits(Area::PINS), store.edits(Area::Quarantine));
        let (candidates, kept_bytes) = search(store, protections)?;
        self.candidates = candidates;
        self.candidates.reverse();
        let broken = protections.current(store)?.broken_pins(store)?;
        for pin in broken.iter().filter(|pin| self.broken_pins.binary_search(pin).is_err()) {
            log::error!("{pin}");
        }
        self.broken_pins = broken;
        let (at, took) = (Instant::now(), started.elapsed());
        self.scanned = Some(Scanned { at, took, pin_edits, quarantine_edits });
        Ok(kept_bytes)
    }
}

/// The next candidates in their order, and about how many bytes no eviction can free.
fn search(store: &Store, protections: &Protections) -> Result<(Vec<Candidate>, u64)> {
    let started = Instant::now();
    let has_many_uploads = store.entries(Area::Uploads) > SAMPLE_OF_UPLOADS as u64;
    let has_only_uploads = has_many_uploads && store.has_only_uploads();
    let keys = (0..=u8::MAX).map(|shard| store.entries(Area::Names(NameKind::Tool, shard)));
    let is_large = keys.fold(0, u64::saturating_add).max(store.object_count()) > EXACT_UP_TO;
    let mut scan = match has_only_uploads {
        true => Scan::without_uploads(store, protections, MAX_QUEUE),
        false => Scan::new(store, protections, MAX_QUEUE)?,
    };
    let is_enough = |scan: &Scan<'_>| {
        has_only_uploads && scan.found >= SAMPLE_OF_UPLOADS || is_large && scan.ready >= SAMPLE
    };
    scan.add(Area::Quarantine)?;
    // Each sample starts where the last one ended, in whatever process. Otherwise short-lived
    // commands would all evict from the same few shards.
    let (first, mut shards) = (store.counter(Counter::SampledShards) as u8, 0);
    while shards == 0 || shards < 256 && !is_enough(&scan) {
        let areas = Area::in_shard(first.wrapping_add(shards as u8));
        areas.filter(|&area| store.entries(area) > 0).try_for_each(|area| scan.add(area))?;
        shards += 1;
    }
    store.count(Counter::SampledShards, shards);
    if has_many_uploads && !has_only_uploads && scan.ready == 0 {
        store.note_only_uploads(started.elapsed() * 100);
    }
    let kept_bytes = (scan.kept_bytes / shards).saturating_mul(256);
    let mut candidates = scan.finish();
    if shards < 256 {
        candidates.truncate((candidates.len() / 8).max(64));
        candidates.shrink_to_fit();
    }
    Ok((candidates, kept_bytes))
}
