//! The store: one directory that many processes share. It reads no tree and asks no remote.
//!
//! Each file here has the methods of [`Store`] for one concept. `publish` is the only way in, and `remove` and
//! `quarantine` are the only ways out.

mod areas;
mod backlog;
mod batch;
mod counters;
mod dir;
mod events;
mod file_handle;
mod format;
mod freeing;
pub(crate) mod indexes;
mod lease;
mod limits;
mod locks;
mod marks;
mod migration;
mod mount_roots;
mod names;
mod objects;
mod pins;
mod presence;
mod publish;
mod quarantine;
mod remote_state;
mod removals;
mod remove;
mod session;
mod settings;
mod shared;
mod spaces;
mod staged;
mod syncs;
mod temp_roots;
mod tokens;
mod trailing;
mod uploads;
mod uses;
mod verified;
mod volumes;

use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;

pub(crate) use areas::Area;
pub(crate) use batch::{Batch, BatchRecord};
pub(crate) use counters::Counter;
pub(crate) use dir::{Dir, FileId, MOUNT_POINT_MARK, Meta};
pub(crate) use events::{Actor, Cause, Event, EventCursor, EventKind, EventReader, KeyUse};
pub(crate) use format::{FORMAT, IfAbsent, OTHER_FORMAT};
pub(crate) use limits::{BLOCK, Space};
pub(crate) use locks::{Domain, Hold, HoldCursor, LOCK_TIMEOUT, Lock, LockKey, Opener, Process};
pub(crate) use mount_roots::{KernelMount, MOUNTS};
pub(crate) use names::{LONG_AGO, REMOVAL_KEPT, Record, Update};
pub(crate) use objects::{Health, MAPPABLE_SIZE, StoredFile, object_path, path_in_shard};
pub(crate) use pins::PinReader;
pub(crate) use publish::Origin;
pub(crate) use remote_state::RemoteItem;
pub(crate) use removals::RemovalCursor;
pub(crate) use remove::{Look, Protector, Removal};
pub(crate) use session::{Loan, MountInfo, RemoteView, Seat, ServerInfo};
pub(crate) use spaces::{SpaceCounts, Traffic};
pub(crate) use staged::{Staged, StagedRecord};
pub(crate) use temp_roots::{TempRoot, TempRootReader};
pub(crate) use tokens::{Rights, Role};
pub(crate) use uploads::{Upload, count_queued_uploads};
pub(crate) use uses::USE_WINDOW;
pub(crate) use verified::Verify;
pub(crate) use volumes::VOLUMES;

use crate::error::Result;
use crate::names::NameKind;

const STAGING: &str = "staging";
const EVENTS: &str = "events";
const RUN: &str = "run";

/// The directories that every store has. The rest come and go with their entries.
pub(crate) fn fixed_dirs() -> impl Iterator<Item = &'static str> {
    sharded_dirs().chain([STAGING, EVENTS, RUN])
}

pub(crate) fn sharded_dirs() -> impl Iterator<Item = &'static str> {
    let sharded = NameKind::ALL.into_iter().filter(|kind| kind.is_sharded());
    ["cas"].into_iter().chain(sharded.map(NameKind::directory))
}

pub(crate) struct Store {
    pub root: Dir,
    /// See [`Dir::number`].
    pub number: u32,
    pub locks: Arc<locks::Locks>,
    pub syncs: syncs::Syncs,
    shared: Arc<shared::Mapping>,
    session: session::Session,
    presence: presence::Presence,
    lag: freeing::Lag,
    settings: settings::Settings,
    tokens: tokens::KnownTokens,
    uses: uses::RecentUses,
    tally: spaces::SharedTally,
    verified: verified::Verified,
    /// The segment of the event log that this process last wrote to.
    segment: Mutex<Option<(u64, File)>>,
}

impl Store {
    /// Opens the store, in a time that does not depend on what it holds. Its settings are the
    /// defaults until they are loaded, so that faulty ones can be mended.
    pub fn open(path: &Path, if_absent: IfAbsent) -> Result<Self> {
        Self::assemble(format::open_root(path, if_absent)?, None)
    }

    /// As [`Self::open`], but in the session of another process.
    pub fn borrow(path: &Path, loan: Loan) -> Result<Self> {
        Self::assemble(format::open_root(path, IfAbsent::Fail)?, Some(loan))
    }

    fn assemble(root: Dir, loan: Option<Loan>) -> Result<Self> {
        migration::migrate(&root)?;
        for name in fixed_dirs() {
            // A full or read-only disk must not stop reading; a writer meets the error again.
            let _ = root.make_dir(name);
        }
        let run = root.require_dir(RUN)?;
        let shared = Arc::new(shared::Mapping::open(&run)?);
        let mut locks = locks::Locks::open(run, shared.clone())?;
        let is_borrowed = loan.is_some();
        let store = Self {
            presence: presence::Presence::note(&root, &locks.run)?,
            lag: freeing::Lag::at(root.path()),
            syncs: syncs::Syncs::new(root.require_dir(".")?),
            session: match loan {
                Some(loan) => session::Session::borrow(&mut locks, loan)?,
                None => session::Session::join(&mut locks, &shared)?,
            },
            number: root.number(),
            root,
            locks: Arc::new(locks),
            shared,
            settings: Default::default(),
            tokens: Default::default(),
            uses: Default::default(),
            tally: Default::default(),
            verified: Default::default(),
            segment: Mutex::default(),
        };
        store.begin_session(is_borrowed).map(|()| store)
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        self.flush_uses();
        // Clearing up would make directories in what is no store any more.
        if self.session.is_own() && self.check_present().is_ok() {
            self.leave();
        }
    }
}
