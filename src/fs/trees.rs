//! `trees/`, and the mount of a single tree.

use std::ffi::OsStr;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender, bounded};
use rustix::io::Errno;

use super::inodes::{FOREVER, Found};
use super::node::{Node, ObjectNode, TreeDir, View};
use super::objects::NAME_TTL;
use super::place::Place;
use super::{Answer, Fs, Op, Pace};
use crate::cache::{Asker, Cache, is_present};
use crate::digest::{Blob, Digest};
use crate::error::{ErrorKind, err};
use crate::store::Hold;
use crate::tree::{Directory, Entry, Kind, MAX_DEPTH};

/// Reading ahead takes files up to this size.
const AHEAD_FILE: u64 = 128 << 10;
/// One step of it covers this many entries, and keeps its reader waiting for this long at most.
const AHEAD_ENTRIES: usize = 64;
const AHEAD_PATIENCE: Duration = Duration::from_millis(10);
/// Each step searches the directory for its place, which does not pay beyond this many entries.
const AHEAD_DIRECTORY: usize = 16_384;

/// A file is being read in a directory that was listed, so the next ones will be too.
///
/// Filling a page waits for a read of it to be answered, and no signal ends that wait: a daemon
/// that is killed there cannot leave. So the reader waits meanwhile instead of racing for the same
/// files, and a step ends at the first file that anyone has asked for.
pub(crate) struct ReadAhead {
    directory: u64,
    /// The inode and content of the file that is being read.
    after: (u64, Blob),
    /// The reader waits until this is dropped.
    _done: Sender<()>,
    until: Instant,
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
        if file.blob.size <= AHEAD_FILE
            && let Ok(Some(meta)) = self.cache.store().stat_object(file.blob.digest)
        {
            file.serving.lock().cached = Some(meta.copy);
        }
        if let View::Member { parent: directory, .. } = file.view
            && let Ok(node) = self.inodes.get(directory)
            && let Node::TreeDir(dir) = &*node
            && self.read_ahead.0.is_empty()
            && dir.just_listed.swap(false, Ordering::Relaxed)
        {
            let ((_done, done), until) = (bounded(0), Instant::now() + AHEAD_PATIENCE);
            let step = ReadAhead { directory, after: (ino, file.blob), _done, until };
            if self.read_ahead.0.try_send(step).is_ok() {
                let _ = done.recv_deadline(until);
            }
        }
    }

    pub fn read_ahead_requests(&self) -> Receiver<ReadAhead> {
        self.read_ahead.1.clone()
    }

    /// Calls `fill` with the inode and the checked bytes of the next small local files.
    pub fn read_ahead(&self, step: &ReadAhead, mut fill: impl FnMut(u64, &[u8])) {
        let Ok(node) = self.inodes.get(step.directory) else { return };
        let Node::TreeDir(dir) = &*node else { return };
        let directory = self.cache.known_directory(dir.digest);
        let Some(directory) = directory.filter(|it| it.entries().len() <= AHEAD_DIRECTORY) else {
            return;
        };
        let inode =
            |entry: &Entry| self.inodes.known((dir.root, step.directory, &entry.name, &entry.kind));
        let is_being_read = |entry: &Entry| {
            matches!(entry.kind, Kind::File { blob, .. } if blob == step.after.1)
                && inode(entry) == Some(step.after.0)
        };
        let following = directory.entries().iter().skip_while(|entry| !is_being_read(entry));
        for entry in following.skip(1).take(AHEAD_ENTRIES) {
            if let Kind::File { blob, .. } = entry.kind
                && (1..=AHEAD_FILE).contains(&blob.size)
                && let Some(ino) = inode(entry)
                && let Ok(Some(bytes)) = self.cache.small_object(blob)
            {
                if self.was_asked_for(ino) {
                    // Another reader is at work here, or this one follows no order.
                    return;
                }
                if Instant::now() >= step.until {
                    break;
                }
                fill(ino, &bytes);
            }
        }
        dir.just_listed.store(true, Ordering::Relaxed);
    }

    fn was_asked_for(&self, ino: u64) -> bool {
        self.inodes.get(ino).is_ok_and(
            |node| matches!(&*node, Node::Object(file) if file.serving.lock().cached.is_some()),
        )
    }
}
