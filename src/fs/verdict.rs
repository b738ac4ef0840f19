//! Closing a draft, and the verdict on its bytes.
//!
//! The kernel sends a flush for every close of every duplicate descriptor, even before the first
//! write, and cannot say which is the last. So a flush publishes if it can and destroys nothing.
//! Only the release, whose errors reach nobody, discards.

use std::time::Duration;

use rustix::io::Errno;

use super::draft::{Content, Draft};
use super::handles::Handle;
use super::{Answer, Fail, Fs, Op, Pace, Wait};
use crate::cache::Asker;
use crate::digest::{Blob, Digest};
use crate::error::Result;
use crate::store::{Origin, RemoteItem};

impl Fs {
    /// What the draft's bytes hash to at this moment.
    pub(super) fn hash_draft(&self, op: &Op, draft: &Draft) -> Answer<Digest> {
        op.needs_turn(draft.line())?;
        draft.with_content(op, |content| Ok(blob_of(content)?.digest))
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
        // The failed write is the cause of a mismatch. Without a digest, nothing shows it mended.
        if let Some(failure) =
            draft.failure.lock().clone().filter(|_| expected != Some(blob.digest))
        {
            return Err(failure.into());
        }
        if let Some(expected) = expected.filter(|&expected| expected != blob.digest) {
            if is_last_word {
                self.cache.reject(expected, blob, Some(draft.uid));
            }
            return Err(Errno::BADMSG.into());
        }
        match content {
            Content::Staged(staged) => {
                let published = self.cache.publish(staged, blob.digest, origin)?;
                *content = Content::Sealed(blob, Some(published.hold));
            }
            Content::Untouched => *content = Content::Sealed(blob, None),
            Content::Stored { .. } | Content::Sealed(..) => {}
            Content::Discarded => return Err(Errno::NOENT.into()),
        }
        draft.touch(|state| state.is_sealed = true);
        Ok(blob)
    }

    fn verdict(&self, op: &Op, draft: &Draft, content: &mut Content, is_last: bool) -> Answer<()> {
        let slow = || if is_last { Ok(()) } else { op.needs_turn(draft.line()) };
        match (&mut *content, draft.expected()) {
            (Content::Stored { .. } | Content::Sealed(..) | Content::Discarded, _)
            | (Content::Untouched, None) => Ok(()),
            // A rename has its directory locked, so the slow part of publishing is done now.
            (Content::Staged(staged), None) => {
                if draft.state().is_scratch && staged.is_worth_hashing() {
                    slow()?;
                    self.cache.store().publisher.prepare(&mut staged.verify()?)?;
                }
                Ok(())
            }
            // `touch` of an object that exists.
            (Content::Untouched, Some(digest))
                if digest != Digest::EMPTY && self.exists(op, digest)? =>
            {
                Ok(())
            }
            (_, expected) => {
                if let Content::Staged(_) = content {
                    slow()?;
                }
                self.seal(draft, content, expected, Origin::File, is_last).map(drop)
            }
        }
    }

    fn exists(&self, op: &Op, digest: Digest) -> Answer<bool> {
        // Never at the remote's pace, where a signal would fail the close. The lookup is brief.
        if self.cache.store().objects.size(digest)?.is_some() {
            return Ok(true);
        }
        if self.cache.would_ask(RemoteItem::Object(digest), Asker::Publisher) {
            op.needs(Pace::Disk)?;
        }
        Ok(self.cache.size(digest, Asker::Publisher)?.is_some())
    }

    pub fn flush(&self, op: &Op, handle: u64) -> Answer<()> {
        match &*self.handles.get(handle)? {
            Handle::Draft { draft, .. } => {
                draft.with_content(op, |content| self.verdict(op, draft, content, false))
            }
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
        let handle = self.handles.get(number)?;
        match &*handle {
            Handle::Draft { draft, .. } => draft.with_content(op, |content| {
                if !matches!(content, Content::Sealed(..)) {
                    op.needs_turn(draft.line())?;
                }
                self.handles.take(number).inspect(|_| self.close_draft(draft, content));
                Ok(())
            })?,
            _ => drop(self.handles.take(number).inspect(|handle| self.close(handle))),
        }
        Ok(())
    }

    pub(super) fn close(&self, handle: &Handle) {
        match handle {
            Handle::Draft { draft, .. } => {
                draft.wait_for_content(|content| self.close_draft(draft, content))
            }
            // What was open for long was in use until now.
            Handle::Object { object, since, .. } if since.elapsed() > Duration::from_secs(1) => {
                self.cache.store().uses.record(object.blob.digest);
            }
            _ => {}
        }
    }

    fn close_draft(&self, draft: &Draft, content: &mut Content) {
        let state = draft.touch(|state| {
            state.handles -= 1;
            state.is_abandoned = state.handles == 0 && !state.is_scratch;
        });
        if state.handles == 0 {
            *draft.descriptor.lock() = None;
        }
        // Writes through a mapping may have come after the last close.
        let op = Op::new(draft.uid, 0).allowed(Wait { pace: Pace::Disk, line: None });
        if state.is_abandoned
            && let Err(Fail::Cache(error)) = self.verdict(&op, draft, content, true)
        {
            log::error!("a file from uid {} is discarded: {error}", draft.uid);
        }
    }
}

fn blob_of(content: &mut Content) -> Result<Blob> {
    match content {
        Content::Staged(staged) => Ok(staged.verify()?.blob()),
        Content::Stored { blob, .. } | Content::Sealed(blob, _) => Ok(*blob),
        Content::Untouched | Content::Discarded => Ok(Blob::of(&[])),
    }
}
