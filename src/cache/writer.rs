//! The one way for bytes into the cache: reserved, hashed, and published if they match.

use std::sync::Arc;

use derive_new::new;
use serde::{Deserialize, Serialize};

use super::Caller;
use super::checks::Checks;
use super::room::Room;
use crate::digest::{Blob, Digest};
use crate::error::{Error, ErrorKind, ErrorRecord, Result, err};
use crate::seam;
use crate::store::{
    BLOCK, Batch, EventKind, Events, Hold, Limits, Origin, Publisher, Staged, StagedRecord, Staging,
};
use crate::wait::{Budget, Wait};

#[derive(new)]
#[new(visibility = "pub(super)")]
pub(crate) struct Writers {
    limits: Arc<Limits>,
    staging: Arc<Staging>,
    publisher: Arc<Publisher>,
    events: Arc<Events>,
    room: Arc<Room>,
    checks: Arc<Checks>,
}

/// An object on its way in, which no other process can find. Dropping it discards it.
pub(crate) struct Writer {
    writers: Arc<Writers>,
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

impl Writers {
    pub fn resume(self: &Arc<Self>, wait: Wait, caller: Caller, record: &WriterRecord) -> Resumed {
        let mut writer = self.begin(Some(caller));
        writer.failure = record.failure.clone().map(ErrorRecord::into_error);
        let Some(file) = &record.staged else { return Resumed::Writer(writer) };
        writer.staged = self.staging.resume(file).map(Box::new);
        if writer.is_untouched() {
            if let Some(blob) = file.verified()
                && let Ok(Some(hold)) = self.publisher.finish(wait, blob.digest)
            {
                return Resumed::Published(Published { blob, hold });
            }
            writer.doubt();
        }
        Resumed::Writer(writer)
    }

    pub fn begin(self: &Arc<Self>, caller: Option<Caller>) -> Writer {
        Writer { writers: self.clone(), caller, staged: None, failure: None }
    }

    /// Fails if an object of `size` bytes could not fit even into the empty cache.
    pub fn check_fits(&self, size: u64) -> Result<()> {
        self.limits.check_fits(size)
    }

