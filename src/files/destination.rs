//! Telling a destination that a rename can replace from one that must be written to where it is.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io;
use std::os::fd::FromRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{self as sys, AtFlags, CWD, RenameFlags, StatxAttributes, StatxFlags};
use rustix::io::Errno;

use crate::error::{Context, Result};

pub(super) fn parent_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// The open file that `path` stands for, if it leads to a descriptor as `/dev/stdout` does.
pub(crate) fn open_descriptor(path: &Path) -> Result<Option<File>> {
    let Some((table, number)) = descriptor_behind(path) else { return Ok(None) };
    let opened = if fs::canonicalize("/proc/self").is_ok_and(|own| table.starts_with(own)) {
        // Opening it again would lose its position, and fail for a socket.
        duplicate(number)
    } else {
        File::options().append(true).open(path)
    };
    opened.map(Some).cannot(|| format!("write {path:?}"))
}

/// The `/proc/PID/fd` that the symlinks at `path` lead into, and the number there.
fn descriptor_behind(path: &Path) -> Option<(PathBuf, i32)> {
    let follow = |link: &PathBuf| Some(parent_of(link).join(fs::read_link(link).ok()?));
    std::iter::successors(Some(path.to_owned()), follow).take(40).find_map(|step| {
        let number = step.file_name()?.to_str()?.parse().ok()?;
        let table = parent_of(&step).canonicalize().ok()?;
        (table.starts_with("/proc") && table.ends_with("fd")).then_some((table, number))
    })
}

fn duplicate(number: i32) -> io::Result<File> {
    // SAFETY: the call takes any number, and what it returns is a new descriptor that nothing owns.
    unsafe {
        match libc::fcntl(number, libc::F_DUPFD_CLOEXEC, 0) {
            -1 => Err(io::Error::last_os_error()),
            copy => Ok(File::from_raw_fd(copy)),
        }
    }
}

/// A new filesystem counts as empty.
pub(super) fn is_empty_directory(path: &Path) -> bool {
    is_empty_directory_but_for(path, "")
}

pub(super) fn is_empty_directory_but_for(path: &Path, ignored: &str) -> bool {
    let is_nothing =
        |name: OsString| name == ignored || name == "lost+found" && is_mount_point(path);
    fs::read_dir(path)
        .is_ok_and(|mut entries| entries.all(|it| it.is_ok_and(|it| is_nothing(it.file_name()))))
}

/// Whether a rename onto the directory `path` would fail, or take it from under its users.
pub(super) fn must_stay(path: &Path) -> bool {
    let identity = |path: &Path| fs::metadata(path).ok().map(|meta| (meta.dev(), meta.ino()));
    // Without a trailing slash, which would hide a symlink.
    let plain: PathBuf = path.components().collect();
    plain.is_symlink()
        || identity(path) == identity(Path::new("."))
        || is_mount_point(path)
        || sys::access(parent_of(path), sys::Access::WRITE_OK).is_err()
        || is_anothers_below_sticky(path)
}

fn is_anothers_below_sticky(path: &Path) -> bool {
    let is_anothers = |meta: fs::Metadata| meta.uid() != rustix::process::geteuid().as_raw();
    fs::metadata(parent_of(path)).is_ok_and(|parent| parent.mode() & libc::S_ISVTX != 0)
        && fs::metadata(path).is_ok_and(is_anothers)
}

fn is_mount_point(path: &Path) -> bool {
    let device = |path: &Path| fs::metadata(path).ok().map(|meta| meta.dev());
    // Only the attribute shows a bind mount, and only from Linux 5.8 on.
    sys::statx(CWD, path, AtFlags::empty(), StatxFlags::empty())
        .is_ok_and(|stat| stat.stx_attributes.contains(StatxAttributes::MOUNT_ROOT))
        || device(path) != device(&path.join(".."))
}

/// Moves all that is in `from` into `to`, or else nothing. It replaces nothing there.
pub(super) fn move_entries(from: &Path, to: &Path) -> io::Result<()> {
    let names = fs::read_dir(from)?.map(|entry| Ok(entry?.file_name()));
    let names = names.collect::<io::Result<Vec<OsString>>>()?;
    for (moved, name) in names.iter().enumerate() {
        let (old, new) = (from.join(name), to.join(name));
        let outcome = match sys::renameat_with(CWD, &old, CWD, &new, RenameFlags::NOREPLACE) {
            // NFS has no such flag.
            Err(Errno::INVAL) => sys::rename(&old, &new),
            outcome => outcome,
        };
        if let Err(cause) = outcome {
            for name in &names[..moved] {
                let _ = fs::rename(to.join(name), from.join(name));
            }
            return Err(cause.into());
        }
    }
    Ok(())
}
