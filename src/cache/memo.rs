//! Bounded memory of what was worked out for a digest, and working it out only once.

use std::collections::HashSet;

use lru::LruCache;
use parking_lot::{Condvar, Mutex};

use crate::digest::Digest;

type Weighed<V> = LruCache<Digest, (V, usize)>;

/// Keeps the most recently used values, up to a total weight of `BUDGET`. The newest always stays.
pub(super) struct Memo<V, const BUDGET: usize> {
    /// With their total weight.
    values: Mutex<(Weighed<V>, usize)>,
    in_progress: Mutex<HashSet<Digest>>,
    finished: Condvar,
}

impl<V, const BUDGET: usize> Default for Memo<V, BUDGET> {
    fn default() -> Self {
        let values = Mutex::new((LruCache::unbounded(), 0));
        Self { values, in_progress: Mutex::default(), finished: Condvar::new() }
    }
}

impl<V: Clone, const BUDGET: usize> Memo<V, BUDGET> {
    pub fn get(&self, digest: Digest) -> Option<V> {
        self.values.lock().0.get(&digest).map(|(value, _)| value.clone())
    }

    pub fn put(&self, digest: Digest, value: V, weight: usize) {
        let (values, total) = &mut *self.values.lock();
        *total += weight;
        *total -= values.put(digest, (value, weight)).map_or(0, |(_, weight)| weight);
        while *total > BUDGET && values.len() > 1 {
            *total -= values.pop_lru().map_or(0, |(_, (_, weight))| weight);
        }
    }

    pub fn forget(&self, digest: Digest) {
        let (values, total) = &mut *self.values.lock();
        *total -= values.pop(&digest).map_or(0, |(_, weight)| weight);
    }

    /// Waits until no other thread works on `digest`, and keeps them off until the result is dropped.
    pub fn turn(&self, digest: Digest) -> Turn<'_> {
        let mut in_progress = self.in_progress.lock();
        while !in_progress.insert(digest) {
            self.finished.wait(&mut in_progress);
        }
        Turn { digest, in_progress: &self.in_progress, finished: &self.finished }
    }
}

pub(super) struct Turn<'a> {
    digest: Digest,
    in_progress: &'a Mutex<HashSet<Digest>>,
    finished: &'a Condvar,
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.in_progress.lock().remove(&self.digest);
        self.finished.notify_all();
    }
}
