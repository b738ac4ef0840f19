//! Taking in many objects at once, for `put`.

use std::io::{self, Read};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::write::Writer;
use super::{Cache, Caller};
use crate::digest::{Blob, CHUNK, Digest};
use crate::error::{Context, ErrorKind, ErrorRecord, Result};
use crate::files::Sink;
use crate::store::{Batch, BatchRecord, Origin, TempRoot};

const MAX_OBJECTS: usize = 1024;
const MAX_BYTES: u64 = 64 << 20;

pub(crate) struct Import {
    cache: Cache,
    /// `None` is the remote.
    caller: Option<Caller>,
    pending: Mutex<Batch>,
    max_objects: usize,
    max_bytes: u64,
    /// Protects all that was committed, if it is to stay together as a tree.
    temp_root: Option<Mutex<TempRoot>>,
    /// The last commit, for the sake of its holds. Or why a commit failed: it had other callers'
    /// objects in it too, so the last one must not report success.
    committed: Mutex<Result<Batch>>,
}

/// What another worker needs to go on with an import.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct ImportRecord {
    caller: Option<Caller>,
    pending: BatchRecord,
    temp_root: Option<u64>,
    committed: Result<BatchRecord, ErrorRecord>,
}

impl Cache {
    pub(crate) fn resume_import(&self, record: ImportRecord) -> Result<Import> {
        let batch = |record| Batch::resume(record, &self.store);
        Ok(Import {
            pending: batch(record.pending)?.into(),
            temp_root: record
                .temp_root
                .map(|number| self.store.resume_temp_root(number).map(Mutex::new))
                .transpose()?,
            committed: record.committed.map_err(ErrorRecord::into_error).and_then(batch).into(),
            ..self.import(record.caller, false)?
        })
    }

    /// With `keep_all`, nothing that it takes is evicted before it is dropped.
    pub(crate) fn import(&self, caller: Option<Caller>, keep_all: bool) -> Result<Import> {
        // Staged files cannot be evicted, so a batch takes only a small part of a small cache.
        let space = self.store.space()?;
        let max_bytes = MAX_BYTES.min(space.capacity() / 32);
        let max_objects = match space.inodes {
            // The filesystem makes inodes as it goes.
            0 => MAX_OBJECTS,
            inodes => MAX_OBJECTS.min((inodes / 32) as usize),
        };
        let temp_root =
            keep_all.then(|| self.with_space(0, || self.store.begin_temp_root())).transpose()?;
        let (pending, committed) = (Mutex::default(), Mutex::new(Ok(Batch::default())));
        Ok(Import {
            cache: self.clone(),
            caller,
            pending,
            max_objects,
            max_bytes,
            temp_root: temp_root.map(Mutex::new),
            committed,
        })
    }
}

impl Import {
    /// No other call on it may be under way.
    pub fn record(&self) -> ImportRecord {
        ImportRecord {
            caller: self.caller,
            pending: self.pending.lock().record(),
            temp_root: self.temp_root.as_ref().map(|temp_root| temp_root.lock().number()),
            committed: self
                .committed
                .lock()
                .as_ref()
                .map(Batch::record)
                .map_err(|it| it.clone().into()),
        }
    }

    /// Takes all that `writer` has.
    pub fn adopt(&self, writer: Writer, origin: Origin, expected: Option<Digest>) -> Result<Blob> {
        self.cache.check_backlog(origin)?;
        let (blob, one) = writer.into_batch(expected, origin)?;
        self.push(one).map(|()| blob)
    }

    fn push(&self, one: Batch) -> Result<()> {
        let mut pending = self.pending.lock();
        pending.append(one);
        if pending.len() < self.max_objects && pending.bytes() < self.max_bytes {
            return Ok(());
        }
        let full = std::mem::take(&mut *pending);
        drop(pending);
        self.publish(full)
    }

    fn publish(&self, mut batch: Batch) -> Result<()> {
        let outcome = self.cache.with_space(0, || {
            self.temp_root
                .iter()
                .try_for_each(|temp_root| temp_root.lock().extend(batch.digests()))?;
            batch.commit(&self.cache.store)
        });
        let mut committed = self.committed.lock();
        match &outcome {
            Ok(()) if committed.is_ok() && batch.len() > 0 => *committed = Ok(batch.keep_last()),
            Ok(()) => {}
            Err(error) => *committed = Err(error.clone()),
        }
        outcome
    }

    /// Frees what this import itself takes up, if `write` finds no space.
    fn writing(
        &self,
        writer: &mut Writer,
        write: impl Fn(&mut Writer) -> Result<()>,
    ) -> Result<()> {
        match write(writer) {
            Err(error) if error.kind() == ErrorKind::Full && self.temp_root.is_none() => {
                self.commit()?;
                let _ = self.committed.lock().as_mut().map(std::mem::take);
                writer.forget_failure();
                write(writer)
            }
            outcome => outcome,
        }
    }
}

impl Sink for Import {
    fn reuse(&self, digest: Digest, origin: Origin) -> Result<bool> {
        if self.pending.lock().has(digest, origin) {
            return Ok(true);
        }
        let stored = Batch::of_stored(
            &self.cache.store,
            digest,
            origin,
            self.caller.and_then(Caller::user),
        )?;
        stored.map_or(Ok(false), |one| self.push(one).map(|()| true))
    }

    fn add(
        &self,
        content: &mut dyn Read,
        size: Option<u64>,
        origin: Origin,
        expected: Option<Digest>,
    ) -> Result<Blob> {
        self.cache.check_backlog(origin)?;
        let mut writer = self.cache.writer(self.caller);
        self.writing(&mut writer, |writer| writer.expect(size))?;
        let mut buffer = vec![0; size.map_or(CHUNK, |size| (size as usize).clamp(1, CHUNK))];
        loop {
            match content.read(&mut buffer) {
                Ok(0) => return self.adopt(writer, origin, expected),
                Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
                read => {
                    let bytes = &buffer[..read.cannot(|| "read it")?];
                    self.writing(&mut writer, |writer| writer.append(bytes))?;
                }
            }
        }
    }

    fn has_space(&self, size: u64) -> bool {
        // What can never fit is refused sooner by trying to stage it.
        self.cache
            .store
            .space()
            .is_ok_and(|space| space.shortfall(size) == 0 || size > space.capacity())
    }

    fn make_space(&self, size: u64) -> Result<()> {
        // What is pending may be in the store already, and must be protected first.
        self.commit()?;
        self.cache.writer(self.caller).reserve(size)
    }

    fn commit(&self) -> Result<()> {
        let pending = std::mem::take(&mut *self.pending.lock());
        self.publish(pending)?;
        self.committed.lock().as_ref().map(drop).map_err(Clone::clone)
    }
}
