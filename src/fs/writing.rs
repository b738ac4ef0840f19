//! Creating, opening, changing and reading drafts.

use std::ffi::OsStr;
use std::sync::Arc;
use std::time::Duration;

use rustix::fs::FallocateFlags;
use rustix::io::Errno;

use super::draft::{Content, Draft};
use super::handles::{Caching, Handle, Opened};
use super::inodes::Found;
use super::last_answers::Told;
use super::layout::Meaning;
use super::node::Node;
use super::quota::Share;
use super::{Answer, Fail, Fs, Op, Pace};
use crate::clock;
use crate::digest::{Blob, CHUNK};
use crate::error::{ErrorKind, Result};
use crate::store::Staged;

impl Fs {
    /// A draft's name is never cached: it means something else to every other process.
    pub(super) fn found_draft(&self, draft: Arc<Draft>) -> Found {
        self.inodes.found(draft.serial, Node::Draft(draft), Duration::ZERO)
    }

    pub fn create(
        &self,
        op: &Op,
        parent: u64,
        name: &OsStr,
        mode: u32,
        flags: i32,
    ) -> Answer<(Found, Opened)> {
        let dir = self.writable_dir(parent)?;
        let share = self.quotas.open_staged_file(op.uid)?;
        let draft = match dir.meaning(name) {
            Meaning::Object(digest) => {
                let told = self.last_answers.get(op.thread, digest);
                self.last_answers.clear(op.thread);
                let is_copier = matches!(told, Some(Told::Missed { by_copier: true, .. }));
                if flags & libc::O_EXCL != 0
                    && !is_copier
                    && self.cache.store().objects.size(digest)?.is_some()
                {
                    return Err(Errno::EXIST.into());
                }
                Draft::new(op.uid, mode, Some((dir, digest)), Content::Untouched)
            }
            Meaning::Scratch => {
                let share = self.quotas.scratch_file(op.uid)?;
                let draft = Draft::new(op.uid, mode, None, Content::Staged(self.new_staged(op)?));
                self.scratch.put(dir, name, (draft.clone(), share));
                draft
            }
            // No digest says when a result is complete, so it can only arrive by rename.
            Meaning::Content(_) => return Err(Errno::PERM.into()),
            Meaning::Link(_) | Meaning::Nothing => return Err(Errno::INVAL.into()),
        };
        let opened = self.opened(op, &draft, flags, share)?;
        Ok((self.found_draft(draft), opened))
    }

    fn new_staged(&self, op: &Op) -> Answer<Box<Staged>> {
        let mut staged = match op.pace {
            Pace::Now => without_evicting(op, self.cache.store().staging.create())?,
            _ => self.cache.stage(None)?,
        };
        staged.park();
        Ok(Box::new(staged))
    }

    pub(super) fn open_draft(&self, op: &Op, draft: &Arc<Draft>, flags: i32) -> Answer<Opened> {
        if op.uid != draft.uid {
            return Err(Errno::ACCESS.into());
        }
        let (state, is_write) = (draft.state(), flags & libc::O_ACCMODE != libc::O_RDONLY);
        let is_first = draft.expected().is_some() && state.handles == 0;
        // It was meant for an open for writing that never came. A reader must get the object.
        if is_first && !is_write {
            draft.unname();
        }
        if state.is_sealed && is_write && !state.is_abandoned {
            return Err(Errno::PERM.into());
        }
        let share = self.quotas.open_staged_file(op.uid);
        let opened = share.and_then(|share| self.opened(op, draft, flags, share));
        if is_first && !draft.state().is_abandoned {
            self.last_answers.clear(op.thread);
        }
        opened
    }

    fn opened(&self, op: &Op, draft: &Arc<Draft>, flags: i32, _share: Share) -> Answer<Opened> {
        if draft.touch(|state| state.handles += usize::from(!state.is_abandoned)).is_abandoned {
            return Err(self.stale(op, Errno::NOENT));
        }
        let mut descriptor = draft.descriptor.lock();
        *descriptor = descriptor.take().or_else(|| self.quotas.descriptor());
        // A handle that can only write cannot be mapped, so the page cache would only cost it a copy.
        let caching =
            if flags & libc::O_ACCMODE == libc::O_WRONLY { Caching::Bypass } else { Caching::Drop };
        let (draft, syncs_itself) = (draft.clone(), flags & libc::O_DSYNC != 0);
        Ok(Opened { handle: Handle::Draft { draft, syncs_itself, _share }, caching })
    }

