//! The one way for bytes into the cache: reserved, hashed, and published if they match.

use std::time::Instant;

use serde::{Deserialize, Serialize};

use super::{Cache, Caller};
use crate::digest::{Blob, Digest};
use crate::error::{Error, ErrorKind, ErrorRecord, Result, err};
use crate::store::{BLOCK, Batch, EventKind, Hold, LOCK_TIMEOUT, Origin, Staged, StagedRecord};
use crate::units::size;
use crate::{failpoint, wait};

/// An object on its way in, which no other process can find. Dropping it discards it.
pub(crate) struct Writer {
    cache: Cache,
    /// `None` is the remote.
    caller: Option<Caller>,
    /// `None` until something is written, which needs no space.
    staged: Option<Box<Staged>>,
    /// Why a write has failed, if one has since the file was last emptied.
    failure: Option<Error>,
}

/// An object that is in the store, and stays there while this exists.
pub(crate) struct Published {
    pub blob: Blob,
    pub(super) hold: Hold,
}

/// What another worker needs to go on with a writer.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct WriterRecord {
    staged: Option<StagedRecord>,
    failure: Option<ErrorRecord>,
}

pub(crate) enum Resumed {
    Writer(Writer),
    /// The worker before this one had got that far.
    Published(Published),
}

impl Cache {
    pub(crate) fn resume_writer(&self, caller: Caller, record: &WriterRecord) -> Resumed {
        let mut writer = self.writer(Some(caller));
        writer.failure = record.failure.clone().map(ErrorRecord::into_error);
        let Some(file) = &record.staged else { return Resumed::Writer(writer) };
        writer.staged = self.store.resume_staged(file).map(Box::new);
        if writer.is_untouched() {
            if let Some(blob) = file.verified()
                && let Ok(Some(hold)) = self.store.finish_publishing(blob.digest)
            {
                return Resumed::Published(Published { blob, hold });
            }
            writer.doubt();
        }
        Resumed::Writer(writer)
    }

    pub(crate) fn writer(&self, caller: Option<Caller>) -> Writer {
        Writer { cache: self.clone(), caller, staged: None, failure: None }
    }

    /// Runs `write`, which needs about `bytes` of space, and evicts until it succeeds or nothing
    /// more can go.
    pub(super) fn with_space<T>(
        &self,
        bytes: u64,
        mut write: impl FnMut() -> Result<T>,
    ) -> Result<T> {
        /// A disk that is still full after this many evictions is not going to be helped by more.
        const MAX_DISK_ERRORS: u32 = 12;
        let wanted = bytes.max(2 * BLOCK);
        let (mut disk_errors, mut first_retry) = (0, None);
        loop {
            let error = match write() {
                Err(error) if error.kind() == ErrorKind::Full => error,
                outcome => return outcome,
            };
            let _blocking = wait::disk()?;
            let may_retry = if error.errno().is_some() {
                // The limits saw space, so something else has filled the disk.
                disk_errors += 1;
                disk_errors <= MAX_DISK_ERRORS
                    && self.collector.free_disk(wanted << (disk_errors - 1))?
            } else {
                self.collector.make_space(wanted)?
                    || self.release_backlog() && self.collector.make_space(wanted)?
            };
            if !may_retry || first_retry.get_or_insert_with(Instant::now).elapsed() > LOCK_TIMEOUT {
                let cause = match bytes > 1 << 20 {
                    true => format!("too little can be evicted for {} more", size(bytes)),
                    false => "nothing more can be evicted".to_owned(),
                };
                return Err(error.cure(format_args!(
                    "{cause}: `digestfs status` shows what is pinned, held, staged or waiting for upload; unpin \
                     something, or raise max-size"
                )));
            }
        }
    }

    /// Logs and counts bytes that were offered under another digest.
    pub(crate) fn reject(&self, caller: Option<Caller>, expected: Digest, offered: Blob) {
        let (Blob { digest: actual, size }, uid) = (offered, caller.map(|caller| caller.uid));
        let writer = uid.map_or("the remote".to_owned(), |uid| format!("uid {uid}"));
        log::warn!("rejected {size} bytes from {writer}: expected {expected}, actual {actual}");
        self.store.log_event(EventKind::Rejected { expected, actual, size, uid });
    }
}

impl Writer {
    pub fn record(&self) -> WriterRecord {
        let staged = self.staged.as_ref().map(|staged| staged.record());
        WriterRecord { staged, failure: self.failure.clone().map(Into::into) }
    }

    /// Takes note that a write may have been lost. Only a digest can then show that the bytes are right.
    pub fn doubt(&mut self) {
        self.failure.get_or_insert_with(|| {
            err!(Io, "the mount's worker crashed while the file was being written; write it again")
        });
    }

    pub fn size(&self) -> u64 {
        self.staged.as_ref().map_or(0, |staged| staged.size())
    }

    pub fn is_untouched(&self) -> bool {
        self.staged.is_none()
    }

    /// How many bytes would have to be read back to finish the hash.
    pub fn unhashed(&self) -> u64 {
        self.staged.as_ref().map_or(0, |staged| staged.unhashed())
    }

    /// Whether [`Self::prepare`] would be in proportion to what was written since the last call.
    pub fn is_worth_preparing(&self) -> bool {
        self.staged.as_ref().is_some_and(|staged| staged.is_worth_hashing())
    }

    /// Closes the descriptor until it is needed again.
    pub fn park(&mut self) {
        self.staged.iter_mut().for_each(|staged| staged.park());
    }

    fn staged(&mut self) -> Result<&mut Staged> {
        let create = || self.cache.store.stage(self.caller.and_then(Caller::user)).map(Box::new);
        let staged = self.staged.take().map_or_else(|| self.cache.with_space(0, create), Ok)?;
        Ok(self.staged.insert(staged))
    }

