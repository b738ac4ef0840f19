//! What an inode of the mount stands for.

use std::sync::{Arc, Weak};
use std::time::SystemTime;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::handles::OpenObject;
use super::layout::MountDir;
use super::recovery::records::NodeRecord;
use super::staged::StagedInode;
use crate::digest::{Blob, Digest};
use crate::store::FileId;
use crate::tree::Properties;

pub(super) enum Node {
    MountDir(MountDir),
    /// Read-only bytes. A writer never gets one of these, so readers never see what it does.
    Object(ObjectNode),
    StagedInode(Arc<StagedInode>),
    Symlink {
        target: Box<str>,
        uid: Option<u32>,
        modified: SystemTime,
    },
    TreeDir(TreeDir),
}

pub(super) struct ObjectNode {
    pub blob: Blob,
    pub view: View,
    pub serving: Mutex<Serving>,
}

/// Where in the mount an object appears.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) enum View {
    /// Under its digest, in this directory.
    Named(MountDir),
    /// As the result of this action.
    Action(Digest),
    /// In the tree with this root.
    Member { root: Digest, executable: bool, properties: Properties },
}

#[derive(Default)]
pub(super) struct Serving {
    /// Shared by all handles of the inode, since the kernel wants one backing file for them all.
    pub open: Weak<OpenObject>,
    /// The copy that the kernel's page cache was filled from.
    pub cached: Option<FileId>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct TreeDir {
    pub root: Digest,
    pub digest: Digest,
    /// Of its message, as its parent gives it. It bounds a download.
    pub size: Option<u64>,
    pub parent: u64,
    pub depth: usize,
    pub properties: Properties,
}

impl Node {
    pub fn object(blob: Blob, view: View) -> Self {
        Self::Object(ObjectNode { blob, view, serving: Mutex::default() })
    }

    pub fn symlink(target: impl Into<Box<str>>, uid: Option<u32>, modified: SystemTime) -> Self {
        Self::Symlink { target: target.into(), uid, modified }
    }

    pub fn record(&self) -> NodeRecord {
        match *self {
            Self::MountDir(dir) => NodeRecord::MountDir(dir),
            Self::Object(ObjectNode { blob, view, .. }) => NodeRecord::Object(blob, view),
            Self::StagedInode(ref staged) => NodeRecord::StagedInode { serial: staged.serial },
            Self::Symlink { ref target, uid, modified } => {
                NodeRecord::Symlink { target: target.clone(), uid, modified: modified.into() }
            }
            Self::TreeDir(dir) => NodeRecord::TreeDir(dir),
        }
    }

    /// Whether it is of a kind that a mount may see millions of, each used once.
    pub fn is_fleeting(&self) -> bool {
        match self {
            Self::Object(object) => !matches!(object.view, View::Member { .. }),
            Self::StagedInode(_) => true,
            _ => false,
        }
    }
}
