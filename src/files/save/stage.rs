//! The hidden directory in which a restore prepares what it will rename into a path.
//!
//! A stage is also the lock on its path, and the place that a restore which was killed has to be cleared from.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::Write;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use rustix::fs::{self as sys, AtFlags, FlockOperation, Gid, Mode, OFlags, Uid};
use rustix::io::Errno;
use rustix::process::{getegid, geteuid};

use super::lock::Waiting;
use crate::digest::Digest;
use crate::error::{Context, Result, err};
use crate::files::disk::{self, Stat};
use crate::files::extractor::set_time;

/// A stage inside its path has this name. One beside its path has a dot and the path's name appended.
pub(super) const STAGE: &str = ".digestfs-restore";
/// Its content hides the stage from git, and its `flock` shows that the restore is alive.
const LOCK: &str = ".gitignore";
/// Is there while a directory that cannot be renamed is being changed.
const UNFINISHED: &str = "unfinished";

pub(super) fn is_stage(name: &OsStr) -> bool {
    name == STAGE || made_for(name).is_some()
}

/// The name of the path that the stage `name` lies beside.
pub(super) fn made_for(name: &OsStr) -> Option<&OsStr> {
    let rest = name.as_bytes().strip_prefix(STAGE.as_bytes())?.strip_prefix(b".")?;
    Some(OsStr::from_bytes(rest)).filter(|rest| Path::new(rest).file_name().is_some())
}

pub(super) fn beside(path: &Path) -> PathBuf {
    let (own, mut name) =
        (path.file_name().unwrap_or_default(), OsString::from(format!("{STAGE}.")));
    match own.len() {
        ..=200 => name.push(own),
        _ => name.push(Digest::of(own.as_bytes()).to_string()),
    }
    path.with_file_name(name)
}

/// The stages that `path` has now, which belong to a running restore or to one that was killed.
pub(super) fn existing(path: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    [beside(path), path.join(STAGE)].into_iter().filter(|stage| stage.symlink_metadata().is_ok())
}

pub(super) fn is_unfinished(path: &Path) -> bool {
    existing(path).any(|stage| is_marked(&stage))
}

pub(super) fn is_marked(stage: &Path) -> bool {
    stage.join(UNFINISHED).exists()
}

/// This process's user and group.
static OWN: LazyLock<(u32, u32)> = LazyLock::new(|| (geteuid().as_raw(), getegid().as_raw()));

pub(super) fn is_root() -> bool {
    OWN.0 == 0
}

/// Whose the entries are that this process puts in a directory.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Owner {
    pub uid: u32,
    pub gid: u32,
    /// The set-group-id bit, if a new directory inherits it.
    pub inherited: u32,
}

impl Owner {
    /// What the kernel makes of an entry in `directory`.
    pub fn by_default(directory: &Stat) -> Self {
        let inherited = directory.mode & libc::S_ISGID;
        Self { uid: OWN.0, gid: if inherited == 0 { OWN.1 } else { directory.gid }, inherited }
    }

    /// Root's entries go to the directory's owner.
    pub fn wanted_in(directory: &Stat) -> Self {
        match Self::by_default(directory) {
            own @ Self { uid: 0, .. } => Self { uid: directory.uid, gid: directory.gid, ..own },
            own => own,
        }
    }

    /// With the user and group of `--owner`, if that was given.
    pub fn or(self, named: Option<(u32, u32)>) -> Self {
        named.map_or(self, |(uid, gid)| Self {
            uid,
            gid: if self.inherited == 0 { gid } else { self.gid },
            ..self
        })
    }

    /// A user outside the group cannot, nor can root in a user namespace. The entry then stays theirs.
    pub fn take(self, fd: impl AsFd, name: &OsStr) {
        let (uid, gid) = (Uid::from_raw(self.uid), Gid::from_raw(self.gid));
        let _ = sys::chownat(
            fd,
            name,
            Some(uid),
            Some(gid),
            AtFlags::EMPTY_PATH | AtFlags::SYMLINK_NOFOLLOW,
        );
    }
}

/// Runs `act` on the directory that holds `path`, and on its name there.
pub(super) fn in_parent<T>(
    path: &Path,
    act: impl FnOnce(&OwnedFd, &OsStr) -> Result<T, Errno>,
) -> Result<T, Errno> {
    let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::BUSY)?;
    act(&disk::open_directory(parent)?, name)
}

pub(super) fn rename(from: &Path, to: &Path) -> Result<(), Errno> {
    in_parent(from, |old, old_name| {
        in_parent(to, |new, name| sys::renameat(old, old_name, new, name))
    })
}

