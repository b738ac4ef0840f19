//! Staged files: private, counted against the limits, and hashed as they are written.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::{io, thread};

use rustix::fs::OFlags;
use serde::{Deserialize, Serialize};

use super::Store;
use super::areas::Edit;
use super::dir::{FileId, Meta, attempt};
use super::limits::reservation_for;
use super::trailing::TrailingHasher;

use super::STAGING;
use crate::digest::{Blob, Digest, Hasher};
use crate::error::{Result, err};
use crate::{clock, failpoint};

/// Beyond this size, hashing moves to a thread of its own.
const LARGE: u64 = 8 << 20;
/// Beyond this size, so does deleting.
const HUGE: u64 = 256 << 20;

/// A file in `staging/`. Dropping it removes it, unless it was published.
pub(crate) struct Staged {
    store: Arc<Store>,
    name: String,
    /// `None` while parked, so that closed scratch files cost no descriptors.
    file: Option<Arc<File>>,
    size: u64,
    reserved: u64,
    /// Covers a prefix of the file. A change within that prefix starts it over.
    hasher: Hasher,
    trailing: Option<TrailingHasher>,
    /// `None` until bytes have first had to be read back to hash them.
    written_since_hash: Option<u64>,
    /// What the bytes hash to, unless they have changed since.
    digest: Option<Digest>,
    state: State,
    /// A stored copy that was found to have these very bytes.
    pub(super) duplicate: Option<FileId>,
    /// Who waits for its upload, unless that is root or the store's owner.
    pub(super) user: Option<u32>,
}

/// What another worker needs to go on with a staged file.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct StagedRecord {
    name: String,
    size: u64,
    reserved: u64,
    digest: Option<Digest>,
    is_poisoned: bool,
    user: Option<u32>,
}

impl StagedRecord {
    /// The object that the file has become, if it is gone because it was published.
    pub fn verified(&self) -> Option<Blob> {
        self.digest.filter(|_| !self.is_poisoned).map(|digest| Blob { digest, size: self.size })
    }
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Dirty,
    Synced,
    /// A sync failed. The kernel reports that once and may drop the pages, so a later sync that
    /// succeeds proves nothing.
    Poisoned,
    Installed,
    InstalledUnsynced,
}

/// A staged file whose digest is known. It cannot be written to while this exists.
pub(crate) struct Verified<'a> {
    pub(super) staged: &'a mut Staged,
    pub(super) blob: Blob,
}

impl Verified<'_> {
    pub fn blob(&self) -> Blob {
        self.blob
    }
}

impl Store {
    /// A new, empty staged file.
    pub fn stage(self: &Arc<Self>, user: Option<u32>) -> Result<Staged> {
        let reserved = reservation_for(0);
        self.reserve(reserved)?;
        let mut staged = self.unopened(self.new_file_name(), reserved, user);
        let create = || self.root.open_writable(staged.path(), OFlags::CREATE | OFlags::EXCL);
        let file = match create() {
            Err(error)
                if matches!(error.errno(), Some(libc::ENOENT | libc::ENOTDIR | libc::ELOOP)) =>
            {
                self.staging_dir().and_then(|_| create())?
            }
            created => created?,
        };
        staged.file = Some(Arc::new(file));
        Ok(staged)
    }

    fn unopened(self: &Arc<Self>, name: String, reserved: u64, user: Option<u32>) -> Staged {
        Staged {
            store: self.clone(),
            name,
            file: None,
            size: 0,
            reserved,
            hasher: Hasher::default(),
            trailing: None,
            written_since_hash: None,
            digest: None,
            state: State::Dirty,
            duplicate: None,
            user,
        }
    }

    /// An earlier worker's file, if it is still there. Its bytes are hashed anew, so no digest rests on
    /// what that worker believed it had written.
    pub fn resume_staged(self: &Arc<Self>, record: &StagedRecord) -> Option<Staged> {
        let found = self.root.stat(format!("{STAGING}/{}", record.name)).ok()??.size;
        self.resume_file(&record.name, record.reserved);
        let mut staged = self.unopened(record.name.clone(), record.reserved, record.user);
        // What lies beyond the recorded size was never acknowledged.
        let size = found.min(record.size);
        let is_cut = found == size || staged.attempt("truncate", |file| file.set_len(size)).is_ok();
        (staged.size, staged.file) = (size, None);
        if record.is_poisoned || !is_cut {
            staged.poison();
        }
        Some(staged)
    }
}

