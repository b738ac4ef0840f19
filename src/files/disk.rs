//! Looking at files that a job may be changing. Every path here is a real one, and no symlink in it is
//! followed, so swapping a directory for a symlink leads nowhere.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::hash::{Hash, Hasher};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use rustix::fs::{
    self as sys, AtFlags, CWD, FileType, Mode, OFlags, ResolveFlags, StatxAttributes, StatxFlags,
};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::error::{Context, Error, Result};
use crate::tree::{Properties, Time};

/// A file keeps its version for as long as nobody writes to it. No program can set `changed`.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Version {
    pub device: u64,
    pub inode: u64,
    pub size: u64,
    pub modified: Time,
    pub changed: Time,
}

impl Hash for Version {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.inode.hash(state);
    }
}

#[derive(Clone, Copy)]
pub(super) struct Stat {
    pub version: Version,
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub links: u32,
    pub is_mount_point: bool,
    /// Whether `changed` can be believed. An image, and so a volume, only repeats the modification time there.
    pub has_change_time: bool,
}

impl Stat {
    /// Of `name` itself, or with an empty name, of `fd`.
    pub fn at(fd: impl AsFd, name: &OsStr) -> Result<Self, Errno> {
        let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::EMPTY_PATH | AtFlags::NO_AUTOMOUNT;
        let found = sys::statx(fd, name, flags, StatxFlags::BASIC_STATS | StatxFlags::BTIME)?;
        let time = |time: sys::StatxTimestamp| Time::new(time.tv_sec, time.tv_nsec);
        Ok(Self {
            version: Version {
                device: sys::makedev(found.stx_dev_major, found.stx_dev_minor),
                inode: found.stx_ino,
                size: found.stx_size,
                modified: time(found.stx_mtime),
                changed: time(found.stx_ctime),
            },
            mode: found.stx_mode.into(),
            uid: found.stx_uid,
            gid: found.stx_gid,
            links: found.stx_nlink,
            is_mount_point: found.stx_attributes.contains(StatxAttributes::MOUNT_ROOT),
            has_change_time: found.stx_mask & StatxFlags::BTIME.bits() != 0
                || time(found.stx_ctime) != time(found.stx_mtime),
        })
    }

    pub fn of_open(fd: impl AsFd) -> Result<Self> {
        Self::at(fd, "".as_ref()).cannot(|| "stat it")
    }

    /// `None` if nothing is there.
    pub fn of(path: &Path) -> Result<Option<Self>> {
        let found = open(path, OFlags::PATH).and_then(|fd| Self::at(fd, "".as_ref()));
        unless_gone(found.cannot(|| format!("stat {path:?}")))
    }

    pub fn kind(&self) -> FileType {
        FileType::from_raw_mode(self.mode)
    }

    pub fn is_dir(&self) -> bool {
        self.kind().is_dir()
    }

    pub fn inode(&self) -> (u64, u64) {
        (self.version.device, self.version.inode)
    }

    pub fn properties(&self) -> Properties {
        let properties = Properties::new(self.version.modified, self.mode);
        // Linux gives a symlink's mode no meaning.
        if self.kind().is_symlink() { properties.without_mode() } else { properties }
    }
}

/// An entry of a directory.
pub(super) struct Found {
    pub name: OsString,
    pub stat: Stat,
    /// Of a symlink.
    pub target: Option<OsString>,
}

pub(super) fn open(path: &Path, flags: OFlags) -> Result<OwnedFd, Errno> {
    let flags = flags | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let opened = sys::openat2(CWD, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS);
    match (opened, path.parent().zip(path.file_name())) {
        (Err(Errno::NAMETOOLONG), Some((parent, name))) => {
            sys::openat(open_directory(parent)?, name, flags, Mode::empty())
        }
        (opened, _) => opened,
    }
}

/// Enough to reach its entries by name, though not to list them.
pub(super) fn open_directory(path: &Path) -> Result<OwnedFd, Errno> {
    open(path, OFlags::PATH | OFlags::DIRECTORY)
}

/// Opens what was a regular file when it was listed. If it is one no longer, that counts as gone.
pub(super) fn open_file(path: &Path) -> Result<(File, Stat)> {
    let fd = open(path, OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY).cannot(|| "open it")?;
    let stat = Stat::of_open(&fd)?;
    match stat.kind().is_file() {
        true => Ok((fd.into(), stat)),
        false => Err(Errno::NOENT).cannot(|| "read it, since it is no longer a file"),
    }
}

/// Its target and its owner, both of one and the same symlink.
pub(super) fn read_symlink(path: &Path) -> Option<(OsString, u32)> {
    let fd = path.is_symlink().then(|| open(path, OFlags::PATH).ok())??;
    let Found { stat, target, .. } = look_at(&fd, "".as_ref()).ok()?;
    Some((target?, stat.uid))
}

/// In the order of their names.
pub(super) fn list(path: &Path) -> Result<Vec<Found>> {
    let listing = || format!("list {path:?}");
    let fd = open(path, OFlags::RDONLY | OFlags::DIRECTORY).cannot(listing)?;
    let (mut buffer, mut entries) = (Vec::with_capacity(32 << 10), Vec::new());
    let mut directory = sys::RawDir::new(&fd, buffer.spare_capacity_mut());
    while let Some(entry) = directory.next() {
        let entry = entry.cannot(listing)?;
        let name = OsStr::from_bytes(entry.file_name().to_bytes());
        if name != "." && name != ".." {
            let found = look_at(&fd, name).cannot(|| format!("stat {:?}", path.join(name)));
            entries.extend(unless_gone(found)?);
        }
    }
    entries.sort_unstable_by(|one, other| one.name.cmp(&other.name));
    Ok(entries)
}

fn look_at(parent: &OwnedFd, name: &OsStr) -> Result<Found, Errno> {
    let stat = Stat::at(parent, name)?;
    let target = match stat.kind().is_symlink().then(|| sys::readlinkat(parent, name, [])) {
        Some(Err(Errno::INVAL)) => return Err(Errno::NOENT),
        target => target.transpose()?.map(|target| OsString::from_vec(target.into_bytes())),
    };
    Ok(Found { name: name.into(), stat, target })
}

/// Whether the path no longer leads to what was listed there.
fn is_gone(error: &Error) -> bool {
    matches!(error.errno(), Some(libc::ENOENT | libc::ENOTDIR | libc::ELOOP | libc::ENXIO))
}

pub(super) fn unless_gone<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(error) if is_gone(&error) => Ok(None),
        outcome => outcome.map(Some),
    }
}
