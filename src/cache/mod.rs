//! The cache as its users see it: the store first, then the remote, within the limits.
//!
//! A door gets [`Parts`], and nothing below them. `api` is the library's face.

mod api;
mod backfill;
mod caller;
mod catalog;
mod checks;
mod directories;
mod entries;
mod exports;
mod fetch;
mod hold;
mod import;
mod loading;
mod names;
mod operations;
mod packing;
mod read_ahead;
mod reader;
mod reasons;
mod recent;
mod requests;
mod resolve;
mod room;
mod saves;
mod session;
mod status;
mod surveys;
mod tools;
mod transfers;
mod trees;
mod turns;
mod unpacking;
mod upkeep;
mod upload;
mod upstream;
mod writer;

use std::path::Path;
use std::sync::Arc;

pub use api::Object;
use backfill::Backfill;
pub(crate) use caller::Caller;
pub(crate) use catalog::Catalog;
use checks::Checks;
pub(crate) use checks::Rigour;
pub(crate) use directories::Directories;
use entries::Entries;
pub(crate) use exports::{Export, Exports};
use fetch::Fetcher;
pub use hold::Hold;
pub(crate) use hold::InheritedHolds;
pub(crate) use import::{Import, ImportRecord, Imports};
use loading::Loader;
pub(crate) use names::{Condition, NameEditor, NameWrite};
pub(crate) use operations::Operations;
use packing::Packer;
pub(crate) use read_ahead::ReadAhead;
use reader::lost;
pub(crate) use reader::{Reader, ReaderRecord, Readers};
use reasons::Reasons;
pub(crate) use reasons::Why;
pub(crate) use requests::{Request, Response};
pub(crate) use resolve::Resolver;
use room::Room;
pub(crate) use saves::{Disk, SaveRequest};
use saves::{Expander, Jobs, Manifests, SaveKeys, SaveList, Saves};
pub(crate) use session::Session;
use status::Inspector;
pub(crate) use status::{Holder, Listed, Pin, Status};
use surveys::Surveys;
pub(crate) use tools::{Body, Grant, Hit, Relay, ToolKeys, ToolRequest};
use tools::{OwnNames, Tools};
use transfers::Transfers;
pub(crate) use trees::Trees;
use unpacking::Unpacker;
pub(crate) use upkeep::Upkeep;
use upload::Uploader;
use upstream::Upstream;
pub(crate) use writer::{Resumed, Writer, WriterRecord, Writers};

use crate::error::{Error, Result, err};
use crate::gc::Collector;
use crate::id::Id;
pub(crate) use crate::store::{
    EventCursor, FileId, Opener, Origin, Record, Role, Spaces, Tokens, Traffic, path_in_shard,
};
use crate::store::{IfAbsent, Store};
pub(crate) use crate::transfer::Sink;
pub(crate) use crate::tree::{Directory, Entry, Kind, MAX_DEPTH, Outline, Owner, Properties, Time};
use crate::wire::wire;

/// A handle on a store, which it shares with any number of mounts and other processes.
///
/// Clones are cheap, and all methods may be called from any thread.
#[derive(Clone)]
pub struct Cache {
    pub(crate) parts: Arc<Parts>,
    pub(crate) store: Arc<Store>,
    pub(crate) collector: Arc<Collector>,
    pub(crate) upstream: Arc<Upstream>,
    loader: Arc<Loader>,
    uploader: Arc<Uploader>,
}

/// All that a door may use. None of it lets a door forget a hold, a check or a limit.
pub(crate) struct Parts {
    /// The uid and gid of the store's owner.
    pub owner: (u32, u32),
    /// What stands for the store on a route.
    pub number: u32,
    /// The process that others know this one by.
    pub pid: u32,
    pub readers: Arc<Readers>,
    pub read_ahead: Arc<ReadAhead>,
    pub writers: Arc<Writers>,
    pub catalog: Arc<Catalog>,
    pub inherited_holds: Arc<InheritedHolds>,
    pub exports: Arc<Exports>,
    pub trees: Arc<Trees>,
    pub directories: Arc<Directories>,
    pub resolver: Arc<Resolver>,
    pub name_editor: Arc<NameEditor>,
    pub imports: Arc<Imports>,
    pub operations: Arc<Operations>,
    pub tool_keys: Arc<ToolKeys>,
    pub relay: Arc<Relay>,
    pub tokens: Arc<Tokens>,
    pub spaces: Arc<Spaces>,
}

