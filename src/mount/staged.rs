//! A file that is being written: under a digest's name, or as a scratch file.

use std::ffi::OsStr;
use std::sync::Arc;
use std::time::SystemTime;

use parking_lot::Mutex;

use super::layout::MountDir;
use super::quota::Share;
use super::recovery::ledger::{Ledger, Row};
use super::recovery::records::{ContentRecord, Record, StagedRecord};
use crate::cache::{Caller, Reader, Writer};
use crate::clock;
use crate::digest::{Blob, Digest};
use crate::error::{Error, Queue, err};
use crate::wait;

pub(super) struct StagedInode {
    /// Its identity as an inode, which it shares with nothing, ever.
    pub serial: u64,
    pub caller: Caller,
    /// Its directory, and the digest that closing compares it with. A scratch file has none.
    pub name: Option<(MountDir, Digest)>,
    /// Without this, the staged file is closed between requests.
    pub descriptor: Mutex<Option<Share>>,
    /// What the ledger says of it. It is erased before the content goes.
    saved: Mutex<(Row, StagedRecord)>,
    /// Locked through hashing and syncing. Take it before `saved`, and that before `state`.
    content: Mutex<Content>,
    state: Mutex<StagedState>,
}

pub(super) enum Content {
    /// The bytes of the object that exists, which are copied before the first change.
    Stored(Reader),
    Writing(Writer),
    /// Published. The reader lasts as long as the staged inode can be opened.
    Sealed(Blob, Option<Reader>),
    Discarded,
}

impl Content {
    fn record(&self) -> ContentRecord {
        match self {
            Self::Stored(reader) => ContentRecord::Stored(reader.record()),
            Self::Writing(writer) => ContentRecord::Writing(writer.record()),
            Self::Sealed(blob, reader) => {
                ContentRecord::Sealed(*blob, reader.as_ref().map(Reader::record))
            }
            Self::Discarded => ContentRecord::Discarded,
        }
    }

    fn size(&self) -> u64 {
        match self {
            Self::Stored(Reader { blob, .. }) | Self::Sealed(blob, _) => blob.size,
            Self::Writing(writer) => writer.size(),
            Self::Discarded => 0,
        }
    }

    /// What the bytes so far hash to.
    pub fn blob(&mut self) -> crate::Result<Blob> {
        match self {
            Self::Stored(reader) => Ok(reader.blob),
            Self::Writing(writer) => writer.blob(),
            Self::Sealed(blob, _) => Ok(*blob),
            Self::Discarded => Err(err!(Missing, "the file has been removed")),
        }
    }
}

/// What can be asked about a staged inode while it is busy.
#[derive(Clone, Copy)]
pub(super) struct StagedState {
    pub size: u64,
    pub mode: u16,
    pub modified: SystemTime,
    /// When it was last opened, closed or changed.
    pub touched: SystemTime,
    pub handles: usize,
    /// The thread that last closed it, and what it hashed to then, unless it has changed since.
    pub closed_by: Option<u32>,
    pub hashed: Option<Digest>,
    /// Whether it is a scratch file that still has a name.
    pub is_scratch: bool,
    pub is_sealed: bool,
    /// Whether it has lost its last name and handle.
    pub is_abandoned: bool,
}

impl StagedInode {
    /// With `name`, a staged inode of that object; without, a scratch file.
    pub fn new(
        ledger: &Arc<Ledger>,
        caller: Caller,
        mode: u32,
        name: Option<(MountDir, Digest)>,
        content: Content,
    ) -> Arc<Self> {
        let now = clock::now().into();
        let record = StagedRecord {
            serial: ledger.new_number(),
            caller,
            name,
            scratch_name: None,
            mode: (mode & 0o777) as u16,
            modified: now,
            touched: now,
            is_abandoned: false,
            content: ContentRecord::Discarded,
        };
        let staged = Self::resume(ledger.blank_row(), record, content, 0);
        staged.state.lock().is_scratch = name.is_none();
        staged
    }

    /// `content` takes the place of what `record` says of it.
    pub fn resume(
        mut row: Row,
        record: StagedRecord,
        content: Content,
        handles: usize,
    ) -> Arc<Self> {
        let record = StagedRecord { content: content.record(), ..record };
        row.write(&Record::StagedInode(record.clone()));
        let state = StagedState {
            size: content.size(),
            mode: record.mode,
            modified: record.modified.into(),
            touched: record.touched.into(),
            handles,
            closed_by: None,
            hashed: None,
            is_scratch: record.scratch_name.is_some(),
            is_sealed: matches!(content, Content::Sealed(..)),
            is_abandoned: record.is_abandoned,
        };
        Arc::new(Self {
            serial: record.serial,
            caller: record.caller,
            name: record.name,
            descriptor: Mutex::default(),
            saved: Mutex::new((row, record)),
            content: Mutex::new(content),
            state: Mutex::new(state),
        })
    }

