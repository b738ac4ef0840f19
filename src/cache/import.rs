//! Taking in many objects at once, for `put`.

use std::io::{self, Read};
use std::sync::{Arc, OnceLock};

use derive_new::new;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::Caller;
use super::room::Room;
use super::writer::{Writer, Writers};
use crate::digest::{Blob, CHUNK, Digest};
use crate::error::{Context, ErrorKind, ErrorRecord, Result};
use crate::store::{Batch, BatchRecord, Claim, Claims, Limits, Origin, Publisher, Staging};
use crate::transfer::Sink;
use crate::wait::Wait;

const MOST_OBJECTS: usize = 1024;
const MOST_BYTES: u64 = 64 << 20;

#[derive(new)]
#[new(visibility = "pub(super)")]
pub(crate) struct Imports {
    limits: Arc<Limits>,
    staging: Arc<Staging>,
    publisher: Arc<Publisher>,
    claims: Arc<Claims>,
    room: Arc<Room>,
    writers: Arc<Writers>,
}

pub(crate) struct Import {
    imports: Arc<Imports>,
    wait: Wait,
    /// `None` is the remote.
    caller: Option<Caller>,
    pending: Mutex<Batch>,
    /// The latest message. If no other follows before the commit, it is the root.
    last_message: Mutex<Option<Batch>>,
    most_objects: usize,
    most_bytes: u64,
    /// Protects all that was committed, if it is to stay together as a tree.
    claim: Option<Mutex<Claim>>,
    /// Whether the uploads that were waiting before it began leave it room. Its own do not count, since
    /// nothing may send them before it ends.
    backlog: OnceLock<Result<()>>,
    /// The last commit, for the sake of its holds. Or why a commit failed: it had other callers'
    /// objects in it too, so the last one must not report success.
    committed: Mutex<Result<Batch>>,
}

/// What another worker needs to go on with an import.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct ImportRecord {
    caller: Option<Caller>,
    pending: BatchRecord,
    last_message: Option<BatchRecord>,
    claim: Option<u64>,
    committed: Result<BatchRecord, ErrorRecord>,
}

impl Imports {
    pub fn resume(self: &Arc<Self>, wait: Wait, record: ImportRecord) -> Result<Import> {
        let batch = |record| Batch::resume(record, &self.publisher, &self.staging);
        Ok(Import {
            pending: batch(record.pending)?.into(),
            last_message: record.last_message.map(batch).transpose()?.into(),
            claim: record
                .claim
                .map(|number| self.claims.resume(number).map(Mutex::new))
                .transpose()?,
            committed: record.committed.map_err(ErrorRecord::into_error).and_then(batch).into(),
            backlog: Ok(()).into(),
            ..self.begin(wait, record.caller, false)?
        })
    }

    /// With `keep_all`, nothing that it takes is evicted before it is dropped.
    pub fn begin(
        self: &Arc<Self>,
        wait: Wait,
        caller: Option<Caller>,
        keep_all: bool,
    ) -> Result<Import> {
        // Staged files cannot be evicted, so a batch takes only a small part of a small cache.
        let space = self.limits.space()?;
        let most_bytes = MOST_BYTES.min(space.capacity() / 32);
        let most_objects = match space.inodes {
            // The filesystem makes inodes as it goes.
            0 => MOST_OBJECTS,
            inodes => MOST_OBJECTS.min((inodes / 32) as usize),
        };
        let claim =
            keep_all.then(|| self.room.with(*wait, 0, || self.claims.begin(wait))).transpose()?;
        let (pending, committed) = (Mutex::default(), Mutex::new(Ok(Batch::default())));
        Ok(Import {
            imports: self.clone(),
            wait,
            caller,
            pending,
            last_message: Mutex::default(),
            most_objects,
            most_bytes,
            claim: claim.map(Mutex::new),
            backlog: OnceLock::new(),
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
            last_message: self.last_message.lock().as_ref().map(Batch::record),
            claim: self.claim.as_ref().map(|claim| claim.lock().number()),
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
        self.check_backlog(origin)?;
        let (blob, one) = writer.into_batch(self.wait, expected, origin)?;
        self.push(one, origin).map(|()| blob)
    }

    fn check_backlog(&self, origin: Origin) -> Result<()> {
        self.backlog.get_or_init(|| self.imports.publisher.check_backlog(origin)).clone()
    }

    fn push(&self, one: Batch, origin: Origin) -> Result<()> {
        let one = match origin {
            Origin::Directory => self.last_message.lock().replace(one).unwrap_or_default(),
            _ => one,
        };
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
        let outcome = self.imports.room.with(*self.wait, 0, || {
            self.claim.iter().try_for_each(|claim| claim.lock().extend(batch.digests()))?;
            batch.commit(self.wait, &self.imports.publisher)
        });
        let mut committed = self.committed.lock();
        match &outcome {
            Ok(()) if committed.is_ok() && batch.len() > 0 => *committed = Ok(batch.keep_last()),
            Ok(()) => {}
            Err(error) => *committed = Err(error.clone()),
        }
        outcome
    }

    /// Frees what this import itself takes up, if `write` finds no room.
    fn writing(
        &self,
        writer: &mut Writer,
        write: impl Fn(&mut Writer) -> Result<()>,
    ) -> Result<()> {
        match write(writer) {
            Err(error) if error.kind() == ErrorKind::Full && self.claim.is_none() => {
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
        let stored = Batch::of_stored(
            self.wait,
            &self.imports.publisher,
            digest,
            origin,
            self.caller.and_then(Caller::user),
        )?;
        stored.map_or(Ok(false), |one| self.push(one, origin).map(|()| true))
    }

    fn add(
        &self,
        content: &mut dyn Read,
        size: Option<u64>,
        origin: Origin,
        expected: Option<Digest>,
    ) -> Result<Blob> {
        self.check_backlog(origin)?;
        let mut writer = self.imports.writers.begin(self.caller);
        self.writing(&mut writer, |writer| writer.expect(self.wait, size))?;
        let mut buffer = vec![0; size.map_or(CHUNK, |size| (size as usize).clamp(1, CHUNK))];
        loop {
            match content.read(&mut buffer) {
                Ok(0) => return self.adopt(writer, origin, expected),
                Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
                read => {
                    let bytes = &buffer[..read.cannot(|| "read it")?];
                    self.writing(&mut writer, |writer| writer.append(self.wait, bytes))?;
                }
            }
        }
    }

    fn has_room(&self, size: u64) -> bool {
        // What can never fit is refused sooner by trying to stage it.
        self.imports
            .limits
            .space()
            .is_ok_and(|space| space.shortfall(size) == 0 || size > space.capacity())
    }

    fn make_room(&self, size: u64) -> Result<()> {
        // What is pending may be in the store already, and must be protected first.
        self.commit()?;
        self.imports.writers.begin(self.caller).reserve(*self.wait, size)
    }

    fn commit(&self) -> Result<()> {
        let mut pending = std::mem::take(&mut *self.pending.lock());
        pending.append(self.last_message.lock().take().unwrap_or_default().into_root());
        self.publish(pending)?;
        self.committed.lock().as_ref().map(drop).map_err(Clone::clone)
    }
}
