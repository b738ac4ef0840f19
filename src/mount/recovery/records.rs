//! What the ledger says: all that the kernel, or a caller, will go on counting on after a worker.
//!
//! They are encoded with postcard, which knows no names: only order counts, here and in every type that they contain.
//! So once a format of the store is released, any change here needs the next.

use std::ffi::OsString;

use serde::{Deserialize, Serialize};

use crate::cache::{Caller, ImportRecord, ReaderRecord, WriterRecord};
use crate::digest::{Blob, Digest};
use crate::id::Id;
use crate::mount::layout::MountDir;
use crate::mount::node::{TreeDir, View};
use crate::store::EventCursor;
use crate::tree::{Properties, Time};

/// A record is written after what it names has been made or held, and erased before that is let go.
#[derive(Debug, Serialize, Deserialize)]
pub(in crate::mount) enum Record {
    MountedTree(Digest, Properties),
    Inode(InodeRecord),
    StagedInode(StagedRecord),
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
    Orphans {
        below: u64,
    },
    Handover(Handover),
    /// The temporary root that has the rest of a command's holds.
    TempRoot {
        handle: u64,
        number: u64,
    },
}

/// The start of a SHA-256 of what an inode stands for.
pub(in crate::mount) type Identity = [u8; 24];

#[derive(Debug, Serialize, Deserialize)]
pub(in crate::mount) struct InodeRecord {
    pub ino: u64,
    pub identity: Identity,
    pub is_retired: bool,
    pub lookups: u64,
    pub node: NodeRecord,
}

#[derive(Debug, Serialize, Deserialize)]
pub(in crate::mount) enum NodeRecord {
    MountDir(MountDir),
    Object(Blob, View),
    StagedInode { serial: u64 },
    Symlink { target: Box<str>, uid: Option<u32>, modified: Time },
    TreeDir(TreeDir),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(in crate::mount) struct StagedRecord {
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
pub(in crate::mount) enum ContentRecord {
    Stored(ReaderRecord),
    Writing(WriterRecord),
    Sealed(Blob, Option<ReaderRecord>),
    Discarded,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(in crate::mount) struct HandleRecord {
    pub number: u64,
    pub ino: u64,
    pub uid: u32,
    pub thread: u32,
    pub kind: HandleKind,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(in crate::mount) enum HandleKind {
    Object { reader: ReaderRecord, backing: Option<u32> },
    StagedInode { syncs_itself: bool },
    Directory,
}

/// The middle of calls and commands, which only a worker that retires writes down.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(in crate::mount) struct Handover {
    /// Requests that have no answer yet, as the kernel would send them.
    pub requests: Vec<Vec<u8>>,
    pub answers: Vec<AnswerRecord>,
    /// By handle, the rest of a long reply.
    pub unsent: Vec<(u64, Vec<u8>)>,
    pub imports: Vec<(u64, ImportRecord)>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(in crate::mount) struct AnswerRecord {
    pub thread: u32,
    pub about: Option<Digest>,
    pub told: ToldRecord,
    pub at: Time,
}

/// A staged inode goes by its serial.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(in crate::mount) enum ToldRecord {
    Writing { staged: u64, reads: bool, may_stay_away: bool },
    Renaming(Option<u64>),
    Stale,
    Missed { after_stale: bool, by_copier: bool },
}
