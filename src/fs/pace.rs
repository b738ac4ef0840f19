//! What an operation may wait for, and how it says that it needs more.

use super::{Answer, Fail};
use crate::digest::Digest;

/// After this many moves a request waits wherever it is, so that none goes round for ever.
const MOST_MOVES: u8 = 6;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Pace {
    /// Only a few quick system calls: other requests are waiting for this thread.
    Now,
    /// Hashing, syncing, evicting, and other processes' locks.
    Disk,
    Remote,
}

/// Work that many requests may need at once. They take turns, and only the first has a thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Line {
    /// Hashing an object, or decoding a directory.
    Check(Digest),
    /// Looking at a tree's members.
    Survey(Digest),
    /// Waiting for a remover to let go of a digest.
    Hold(Digest),
    /// Whatever needs the content of the draft with this serial number.
    Draft(u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Wait {
    pub pace: Pace,
    pub line: Option<Line>,
}

/// Who asks, and how long the answer may take.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Op {
    pub uid: u32,
    /// The caller's thread id, or 0 if it is outside the daemon's pid namespace.
    pub thread: u32,
    pub pace: Pace,
    line: Option<Line>,
    moves: u8,
}

impl Op {
    pub fn new(uid: u32, thread: u32) -> Self {
        Self { uid, thread, pace: Pace::Now, line: None, moves: 0 }
    }

    /// The same request, where it may wait in that way.
    pub fn allowed(self, Wait { pace, line }: Wait) -> Self {
        Self { pace, line, moves: self.moves.saturating_add(1), ..self }
    }

    pub(super) fn needs(&self, pace: Pace) -> Answer<()> {
        if pace <= self.pace { Ok(()) } else { Err(Fail::Wait(Wait { pace, line: None })) }
    }

    /// Fails unless it is this request's turn in `line`. In another line it would hold up others.
    pub(super) fn needs_turn(&self, line: Line) -> Answer<()> {
        if self.line == Some(line) || self.pace == Pace::Remote || self.moves >= MOST_MOVES {
            return Ok(());
        }
        Err(Fail::Wait(Wait { pace: Pace::Disk, line: Some(line) }))
    }
}
