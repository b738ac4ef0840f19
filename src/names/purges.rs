//! What `key rm --all` has ended in one scope.

use std::collections::BTreeMap;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

/// Of the prefixes and their times together, so that a record stays small.
const MAX_WEIGHT: usize = 3000;

/// For each start of `<space>/<key>`, the time up to which its writes are ended.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Purges(BTreeMap<String, End>);

/// With the time that it came with, if that was still in the future here.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
struct End(SystemTime, Option<SystemTime>);

impl Purges {
    pub fn covers(&self, key: &str, written: SystemTime) -> bool {
        self.0.iter().any(|(prefix, end)| written <= end.0 && key.starts_with(prefix))
    }

    pub fn add(&mut self, prefix: &str, until: SystemTime) {
        self.insert(prefix, End(until, None));
    }

    /// If the list grows too long, its oldest entries come to cover more than was asked.
    fn insert(&mut self, prefix: &str, end @ End(until, _): End) {
        if self.covers(prefix, until) {
            return;
        }
        self.0.retain(|other, end| end.0 > until || !other.starts_with(prefix));
        self.0.insert(prefix.into(), end);
        while self.0.keys().map(|prefix| 2 * prefix.len() + 80).sum::<usize>() > MAX_WEIGHT
            && let Some((oldest, &end)) =
                self.0.iter().filter(|it| !it.0.is_empty()).min_by_key(|it| it.1.0)
        {
            let space = oldest.split_inclusive('/').next().filter(|space| space != oldest);
            let wider = space.unwrap_or_default().to_owned();
            self.0.remove(&oldest.clone());
            let wide = self.0.entry(wider).or_insert(end);
            wide.0 = wide.0.max(end.0);
        }
    }

    /// A host whose clock is ahead must not end what is written from `now` on.
    pub fn merged(mut self, other: &Self, now: SystemTime) -> Self {
        for (prefix, &End(until, claimed)) in &other.0 {
            let first = claimed.unwrap_or(until);
            if self.0.get(prefix).is_none_or(|own| own.1.unwrap_or(own.0) < first) {
                self.insert(
                    prefix,
                    End(until.min(now), claimed.or((until > now).then_some(until))),
                );
            }
        }
        self
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn at(seconds: u64) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_secs(seconds)
    }

    #[test]
    fn it_covers_earlier_writes_under_its_prefix() {
        let mut purges = Purges::default();
        purges.add("saves/npm/", at(10));
        let asked = [("saves/npm/1", 10), ("saves/npm/1", 11), ("saves/pip/1", 5), ("go/npm/1", 5)];
        assert_eq!(
            asked.map(|(key, time)| purges.covers(key, at(time))),
            [true, false, false, false]
        );
    }

    #[test]
    fn one_from_the_future_ends_when_it_is_first_seen() {
        let mut ahead = Purges::default();
        ahead.add("saves/", at(100));
        let seen = Purges::default().merged(&ahead, at(10));
        assert_eq!(
            [20, 200].map(|now| seen.clone().merged(&ahead, at(now))),
            [seen.clone(), seen.clone()]
        );
        assert_eq!([10, 11].map(|time| seen.covers("saves/a", at(time))), [true, false]);
    }

    #[test]
    fn however_many_there_are_it_stays_small_and_forgets_none() {
        let prefix =
            |number: u64| format!("space{}/{}", number % 70, "k".repeat(number as usize % 500 + 1));
        let mut purges = Purges::default();
        (1..600).for_each(|number| purges.add(&prefix(number), at(number)));
        assert!((1..600).all(|number| purges.covers(&prefix(number), at(number))));
        assert!(
            !purges.covers(&prefix(599), at(600))
                && serde_json::to_vec(&purges).unwrap().len() < 4000
        );
    }
}
