//! The store: one directory that many processes share. It knows nothing of trees or remotes.
//!
//! Each file here adds one concern to [`Store`]. `publish` is the only way in and `remove` the only
//! way out. docs/design.md has the invariants and the lock order, docs/format.md the files.

mod areas;
mod backlog;
mod claims;
mod dir;
mod events;
mod file_handle;
mod format;
mod freeing;
mod held_trees;
mod locks;
mod mending;
mod names;
mod objects;
mod pins;
mod presence;
mod publish;
mod remote_state;
mod remove;
mod sessions;
mod settings;
mod shared;
mod space;
mod staged;
mod trailing;
mod uploads;
mod uses;
mod waiting;

use std::path::Path;
use std::sync::Arc;

pub(crate) use areas::Area;
pub(crate) use claims::{Claim, ClaimReader};
pub(crate) use dir::{Dir, FileId, Meta};
pub(crate) use events::{Cause, Counter, Event, EventKind, EventReader};
pub(crate) use held_trees::HoldCursor;
pub(crate) use locks::{Domain, Hold, LockKey};
pub(crate) use names::{NameVersion, Record};
pub(crate) use objects::{Health, MAPPABLE_SIZE, StoredFile};
pub(crate) use pins::PinReader;
pub(crate) use publish::{Batch, Origin, Published};
pub(crate) use remote_state::RemoteItem;
pub(crate) use remove::{Look, Protector, Removal, RemovalCursor};
pub(crate) use sessions::MountInfo;
pub(crate) use space::{BLOCK, Space};
pub(crate) use staged::Staged;
pub(crate) use uploads::Upload;
pub(crate) use waiting::LOCK_PATIENCE;

use crate::error::{Result, err};
use crate::namespace::Namespace;

/// The directories that every store has. The rest come and go with their entries.
pub(crate) fn fixed_dirs() -> impl Iterator<Item = &'static str> {
    sharded_dirs().chain([STAGING, EVENTS, RUN])
}

pub(crate) fn sharded_dirs() -> impl Iterator<Item = &'static str> {
    ["cas"].into_iter().chain(Namespace::all().filter(|it| it.is_sharded).map(|it| it.directory))
}

pub(crate) const STAGING: &str = "staging";
const EVENTS: &str = "events";
const RUN: &str = "run";

/// What to do about a directory that is not a store yet.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum IfAbsent {
    Create,
    Fail,
}

pub(crate) struct Store {
    root: Dir,
    presence: presence::Presence,
    shared: Arc<shared::Mapping>,
    locks: Arc<locks::Locks>,
    session: sessions::Session,
    settings: settings::Settings,
    events: events::Appender,
    uses: uses::RecentUses,
    freeing: freeing::Freeing,
    unannounced: std::sync::OnceLock<Option<Hold>>,
}

impl Store {
    /// Opens the store, in a time that does not depend on what it holds.
    pub fn open(path: &Path, if_absent: IfAbsent) -> Result<Arc<Self>> {
        let store = Self::open_unconfigured(path, if_absent)?;
        store.load_config()?;
        Ok(store)
    }

    /// Opens the store without reading its settings, so that faulty ones can be mended.
    pub fn open_unconfigured(path: &Path, if_absent: IfAbsent) -> Result<Arc<Self>> {
        let root = format::open_root(path, if_absent)?;
        for name in fixed_dirs() {
            // A full or read-only disk must not stop reading; a writer meets the error again.
            let _ = root.make_dir(name);
        }
        let run = root.require_dir(RUN)?;
        let shared = Arc::new(shared::Mapping::open(&run)?);
        let (session, locks) = sessions::Session::join(run, &shared)?;
        let presence = presence::Presence::note(&root, &locks.run)?;
        let store = Arc::new(Self {
            freeing: freeing::Freeing::at(root.path()),
            root,
            presence,
            shared,
            locks,
            session,
            settings: Default::default(),
            events: Default::default(),
            uses: Default::default(),
            unannounced: Default::default(),
        });
        if store.locks.run.is_read_only() {
            let _ = store.unannounced.set(store.try_hold(held_trees::unannounced_holds())?);
        }
        store.mend_state();
        store.reset_garbled_counters();
        Ok(store)
    }

    pub fn root(&self) -> &Dir {
        &self.root
    }

    /// Fails if the store has been removed, or its disk does not answer.
    pub fn check_alive(&self) -> Result<()> {
        match format::has_format(&self.root)? {
            true => self.check_present(),
            false => Err(err!(Io, "the store {:?} is gone; mount it again", self.root.path())),
        }
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        // Clearing up would make directories in what is no store any more.
        if self.check_present().is_ok() {
            self.leave();
        }
    }
}
