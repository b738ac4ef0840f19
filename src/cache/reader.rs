//! The one way for bytes out of the cache: held, checked, fetched if need be, and counted.

use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use derive_new::new;
use serde::{Deserialize, Serialize};

use super::Hold;
use super::checks::{Checks, Rigour};
use super::fetch::Fetcher;
use super::read_ahead::ReadAhead;
use super::unpacking::Unpacker;
use super::upstream::Upstream;
use super::writer::Published;
use crate::digest::{Blob, Digest};
use crate::error::{Result, err};
use crate::namespace::Format;
use crate::parallel;
use crate::store::{
    self, Counter, Counters, Domain, FileId, LockKey, Locks, MAPPABLE_SIZE, Objects, RemoteItem,
    StoredFile, Uses,
};
use crate::wait::Budget;

#[derive(new)]
#[new(visibility = "pub(super)")]
pub(crate) struct Readers {
    locks: Arc<Locks>,
    objects: Arc<Objects>,
    uses: Arc<Uses>,
    counters: Arc<Counters>,
    upstream: Arc<Upstream>,
    checks: Arc<Checks>,
    fetcher: Arc<Fetcher>,
    unpacker: Arc<Unpacker>,
    read_ahead: Arc<ReadAhead>,
}

/// An object that is held. It gives no byte that has not been checked.
pub(crate) struct Reader {
    readers: Arc<Readers>,
    pub blob: Blob,
    /// The copy that was checked when it was opened, if one was.
    pub copy: Option<FileId>,
    /// Without it, each read opens a checked copy.
    file: Option<StoredFile>,
    /// Last, so that a remover who gets past it finds the file closed.
    _hold: store::Hold,
}

/// What another worker needs to go on with a reader.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct ReaderRecord {
    blob: Blob,
    copy: Option<FileId>,
    /// Spares a large object from being hashed again in the middle of a read.
    checked: Option<FileId>,
}

impl Readers {
    /// The object must have been held when the worker before this one ended.
    pub fn resume(self: &Arc<Self>, ReaderRecord { blob, copy, checked }: ReaderRecord) -> Reader {
        checked.inspect(|&copy| self.checks.trust(blob.digest, copy));
        let hold = self.locks.resume_hold(LockKey::of(Domain::Object, blob.digest));
        Reader { copy, ..self.reopen(Published { blob, hold }) }
    }

    /// Opens an object, which is thought to have `size` bytes. `None` is a miss, and is not counted.
    pub fn open(
        self: &Arc<Self>,
        budget: Budget,
        digest: Digest,
        size: Option<u64>,
        rigour: Rigour,
    ) -> Result<Option<Reader>> {
        self.open_within(budget, digest, size, None, rigour)
    }

    /// As [`Self::open`], where a tree or a name gives the size, which then bounds a download.
    pub fn open_blob(self: &Arc<Self>, budget: Budget, blob: Blob) -> Result<Option<Reader>> {
        self.open_within(budget, blob.digest, Some(blob.size), Some(blob.size), Rigour::AsSet)
    }

    fn open_within(
        self: &Arc<Self>,
        budget: Budget,
        digest: Digest,
        size: Option<u64>,
        limit: Option<u64>,
        rigour: Rigour,
    ) -> Result<Option<Reader>> {
        let mut reader = self.reopen(Published {
            blob: Blob { digest, size: size.unwrap_or(0) },
            hold: self.locks.hold_object(budget, digest)?,
        });
        // The usual case, a small object that was checked before, takes one `stat` and no descriptor.
        let stored = match size {
            Some(1..MAPPABLE_SIZE) => self.objects.stat(digest)?,
            _ => None,
        };
        match stored {
            _ if digest == Digest::EMPTY => {}
            Some(meta)
                if Some(meta.size) == size && self.checks.is_trusted(digest, &meta, rigour) =>
            {
                reader.copy = Some(meta.id);
            }
            _ => {
                let Some(file) = self.sound_file(budget, digest, limit, rigour)? else {
                    return Ok(None);
                };
                (reader.blob, reader.copy, reader.file) =
                    (file.blob(), Some(file.meta.id), Some(file));
            }
        }
        if size.is_none_or(|size| size == reader.blob.size) {
            reader.count_use();
        }
        Ok(Some(reader))
    }

