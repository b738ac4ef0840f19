//! `trees/`, and the mount of a single tree.

use std::ffi::OsStr;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use crossbeam_channel::Receiver;
use rustix::io::Errno;

use super::inodes::{FOREVER, Found};
use super::node::{Node, ObjectNode, TreeDir, View};
use super::objects::NAME_TTL;
use super::place::Place;
use super::{Answer, Fs, Op, Pace};
use crate::cache::{Asker, Cache, is_present};
use crate::digest::Digest;
use crate::error::{ErrorKind, err};
use crate::store::Hold;
use crate::tree::{Directory, Entry, Kind, MAX_DEPTH};

/// Reading ahead takes files up to this size, and this much of each directory.
const AHEAD_FILE: u64 = 128 << 10;
const AHEAD_DIRECTORY: u64 = 32 << 20;

/// A directory that was listed and is now being read, so that its other files will be too.
pub(crate) struct ReadAhead {
    directory: u64,
    /// The file that the kernel is reading already.
    except: u64,
}

pub(super) fn hold_for_mount(cache: &Cache, root: Digest) -> crate::Result<Hold> {
    let hold = cache.hold_tree(root)?;
    cache.require_tree(root, Asker::Command)?;
    cache.use_tree(root);
    Ok(hold)
}

impl Fs {
    fn is_tree_present(&self, op: &Op, root: Digest) -> Answer<bool> {
        if self.cache.is_tree_known(root) {
            return Ok(true);
        }
        let is_here = self.cache.store().size_of(root)?.is_some();
        op.needs(if is_here { Pace::Disk } else { self.slowest_pace() })?;
        Ok(is_present(self.cache.require_tree(root, Asker::Reader))?)
    }

    pub(super) fn lookup_tree(&self, op: &Op, name: &OsStr) -> Answer<Found> {
        let root = Digest::from_hex(name.as_encoded_bytes()).ok_or(Errno::NOENT)?;
        if !self.is_tree_present(op, root)? {
            return Err(self.miss(op, root));
        }
        let node = Node::TreeDir(TreeDir::new(root, root, Place::Trees.ino(), 0));
        Ok(self.inodes.found((Place::Trees, root), node, NAME_TTL))
    }

    /// Holds the whole tree, for a handle of something in it.
    pub(super) fn enter_tree(&self, op: &Op, root: Digest, is_use: bool) -> Answer<Hold> {
        let hold = self.cache.hold_tree(root)?;
        if !self.is_tree_present(op, root)? {
            return Err(self.gone(op, root));
        }
        if is_use && self.cache.is_tree_use_due(root) {
            op.needs(Pace::Disk)?;
            self.cache.use_tree(root);
        }
        Ok(hold)
    }

    pub(super) fn entries_of(&self, op: &Op, dir: &TreeDir) -> Answer<Arc<Directory>> {
        if let Some(directory) = self.cache.known_directory(dir.digest) {
            return Ok(directory);
        }
        match self.cache.store().size_of(dir.digest)? {
            Some(size) if size <= AHEAD_FILE && !self.cache.has_remote() => {}
            Some(_) => op.needs(Pace::Disk)?,
            None => op.needs(self.slowest_pace())?,
        }
        Ok(self.cache.directory(dir.digest).map_err(|error| match error.kind() {
            // Its parent names it, so it is not a miss.
            ErrorKind::Missing | ErrorKind::NotATree => {
                self.cache.doubt_tree(dir.root);
                err!(Io, "trees/{} is broken: {error}", dir.root)
            }
            _ => error,
        })?)
    }

    /// `None` is a miss that will never change.
    pub(super) fn lookup_member(
        &self,
        op: &Op,
        ino: u64,
        dir: &TreeDir,
        name: &OsStr,
    ) -> Answer<Option<Found>> {
        let directory = self.entries_of(op, dir)?;
        directory
            .find(name.as_encoded_bytes())
            .map(|entry| self.found_member(ino, dir, entry))
            .transpose()
    }

    /// The parent is part of the identity: the kernel allows a directory only one path.
    pub(super) fn found_member(&self, parent: u64, dir: &TreeDir, entry: &Entry) -> Answer<Found> {
        let root = dir.root;
        let node = match &entry.kind {
            &Kind::File { blob, executable } => {
                Node::object(blob, View::Member { root, parent, executable })
            }
            Kind::Symlink(target) => Node::Symlink { target: target.clone(), uid: None },
            // A tree that comes from the remote as it is read has not been measured yet.
            Kind::Directory(_) if dir.depth >= MAX_DEPTH => {
                return Err(err!(Io, "trees/{root} is deeper than the limit of 256 levels").into());
            }
            Kind::Directory(blob) => {
                Node::TreeDir(TreeDir::new(root, blob.digest, parent, dir.depth + 1))
            }
        };
        Ok(self.inodes.found((root, parent, &entry.name, &entry.kind), node, FOREVER))
    }

    pub(super) fn read_ahead_of(&self, ino: u64, file: &ObjectNode) {
        if let View::Member { parent, .. } = file.view
            && let Ok(node) = self.inodes.get(parent)
            && let Node::TreeDir(dir) = &*node
            && dir.just_listed.swap(false, Ordering::Relaxed)
        {
            let _ = self.read_ahead.0.try_send(ReadAhead { directory: parent, except: ino });
        }
    }

    pub fn read_ahead_requests(&self) -> Receiver<ReadAhead> {
        self.read_ahead.1.clone()
    }

    /// Calls `fill` with the inode and the checked bytes of each small local file in the directory.
    pub fn read_ahead(&self, request: &ReadAhead, mut fill: impl FnMut(u64, &[u8])) {
        let Ok(node) = self.inodes.get(request.directory) else { return };
        let Node::TreeDir(dir) = &*node else { return };
        let Some(directory) = self.cache.known_directory(dir.digest) else { return };
        let mut budget = AHEAD_DIRECTORY;
        for Entry { name, kind } in directory.entries() {
            if let &Kind::File { blob, .. } = kind
                && (1..=AHEAD_FILE.min(budget)).contains(&blob.size)
                && let Some(ino) = self.inodes.known((dir.root, request.directory, name, kind))
                && ino != request.except
                && let Ok(Some(bytes)) = self.cache.small_object(blob)
            {
                fill(ino, &bytes);
                budget -= blob.size;
            }
        }
    }
}
