//! The one way for bytes out of the cache: held, verified, fetched if need be, and counted.

use std::fs::File;

use serde::{Deserialize, Serialize};

use super::write::Published;
use super::{Cache, Hold, Size};
use crate::digest::{Blob, Digest};
use crate::error::{Error, Result, err};
use crate::policy::Policy;
use crate::store::{
    self, Counter, Domain, FileId, LockKey, MAPPABLE_SIZE, RemoteItem, StoredFile, Verify,
};

/// An object that is held. It gives no byte that has not been verified.
pub(crate) struct Reader {
    cache: Cache,
    pub blob: Blob,
    /// The copy that was verified when it was opened, if one was.
    pub copy: Option<FileId>,
    /// Without it, each read opens a verified copy.
    file: Option<StoredFile>,
    /// Last, so that a remover who gets past it finds the file closed.
    hold: store::Hold,
}

/// What another worker needs to go on with a reader.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct ReaderRecord {
    blob: Blob,
    copy: Option<FileId>,
    /// Spares a large object from being hashed again in the middle of a read.
    verified: Option<FileId>,
}

impl Cache {
    /// `None` is a miss, and is not counted.
    pub(crate) fn open_object(
        &self,
        policy: Policy,
        digest: Digest,
        size: Size,
        verify: Verify,
    ) -> Result<Option<Reader>> {
        let expected =
            if let Size::Seen(size) | Size::AtMost(size) = size { Some(size) } else { None };
        let blob = Blob { digest, size: expected.unwrap_or(0) };
        let mut reader =
            self.reader(Published { blob, hold: self.store.locks.hold_object(digest)? });
        // The usual case, a small object that was verified before, takes one `stat` and no descriptor.
        let is_small = (1..MAPPABLE_SIZE).contains(&blob.size);
        match if is_small { self.store.stat_object(digest)? } else { None } {
            _ if digest == Digest::EMPTY => {}
            Some(meta)
                if meta.size == blob.size && self.store.is_trusted(digest, &meta, verify) =>
            {
                reader.copy = Some(meta.id);
            }
            _ => {
                let Some(file) = self.valid_copy(policy, digest, size, verify)? else {
                    return Ok(None);
                };
                (reader.blob, reader.copy, reader.file) =
                    (file.blob(), Some(file.meta.id), Some(file));
            }
        }
        if expected.is_none_or(|size| size == reader.blob.size) {
            reader.count_use();
        }
        Ok(Some(reader))
    }

    /// The local copy, or one that is fetched in place of an absent or damaged one. The caller holds the object.
    pub(super) fn valid_copy(
        &self,
        policy: Policy,
        digest: Digest,
        size: Size,
        verify: Verify,
    ) -> Result<Option<StoredFile>> {
        if let Some(file) = self.store.open_valid(digest, verify)? {
            return Ok(Some(file));
        }
        if self.would_ask(policy, RemoteItem::Object(digest)) {
            self.fetch(policy, digest, size)?;
        }
        // Also without a remote: a damaged copy may just have been replaced by a valid one.
        self.store.open_valid(digest, verify)
    }

    /// Holds an object, and leaves verifying and fetching it to the first read, and counting to the caller.
    pub(crate) fn open_lazily(&self, policy: Policy, digest: Digest) -> Result<Option<Reader>> {
        let hold = self.store.locks.hold_object(digest)?;
        Ok(self.find(policy, digest)?.map(|blob| self.reader(Published { blob, hold })))
    }

    pub(crate) fn reader(&self, Published { blob, hold }: Published) -> Reader {
        Reader { cache: self.clone(), blob, copy: None, file: None, hold }
    }

    /// The object must have been held when the worker before this one ended.
    pub(crate) fn resume_reader(
        &self,
        ReaderRecord { blob, copy, verified }: ReaderRecord,
    ) -> Reader {
        verified.inspect(|&copy| self.store.trust(blob.digest, copy));
        let hold = self.store.locks.resume_hold(LockKey::of(Domain::Object, blob.digest));
        Reader { copy, ..self.reader(Published { blob, hold }) }
    }

    /// Opens a member of a tree that is held.
    pub(crate) fn open_member(&self, tree: &Hold, blob: Blob) -> Result<Reader> {
        let open = || {
            let reader = self.open_object(
                Policy::LOCAL,
                blob.digest,
                Size::AtMost(blob.size),
                Verify::AsSet,
            )?;
            Ok(reader.filter(|reader| reader.blob == blob))
        };
        self.with_member(tree, blob, open).inspect(|_| self.store.count(Counter::TreeReads, 1))
    }

