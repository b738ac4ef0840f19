//! Laying a tree out in an empty directory. No symlink is followed.

use std::ffi::OsStr;
use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{self as sys, AtFlags, Mode, OFlags, ResolveFlags, Timespec, Timestamps};
use rustix::io::Errno;

use crate::error::{Context, Result};
use crate::parallel;
use crate::tree::{FlatTree, Kind, Member, Properties, Time};

const OPEN_DIRECTORY: OFlags = OFlags::DIRECTORY.union(OFlags::CLOEXEC);

/// The place on disk of one directory of a flattened tree, and of all below it.
pub(super) struct Extractor<'a> {
    flat_tree: &'a FlatTree,
    top: usize,
    root: OpenDirectory,
}

pub(super) struct OpenDirectory {
    fd: OwnedFd,
    path: PathBuf,
}

impl<'a> Extractor<'a> {
    /// `path` is a directory, or a symlink to one.
    pub fn open(flat_tree: &'a FlatTree, top: usize, path: &Path) -> Result<Self> {
        Ok(Self { flat_tree, top, root: OpenDirectory::at(path)? })
    }

    pub fn enter(&self, folder: usize) -> Result<OpenDirectory> {
        let below = self.flat_tree.path(self.top, folder);
        let (path, resolve) =
            (self.root.path.join(&below), ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS);
        let below = if folder == self.top { Path::new(".") } else { &below };
        let fd = sys::openat2(&self.root.fd, below, OPEN_DIRECTORY, Mode::empty(), resolve);
        Ok(OpenDirectory { fd: fd.cannot(|| format!("open {path:?}"))?, path })
    }

    /// Makes every directory, a level at a time, so that its owner can write in it.
    pub fn make_directories(&self) -> Result<()> {
        let (flat_tree, mut level) = (self.flat_tree, vec![self.top]);
        while !level.is_empty() {
            level.retain(|&folder| flat_tree.span(folder).len() > 1);
            parallel::for_each(parallel::cores(), &level, |&folder| {
                let parent = self.enter(folder)?;
                flat_tree.children(folder).try_for_each(|child| {
                    parent.make_directory(
                        flat_tree.name(child),
                        flat_tree.directory(child).properties,
                    )
                })
            })?;
            level = level.iter().flat_map(|&folder| flat_tree.children(folder)).collect();
        }
        Ok(())
    }

    /// After the files, so that none is lost to a symlink where names that differ in case collide.
    pub fn make_symlinks(&self) -> Result<()> {
        for folder in self.flat_tree.span(self.top) {
            let mut open = None;
            for entry in self.flat_tree.directory(folder).entries() {
                if let Kind::Symlink(target) = &entry.kind {
                    let directory = open.take().map_or_else(|| self.enter(folder), Ok)?;
                    open.insert(directory).make_symlink(&entry.name, target, entry.properties)?;
                }
            }
        }
        Ok(())
    }

    /// Gives the directories their times and modes. That comes last, and goes from the bottom up.
    pub fn finish(&self) -> Result<()> {
        for folder in self.flat_tree.span(self.top).rev() {
            let Some(properties) = self.flat_tree.directory(folder).properties.recorded() else {
                continue;
            };
            let OpenDirectory { fd, path } = self.enter(folder)?;
            match set_properties(&fd, properties) {
                // It was there before, as a container's volume is, and belongs to another.
                Err(Errno::PERM) => {
                    log::warn!("{path:?} keeps its time and mode, since it is another user's")
                }
                set => set.cannot(|| format!("set the time and mode of {path:?}"))?,
            }
        }
        Ok(())
    }
}

impl OpenDirectory {
    fn at(path: &Path) -> Result<Self> {
        let fd = sys::open(path, OPEN_DIRECTORY | OFlags::PATH, Mode::empty());
        Ok(Self { fd: fd.cannot(|| format!("open {path:?}"))?, path: path.into() })
    }

    fn create<T>(&self, name: &OsStr, made: Result<T, Errno>) -> Result<T> {
        made.cannot(|| format!("create {:?}", self.path.join(name)))
    }

    fn make_directory(&self, name: &str, properties: Properties) -> Result<()> {
        let mode = Mode::from_raw_mode(properties.mode().unwrap_or(0o777)) | Mode::RWXU;
        self.create(name.as_ref(), sys::mkdirat(&self.fd, name, mode))
    }

    fn make_symlink(&self, name: &str, target: &str, properties: Properties) -> Result<()> {
        self.create(name.as_ref(), sys::symlinkat(target, &self.fd, name))?;
        let date = |time| set_time(&self.fd, name.as_ref(), time);
        properties
            .modified
            .map_or(Ok(()), date)
            .cannot(|| format!("date {:?}", self.path.join(name)))
    }

    /// Makes `name` a new file, which `fill` writes.
    pub fn make_file(
        &self,
        name: &OsStr,
        member: &Member,
        fill: impl FnOnce(&File) -> Result<()>,
    ) -> Result<()> {
        let mode =
            member.properties.mode().unwrap_or(if member.executable { 0o777 } else { 0o666 });
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let made = sys::openat(&self.fd, name, flags, Mode::from_raw_mode(mode));
        let file = File::from(self.create(name, made)?);
        let finish =
            |()| set_properties(&file, member.properties).cannot(|| "set its time and mode");
        fill(&file)
            .and_then(finish)
            .map_err(|error| error.about(format_args!("{:?}", self.path.join(name))))
    }
}

pub(super) fn only_modified(time: Time) -> Timestamps {
    Timestamps {
        last_access: Timespec { tv_sec: 0, tv_nsec: sys::UTIME_OMIT },
        last_modification: Timespec { tv_sec: time.seconds, tv_nsec: time.nanos.into() },
    }
}

/// Of a symlink, it sets the link's own.
pub(super) fn set_time(parent: impl AsFd, name: &Path, time: Time) -> Result<(), Errno> {
    sys::utimensat(parent, name, &only_modified(time), AtFlags::SYMLINK_NOFOLLOW)
}

fn set_properties(fd: impl AsFd, properties: Properties) -> Result<(), Errno> {
    properties.mode().map_or(Ok(()), |mode| sys::fchmod(&fd, Mode::from_raw_mode(mode)))?;
    properties.modified.map_or(Ok(()), |time| sys::futimens(&fd, &only_modified(time)))
}
