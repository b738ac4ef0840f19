//! Asking the kernel whether a file is open anywhere: in a process, in a mapping, or under a mount.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

/// The kernel grants a write lease only on a file's one open. Only its owner and root may ask.
/// The lease lasts until `file` is closed.
pub(super) fn is_open_elsewhere(file: &File) -> io::Result<bool> {
    const F_SETSIG: libc::c_int = 10;
    let fd = file.as_raw_fd();
    // SAFETY: these commands take integers. An open during the lease raises the signal set here, which
    // unlike SIGIO is ignored by default.
    let is_granted = unsafe {
        libc::fcntl(fd, F_SETSIG, libc::SIGURG) == 0
            && libc::fcntl(fd, libc::F_SETLEASE, libc::F_WRLCK) == 0
    };
    match io::Error::last_os_error() {
        _ if is_granted => Ok(false),
        refusal if refusal.raw_os_error() == Some(libc::EAGAIN) => Ok(true),
        failure => Err(failure),
    }
}
