//! What a job's commands ask of the cache. The same requests run in the command's own process, or
//! travel through a mount and run in its daemon.

use std::collections::HashMap;
use std::sync::Arc;

use derive_new::new;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::backfill::Backfill;
use super::catalog::Catalog;
use super::names::{NameEditor, NameWrite};
use super::reasons::{PinUse, Reasons, Why};
use super::resolve::Resolver;
use super::saves::{ListedKey, SaveRequest, Saves};
use super::status::{Inspector, Listed, Status};
use super::tools::{Body, Grant, ToolRequest, Tools};
use super::upload::Uploader;
use super::upstream::Upstream;
use super::{Caller, Hold};
use crate::digest::{Blob, Digest};
use crate::error::{Error, Line, Result, err};
use crate::handover;
use crate::id::Id;
use crate::namespace::NameKey;
use crate::progress::Progress;
use crate::store::{Event, EventCursor, EventReader, Events, Opener, Record, Upgrade};
use crate::wait::{Budget, Wait};

/// The spelling of each request is part of the control protocol, and never changes.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Request {
    Has {
        id: Id,
        local: bool,
    },
    /// The hold lasts as long as the session.
    Hold(Id),
    WriteName(NameWrite),
    /// With `local`, as a listing shows it.
    ReadName {
        key: NameKey,
        local: bool,
    },
    RemoveName(NameKey),
    Fetch(Id),
    /// Whether this process has seen the remote fail.
    HasTrouble,
    /// The local objects of one shard.
    List(u8),
    Status,
    /// Those since the session last asked.
    Events,
    /// Queues all that is here.
    QueueAll,
    /// Returns once none of the caller's uploads is queued.
    Push,
    /// Fails if one of them was given up since the last time. It is apart from the push, so that one
    /// which is interrupted takes no report away.
    ReportFailures,
    /// Takes the store to the format that trees with times need.
    Upgrade,
    /// With `local`, it asks no remote.
    Save {
        request: SaveRequest,
        local: bool,
    },
    Pins,
    Why(Id),
    Tool(ToolRequest),
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Response {
    Done,
    /// Who answers for a mount.
    Hello {
        version: u32,
        pid: u32,
        read_only: bool,
    },
    Found(bool),
    Name(Option<Record>),
    Stored(Blob),
    Objects(Vec<Listed>),
    Status(Box<Status>),
    Events(Vec<Event>),
    /// With why the remote could not be asked, if so.
    Saves {
        found: Vec<Digest>,
        outage: Option<String>,
    },
    Keys(Vec<ListedKey>),
    Pins(Vec<PinUse>),
    Why(Box<Why>),
    Body(Option<Body>),
    Grant(Grant),
}

/// What one command has, until it ends.
#[derive(Default)]
pub(crate) struct Session {
    /// The command's thread, if the session is in another process.
    thread: u32,
    holds: Mutex<HashMap<Id, (Option<Opener>, Hold)>>,
    /// Those that [`Self::take_new_holds`] has not given yet.
    new_holds: Mutex<Vec<Id>>,
    events: Mutex<Option<EventReader>>,
}

impl Session {
    pub fn for_thread(thread: u32) -> Self {
        Self { thread, ..Self::default() }
    }

    pub(super) fn keep(&self, hold: Hold) {
        let id = hold.id();
        if self.resume_hold(hold) {
            self.new_holds.lock().push(id);
        }
    }

    /// False if the session had one already.
    pub fn resume_hold(&self, hold: Hold) -> bool {
        self.holds.lock().insert(hold.id(), (hold.name_opener(self.thread), hold)).is_none()
    }

    pub fn take_new_holds(&self) -> Vec<Id> {
        std::mem::take(&mut self.new_holds.lock())
    }

    pub fn event_cursor(&self) -> Option<EventCursor> {
        self.events.lock().as_ref().map(EventReader::cursor)
    }
}

impl Response {
    /// The error for one that does not fit its request.
    pub fn unexpected(self) -> Error {
        err!(Io, "the mount answered {self:?}; is it another version of digestfs?")
    }
}

impl Request {
    /// Whether a read-only mount refuses it.
    pub fn is_write(&self) -> bool {
        match self {
            Self::WriteName(_)
            | Self::RemoveName(_)
            | Self::QueueAll
            | Self::Push
            | Self::Upgrade => true,
            Self::Save { request, .. } => request.is_write(),
            Self::Tool(request) => request.is_write(),
            _ => false,
        }
    }