/// Follows no symlink, unlike `chmod`, and needs no right to read.
pub(super) fn set_mode(path: &Path, mode: u32) -> Result<(), Errno> {
    let mode = Mode::from_raw_mode(mode);
    match disk::open(path, OFlags::RDONLY | OFlags::NONBLOCK) {
        // That is not root then, so a symlink that is swapped in gains nobody a right.
        Err(Errno::ACCESS) => {
            in_parent(path, |parent, name| sys::chmodat(parent, name, mode, AtFlags::empty()))
        }
        opened => sys::fchmod(opened?, mode),
    }
}

/// Lets its owner write in a directory. If it is another's, the write says so.
pub(super) fn unlock(directory: &Path, stat: &Stat) {
    if stat.mode & 0o700 != 0o700 {
        let _ = set_mode(directory, stat.mode | 0o700);
    }
}

/// Removes `path` and all below it, but nothing in another mount.
pub(super) fn remove(path: &Path, stat: &Stat) -> Result<()> {
    let mut flags = AtFlags::empty();
    if stat.is_dir() {
        flags = AtFlags::REMOVEDIR;
        if !stat.is_mount_point {
            unlock(path, stat);
            let listed = disk::unless_gone(disk::list(path))?.unwrap_or_default();
            listed.iter().try_for_each(|found| remove(&path.join(&found.name), &found.stat))?;
        }
    }
    let removed = in_parent(path, |parent, name| sys::unlinkat(parent, name, flags));
    disk::unless_gone(removed.cannot(|| format!("remove {path:?}"))).map(drop)
}

pub(super) struct Stage {
    pub path: PathBuf,
    /// That of the entries that are made in it.
    pub owner: Owner,
    /// Whether the path is a mixture, by this restore or by one that was killed.
    pub is_unfinished: bool,
    /// The nearest directory above it that existed.
    host: PathBuf,
}

/// The stages of one restore. They share a lock file by hard links, so any number takes few descriptors.
#[derive(Default)]
pub(super) struct Stages {
    pub all: Vec<Stage>,
    locks: Vec<File>,
}

impl Stages {
    /// Makes the stage `path`, once no other restore has it, and gives its number.
    pub fn add(&mut self, path: PathBuf) -> Result<usize> {
        let host = path.ancestors().skip(1).find(|step| step.exists()).unwrap_or(&path).to_owned();
        let mut waiting = Waiting::begin();
        let stat = loop {
            // Another restore may remove the directories on the way, together with its own stage.
            let locked =
                unnoticed(&host, || make_parents(&path).and_then(|()| self.try_lock(&path)));
            let locked = match locked {
                Err(error) if error.errno() == Some(libc::ENOENT) && host.exists() => Ok(Err(None)),
                locked => locked,
            };
            match locked.inspect_err(|_| remove_stage(&path, &host))? {
                Ok(stat) => break stat,
                Err(holder) => waiting.pause(holder, &host)?,
            }
        };
        let (owner, is_unfinished) = (Owner::by_default(&stat), is_marked(&path));
        let stage = Stage { path, owner, is_unfinished, host };
        // What cannot go is warned of in the end.
        let _ = stage.clear();
        self.all.push(stage);
        Ok(self.all.len() - 1)
    }

    /// Gives the stage's directory, or else the process that has it.
    fn try_lock(&mut self, path: &Path) -> Result<Result<Stat, Option<u64>>> {
        let make = || format!("create {path:?}");
        let (stage, owner) = in_parent(path, |parent, name| {
            let owner = Owner::wanted_in(&Stat::at(parent, "".as_ref())?);
            match sys::mkdirat(parent, name, Mode::RWXU) {
                Ok(()) if owner.uid != OWN.0 => owner.take(parent, name),
                Ok(()) | Err(Errno::EXIST) => {}
                Err(cause) => return Err(cause),
            }
            Ok((disk::open(path, OFlags::PATH)?, owner))
        })
        .cannot(make)?;
        let stat = Stat::of_open(&stage)?;
        // Some filesystems show every entry as one user's.
        let is_own = [owner.uid, OWN.0].contains(&stat.uid) || !is_shared(path);
        if !stat.is_dir() || !is_own {
            return Err(err!(
                Denied,
                "{path:?} is in the way, and is not this user's directory; remove it"
            ));
        }
        let link = |last: &Stage| {
            in_parent(&last.path.join(LOCK), |from, name| {
                sys::linkat(from, name, &stage, name, AtFlags::empty())
            })
        };
        if self.all.last().is_some_and(|last| link(last).is_ok()) {
            return Ok(Ok(stat));
        }
        let open = |flags| {
            sys::openat(
                &stage,
                LOCK,
                flags | OFlags::NOFOLLOW | OFlags::CLOEXEC,
                Mode::from_raw_mode(0o644),
            )
        };
        let (file, is_new) = match open(OFlags::RDWR | OFlags::CREATE | OFlags::EXCL) {
            Err(Errno::EXIST) => (open(OFlags::RDWR).or_else(|_| open(OFlags::RDONLY)), false),
            made => (made, true),
        };
        let mut file = File::from(file.cannot(make)?);
        // Without locks, as on some network filesystems, a stage counts as left over.
        if sys::flock(&file, FlockOperation::NonBlockingLockExclusive) == Err(Errno::WOULDBLOCK) {
            let text = std::io::read_to_string(std::io::Read::take(&file, 64)).unwrap_or_default();
            return Ok(Err(text.split_whitespace().last().and_then(|pid| pid.parse().ok())));
        }
        if Stat::at(&stage, LOCK.as_ref()).cannot(make)?.inode() != Stat::of_open(&file)?.inode() {
            return Ok(Err(None));
        }
        if !is_new {
            // Its restore is dead. Its other stages have the same file, and must not seem alive.
            return sys::unlinkat(&stage, LOCK, AtFlags::empty()).cannot(make).map(|()| Err(None));
        }
        let _ = file.write_all(format!("*\n# process {}\n", std::process::id()).as_bytes());
        self.locks.push(file);
        Ok(Ok(stat))
    }
}

