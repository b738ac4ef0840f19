//! The owner, modes and times that mounts of every kind show for a tree's entries.

use super::{Properties, Time};
use crate::digest::Digest;

/// Whom a mount shows as the owner of all in it.
#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
pub(crate) struct Owner {
    pub uid: u32,
    pub gid: u32,
    /// Whether a tree's entries show as writable by them, so that an overlay on it is.
    pub may_write: bool,
}

impl Owner {
    pub fn read_only((uid, gid): (u32, u32)) -> Self {
        Self { uid, gid, may_write: false }
    }

    pub fn file_mode(self, recorded: Properties, is_executable: bool) -> u16 {
        self.opened_up(recorded.mode().unwrap_or(if is_executable { 0o555 } else { 0 }), 0o444)
    }

    pub fn directory_mode(self, recorded: Properties) -> u16 {
        self.opened_up(recorded.mode().unwrap_or(0), 0o555)
    }

    /// The recorded mode, with no permission added for others. An entry without one has the `usual`.
    pub fn own_mode(self, recorded: Properties, usual: u16) -> u16 {
        recorded.mode().map_or(usual, |mode| self.opened_up(mode, 0))
    }

    fn opened_up(self, mode: u32, least: u32) -> u16 {
        (mode | least | if self.may_write { 0o200 } else { 0 }) as u16
    }
}

impl Properties {
    /// The recorded time, or else one that is drawn from the tree's root.
    pub fn shown_time(self, root: Digest) -> Time {
        self.modified.unwrap_or_else(|| Time::drawn_from(root))
    }
}
