//! Commands through the mount, for users who cannot open the store.
//!
//! A command opens the mount's root and sends it JSON in an ioctl. Whatever it holds, and the batch
//! that it puts, belong to that handle, and end with it.

use std::collections::VecDeque;
use std::ffi::OsString;
use std::sync::Arc;

use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::handles::{Handle, OpenDirectory};
use super::layout::MountDir;
use super::recovery::ledger::Row;
use super::recovery::records::Record;
use super::staged::Content;
use super::{Answer, Fs, Op};
use crate::cache::requests::{AnyRequest, Class, Context as Asker};
use crate::cache::{Caller, Hold, Import, ImportRecord};
use crate::digest::Digest;
use crate::error::{ErrorKind, Result, err};
use crate::files::Sink;
use crate::handover;
use crate::store::{EventCursor, FORMAT, Origin};
use crate::wait;

/// The ioctl's buffer: JSON and then a NUL, both ways. A reply without the NUL has more to come.
/// An opcode has 14 bits for its size, but only 13 on these architectures.
pub(crate) const CONTROL_BUFFER: usize = if cfg!(any(
    target_arch = "powerpc",
    target_arch = "powerpc64",
    target_arch = "mips",
    target_arch = "mips64",
    target_arch = "sparc",
    target_arch = "sparc64"
)) {
    8191
} else {
    8192
};
pub(crate) const CONTROL_IOCTL: rustix::ioctl::Opcode =
    rustix::ioctl::opcode::read_write::<[u8; CONTROL_BUFFER]>(0xd1, 1);

/// It travels as the second of a pair. The first is the sender's [`FORMAT`], and any other than the mount's gets `EINVAL`.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum ControlRequest {
    /// Gets whether the mount is read-only.
    Hello,
    /// The next part of a long reply.
    More,
    Cache(AnyRequest),
    /// The rest are the methods of a [`Sink`].
    Begin {
        keep_all: bool,
    },
    Reuse {
        digest: Digest,
        origin: Origin,
    },
    /// Takes the caller's file `name` out of `staging/`.
    Adopt {
        name: OsString,
        origin: Origin,
        expected: Option<Digest>,
    },
    Commit,
}

pub(crate) type ControlReply<T> = Result<T, (ErrorKind, String)>;

impl Fs {
    pub fn ioctl(&self, op: &Op, number: u64, command: u32, input: &[u8]) -> Answer<Vec<u8>> {
        let handle = self.handles.get(number).map_err(|_| Errno::NOTTY)?;
        let (Handle::Directory(open), true) =
            (&*handle, u64::from(command) == u64::from(CONTROL_IOCTL))
        else {
            return Err(Errno::NOTTY.into());
        };
        let json = input.split(|&byte| byte == 0).next().unwrap_or_default();
        let Ok((FORMAT, request)) = serde_json::from_slice(json) else {
            return Err(Errno::INVAL.into());
        };
        let _blocking = match &request {
            ControlRequest::More => return Ok(next_part(open).ok_or(Errno::NODATA)?),
            ControlRequest::Cache(request) => request.class().admit(&self.cache)?,
            _ => wait::disk().inspect(|_| handover::commit())?,
        };
        let reply: ControlReply<Value> = self
            .run_command(self.caller(op), open, request)
            .map_err(|error| (error.kind(), error.to_string().chars().take(1000).collect()));
        handover::commit();
        self.save_command(number, open);
        let mut output = serde_json::to_vec(&reply).map_err(|_| Errno::IO)?;
        output.push(0);
        if output.len() > CONTROL_BUFFER {
            let rest = output.split_off(CONTROL_BUFFER).into();
            open.unsent.lock().as_mut().ok_or(Errno::TOOBIG)?.0 = rest;
        }
        Ok(output)
    }

    fn run_command(
        &self,
        caller: Caller,
        open: &OpenDirectory,
        request: ControlRequest,
    ) -> Result<Value> {
        let import = || -> Result<Arc<Import>> {
            let import = open.import.lock().as_ref().map(|(import, _)| import.clone());
            import.ok_or_else(|| {
                err!(Io, "the mount has lost this put in a crash of its worker; run it again")
            })
        };
        match request {
            ControlRequest::Hello | ControlRequest::More => Ok(self.options.read_only.into()),
            ControlRequest::Cache(request)
                if !(self.options.read_only
                    && matches!(request.class(), Class::Write | Class::Upload)) =>
            {
                if request.class() == Class::Report && open.unsent.lock().is_none() {
                    *open.unsent.lock() = Some((VecDeque::new(), self.quotas.report(caller.uid)?));
                }
                request.run(&Asker {
                    cache: &self.cache,
                    caller,
                    session: &open.session,
                    progress: &(),
                })
            }
            ControlRequest::Begin { keep_all } if !self.options.read_only => {
                let share = self.quotas.open_staged_file(caller.uid).map_err(|_| {
                    err!(Full, "uid {} has 1,024 files open for writing; close some", caller.uid)
                })?;
                let import = Arc::new(self.cache.import(Some(caller), keep_all)?);
                *open.import.lock() = Some((import, share));
                Ok(Value::Null)
            }
            ControlRequest::Cache(_) | ControlRequest::Begin { .. } => {
                Err(err!(Invalid, "the mount is read-only; use one that is not"))
            }
            ControlRequest::Reuse { digest, origin } => {
                import()?.reuse(digest, origin).map(Value::Bool)
            }
            ControlRequest::Adopt { name, origin, expected } => {
                let (import, absent) =
                    (import()?, || err!(Invalid, "there is no scratch file {name:?}"));
                let (staged, _) = self
                    .scratch_names
                    .take(caller.uid, MountDir::Staging, &name)
                    .ok_or_else(absent)?;
                let writer = staged.with_content(|content| {
                    match staged.replace(content, Content::Discarded) {
                        Content::Writing(writer) => Ok(writer),
                        _ => Err(absent()),
                    }
                });
                staged.unname();
                import.adopt(writer?, origin, expected).map(|blob| json!(blob))
            }
            ControlRequest::Commit => import()?.commit().map(|()| Value::Null),
        }
    }
}

