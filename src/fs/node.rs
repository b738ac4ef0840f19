//! What an inode of the mount stands for.

use std::ffi::OsString;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::draft::Draft;
use super::handles::OpenObject;
use super::place::Place;
use crate::digest::{Blob, Digest};
use crate::store::CopyId;

pub(super) enum Node {
    Place(Place),
    /// Read-only bytes. A writer never gets one of these, so readers never see what it does.
    Object(ObjectNode),
    Draft(Arc<Draft>),
    Symlink {
        target: Box<str>,
        uid: Option<u32>,
    },
    TreeDir(TreeDir),
}

pub(super) struct ObjectNode {
    pub blob: Blob,
    pub view: View,
    pub serving: Mutex<Serving>,
}

/// Where in the mount an object appears.
#[derive(Clone, Copy)]
pub(super) enum View {
    /// Under its digest, in this directory.
    Named(Place),
    /// As the result of the action with this key.
    Action(Digest),
    /// In the tree with this root, in the directory with this inode.
    Member { root: Digest, parent: u64, executable: bool },
}

#[derive(Default)]
pub(super) struct Serving {
    /// Shared by all handles of the inode, since the kernel wants one backing file for them all.
    pub open: Weak<OpenObject>,
    /// The copy that the kernel's page cache was filled from.
    pub cached: Option<CopyId>,
}

pub(super) struct TreeDir {
    pub root: Digest,
    pub digest: Digest,
    pub parent: u64,
    pub depth: usize,
    /// Set by a listing, and cleared by the first read of a file that follows it.
    pub just_listed: AtomicBool,
}

impl TreeDir {
    pub fn new(root: Digest, digest: Digest, parent: u64, depth: usize) -> Self {
        Self { root, digest, parent, depth, just_listed: false.into() }
    }
}

impl Node {
    pub fn object(blob: Blob, view: View) -> Self {
        Self::Object(ObjectNode { blob, view, serving: Mutex::default() })
    }

    /// The directory and name of an entry that is not open, and of which a mount may see millions.
    pub fn idle_entry(&self) -> Option<(Place, OsString)> {
        let (place, digest) = match self {
            Self::Object(object) if object.serving.lock().open.strong_count() == 0 => {
                match object.view {
                    View::Named(place) => (place, object.blob.digest),
                    View::Action(key) => (Place::AcShard(key.shard()), key),
                    View::Member { .. } => return None,
                }
            }
            Self::Draft(draft) => draft.idle_entry()?,
            _ => return None,
        };
        Some((place, digest.to_string().into()))
    }
}