    pub fn queue(&self) -> Queue {
        Queue::StagedInode(self.serial)
    }

    /// Runs `work` on the content: at once if nobody else is at it, or else in its turn.
    pub fn with_content<T, E: From<Error>>(
        &self,
        work: impl FnOnce(&mut Content) -> Result<T, E>,
    ) -> Result<T, E> {
        let mut content = match self.content.try_lock() {
            Some(content) => content,
            None => wait::turn(self.queue()).map(|_blocking| self.content.lock())?,
        };
        let outcome = work(&mut content);
        self.save_content(&content);
        drop(content);
        self.give_back();
        outcome
    }

    /// Changes what kind of content it has. The ledger knows before the old one's hold or file goes.
    pub fn replace(&self, content: &mut Content, new: Content) -> Content {
        self.save_content(&new);
        std::mem::replace(content, new)
    }

    pub fn save_content(&self, content: &Content) {
        self.save(|record| record.content = content.record());
    }

    pub fn save_scratch_name(&self, name: Option<(MountDir, &OsStr)>) {
        self.save(|record| record.scratch_name = name.map(|(dir, name)| (dir, name.into())));
    }

    /// Brings the ledger up to date with the state, and with `change`.
    pub fn save(&self, change: impl FnOnce(&mut StagedRecord)) {
        let (row, saved) = &mut *self.saved.lock();
        let StagedState { mode, modified, touched, is_abandoned, .. } = self.state();
        let (modified, touched) = (modified.into(), touched.into());
        let mut record = StagedRecord { mode, modified, touched, is_abandoned, ..saved.clone() };
        change(&mut record);
        if record != *saved {
            row.write(&Record::StagedInode(record.clone()));
            *saved = record;
        }
    }

    /// Gives back the descriptor, the space or the hold, as far as they are no longer needed. If
    /// another thread is at the content, that thread does so when it is done.
    fn give_back(&self) {
        while let Some(mut content) = self.content.try_lock() {
            let is_abandoned = self.state().is_abandoned;
            match &mut *content {
                &mut Content::Sealed(blob, _) if is_abandoned => {
                    self.replace(&mut content, Content::Sealed(blob, None));
                }
                _ if is_abandoned => drop(self.replace(&mut content, Content::Discarded)),
                Content::Writing(writer) if self.descriptor.lock().is_none() => writer.park(),
                _ => {}
            }
            drop(content);
            if self.state().is_abandoned == is_abandoned {
                return;
            }
        }
    }

    pub fn read(&self, offset: u64, len: usize) -> crate::Result<Vec<u8>> {
        self.with_content(|content| match content {
            Content::Stored(reader) => reader
                .read(offset, len)
                .inspect(|_| if offset == 0 { reader.count_use() } else { reader.record_use() }),
            Content::Writing(writer) => writer.read(offset, len),
            Content::Sealed(_, Some(reader)) => reader.read(offset, len),
            Content::Sealed(_, None) | Content::Discarded => Ok(Vec::new()),
        })
    }

    /// What the bytes hash to at this moment.
    pub fn digest(&self) -> crate::Result<Digest> {
        let _blocking = wait::turn(self.queue())?;
        self.with_content(|content| Ok(content.blob()?.digest))
    }

    pub fn state(&self) -> StagedState {
        *self.state.lock()
    }

    /// Changes the state, and returns it as it is then.
    pub fn touch(&self, change: impl FnOnce(&mut StagedState)) -> StagedState {
        let mut state = self.state.lock();
        state.touched = clock::now();
        change(&mut state);
        *state
    }

    /// Takes note that a scratch file has lost its name. Its bytes go with its last handle. This
    /// never waits, since the caller has the directory locked.
    pub fn unname(&self) {
        self.touch(|state| (state.is_scratch, state.is_abandoned) = (false, state.handles == 0));
        self.save_scratch_name(None);
        self.give_back();
    }

    pub fn expected(&self) -> Option<Digest> {
        self.name.map(|(_, digest)| digest)
    }
}
