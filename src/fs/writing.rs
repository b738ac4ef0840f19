//! Writing to drafts, and the verdict on them.
//!
//! The kernel sends a flush for every close of every duplicate descriptor, even before the first
//! write, and cannot say which is the last. So a flush publishes if it can and destroys nothing.
//! Only the release, whose errors reach nobody, discards.

use std::ffi::OsStr;
use std::sync::Arc;
use std::time::Duration;

use rustix::fs::FallocateFlags;
use rustix::io::Errno;

use super::draft::{Content, Draft};
use super::handles::{Caching, Handle, Opened};
use super::inodes::Found;
use super::node::Node;
use super::place::Meaning;
use super::{Answer, Fail, Fs, Op, Pace};
use crate::cache::Asker;
use crate::clock;
use crate::digest::{Blob, Digest};
use crate::error::{ErrorKind, Result};
use crate::store::{Origin, Staged, Subject};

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
        let place = self.writable_place(parent)?;
        let is_exclusive = flags & libc::O_EXCL != 0;
        let draft = match place.meaning(name) {
            Meaning::Object(digest)
                if is_exclusive && self.cache.store().size_of(digest)?.is_some() =>
            {
                return Err(Errno::EXIST.into());
            }
            Meaning::Object(digest) => {
                Draft::new(op.uid, mode, Some((place, digest)), Content::Untouched)
            }
            Meaning::Scratch => {
                let staged = self.new_staged(op)?;
                let draft = Draft::new(op.uid, mode, None, Content::Staged(staged));
                self.scratch.put(place, name, draft.clone());
                draft
            }
            // No digest says when a result is complete, so it can only arrive by rename.
            Meaning::Action(_) => return Err(Errno::PERM.into()),
            Meaning::Nothing => return Err(Errno::INVAL.into()),
        };
        Ok((self.found_draft(draft.clone()), opened(draft, flags)))
    }

    fn new_staged(&self, op: &Op) -> Answer<Box<Staged>> {
        let staged = match op.pace {
            Pace::Now => without_evicting(self.cache.store().stage())?,
            _ => self.cache.stage(None)?,
        };
        Ok(Box::new(staged))
    }

    pub(super) fn open_draft(&self, op: &Op, draft: &Arc<Draft>, flags: i32) -> Answer<Opened> {
        if op.uid != draft.uid {
            return Err(Errno::ACCESS.into());
        }
        let content = draft.content(op)?;
        let is_write = flags & libc::O_ACCMODE != libc::O_RDONLY;
        let is_first = draft.expected().is_some() && draft.face().handles == 0;
        if is_first {
            self.notes.clear(op.thread);
        }
        match *content {
            // It was meant for an open for writing that never came. A reader must get the object.
            Content::Untouched if is_first && !is_write => Err(Errno::STALE.into()),
            Content::Discarded => Err(Errno::STALE.into()),
            Content::Sealed(..) if is_write => Err(Errno::PERM.into()),
            _ => Ok(opened(draft.clone(), flags)),
        }
    }

    /// Runs `change`, which takes the draft to at most `size` bytes.
    fn change(
        &self,
        op: &Op,
        draft: &Draft,
        size: u64,
        change: impl Fn(&mut Staged) -> Result<()>,
    ) -> Answer<()> {
        let mut content = draft.content(op)?;
        if let Content::Untouched = *content {
            *content = Content::Staged(self.new_staged(op)?);
        }
        let Content::Staged(staged) = &mut *content else { return Err(Errno::PERM.into()) };
        match op.pace {
            Pace::Now => without_evicting(change(staged))?,
            _ => self.cache.growing(staged, size, change)?,
        }
        if draft.touch(|face| (face.size, face.modified) = (staged.size(), clock::now())).handles
            == 0
        {
            staged.park();
        }
        Ok(())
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
        if size == draft.face().size {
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
        match &mut *draft.content(op)? {
            Content::Staged(staged) => Ok(staged.read(offset, len)?),
            Content::Sealed(blob, _) => self.read_blob(op, *blob, offset, len),
            Content::Untouched | Content::Discarded => Ok(Vec::new()),
        }
    }

    /// What the draft's bytes hash to at this moment.
    pub(super) fn hash_draft(&self, op: &Op, draft: &Draft) -> Answer<Digest> {
        op.needs(Pace::Disk)?;
        let mut content = draft.content(op)?;
        let digest = blob_of(&mut content)?.digest;
        if let (Content::Staged(staged), 0) = (&mut *content, draft.face().handles) {
            staged.park();
        }
        Ok(digest)
    }

    /// Publishes the draft, if it hashes to `expected`, and ends all changes to it.
    pub(super) fn seal(
        &self,
        draft: &Draft,
        content: &mut Content,
        expected: Option<Digest>,
        origin: Origin,
        is_last_word: bool,
    ) -> Answer<Blob> {
        let blob = blob_of(content)?;
        if let Some(expected) = expected.filter(|&expected| expected != blob.digest) {
            if is_last_word {
                self.cache.reject(expected, blob, Some(draft.uid));
            }
            if let (Content::Staged(staged), 0) = (content, draft.face().handles) {
                staged.park();
            }
            return Err(Errno::BADMSG.into());
        }
        match content {
            Content::Staged(staged) => {
                let published = self.cache.publish(staged, blob.digest, origin)?;
                *content = Content::Sealed(blob, Some(published.hold));
            }
            Content::Untouched => *content = Content::Sealed(blob, None),
            Content::Sealed(..) => {}
            Content::Discarded => return Err(Errno::NOENT.into()),
        }
        Ok(blob)
    }

    fn verdict(&self, op: &Op, draft: &Draft, content: &mut Content, is_last: bool) -> Answer<()> {
        match (&mut *content, draft.expected()) {
            (Content::Sealed(..) | Content::Discarded, _) | (Content::Untouched, None) => Ok(()),
            (Content::Staged(_), None) if !draft.face().is_scratch => Ok(()),
            // A rename has its directory locked, so the slow part of publishing is done now.
            (Content::Staged(staged), None) => {
                op.needs(Pace::Disk)?;
                Ok(self.cache.store().prepare(&mut staged.verify()?)?)
            }
            // `touch` of an object that exists.
            (Content::Untouched, Some(digest))
                if digest != Digest::EMPTY && self.exists(op, digest)? =>
            {
                Ok(())
            }
            (_, expected) => {
                if let Content::Staged(_) = content {
                    op.needs(Pace::Disk)?;
                }
                self.seal(draft, content, expected, Origin::File, is_last).map(drop)
            }
        }
    }

    fn exists(&self, op: &Op, digest: Digest) -> Answer<bool> {
        // Never at the remote's pace, where a signal would fail the close. The lookup is brief.
        if self.cache.store().size_of(digest)?.is_some() {
            return Ok(true);
        }
        if self.cache.would_ask(Subject::Object(digest), Asker::Publisher) {
            op.needs(Pace::Disk)?;
        }
        Ok(self.cache.size(digest, Asker::Publisher)?.is_some())
    }

    pub fn flush(&self, op: &Op, handle: u64) -> Answer<()> {
        match &*self.handles.get(handle)? {
            Handle::Draft { draft, .. } => self.verdict(op, draft, &mut *draft.content(op)?, false),
            _ => Ok(()),
        }
    }

    /// `is_data_only` stands for `fdatasync` and `msync`, which writers call along the way.
    pub fn fsync(&self, op: &Op, handle: u64, is_data_only: bool) -> Answer<()> {
        let is_routine = is_data_only
            || matches!(*self.handles.get(handle)?, Handle::Draft { syncs_itself: true, .. });
        match self.flush(op, handle) {
            Err(Fail::Errno(Errno::BADMSG)) if is_routine => Ok(()),
            verdict => verdict,
        }
    }

    pub fn release(&self, op: &Op, number: u64) -> Answer<()> {
        let is_quick = match &*self.handles.get(number)? {
            Handle::Draft { draft, .. } => matches!(*draft.content(op)?, Content::Sealed(..)),
            _ => true,
        };
        if !is_quick {
            op.needs(Pace::Disk)?;
        }
        self.handles.take(number).inspect(|handle| self.close(handle));
        Ok(())
    }

    pub(super) fn close(&self, handle: &Handle) {
        match handle {
            Handle::Draft { draft, .. } => self.close_draft(draft),
            // What was open for long was in use until now.
            Handle::Object { object, since, .. } if since.elapsed() > Duration::from_secs(1) => {
                self.cache.store().record_use(object.blob.digest);
            }
            _ => {}
        }
    }

    fn close_draft(&self, draft: &Draft) {
        let mut content = draft.wait_for_content();
        let face = draft.touch(|face| face.handles -= 1);
        match &mut *content {
            _ if face.handles > 0 => return,
            Content::Staged(staged) if face.is_scratch => return staged.park(),
            _ => {}
        }
        // Writes through a mapping may have come after the last close.
        let op = Op { uid: draft.uid, thread: 0, pace: Pace::Disk };
        if let Err(Fail::Cache(error)) = self.verdict(&op, draft, &mut content, true) {
            log::error!("a file from uid {} is discarded: {error}", draft.uid);
        }
        content.let_go();
    }
}

fn opened(draft: Arc<Draft>, flags: i32) -> Opened {
    draft.touch(|face| face.handles += 1);
    // A handle that can only write cannot be mapped, so the page cache would only cost it a copy.
    let caching =
        if flags & libc::O_ACCMODE == libc::O_WRONLY { Caching::Bypass } else { Caching::Drop };
    Opened { handle: Handle::Draft { draft, syncs_itself: flags & libc::O_DSYNC != 0 }, caching }
}

fn blob_of(content: &mut Content) -> Result<Blob> {
    match content {
        Content::Staged(staged) => Ok(staged.verify()?.blob()),
        Content::Sealed(blob, _) => Ok(*blob),
        Content::Untouched | Content::Discarded => Ok(Blob::of(&[])),
    }
}

/// Turns a lack of room into a retry on a thread that may evict.
fn without_evicting<T>(outcome: Result<T>) -> Answer<T> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::Full => Err(Fail::Wait(Pace::Disk)),
        outcome => Ok(outcome?),
    }
}