    /// Holds an object, and leaves checking and fetching it to the first read, and counting to the caller.
    pub fn open_later(self: &Arc<Self>, budget: Budget, digest: Digest) -> Result<Option<Reader>> {
        let hold = self.locks.hold_object(budget, digest)?;
        Ok(self.fetcher.blob(budget, digest)?.map(|blob| self.reopen(Published { blob, hold })))
    }

    pub fn reopen(self: &Arc<Self>, Published { blob, hold }: Published) -> Reader {
        Reader { readers: self.clone(), blob, copy: None, file: None, _hold: hold }
    }

    /// Opens a member of a tree that is held.
    pub fn open_member(
        self: &Arc<Self>,
        budget: Budget,
        tree: &Hold,
        blob: Blob,
    ) -> Result<Reader> {
        let open = |budget| self.open_blob(budget, blob);
        let reader = match open(budget.locally())? {
            None if self.fetch_with_neighbours(budget, tree, blob)? => open(budget.afresh())?,
            reader => reader,
        };
        reader.filter(|reader| reader.blob == blob).ok_or_else(|| lost(blob))
    }

    /// False if there is no remote.
    fn fetch_with_neighbours(&self, budget: Budget, tree: &Hold, member: Blob) -> Result<bool> {
        if self.upstream.is_set() {
            self.unpacker.fetch_around(budget.remote()?, tree.id().digest(), member.digest)?;
        }
        Ok(self.upstream.is_set())
    }

    /// Reads from a member of a tree that is held. Its use is recorded with the whole tree's.
    pub fn read_member(
        &self,
        budget: Budget,
        tree: &Hold,
        blob: Blob,
        offset: u64,
        len: usize,
    ) -> Result<Vec<u8>> {
        if offset == 0
            && blob.size < MAPPABLE_SIZE
            && let Some(mut bytes) = self.read_ahead.arrive_at(blob)
        {
            bytes.truncate(len);
            self.count_hit(blob);
            return Ok(bytes);
        }
        // Only a request that has found the member absent gets this budget.
        if budget.remote().is_ok() && self.objects.stat(blob.digest)?.is_none() {
            self.fetch_with_neighbours(budget, tree, blob)?;
        }
        let bytes = self.read(budget, blob, offset, len)?;
        if offset == 0 {
            self.count_hit(blob);
        }
        Ok(bytes)
    }

    /// Whether the object can be read, as far as that shows without fetching it.
    pub fn is_sound(&self, budget: Budget, digest: Digest) -> Result<bool> {
        Ok(match self.objects.stat(digest)? {
            Some(meta) if self.checks.is_trusted(digest, &meta, Rigour::AsSet) => true,
            Some(_) => {
                self.checks.sound_file(budget, digest, Rigour::AsSet)?.is_some()
                    || self.fetcher.size(budget, digest)?.is_some()
            }
            // With a remote, the caller has just found it there.
            None => {
                digest == Digest::EMPTY
                    || self.upstream.would_ask(budget, RemoteItem::Object(digest))
            }
        })
    }

    /// Whether every blob that the name's `content` mentions is sound here, or on the remote. If so, each counts
    /// as used: Bazel takes a hit without its outputs, and fails the build if one is gone when it needs it.
    pub fn renew_outputs(&self, budget: Budget, format: &Format, content: Digest) -> Result<bool> {
        let read = |digest: Digest, budget: Budget| match digest {
            Digest::EMPTY => Ok(Some(Vec::new())),
            _ if self.fetcher.size(budget, digest)?.is_none_or(|size| size > format.longest) => {
                Ok(None)
            }
            _ => {
                let file = self.sound_file(budget, digest, Some(format.longest), Rigour::AsSet)?;
                file.map(|file| file.read(0, usize::MAX)).transpose()
            }
        };
        let Some(content) = read(content, budget.locally())? else { return Ok(false) };
        let (mut outputs, lists) = (format.mentions)(&content);
        for &list in &lists {
            let Some(list) = read(list, budget)? else { return Ok(false) };
            outputs.append(&mut (format.listed)(&list));
        }
        let mut absent = Vec::new();
        for digest in outputs.into_iter().chain(lists) {
            // A remover that is past its look at the last use ends first, and a later one sees this use.
            let _hold = self.locks.hold_object(budget, digest)?;
            self.uses.record(digest);
            if !self.is_sound(budget.locally(), digest)? {
                absent.push(digest);
            }
        }
        let are_all_found = AtomicBool::new(true);
        let threads = if absent.is_empty() || !self.upstream.is_set() {
            1
        } else {
            budget.remote().map(|_| self.upstream.width())?
        };
        parallel::for_each(threads, absent, |digest| {
            if are_all_found.load(Ordering::Relaxed) && self.fetcher.size(budget, digest)?.is_none()
            {
                are_all_found.store(false, Ordering::Relaxed);
            }
            Ok(())
        })?;
        Ok(are_all_found.into_inner())
    }

