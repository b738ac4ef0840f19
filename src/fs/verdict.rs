//! Closing a draft, and the verdict on its bytes.
//!
//! The kernel sends a flush for every close of every duplicate descriptor, even before the first
//! write, and cannot say which is the last. So a flush publishes if it can and destroys nothing.
//! Only the release, whose errors reach nobody, discards.

use std::sync::Arc;

use derive_new::new;

use super::draft::{Content, Draft};
use crate::cache::{Catalog, Origin, Readers, Writers};
use crate::digest::{Blob, Digest};
use crate::error::{ErrorKind, Result, err};
use crate::wait::Budget;
use crate::{handover, seam};

#[derive(new)]
pub(super) struct Verdicts {
    readers: Arc<Readers>,
    writers: Arc<Writers>,
    catalog: Arc<Catalog>,
}

impl Verdicts {
    /// Publishes the draft and ends all changes to it. Unless it hashes to `expected`, it is rejected.
    pub fn seal(
        &self,
        budget: Budget,
        draft: &Draft,
        content: &mut Content,
        expected: Option<Digest>,
        origin: Origin,
    ) -> Result<Blob> {
        // With its digest on record, the next worker can tell a published file from a lost one.
        content.blob(budget)?;
        draft.save_content(content);
        handover::commit();
        if let Content::Writing(writer) = content {
            let published = writer.publish(budget, expected, origin)?;
            seam::reach("draft-published");
            draft.replace(
                content,
                Content::Sealed(published.blob, Some(self.readers.reopen(published))),
            );
            draft.touch(|state| state.is_sealed = true);
        }
        let blob = content.blob(budget)?;
        match expected {
            Some(expected) if expected != blob.digest => {
                self.writers.reject(Some(draft.caller), expected, blob);
                Err(err!(Mismatch, "the file is {}, not {expected}", blob.digest))
            }
            _ => Ok(blob),
        }
    }

    fn verdict(
        &self,
        budget: Budget,
        draft: &Draft,
        content: &mut Content,
        is_last: bool,
    ) -> Result<()> {
        let Content::Writing(writer) = content else { return Ok(()) };
        let Some(digest) = draft.expected() else {
            // A rename has its directory locked, so the slow part of publishing is done now.
            if draft.state().is_scratch && writer.is_worth_preparing() {
                let wait = budget.turn(draft.line())?;
                writer.prepare(wait)?;
                let digest = writer.blob(*wait)?.digest;
                draft.touch(|state| state.hashed = Some(digest));
            }
            return Ok(());
        };
        if !writer.is_untouched() {
            budget.turn(draft.line())?;
        } else if digest != Digest::EMPTY && self.exists(budget, digest)? {
            // As `touch` expects.
            return Ok(());
        }
        if !is_last {
            writer.check(budget, Some(digest))?;
        }
        self.seal(budget, draft, content, Some(digest), Origin::File).map(drop)
    }

    fn exists(&self, budget: Budget, digest: Digest) -> Result<bool> {
        let find = |budget: Budget| Ok(self.catalog.find(budget.briefly(), digest)?.is_some());
        // It is brief, and must not count as a wait for the remote, where a signal would fail the close.
        find(budget).or_else(|error: crate::Error| match error.need() {
            Some(_) => find(*budget.disk()?),
            None => Err(error),
        })
    }

    pub fn flush(&self, budget: Budget, draft: &Draft) -> Result<()> {
        draft.with_content(budget, |content| self.verdict(budget, draft, content, false))
    }

    /// Ends a handle of the draft, if `take_handle` finds it still there.
    pub fn release(
        &self,
        budget: Budget,
        draft: &Draft,
        take_handle: impl FnOnce() -> bool,
    ) -> Result<()> {
        draft.with_content(budget, |content| {
            // Once the handle is gone, this cannot be run again.
            let budget = match content {
                Content::Sealed(..) => budget,
                _ => *budget.turn(draft.line())?,
            };
            if !take_handle() {
                return Ok(());
            }
            let state = draft.touch(|state| {
                state.handles -= 1;
                state.is_abandoned = state.handles == 0 && !state.is_scratch;
            });
            if state.handles == 0 {
                *draft.descriptor.lock() = None;
            }
            // Writes through a mapping may have come after the last close.
            if state.is_abandoned
                && let Err(error) = self.verdict(budget, draft, content, true)
                && error.kind() != ErrorKind::Mismatch
            {
                log::error!("a file from uid {} is discarded: {error}", draft.caller.uid);
            }
            Ok(())
        })
    }
}
