//! What the ledger says: all that the kernel, or a caller, will go on counting on after a worker.
//!
//! The next release takes these over from this one. They are encoded with postcard, which knows no
//! names: only order counts, here and in every type that they contain. Any change needs a new
//! [`VERSION`], and a reader for the old one.

use std::ffi::OsString;

use serde::{Deserialize, Serialize};

use super::layout::MountDir;
use super::node::{TreeDir, View};
use crate::cache::{
    Caller, EventCursor, ImportRecord, Properties, ReaderRecord, Time, WriterRecord,
};
use crate::digest::{Blob, Digest};
use crate::id::Id;

pub(super) const VERSION: u32 = 1;

/// A record is written after what it names has been made or held, and erased before that is let go.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Record {
    MountedTree(Digest, Properties),
    Inode(InodeRecord),
    Draft(DraftRecord),
    Handle(HandleRecord),
    /// A file that the kernel reads by itself. This one is erased only after the file is closed.
    Backing(u32),
    /// What a command holds through its handle.
    Hold {
        handle: u64,
        id: Id,
    },
    /// How far a command has read the events.
    Events {
        handle: u64,
        cursor: EventCursor,
    },
    /// Handles with lower numbers may have been closed during a crash.
    Suspects {
        below: u64,
    },
    Handover(Handover),
    /// The claim that has the rest of a command's holds.
    Claim {
        handle: u64,
        number: u64,
    },
}

/// The start of a SHA-256 of what an inode stands for.
pub(super) type Identity = [u8; 24];

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct InodeRecord {
    pub ino: u64,
    pub identity: Identity,
    pub is_retired: bool,
    pub lookups: u64,
    pub node: NodeRecord,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum NodeRecord {
    MountDir(MountDir),
    Object(Blob, View),
    Draft { serial: u64 },
    Symlink { target: Box<str>, uid: Option<u32>, modified: Time },
    TreeDir(TreeDir),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct DraftRecord {
    pub serial: u64,
    pub caller: Caller,
    pub name: Option<(MountDir, Digest)>,
    pub scratch_name: Option<(MountDir, OsString)>,
    pub mode: u16,
    pub modified: Time,
    pub touched: Time,
    pub is_abandoned: bool,
    pub content: ContentRecord,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum ContentRecord {
    Stored(ReaderRecord),
    Writing(WriterRecord),
    Sealed(Blob, Option<ReaderRecord>),
    Discarded,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct HandleRecord {
    pub number: u64,
    pub ino: u64,
    pub uid: u32,
    pub thread: u32,
    pub kind: HandleKind,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) enum HandleKind {
    Object { reader: ReaderRecord, backing: Option<u32> },
    Draft { syncs_itself: bool },
    Directory,
}

/// The middle of calls and commands, which only a worker that retires writes down.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct Handover {
    /// Requests that have no answer yet, as the kernel would send them.
    pub requests: Vec<Vec<u8>>,
    pub answers: Vec<AnswerRecord>,
    /// By handle, the rest of a long reply.
    pub unsent: Vec<(u64, Vec<u8>)>,
    pub imports: Vec<(u64, ImportRecord)>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct AnswerRecord {
    pub thread: u32,
    pub about: Option<Digest>,
    pub told: ToldRecord,
    pub at: Time,
}

/// A draft goes by its serial.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) enum ToldRecord {
    Writing { draft: u64, reads: bool, may_stay_away: bool },
    Renaming(Option<u64>),
    Stale,
    Missed { after_stale: bool, by_copier: bool },
}
