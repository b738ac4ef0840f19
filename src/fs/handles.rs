//! Open files and directories.

use std::any::Any;
use std::collections::HashMap;
use std::fs::File;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use parking_lot::Mutex;
use rustix::io::Errno;

use super::draft::Draft;
use super::quota::Share;
use super::{Answer, Fs};
use crate::cache::Import;
use crate::digest::{Blob, Digest};
use crate::id::Id;
use crate::store::{FileId, Hold, StoredFile};

const STRIPES: usize = 16;

pub(super) enum Handle {
    Object {
        object: Arc<OpenObject>,
        since: Instant,
        _tree: Option<Hold>,
    },
    Draft {
        draft: Arc<Draft>,
        /// Opened with `O_SYNC` or `O_DSYNC`, so that every write is followed by an `fsync`.
        syncs_itself: bool,
        _share: Share,
    },
    Directory(Box<OpenDirectory>),
}

/// An object that has handles, which is what holds it.
pub(crate) struct OpenObject {
    pub(super) blob: Blob,
    pub(super) copy_id: Option<FileId>,
    /// Only a large object keeps a descriptor. A small one is mostly in the page cache already.
    pub(super) copy: Option<(StoredFile, Share)>,
    /// Whatever the kernel needs to read the file itself.
    pub backing: OnceLock<Box<dyn Any + Send + Sync>>,
    /// Last, so that a remover who gets past it finds the file closed.
    pub(super) _hold: Hold,
}

impl OpenObject {
    pub fn file(&self) -> Option<&File> {
        self.copy.as_ref().map(|(copy, _)| &copy.file)
    }
}

#[derive(Default)]
pub(super) struct OpenDirectory {
    pub cursor: Mutex<Cursor>,
    /// The tree that it is in, and whatever a command has asked to hold.
    pub holds: Mutex<HashMap<Id, Hold>>,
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
pub(super) struct Handles {
    stripes: [Mutex<HashMap<u64, Arc<Handle>>>; STRIPES],
    issued: AtomicU64,
}

impl Handles {
    fn stripe(&self, number: u64) -> &Mutex<HashMap<u64, Arc<Handle>>> {
        &self.stripes[number as usize % STRIPES]
    }

    pub fn get(&self, number: u64) -> Answer<Arc<Handle>> {
        Ok(self.stripe(number).lock().get(&number).cloned().ok_or(Errno::BADF)?)
    }

    pub fn take(&self, number: u64) -> Option<Arc<Handle>> {
        self.stripe(number).lock().remove(&number)
    }

    pub fn take_all(&self) -> Vec<Arc<Handle>> {
        self.stripes
            .iter()
            .flat_map(|stripe| std::mem::take(&mut *stripe.lock()).into_values())
            .collect()
    }
}

impl Fs {
    /// Gives `opened` the number by which the kernel will refer to it.
    pub fn register(&self, opened: Opened) -> u64 {
        let number = 1 + self.handles.issued.fetch_add(1, Ordering::Relaxed);
        self.handles.stripe(number).lock().insert(number, Arc::new(opened.handle));
        number
    }

    pub fn handle_count(&self) -> usize {
        self.handles.stripes.iter().map(|stripe| stripe.lock().len()).sum()
    }
}
