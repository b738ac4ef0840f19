//! One transfer for all who want it, across threads and processes.

use std::num::NonZero;
use std::thread;
use std::time::{Duration, Instant};

use lru::LruCache;
use parking_lot::Mutex;

use super::Cache;
use crate::clock::Backoff;
use crate::digest::Digest;
use crate::error::{Error, ErrorKind, Result, err};
use crate::store::{Domain, LockKey, RemoteItem};

/// How long a transfer may show no sign of life before a waiter starts its own.
const STALL: Duration = Duration::from_secs(10);

const LONGEST_PAUSE: Duration = Duration::from_millis(100);

#[derive(Clone, Copy)]
pub(super) enum Direction {
    Down,
    Up,
}

/// How this process's latest transfers ended. Those who waited for one take its outcome, where they
/// would otherwise each try in turn, and fail as slowly.
pub(super) struct Outcomes(Mutex<LruCache<u64, (Instant, Outcome)>>);

type Outcome = Result<(), (ErrorKind, String)>;

impl Default for Outcomes {
    fn default() -> Self {
        Self(Mutex::new(LruCache::sparse(NonZero::new(1024).unwrap_or(NonZero::<usize>::MIN))))
    }
}

impl Cache {
    /// Runs `transfer`, unless `is_done` or another's transfer makes that needless. Waits for others
    /// as long as they get on, or at most `patience`.
    pub(super) fn shared(
        &self,
        direction: Direction,
        item: RemoteItem,
        patience: Option<Duration>,
        is_done: impl Fn() -> Result<bool>,
        transfer: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let key = |turn: u64| {
            let words = [direction as u64, item.hash(), turn].map(u64::to_le_bytes);
            LockKey::of(Domain::Task, Digest::of(words.as_flattened()))
        };
        let (id, began) = (key(0).number(), Instant::now());
        let mut backoff = Backoff::new(patience.unwrap_or(Duration::from_secs(u32::MAX.into())));
        // A stopped process keeps its lock, so taking over means moving on to the next turn's.
        let (mut turn, mut last_heartbeat) =
            (0, (self.store.remote_state.last_heartbeat(item), began));
        let _lock = loop {
            let lock = self.store.locks.lock_within(key(turn), Duration::ZERO)?;
            if is_done()? {
                return Ok(());
            }
            if let (Direction::Down, Some((ended, outcome))) =
                (direction, self.inner.outcomes.0.lock().get(&id))
                && *ended > began
            {
                return outcome.clone().map_err(|(kind, message)| Error::new(kind, message));
            }
            if let Some(lock) = lock {
                break lock;
            }
            let heartbeat = self.store.remote_state.last_heartbeat(item);
            if heartbeat.is_some() && heartbeat != last_heartbeat.0 {
                last_heartbeat = (heartbeat, Instant::now());
            } else if last_heartbeat.1.elapsed() > STALL {
                (turn, last_heartbeat.1) = (turn + 1, Instant::now());
            }
            if !backoff.wait() {
                return Err(err!(Unavailable, "the remote is slow to answer"));
            }
            // Hundreds may wait for one long download, and must leave it the processor.
            thread::sleep((began.elapsed() / 32).min(LONGEST_PAUSE));
        };
        self.store.remote_state.heartbeat(item);
        let result = transfer();
        let outcome = result.as_ref().copied().map_err(|error| (error.kind(), error.to_string()));
        // What is too long for a tree may still do for a waiter that wants it as a file.
        if !matches!(outcome, Err((ErrorKind::NotATree, _))) {
            self.inner.outcomes.0.lock().put(id, (Instant::now(), outcome));
        }
        result
    }
}
