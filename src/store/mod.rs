//! The store: one directory that many processes share. It reads no tree and asks no remote.
//!
//! Each part owns its state, and can reach only the parts that [`Store::open`] gives it. `publish` is
//! the only way in, and `remove` and `quarantine` are the only ways out.

mod anchors;
mod areas;
mod backlog;
mod batch;
mod claims;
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
mod names;
mod objects;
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
mod tokens;
mod trailing;
mod upgrade;
mod uploads;
mod uses;

use std::path::Path;
use std::sync::Arc;

pub(crate) use anchors::{Anchors, KernelMount, MOUNTS};
pub(crate) use areas::{Area, Areas};
use backlog::Backlog;
pub(crate) use batch::{Batch, BatchRecord};
pub(crate) use claims::{Claim, ClaimReader, Claims};
pub(crate) use counters::{Counter, Counters};
pub(crate) use dir::{Dir, FileId, MOUNT_POINT_MARK, Meta};
pub(crate) use events::{Cause, Event, EventCursor, EventKind, EventReader, Events};
use freeing::Freeing;
pub(crate) use limits::{BLOCK, Limits, Space};
pub(crate) use locks::{
    Domain, Hold, HoldCursor, LOCK_PATIENCE, Lock, LockKey, Locks, Opener, Process,
};
pub(crate) use marks::Marks;
pub(crate) use names::{Label, NameVersion, Names, PinReader, Record};
pub(crate) use objects::{Health, MAPPABLE_SIZE, Objects, StoredFile, object_path, path_in_shard};
use presence::Presence;
pub(crate) use publish::{Origin, Publisher};
use quarantine::Quarantine;
pub(crate) use remote_state::{RemoteItem, RemoteState};
pub(crate) use removals::{RemovalCursor, Removals};
use remove::Remover;
pub(crate) use remove::{Look, Protector, Removal};
pub(crate) use session::{Loan, MountInfo, Seat, ServerInfo, Session};
pub(crate) use settings::Settings;
use shared::Mapping;
pub(crate) use spaces::{SpaceCounts, Spaces, Traffic};
pub(crate) use staged::{Staged, StagedRecord, Staging};
use syncs::Syncs;
pub(crate) use tokens::{Role, Tokens};
pub(crate) use upgrade::Upgrade;
pub(crate) use uploads::{Upload, Uploads};
pub(crate) use uses::Uses;

use crate::error::Result;
use crate::namespace::Namespace;
use crate::wire::wire;

const STAGING: &str = "staging";
const EVENTS: &str = "events";
const RUN: &str = "run";

/// The directories that every store has. The rest come and go with their entries.
pub(crate) fn fixed_dirs() -> impl Iterator<Item = &'static str> {
    sharded_dirs().chain([STAGING, EVENTS, RUN])
}

pub(crate) fn sharded_dirs() -> impl Iterator<Item = &'static str> {
    ["cas"].into_iter().chain(Namespace::all().filter(|it| it.is_sharded).map(|it| it.directory))
}

/// What to do about a directory that is not a store yet.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum IfAbsent {
    Create,
    Fail,
}

pub(crate) struct Store {
    pub root: Arc<Dir>,
    pub locks: Arc<Locks>,
    pub session: Arc<Session>,
    pub upgrade: Arc<Upgrade>,
    pub settings: Arc<Settings>,
    pub counters: Arc<Counters>,
    pub events: Arc<Events>,
    pub freeing: Arc<Freeing>,
    pub areas: Arc<Areas>,
    pub limits: Arc<Limits>,
    pub staging: Arc<Staging>,
    pub uploads: Arc<Uploads>,
    pub backlog: Arc<Backlog>,
    pub removals: Arc<Removals>,
    pub quarantine: Arc<Quarantine>,
    pub objects: Arc<Objects>,
    pub uses: Arc<Uses>,
    pub publisher: Arc<Publisher>,
    pub remover: Arc<Remover>,
    pub names: Arc<Names>,
    pub claims: Arc<Claims>,
    pub remote_state: Arc<RemoteState>,
    pub presence: Arc<Presence>,
    pub tokens: Arc<Tokens>,
    pub spaces: Arc<Spaces>,
    pub anchors: Arc<Anchors>,
    pub marks: Arc<Marks>,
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
        let root = Arc::new(root);
        for name in fixed_dirs() {
            // A full or read-only disk must not stop reading; a writer meets the error again.
            let _ = root.make_dir(name);
        }
        let run = root.require_dir(RUN)?;
        let shared = Arc::new(Mapping::open(&run)?);
        let locks = Locks::open(run, shared.clone())?;
        let presence = Arc::new(Presence::note(&root, &locks.run)?);
        let session = Arc::new(match loan {
            Some(loan) => Session::borrow(&root, locks, &shared, &presence, loan)?,
            None => Session::join(&root, locks, &shared, &presence)?,
        });
        let locks = session.locks.clone();
        let upgrade = wire!(Upgrade: root, locks, session);
        let settings = wire!(Settings: root, session, upgrade);
        let counters = wire!(Counters: shared);
        let events = wire!(Events: root, shared, session, settings, counters);
        let freeing = wire!(Freeing: root, shared);
        let syncs = Arc::new(Syncs::new(root.require_dir(".")?));
        let areas = wire!(Areas: root, shared, locks, session, settings, freeing, syncs);
        let limits = wire!(Limits: root, shared, session, settings, events, freeing);
        let staging = wire!(Staging: root, session, settings, limits, syncs);
        let uploads = wire!(Uploads: root, shared, events, areas, limits);
        let backlog = wire!(Backlog: shared, settings, counters, areas);
        let removals = wire!(Removals: shared);
        let quarantine = wire!(Quarantine: events, areas, uploads, removals);
        let objects = wire!(Objects: root, areas, quarantine);
        let uses = wire!(Uses: areas, objects);
        let publisher = wire!(Publisher: root, locks, settings, events, areas, uploads, quarantine, objects, uses);
        let remover = wire!(Remover: locks, events, areas, uploads, removals, objects);
        let names = wire!(Names: root, shared, settings, areas, staging, uploads);
        let claims = wire!(Claims: root, locks, session);
        let remote_state = wire!(RemoteState: shared);
        Ok(Self {
            anchors: wire!(Anchors: root, locks, upgrade),
            marks: wire!(Marks: locks),
            tokens: wire!(Tokens: root, shared, session, upgrade),
            spaces: wire!(Spaces: shared),
            root,
            locks,
            session,
            upgrade,
            settings,
            counters,
            events,
            freeing,
            areas,
            limits,
            staging,
            uploads,
            backlog,
            removals,
            quarantine,
            objects,
            uses,
            publisher,
            remover,
            names,
            claims,
            remote_state,
            presence,
        })
    }
}