impl Staged {
    pub fn record(&self) -> StagedRecord {
        let &Self { size, reserved, digest, user, .. } = self;
        let is_poisoned = matches!(self.state, State::Poisoned | State::InstalledUnsynced);
        StagedRecord { name: self.name.clone(), size, reserved, digest, is_poisoned, user }
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    /// From the store's root.
    fn path(&self) -> String {
        format!("{STAGING}/{}", self.name)
    }

    fn file(&mut self) -> Result<Arc<File>> {
        let file = match self.file.take() {
            Some(file) => file,
            None => Arc::new(self.store.root.open_writable(self.path(), OFlags::empty())?),
        };
        Ok(self.file.insert(file).clone())
    }

    fn attempt<T>(&mut self, verb: &str, run: impl FnOnce(&File) -> io::Result<T>) -> Result<T> {
        let file = self.file()?;
        attempt(verb, || self.store.root.path().join(self.path()), || run(&file))
    }

    /// Closes the descriptor until it is needed again.
    pub fn park(&mut self) {
        self.file = None;
    }

    /// How much more space the file needs, to grow to `size`.
    pub fn space_needed(&self, size: u64) -> u64 {
        reservation_for(size).saturating_sub(self.reserved)
    }

    /// Sets space aside for the file to grow to `size`.
    pub fn reserve(&mut self, size: u64) -> Result<()> {
        if let more @ 1.. = self.space_needed(size) {
            self.store.reserve(more)?;
            self.reserved += more;
        }
        Ok(())
    }

    /// Forgets all that was known about the bytes from `offset` on.
    fn change_from(&mut self, offset: u64) -> Result<()> {
        self.state = match self.state {
            State::Installed | State::InstalledUnsynced => {
                return Err(err!(Denied, "the file is published, and sealed"));
            }
            State::Poisoned => State::Poisoned,
            State::Dirty | State::Synced => State::Dirty,
        };
        (self.duplicate, self.digest) = (None, None);
        if self.trailing.as_ref().is_some_and(|trailing| offset < trailing.settled()) {
            self.trailing = None;
        }
        if offset < self.hasher.len() {
            self.hasher = Hasher::default();
        }
        Ok(())
    }

    /// A file that the disk failed to take is replaced once none of its bytes are wanted, so that
    /// it can be written again under the same scratch name.
    fn start_over_if_poisoned(&mut self, bytes_kept: u64) -> Result<()> {
        if bytes_kept == 0 && self.check_unpoisoned().is_err() {
            *self = self.store.stage(self.user)?;
        }
        Ok(())
    }

    pub fn write(&mut self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.start_over_if_poisoned(self.size)?;
        let end = offset.saturating_add(bytes.len() as u64);
        self.reserve(end)?;
        self.change_from(offset)?;
        if let Err(error) = self.attempt("write", |file| file.write_all_at(bytes, offset)) {
            // Part of it may have got through, beyond the size that will be hashed.
            let size = self.size;
            if self.attempt("truncate", |file| file.set_len(size)).is_err() {
                self.state = State::Poisoned;
            }
            return Err(error);
        }
        self.size = self.size.max(end);
        self.written_since_hash = self.written_since_hash.map(|sum| sum + bytes.len() as u64);

        let in_order = offset == self.hasher.len();
        if in_order && end > LARGE && self.trailing.is_none() {
            let (file, write_back) = (self.file()?, self.store.config().sync);
            self.trailing = TrailingHasher::start(file, self.hasher.clone(), write_back);
        }
        match &self.trailing {
            Some(trailing) => trailing.advance(end),
            None if in_order => self.hasher.update(bytes),
            None => {}
        }
        Ok(())
    }

    pub fn set_size(&mut self, size: u64) -> Result<()> {
        self.start_over_if_poisoned(size.min(self.size))?;
        if size == self.size {
            return Ok(());
        }
        self.reserve(size)?;
        self.change_from(size)?;
        self.attempt("truncate", |file| file.set_len(size))?;
        self.size = size;
        let spare = self.reserved.saturating_sub(reservation_for(size));
        self.store.unreserve(spare);
        self.reserved -= spare;
        Ok(())
    }

    /// Makes `len` bytes at `offset` read as zeros, without changing the size.
    pub fn punch_hole(&mut self, offset: u64, len: u64) -> Result<()> {
        use rustix::fs::{FallocateFlags as Flags, fallocate};
        self.change_from(offset)?;
        let flags = Flags::PUNCH_HOLE | Flags::KEEP_SIZE;
        self.attempt("punch a hole in", |file| Ok(fallocate(file, flags, offset, len)?))
    }

    pub fn read(&mut self, offset: u64, len: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; self.size.saturating_sub(offset).min(len as u64) as usize];
        self.attempt("read", |file| file.read_exact_at(&mut bytes, offset))?;
        Ok(bytes)
    }