    /// Logs and counts bytes that were offered under another digest.
    pub fn reject(&self, caller: Option<Caller>, expected: Digest, offered: Blob) {
        let (Blob { digest: actual, size }, uid) = (offered, caller.map(|caller| caller.uid));
        let writer = uid.map_or("the remote".to_owned(), |uid| format!("uid {uid}"));
        log::warn!("rejected {size} bytes from {writer}: expected {expected}, actual {actual}");
        self.events.record(EventKind::Rejected { expected, actual, size, uid });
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

    fn staged(&mut self, budget: Budget) -> Result<&mut Staged> {
        let Writers { room, staging, .. } = &*self.writers;
        let create = || staging.create(self.caller.and_then(Caller::user)).map(Box::new);
        let staged = self.staged.take().map_or_else(|| room.with(budget, 0, create), Ok)?;
        Ok(self.staged.insert(staged))
    }

    /// Runs `change`, which takes the file to `size`. A size that can never fit evicts nothing.
    fn change(
        &mut self,
        budget: Budget,
        size: u64,
        change: impl Fn(&mut Staged) -> Result<()>,
    ) -> Result<()> {
        let writers = self.writers.clone();
        let changed = self.staged(budget).and_then(|staged| match change(staged) {
            Err(error) if error.kind() == ErrorKind::Full => {
                writers.limits.check_fits(size)?;
                writers.room.with(budget, staged.room_needed(size), || change(staged))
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
    pub fn reserve(&mut self, budget: Budget, size: u64) -> Result<()> {
        if size > 16 * BLOCK && self.is_untouched() {
            self.writers.limits.check_fits(size)?;
        }
        self.change(budget, size, |staged| staged.reserve(size))
    }

    /// Makes room for `size` bytes if that is known, so that what cannot fit is refused at once.
    pub fn expect(&mut self, wait: Wait, size: Option<u64>) -> Result<()> {
        self.reserve(*wait, size.unwrap_or(0))?;
        size.inspect(|_| seam::reach("space-reserved"));
        Ok(())
    }

    pub fn write(&mut self, budget: Budget, offset: u64, bytes: &[u8]) -> Result<()> {
        let end = offset.saturating_add(bytes.len() as u64);
        self.change(budget, end, |staged| staged.write(offset, bytes))
    }

    pub fn append(&mut self, wait: Wait, bytes: &[u8]) -> Result<()> {
        const CHECK_EVERY: u64 = 1 << 20;
        let (offset, limits) = (self.size(), self.writers.limits.clone());
        let end = offset.saturating_add(bytes.len() as u64);
        self.change(*wait, end, |staged| {
            // The filesystem knows nothing of a reservation, so others may have taken its blocks.
            if offset / CHECK_EVERY != end / CHECK_EVERY {
                limits.check_min_free()?;
            }
            staged.write(offset, bytes)
        })
    }

    pub fn set_size(&mut self, budget: Budget, size: u64) -> Result<()> {
        self.failure.take_if(|_| size == 0);
        if size == self.size() {
            return Ok(());
        }
        self.change(budget, size, |staged| staged.set_size(size))
    }

    /// Makes `len` bytes at `offset` read as zeros, without changing the size.
    pub fn punch_hole(&mut self, budget: Budget, offset: u64, len: u64) -> Result<()> {
        self.change(budget, self.size(), |staged| staged.punch_hole(offset, len))
    }

    pub fn read(&mut self, offset: u64, len: usize) -> Result<Vec<u8>> {
        self.staged.as_mut().map_or(Ok(Vec::new()), |staged| staged.read(offset, len))
    }

    /// What the bytes so far hash to.
    pub fn blob(&mut self, budget: Budget) -> Result<Blob> {
        match &mut self.staged {
            Some(staged) => Ok(staged.verify(budget.disk()?)?.blob()),
            None => Ok(Blob::of(&[])),
        }
    }

    /// Does the slow part of publishing ahead of time.
    pub fn prepare(&mut self, wait: Wait) -> Result<()> {
        let Some(staged) = &mut self.staged else { return Ok(()) };
        self.writers.publisher.prepare(wait, &mut staged.verify(wait)?)
    }

    /// Fails unless the bytes so far hash to `expected`. Writing can go on afterwards.
    pub fn check(&mut self, budget: Budget, expected: Option<Digest>) -> Result<Blob> {
        let blob @ Blob { digest, size } = self.blob(budget)?;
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
    fn judge(&mut self, budget: Budget, expected: Option<Digest>) -> Result<Blob> {
        let verdict = self.check(budget, expected);
        if let (Some(expected), Err(error)) = (expected, &verdict)
            && error.kind() == ErrorKind::Mismatch
        {
            let actual = self.blob(budget)?;
            self.writers.reject(self.caller, expected, actual);
        }
        verdict
    }

    /// Publishes the bytes, if they hash to `expected`. If not, nothing has changed.
    pub fn publish(
        &mut self,
        budget: Budget,
        expected: Option<Digest>,
        origin: Origin,
    ) -> Result<Published> {
        let blob = self.judge(budget, expected)?;
        let Writers { room, publisher, checks, .. } = &*self.writers;
        let Some(staged) = &mut self.staged else {
            return Ok(Published { blob, hold: publisher.hold(budget, blob.digest)? });
        };
        let wait = budget.disk()?;
        publisher.check_backlog(origin)?;
        let (copy, hold) =
            room.with(budget, 0, || publisher.publish(wait, staged.verify(wait)?, origin))?;
        copy.inspect(|&copy| checks.trust(blob.digest, copy));
        Ok(Published { blob, hold })
    }

    /// As [`Self::publish`], for publishing together with others.
    pub(super) fn into_batch(
        mut self,
        wait: Wait,
        expected: Option<Digest>,
        origin: Origin,
    ) -> Result<(Blob, Batch)> {
        let blob = self.judge(*wait, expected)?;
        let batch = self
            .staged
            .map(|staged| Batch::of_staged(wait, &self.writers.publisher, *staged, origin));
        Ok((blob, batch.transpose()?.unwrap_or_default()))
    }

    /// Forgets a lack of room that the caller has cured.
    pub(super) fn forget_failure(&mut self) {
        self.failure = None;
    }
}
