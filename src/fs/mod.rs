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
mod kernel;
mod last_answers;
mod layout;
mod ledger;
mod links;
mod listing;
mod metadata;
mod node;
mod objects;
mod quota;
mod records;
mod scratch;
mod succession;
mod suspects;
mod trees;
mod verdict;
mod writing;

use std::fs::File;
use std::sync::Arc;

use rustix::io::Errno;

pub(crate) use attr::{Attr, AttrChange, FileKind};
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
use kernel::Backings;
pub(crate) use kernel::Kernel;
use last_answers::LastAnswers;
pub(crate) use ledger::Ledger;
use links::Links;
use listing::Listings;
use metadata::Metadata;
use objects::ObjectFiles;
use quota::Quotas;
use records::Record;
pub(crate) use scratch::COMMAND_PREFIX;
use scratch::{Scratch, ScratchNames};
use succession::{Estate, Succession};
pub(crate) use succession::{Loss, Unfinished};
use suspects::Suspects;
use trees::TreeDirs;
use verdict::Verdicts;
use writing::Drafts;

use crate::cache::{Caller, Hold, Owner, Parts, Properties, ReadAhead};
use crate::digest::Digest;
use crate::error::{Error, Need};
use crate::id::Id;
use crate::seam;
use crate::wait::{Budget, Wait};
use crate::wire::wire;

#[derive(Clone, Copy, Debug, Default, serde::Serialize, serde::Deserialize)]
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

/// Where a worker takes up its mount.
pub(crate) struct Takeover {
    /// Empty for the first.
    pub ledger: File,
    /// The first number that no earlier worker has used.
    pub first_number: u64,
    pub loss: Loss,
    pub kernel: Arc<dyn Kernel>,
}

/// Dropping it would close the files in it, for the next worker too.
pub(crate) struct Fs {
    pub options: Options,
    pub inodes: Arc<Inodes>,
    pub handles: Arc<Handles>,
    pub entries: Arc<Entries>,
    pub listings: Arc<Listings>,
    pub metadata: Arc<Metadata>,
    pub files: Arc<Files>,
    pub control: Arc<Control>,
    pub read_ahead: Arc<ReadAhead>,
    owner: u32,
    last_answers: Arc<LastAnswers>,
    scratch_names: Arc<ScratchNames>,
    tree_dirs: Arc<TreeDirs>,
    ledger: Arc<Ledger>,
    suspects: Arc<Suspects>,
    succession: Arc<Succession>,
}

impl Fs {
    pub fn new(
        wait: Wait,
        cache: &Parts,
        options: Options,
        takeover: Takeover,
    ) -> crate::Result<(Self, Unfinished)> {
        let Parts { owner, readers, writers, catalog, trees, directories, read_ahead, .. } = cache;
        let Parts { resolver, name_editor, imports, operations, inherited_holds, pid, .. } = cache;
        let Takeover { ledger, first_number, loss, kernel } = takeover;
        let (ledger, records) = Ledger::open(ledger, first_number)?;
        let mut estate = Estate::sort(records, loss);
        let (top, mounted_tree) = hold_tree(wait, cache, options, &ledger, &mut estate)?.unzip();
        let shown_owner = options.owner.unwrap_or(Owner::read_only(*owner));
        let inodes = wire!(Inodes: ledger, top, shown_owner);
        let (handles, quotas) = (wire!(Handles: ledger), Arc::new(Quotas::new()));
        let backings = wire!(Backings: kernel, ledger);
        let last_answers = Arc::new(LastAnswers::default());
        let scratch_names = Arc::new(ScratchNames::default());
        let tree_dirs = wire!(TreeDirs: trees, directories, catalog, last_answers, mounted_tree);
        let drafts =
            wire!(Drafts: readers, writers, catalog, ledger, last_answers, scratch_names, quotas);
        let objects = wire!(ObjectFiles: readers, catalog, resolver, backings, inodes, last_answers, quotas, tree_dirs);
        let verdicts = wire!(Verdicts: readers, writers, catalog);
        let scratch = wire!(Scratch: name_editor, scratch_names, last_answers, verdicts);
        let links = wire!(Links: resolver, name_editor, catalog, last_answers);
        let entries = wire!(Entries: options, catalog, inodes, last_answers, objects, drafts, scratch, scratch_names, links, tree_dirs);
        let files = wire!(Files: inodes, handles, last_answers, objects, drafts, verdicts);
        let control = wire!(Control: options, pid, operations, imports, ledger, handles, quotas, scratch_names);
        let suspects = wire!(Suspects: kernel, ledger, handles, files);
        let succession = wire!(Succession: readers, writers, inherited_holds, ledger, backings, quotas, inodes, handles, last_answers, scratch_names, objects, control);
        let suspects_below =
            (loss >= Loss::Handles).then_some(first_number).or(estate.suspects_below);
        suspects_below.inspect(|&below| suspects.suspect(below));
        let unfinished = succession.resume(wait, estate, loss);
        let fs = Self {
            listings: wire!(Listings: options, catalog, resolver, inodes, handles, quotas, entries, scratch_names, tree_dirs, read_ahead),
            read_ahead: read_ahead.clone(),
            metadata: wire!(Metadata: catalog, inodes, objects, drafts),
            files,
            control,
            options,
            inodes,
            handles,
            entries,
            owner: owner.0,
            last_answers,
            scratch_names,
            tree_dirs,
            ledger,
            suspects,
            succession,
        };
        Ok((fs, unfinished))
    }

    /// A request as it arrives: on a thread that may wait for nothing.
    pub fn op(&self, uid: u32, thread: u32) -> Op {
        Op {
            caller: Caller::visitor(uid, self.owner, self.options.trust_users),
            thread,
            budget: Budget::NONE,
        }
    }

    /// Drops what has run out of time. Call it about twice a second.
    pub fn tidy(&self, wait: Wait) {
        self.last_answers.expire();
        seam::reach("notes-expired");
        self.scratch_names.expire();
        self.suspects.look(wait);
        self.ledger.shrink();
    }

    /// Leaves `requests`, which have no answer yet, to the next worker. This one must exit.
    pub fn hand_over(&self, requests: Vec<Vec<u8>>) {
        self.succession.hand_over(requests);
    }

    /// Ends what the kernel will no longer end: after an unmount it sends no more releases.
    pub fn shut_down(&self, wait: Wait) {
        self.files.release_all(wait);
        self.scratch_names.clear();
        self.tree_dirs.use_mounted(wait);
    }
}

type HeldTree = ((Digest, Properties), Arc<Hold>);

/// The tree that is the mount's root, if one is. Only the first worker has to look whether it is there.
fn hold_tree(
    wait: Wait,
    Parts { trees, inherited_holds, .. }: &Parts,
    options: Options,
    ledger: &Arc<Ledger>,
    estate: &mut Estate,
) -> crate::Result<Option<HeldTree>> {
    let (row, top, hold) = match (estate.mounted_tree.take(), options.tree) {
        (Some((row, root, properties)), _) => {
            (row, (root, properties), inherited_holds.resume(Id::Tree(root)))
        }
        (None, Some(root)) => {
            let (hold, properties) = (trees.hold(*wait, root)?, trees.require(*wait, root)?);
            trees.record_use_now(wait, root);
            (ledger.add(&Record::MountedTree(root, properties)), (root, properties), hold)
        }
        (None, None) => return Ok(None),
    };
    // It lasts as long as the mount.
    std::mem::forget(row);
    Ok(Some((top, Arc::new(hold))))
}
