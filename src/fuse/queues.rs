//! Queues that let only so many jobs with the same key run at once. The rest take no thread.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};
use std::hash::Hash;

use parking_lot::Mutex;

pub(super) struct KeyedQueues<K, J> {
    max_running: usize,
    /// How many run, and those that wait.
    queues: Mutex<HashMap<K, (usize, VecDeque<J>)>>,
}

impl<K: Eq + Hash, J> KeyedQueues<K, J> {
    pub fn new(max_running: usize) -> Self {
        Self { max_running, queues: Mutex::default() }
    }

    /// Gives `job` back if it may start. Whoever runs it then calls [`Self::next`].
    pub fn join(&self, key: K, job: J) -> Option<J> {
        let mut queues = self.queues.lock();
        let (running, waiting) = queues.entry(key).or_default();
        if *running == self.max_running {
            waiting.push_back(job);
            return None;
        }
        *running += 1;
        Some(job)
    }

    /// The job that takes the place of one that has ended.
    pub fn next(&self, key: K) -> Option<J> {
        let mut queues = self.queues.lock();
        let Entry::Occupied(mut queue) = queues.entry(key) else { return None };
        let (running, waiting) = queue.get_mut();
        let next = waiting.pop_front();
        *running -= usize::from(next.is_none());
        if *running == 0 {
            queue.remove();
        }
        next
    }

    pub fn take_waiting(&self, key: &K) -> VecDeque<J> {
        self.queues
            .lock()
            .get_mut(key)
            .map(|queue| std::mem::take(&mut queue.1))
            .unwrap_or_default()
    }
}
