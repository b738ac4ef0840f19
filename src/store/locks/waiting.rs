//! Waiting for a lock, and giving up on a process that keeps one.
//!
//! One piece of work may wait several times, or behind others that wait. Those waits must not add
//! up, so the first to run out marks the holder as stuck, for all processes. Waits on a marked
//! process are short. The mark goes when that process next gets a lock.

use std::time::{Duration, Instant};

use super::slot_key;
use super::{LockKey, Locks, Process};
use crate::backoff::Backoff;
use crate::error::{Result, err};

/// How long anything waits for a lock. Only a stopped process keeps one for so long.
pub(crate) const LOCK_TIMEOUT: Duration = Duration::from_secs(20);
/// Enough for a process that has been continued to let go.
const STUCK_TIMEOUT: Duration = Duration::from_millis(500);

impl Locks {
    /// Calls `take` until it gets `key`.
    pub(super) fn wait_for<T>(
        &self,
        key: LockKey,
        mut take: impl FnMut() -> Result<Option<T>>,
    ) -> Result<T> {
        crate::wait::assert_allowed();
        let (start, mut backoff) = (Instant::now(), Backoff::new(LOCK_TIMEOUT));
        let mut first_holder = None;
        let holder = loop {
            if let Some(taken) = take()? {
                self.note_progress();
                return Ok(taken);
            }
            let mut holder = None;
            if start.elapsed() > STUCK_TIMEOUT {
                holder = self.holder(key)?;
                first_holder = first_holder.or(holder);
            }
            if holder.is_some_and(|holder| self.is_stuck(holder.slot)) || !backoff.wait() {
                break holder;
            }
        };
        // A lock that changed hands went down a queue of others that wait for the stuck one.
        let culprit = match holder {
            Some(holder) if self.is_stuck(holder.slot) => Some(holder),
            Some(holder) if Some(holder) == first_holder => {
                self.shared.slots[holder.slot].stuck.set(1);
                Some(holder)
            }
            _ => self.some_stuck_process().or(holder),
        };
        let culprit = culprit.map_or("another process".to_owned(), |process| process.to_string());
        let path = self.run.path().parent().unwrap_or(self.run.path());
        Err(err!(
            Stuck,
            "{culprit} does not let go of a lock on the store {path:?}; if it is stopped, continue or kill it"
        ))
    }

    /// This process has got a lock, so it is not stopped.
    pub(super) fn note_progress(&self) {
        self.shared.slots[self.slot].stuck.replace_if(1, 0);
    }

    fn is_stuck(&self, slot: usize) -> bool {
        self.shared.slots[slot].stuck.get() == 1
    }

    fn some_stuck_process(&self) -> Option<Process> {
        let mut marked = (0..self.shared.used_slots().len()).filter(|&slot| self.is_stuck(slot));
        marked.find_map(|slot| self.holder(slot_key(slot)).ok()?)
    }
}
