//! What can be wrong with a store: each fault's code, description and cure.

use std::path::Path;

use parking_lot::Mutex;

use crate::digest::Digest;
use crate::error::{Error, Result};
use crate::id::Id;
use crate::store::Store;

/// The outcome of checking a store.
#[derive(Clone, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct VerifyReport {
    /// How many objects were hashed.
    pub objects: u64,
    /// How many bytes those had.
    pub bytes: u64,
    /// The damage, by path. A clean store has none.
    pub findings: Vec<Finding>,
    /// The files in `quarantine/`. They are out of harm's way, so they are not findings.
    pub quarantined: Vec<String>,
}

/// One piece of damage.
#[derive(Clone, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct Finding {
    /// What kind it is, such as `damaged-object`. Codes never change.
    pub code: &'static str,
    /// Where it is.
    pub path: String,
    /// What is wrong.
    pub problem: String,
    /// What to do about it.
    pub cure: &'static str,
    /// Whether this run repaired it.
    pub repaired: bool,
}

pub(super) enum Fault {
    Damaged { actual: Digest, size: u64 },
    Unreadable(Error),
    NotAFile,
    NotADirectory,
    Stray,
    BadRecord,
    BadPin,
    BrokenPin { target: Id, cause: String },
    BrokenMount { tree: Id, cause: String },
    StaleMount { tree: Id, damaged: Digest },
}

impl Fault {
    /// The code, the problem and the cure.
    fn describe(&self) -> (&'static str, String, &'static str) {
        const SET_ASIDE: &str = "`digestfs verify --repair` moves it to quarantine";
        match self {
            Self::Damaged { actual, size } => (
                "damaged-object",
                format!("its {size} bytes hash to {actual}"),
                "publish the right bytes again, or quarantine it with `digestfs verify --repair`",
            ),
            Self::Unreadable(error) => (
                "unreadable-object",
                error.to_string(),
                "check the disk and the file's owner, or quarantine it with `digestfs verify --repair`",
            ),
            Self::NotAFile => ("not-a-file", "a regular file belongs here".into(), SET_ASIDE),
            Self::NotADirectory => {
                ("not-a-directory", "a real directory belongs here".into(), SET_ASIDE)
            }
            Self::Stray => ("stray-entry", "nothing of this name belongs here".into(), SET_ASIDE),
            Self::BadRecord => (
                "bad-name",
                "it is not the record of a name".into(),
                "set the name again, or quarantine it with `digestfs verify --repair`",
            ),
            Self::BadPin => (
                "bad-name",
                "the pin's record is damaged, and keeps only what can still be traced".into(),
                "pin it again, or unpin it",
            ),
            Self::BrokenPin { target, cause } => (
                "broken-pin",
                format!("it pins {target}, but {cause}"),
                "put it again or unpin it; with a remote, `digestfs verify --repair` fetches it",
            ),
            Self::BrokenMount { tree, cause } => (
                "broken-mount",
                format!("the kernel serves {tree} here, but {cause}"),
                "put it again; with a remote, `digestfs verify --repair` fetches it",
            ),
            Self::StaleMount { tree, damaged } => (
                "stale-mount",
                format!(
                    "the kernel serves {tree} here, and may still read the damaged copy of {damaged}"
                ),
                "unmount it, put or fetch the tree again, and mount it again",
            ),
        }
    }
}

pub(super) struct Findings<'a> {
    store: &'a Store,
    repair: bool,
    found: Mutex<Vec<Finding>>,
}

impl<'a> Findings<'a> {
    pub fn new(store: &'a Store, repair: bool) -> Self {
        Self { store, repair, found: Mutex::default() }
    }

    /// Notes `fault` at `path`, which is absolute or in the store, and if this run repairs, calls `repair`.
    pub fn add(&self, path: &Path, fault: &Fault, repair: impl FnOnce() -> Result<()>) {
        let (code, mut problem, cure) = fault.describe();
        let outcome = self.repair.then(repair);
        if let Some(Err(error)) = &outcome {
            problem = format!("{problem}; the repair failed: {error}");
        }
        let path = self.store.root.path().join(path).to_string_lossy().into_owned();
        let repaired = matches!(outcome, Some(Ok(())));
        self.found.lock().push(Finding { code, path, problem, cure, repaired });
    }

    pub fn into_sorted(self) -> Vec<Finding> {
        let mut found = self.found.into_inner();
        found.sort_by(|a, b| a.path.cmp(&b.path));
        found
    }
}
