//! `trees/`, and the mount of a single tree.

use std::ffi::OsStr;
use std::sync::Arc;

use rustix::io::Errno;

use super::handles::OpenTree;
use super::inodes::{FOREVER, NAME_TTL, Subject};
use super::layout::MountDir;
use super::node::{Node, TreeDir, View};
use super::{Answer, Found, Fs, Op};
use crate::digest::Digest;
use crate::error::err;
use crate::id::Id;
use crate::tree::{Directory, Entry, Kind, MAX_DEPTH, Properties};

impl Fs {
    pub(super) fn lookup_root(&self, op: &Op, name: &OsStr) -> Answer<Found> {
        let root = Digest::from_hex(name.as_encoded_bytes()).ok_or(Errno::NOENT)?;
        let properties = match self.cache.find_tree(op.policy, root) {
            Err(error) if error.is_absence() => {
                return Err(self.last_answers.miss(&self.cache, op, root, false));
            }
            found => found?,
        };
        let node = Node::TreeDir(TreeDir::top(root, MountDir::Trees, properties));
        Ok(Found::new(Subject::Tree(root), node, NAME_TTL))
    }

    /// Holds the whole tree, for a handle of something in it.
    pub(super) fn enter_tree(&self, op: &Op, root: Digest, is_use: bool) -> Answer<OpenTree> {
        let hold =
            self.cache.hold_available(op.policy, Id::Tree(root)).map_err(|error| {
                match error.is_absence() {
                    true => self.last_answers.gone(op, root),
                    false => error.into(),
                }
            })?;
        if is_use {
            self.cache.record_tree_use(root)?;
        }
        Ok(OpenTree::new(hold, op.thread))
    }

    /// With `is_held`, the caller holds the tree, and so nothing in it is a miss.
    pub(super) fn entries_of(
        &self,
        op: &Op,
        dir: &TreeDir,
        is_held: bool,
    ) -> Answer<Arc<Directory>> {
        if let Some(directory) = self.cache.known_directory(dir.digest) {
            return Ok(directory);
        }
        // The kernel may still have the entry of a tree that is gone.
        let hold = || self.cache.hold_directory(op.policy, dir.root, dir.digest);
        let _holds = (!is_held).then(hold).transpose()?;
        match self.cache.directory_in(op.policy, dir.root, (dir.digest, dir.size)) {
            Err(error) if error.is_absence() => {
                self.cache.doubt_tree(dir.root, &error);
                Err(err!(Io, "trees/{} is broken: {error}", dir.root).into())
            }
            directory => Ok(directory?),
        }
    }

    /// `None` is a miss that will never change.
    pub(super) fn lookup_member(
        &self,
        op: &Op,
        ino: u64,
        dir: &TreeDir,
        name: &OsStr,
    ) -> Answer<Option<Found>> {
        let is_held = self.mounted.is_some();
        let directory = self.entries_of(op, dir, is_held)?;
        let entry = directory.find(name.as_encoded_bytes());
        entry.map(|entry| self.member(op, (ino, dir, &directory), &entry, is_held)).transpose()
    }

    pub(super) fn member(
        &self,
        op: &Op,
        (parent, dir, directory): (u64, &TreeDir, &Directory),
        entry: &Entry,
        is_held: bool,
    ) -> Answer<Found> {
        let (root, properties) = (dir.root, entry.properties);
        let node = match &entry.kind {
            &Kind::File { blob, executable } => {
                Node::object(blob, View::Member { root, executable, properties })
            }
            Kind::Symlink(target) => {
                Node::symlink(target.clone(), None, properties.shown_time(root).into())
            }
            // A tree that comes from the remote as it is read has not been measured yet.
            Kind::Directory(_) if dir.depth >= MAX_DEPTH => {
                return Err(err!(Io, "trees/{root} is deeper than the limit of 256 levels").into());
            }
            Kind::Directory(blob) => {
                let mut below = TreeDir {
                    root,
                    digest: blob.digest,
                    size: Some(blob.size),
                    parent,
                    depth: dir.depth + 1,
                    properties,
                };
                // They are in its own message, which a plain tree need not read or fetch for a `stat`.
                if directory.has_properties {
                    below.properties = self.entries_of(op, &below, is_held)?.properties;
                }
                Node::TreeDir(below)
            }
        };
        let name = OsStr::new(&*entry.name);
        Ok(Found::new(Subject::Member { root, directory: dir.digest, parent, name }, node, FOREVER))
    }
}

impl TreeDir {
    pub(super) fn top(root: Digest, parent: MountDir, properties: Properties) -> Self {
        Self { root, digest: root, size: None, parent: parent.ino(), depth: 0, properties }
    }
}
