//! What a command can ask of the cache, and what it is answered.

use serde::{Deserialize, Serialize};

use super::names::NameWrite;
use super::reasons::{PinUse, Why};
use super::saves::{ListedKey, SaveRequest};
use super::status::{Listed, Status};
use super::tools::{Body, Grant, ToolRequest};
use crate::digest::{Blob, Digest};
use crate::error::{Error, err};
use crate::id::Id;
use crate::namespace::NameKey;
use crate::store::{Event, Record};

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
