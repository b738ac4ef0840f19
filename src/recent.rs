//! Bounded memory of what was worked out for a digest.

use lru::LruCache;
use parking_lot::Mutex;

use crate::digest::Digest;

type Weighed<V> = LruCache<Digest, (V, usize)>;

/// Keeps the most recently used values, up to a total weight of `BUDGET`.
///
/// `ALWAYS_KEPT` of them stay whatever they weigh. Otherwise two large trees that are read at the
/// same time would evict each other, and be worked out anew for every file.
pub(crate) struct Recent<V, const BUDGET: usize, const ALWAYS_KEPT: usize = 8> {
    /// With their total weight.
    values: Mutex<(Weighed<V>, usize)>,
}

impl<V, const BUDGET: usize, const ALWAYS_KEPT: usize> Default for Recent<V, BUDGET, ALWAYS_KEPT> {
    fn default() -> Self {
        Self { values: Mutex::new((LruCache::unbounded(), 0)) }
    }
}

impl<V: Clone, const BUDGET: usize, const ALWAYS_KEPT: usize> Recent<V, BUDGET, ALWAYS_KEPT> {
    pub fn get(&self, digest: Digest) -> Option<V> {
        self.values.lock().0.get(&digest).map(|(value, _)| value.clone())
    }

    pub fn put(&self, digest: Digest, value: V, weight: usize) {
        let (values, total) = &mut *self.values.lock();
        *total += weight;
        *total -= values.put(digest, (value, weight)).map_or(0, |(_, weight)| weight);
        while *total > BUDGET && values.len() > ALWAYS_KEPT {
            *total -= values.pop_lru().map_or(0, |(_, (_, weight))| weight);
        }
    }

    /// Whether there was anything to forget.
    pub fn forget(&self, digest: Digest) -> bool {
        let (values, total) = &mut *self.values.lock();
        values.pop(&digest).map(|(_, weight)| *total -= weight).is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(number: usize) -> Digest {
        Digest::of(number.to_string())
    }

    #[test]
    fn heavy_values_that_are_used_in_turn_do_not_evict_each_other() {
        let recent = Recent::<(), 100>::default();
        (0..3).for_each(|number| recent.put(key(number), (), 1000));
        assert!((0..3).all(|number| recent.get(key(number)).is_some()));
    }

    #[test]
    fn the_least_recently_used_go_once_the_budget_is_spent() {
        let recent = Recent::<(), 100>::default();
        (0..20).for_each(|number| recent.put(key(number), (), 5));
        recent.get(key(0));
        recent.put(key(20), (), 10);
        let gone = (0..=20).filter(|&number| recent.get(key(number)).is_none());
        assert_eq!(Vec::from_iter(gone), [1, 2]);
    }
}