    /// How many bytes [`Self::verify`] would have to read first.
    pub fn unhashed(&self) -> u64 {
        let hashed = self.trailing.as_ref().map_or(self.hasher.len(), TrailingHasher::settled);
        self.size.saturating_sub(hashed)
    }

    /// Whether finishing the hash now is in proportion to what was written since the last time. A
    /// file that is patched and closed over and over would otherwise be read whole for each patch.
    pub fn is_worth_hashing(&self) -> bool {
        self.written_since_hash.is_none_or(|written| self.unhashed() <= written.saturating_mul(4))
    }

    /// Finishes the hash of the bytes so far.
    pub fn verify(&mut self) -> Result<Verified<'_>> {
        crate::wait::assert_allowed();
        if let Some(trailing) = self.trailing.take() {
            self.hasher = trailing.finish();
        }
        if self.hasher.len() < self.size {
            failpoint::reach("staged-rehash");
            let (mut hasher, size) = (self.hasher.clone(), self.size);
            self.attempt("read", |file| hasher.catch_up(file, size))?;
            (self.hasher, self.written_since_hash) = (hasher, Some(0));
        }
        let blob = self.hasher.blob();
        if blob.size != self.size {
            return Err(err!(Io, "the staged file {:?} was cut short; write it again", self.name));
        }
        self.digest = Some(blob.digest);
        Ok(Verified { staged: self, blob })
    }

    /// Puts the bytes on disk, if the settings ask for that.
    pub(super) fn sync(&mut self) -> Result<()> {
        if self.state == State::Dirty && self.store.config().sync {
            let synced = self.store.clone().syncs.sync(|| self.attempt("sync", File::sync_all));
            self.note_sync(synced.is_ok());
            synced?;
        }
        self.check_unpoisoned()
    }

    pub(super) fn check_unpoisoned(&self) -> Result<()> {
        match self.state {
            State::Poisoned | State::InstalledUnsynced => {
                Err(err!(Io, "the disk failed to take a staged file; write it again"))
            }
            _ => Ok(()),
        }
    }

    /// Takes note that a sync which publishing relies on has failed.
    pub(super) fn poison(&mut self) {
        self.state = if self.is_installed() { State::InstalledUnsynced } else { State::Poisoned };
    }

    /// Takes note of a sync that covered this file.
    pub(super) fn note_sync(&mut self, succeeded: bool) {
        if self.state == State::Dirty {
            self.state = if succeeded { State::Synced } else { State::Poisoned };
        }
    }

    pub(super) fn is_ready_to_install(&self) -> bool {
        self.state == State::Synced || self.state == State::Dirty && !self.store.config().sync
    }

    /// Renames the file to `name` in an area, as just used. From here on it counts there.
    pub(super) fn install(&mut self, area: &mut Edit<'_>, name: &OsStr) -> Result<Meta> {
        if let size @ LARGE.. = self.size {
            // XFS allocates ahead of a growing file, which would count as usage.
            self.attempt("finish", |file| file.set_len(size))?;
        }
        let staging = self.store.staging_dir()?;
        staging.set_used(&self.name, clock::now())?;
        let gone = || err!(Io, "the staged file {:?} is gone; write it again", self.name);
        let meta = staging.stat(&self.name)?.filter(Meta::is_file).ok_or_else(gone)?;
        area.insert(name, |dir| staging.rename(self.name.as_ref(), dir, name).map(|()| meta))?;
        self.state = State::Installed;
        self.file = None;
        self.store.unreserve(std::mem::take(&mut self.reserved));
        Ok(meta)
    }

    fn is_installed(&self) -> bool {
        matches!(self.state, State::Installed | State::InstalledUnsynced)
    }
}

impl Drop for Staged {
    fn drop(&mut self) {
        if !self.is_installed() {
            // The last close frees the blocks, which takes long enough to hold up a directory.
            let large = (self.size > HUGE).then(|| self.file().ok()).flatten();
            let removed = self.store.staging_dir().and_then(|staging| staging.remove(&self.name));
            if let Err(error) = removed {
                log::warn!("{error}");
            }
            self.store.unreserve(self.reserved);
            self.file = None;
            if let Some(file) = large {
                let _ = thread::Builder::new().name("closer".into()).spawn(move || drop(file));
            }
        }
    }
}
