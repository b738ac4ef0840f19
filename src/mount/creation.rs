//! Telling the lookups that the kernel makes before it creates or replaces a name.
//!
//! It makes them with the directory locked, for all users, and they have no need of the remote. The
//! request does not say what it is for, so the caller's system call, or its scratch files, have to.

use std::fs;
use std::time::Duration;

use super::Op;
use super::layout::Meaning;
use super::scratch::ScratchNames;
use crate::backoff::Backoff;
use crate::clock;
use crate::failpoint;

enum Call {
    Creates,
    /// Either of its two names may be the one that is looked up.
    Links,
    Other,
}

#[cfg(target_arch = "x86_64")]
const RENAMES: &[libc::c_long] = &[libc::SYS_rename, libc::SYS_renameat, libc::SYS_renameat2];
/// Where the C library has no name for the older calls, a rename is told by its scratch file.
#[cfg(not(target_arch = "x86_64"))]
const RENAMES: &[libc::c_long] = &[libc::SYS_renameat2];

pub(super) fn is_for_creation(op: &Op, name: &Meaning, scratch: &ScratchNames) -> bool {
    let is_being_renamed = || {
        scratch.any(op.uid, |state| match name {
            &Meaning::Object(digest) => state.hashed == Some(digest),
            _ => state.closed_by == Some(op.thread) && clock::since(state.touched).as_secs() < 1,
        })
    };
    match call_of(op.thread).filter(|_| !failpoint::is_set("no-tracing")) {
        Some(Call::Creates) => true,
        Some(Call::Other) if cfg!(target_arch = "x86_64") => false,
        Some(Call::Links | Call::Other) | None => is_being_renamed(),
    }
}

/// `None` unless this process may trace the thread.
fn call_of(thread: u32) -> Option<Call> {
    let mut backoff = Backoff::new(Duration::from_millis(50));
    let line = loop {
        let line = fs::read_to_string(format!("/proc/{thread}/syscall")).ok()?;
        // It has sent the request, and is about to sleep.
        if !line.starts_with("running") || !backoff.wait() {
            break line;
        }
    };
    let words = Vec::from_iter(line.split(' '));
    let opens = |flags: usize| {
        let flags = u64::from_str_radix(words.get(flags)?.strip_prefix("0x")?, 16).ok()? as i32;
        // Whether the object exists matters to `O_EXCL`, and to one who reads what is there.
        let starts_empty = flags & libc::O_TRUNC != 0 || flags & libc::O_ACCMODE == libc::O_WRONLY;
        let creates = flags & (libc::O_CREAT | libc::O_EXCL) == libc::O_CREAT && starts_empty;
        Some(if creates { Call::Creates } else { Call::Other })
    };
    match words.first()?.parse().ok()? {
        libc::SYS_openat => opens(3),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_open => opens(2),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_link => Some(Call::Links),
        libc::SYS_linkat => Some(Call::Links),
        number if RENAMES.contains(&number) => Some(Call::Creates),
        _ => Some(Call::Other),
    }
}