impl Cache {
    pub(crate) fn at(path: &Path, if_absent: IfAbsent) -> Result<Self> {
        Self::over(Store::open(path, if_absent)?)
    }

    pub(crate) fn over(store: Store) -> Result<Self> {
        let store = Arc::new(store);
        store.settings.load()?;
        let Store { root, locks, settings, counters, events, areas, limits, staging, .. } = &*store;
        let Store {
            uploads,
            removals,
            objects,
            uses,
            publisher,
            names,
            claims,
            remote_state,
            upgrade,
            ..
        } = &*store;
        let Store { session, tokens, spaces, .. } = &*store;
        let collector = wire!(Collector: store);
        let upstream = wire!(Upstream: root, settings, areas, counters, remote_state);
        let transfers = wire!(Transfers: locks, remote_state);
        let room = wire!(Room: collector, names);
        let checks = wire!(Checks: settings, objects);
        let writers = wire!(Writers: limits, staging, publisher, events, room, checks);
        let fetcher =
            wire!(Fetcher: locks, objects, counters, remote_state, upstream, transfers, writers);
        let imports = wire!(Imports: limits, staging, publisher, claims, room, writers);
        let surveys = wire!(Surveys: locks, areas, removals, objects, uses, checks);
        let unpacker = wire!(Unpacker: locks, limits, objects, remote_state, upstream, transfers, fetcher, surveys, imports);
        let read_ahead = wire!(ReadAhead: checks);
        let readers = wire!(Readers: locks, objects, uses, counters, upstream, checks, fetcher, unpacker, read_ahead);
        let manifests = wire!(Manifests: locks, remote_state, upstream, checks, fetcher);
        let save_list = wire!(SaveList: names, objects, upstream);
        let save_keys =
            wire!(SaveKeys: names, objects, limits, upgrade, upstream, room, manifests, save_list);
        let expander = wire!(Expander: names, limits, writers, imports, manifests);
        let trees = wire!(Trees: locks, limits, objects, upgrade, upstream, fetcher, surveys, unpacker, expander);
        let directories = wire!(Directories: locks, objects, upstream, fetcher, unpacker);
        let catalog = wire!(Catalog: locks, areas, limits, objects, uses, counters, collector, upstream, fetcher, trees);
        let loader = wire!(Loader: names, upgrade, upstream, transfers, room, writers);
        let entries = wire!(Entries: names, upgrade, upstream, room);
        let resolver = wire!(Resolver: names, upstream, fetcher, trees, loader, entries, readers);
        let name_editor =
            wire!(NameEditor: names, objects, publisher, upstream, room, catalog, resolver);
        let packer = wire!(Packer: objects, remote_state, checks);
        let backfill =
            wire!(Backfill: settings, objects, names, uploads, publisher, room, save_list);
        let uploader = wire!(Uploader: objects, names, uploads, events, remote_state, upstream, transfers, room, checks, packer, manifests, save_list);
        let jobs = wire!(Jobs: store, collector);
        let saves = wire!(Saves: manifests, save_list, save_keys, uploader, spaces, jobs);
        let tool_keys = wire!(ToolKeys: locks, names, spaces, entries, loader, catalog, readers);
        let tools = wire!(Tools: session, tokens, spaces, catalog, tool_keys);
        let own_names = wire!(OwnNames: names);
        let relay = wire!(Relay: names, upstream, entries, own_names, catalog, resolver, manifests, save_list, save_keys);
        let reasons = wire!(Reasons: store, upstream, surveys, expander, save_list);
        let inspector = wire!(Inspector: store, collector, upstream);
        let operations = wire!(Operations: store, upstream, catalog, resolver, name_editor, uploader, backfill, inspector, reasons, saves, tools);
        let Store { anchors, marks, .. } = &*store;
        let parts = Parts {
            exports: wire!(Exports: root, locks, limits, objects, uses, anchors, marks, checks, trees),
            owner: root.owner(),
            number: root.number(),
            pid: session.pid(),
            readers,
            read_ahead,
            writers,
            catalog,
            inherited_holds: wire!(InheritedHolds: locks),
            trees,
            directories,
            resolver,
            name_editor,
            imports,
            operations,
            tool_keys,
            relay,
            tokens: tokens.clone(),
            spaces: spaces.clone(),
        };
        Ok(Self { parts: Arc::new(parts), store, collector, upstream, loader, uploader })
    }
}

impl std::fmt::Debug for Cache {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Cache").field(&self.store.root.path()).finish()
    }
}

pub(crate) fn missing(id: Id) -> Error {
    err!(Missing, "{id} is not in the cache")
}
