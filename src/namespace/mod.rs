//! The kinds of mutable name, as the rows of one table. All other code works from a row.

pub(crate) mod action_result;
mod key;
mod save_key;
mod tool_key;

use std::collections::BTreeSet;
use std::ops::Deref;

pub(crate) use key::NameKey;
pub(crate) use save_key::SaveKey;
pub(crate) use tool_key::{Space, ToolKey};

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
    pub target: Target,
}

/// What the names of a row point at.
pub(crate) enum Target {
    /// Any object or tree.
    Link,
    /// The name's own content, which travels in its place. Such a name is evicted like an object.
    Content(Format),
    /// The manifest of a save. Its packs travel with the name.
    Manifest,
    /// Whatever an entry of a remote leads to, with that entry in the label. Such a name is evicted like an object.
    Entry,
}

impl Row {
    pub fn content(&self) -> Option<&Format> {
        if let Target::Content(format) = &self.target { Some(format) } else { None }
    }

    pub fn is_link(&self) -> bool {
        matches!(self.target, Target::Link)
    }

    pub fn is_entry(&self) -> bool {
        matches!(self.target, Target::Entry)
    }

    pub fn is_save(&self) -> bool {
        matches!(self.target, Target::Manifest)
    }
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

static TABLE: [Row; 7] = [
    Row {
        noun: "pin",
        directory: "pins",
        is_sharded: false,
        first_count: 512,
        protects: true,
        is_owned: true,
        travels: false,
        target: Target::Link,
    },
    Row {
        noun: "ref",
        directory: "refs",
        is_sharded: false,
        first_count: 513,
        protects: false,
        is_owned: true,
        travels: true,
        target: Target::Link,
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
        target: Target::Content(action_result::FORMAT),
    },
    // By the hash of their key.
    Row {
        noun: "save",
        directory: "saves",
        is_sharded: false,
        first_count: 516,
        protects: false,
        is_owned: false,
        travels: true,
        target: Target::Manifest,
    },
    // Those of users whom others do not trust, by the hash of their uid and key.
    Row {
        noun: "own-save",
        directory: "own-saves",
        is_sharded: false,
        first_count: 517,
        protects: false,
        is_owned: false,
        travels: false,
        target: Target::Manifest,
    },
    // For the root of a tree, a save that has it.
    Row {
        noun: "saved-tree",
        directory: "saved-trees",
        is_sharded: false,
        first_count: 518,
        protects: false,
        is_owned: false,
        travels: false,
        target: Target::Manifest,
    },
    // The keys of build tools, and what other hosts have sent to this one as their remote.
    Row {
        noun: "key",
        directory: "keys",
        is_sharded: true,
        first_count: 519,
        protects: false,
        is_owned: false,
        travels: true,
        target: Target::Entry,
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
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize,
)]
#[serde(try_from = "u8")]
pub(crate) struct Namespace(u8);

impl Namespace {
    pub const PINS: Self = Self(0);
    pub const REFS: Self = Self(1);
    pub const ACTIONS: Self = Self(2);
    pub const SAVES: Self = Self(3);
    pub const OWN_SAVES: Self = Self(4);
    pub const SAVED_TREES: Self = Self(5);
    pub const KEYS: Self = Self(6);

    pub fn all() -> impl Iterator<Item = Self> + Clone {
        (0..TABLE.len() as u8).map(Self)
    }

    pub fn called(noun: &str) -> Option<Self> {
        Self::all().find(|namespace| namespace.noun.eq_ignore_ascii_case(noun))
    }
}

impl TryFrom<u8> for Namespace {
    type Error = &'static str;

    fn try_from(row: u8) -> Result<Self, Self::Error> {
        Self::all().nth(row.into()).ok_or("an unknown kind of name")
    }
}

impl Deref for Namespace {
    type Target = Row;

    fn deref(&self) -> &Row {
        &TABLE[usize::from(self.0)]
    }
}
