//! Looking up, making, removing and renaming entries.

use std::ffi::OsStr;
use std::path::Path;

use rustix::fs::RenameFlags;
use rustix::io::Errno;

use super::creation::is_for_creation;
use super::inodes::Subject;
use super::layout::{Meaning, MountDir};
use super::node::Node;
use super::{Answer, FOREVER, Fail, Found, Fs, Op, Opened};
use crate::cache::{Caller, Condition};
use crate::id::NAME_MAX;
use crate::policy::Policy;
use crate::wait;
use crate::{failpoint, handover};

impl Fs {
    /// `None` is a miss that the kernel may remember for ever. No other miss is ever cached.
    pub fn lookup(&self, op: &Op, parent: u64, name: &OsStr) -> Answer<Option<Found>> {
        if name.len() > NAME_MAX {
            return Err(Errno::NAMETOOLONG.into());
        }
        let found = match &*self.inodes.get(parent)? {
            Node::TreeDir(dir) => self.lookup_member(op, parent, dir, name),
            &Node::MountDir(dir) => self.lookup_in(op, dir, name).map(Some),
            _ => Err(Errno::NOTDIR.into()),
        };
        if let Err(Fail::Errno(_) | Fail::Cache(_)) | Ok(None) = found {
            self.last_answers.end_walk(op.thread);
        }
        found
    }

    fn lookup_in(&self, op: &Op, dir: MountDir, name: &OsStr) -> Answer<Found> {
        let (mut op, meaning) = (*op, dir.meaning(name));
        // Only a lookup that is about to ask the remote may wait for it.
        if let (Meaning::Object(_) | Meaning::Content(_), Ok(_blocking)) =
            (&meaning, wait::remote(op.policy))
            && dir.is_writable()
            && is_for_creation(&op, &meaning, &self.scratch_names)
        {
            op.policy = Policy::LOCAL;
        }
        let op = &op;
        match meaning {
            Meaning::Object(digest) => match self.lookup_staged(op, dir, digest)? {
                Some(staged) => Ok(staged),
                None => self.lookup_object(op, dir, digest),
            },
            Meaning::Link(key) | Meaning::Content(key) => self.lookup_name(op, &key),
            _ if dir == MountDir::Trees => self.lookup_root(op, name),
            _ if let Some(child) = dir.child(name, self.options.bazel) => {
                self.prepare_rename(op)?;
                Ok(Found::new(Subject::MountDir(child), Node::MountDir(child), FOREVER))
            }
            _ => {
                let staged = self.scratch_names.get(self.caller(op).uid, dir, name);
                Ok(Found::staged(staged.ok_or(Errno::NOENT)?))
            }
        }
    }

    /// As a listing shows the entry, if it is still there.
    pub(super) fn listed_entry(
        &self,
        op: &Op,
        caller: Caller,
        dir: MountDir,
        name: &OsStr,
    ) -> Option<Found> {
        match dir.meaning(name) {
            Meaning::Link(key) | Meaning::Content(key) => self.listed_name(caller, &key),
            _ => self.lookup_in(op, dir, name).ok(),
        }
    }

    fn writable_dir(&self, ino: u64) -> Answer<MountDir> {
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

    pub fn create(
        &self,
        op: &Op,
        (parent, name): (u64, &OsStr),
        mode: u32,
        flags: i32,
    ) -> Answer<(Found, Opened)> {
        self.create_staged(op, (self.writable_dir(parent)?, name), mode, flags)
    }

    pub fn symlink(&self, op: &Op, parent: u64, name: &OsStr, target: &Path) -> Answer<Found> {
        let Meaning::Link(key) = self.writable_dir(parent)?.meaning(name) else {
            return Err(Errno::PERM.into());
        };
        let target = target.to_str().and_then(|target| target.parse().ok());
        self.create_name(op, key, target.ok_or(Errno::INVAL)?)
    }

    pub fn link(&self, op: &Op, ino: u64, parent: u64, name: &OsStr) -> Answer<Found> {
        // Tools that try a hard link first copy instead when they get `EPERM`.
        let Node::StagedInode(staged) = &*self.inodes.get(ino)? else {
            return Err(Errno::PERM.into());
        };
        self.link_scratch(op, staged, self.writable_dir(parent)?, name)
    }

    pub fn unlink(&self, op: &Op, parent: u64, name: &OsStr) -> Answer<()> {
        let dir = self.writable_dir(parent)?;
        match dir.meaning(name) {
            Meaning::Link(key) | Meaning::Content(key) => Ok(self.cache.remove_name(
                op.policy,
                &self.in_own_scope(key),
                self.caller(op),
                &Default::default(),
            )?),
            Meaning::Object(_) if !self.caller(op).is_privileged => Err(Errno::PERM.into()),
            Meaning::Object(digest) => {
                let _blocking = wait::disk()?;
                handover::commit();
                let unlinked = self.cache.unlink(digest);
                failpoint::reach("object-unlinked");
                if unlinked.is_ok() && dir == MountDir::ByDigest {
                    self.last_answers.note_unlink(op, digest);
                }
                Ok(unlinked?)
            }
            Meaning::Scratch | Meaning::Nothing => {
                self.scratch_names
                    .take(self.caller(op).uid, dir, name)
                    .ok_or(Errno::NOENT)?
                    .0
                    .unname();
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
            // `ln -sfn` makes a link under a temporary name, and renames that over the old one.
            (Meaning::Link(from), Meaning::Link(to)) => {
                Ok(self.cache.rename_name(&from, to, condition, self.caller(op))?)
            }
            (_, Meaning::Link(_)) => Err(Errno::PERM.into()),
            (Meaning::Scratch, _) => self.rename_scratch(op, from, to),
            _ => Err(Errno::PERM.into()),
        }
    }
}
