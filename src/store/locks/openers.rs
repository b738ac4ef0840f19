//! For whom a mount holds something. The locks are all the daemon's, so each open file also has a word
//! in the shared state that names the thread which opened it.
//!
//! This is only for people to read. Where a word is missing, the daemon is named.

use std::collections::HashMap;
use std::fs;
use std::sync::Arc;

use super::{Hold, LockKey, Locks, Process};
use crate::store::shared::{SLOTS, word_for};

/// A word has bits of the key, then the daemon's slot, then this many for the thread.
const THREAD_BITS: u32 = 22;
const MAX_PROBES: u64 = 16;

fn tag(key: LockKey, slot: usize) -> u64 {
    let key = key.number << 1 | u64::from(key.domain == super::Domain::Tree);
    key.wrapping_mul(SLOTS as u64).wrapping_add(slot as u64) << THREAD_BITS >> THREAD_BITS
}

/// Names a thread until it is dropped.
pub(crate) struct Opener {
    locks: Arc<Locks>,
    place: u64,
    word: u64,
}

impl Hold {
    pub fn name_opener(&self, thread: u32) -> Option<Opener> {
        let Self { locks, key } = self;
        let thread =
            Some(u64::from(thread)).filter(|thread| (1..1 << THREAD_BITS).contains(thread))?;
        let (word, first) =
            (tag(*key, locks.slot) << THREAD_BITS | thread, fastrand::u32(..).into());
        let place = (first..first + MAX_PROBES)
            .find(|&place| word_for(&locks.shared.openers, place).replace_if(0, word))?;
        Some(Opener { locks: locks.clone(), place, word })
    }
}

impl Drop for Opener {
    fn drop(&mut self) {
        word_for(&self.locks.shared.openers, self.place).replace_if(self.word, 0);
    }
}

/// The threads that were named at one moment.
pub(crate) struct Openers(HashMap<u64, Vec<u32>>);

impl Openers {
    /// The processes for which `holder` holds `key`, or else itself.
    pub fn behind(&self, key: LockKey, holder: Process) -> Vec<Process> {
        let threads = self.0.get(&tag(key, holder.slot)).into_iter().flatten();
        let mut pids = Vec::from_iter(threads.map(|&it| process_of(it).unwrap_or(holder.pid)));
        pids.extend(pids.is_empty().then_some(holder.pid));
        pids.sort_unstable();
        pids.dedup();
        pids.into_iter().map(|pid| Process { pid, worker: None, ..holder }).collect()
    }
}

fn process_of(thread: u32) -> Option<u32> {
    let status = fs::read(format!("/proc/{thread}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    status.lines().find_map(|line| line.strip_prefix("Tgid:"))?.trim().parse().ok()
}

impl Locks {
    pub fn openers(&self) -> Openers {
        let mut threads = HashMap::<_, Vec<_>>::new();
        for word in self.shared.openers.iter().map(|word| word.get()).filter(|&word| word != 0) {
            threads.entry(word >> THREAD_BITS).or_default().push(word as u32 % (1 << THREAD_BITS));
        }
        Openers(threads)
    }

    /// Takes out what a dead process with this one's slot has left.
    pub(in crate::store) fn clear_openers(&self) {
        for word in &self.shared.openers {
            let value = word.get();
            if value != 0 && (value >> THREAD_BITS) as usize % SLOTS == self.slot {
                word.replace_if(value, 0);
            }
        }
    }
}
