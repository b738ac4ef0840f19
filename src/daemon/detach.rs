//! Running the daemon in the background, in a session of its own.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::process::{Pid, WaitOptions, waitpid};
use rustix::stdio::{dup2_stderr, dup2_stdin, dup2_stdout};

use super::log_file::log_to;
use crate::error::{Context, Result, err};
use crate::store::Store;

static IS_DETACHED: AtomicBool = AtomicBool::new(false);
const READY: &str = "ready\n";

pub(super) fn is_detached() -> bool {
    IS_DETACHED.load(Ordering::Relaxed)
}

/// Forks, so call it before any thread is started or anything is opened. The child gets `None`, and goes on as the
/// daemon. The parent waits until that serves. If it fails, the parent passes on what it said, and gets its exit code.
pub(crate) fn detach() -> Result<Option<u8>> {
    let (mut said, pipe) = io::pipe().cannot(|| "start the daemon")?;
    // SAFETY: the process has one thread.
    let child = unsafe { libc::fork() };
    match child {
        ..0 => return Err(io::Error::last_os_error()).cannot(|| "start the daemon"),
        0 => {
            let nothing = File::open("/dev/null").cannot(|| "open /dev/null")?;
            dup2_stdin(&nothing)
                .and(dup2_stdout(&pipe))
                .and(dup2_stderr(&pipe))
                .cannot(|| "start the daemon")?;
            drop((said, pipe, nothing));
            leave_parent();
            return Ok(None);
        }
        _ => drop(pipe),
    }
    // The pipe ends when the child turns to its log, or exits.
    let mut text = Vec::new();
    said.read_to_end(&mut text).cannot(|| "hear the daemon")?;
    let warnings = text.strip_suffix(READY.as_bytes());
    let _ = io::stderr().write_all(warnings.unwrap_or(&text));
    if warnings.is_some() {
        return Ok(Some(0));
    }
    let code = waitpid(Pid::from_raw(child), WaitOptions::empty())
        .ok()
        .flatten()
        .and_then(|(_, status)| status.exit_status());
    let code = code.filter(|&code| code != 0).map(|code| Some(code as u8));
    code.ok_or_else(|| err!(Io, "the daemon died before it served; run it with -f to see why"))
}

fn leave_parent() {
    IS_DETACHED.store(true, Ordering::Relaxed);
    let _ = rustix::process::setsid();
    // SAFETY: nothing in this process owns a descriptor above 2 yet. Any there is inherited, and
    // would keep a caller's pipe or lock open for as long as the mount lasts.
    if unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0) } == 0 {
        return;
    }
    // That call needs Linux 5.9, and some containers forbid it.
    let listed = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let open: Vec<i32> = listed.filter_map(|fd| fd.file_name().to_str()?.parse().ok()).collect();
    for descriptor in open.into_iter().filter(|&descriptor| descriptor > 2) {
        // SAFETY: as above. The listing's own descriptor is closed already, which only fails this.
        unsafe { libc::close(descriptor) };
    }
}

/// Tells the parent that the mount serves, and logs to the store from here on.
pub(super) fn report_ready(store: &Store) -> Result<()> {
    let parent = io::stdout().as_fd().try_clone_to_owned().cannot(|| "redirect the log")?;
    // First, so that nothing follows the word.
    log_to(store)?;
    // The parent may have been killed, which is no reason to stop serving.
    let _ = File::from(parent).write_all(READY.as_bytes());
    Ok(())
}
