//! Taking in many objects at once, for `put`.

use std::io::Read;

use parking_lot::Mutex;

use super::Cache;
use crate::digest::{Blob, CHUNK, Digest};
use crate::error::{Context, Error, ErrorKind, Result};
use crate::store::{Batch, Claim, Origin, Staged};
use crate::transfer::Sink;

const MOST_OBJECTS: usize = 1024;
const MOST_BYTES: u64 = 64 << 20;

pub(crate) struct Import {
    cache: Cache,
    uid: u32,
    pending: Mutex<Batch>,
    most_objects: usize,
    most_bytes: u64,
    /// Protects all that was committed, if it is to stay together as a tree.
    claim: Option<Mutex<Claim>>,
    /// The last commit, for the sake of its holds. Or why a commit failed: it had other callers'
    /// objects in it too, so the last one must not report success.
    committed: Mutex<Result<Batch, (ErrorKind, String)>>,
}

impl Cache {
    /// An import for `uid`. With `keep_all`, nothing that it takes is evicted before it is dropped.
    pub(crate) fn import(&self, uid: u32, keep_all: bool) -> Result<Import> {
        // Staged files cannot be evicted, so a batch takes only a small part of a small cache.
        let space = self.store.limits.space()?;
        let most_bytes = MOST_BYTES.min(space.capacity() / 32);
        let most_objects = match space.inodes {
            // The filesystem makes inodes as it goes.
            0 => MOST_OBJECTS,
            inodes => MOST_OBJECTS.min((inodes / 32) as usize),
        };
        let claim =
            keep_all.then(|| self.with_room(0, || self.store.claims.begin())).transpose()?;
        let (pending, committed) = (Mutex::default(), Mutex::new(Ok(Batch::default())));
        Ok(Import {
            cache: self.clone(),
            uid,
            pending,
            most_objects,
            most_bytes,
            claim: claim.map(Mutex::new),
            committed,
        })
    }
}

impl Import {
    /// Takes a file that is staged already.
    pub fn adopt(
        &self,
        mut staged: Staged,
        origin: Origin,
        expected: Option<Digest>,
    ) -> Result<Blob> {
        let offered = staged.verify()?.blob();
        if let Some(expected) = expected {
            staged
                .verify_as(expected)
                .inspect_err(|_| self.cache.reject(expected, offered, Some(self.uid)))?;
        }
        self.push(Batch::of_staged(&self.cache.store.publisher, staged, origin)?)?;
        Ok(offered)
    }

    fn push(&self, one: Batch) -> Result<()> {
        let mut pending = self.pending.lock();
        pending.append(one);
        if pending.len() < self.most_objects && pending.bytes() < self.most_bytes {
            return Ok(());
        }
        let full = std::mem::take(&mut *pending);
        drop(pending);
        self.publish(full)
    }

    fn publish(&self, mut batch: Batch) -> Result<()> {
        let cache = &self.cache;
        let outcome = cache.with_room(0, || {
            self.claim.iter().try_for_each(|claim| claim.lock().extend(batch.digests()))?;
            batch.commit(&cache.store.publisher)
        });
        let mut committed = self.committed.lock();
        match &outcome {
            Ok(()) if committed.is_ok() && batch.len() > 0 => *committed = Ok(batch.keep_last()),
            Ok(()) => {}
            Err(error) => *committed = Err((error.kind(), error.to_string())),
        }
        outcome
    }

    /// Frees what this import itself takes up, if `stage` finds no room.
    fn staging<T>(&self, mut stage: impl FnMut() -> Result<T>) -> Result<T> {
        match stage() {
            Err(error) if error.kind() == ErrorKind::Full && self.claim.is_none() => {
                self.commit()?;
                let _ = self.committed.lock().as_mut().map(std::mem::take);
                stage()
            }
            outcome => outcome,
        }
    }
}

impl Sink for Import {
    fn reuse(&self, digest: Digest, origin: Origin) -> Result<bool> {
        let stored = Batch::of_stored(&self.cache.store.publisher, digest, origin)?;
        stored.map_or(Ok(false), |one| self.push(one).map(|()| true))
    }

    fn add(
        &self,
        content: &mut dyn Read,
        size: Option<u64>,
        origin: Origin,
        expected: Option<Digest>,
    ) -> Result<Blob> {
        let mut staged = self.staging(|| self.cache.stage(size))?;
        let mut buffer = vec![0; size.map_or(CHUNK, |size| (size as usize).clamp(1, CHUNK))];
        loop {
            let read = content.read(&mut buffer).cannot(|| "read it")?;
            if read == 0 {
                return self.adopt(staged, origin, expected);
            }
            let end = staged.size();
            self.staging(|| self.cache.write_at(&mut staged, end, &buffer[..read]))?;
        }
    }

    fn has_room(&self, size: u64) -> bool {
        // What can never fit is refused sooner by trying to stage it.
        self.cache
            .store
            .limits
            .space()
            .is_ok_and(|space| space.shortfall(size) == 0 || size > space.capacity())
    }

    fn commit(&self) -> Result<()> {
        let pending = std::mem::take(&mut *self.pending.lock());
        self.publish(pending)?;
        match &*self.committed.lock() {
            Ok(_) => Ok(()),
            Err((kind, message)) => Err(Error::new(*kind, message.clone())),
        }
    }
}
