//! Closing a staged inode, and the commit on its bytes.
//!
//! The kernel sends a flush for every close of every duplicate descriptor, even before the first
//! write, and cannot say which is the last. So a flush publishes if it can and destroys nothing.
//! Only the release, whose errors reach nobody, discards.

use super::Fs;
use super::staged::{Content, StagedInode};
use crate::digest::{Blob, Digest};
use crate::error::{ErrorKind, Result, err};
use crate::policy::Policy;
use crate::store::Origin;
use crate::wait;
use crate::{failpoint, handover};

impl Fs {
    /// Publishes the staged inode and ends all changes to it. Unless it hashes to `expected`, it is rejected.
    pub(super) fn seal(
        &self,
        staged: &StagedInode,
        content: &mut Content,
        expected: Option<Digest>,
        origin: Origin,
    ) -> Result<Blob> {
        // With its digest on record, the next worker can tell a published file from a lost one.
        content.blob()?;
        staged.save_content(content);
        handover::commit();
        if let Content::Writing(writer) = content {
            let published = writer.publish(expected, origin)?;
            failpoint::reach("staged-published");
            staged.replace(
                content,
                Content::Sealed(published.blob, Some(self.cache.reader(published))),
            );
            staged.touch(|state| state.is_sealed = true);
        }
        let blob = content.blob()?;
        match expected {
            Some(expected) if expected != blob.digest => {
                self.cache.reject(Some(staged.caller), expected, blob);
                Err(err!(Mismatch, "the file is {}, not {expected}", blob.digest))
            }
            _ => Ok(blob),
        }
    }

    fn commit(&self, staged: &StagedInode, content: &mut Content, is_last: bool) -> Result<()> {
        let Content::Writing(writer) = content else { return Ok(()) };
        let Some(digest) = staged.expected() else {
            // A rename has its directory locked, so the slow part of publishing is done now.
            if staged.state().is_scratch && writer.is_worth_preparing() {
                let _blocking = wait::turn(staged.queue())?;
                writer.prepare()?;
                let digest = writer.blob()?.digest;
                staged.touch(|state| state.hashed = Some(digest));
            }
            return Ok(());
        };
        if !writer.is_untouched() {
            drop(wait::turn(staged.queue())?);
        } else if digest != Digest::EMPTY && self.exists(digest)? {
            // As `touch` expects.
            return Ok(());
        }
        if !is_last {
            writer.check(Some(digest))?;
        }
        self.seal(staged, content, Some(digest), Origin::File).map(drop)
    }

    fn exists(&self, digest: Digest) -> Result<bool> {
        let find = || Ok(self.cache.find(Policy::MOUNT.briefly(), digest)?.is_some());
        // It is brief, and must not count as a wait for the remote, where a signal would fail the close.
        find().or_else(|error: crate::Error| match error.need() {
            Some(_) => wait::disk().and_then(|_blocking| find()),
            None => Err(error),
        })
    }

    pub(super) fn flush_staged(&self, staged: &StagedInode) -> Result<()> {
        staged.with_content(|content| self.commit(staged, content, false))
    }

    /// Ends a handle of the staged inode, if `take_handle` finds it still there.
    pub(super) fn release_staged(
        &self,
        staged: &StagedInode,
        take_handle: impl FnOnce() -> bool,
    ) -> Result<()> {
        staged.with_content(|content| {
            // Once the handle is gone, this cannot be run again.
            let _blocking = (!matches!(content, Content::Sealed(..)))
                .then(|| wait::turn(staged.queue()))
                .transpose()?;
            if !take_handle() {
                return Ok(());
            }
            let state = staged.touch(|state| {
                state.handles -= 1;
                state.is_abandoned = state.handles == 0 && !state.is_scratch;
            });
            if state.handles == 0 {
                *staged.descriptor.lock() = None;
            }
            // Writes through a mapping may have come after the last close.
            if state.is_abandoned
                && let Err(error) = self.commit(staged, content, true)
                && error.kind() != ErrorKind::Mismatch
            {
                log::error!("a file from uid {} is discarded: {error}", staged.caller.uid);
            }
            Ok(())
        })
    }
}
