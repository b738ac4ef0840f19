//! Looking up, making, removing and renaming entries: which of the other parts a name belongs to.

use std::ffi::OsStr;
use std::path::Path;
use std::sync::Arc;

use derive_new::new;
use rustix::fs::RenameFlags;
use rustix::io::Errno;

use super::creation::is_for_creation;
use super::inodes::Subject;
use super::layout::{Meaning, MountDir};
use super::node::Node;
use super::{
    Answer, Drafts, FOREVER, Fail, Found, Inodes, LastAnswers, Links, ObjectFiles, Op, Opened,
    Options, Scratch, ScratchNames, TreeDirs,
};
use crate::cache::{Catalog, Condition};
use crate::id::NAME_MAX;
use crate::wait::Wait;
use crate::{handover, seam};

#[derive(new)]
#[new(visibility = "pub(super)")]
pub(crate) struct Entries {
    options: Options,
    catalog: Arc<Catalog>,
    inodes: Arc<Inodes>,
    last_answers: Arc<LastAnswers>,
    objects: Arc<ObjectFiles>,
    drafts: Arc<Drafts>,
    scratch: Arc<Scratch>,
    scratch_names: Arc<ScratchNames>,
    links: Arc<Links>,
    tree_dirs: Arc<TreeDirs>,
}

impl Entries {
    /// `None` is a miss that the kernel may remember for ever. No other miss is ever cached.
    pub fn lookup(&self, op: &Op, parent: u64, name: &OsStr) -> Answer<Option<Found>> {
        if name.len() > NAME_MAX {
            return Err(Errno::NAMETOOLONG.into());
        }
        let found = match &*self.inodes.get(parent)? {
            Node::TreeDir(dir) => self.tree_dirs.lookup_member(op, parent, dir, name),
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
        // Only a lookup that is about to ask the remote has this budget.
        if let (Meaning::Object(_) | Meaning::Content(_), Ok(wait)) = (&meaning, op.budget.remote())
            && dir.is_writable()
            && is_for_creation(wait, &op, &meaning, &self.scratch_names)
        {
            op.budget = op.budget.locally();
        }
        let op = &op;
        match meaning {
            Meaning::Object(digest) => match self.drafts.lookup(op, dir, digest)? {
                Some(draft) => Ok(draft),
                None => self.objects.lookup(op, dir, digest),
            },
            Meaning::Link(key) | Meaning::Content(key) => self.links.lookup(op, &key),
            _ if dir == MountDir::Trees => self.tree_dirs.lookup_root(op, name),
            _ if let Some(child) = dir.child(name, self.options.bazel) => {
                self.scratch.prepare_rename(op)?;
                Ok(Found::new(Subject::MountDir(child), Node::MountDir(child), FOREVER))
            }
            _ => {
                let draft = self.scratch_names.get(op.caller.uid, dir, name);
                Ok(Found::draft(draft.ok_or(Errno::NOENT)?))
            }
        }
    }

    /// As a listing shows the entry, if it is still there.
    pub(super) fn listed(&self, op: &Op, wait: Wait, dir: MountDir, name: &OsStr) -> Option<Found> {
        match dir.meaning(name) {
            Meaning::Link(key) | Meaning::Content(key) => self.links.listed(wait, &key),
            _ => self.lookup_in(&Op { budget: *wait, ..*op }, dir, name).ok(),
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
        self.drafts.create(op, (self.writable_dir(parent)?, name), mode, flags)
    }

    pub fn symlink(&self, op: &Op, parent: u64, name: &OsStr, target: &Path) -> Answer<Found> {
        let Meaning::Link(key) = self.writable_dir(parent)?.meaning(name) else {
            return Err(Errno::PERM.into());
        };
        let target = target.to_str().and_then(|target| target.parse().ok());
        self.links.create(op, key, target.ok_or(Errno::INVAL)?)
    }

    pub fn link(&self, op: &Op, ino: u64, parent: u64, name: &OsStr) -> Answer<Found> {
        // Tools that try a hard link first copy instead when they get `EPERM`.
        let Node::Draft(draft) = &*self.inodes.get(ino)? else { return Err(Errno::PERM.into()) };
        self.scratch.link(op, draft, self.writable_dir(parent)?, name)
    }

    pub fn unlink(&self, op: &Op, parent: u64, name: &OsStr) -> Answer<()> {
        let dir = self.writable_dir(parent)?;
        match dir.meaning(name) {
            Meaning::Link(key) | Meaning::Content(key) => self.links.remove(op, &key),
            Meaning::Object(_) if !op.caller.is_privileged => Err(Errno::PERM.into()),
            Meaning::Object(digest) => {
                let wait = op.budget.disk()?;
                handover::commit();
                let unlinked = self.catalog.unlink(wait, digest);
                seam::reach("object-unlinked");
                if unlinked.is_ok() && dir == MountDir::ByDigest {
                    self.last_answers.note_unlink(op, digest);
                }
                Ok(unlinked?)
            }
            Meaning::Scratch | Meaning::Nothing => {
                self.scratch_names.take(op.caller.uid, dir, name).ok_or(Errno::NOENT)?.0.unname();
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
            (Meaning::Link(from), Meaning::Link(to)) => self.links.rename(op, &from, to, condition),
            (_, Meaning::Link(_)) => Err(Errno::PERM.into()),
            (Meaning::Scratch, _) => self.scratch.rename(op, from, to),
            _ => Err(Errno::PERM.into()),
        }
    }
}
