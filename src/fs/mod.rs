//! The namespace of a mount: inodes, handles and what each directory means. It does not know FUSE.
//!
//! Every operation takes an [`Op`], whose [`Pace`] says what it may wait for. One that would have to
//! wait longer fails with [`Fail::Wait`] before it has changed anything, and is run again on a thread
//! that can afford it.

mod attr;
mod control;
mod directory;
mod draft;
mod handles;
mod inodes;
mod last_answers;
mod layout;
mod links;
mod listing;
mod metadata;
mod node;
mod objects;
mod pace;
mod quota;
mod scratch;
mod trees;
mod verdict;
mod writing;

use rustix::io::Errno;

pub(crate) use attr::{Attr, AttrChange, FileKind};
pub(crate) use control::{CONTROL_BUFFER, CONTROL_IOCTL, ControlReply, ControlRequest};
pub(crate) use handles::{Caching, Opened};
pub(crate) use inodes::FOREVER;
pub(crate) use inodes::{Entry, Found};
pub(crate) use pace::{Line, Op, Pace, Wait};

use crate::cache::Cache;
use crate::digest::Digest;
use crate::error::Error;
use crate::seam;
use crate::store::Hold;

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Options {
    pub read_only: bool,
    pub bazel: bool,
    /// Serve this one tree as the root.
    pub tree: Option<Digest>,
}

#[derive(Debug)]
pub(crate) enum Fail {
    Errno(Errno),
    Cache(Error),
    Wait(Wait),
}

impl From<Errno> for Fail {
    fn from(errno: Errno) -> Self {
        Self::Errno(errno)
    }
}

impl From<Error> for Fail {
    fn from(error: Error) -> Self {
        Self::Cache(error)
    }
}

pub(crate) type Answer<T> = Result<T, Fail>;

pub(crate) struct Fs {
    cache: Cache,
    options: Options,
    inodes: inodes::Inodes,
    handles: handles::Handles,
    last_answers: last_answers::LastAnswers,
    scratch: scratch::ScratchFiles,
    quotas: quota::Quotas,
    _mounted_tree: Option<Hold>,
}

impl Fs {
    pub fn new(cache: Cache, options: Options) -> crate::Result<Self> {
        let mounted_tree =
            options.tree.map(|root| trees::hold_for_mount(&cache, root)).transpose()?;
        Ok(Self {
            inodes: inodes::Inodes::new(options.tree),
            cache,
            options,
            handles: Default::default(),
            last_answers: Default::default(),
            scratch: Default::default(),
            quotas: quota::Quotas::new(),
            _mounted_tree: mounted_tree,
        })
    }

    pub fn options(&self) -> Options {
        self.options
    }

    /// The pace of work that needs the remote if there is one.
    fn slowest_pace(&self) -> Pace {
        if self.cache.has_remote() { Pace::Remote } else { Pace::Disk }
    }

    /// Drops what has run out of time. Call it about once a second.
    pub fn tidy(&self) {
        self.last_answers.expire();
        seam::reach("notes-expired");
        self.scratch.expire();
    }

    /// Ends what the kernel will no longer end: after an unmount it sends no more releases.
    pub fn shut_down(&self) {
        self.handles.take_all().iter().for_each(|handle| self.close(handle));
        self.scratch.clear();
        self.options.tree.inspect(|&root| self.cache.use_tree(root));
    }
}