    /// Runs `change`, which takes the file to `size`. A size that can never fit evicts nothing.
    fn change(&mut self, size: u64, change: impl Fn(&mut Staged) -> Result<()>) -> Result<()> {
        let cache = self.cache.clone();
        let changed = self.staged().and_then(|staged| match change(staged) {
            Err(error) if error.kind() == ErrorKind::Full => {
                cache.store.check_fits(size)?;
                cache.with_space(staged.space_needed(size), || change(staged))
            }
            outcome => outcome,
        });
        changed.inspect_err(|error| {
            if error.need().is_none() {
                self.failure = Some(error.clone());
            }
        })
    }

    /// Makes the file, and sets space aside for it to grow to `size`.
    pub fn reserve(&mut self, size: u64) -> Result<()> {
        if size > 16 * BLOCK && self.is_untouched() {
            self.cache.store.check_fits(size)?;
        }
        self.change(size, |staged| staged.reserve(size))
    }

    /// Makes space for `size` bytes if that is known, so that what cannot fit is refused at once.
    pub fn expect(&mut self, size: Option<u64>) -> Result<()> {
        self.reserve(size.unwrap_or(0))?;
        size.inspect(|_| failpoint::reach("space-reserved"));
        Ok(())
    }

    pub fn write(&mut self, offset: u64, bytes: &[u8]) -> Result<()> {
        let end = offset.saturating_add(bytes.len() as u64);
        self.change(end, |staged| staged.write(offset, bytes))
    }

    pub fn append(&mut self, bytes: &[u8]) -> Result<()> {
        const CHECK_EVERY: u64 = 1 << 20;
        let (offset, store) = (self.size(), self.cache.store.clone());
        let end = offset.saturating_add(bytes.len() as u64);
        self.change(end, |staged| {
            // The filesystem knows nothing of a reservation, so others may have taken its blocks.
            if offset / CHECK_EVERY != end / CHECK_EVERY {
                store.check_min_free()?;
            }
            staged.write(offset, bytes)
        })
    }

    pub fn set_size(&mut self, size: u64) -> Result<()> {
        self.failure.take_if(|_| size == 0);
        if size == self.size() {
            return Ok(());
        }
        self.change(size, |staged| staged.set_size(size))
    }

    /// Makes `len` bytes at `offset` read as zeros, without changing the size.
    pub fn punch_hole(&mut self, offset: u64, len: u64) -> Result<()> {
        self.change(self.size(), |staged| staged.punch_hole(offset, len))
    }

    pub fn read(&mut self, offset: u64, len: usize) -> Result<Vec<u8>> {
        self.staged.as_mut().map_or(Ok(Vec::new()), |staged| staged.read(offset, len))
    }

    /// What the bytes so far hash to.
    pub fn blob(&mut self) -> Result<Blob> {
        match &mut self.staged {
            Some(staged) => wait::disk().and_then(|_blocking| Ok(staged.verify()?.blob())),
            None => Ok(Blob::of(&[])),
        }
    }

    /// Does the slow part of publishing ahead of time.
    pub fn prepare(&mut self) -> Result<()> {
        let Some(staged) = &mut self.staged else { return Ok(()) };
        self.cache.store.prepare_publishing(&mut staged.verify()?)
    }

    /// Fails unless the bytes so far hash to `expected`. Writing can go on afterwards.
    pub fn check(&mut self, expected: Option<Digest>) -> Result<Blob> {
        let blob @ Blob { digest, size } = self.blob()?;
        match (expected, &self.failure) {
            (Some(expected), _) if expected == digest => Ok(blob),
            // It is the cause of a mismatch. And without a digest, nothing shows that it was mended.
            (_, Some(failure)) => Err(failure.clone()),
            (None, None) => Ok(blob),
            (Some(expected), None) => Err(err!(
                Mismatch,
                "digest mismatch: expected {expected}, but the {size} bytes hash to {digest}"
            )),
        }
    }

    /// As [`Self::check`], but this is the last word: a mismatch is logged and counted.
    fn judge(&mut self, expected: Option<Digest>) -> Result<Blob> {
        let checked = self.check(expected);
        if let (Some(expected), Err(error)) = (expected, &checked)
            && error.kind() == ErrorKind::Mismatch
        {
            let actual = self.blob()?;
            self.cache.reject(self.caller, expected, actual);
        }
        checked
    }

    /// Publishes the bytes, if they hash to `expected`. If not, nothing has changed.
    pub fn publish(&mut self, expected: Option<Digest>, origin: Origin) -> Result<Published> {
        let blob = self.judge(expected)?;
        let Self { cache, staged, .. } = self;
        let Some(staged) = staged else {
            return Ok(Published { blob, hold: cache.store.locks.hold_object(blob.digest)? });
        };
        let _blocking = wait::disk()?;
        cache.check_backlog(origin)?;
        let hold = cache.with_space(0, || cache.store.publish(staged.verify()?, origin))?;

        Ok(Published { blob, hold })
    }

    /// As [`Self::publish`], for publishing together with others.
    pub(super) fn into_batch(
        mut self,
        expected: Option<Digest>,
        origin: Origin,
    ) -> Result<(Blob, Batch)> {
        let blob = self.judge(expected)?;
        let batch = self.staged.map(|staged| Batch::of_staged(*staged, origin));
        Ok((blob, batch.transpose()?.unwrap_or_default()))
    }

    /// Forgets a lack of space that the caller has cured.
    pub(super) fn forget_failure(&mut self) {
        self.failure = None;
    }
}
