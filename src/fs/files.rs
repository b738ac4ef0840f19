//! Open files, from `open` to `release`: whether each is an object or a draft.

use std::sync::Arc;

use derive_new::new;
use rustix::io::Errno;

use super::draft::Draft;
use super::handles::{Handle, Opened};
use super::node::Node;
use super::{Answer, Drafts, Fail, Handles, Inodes, LastAnswers, ObjectFiles, Op, Verdicts};
use crate::error::ErrorKind;
use crate::wait::{Budget, Wait};

#[derive(new)]
#[new(visibility = "pub(super)")]
pub(crate) struct Files {
    inodes: Arc<Inodes>,
    handles: Arc<Handles>,
    last_answers: Arc<LastAnswers>,
    objects: Arc<ObjectFiles>,
    drafts: Arc<Drafts>,
    verdicts: Arc<Verdicts>,
}

impl Files {
    pub fn open(&self, op: &Op, ino: u64, flags: i32) -> Answer<Opened> {
        let access = flags & libc::O_ACCMODE;
        let opened = match &*self.inodes.get_to_open(ino)? {
            Node::Draft(draft) => self.drafts.open(op, draft, flags),
            Node::Object(node) if access != libc::O_RDONLY => {
                Err(self.drafts.divert_writer(op, node, access == libc::O_RDWR))
            }
            Node::Object(node) => self.objects.open(op, ino, node),
            _ => Err(Errno::ISDIR.into()),
        };
        opened.inspect(|_| self.last_answers.end_walk(op.thread))
    }

    pub fn read(&self, op: &Op, handle: u64, offset: u64, len: usize) -> Answer<Vec<u8>> {
        match &*self.handles.get(handle)? {
            Handle::Object { object, .. } => Ok(object.reader.read(op.budget, offset, len)?),
            Handle::Draft { draft, .. } => Ok(draft.read(op.budget, offset, len)?),
            Handle::Directory(_) => Err(Errno::ISDIR.into()),
        }
    }

    /// For a tree's own mount, which is sent no opens.
    pub fn read_unopened(&self, op: &Op, ino: u64, offset: u64, len: usize) -> Answer<Vec<u8>> {
        let Node::Object(node) = &*self.inodes.get(ino)? else { return Err(Errno::ISDIR.into()) };
        self.objects.read_mounted(op, node, offset, len)
    }

    fn draft_of(&self, handle: u64) -> Answer<Arc<Draft>> {
        match &*self.handles.get(handle)? {
            Handle::Draft { draft, .. } => Ok(draft.clone()),
            _ => Err(Errno::BADF.into()),
        }
    }

    pub fn write(&self, op: &Op, handle: u64, offset: u64, bytes: &[u8]) -> Answer<()> {
        let draft = self.draft_of(handle)?;
        self.drafts.change(op, &draft, |writer| writer.write(op.budget, offset, bytes))
    }

    pub fn fallocate(&self, op: &Op, handle: u64, offset: u64, len: u64, mode: i32) -> Answer<()> {
        self.drafts.fallocate(op, &*self.draft_of(handle)?, offset, len, mode)
    }

    pub fn flush(&self, op: &Op, handle: u64) -> Answer<()> {
        match &*self.handles.get(handle)? {
            Handle::Draft { draft, .. } => {
                self.verdicts.flush(op.budget, draft)?;
                draft.touch(|state| state.closed_by = Some(op.thread));
                Ok(())
            }
            _ => Ok(()),
        }
    }

    /// `is_data_only` stands for `fdatasync` and `msync`, which writers call along the way.
    pub fn fsync(&self, op: &Op, handle: u64, is_data_only: bool) -> Answer<()> {
        let is_routine = is_data_only
            || matches!(*self.handles.get(handle)?, Handle::Draft { syncs_itself: true, .. });
        match self.flush(op, handle) {
            Err(Fail::Cache(error)) if is_routine && error.kind() == ErrorKind::Mismatch => Ok(()),
            verdict => verdict,
        }
    }

    pub fn release(&self, budget: Budget, number: u64) -> Answer<()> {
        match &*self.handles.get(number)? {
            Handle::Draft { draft, .. } => {
                self.verdicts.release(budget, draft, || self.handles.take(number).is_some())?;
                return Ok(());
            }
            // What was open for long was in use until now.
            Handle::Object { object, since, .. } if since.elapsed().as_secs() >= 1 => {
                object.reader.record_use();
            }
            _ => {}
        }
        self.handles.take(number);
        Ok(())
    }

    pub(super) fn release_all(&self, wait: Wait) {
        self.handles.records().iter().for_each(|handle| drop(self.release(*wait, handle.number)));
    }
}
