//! Noticing that the store was removed under this process.
//!
//! A process whose files in `run/` are gone shares no lock with those that start later, so it must
//! not go on.

use std::ffi::OsString;
use std::fs::File;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, statat};
use rustix::io::Errno;

use super::dir::Dir;
use super::{RUN, Store, format};
use crate::error::{Context, Result, err};

pub(super) struct Presence {
    root: File,
    /// The shared files and their inodes, whose numbers cannot be reused while they are open here.
    shared_files: Vec<(PathBuf, u64)>,
}

impl Presence {
    pub fn note(store: &Dir, run: &Dir) -> Result<Self> {
        let root = File::open(store.path()).cannot(|| format!("open {:?}", store.path()))?;
        let is_shared =
            |name: &OsString| name == "state" || name.as_encoded_bytes().starts_with(b"locks.");
        let names = run.names()?.collect::<Result<Vec<_>>>()?;
        let shared_files = (names.into_iter().filter(is_shared))
            .map(|name| Path::new(RUN).join(name))
            .filter_map(|path| Some((path.clone(), inode(&root, &path).ok()?)))
            .collect();
        Ok(Self { root, shared_files })
    }

    /// The first file that has gone. A disk that fails to answer proves nothing.
    fn first_gone(&self) -> Option<&Path> {
        let format = (Path::new(format::FILE), None);
        let shared = self.shared_files.iter().map(|(path, inode)| (&**path, Some(*inode)));
        let is_gone = |&(path, known): &(&Path, Option<u64>)| match inode(&self.root, path) {
            Ok(now) => known.is_some_and(|known| known != now),
            Err(cause) => matches!(cause, Errno::NOENT | Errno::NOTDIR),
        };
        [format].into_iter().chain(shared).find(is_gone).map(|(path, _)| path)
    }
}

impl Store {
    /// Fails if the store, or what its processes share, has been removed or replaced.
    pub fn check_present(&self) -> Result<()> {
        self.presence.first_gone().map_or(Ok(()), |file| {
            Err(err!(Io, "{file:?} was removed from the store {:?}", self.root.path()))
        })
    }

    /// As [`Self::check_present`], and fails too if the disk does not answer.
    pub fn check_alive(&self) -> Result<()> {
        format::has_format(&self.root).and_then(|_| self.check_present())
    }

    /// Fails if other processes cannot see this one's holds.
    pub fn check_locks_shared(&self) -> Result<()> {
        if self.presence.shared_files.is_empty() {
            return Err(err!(Io, "{:?} is read-only, and has no lock files", self.root.path()));
        }
        self.check_present()
    }

    /// Work that was under way during a removal may have made directories again. Without a
    /// `format` beside them, the next process would refuse the place.
    pub fn leave_usable(&self) -> Result<()> {
        format::restore(&self.root)
    }
}

fn inode(root: &File, path: &Path) -> Result<u64, Errno> {
    statat(root, path, AtFlags::SYMLINK_NOFOLLOW).map(|stat| stat.st_ino)
}
