//! Open files and directories.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use rustix::io::Errno;

use super::kernel::Backing;
use super::quota::Share;
use super::recovery::ledger::{Ledger, Row};
use super::recovery::records::{HandleKind, HandleRecord, Record};
use super::staged::StagedInode;
use super::{Answer, Op};
use crate::cache::{Hold, Import, Reader, Session};
use crate::digest::Digest;
use crate::store::Opener;

const STRIPES: usize = 16;

pub(super) enum Handle {
    Object {
        object: Arc<OpenObject>,
        since: Instant,
        _opener: Option<Opener>,
        _tree: Option<OpenTree>,
    },
    StagedInode {
        staged: Arc<StagedInode>,
        /// Opened with `O_SYNC` or `O_DSYNC`, so that every write is followed by an `fsync`.
        syncs_itself: bool,
        _share: Share,
    },
    Directory(Box<OpenDirectory>),
}

impl Handle {
    pub fn object(object: Arc<OpenObject>, _tree: Option<OpenTree>, thread: u32) -> Self {
        let _opener = object.reader.name_opener(thread);
        Self::Object { object, since: Instant::now(), _opener, _tree }
    }

    fn kind(&self) -> HandleKind {
        match self {
            Self::Object { object, .. } => {
                let backing = object.backing.as_ref().map(|backing| backing.id);
                HandleKind::Object { reader: object.reader.record(), backing }
            }
            &Self::StagedInode { syncs_itself, .. } => HandleKind::StagedInode { syncs_itself },
            Self::Directory(_) => HandleKind::Directory,
        }
    }
}

/// The hold on a tree that something is open in.
pub(super) struct OpenTree {
    _opener: Option<Opener>,
    pub hold: Hold,
}

impl OpenTree {
    pub fn new(hold: Hold, thread: u32) -> Self {
        Self { _opener: hold.name_opener(thread), hold }
    }
}

/// An object that has handles, which is what holds it.
pub(super) struct OpenObject {
    /// The first open decides for all that overlap it: the kernel allows an inode one mode and one
    /// backing file at a time. Staged inodes never get one, as a mapping would outlive the seal.
    pub backing: Option<Backing>,
    /// Only a large object keeps a descriptor. A small one is mostly in the page cache already.
    pub _descriptor: Option<Share>,
    /// Last, so that a remover who gets past its hold finds the file closed.
    pub reader: Reader,
}

#[derive(Default)]
pub(super) struct OpenDirectory {
    pub cursor: Mutex<Cursor>,
    /// The tree that it is in.
    pub _tree: Option<OpenTree>,
    /// The rest is for a command that has opened the root.
    pub session: Session,
    /// What has not been sent yet of a long reply.
    pub unsent: Mutex<Option<(VecDeque<u8>, Share)>>,
    /// It counts as an open staged file.
    pub import: Mutex<Option<(Arc<Import>, Share)>>,
    /// They count only beside the handle's own record.
    pub hold_rows: Mutex<Vec<Row>>,
    pub events_row: Mutex<Option<Row>>,
}

impl OpenDirectory {
    pub fn new(_tree: Option<OpenTree>, thread: u32) -> Box<Self> {
        Box::new(Self { _tree, session: Session::for_thread(thread), ..Self::default() })
    }
}

/// What a listing has read ahead: never more than one shard of the objects.
#[derive(Default)]
pub(super) struct Cursor {
    /// Without this, nothing is kept between pages.
    pub share: Option<Share>,
    /// Each name and each object comes with its offset.
    pub names: Option<Vec<(u64, std::ffi::OsString)>>,
    pub shard: Option<(u8, Vec<(u64, Digest)>)>,
}

/// How the kernel should treat a file's data.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Caching {
    /// What it has cached is still right.
    Keep,
    Drop,
    Bypass,
}

/// An open file, before the kernel has it. Dropping it closes it, unless it is a staged inode.
pub(crate) struct Opened {
    handle: Handle,
    uid: u32,
    thread: u32,
    pub caching: Caching,
}

impl Opened {
    pub(super) fn new(op: &Op, handle: Handle, caching: Caching) -> Self {
        Self { handle, uid: op.uid, thread: op.thread, caching }
    }

    /// Whether it is open for reading an object. Closing that needs no flush.
    pub fn is_object(&self) -> bool {
        matches!(self.handle, Handle::Object { .. })
    }

    /// The id under which the kernel may read the file by itself.
    pub fn backing(&self) -> Option<u32> {
        let Handle::Object { object, .. } = &self.handle else { return None };
        object.backing.as_ref().map(|backing| backing.id)
    }
}

pub(crate) struct Handles {
    ledger: Arc<Ledger>,
    stripes: [Mutex<HashMap<u64, Slot>>; STRIPES],
}

struct Slot {
    row: Row,
    record: HandleRecord,
    handle: Arc<Handle>,
}

impl Handles {
    pub(super) fn new(ledger: Arc<Ledger>) -> Self {
        Self { ledger, stripes: Default::default() }
    }

    fn stripe(&self, number: u64) -> &Mutex<HashMap<u64, Slot>> {
        &self.stripes[number as usize % STRIPES]
    }

    pub(super) fn get(&self, number: u64) -> Answer<Arc<Handle>> {
        Ok(self.stripe(number).lock().get(&number).ok_or(Errno::BADF)?.handle.clone())
    }

    pub(super) fn record_of(&self, number: u64) -> Option<HandleRecord> {
        self.stripe(number).lock().get(&number).map(|slot| slot.record)
    }

    pub(super) fn take(&self, number: u64) -> Option<Arc<Handle>> {
        let Slot { row, handle, .. } = self.stripe(number).lock().remove(&number)?;
        drop(row);
        Some(handle)
    }

    pub(super) fn records(&self) -> Vec<HandleRecord> {
        let records =
            |stripe: &HashMap<u64, Slot>| Vec::from_iter(stripe.values().map(|it| it.record));
        self.stripes.iter().flat_map(|stripe| records(&stripe.lock())).collect()
    }

    /// Gives `opened` the number by which the kernel will refer to it.
    pub fn register(&self, ino: u64, Opened { handle, uid, thread, .. }: Opened) -> u64 {
        let number = self.ledger.new_number();
        let record = HandleRecord { number, ino, uid, thread, kind: handle.kind() };
        self.resume(self.ledger.add(&Record::Handle(record)), record, handle);
        number
    }

    pub(super) fn resume(&self, row: Row, record: HandleRecord, handle: Handle) {
        let slot = Slot { row, record, handle: Arc::new(handle) };
        self.stripe(record.number).lock().insert(record.number, slot);
    }

    pub fn count(&self) -> usize {
        self.stripes.iter().map(|stripe| stripe.lock().len()).sum()
    }
}