    /// Runs `change`, which takes the draft to at most `size` bytes.
    fn change(
        &self,
        op: &Op,
        draft: &Draft,
        size: u64,
        change: impl Fn(&mut Staged) -> Result<()>,
    ) -> Answer<()> {
        let changed = draft.with_content(op, |content| {
            match *content {
                Content::Untouched => *content = Content::Staged(self.new_staged(op)?),
                Content::Stored { blob, .. } => *content = Content::Staged(self.copy_of(op, blob)?),
                _ => {}
            }
            let Content::Staged(staged) = content else { return Err(Errno::PERM.into()) };
            match op.pace {
                Pace::Now => without_evicting(op, change(staged))?,
                _ => self.cache.growing(staged, size, change)?,
            }
            draft.touch(|state| (state.size, state.modified) = (staged.size(), clock::now()));
            Ok(())
        });
        if let Err(Fail::Cache(error)) = &changed {
            *draft.failure.lock() = Some(error.clone());
        }
        changed
    }

    /// A staged file with the bytes of an object that is held.
    fn copy_of(&self, op: &Op, blob: Blob) -> Answer<Box<Staged>> {
        op.needs(self.slowest_pace())?;
        let copy = self.required_copy(op, blob)?;
        let mut staged = self.cache.stage(Some(blob.size))?;
        for offset in (0..blob.size).step_by(CHUNK) {
            self.cache.write_at(&mut staged, offset, &copy.read(offset, CHUNK)?)?;
        }
        Ok(Box::new(staged))
    }

    fn draft_of(&self, handle: u64) -> Answer<Arc<Draft>> {
        match &*self.handles.get(handle)? {
            Handle::Draft { draft, .. } => Ok(draft.clone()),
            _ => Err(Errno::BADF.into()),
        }
    }

    pub fn write(&self, op: &Op, handle: u64, offset: u64, bytes: &[u8]) -> Answer<()> {
        let end = offset.saturating_add(bytes.len() as u64);
        self.change(op, &*self.draft_of(handle)?, end, |staged| staged.write(offset, bytes))
    }

    pub(super) fn truncate(&self, op: &Op, draft: &Draft, size: u64) -> Answer<()> {
        if size == 0 {
            // `O_TRUNC` arrives as this, after the open, and must copy nothing.
            draft.with_content(op, |content| {
                if let Content::Stored { .. } = content {
                    *content = Content::Untouched;
                    draft.touch(|state| state.size = 0);
                }
                Ok(())
            })?;
            *draft.failure.lock() = None;
        }
        if size == draft.state().size {
            return Ok(());
        }
        self.change(op, draft, size, |staged| staged.set_size(size))
    }

    pub fn fallocate(&self, op: &Op, handle: u64, offset: u64, len: u64, mode: i32) -> Answer<()> {
        let (draft, end) = (self.draft_of(handle)?, offset.saturating_add(len));
        let mode = FallocateFlags::from_bits_retain(mode as u32);
        let keeps_size = mode.contains(FallocateFlags::KEEP_SIZE);
        let zeroes = mode.intersects(FallocateFlags::PUNCH_HOLE | FallocateFlags::ZERO_RANGE);
        self.change(op, &draft, end, |staged| {
            match (keeps_size, zeroes) {
                (false, _) => staged.set_size(end.max(staged.size()))?,
                (true, false) => staged.reserve(end)?,
                (true, true) => {}
            }
            if zeroes { staged.punch_hole(offset, len) } else { Ok(()) }
        })
    }

    pub(super) fn read_draft(
        &self,
        op: &Op,
        draft: &Draft,
        offset: u64,
        len: usize,
    ) -> Answer<Vec<u8>> {
        draft.with_content(op, |content| match *content {
            Content::Staged(ref mut staged) => Ok(staged.read(offset, len)?),
            Content::Sealed(blob, _) => self.read_blob(op, blob, offset, len),
            Content::Stored { blob, .. } => {
                let bytes = self.read_blob(op, blob, offset, len)?;
                self.cache.store().uses.record(blob.digest);
                if offset == 0 {
                    self.cache.count_hit(blob.size);
                }
                Ok(bytes)
            }
            Content::Untouched | Content::Discarded => Ok(Vec::new()),
        })
    }
}

/// Turns a lack of room into a retry on a thread that may evict.
fn without_evicting<T>(op: &Op, outcome: Result<T>) -> Answer<T> {
    if outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::Full) {
        op.needs(Pace::Disk)?;
    }
    Ok(outcome?)
}