/// What commands have under way, from one worker to the next.
impl Fs {
    fn save_command(&self, handle: u64, open: &OpenDirectory) {
        let (holds, temp_root) = open.session.take_new_holds();
        let records = (holds.into_iter().map(|id| Record::Hold { handle, id }))
            .chain(temp_root.map(|number| Record::TempRoot { handle, number }));
        open.hold_rows.lock().extend(records.map(|record| self.ledger.add(&record)));
        if let Some(cursor) = open.session.event_cursor() {
            let mut row = open.events_row.lock();
            row.get_or_insert_with(|| self.ledger.blank_row())
                .write(&Record::Events { handle, cursor });
        }
    }

    /// Visits the handle, if it is a directory's, with the uid that opened it.
    fn visit_command(&self, number: u64, visit: impl FnOnce(&OpenDirectory, u32)) {
        if let (Ok(handle), Some(record)) =
            (self.handles.get(number), self.handles.record_of(number))
            && let Handle::Directory(open) = &*handle
        {
            visit(open, record.uid);
        }
    }

    pub(super) fn resume_command_hold(&self, handle: u64, row: Row, hold: impl FnOnce() -> Hold) {
        self.visit_command(handle, |open, _| {
            open.session.resume_hold(hold());
            open.hold_rows.lock().push(row);
        });
    }

    pub(super) fn resume_temp_root(&self, handle: u64, row: Row, number: u64) {
        self.visit_command(handle, |open, _| {
            match self
                .cache
                .store
                .resume_temp_root(number)
                .map(|temp_root| open.session.resume_temp_root(temp_root))
            {
                Ok(()) => open.hold_rows.lock().push(row),
                Err(error) => log::warn!("a command has lost some of its holds: {error}"),
            }
        });
    }

    pub(super) fn resume_events(&self, handle: u64, row: Row, cursor: &EventCursor) {
        self.visit_command(handle, |open, _| {
            open.session.resume_events(self.cache.store.event_reader_at(cursor));
            *open.events_row.lock() = Some(row);
        });
    }

    /// By handle: the unsent replies, and the puts.
    pub(super) fn commands(&self) -> (ByHandle<Vec<u8>>, ByHandle<ImportRecord>) {
        let (mut unsent, mut imports) = (Vec::new(), Vec::new());
        for number in self.handles.records().iter().map(|handle| handle.number) {
            self.visit_command(number, |open, _| {
                unsent.extend(
                    open.unsent.lock().iter().map(|(rest, _)| (number, rest.clone().into())),
                );
                imports
                    .extend(open.import.lock().iter().map(|(import, _)| (number, import.record())));
            });
        }
        (unsent, imports)
    }

    pub(super) fn resume_commands(
        &self,
        unsent: ByHandle<Vec<u8>>,
        imports: ByHandle<ImportRecord>,
    ) {
        for (handle, rest) in unsent {
            self.visit_command(handle, |open, uid| {
                *open.unsent.lock() = Some((rest.into(), self.quotas.resume_report(uid)));
            });
        }
        for (handle, record) in imports {
            self.visit_command(handle, |open, uid| match self.cache.resume_import(record) {
                Ok(import) => {
                    *open.import.lock() =
                        Some((import.into(), self.quotas.resume_open_staged_file(uid)));
                }
                Err(error) => log::error!("a put of uid {uid} cannot go on: {error}"),
            });
        }
    }
}

type ByHandle<T> = Vec<(u64, T)>;

fn next_part(open: &OpenDirectory) -> Option<Vec<u8>> {
    let mut unsent = open.unsent.lock();
    let (rest, _) = unsent.as_mut().filter(|(rest, _)| !rest.is_empty())?;
    let part = rest.drain(..rest.len().min(CONTROL_BUFFER)).collect();
    if rest.is_empty() {
        rest.shrink_to_fit();
    }
    Some(part)
}