    /// Whether the answer may be long.
    pub fn is_report(&self) -> bool {
        matches!(
            self,
            Self::List(_)
                | Self::Status
                | Self::Events
                | Self::Pins
                | Self::Why(_)
                | Self::Tool(ToolRequest::List { .. })
                | Self::Save { request: SaveRequest::List { .. }, .. }
        )
    }
}

#[derive(new)]
#[new(visibility = "pub(super)")]
pub(crate) struct Operations {
    events: Arc<Events>,
    upgrade: Arc<Upgrade>,
    upstream: Arc<Upstream>,
    catalog: Arc<Catalog>,
    resolver: Arc<Resolver>,
    name_editor: Arc<NameEditor>,
    uploader: Arc<Uploader>,
    backfill: Arc<Backfill>,
    inspector: Arc<Inspector>,
    reasons: Arc<Reasons>,
    saves: Arc<Saves>,
    tools: Arc<Tools>,
}

impl Operations {
    pub fn resume_events(&self, session: &Session, cursor: &EventCursor) {
        *session.events.lock() = Some(self.events.reader_at(cursor));
    }

    /// The right to wait as `request` may have to. What is costly takes turns.
    pub fn admit(&self, budget: Budget, request: &Request) -> Result<Wait> {
        match request {
            Request::QueueAll | Request::Push => budget.turn(Line::Push),
            _ if request.is_report() => budget.turn(Line::Report),
            _ => self.upstream.reach(budget),
        }
        .map(Wait::afresh)
    }

    pub fn run(
        &self,
        wait: Wait,
        session: &Session,
        caller: Caller,
        request: &Request,
        progress: &dyn Progress,
    ) -> Result<Response> {
        match request {
            Request::WriteName(NameWrite { key, .. }) | Request::RemoveName(key)
                if !key.namespace.is_link() =>
            {
                return Err(err!(
                    Denied,
                    "the {key} is changed only by the tool that it belongs to"
                ));
            }
            Request::ReadName { key, .. }
                if key.namespace.is_save() || key.namespace.is_entry() =>
            {
                return Err(err!(Denied, "the {key} is read only by its key"));
            }
            Request::Save { request, local } => {
                let wait = if *local { wait.locally().disk()? } else { wait };
                return self.saves.run(wait, session, caller, request);
            }
            Request::Tool(request) => return self.tools.run(wait, session, caller, request),
            Request::Pins => return self.reasons.pins(wait).map(Response::Pins),
            &Request::Why(id) => {
                return Ok(Response::Why(self.reasons.why(wait, caller, id)?.into()));
            }
            Request::Upgrade => self.upgrade.require(*wait)?,
            &Request::Has { id, local } => {
                let wait = if local { wait.locally().disk()? } else { wait };
                return self.catalog.has(wait, id).map(Response::Found);
            }
            Request::ReadName { key, local: true } => {
                return Ok(Response::Name(self.resolver.resolve_listed(wait, key)));
            }
            Request::ReadName { key, .. } => {
                let record = self.resolver.resolve(*wait, key)?;
                self.resolver.record_use(key);
                return Ok(Response::Name(record));
            }
            Request::HasTrouble => return Ok(Response::Found(self.upstream.trouble().is_some())),
            &Request::List(shard) => return self.inspector.list(shard).map(Response::Objects),
            Request::Status => return Ok(Response::Status(self.inspector.status(wait)?.into())),
            Request::Events => {
                handover::commit();
                let mut reader = session.events.lock();
                return reader
                    .get_or_insert_with(|| self.events.reader())
                    .read()
                    .map(Response::Events);
            }
            &Request::Hold(id) => session.keep(self.catalog.obtain(wait, id, progress)?),
            &Request::Fetch(id) => drop(self.catalog.obtain(wait, id, progress)?),
            Request::WriteName(write) => self.name_editor.write(*wait, write, caller, progress)?,
            Request::RemoveName(key) => self.name_editor.remove(*wait, key, caller)?,
            Request::QueueAll => self.backfill.queue_all(wait, caller.user())?,
            Request::Push => self.uploader.drain(wait, caller.user(), progress)?,
            Request::ReportFailures => {
                handover::commit();
                self.uploader.report_failures(caller.user())?;
            }
        }
        Ok(Response::Done)
    }
}
