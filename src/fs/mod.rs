//! The namespace of a mount: inodes, handles and what each directory means. It does not know FUSE.
//!
//! Every operation takes an [`Op`], whose budget says what it may wait for. One that would have to wait
//! longer fails with [`Fail::Wait`] before it has changed anything, and is run again on a thread that
//! can afford it.

mod attr;
mod control;
mod creation;
mod draft;
mod entries;
mod files;
mod handles;
mod inodes;
mod last_answers;
mod layout;
mod links;
mod listing;
mod metadata;
mod node;
mod objects;
mod quota;
mod scratch;
mod trees;
mod verdict;
mod writing;

use std::sync::Arc;

use rustix::io::Errno;

pub(crate) use attr::{Attr, AttrChange, FileKind, Owner};
use control::Control;
pub(crate) use control::{
    CONTROL_BUFFER, CONTROL_IOCTL, CONTROL_VERSION, ControlReply, ControlRequest,
};
use entries::Entries;
use files::Files;
use handles::Handles;
pub(crate) use handles::{Caching, Opened};
use inodes::Inodes;
pub(crate) use inodes::{Entry, FOREVER, Found};
use last_answers::LastAnswers;
use links::Links;
use listing::Listings;
use metadata::Metadata;
use objects::ObjectFiles;
use quota::Quotas;
use scratch::{Scratch, ScratchNames};
use trees::TreeDirs;
use verdict::Verdicts;
use writing::Drafts;

use crate::cache::{Caller, Parts};
use crate::digest::Digest;
use crate::error::{Error, Need};
use crate::seam;
use crate::wait::{Budget, Wait};
use crate::wire::wire;

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Options {
    pub read_only: bool,
    pub bazel: bool,
    /// Serve this one tree as the root.
    pub tree: Option<Digest>,
    /// Who owns its entries, if not the store's owner.
    pub owner: Option<Owner>,
    /// Whether every user writes keys for all.
    pub trust_users: bool,
}

/// Who asks, and how long the answer may take.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Op {
    pub caller: Caller,
    /// The caller's thread id, or 0 if it is outside the daemon's pid namespace.
    pub thread: u32,
    pub budget: Budget,
}

#[derive(Debug)]
pub(crate) enum Fail {
    Errno(Errno),
    Cache(Error),
    Wait(Need),
}

impl From<Errno> for Fail {
    fn from(errno: Errno) -> Self {
        Self::Errno(errno)
    }
}

impl From<Error> for Fail {
    fn from(error: Error) -> Self {
        error.need().map_or(Self::Cache(error), Self::Wait)
    }
}

pub(crate) type Answer<T> = Result<T, Fail>;

pub(crate) struct Fs {
    pub options: Options,
    pub inodes: Arc<Inodes>,
    pub handles: Arc<Handles>,
    pub entries: Arc<Entries>,
    pub listings: Arc<Listings>,
    pub metadata: Arc<Metadata>,
    pub files: Arc<Files>,
    pub control: Arc<Control>,
    owner: u32,
    last_answers: Arc<LastAnswers>,
    scratch_names: Arc<ScratchNames>,
    tree_dirs: Arc<TreeDirs>,
}

impl Fs {
    pub fn new(wait: Wait, cache: &Parts, options: Options) -> crate::Result<Self> {
        let Parts { owner, readers, writers, catalog, trees, directories, .. } = cache;
        let Parts { resolver, name_editor, imports, operations, .. } = cache;
        let mounted_tree = options.tree.map(|root| trees.hold(*wait, root)).transpose()?;
        let mounted_tree = mounted_tree.map(Arc::new);
        let top = |root| trees.require(*wait, root).map(|properties| (root, properties));
        let top = options.tree.map(top).transpose()?;
        let shown_owner =
            options.owner.unwrap_or(Owner { uid: owner.0, gid: owner.1, may_write: false });
        let inodes = wire!(Inodes: top, shown_owner);
        let (handles, quotas) = (Arc::new(Handles::default()), Arc::new(Quotas::new()));
        let last_answers = Arc::new(LastAnswers::default());
        let scratch_names = Arc::new(ScratchNames::default());
        let tree_dirs = wire!(TreeDirs: trees, directories, catalog, last_answers, mounted_tree);
        let drafts = wire!(Drafts: readers, writers, catalog, last_answers, scratch_names, quotas);
        let objects =
            wire!(ObjectFiles: readers, catalog, resolver, inodes, last_answers, quotas, tree_dirs);
        let verdicts = wire!(Verdicts: readers, writers, catalog);
        let scratch = wire!(Scratch: name_editor, scratch_names, last_answers, verdicts);
        let links = wire!(Links: resolver, name_editor, catalog, last_answers);
        let entries = wire!(Entries: options, catalog, inodes, last_answers, objects, drafts, scratch, scratch_names, links, tree_dirs);
        tree_dirs.use_mounted(wait);
        Ok(Self {
            listings: wire!(Listings: options, catalog, resolver, inodes, handles, quotas, entries, scratch_names, tree_dirs),
            metadata: wire!(Metadata: catalog, inodes, objects, drafts),
            files: wire!(Files: inodes, handles, last_answers, objects, drafts, verdicts),
            control: wire!(Control: options, operations, imports, handles, quotas, scratch_names),
            options,
            inodes,
            handles,
            entries,
            owner: owner.0,
            last_answers,
            scratch_names,
            tree_dirs,
        })
    }

    /// A request as it arrives: on a thread that may wait for nothing.
    pub fn op(&self, uid: u32, thread: u32) -> Op {
        Op {
            caller: Caller::visitor(uid, self.owner, self.options.trust_users),
            thread,
            budget: Budget::NONE,
        }
    }

    /// Drops what has run out of time. Call it about once a second.
    pub fn tidy(&self) {
        self.last_answers.expire();
        seam::reach("notes-expired");
        self.scratch_names.expire();
    }

    /// Ends what the kernel will no longer end: after an unmount it sends no more releases.
    pub fn shut_down(&self, wait: Wait) {
        self.files.release_all(wait);
        self.scratch_names.clear();
        self.tree_dirs.use_mounted(wait);
    }
}
