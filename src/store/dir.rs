//! Every disk operation of the store: relative to a directory descriptor, and through no symlink.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rustix::fs::{
    self as sys, AtFlags, FileType, Gid, Mode, OFlags, ResolveFlags, StatxFlags, Timespec, Uid,
};
use rustix::io::Errno;

use super::file_handle::handle_hash;
use crate::backoff::Backoff;
use crate::clock;
use crate::digest::Digest;
use crate::error::{Context, Error, Result, err};
use crate::failpoint;

/// Tells one copy of an object from a later one. Inode numbers alone are reused at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub(crate) struct FileId {
    inode: u64,
    /// The birth time, or else a hash of the file handle, which has the inode's generation in it.
    /// 0 if the filesystem has neither.
    birth: u64,
    size: u64,
}

impl FileId {
    /// That of the copy as it was at this change time.
    pub fn as_of(self, changed: u64) -> Self {
        Self { birth: changed, ..self }
    }

    pub(super) fn to_bytes(self) -> Vec<u8> {
        [self.inode, self.birth, self.size].map(u64::to_le_bytes).concat()
    }
}

/// The extended attribute that a mount leaves on its mount point.
pub(crate) const MOUNT_POINT_MARK: &str = "user.digestfs.mount-point";

#[derive(Clone, Copy, Debug)]
pub(crate) struct Meta {
    pub kind: FileType,
    pub size: u64,
    /// Bytes of disk, as `du` counts them.
    pub disk: u64,
    /// The modification time, which the store uses for the time of last use.
    pub used: SystemTime,
    /// The change time, in nanoseconds.
    pub changed: u64,
    pub id: FileId,
}

impl Meta {
    pub fn is_file(&self) -> bool {
        self.kind == FileType::RegularFile
    }

    /// What a check of the bytes applies to. Where nothing tells this copy from a later one, any
    /// change to the inode ends the check, even that of recording a use.
    pub fn checked_as(&self) -> FileId {
        if self.id.birth == 0 { self.id.as_of(self.changed) } else { self.id }
    }

    pub fn of(fd: impl AsFd) -> io::Result<Self> {
        Ok(Self::at(fd, Path::new(""), AtFlags::EMPTY_PATH)?)
    }

    fn at(fd: impl AsFd, name: &Path, flags: AtFlags) -> Result<Self, Errno> {
        let stat = sys::statx(&fd, name, flags, StatxFlags::BASIC_STATS | StatxFlags::BTIME)?;
        let nanos = |time: sys::StatxTimestamp| {
            let seconds = u64::try_from(time.tv_sec).unwrap_or(0);
            seconds.saturating_mul(1_000_000_000).saturating_add(time.tv_nsec.into())
        };
        let kind = FileType::from_raw_mode(stat.stx_mode.into());
        let birth = match nanos(stat.stx_btime) {
            0 if kind.is_file() => handle_hash(fd.as_fd(), name).unwrap_or(0),
            born => born,
        };
        Ok(Self {
            kind,
            size: stat.stx_size,
            disk: stat.stx_blocks * 512,
            used: UNIX_EPOCH + Duration::from_nanos(nanos(stat.stx_mtime)),
            changed: nanos(stat.stx_ctime),
            id: FileId { inode: stat.stx_ino, birth, size: stat.stx_size },
        })
    }
}

pub(crate) struct Dir {
    fd: OwnedFd,
    path: PathBuf,
    /// The store's owner, who gets whatever root creates here.
    owner: (Uid, Gid),
}

/// Runs one disk operation, as the step `verb` on `path`.
pub(super) fn attempt<T, E: Into<io::Error>>(
    verb: &str,
    path: impl Fn() -> PathBuf,
    operation: impl FnOnce() -> Result<T, E>,
) -> Result<T> {
    let allowed = if cfg!(debug_assertions) { failpoint::disk(verb, &path()) } else { Ok(()) };
    let outcome = allowed.and_then(|()| operation().map_err(Into::into));
    // The kernel reports a failed sync once, so the success of a second would prove nothing.
    let settle = if verb.starts_with("sync") { Error::into_final } else { std::convert::identity };
    outcome.cannot(|| format!("{verb} {:?}", path())).map_err(settle)
}

/// Turns "nothing of that kind is there" into `None`.
fn found<T>(result: Result<T, Errno>) -> Result<Option<T>, Errno> {
    match result {
        Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP | Errno::NXIO) => Ok(None),
        other => other.map(Some),
    }
}

