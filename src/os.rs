//! Small questions to the operating system that several layers ask.

use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Resource, getrlimit};

/// How many descriptors this process may have.
pub(crate) fn descriptor_limit() -> u64 {
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}

/// Whether the other end of a pipe, socket or connection is gone, or goes `within` this time.
pub(crate) fn has_hung_up(fd: impl AsFd, within: Duration) -> bool {
    poll(&mut [PollFd::new(&fd, PollFlags::empty())], Timespec::try_from(within).ok().as_ref())
        == Ok(1)
}

/// An absolute path without symlinks, as far as it exists and answers.
pub(crate) fn real_path(path: &Path) -> PathBuf {
    // Collecting drops a trailing slash, which would make a dead mount's root be looked at.
    let path =
        PathBuf::from_iter(std::path::absolute(path).as_deref().unwrap_or(path).components());
    let resolve = |known: &Path| {
        let rest = path.strip_prefix(known).ok()?;
        Some(known.canonicalize().ok()?.components().chain(rest.components()).collect())
    };
    path.ancestors().find_map(resolve).unwrap_or_else(|| path.clone())
}
