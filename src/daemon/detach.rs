//! Running the daemon in the background: this program again, in a session of its own.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use super::launch::program_path;
use super::log_file::log_to;
use crate::error::{Context, Result, err};
use crate::store::Store;

/// Tells the child that it is one.
const MARK: &str = "DIGESTFS_DETACHED";
const READY: &str = "ready\n";

pub(crate) fn is_detached() -> bool {
    std::env::var_os(MARK).is_some()
}

/// Runs this command line as a daemon, and waits until it serves. If it fails, passes on what it
/// said and gives its exit code.
pub(crate) fn spawn_detached() -> Result<u8> {
    let start = || {
        let (mut said, pipe) = io::pipe()?;
        let mut arguments = std::env::args_os();
        let mut child = Command::new(program_path()?)
            // The name that it was called by says how to read the rest.
            .arg0(arguments.next().unwrap_or_default())
            .args(arguments)
            .env(MARK, "1")
            .stdin(Stdio::null())
            .stdout(pipe.try_clone()?)
            .stderr(pipe)
            .spawn()?;
        // The pipe ends when the child turns to its log, or exits.
        let mut text = Vec::new();
        said.read_to_end(&mut text)?;
        let warnings = text.strip_suffix(READY.as_bytes());
        io::stderr().write_all(warnings.unwrap_or(&text))?;
        io::Result::Ok(if warnings.is_some() {
            Some(0)
        } else {
            child.wait()?.code().filter(|&code| code != 0)
        })
    };
    let code = start().cannot(|| "start the daemon")?;
    code.map(|code| code as u8)
        .ok_or_else(|| err!(Io, "the daemon died before it served; run it with -f to see why"))
}

/// Cuts the child's ties to whoever started it. Call this before opening anything.
pub(crate) fn leave_parent() {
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