impl AsFd for Dir {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl Dir {
    /// Opens a store's root, the one path in which symlinks are followed.
    pub(super) fn open_root(path: &Path) -> io::Result<Self> {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let fd = sys::open(path, flags, Mode::empty())?;
        let stat = sys::fstat(&fd)?;
        let owner = (Uid::from_raw(stat.st_uid), Gid::from_raw(stat.st_gid));
        Ok(Self { fd, path: path.canonicalize()?, owner })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Whether a mount has marked it as its mount point.
    pub(super) fn is_mount_point(&self) -> bool {
        sys::getxattr(&self.path, MOUNT_POINT_MARK, &mut [0u8; 0]).is_ok()
    }

    /// Tells this directory from those of other hosts, and from copies of it. It is above 1.
    pub fn number(&self) -> u32 {
        let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        let inode = sys::fstat(&self.fd).map(|stat| (stat.st_dev, stat.st_ino));
        (Digest::of(format!("{boot} {inode:?}")).prefix() as u32).max(2)
    }

    pub fn owner(&self) -> (u32, u32) {
        (self.owner.0.as_raw(), self.owner.1.as_raw())
    }

    fn on<T, E: Into<io::Error>>(
        &self,
        verb: &str,
        name: &Path,
        operation: impl FnOnce() -> Result<T, E>,
    ) -> Result<T> {
        attempt(verb, || self.path.join(name), operation)
    }

    fn open_raw(&self, path: &Path, flags: OFlags) -> Result<OwnedFd, Errno> {
        let mode = if flags.contains(OFlags::CREATE) { 0o600 } else { 0 };
        let flags = flags | OFlags::CLOEXEC | OFlags::NOFOLLOW;
        sys::openat2(&self.fd, path, flags, Mode::from_raw_mode(mode), ResolveFlags::NO_SYMLINKS)
    }

    fn hand_to_owner(&self, name: &Path) -> Result<(), Errno> {
        let (uid, gid) = self.owner;
        if uid.is_root() || !rustix::process::geteuid().is_root() {
            return Ok(());
        }
        sys::chownat(&self.fd, name, Some(uid), Some(gid), AtFlags::SYMLINK_NOFOLLOW)
    }

    /// The directory at `path`, unless something else or nothing is there.
    pub fn dir(&self, path: impl AsRef<Path>) -> Result<Option<Self>> {
        let path = path.as_ref();
        let flags = OFlags::RDONLY | OFlags::DIRECTORY;
        let fd = self.on("open", path, || found(self.open_raw(path, flags)))?;
        let path = if path == Path::new(".") { self.path.clone() } else { self.path.join(path) };
        Ok(fd.map(|fd| Self { fd, path, owner: self.owner }))
    }

    pub(super) fn make_dir(&self, name: impl AsRef<Path>) -> Result<()> {
        let name = name.as_ref();
        self.on("create", name, || match sys::mkdirat(&self.fd, name, Mode::RWXU) {
            Err(Errno::EXIST) => Ok(()),
            made => made.and_then(|()| self.hand_to_owner(name)),
        })
    }

    /// The directory `name`, made if nothing is there.
    pub fn require_dir(&self, name: impl AsRef<Path>) -> Result<Self> {
        let name = name.as_ref();
        if let Some(dir) = self.dir(name)? {
            return Ok(dir);
        }
        self.make_dir(name)?;
        self.dir(name)?.ok_or_else(|| {
            let path = self.path.join(name);
            err!(Io, "{path:?} is not a directory; remove it, or run `digestfs verify --repair`")
        })
    }

    pub fn meta(&self) -> Result<Meta> {
        attempt("stat", || self.path.clone(), || Meta::of(&self.fd))
    }

    /// What is at `path`, of whatever kind.
    pub fn stat(&self, path: impl AsRef<Path>) -> Result<Option<Meta>> {
        let path = path.as_ref();
        self.on("stat", path, || {
            found(if path.as_os_str().as_bytes().contains(&b'/') {
                // statx alone would follow a symlink in place of a directory on the way.
                let fd = self.open_raw(path, OFlags::PATH);
                fd.and_then(|fd| Meta::at(fd, Path::new(""), AtFlags::EMPTY_PATH))
            } else {
                Meta::at(&self.fd, path, AtFlags::SYMLINK_NOFOLLOW)
            })
        })
    }

    /// Opens the regular file at `path` for reading.
    pub fn open(&self, path: impl AsRef<Path>) -> Result<Option<(File, Meta)>> {
        let path = path.as_ref();
        // Without NONBLOCK, opening a FIFO would wait for a writer.
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY;
        self.on("open", path, || -> io::Result<_> {
            let mut backoff = Backoff::new(Duration::from_secs(1));
            let fd = loop {
                match found(self.open_raw(path, flags)) {
                    // A remover has a lease on it, for the moment that it looks for mappings.
                    Err(Errno::AGAIN) if backoff.wait() => {}
                    opened => break opened?,
                }
            };
            let Some(fd) = fd else { return Ok(None) };
            let meta = Meta::of(&fd)?;
            Ok(meta.is_file().then(|| (fd.into(), meta)))
        })
    }

    /// The first `limit` bytes of the regular file at `path`.
    pub fn read(&self, path: impl AsRef<Path>, limit: u64) -> Result<Option<Vec<u8>>> {
        Ok(self.read_with_meta(path.as_ref(), limit)?.map(|(bytes, _)| bytes))
    }

    pub(super) fn read_with_meta(
        &self,
        path: &Path,
        limit: u64,
    ) -> Result<Option<(Vec<u8>, Meta)>> {
        let Some((file, meta)) = self.open(path)? else { return Ok(None) };
        let size = meta.size.min(limit);
        let mut bytes = Vec::with_capacity(size as usize);
        self.on("read", path, || file.take(size).read_to_end(&mut bytes))?;
        Ok(Some((bytes, meta)))
    }

    /// Opens a file for reading and writing, with `flags` such as `CREATE` or `APPEND` on top.
    pub(super) fn open_writable(&self, path: impl AsRef<Path>, flags: OFlags) -> Result<File> {
        let path = path.as_ref();
        let creating = flags.contains(OFlags::CREATE);
        self.on(if creating { "create" } else { "open" }, path, || -> Result<File, Errno> {
            let fd =
                self.open_raw(path, flags | OFlags::RDWR | OFlags::NONBLOCK | OFlags::NOCTTY)?;
            if creating && !self.owner.0.is_root() {
                // Only a file that is ours alone, so never one that is hard-linked from elsewhere.
                let stat = sys::fstat(&fd)?;
                if stat.st_uid == 0 && stat.st_nlink == 1 && rustix::process::geteuid().is_root() {
                    sys::fchown(&fd, Some(self.owner.0), Some(self.owner.1))?;
                }
            }
            Ok(fd.into())
        })
    }

    /// A file without a name, which stays this process's user's. Nobody else can reach it.
    pub fn nameless_file(&self) -> Result<File> {
        let here = Path::new(".");
        self.on("create a file in", here, || self.open_raw(here, OFlags::TMPFILE | OFlags::RDWR))
            .map(File::from)
    }

    /// The names in this directory, in no order, read as they are asked for.
    pub fn names(&self) -> Result<impl Iterator<Item = Result<OsString>> + use<>> {
        let path = self.path.clone();
        let entries = attempt("list", || path.clone(), || sys::Dir::read_from(&self.fd))?;
        Ok(entries.filter_map(move |entry| match entry {
            Ok(entry) if matches!(entry.file_name().to_bytes(), b"." | b"..") => None,
            Ok(entry) => Some(Ok(OsStr::from_bytes(entry.file_name().to_bytes()).to_owned())),
            Err(cause) => Some(Err(cause).cannot(|| format!("list {path:?}"))),
        }))
    }

    /// Calls `visit` with each entry that is still there when its turn comes.
    pub fn scan(&self, mut visit: impl FnMut(OsString, Meta) -> Result<()>) -> Result<()> {
        for name in self.names()? {
            let name = name?;
            if let Some(meta) = self.stat(&name)? {
                visit(name, meta)?;
            }
        }
        Ok(())
    }

    pub(super) fn rename(&self, name: &OsStr, to: &Self, new_name: &OsStr) -> Result<()> {
        to.on("rename to", new_name.as_ref(), || sys::renameat(&self.fd, name, &to.fd, new_name))
    }

    /// Replaces `to`/`name` with `bytes` atomically, by way of the file `temporary` here. For small
    /// files that do not count against the limits.
    pub(super) fn write_to(
        &self,
        temporary: &str,
        bytes: &[u8],
        to: &Self,
        name: &str,
    ) -> Result<()> {
        let mut file = self.open_writable(temporary, OFlags::CREATE | OFlags::EXCL)?;
        self.on("write", temporary.as_ref(), || file.write_all(bytes))
            .and_then(|()| self.on("sync", temporary.as_ref(), || file.sync_all()))
            .and_then(|()| self.rename(temporary.as_ref(), to, name.as_ref()))
            .inspect_err(|_| drop(self.remove(temporary)))
    }

    /// Removes `name` and all below it, if it is there. Each directory inside is moved up into
    /// `name` before it is emptied, so that depth costs neither stack nor descriptors.
    pub fn remove(&self, name: impl AsRef<Path>) -> Result<()> {
        let name = name.as_ref();
        if self.unlink(name)? {
            return Ok(());
        }
        let Some(top) = self.dir(name)? else { return Ok(()) };
        let mut left = top.names()?.collect::<Result<Vec<_>>>()?;
        while let Some(entry) = left.pop() {
            if !top.unlink(entry.as_ref())?
                && let Some(dir) = top.dir(&entry)?
            {
                for inner in dir.names()? {
                    let inner = inner?;
                    if !dir.unlink(inner.as_ref())? {
                        let raised = OsString::from(format!("{:x}", fastrand::u128(..)));
                        dir.rename(&inner, &top, &raised)?;
                        left.push(raised);
                    }
                }
                top.remove_empty_dir(&entry)?;
            }
        }
        self.remove_empty_dir(name)
    }

    /// Whether `name` is gone afterwards, which a directory is not.
    fn unlink(&self, name: &Path) -> Result<bool> {
        self.on("remove", name, || match sys::unlinkat(&self.fd, name, AtFlags::empty()) {
            Err(Errno::ISDIR) => Ok(false),
            unlinked => found(unlinked).map(|_| true),
        })
    }

    pub(super) fn remove_empty_dir(&self, name: impl AsRef<Path>) -> Result<()> {
        let name = name.as_ref();
        self.on("remove", name, || sys::unlinkat(&self.fd, name, AtFlags::REMOVEDIR))
    }

    pub(super) fn set_used(&self, name: impl AsRef<Path>, time: SystemTime) -> Result<()> {
        let time = clock::since_epoch(time);
        let time = Timespec { tv_sec: time.as_secs() as i64, tv_nsec: time.subsec_nanos().into() };
        let times = sys::Timestamps { last_access: time, last_modification: time };
        let name = name.as_ref();
        self.on("touch", name, || sys::utimensat(&self.fd, name, &times, AtFlags::SYMLINK_NOFOLLOW))
    }

    pub(super) fn make_private(&self) -> Result<()> {
        attempt("chmod", || self.path.clone(), || sys::fchmod(&self.fd, Mode::RWXU))
    }

    pub(super) fn sync(&self) -> Result<()> {
        attempt("sync", || self.path.clone(), || sys::fsync(&self.fd))
    }

    pub(super) fn sync_filesystem(&self) -> Result<()> {
        attempt("sync the filesystem of", || self.path.clone(), || sys::syncfs(&self.fd))
    }

    pub(super) fn is_read_only(&self) -> bool {
        sys::fstatvfs(&self.fd).is_ok_and(|it| it.f_flag.contains(sys::StatVfsMountFlags::RDONLY))
    }

    /// Whether it is the root of a filesystem, and not just of a bind mount.
    pub(super) fn is_filesystem(&self) -> bool {
        let Ok(stat) = sys::statx(&self.fd, "", AtFlags::EMPTY_PATH, sys::StatxFlags::MNT_ID)
        else {
            return false;
        };
        let (table, id) = (
            std::fs::read("/proc/self/mountinfo").unwrap_or_default(),
            stat.stx_mnt_id.to_string(),
        );
        let is_whole = |row: &str| matches!(row.split(' ').collect::<Vec<_>>()[..], [own, _, _, "/", ..] if own == id);
        stat.stx_attributes.contains(sys::StatxAttributes::MOUNT_ROOT)
            && String::from_utf8_lossy(&table).lines().any(is_whole)
    }

    pub fn filesystem(&self) -> Result<sys::StatVfs> {
        attempt("measure the filesystem of", || self.path.clone(), || sys::fstatvfs(&self.fd))
    }
}
