//! Getting a mount point ready, saying why mounting failed, and unmounting.
//!
//! A daemon keeps a shared `flock` on the directory that its mount covers. That is how `unmount`
//! knows that it has left. While it mounts, the lock is exclusive, so that of two daemons that start
//! together the second sees the first one's mount.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, openat2};
use rustix::io::Errno;
use rustix::mount::UnmountFlags;

use super::mount_table::{TableEntry, mount_at, mount_at_resolved, resolve};
use crate::backoff::Backoff;
use crate::error::{Context, Error, Result, err};
use crate::store::LOCK_TIMEOUT;
use crate::store::MOUNT_POINT_MARK;

const FUSERMOUNT: &str = "fusermount3";

/// Checks that `mount_point` will do for `store`, clears a dead mount off it, and gives its real path.
pub(super) fn check(mount_point: &Path, store: &Path) -> Result<PathBuf> {
    let (mount_point, store) = (resolve(mount_point)?, resolve(store)?);
    if mount_point.starts_with(&store) || store.starts_with(&mount_point) {
        return Err(err!(
            Invalid,
            "the mount point {mount_point:?} and the store {store:?} lie one inside the other; choose \
             separate directories"
        ));
    }
    while mount_at(&mount_point)?.is_some() {
        // The kernel caches a `stat`, but never a `statfs`.
        match rustix::fs::statfs(&mount_point) {
            Err(Errno::NOTCONN | Errno::CONNABORTED) => detach(&mount_point, UnmountFlags::DETACH)?,
            _ => return Err(already_mounted(&mount_point)),
        }
    }
    if fs::metadata(&mount_point).is_ok_and(|meta| !meta.is_dir()) {
        return Err(err!(
            Invalid,
            "the mount point {mount_point:?} is not a directory; choose another"
        ));
    }
    if ["format", "cas", "run"].iter().all(|name| mount_point.join(name).exists()) {
        return Err(err!(
            Invalid,
            "{mount_point:?} holds a store, which a mount would hide; move that away, or remove it"
        ));
    }
    Ok(mount_point)
}

fn already_mounted(mount_point: &Path) -> Error {
    err!(Invalid, "{mount_point:?} is already mounted; use it, or run `digestfs unmount` on it")
}

/// Makes the mount point if needed, runs `mount` unless another daemon has come first, and marks
/// the mount point as served until this process exits.
pub(super) fn occupy<T>(mount_point: &Path, mount: impl FnOnce() -> Result<T>) -> Result<T> {
    let directory = fs::create_dir_all(mount_point).and_then(|()| File::open(mount_point));
    let directory = directory.cannot(|| format!("use the mount point {mount_point:?}"))?;
    // Anyone who can read the directory can lock it, so this is never waited for long. A daemon that
    // serves elsewhere, or was unmounted lazily, leaves only the shared lock to be had.
    let mut backoff = Backoff::new(Duration::from_secs(5));
    while let Err(TryLockError::WouldBlock) =
        directory.try_lock().or_else(|_| directory.try_lock_shared())
        && backoff.wait()
    {}
    if mount_at_resolved(mount_point)?.is_some() {
        return Err(already_mounted(mount_point));
    }
    // So that a command which finds the mount down makes no store here. Not every filesystem takes it.
    let _ =
        rustix::fs::fsetxattr(&directory, MOUNT_POINT_MARK, b"", rustix::fs::XattrFlags::empty());
    let mounted = mount()?;
    while let Err(TryLockError::WouldBlock) = directory.try_lock_shared()
        && backoff.wait()
    {}
    std::mem::forget(directory);
    Ok(mounted)
}

/// Which digestfs mount is on top at `mount_point`, as [`check`] gave it.
pub(super) fn occupant(mount_point: &Path) -> Option<TableEntry> {
    mount_at_resolved(mount_point).ok()?
}

/// Adds the cure to the usual reasons for which a FUSE mount fails.
pub(super) fn explain(cause: io::Error, mount_point: &Path) -> Error {
    let text = cause.to_string();
    let device = File::options().read(true).write(true).open("/dev/fuse");
    let cure = match device.map_err(|error| error.kind()) {
        Err(io::ErrorKind::PermissionDenied) => {
            "let this user open /dev/fuse; its usual mode is 0666"
        }
        Err(_) => {
            "load the driver with `modprobe fuse`, or give the container the device /dev/fuse"
        }
        Ok(_) if text.contains("user_allow_other") => {
            "add the line `user_allow_other` to /etc/fuse.conf, or leave out --allow-other"
        }
        Ok(_) if cause.kind() == io::ErrorKind::NotFound => {
            "install fusermount3, which is in the package fuse3"
        }
        Ok(_) => {
            "check that this user may write to the mount point; in a container, mounting needs \
             CAP_SYS_ADMIN and an AppArmor profile that allows it, which Docker's default does not"
        }
    };
    err!(Io, "cannot mount at {mount_point:?}: {}; {cure}", text.trim_end())
}

/// Unmounts, and returns once the daemon has left.
pub(crate) fn unmount(mount: &TableEntry) -> Result<()> {
    let path = &mount.mount_point;
    // The kernel may still be telling the daemon of files that were just closed.
    let mut backoff = Backoff::new(Duration::from_millis(200));
    loop {
        match detach(path, UnmountFlags::empty()) {
            Err(error) if error.kind() == crate::ErrorKind::Busy && backoff.wait() => {}
            outcome => break outcome?,
        }
    }
    let Some(Ok(covered)) = mount.has_daemon.then(|| File::open(path)) else { return Ok(()) };
    let mut backoff = Backoff::new(LOCK_TIMEOUT);
    while let Err(TryLockError::WouldBlock) = covered.try_lock() {
        if !backoff.wait() {
            return Err(err!(
                Stuck,
                "{path:?} is unmounted, but its daemon has not left: it is stopped, or still serves a \
                 bind mount; `digestfs status` gives its process id"
            ));
        }
    }
    Ok(())
}

fn detach(path: &Path, flags: UnmountFlags) -> Result<()> {
    let busy =
        || err!(Busy, "{path:?} is busy; close what is open in it, and leave its directories");
    // By its directory's descriptor, so that a symlink which a job swaps into the path leads to no other mount.
    let (parent, name) = (path.parent().unwrap_or(path), path.file_name().unwrap_or_default());
    let unmount = |parent: OwnedFd| {
        let path = Path::new("/proc/self/fd").join(parent.as_raw_fd().to_string()).join(name);
        rustix::mount::unmount(path, flags | UnmountFlags::NOFOLLOW)
    };
    match openat2(
        CWD,
        parent,
        OFlags::PATH | OFlags::CLOEXEC,
        Mode::empty(),
        ResolveFlags::NO_SYMLINKS,
    )
    .and_then(unmount)
    {
        Err(Errno::PERM) => {}
        Err(Errno::BUSY) => return Err(busy()),
        outcome => return outcome.cannot(|| format!("unmount {path:?}")),
    }
    let how = if flags.contains(UnmountFlags::DETACH) { "-uz" } else { "-u" };
    let output = Command::new(FUSERMOUNT).env("LC_ALL", "C").args([how, "--"]).arg(path).output();
    let output = output
        .cannot(|| format!("run {FUSERMOUNT}"))
        .map_err(|error| error.cure("install the package fuse3"))?;
    match String::from_utf8_lossy(&output.stderr).trim_end() {
        _ if output.status.success() => Ok(()),
        complaint if complaint.ends_with("busy") => Err(busy()),
        complaint => Err(err!(
            Io,
            "cannot unmount {path:?}: {complaint}; only root and whoever mounted it can"
        )),
    }
}
