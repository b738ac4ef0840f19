//! Trees: `Directory` messages of the Remote Execution API v2, and walks over them.

mod decoding;
mod flat_tree;
mod message;
mod properties;
mod showing;
mod walk;

pub(crate) use flat_tree::{FlatTree, Member};
pub(crate) use message::{Directory, Entry, Kind, MAX_MESSAGE, may_start_message};
pub(crate) use properties::{Properties, Time};
pub(crate) use showing::Owner;
pub(crate) use walk::{Members, load, load_with, walk};

/// How many directories may lie below a tree's root, one inside the other.
pub(crate) const MAX_DEPTH: usize = 256;
/// With every use of a repeated subtree counted.
pub(crate) const MAX_ENTRIES: u64 = 10_000_000;
