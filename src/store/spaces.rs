//! Hits, misses and bytes for each space of keys, in a table that no client can grow.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Store;
use super::shared::{SpaceRow, Word};
use crate::digest::Digest;
use crate::names::Space;

/// These have the first rows for good. The first counts for all spaces that have none.
const BUILT_IN: [&str; 10] =
    ["other", "bazel", "ccache", "go", "gradle", "hosts", "nx", "saves", "sccache", "turbo"];

/// Something that happened in a space, with its bytes.
#[derive(Clone, Copy)]
pub(crate) enum Traffic {
    Hit(u64),
    Miss,
    Write(u64),
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct SpaceCounts {
    pub hits: u64,
    pub misses: u64,
    pub hit_bytes: u64,
    pub writes: u64,
    pub written_bytes: u64,
}

impl Store {
    pub fn count_traffic(&self, space: &str, traffic: Traffic) {
        let is_in_use = !matches!(traffic, Traffic::Miss);
        let [hits, misses, hit_bytes, writes, written_bytes] =
            &self.space_row(space, is_in_use).counters;
        match traffic {
            Traffic::Hit(bytes) => drop((hits.add(1), hit_bytes.add(bytes))),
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
