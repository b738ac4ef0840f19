//! Small questions to the operating system that several layers ask.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd};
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

/// Sets or looks for a lock on some bytes of `file`.
pub(crate) fn lock_range(
    file: &File,
    command: libc::c_int,
    kind: libc::c_int,
    start: u64,
    len: u64,
) -> io::Result<libc::flock> {
    let mut lock = libc::flock {
        l_type: kind as libc::c_short,
        l_whence: libc::SEEK_SET as libc::c_short,
        l_start: start as libc::off_t,
        l_len: len as libc::off_t,
        l_pid: 0,
    };
    // SAFETY: both commands used here take a pointer to a `flock`, which outlives the call.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(lock),
    }
}

/// Whether `thread`, as this process numbers it, is in this process's pid namespace and not in one below. In doubt it is not.
pub(crate) fn is_in_own_pid_namespace(thread: u32) -> bool {
    fn depth(process: &str) -> Option<usize> {
        let status = std::fs::read(format!("/proc/{process}/status")).ok()?;
        let ids = status.split(|&byte| byte == b'\n').find(|line| line.starts_with(b"NSpid:"));
        Some(ids.unwrap_or_default().split(|&byte| byte == b'\t').count())
    }
    static OWN: std::sync::LazyLock<Option<usize>> = std::sync::LazyLock::new(|| depth("self"));
    OWN.is_some() && depth(&thread.to_string()) == *OWN
}
