//! Staging and publishing, with eviction whenever there is no room.

use std::time::Instant;

use super::Cache;
use crate::digest::{Blob, Digest};
use crate::error::{ErrorKind, Result};
use crate::seam;
use crate::store::{BLOCK, EventKind, LOCK_PATIENCE, Origin, Published, Staged};

impl Cache {
    /// Runs `write`, which needs about `bytes` of space, and evicts until it succeeds or nothing
    /// more can go.
    pub(crate) fn with_room<T>(
        &self,
        bytes: u64,
        mut write: impl FnMut() -> Result<T>,
    ) -> Result<T> {
        /// A disk that is still full after this many evictions is not going to be helped by more.
        const MOST_DISK_ERRORS: u32 = 12;
        let collector = &self.inner.collector;
        let wanted = bytes.max(2 * BLOCK);
        let (mut disk_errors, mut first_retry) = (0, None);
        loop {
            let error = match write() {
                Err(error) if error.kind() == ErrorKind::Full => error,
                outcome => return outcome,
            };
            let may_retry = if error.errno().is_some() {
                // The limits saw room, so something else has filled the disk.
                disk_errors += 1;
                disk_errors <= MOST_DISK_ERRORS
                    && collector.free_disk(wanted << (disk_errors - 1))?
            } else {
                collector.make_room(wanted)?
            };
            if !may_retry || first_retry.get_or_insert_with(Instant::now).elapsed() > LOCK_PATIENCE
            {
                return Err(error.cure(
                    "nothing more can be evicted: `digestfs status` shows what is pinned, held or \
                     staged; unpin something, or raise max-size",
                ));
            }
        }
    }

    /// Runs `write`, which takes `staged` to `size`. A size that can never fit evicts nothing.
    pub(crate) fn growing(
        &self,
        staged: &mut Staged,
        size: u64,
        mut write: impl FnMut(&mut Staged) -> Result<()>,
    ) -> Result<()> {
        match write(staged) {
            Err(error) if error.kind() == ErrorKind::Full => {
                self.store.limits.check_fits(size)?;
                self.with_room(staged.room_needed(size), || write(staged))
            }
            outcome => outcome,
        }
    }

    /// A new staged file, with room for `size` bytes if that is known.
    pub(crate) fn stage(&self, size: Option<u64>) -> Result<Staged> {
        size.filter(|&size| size > 16 * BLOCK)
            .map_or(Ok(()), |size| self.store.limits.check_fits(size))?;
        let mut staged = self.with_room(0, || self.store.staging.create())?;
        if let Some(size) = size {
            self.growing(&mut staged, size, |staged| staged.reserve(size))?;
            seam::reach("space-reserved");
        }
        Ok(staged)
    }

    pub(crate) fn write_at(&self, staged: &mut Staged, offset: u64, bytes: &[u8]) -> Result<()> {
        const CHECK_EVERY: u64 = 1 << 20;
        let end = offset.saturating_add(bytes.len() as u64);
        // The filesystem knows nothing of a reservation, so others may have taken its blocks since.
        if offset / CHECK_EVERY != end / CHECK_EVERY {
            self.with_room(0, || self.store.limits.check_min_free())?;
        }
        self.growing(staged, end, |staged| staged.write(offset, bytes))
    }

    /// Publishes `staged` if it hashes to `expected`. If not, nothing has changed.
    pub(crate) fn publish(
        &self,
        staged: &mut Staged,
        expected: Digest,
        origin: Origin,
    ) -> Result<Published> {
        let published = self
            .with_room(0, || self.store.publisher.publish(staged.verify_as(expected)?, origin))?;
        published.copy.inspect(|&copy| self.trust(expected, copy));
        Ok(published)
    }

    /// Logs and counts bytes that `uid`, or with `None` the remote, offered as `expected`.
    pub(crate) fn reject(&self, expected: Digest, offered: Blob, uid: Option<u32>) {
        let Blob { digest: actual, size } = offered;
        let writer = uid.map_or("the remote".to_owned(), |uid| format!("uid {uid}"));
        log::warn!("rejected {size} bytes from {writer}: expected {expected}, actual {actual}");
        self.store.events.record(EventKind::Rejected { expected, actual, size, uid });
    }
}
