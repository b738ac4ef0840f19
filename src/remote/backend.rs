//! What every kind of remote provides: one attempt at each operation, and the class of its failure.

use std::collections::BTreeMap;
use std::fmt;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::stream::BoxStream;

use super::upload::Source;
use crate::digest::Digest;
use crate::names::NameKey;
use crate::route::Route;

/// The name of something on a remote.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Key<'a> {
    /// An object, under `cas/`.
    Object(Digest),
    /// A name's value, under `ac/`. Its digest is not the hash of its bytes.
    Name(Digest),
    /// Like a name, but its reader checks all that it leads to, so it need not be trusted.
    Hint(Digest),
    /// A name in a scope. In a bucket it lies below that scope's prefix, so that a policy can fence it.
    Scoped(&'a NameKey),
}

impl<'a> From<&'a NameKey> for Key<'a> {
    fn from(name: &'a NameKey) -> Self {
        if name.scope.is_root() { Self::Name(name.hash) } else { Self::Scoped(name) }
    }
}

impl Key<'_> {
    /// Its hash tells a name from those of other scopes, so only a bucket needs more.
    pub(super) fn flat(self) -> Key<'static> {
        match self {
            Self::Object(digest) => Key::Object(digest),
            other => Key::Name(other.digest()),
        }
    }

    pub fn digest(self) -> Digest {
        self.parts().1
    }

    pub(super) fn parts(self) -> (&'static str, Digest) {
        match self {
            Self::Object(digest) => ("cas", digest),
            Self::Name(digest) | Self::Hint(digest) => ("ac", digest),
            Self::Scoped(name) => ("ac", name.hash),
        }
    }

    /// The path in a bucket or a directory.
    pub(super) fn sharded(self) -> String {
        let (space, digest) = self.parts();
        let scope =
            if let Self::Scoped(name) = self { name.scope.bucket_prefix() } else { String::new() };
        format!("{scope}{space}/{:02x}/{digest}", digest.shard())
    }
}

impl fmt::Display for Key<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (space, digest) = self.parts();
        write!(f, "{space}/{digest}")
    }
}

/// No method blocks its thread on the remote, so dropping the future always ends the wait.
/// Callers set the deadlines of reads. `put` gives up by itself once it makes no progress.
#[async_trait]
pub(super) trait Backend: Send + Sync {
    async fn head(&self, key: Key<'_>, route: Route) -> Attempt<Head>;

    /// A server may send the whole object in place of `span`.
    async fn get(
        &self,
        key: Key<'_>,
        span: Option<Span>,
        route: Route,
    ) -> Attempt<Option<Download>>;

    /// With up to `width` requests at once.
    async fn put(
        &self,
        key: Key<'_>,
        source: Source<'_>,
        width: usize,
        route: Route,
    ) -> Attempt<Receipt>;

    /// Makes `key` count as new for the remote's rules of expiry, without sending it. False if that cannot be done.
    async fn renew(&self, _: Key<'_>) -> bool {
        false
    }

    /// Whether a web page has come as an answer since the last call, as a sign-in page would.
    fn has_seen_page(&self) -> bool {
        false
    }

    /// Takes note that GET has found what HEAD did not.
    fn distrust_head(&self) {}
}

/// What a remote claims of something that it has.
#[derive(Clone, Copy)]
pub struct Stat {
    pub size: u64,
    pub modified: Option<SystemTime>,
}

pub(super) enum Head {
    Absent,
    Found(Stat),
    /// Only a GET can tell.
    Unsure,
}

/// The bytes from `start` to before `end`, or to the object's end.
#[derive(Clone, Copy)]
pub(super) struct Span {
    pub start: u64,
    pub end: Option<u64>,
}

pub(super) struct Download {
    /// The whole object's, if the remote says it.
    pub size: Option<u64>,
    /// Where the chunks start, if they are only the span that was asked for.
    pub start: Option<u64>,
    pub takes_ranges: bool,
    pub chunks: Chunks,
}

pub(super) type Chunks = BoxStream<'static, Attempt<Bytes>>;

/// What a remote's acceptance of an upload shows.
#[derive(PartialEq)]
pub(super) enum Receipt {
    Stored,
    /// Anything may say "OK".
    Unproven,
}

/// The variable that holds a bearer token.
pub(super) const TOKEN: &str = "DIGESTFS_TOKEN";

pub(super) const PROFILE: [&str; 2] = ["AWS_PROFILE", "AWS_DEFAULT_PROFILE"];
/// These name the two files that have AWS profiles.
pub(super) const CONFIG_FILE: &str = "AWS_CONFIG_FILE";
pub(super) const CREDENTIALS_FILE: &str = "AWS_SHARED_CREDENTIALS_FILE";

/// The environment variables that configure backends. None is empty.
pub(super) type Environment = BTreeMap<String, String>;

pub(super) type Attempt<T> = Result<T, Failure>;

/// Why an attempt failed. The text never quotes a URL, a variable's value or the remote's words,
/// since each of them may hold a secret.
#[derive(Clone, Debug, thiserror::Error)]
pub(super) enum Failure {
    /// No proper answer, and worth another attempt. If all fail, and a probe too, it is an outage.
    #[error("{0}")]
    Transient(String),
    /// The remote asks for fewer requests, and may say for how long to send none.
    #[error("{0}")]
    Throttled(String, Option<Duration>),
    /// An outage that takes an operator, such as a missing bucket.
    #[error("{0}")]
    Unusable(String),
    /// The remote is up, but an operator must allow this request. Others may well succeed:
    /// read-only credentials still read.
    #[error("{0}")]
    Denied(String),
    /// The remote will never take this upload.
    #[error("{0}")]
    Refused(String),
    /// This host is at fault, which says nothing about the remote.
    #[error("{0}")]
    Local(String),
}
