//! The namespace of a mount: inodes, handles and what each directory means. It does not know FUSE.
//!
//! An operation that would have to wait longer than its thread may fails with [`Fail::Wait`] before it has changed
//! anything, and is run again on a thread that can afford it.

mod attr;
mod commit;
mod control;
mod creation;
mod entries;
mod files;
mod handles;
mod inodes;
mod kernel;
mod last_answers;
mod layout;
mod links;
mod listing;
mod metadata;
mod node;
mod objects;
mod quota;
mod recovery;
mod scratch;
mod staged;
mod trees;
mod writing;

use std::fs::File;
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::io::Errno;

pub(crate) use attr::{Attr, AttrChange, FileKind};
pub(crate) use control::{CONTROL_BUFFER, CONTROL_IOCTL, ControlReply, ControlRequest};
pub(crate) use handles::{Caching, Opened};
pub(crate) use inodes::{Entry, FOREVER, Found};
pub(crate) use kernel::Kernel;
use recovery::Recovered;
pub(crate) use recovery::ledger::Ledger;
use recovery::records::Record;
pub(crate) use recovery::{Loss, Unfinished};
pub(crate) use scratch::COMMAND_PREFIX;

use crate::cache::{Cache, Caller, Hold};
use crate::digest::Digest;
use crate::error::{Error, Need};
use crate::failpoint;
use crate::id::Id;
use crate::names::Scope;
use crate::os::is_in_own_pid_namespace;
use crate::policy::Policy;
use crate::tree::{Owner, Properties};

#[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
pub(crate) struct Options {
    pub read_only: bool,
    pub bazel: bool,
    /// Serve this one tree as the root.
    pub tree: Option<Digest>,
    /// Who owns its entries, if not the store's owner.
    pub owner: Option<Owner>,
    /// Whether every user writes keys for all.
    pub trust_users: bool,
    /// That of `bazel/`.
    pub scope: Scope,
}

/// Who asks.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Op {
    pub uid: u32,
    /// The caller's thread id, or 0 if it is outside the daemon's pid namespace.
    pub thread: u32,
    pub policy: Policy,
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

/// Where a worker takes up its mount.
pub(crate) struct Takeover {
    /// Empty for the first.
    pub ledger: File,
    /// The first number that no earlier worker has used.
    pub first_number: u64,
    pub loss: Loss,
    pub kernel: Arc<dyn Kernel>,
}

/// Each file here has its methods for one kind of operation. Dropping it would close the files in it, for the next worker too.
pub(crate) struct Fs {
    pub options: Options,
    pub cache: Cache,
    pub inodes: inodes::Inodes,
    pub handles: handles::Handles,
    ledger: Arc<Ledger>,
    kernel: Arc<dyn Kernel>,
    quotas: quota::Quotas,
    last_answers: last_answers::LastAnswers,
    scratch_names: scratch::ScratchNames,
    /// On the tree that is the root of this mount, if one is.
    mounted: Option<Hold>,
    orphan_search: Mutex<Option<recovery::orphans::OrphanSearch>>,
    store_owner: u32,
}

impl Fs {
    pub fn new(
        cache: Cache,
        options: Options,
        takeover: Takeover,
    ) -> crate::Result<(Self, Unfinished)> {
        let Takeover { ledger, first_number, loss, kernel } = takeover;
        let (ledger, records) = Ledger::open(ledger, first_number)?;
        let mut recovered = Recovered::sort(records, loss);
        let (top, mounted) = hold_tree(&cache, &options, &ledger, &mut recovered)?.unzip();
        let owner = cache.store.root.owner();
        let shown = options.owner.unwrap_or(Owner::read_only(owner));
        let fs = Self {
            options,
            cache,
            inodes: inodes::Inodes::new(ledger.clone(), top, shown),
            handles: handles::Handles::new(ledger.clone()),
            ledger,
            kernel,
            quotas: quota::Quotas::new(),
            last_answers: Default::default(),
            scratch_names: Default::default(),
            mounted,
            orphan_search: Mutex::default(),
            store_owner: owner.0,
        };
        let orphans_below =
            (loss >= Loss::Handles).then_some(first_number).or(recovered.orphans_below);
        orphans_below.inspect(|&below| fs.seek_orphans(below));
        let unfinished = fs.resume(recovered, loss);
        Ok((fs, unfinished))
    }

    /// For root and the store's owner this reads /proc, so requests that need only the uid do without.
    fn caller(&self, op: &Op) -> Caller {
        Caller::visitor(op.uid, self.store_owner, self.options.trust_users, || {
            !is_in_own_pid_namespace(op.thread)
        })
    }

    /// Drops what has run out of time. Call it about twice a second.
    pub fn tidy(&self) {
        self.last_answers.expire();
        failpoint::reach("notes-expired");
        self.scratch_names.expire();
        self.release_orphans();
        self.ledger.shrink();
    }

    /// Ends what the kernel will no longer end: after an unmount it sends no more releases.
    pub fn shut_down(&self) {
        self.release_all();
        self.scratch_names.clear();
        self.options.tree.inspect(|&root| self.cache.record_tree_use_now(root, &[]));
    }
}

/// The tree that is the mount's root, if one is. Only the first worker has to look whether it is there.
fn hold_tree(
    cache: &Cache,
    options: &Options,
    ledger: &Arc<Ledger>,
    recovered: &mut Recovered,
) -> crate::Result<Option<((Digest, Properties), Hold)>> {
    let (row, top, hold) = match (recovered.mounted_tree.take(), options.tree) {
        (Some((row, root, properties)), _) => {
            (row, (root, properties), cache.resume_hold(Id::Tree(root)))
        }
        (None, Some(root)) => {
            let hold = cache.hold_available(Policy::COMMAND, Id::Tree(root))?;
            let properties = cache.find_tree(Policy::COMMAND, root)?;
            cache.record_tree_use_now(root, &[]);
            (ledger.add(&Record::MountedTree(root, properties)), (root, properties), hold)
        }
        (None, None) => return Ok(None),
    };
    // It lasts as long as the mount.
    std::mem::forget(row);
    Ok(Some((top, hold)))
}
