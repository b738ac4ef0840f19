//! The kinds of mutable name, as the rows of one table. All other code works from a row.

pub(crate) mod action_result;
mod key;

use std::collections::BTreeSet;
use std::ops::Deref;

pub(crate) use key::NameKey;

use crate::digest::Digest;

pub(crate) struct Row {
    /// What one name is called: in messages, events, the upload queue and its key on a remote.
    pub noun: &'static str,
    /// Where its records lie in the store.
    pub directory: &'static str,
    /// Whether its names are digests, spread over 256 shards. If not, a name is any path component.
    pub is_sharded: bool,
    /// The first of the counts in `run/state` that its directories use.
    pub first_count: usize,
    /// Whether a name keeps its target from eviction. If not, the name goes when its target does.
    pub protects: bool,
    /// Whether only its creator, root and the store's owner may change a name.
    pub is_owned: bool,
    /// Whether names go to the remote, and come from there.
    pub travels: bool,
    /// With a format, a name's target is its own content, which travels in its place and is evicted
    /// like an object. Without, the name is a link to an object or a tree.
    pub content: Option<Format>,
}

/// How to find the objects that a name's content mentions, which must reach a remote before it.
pub(crate) struct Format {
    /// The longest content that is read into memory.
    pub longest: u64,
    /// Plain objects, and objects that list further ones.
    pub mentions: fn(&[u8]) -> (Digests, Digests),
    /// What one of the latter lists.
    pub listed: fn(&[u8]) -> Digests,
}

type Digests = BTreeSet<Digest>;

static TABLE: [Row; 3] = [
    Row {
        noun: "pin",
        directory: "pins",
        is_sharded: false,
        first_count: 512,
        protects: true,
        is_owned: true,
        travels: false,
        content: None,
    },
    Row {
        noun: "ref",
        directory: "refs",
        is_sharded: false,
        first_count: 513,
        protects: false,
        is_owned: true,
        travels: true,
        content: None,
    },
    // Bazel's action cache. Its users trust each other's results, and overwrite them.
    Row {
        noun: "action",
        directory: "ac",
        is_sharded: true,
        first_count: 256,
        protects: false,
        is_owned: false,
        travels: true,
        content: Some(action_result::FORMAT),
    },
];

// The collector watches one directory for new protections.
const _: () = {
    let mut index = 0;
    while index < TABLE.len() {
        assert!(TABLE[index].protects == (index == Namespace::PINS.0 as usize));
        index += 1;
    }
};

/// A row of the table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Namespace(u8);

impl Namespace {
    pub const PINS: Self = Self(0);
    pub const REFS: Self = Self(1);
    pub const ACTIONS: Self = Self(2);

    pub fn all() -> impl Iterator<Item = Self> + Clone {
        (0..TABLE.len() as u8).map(Self)
    }

    pub fn called(noun: &str) -> Option<Self> {
        Self::all().find(|namespace| namespace.noun.eq_ignore_ascii_case(noun))
    }
}

impl Deref for Namespace {
    type Target = Row;

    fn deref(&self) -> &Row {
        &TABLE[usize::from(self.0)]
    }
}
