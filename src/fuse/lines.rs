//! Queues that let only so many jobs with the same key run at once. The rest take no thread.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};
use std::hash::Hash;

use parking_lot::Mutex;

pub(super) struct Lines<K, J> {
    most_running: usize,
    /// How many run, and those that wait.
    lines: Mutex<HashMap<K, (usize, VecDeque<J>)>>,
}

impl<K: Eq + Hash, J> Lines<K, J> {
    pub fn new(most_running: usize) -> Self {
        Self { most_running, lines: Mutex::default() }
    }

    /// Gives `job` back if it may start. Whoever runs it then calls [`Self::next`].
    pub fn join(&self, key: K, job: J) -> Option<J> {
        let mut lines = self.lines.lock();
        let (running, waiting) = lines.entry(key).or_default();
        if *running == self.most_running {
            waiting.push_back(job);
            return None;
        }
        *running += 1;
        Some(job)
    }

    /// The job that takes the place of one that has ended.
    pub fn next(&self, key: K) -> Option<J> {
        let mut lines = self.lines.lock();
        let Entry::Occupied(mut line) = lines.entry(key) else { return None };
        let (running, waiting) = line.get_mut();
        let next = waiting.pop_front();
        *running -= usize::from(next.is_none());
        if *running == 0 {
            line.remove();
        }
        next
    }

    pub fn take_waiting(&self, key: &K) -> VecDeque<J> {
        self.lines.lock().get_mut(key).map(|line| std::mem::take(&mut line.1)).unwrap_or_default()
    }
}
