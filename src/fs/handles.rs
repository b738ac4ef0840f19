//! Open files and directories.

use std::any::Any;
use std::collections::{HashMap, VecDeque};
use std::fs::File;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use parking_lot::Mutex;
use rustix::io::Errno;

use super::Answer;
use super::draft::Draft;
use super::quota::Share;
use crate::cache::{Hold, Import, Opener, Reader, Session};
use crate::digest::Digest;

const STRIPES: usize = 16;

pub(super) enum Handle {
    Object {
        object: Arc<OpenObject>,
        since: Instant,
        _opener: Option<Opener>,
        _tree: Option<OpenTree>,
    },
    Draft {
        draft: Arc<Draft>,
        /// Opened with `O_SYNC` or `O_DSYNC`, so that every write is followed by an `fsync`.
        syncs_itself: bool,
        _share: Share,
    },
    Directory(Box<OpenDirectory>),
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
pub(crate) struct OpenObject {
    /// Whatever the kernel needs to read the file itself.
    pub backing: OnceLock<Box<dyn Any + Send + Sync>>,
    /// Only a large object keeps a descriptor. A small one is mostly in the page cache already.
    pub(super) _descriptor: Option<Share>,
    /// Last, so that a remover who gets past its hold finds the file closed.
    pub(super) reader: Reader,
}

impl OpenObject {
    pub fn file(&self) -> Option<&File> {
        self.reader.file()
    }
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
}

/// What a listing has read ahead: never more than one shard of the objects.
#[derive(Default)]
pub(super) struct Cursor {
    /// Without this, nothing is kept between pages.
    pub share: Option<Share>,
    pub names: Option<Vec<std::ffi::OsString>>,
    /// Each object with its offset.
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

/// An open file, before the kernel has it. Dropping it closes it, unless it is a draft.
pub(crate) struct Opened {
    pub(super) handle: Handle,
    pub caching: Caching,
}

impl Opened {
    /// The object, if the file is open for reading one. Closing that needs no flush.
    pub fn object(&self) -> Option<Arc<OpenObject>> {
        match &self.handle {
            Handle::Object { object, .. } => Some(object.clone()),
            _ => None,
        }
    }
}

#[derive(Default)]
pub(crate) struct Handles {
    stripes: [Mutex<HashMap<u64, Arc<Handle>>>; STRIPES],
    issued: AtomicU64,
}

impl Handles {
    fn stripe(&self, number: u64) -> &Mutex<HashMap<u64, Arc<Handle>>> {
        &self.stripes[number as usize % STRIPES]
    }

    pub(super) fn get(&self, number: u64) -> Answer<Arc<Handle>> {
        Ok(self.stripe(number).lock().get(&number).cloned().ok_or(Errno::BADF)?)
    }

    pub(super) fn take(&self, number: u64) -> Option<Arc<Handle>> {
        self.stripe(number).lock().remove(&number)
    }

    pub(super) fn numbers(&self) -> Vec<u64> {
        self.stripes.iter().flat_map(|it| Vec::from_iter(it.lock().keys().copied())).collect()
    }

    /// Gives `opened` the number by which the kernel will refer to it.
    pub fn register(&self, opened: Opened) -> u64 {
        let number = 1 + self.issued.fetch_add(1, Ordering::Relaxed);
        self.stripe(number).lock().insert(number, Arc::new(opened.handle));
        number
    }

    pub fn count(&self) -> usize {
        self.stripes.iter().map(|stripe| stripe.lock().len()).sum()
    }
}
