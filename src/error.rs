//! The one error type: a kind for programs, and a sentence for people.

use std::{fmt, io};

/// The result of every fallible call in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, as far as a caller may want to act on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub enum ErrorKind {
    /// No such object, tree or name.
    Missing,
    /// The bytes do not hash to the expected digest.
    Mismatch,
    /// The object is open, held or pinned.
    Busy,
    /// A conditional write found another value.
    Conflict,
    /// The caller may not do this.
    Denied,
    /// A limit or the disk leaves no space, and nothing more can be evicted.
    Full,
    /// An argument, a setting or a store is not usable as it stands.
    Invalid,
    /// The object is not a well-formed tree, or exceeds a limit on trees.
    NotATree,
    /// Another process kept a lock for too long.
    Stuck,
    /// The remote did not answer, or not properly. Trying again may help.
    Unavailable,
    /// The remote refused the request. Trying again will not help.
    Refused,
    /// The operating system reported an error.
    Io,
}

/// What a call would have to wait for, beyond its budget.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Need {
    Disk,
    Turn(Queue),
    Remote,
    /// For two seconds at most.
    RemoteBriefly,
}

/// Work that many requests may need at once. They take turns, and only the first has a thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Queue {
    /// Hashing or decoding the object whose digest starts with this.
    Check(u64),
    /// Looking at the members of the tree whose digest starts with this.
    Presence(u64),
    /// Waiting for a remover to let go of this lock.
    Hold(u64),
    /// Whatever needs the content of this staged inode.
    StagedInode(u64),
    /// A report, such as `status`, through a mount.
    Report,
    Push,
}

/// An error whose text names the thing, the cause and, where there is one, the cure.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
    errno: Option<i32>,
    need: Option<Need>,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: shorten(message.into()), errno: None, need: None }
    }

    /// Not a failure: the call has changed nothing, and is to be run again with more budget.
    pub(crate) fn needing(need: Need) -> Self {
        Self { kind: ErrorKind::Io, message: String::new(), errno: None, need: Some(need) }
    }

    pub(crate) fn need(&self) -> Option<Need> {
        self.need
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The operating system's error number, if that is where the error came from.
    pub(crate) fn errno(&self) -> Option<i32> {
        self.errno
    }

    pub(crate) fn with_errno(self, errno: i32) -> Self {
        Self { errno: Some(errno), ..self }
    }

    /// Makes this an error that no retry is tried for, even if the disk was full.
    pub(crate) fn into_final(self) -> Self {
        Self { kind: ErrorKind::Io, ..self }
    }

    /// Whether it only says that there is no such thing.
    pub(crate) fn is_absence(&self) -> bool {
        matches!(self.kind, ErrorKind::Missing | ErrorKind::NotATree)
    }

    /// Puts the thing that the error is about in front of its text.
    pub(crate) fn about(mut self, subject: impl fmt::Display) -> Self {
        self.message = shorten(format!("{subject}: {}", self.message));
        self
    }

    /// Puts the cure behind the error's text.
    pub(crate) fn cure(mut self, cure: impl fmt::Display) -> Self {
        self.message = format!("{}; {cure}", self.message);
        self
    }
}

/// An [`Error`] on its way to another process.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub(crate) struct ErrorRecord {
    kind: ErrorKind,
    message: String,
    errno: Option<i32>,
}

impl From<Error> for ErrorRecord {
    fn from(Error { kind, message, errno, .. }: Error) -> Self {
        Self { kind, message, errno }
    }
}

impl ErrorRecord {
    pub fn into_error(self) -> Error {
        Error { kind: self.kind, message: self.message, errno: self.errno, need: None }
    }
}

/// Cuts the middle out of a text that quotes a long input. The subject is at its start, and the cause
/// and the cure are at its end.
pub(crate) fn shorten(text: String) -> String {
    const MAX_LEN: usize = 1200;
    const KEPT: usize = 400;
    if text.len() <= MAX_LEN {
        return text;
    }
    let (head, tail) = (text.floor_char_boundary(KEPT), text.ceil_char_boundary(text.len() - KEPT));
    format!("{}[{} bytes left out]{}", &text[..head], tail - head, &text[tail..])
}

/// Builds an [`Error`] from a kind and a format string.
macro_rules! err {
    ($kind:ident, $($message:tt)+) => {
        $crate::error::Error::new($crate::error::ErrorKind::$kind, format!($($message)+))
    };
}
pub(crate) use err;

/// Says what was being attempted when a system call failed.
pub(crate) trait Context<T> {
    /// `attempt` completes the sentence "cannot ...".
    fn cannot<D: fmt::Display>(self, attempt: impl FnOnce() -> D) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn cannot<D: fmt::Display>(self, attempt: impl FnOnce() -> D) -> Result<T> {
        self.map_err(|cause| {
            let cause = cause.into();
            let kind = match cause.kind() {
                io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => ErrorKind::Full,
                _ => ErrorKind::Io,
            };
            let message = shorten(format!("cannot {}: {cause}", attempt()));
            Error { kind, message, errno: cause.raw_os_error(), need: None }
        })
    }
}
