//! Looking up, removing and renaming entries: which of the other files a name belongs to.

use std::ffi::OsStr;

use rustix::fs::RenameFlags;
use rustix::io::Errno;

use super::inodes::Found;
use super::layout::{Meaning, MountDir};
use super::node::Node;
use super::{Answer, Fail, Fs, Op, Pace};
use crate::cache::Condition;
use crate::error::ErrorKind;
use crate::id::NAME_MAX;

impl Fs {
    /// `None` is a miss that the kernel may remember for ever. No other miss is ever cached.
    pub fn lookup(&self, op: &Op, parent: u64, name: &OsStr) -> Answer<Option<Found>> {
        if name.len() > NAME_MAX {
            return Err(Errno::NAMETOOLONG.into());
        }
        let found = match &*self.inodes.get(parent)? {
            Node::TreeDir(dir) => self.lookup_member(op, parent, dir, name),
            &Node::MountDir(dir) => self.lookup_in(op, dir, name, false).map(Some),
            _ => Err(Errno::NOTDIR.into()),
        };
        if let Err(Fail::Errno(_) | Fail::Cache(_)) | Ok(None) = found {
            self.last_answers.end_walk(op.thread);
        }
        found
    }

    pub(super) fn lookup_in(
        &self,
        op: &Op,
        dir: MountDir,
        name: &OsStr,
        is_listing: bool,
    ) -> Answer<Found> {
        if let Meaning::Object(digest) = dir.meaning(name) {
            return self.lookup_object(op, dir, digest);
        }
        if let Meaning::Link(key) | Meaning::Content(key) = dir.meaning(name) {
            return self.lookup_name(op, &key, is_listing);
        }
        if dir == MountDir::Trees {
            return self.lookup_tree(op, name);
        }
        match dir.child(name, self.options.bazel) {
            Some(child) => self.prepare_rename(op).map(|()| self.found_dir(child)),
            None => Ok(self.found_draft(self.scratch.get(op.uid, dir, name).ok_or(Errno::NOENT)?)),
        }
    }

    pub(super) fn found_dir(&self, dir: MountDir) -> Found {
        self.inodes.found(dir, Node::MountDir(dir), super::inodes::FOREVER)
    }

    pub(super) fn writable_dir(&self, ino: u64) -> Answer<MountDir> {
        match *self.inodes.get(ino)? {
            Node::MountDir(dir) if dir.is_writable() && !self.options.read_only => Ok(dir),
            Node::MountDir(MountDir::Root) => Err(Errno::PERM.into()),
            _ => Err(Errno::ROFS.into()),
        }
    }

    /// The answer to `mkdir`, `mknod` and `rmdir`, which work nowhere.
    pub fn refuse_change(&self, parent: u64) -> Answer<()> {
        match self.writable_dir(parent)? {
            MountDir::ByDigest => Err(Errno::INVAL.into()),
            _ => Err(Errno::PERM.into()),
        }
    }

    pub fn unlink(&self, op: &Op, parent: u64, name: &OsStr) -> Answer<()> {
        let (dir, caller) = (self.writable_dir(parent)?, self.cache.caller(op.uid));
        if !matches!(dir.meaning(name), Meaning::Scratch) {
            op.needs(Pace::Disk)?;
        }
        if let Meaning::Link(key) | Meaning::Content(key) = dir.meaning(name) {
            return Ok(self.cache.remove_name(&key, caller)?);
        }
        match dir.meaning(name) {
            Meaning::Object(_) if !caller.is_privileged => Err(Errno::PERM.into()),
            Meaning::Object(digest) => match self.cache.remove_object(digest) {
                // The lookup found it on the remote, and for a moment it will not.
                Err(error) if error.kind() == ErrorKind::Missing && self.cache.has_remote() => {
                    Ok(())
                }
                removed => Ok(removed?),
            },
            _ => {
                self.scratch.take(op.uid, dir, name).ok_or(Errno::NOENT)?.0.unname();
                Ok(())
            }
        }
    }

    pub fn rename(
        &self,
        op: &Op,
        from: (u64, &OsStr),
        to: (u64, &OsStr),
        flags: u32,
    ) -> Answer<()> {
        let from = (self.writable_dir(from.0)?, from.1);
        let to = (self.writable_dir(to.0)?, to.1);
        // The kernel has looked at the target for `NOREPLACE`. Only names can change in between.
        let condition = match RenameFlags::from_bits_retain(flags) {
            RenameFlags::NOREPLACE => Condition::Absent,
            flags if flags.is_empty() => Condition::None,
            _ => return Err(Errno::INVAL.into()),
        };
        match (from.0.meaning(from.1), to.0.meaning(to.1)) {
            (Meaning::Link(from), Meaning::Link(to)) => self.rename_name(op, &from, to, condition),
            (_, Meaning::Link(_)) => Err(Errno::PERM.into()),
            (Meaning::Scratch, _) => self.rename_scratch(op, from, to),
            _ => Err(Errno::PERM.into()),
        }
    }
}