    fn read(&self, budget: Budget, blob: Blob, offset: u64, len: usize) -> Result<Vec<u8>> {
        if offset >= blob.size {
            return Ok(Vec::new());
        }
        if offset == 0
            && blob.size <= len as u64
            && blob.size < MAPPABLE_SIZE
            && let Some(bytes) = self.checks.small_and_sound(blob)?
        {
            return Ok(bytes);
        }
        let file = self.sound_file(budget.afresh(), blob.digest, Some(blob.size), Rigour::AsSet)?;
        file.filter(|file| file.blob() == blob).ok_or_else(|| lost(blob))?.read(offset, len)
    }

    fn sound_file(
        &self,
        budget: Budget,
        digest: Digest,
        size: Option<u64>,
        rigour: Rigour,
    ) -> Result<Option<StoredFile>> {
        if let Some(file) = self.checks.sound_file(budget, digest, rigour)? {
            return Ok(Some(file));
        }
        if self.upstream.would_ask(budget, RemoteItem::Object(digest)) {
            self.fetcher.fetch(budget.remote()?, digest, size)?;
        }
        // Also without a remote: a damaged copy may just have been replaced by a sound one.
        self.checks.sound_file(budget, digest, rigour)
    }

    fn count_hit(&self, blob: Blob) {
        self.counters.add(Counter::Hits, 1);
        self.counters.add(Counter::HitBytes, blob.size);
        if self.fetcher.take_download(blob.digest) {
            self.counters.add(Counter::DownloadedHits, 1);
        }
    }
}

/// The error for something that has to exist. A miss would be a wrong answer: a compiler would go on
/// to the next directory of its search path.
pub(super) fn lost(Blob { digest, size }: Blob) -> crate::Error {
    err!(Io, "{digest} is in use, but is damaged, gone or not {size} bytes long; publish it again")
}

impl Reader {
    pub fn record(&self) -> ReaderRecord {
        let checked =
            self.is_mappable().then(|| self.readers.checks.checked_copy(self.blob.digest));
        ReaderRecord { blob: self.blob, copy: self.copy, checked: checked.flatten() }
    }

    /// Up to `len` bytes at `offset`.
    pub fn read(&self, budget: Budget, offset: u64, len: usize) -> Result<Vec<u8>> {
        match &self.file {
            Some(file) => file.read(offset, len),
            None => self.readers.read(budget, self.blob, offset, len),
        }
    }

    /// All of a small object. That is cheap to hash again, which finds damage done since it was checked.
    pub fn read_all(&self, budget: Budget) -> Result<Vec<u8>> {
        let bytes = self.read(budget, 0, self.blob.size as usize)?;
        match self.readers.checks.confirm(self.blob.digest, &bytes) {
            true => Ok(bytes),
            false => self.readers.read(budget, self.blob, 0, bytes.len()),
        }
    }

    /// The checked file, if that is open.
    pub fn file(&self) -> Option<&File> {
        self.file.as_ref().map(|stored| &stored.file)
    }

    /// Whether the kernel may be given the file. Removers look for mappings of only such objects.
    pub fn is_mappable(&self) -> bool {
        self.blob.size >= MAPPABLE_SIZE
    }

    /// Closes the descriptor. Each read then opens one of its own.
    pub fn park(&mut self) {
        self.file = None;
    }

    /// Lets `status` name the process that a door holds this for.
    pub fn name_opener(&self, thread: u32) -> Option<store::Opener> {
        self._hold.name_opener(thread)
    }

    pub fn count_use(&self) {
        self.record_use();
        self.readers.count_hit(self.blob);
    }

    pub fn record_use(&self) {
        self.readers.uses.record(self.blob.digest);
    }
}