    /// Reads from a member of a tree that is held. Its use is recorded with the whole tree's.
    pub(crate) fn read_member(
        &self,
        tree: &Hold,
        blob: Blob,
        offset: u64,
        len: usize,
    ) -> Result<Vec<u8>> {
        let is_small_start = offset == 0 && blob.size < MAPPABLE_SIZE;
        let mut bytes =
            match is_small_start.then(|| self.trees.read_ahead.arrive_at(blob)).flatten() {
                Some(bytes) => bytes,
                None => {
                    self.with_member(tree, blob, || self.read_at(Policy::LOCAL, blob, offset, len))?
                }
            };
        bytes.truncate(len);
        if offset == 0 {
            self.count_hit(blob);
            self.store.count(Counter::TreeReads, 1);
        }
        Ok(bytes)
    }

    /// What `read` gives, after fetching the member if it finds none.
    fn with_member<T>(
        &self,
        tree: &Hold,
        blob: Blob,
        read: impl Fn() -> Result<Option<T>>,
    ) -> Result<T> {
        if let Some(found) = read()? {
            return Ok(found);
        }
        let _blocking = self.wait_for_remote_or_disk(Policy::MOUNT)?;
        match self.fetch_files(Policy::COMMAND, tree.id().digest(), &[blob], true, &()) {
            Err(error) if !error.is_absence() => Err(error),
            _ => read()?
                .ok_or_else(|| lost(blob))
                .inspect(|_| self.store.count(Counter::TreeFetches, 1)),
        }
    }

    /// `None` if there is no valid copy of that size.
    pub(super) fn read_at(
        &self,
        policy: Policy,
        blob: Blob,
        offset: u64,
        len: usize,
    ) -> Result<Option<Vec<u8>>> {
        if offset >= blob.size {
            return Ok(Some(Vec::new()));
        }
        let is_whole = offset == 0 && blob.size <= len as u64 && blob.size < MAPPABLE_SIZE;
        if is_whole && let Some(bytes) = self.store.read_valid(blob, Verify::AsSet)? {
            return Ok(Some(bytes));
        }
        let file = self.valid_copy(policy, blob.digest, Size::AtMost(blob.size), Verify::AsSet)?;
        file.filter(|file| file.blob() == blob).map(|file| file.read(offset, len)).transpose()
    }

    /// Whether the object can be read, as far as that shows without fetching it.
    pub(crate) fn is_readable(&self, policy: Policy, digest: Digest) -> Result<bool> {
        Ok(match self.store.stat_object(digest)? {
            Some(meta) if self.store.is_trusted(digest, &meta, Verify::AsSet) => true,
            Some(_) => {
                self.store.open_valid(digest, Verify::AsSet)?.is_some()
                    || self.find(policy, digest)?.is_some()
            }
            // With a remote, the caller has just found it there.
            None => digest == Digest::EMPTY || self.would_ask(policy, RemoteItem::Object(digest)),
        })
    }

    pub(super) fn count_hit(&self, blob: Blob) {
        self.store.count(Counter::Hits, 1);
        self.store.count(Counter::HitBytes, blob.size);
        if self.upstream.unread.forget(blob.digest) {
            self.store.count(Counter::DownloadedHits, 1);
        }
    }

    pub(crate) fn count_miss(&self) {
        self.store.count(Counter::Misses, 1);
    }
}

/// The error for something that has to exist. A miss would be a wrong answer: a compiler would go on
/// to the next directory of its search path.
pub(super) fn lost(Blob { digest, size }: Blob) -> Error {
    err!(Io, "{digest} is in use, but is damaged, gone or not {size} bytes long; publish it again")
}

impl Reader {
    pub fn record(&self) -> ReaderRecord {
        let verified = self.is_mappable().then(|| self.cache.store.checked_copy(self.blob.digest));
        ReaderRecord { blob: self.blob, copy: self.copy, verified: verified.flatten() }
    }

    /// Up to `len` bytes at `offset`.
    pub fn read(&self, offset: u64, len: usize) -> Result<Vec<u8>> {
        self.file
            .as_ref()
            .map_or_else(|| self.read_anew(offset, len), |file| file.read(offset, len))
    }

    fn read_anew(&self, offset: u64, len: usize) -> Result<Vec<u8>> {
        self.cache.read_at(Policy::COMMAND, self.blob, offset, len)?.ok_or_else(|| lost(self.blob))
    }

    /// All of a small object. That is cheap to hash again, which finds damage done since it was verified.
    pub fn read_all(&self) -> Result<Vec<u8>> {
        let bytes = self.read(0, self.blob.size as usize)?;
        match self.cache.store.confirm(self.blob.digest, &bytes) {
            true => Ok(bytes),
            false => self.read_anew(0, bytes.len()),
        }
    }

    /// The verified file, if that is open.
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

    /// Lets `status` name the process that a mount holds this for.
    pub fn name_opener(&self, thread: u32) -> Option<store::Opener> {
        self.hold.name_opener(thread)
    }

    pub fn count_use(&self) {
        self.record_use();
        self.cache.count_hit(self.blob);
    }

    pub fn record_use(&self) {
        self.cache.store.record_use(self.blob.digest);
    }
}
