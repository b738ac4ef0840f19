//! `trees/`, and the mount of a single tree.

use std::ffi::OsStr;
use std::sync::Arc;

use rustix::io::Errno;

use super::inodes::{FOREVER, Found};
use super::layout::MountDir;
use super::node::{Node, TreeDir, View};
use super::objects::NAME_TTL;
use super::{Answer, Fail, Fs, Line, Op, Pace};
use crate::cache::{Asker, Cache, is_present};
use crate::digest::Digest;
use crate::error::{ErrorKind, err};
use crate::store::Hold;
use crate::tree::{Directory, Entry, Kind, MAX_DEPTH};

pub(super) fn hold_for_mount(cache: &Cache, root: Digest) -> crate::Result<Hold> {
    let hold = cache.hold_tree(root)?;
    cache.require_tree(root, Asker::Command)?;
    cache.use_tree(root);
    Ok(hold)
}

impl Fs {
    /// What work on a message needs, which is the remote if it is not here.
    fn needs_for(&self, op: &Op, is_here: bool, line: Line) -> Answer<()> {
        if !is_here && self.cache.has_remote() {
            op.needs(Pace::Remote)
        } else {
            op.needs_turn(line)
        }
    }

    fn is_tree_present(&self, op: &Op, root: Digest) -> Answer<bool> {
        if self.cache.is_tree_known(root) {
            return Ok(true);
        }
        let is_here = self.cache.store().objects.size(root)?.is_some();
        self.needs_for(op, is_here, Line::Survey(root))?;
        Ok(is_present(self.cache.require_tree(root, Asker::Reader))?)
    }

    pub(super) fn lookup_tree(&self, op: &Op, name: &OsStr) -> Answer<Found> {
        let root = Digest::from_hex(name.as_encoded_bytes()).ok_or(Errno::NOENT)?;
        if !self.is_tree_present(op, root)? {
            return Err(self.miss(op, root, false));
        }
        let node =
            Node::TreeDir(TreeDir { root, digest: root, parent: MountDir::Trees.ino(), depth: 0 });
        Ok(self.inodes.found((MountDir::Trees, root), node, NAME_TTL))
    }

    /// Holds the whole tree, for a handle of something in it.
    pub(super) fn enter_tree(&self, op: &Op, root: Digest, is_use: bool) -> Answer<Hold> {
        let hold = self.cache.hold_tree(root)?;
        if !self.is_tree_present(op, root)? {
            return Err(self.gone(op, root));
        }
        if is_use && self.cache.is_tree_use_due(root) {
            op.needs_turn(Line::Survey(root))?;
            self.cache.use_tree(root);
        }
        Ok(hold)
    }

    pub(super) fn entries_of(&self, op: &Op, dir: &TreeDir) -> Answer<Arc<Directory>> {
        let load = || -> Answer<_> {
            if let Some(directory) = self.cache.directory_at_hand(dir.digest)? {
                return Ok(directory);
            }
            let is_here = self.cache.store().objects.size(dir.digest)?.is_some();
            self.needs_for(op, is_here, Line::Check(dir.digest))?;
            Ok(self.cache.directory(dir.digest)?)
        };
        load().map_err(|fail| match fail {
            // Its parent names it, so it is not a miss.
            Fail::Cache(error)
                if matches!(error.kind(), ErrorKind::Missing | ErrorKind::NotATree) =>
            {
                self.cache.doubt_tree(dir.root);
                err!(Io, "trees/{} is broken: {error}", dir.root).into()
            }
            other => other,
        })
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
            .map(|entry| self.found_member(ino, dir, &entry))
            .transpose()
    }

    /// The parent is part of the identity: the kernel allows a directory only one path.
    pub(super) fn found_member(&self, parent: u64, dir: &TreeDir, entry: &Entry) -> Answer<Found> {
        let root = dir.root;
        let node = match &entry.kind {
            &Kind::File { blob, executable } => {
                Node::object(blob, View::Member { root, executable })
            }
            Kind::Symlink(target) => Node::symlink(target.clone(), None, root),
            // A tree that comes from the remote as it is read has not been measured yet.
            Kind::Directory(_) if dir.depth >= MAX_DEPTH => {
                return Err(err!(Io, "trees/{root} is deeper than the limit of 256 levels").into());
            }
            Kind::Directory(blob) => {
                Node::TreeDir(TreeDir { root, digest: blob.digest, parent, depth: dir.depth + 1 })
            }
        };
        Ok(self.inodes.found((root, parent, &entry.name, &entry.kind), node, FOREVER))
    }
}
