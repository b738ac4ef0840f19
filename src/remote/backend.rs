//! What every kind of remote provides: one attempt at each operation, and a verdict on failure.

use std::collections::BTreeMap;
use std::fmt;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::stream::BoxStream;

use super::upload::Source;
use crate::digest::Digest;

/// The name of something on a remote.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Key {
    /// An object, under `cas/`.
    Object(Digest),
    /// A name's value, under `ac/`. Its digest is not the hash of its bytes.
    Name(Digest),
}

impl Key {
    pub(super) fn parts(self) -> (&'static str, Digest) {
        match self {
            Self::Object(digest) => ("cas", digest),
            Self::Name(digest) => ("ac", digest),
        }
    }

    /// The path in a bucket or a directory.
    pub(super) fn sharded(self) -> String {
        let (space, digest) = self.parts();
        format!("{space}/{:02x}/{digest}", digest.shard())
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (space, digest) = self.parts();
        write!(f, "{space}/{digest}")
    }
}

/// No method blocks its thread on the remote, so dropping the future always ends the wait.
/// Callers set the deadlines of reads. `put` gives up by itself once it makes no progress.
#[async_trait]
pub(super) trait Backend: Send + Sync {
    async fn size(&self, key: Key) -> Attempt<Option<u64>>;
    async fn get(&self, key: Key) -> Attempt<Option<Download>>;
    async fn put(&self, key: Key, source: Source<'_>) -> Attempt<()>;
}

pub(super) struct Download {
    pub announced: Option<u64>,
    pub chunks: BoxStream<'static, Attempt<Bytes>>,
}

/// The variable that holds a bearer token.
pub(super) const TOKEN: &str = "DIGESTFS_TOKEN";

/// The environment variables that configure backends. None is empty.
pub(super) type Environment = BTreeMap<String, String>;

pub(super) type Attempt<T> = Result<T, Failure>;

/// Why an attempt failed. The text never quotes a URL, a variable's value or the remote's words,
/// since each of them may hold a secret.
#[derive(Clone, Debug, thiserror::Error)]
pub(super) enum Failure {
    /// No proper answer. It is an outage, and worth another attempt.
    #[error("{0}")]
    Transient(String),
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
