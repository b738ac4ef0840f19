//! One transfer for all who want it, across threads and processes.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use derive_new::new;

use super::recent::Recent;
use super::upstream::most_transfers;
use crate::backoff::Backoff;
use crate::digest::Digest;
use crate::error::{ErrorKind, Result, err};
use crate::remote::BRIEF;
use crate::store::{Domain, LockKey, Locks, RemoteItem, RemoteState};
use crate::turnstile::Turnstile;
use crate::wait::Wait;

/// How long a transfer may show no sign of life before a waiter starts its own.
const STALL: Duration = Duration::from_secs(10);

const LONGEST_PAUSE: Duration = Duration::from_millis(100);

#[derive(Clone, Copy)]
pub(super) enum Direction {
    Down,
    Up,
}

#[derive(new)]
pub(super) struct Transfers {
    locks: Arc<Locks>,
    remote_state: Arc<RemoteState>,
    /// A download that has its lock keeps descriptors, so a crowd waits here first.
    #[new(value = "Turnstile::new(most_transfers())")]
    downloads: Arc<Turnstile>,
    /// How this process's latest transfers ended. Those who waited for one take its outcome, where
    /// they would otherwise each try in turn, and fail as slowly.
    #[new(default)]
    outcomes: Recent<(Instant, Result<()>), 1024>,
}

impl Transfers {
    /// Runs `transfer`, unless `is_done` or another's transfer makes that needless. Waits for others
    /// as long as they get on, or briefly if `wait` says so.
    pub fn once(
        &self,
        wait: Wait,
        direction: Direction,
        item: RemoteItem,
        is_done: impl Fn() -> Result<bool>,
        transfer: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let key = |turn: u64| {
            let words = [direction as u64, item.hash(), turn].map(u64::to_le_bytes);
            Digest::of(words.as_flattened())
        };
        let (id, began) = (key(0), Instant::now());
        let mut backoff =
            Backoff::new(if wait.is_brief { BRIEF } else { Duration::from_secs(u32::MAX.into()) });
        // A stopped process keeps its lock, so taking over means moving on to the next turn's.
        let (mut turn, mut last_heartbeat) = (0, (self.remote_state.last_heartbeat(item), began));
        let _rights = loop {
            let pass = match direction {
                Direction::Up => None,
                Direction::Down if let Some(pass) = self.downloads.try_enter() => Some(pass),
                Direction::Down if is_done()? => return Ok(()),
                Direction::Down => Some(self.downloads.enter(wait.is_brief)),
            };
            let lock = self.locks.try_lock(LockKey::of(Domain::Task, key(turn)))?;
            if is_done()? {
                return Ok(());
            }
            if let (Direction::Down, Some((ended, outcome))) = (direction, self.outcomes.get(id))
                && ended > began
            {
                return outcome;
            }
            if let Some(lock) = lock {
                break (lock, pass);
            }
            drop(pass);
            let heartbeat = self.remote_state.last_heartbeat(item);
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
        self.remote_state.heartbeat(item);
        let result = transfer();
        // What is too long for a tree may still do for a waiter that wants it as a file.
        if !result.as_ref().is_err_and(|error| error.kind() == ErrorKind::NotATree) {
            self.outcomes.put(id, (Instant::now(), result.clone()), 1);
        }
        result
    }
}