/// Whether any user may have made `path`, as in `/tmp`.
fn is_shared(path: &Path) -> bool {
    let parent = path.parent().and_then(|parent| Stat::of(parent).ok()?);
    parent.is_some_and(|parent| parent.mode & libc::S_ISVTX != 0)
}

fn make_parents(path: &Path) -> Result<()> {
    let parent = path.parent().unwrap_or(path);
    let make =
        |above: &OwnedFd, name: &OsStr| match sys::mkdirat(above, name, Mode::from_raw_mode(0o777))
        {
            Err(Errno::EXIST) => Ok(()),
            made => made
                .and_then(|()| Stat::at(above, "".as_ref()))
                .map(|it| Owner::wanted_in(&it).take(above, name)),
        };
    match Stat::of(parent)? {
        Some(_) => Ok(()),
        None => make_parents(parent)
            .and_then(|()| in_parent(parent, make).cannot(|| format!("create {parent:?}"))),
    }
}

/// Has `change` make or remove a stage below `host`, which keeps its time and mode. Make and cargo go by a
/// directory's time, and a miss must change nothing.
fn unnoticed<T>(host: &Path, change: impl FnOnce() -> T) -> T {
    let Ok(Some(before)) = Stat::of(host) else { return change() };
    unlock(host, &before);
    let outcome = change();
    let _ =
        in_parent(host, |parent, name| set_time(parent, name.as_ref(), before.version.modified));
    if before.mode & 0o700 != 0o700 {
        let _ = set_mode(host, before.mode);
    }
    outcome
}

/// Removes `stage` and the directories between it and `host`, as far as they are empty.
fn remove_stage(stage: &Path, host: &Path) {
    for made in stage.ancestors().take_while(|&step| step != host) {
        let remove =
            || in_parent(made, |parent, name| sys::unlinkat(parent, name, AtFlags::REMOVEDIR));
        if unnoticed(made.parent().unwrap_or(host), remove).is_err() {
            return;
        }
    }
}

impl Stage {
    pub fn set_unfinished(&mut self, is_unfinished: bool) -> Result<()> {
        let marker = self.path.join(UNFINISHED);
        let set = |stage: &OwnedFd, name: &OsStr| match is_unfinished {
            true => sys::mkdirat(stage, name, Mode::RWXU),
            false => sys::unlinkat(stage, name, AtFlags::REMOVEDIR),
        };
        if is_unfinished != self.is_unfinished {
            in_parent(&marker, set).cannot(|| format!("change {marker:?}"))?;
        }
        self.is_unfinished = is_unfinished;
        Ok(())
    }

    /// Removes as much as it can, but for the lock and the mark.
    fn clear(&self) -> Result<()> {
        let listed = disk::list(&self.path).unwrap_or_default();
        let staged = listed.iter().filter(|it| it.name != LOCK && it.name != UNFINISHED);
        staged.map(|it| remove(&self.path.join(&it.name), &it.stat)).fold(Ok(()), Result::and)
    }
}

impl Drop for Stages {
    /// In reverse, since the first stage in a directory is the one that has made it.
    fn drop(&mut self) {
        for stage @ Stage { path, host, .. } in self.all.iter().rev() {
            match stage.clear() {
                Err(error) => log::warn!("{error}; remove {path:?} as root"),
                Ok(()) if stage.is_unfinished => {}
                Ok(()) => {
                    let _ = in_parent(&path.join(LOCK), |it, name| {
                        sys::unlinkat(it, name, AtFlags::empty())
                    });
                    remove_stage(path, host);
                }
            }
        }
    }
}
