//! Open files, from `open` to `release`: whether each is an object or a staged inode.

use std::sync::Arc;

use rustix::io::Errno;

use super::handles::{Handle, Opened};
use super::node::Node;
use super::staged::StagedInode;
use super::{Answer, Fail, Fs, Op};
use crate::error::ErrorKind;

impl Fs {
    pub fn open(&self, op: &Op, ino: u64, flags: i32) -> Answer<Opened> {
        let access = flags & libc::O_ACCMODE;
        let opened = match &*self.inodes.get_to_open(ino)? {
            Node::StagedInode(staged) => self.open_staged(op, staged, flags),
            Node::Object(node) if access != libc::O_RDONLY => {
                Err(self.divert_writer(op, node, access == libc::O_RDWR))
            }
            Node::Object(node) => self.open_object(op, ino, node),
            _ => Err(Errno::ISDIR.into()),
        };
        opened.inspect(|_| self.last_answers.end_walk(op.thread))
    }

    pub fn read(&self, handle: u64, offset: u64, len: usize) -> Answer<Vec<u8>> {
        match &*self.handles.get(handle)? {
            Handle::Object { object, .. } => Ok(object.reader.read(offset, len)?),
            Handle::StagedInode { staged, .. } => Ok(staged.read(offset, len)?),
            Handle::Directory(_) => Err(Errno::ISDIR.into()),
        }
    }

    /// For a tree's own mount, which is sent no opens.
    pub fn read_unopened(&self, ino: u64, offset: u64, len: usize) -> Answer<Vec<u8>> {
        let Node::Object(node) = &*self.inodes.get(ino)? else { return Err(Errno::ISDIR.into()) };
        Ok(self.cache.read_member(
            self.mounted.as_ref().ok_or(Errno::BADF)?,
            node.blob,
            offset,
            len,
        )?)
    }

    fn staged_of(&self, handle: u64) -> Answer<Arc<StagedInode>> {
        match &*self.handles.get(handle)? {
            Handle::StagedInode { staged, .. } => Ok(staged.clone()),
            _ => Err(Errno::BADF.into()),
        }
    }

    pub fn write(&self, handle: u64, offset: u64, bytes: &[u8]) -> Answer<()> {
        let staged = self.staged_of(handle)?;
        self.change_staged(&staged, |writer| writer.write(offset, bytes))
    }

    pub fn fallocate(&self, handle: u64, offset: u64, len: u64, mode: i32) -> Answer<()> {
        self.allocate(&*self.staged_of(handle)?, offset, len, mode)
    }

    pub fn flush(&self, op: &Op, handle: u64) -> Answer<()> {
        match &*self.handles.get(handle)? {
            Handle::StagedInode { staged, .. } => {
                self.flush_staged(staged)?;
                staged.touch(|state| state.closed_by = Some(op.thread));
                Ok(())
            }
            _ => Ok(()),
        }
    }

    /// `is_data_only` stands for `fdatasync` and `msync`, which writers call along the way.
    pub fn fsync(&self, op: &Op, handle: u64, is_data_only: bool) -> Answer<()> {
        let is_routine = is_data_only
            || matches!(*self.handles.get(handle)?, Handle::StagedInode { syncs_itself: true, .. });
        match self.flush(op, handle) {
            Err(Fail::Cache(error)) if is_routine && error.kind() == ErrorKind::Mismatch => Ok(()),
            commit => commit,
        }
    }

    pub fn release(&self, number: u64) -> Answer<()> {
        match &*self.handles.get(number)? {
            Handle::StagedInode { staged, .. } => {
                self.release_staged(staged, || self.handles.take(number).is_some())?;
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

    pub(super) fn release_all(&self) {
        self.handles.records().iter().for_each(|handle| drop(self.release(handle.number)));
    }
}
