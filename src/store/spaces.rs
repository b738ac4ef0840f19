//! Hits, misses and bytes for each space of keys, in a table that no client can grow, and their events.

use std::collections::{BTreeMap, HashMap};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::shared::{SpaceRow, Word};
use super::{Actor, EventKind, KeyUse, Store};
use crate::clock;
use crate::digest::Digest;
use crate::names::Space;

/// These have the first rows for good. The first counts for all spaces that have none.
const BUILT_IN: [&str; 10] =
    ["other", "bazel", "ccache", "go", "gradle", "hosts", "nx", "saves", "sccache", "turbo"];

/// A process logs so many of tools' uses, and earns one more each second. It sums up the rest, or they would push all
/// else out of the log.
const MAX_LOGGED: u64 = 4000;

/// Something that happened in a space, with its bytes.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Traffic {
    Hit(u64),
    Miss,
    Write(u64),
    /// Of an output that belongs to a hit.
    Read(u64),
}

impl Traffic {
    fn event(self, used: KeyUse) -> EventKind {
        match self {
            Self::Hit(_) | Self::Read(_) => EventKind::Hit(used),
            Self::Miss => EventKind::Miss(used),
            Self::Write(_) => EventKind::Saved(used),
        }
    }
}

/// This process's uses of tools' keys.
#[derive(Default)]
pub(super) struct Tally {
    second: u64,
    logged: u64,
    /// The rest, with their number and their bytes.
    summed: HashMap<(Traffic, String, Actor), (u64, u64)>,
}

pub(super) type SharedTally = Mutex<Tally>;

#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct SpaceCounts {
    pub hits: u64,
    pub misses: u64,
    pub hit_bytes: u64,
    pub writes: u64,
    pub written_bytes: u64,
}

impl Store {
    /// Counts the use of a key, and logs it.
    pub fn log_traffic(&self, traffic: Traffic, used: KeyUse) {
        self.count_traffic(&used.space, traffic);
        let (kind, size) = match traffic {
            Traffic::Hit(size) | Traffic::Read(size) => (Traffic::Hit(0), size),
            Traffic::Miss => (Traffic::Miss, 0),
            Traffic::Write(size) => (Traffic::Write(0), size),
        };
        let (second, mut tally) = (clock::millis() / 1000, self.tally.lock());
        (tally.second, tally.logged) =
            (second, tally.logged.saturating_sub(second.saturating_sub(tally.second)));
        if tally.logged >= MAX_LOGGED && used.space != Space::SAVES {
            let sums = tally.summed.entry((kind, used.space, used.actor)).or_default();
            return *sums = (sums.0 + 1, sums.1.saturating_add(size));
        }
        tally.logged += 1;
        drop(tally);
        self.log_event(kind.event(KeyUse { size, ..used }));
    }

    pub(super) fn flush_traffic(&self) {
        let summed = std::mem::take(&mut self.tally.lock().summed);
        for ((kind, space, actor), (count, size)) in summed {
            self.log_event(kind.event(KeyUse {
                key: None,
                count,
                size,
                ..KeyUse::new(&space, "", actor)
            }));
        }
    }

    pub fn count_traffic(&self, space: &str, traffic: Traffic) {
        let is_in_use = !matches!(traffic, Traffic::Miss);
        let [hits, misses, hit_bytes, writes, written_bytes] =
            &self.space_row(space, is_in_use).counters;
        match traffic {
            Traffic::Hit(bytes) => drop((hits.add(1), hit_bytes.add(bytes))),
            Traffic::Read(bytes) => drop(hit_bytes.add(bytes)),
            Traffic::Miss => drop(misses.add(1)),
            Traffic::Write(bytes) => drop((writes.add(1), written_bytes.add(bytes))),
        }
    }

    fn space_row(&self, space: &str, is_in_use: bool) -> &SpaceRow {
        let rows = &self.shared.spaces;
        if let Some(place) = BUILT_IN.iter().position(|&name| name == space) {
            return &rows[place];
        }
        let (claim, mut name) = (Digest::of(space).prefix() | 1, [0; Space::MAX_LEN]);
        name.iter_mut().zip(space.bytes()).for_each(|(place, byte)| *place = byte);
        // Anyone can miss under any name, so that never takes the last eight rows.
        let claimable = if is_in_use { rows.len() } else { rows.len() - 8 };
        for (place, row) in rows.iter().enumerate().skip(BUILT_IN.len()) {
            if place < claimable && row.claim.replace_if(0, claim) {
                row.name
                    .iter()
                    .zip(name.as_chunks().0)
                    .for_each(|(word, &bytes)| word.set(u64::from_be_bytes(bytes)));
            }
            if row.claim.get() == claim {
                return row;
            }
        }
        &rows[0]
    }

    /// The spaces in which anything has happened.
    pub fn space_counts(&self) -> BTreeMap<String, SpaceCounts> {
        let describe = |(place, row): (usize, &SpaceRow)| {
            let claimed = || {
                let bytes = row.name.each_ref().map(|word| word.get().to_be_bytes());
                let name: Space = str::from_utf8(bytes.as_flattened())
                    .ok()?
                    .trim_end_matches('\0')
                    .parse()
                    .ok()?;
                Some(name.as_str().to_owned())
            };
            let name = BUILT_IN.get(place).map(ToString::to_string).or_else(claimed)?;
            let counts @ [hits, misses, hit_bytes, writes, written_bytes] =
                row.counters.each_ref().map(Word::get);
            (counts != [0; 5])
                .then_some((name, SpaceCounts { hits, misses, hit_bytes, writes, written_bytes }))
        };
        self.shared.spaces.iter().enumerate().filter_map(describe).collect()
    }
}
