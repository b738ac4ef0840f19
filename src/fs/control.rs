//! Commands through the mount, for users who cannot open the store.
//!
//! A command opens the mount's root and sends it JSON in an ioctl. Whatever it holds, and the batch
//! that it puts, belong to that handle, and end with it.

use std::ffi::OsString;
use std::sync::Arc;

use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::draft::Content;
use super::handles::{Handle, OpenDirectory};
use super::layout::MountDir;
use super::{Answer, Fs, Op, Pace};
use crate::cache::{Import, NameWrite, Request, Response};
use crate::digest::Digest;
use crate::error::{ErrorKind, Result, err};
use crate::store::Origin;
use crate::transfer::Sink;

/// The ioctl's buffer: JSON and then NULs, both ways.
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

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum ControlRequest {
    Cache(Request),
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

pub(crate) type ControlReply = Result<Response, (ErrorKind, String)>;

impl Fs {
    pub fn control(&self, op: &Op, handle: u64, command: u32, input: &[u8]) -> Answer<Vec<u8>> {
        let handle = self.handles.get(handle).map_err(|_| Errno::NOTTY)?;
        let (Handle::Directory(open), true) =
            (&*handle, u64::from(command) == u64::from(CONTROL_IOCTL))
        else {
            return Err(Errno::NOTTY.into());
        };
        let json = input.split(|&byte| byte == 0).next().unwrap_or_default();
        let request = serde_json::from_slice(json).map_err(|_| Errno::INVAL)?;
        op.needs(if matches!(request, ControlRequest::Cache(_)) {
            self.slowest_pace()
        } else {
            Pace::Disk
        })?;
        let reply: ControlReply = self
            .execute(op, open, &request)
            .map_err(|error| (error.kind(), error.to_string().chars().take(1000).collect()));
        let mut output = serde_json::to_vec(&reply).map_err(|_| Errno::IO)?;
        output.push(0);
        Ok(output)
    }

    fn execute(&self, op: &Op, open: &OpenDirectory, request: &ControlRequest) -> Result<Response> {
        use {ControlRequest as Control, Request::*};
        if self.options.read_only
            && !matches!(request, Control::Cache(Has { .. } | Hold(_) | ReadName { .. }))
        {
            return Err(err!(Invalid, "the mount is read-only; use one that is not"));
        }
        let import = || -> Result<Arc<Import>> {
            open.import
                .lock()
                .as_ref()
                .map(|(import, _)| import.clone())
                .ok_or_else(|| err!(Invalid, "no put has begun"))
        };
        match request {
            Control::Cache(WriteName(NameWrite { key, .. }) | RemoveName(key))
                if key.namespace.content.is_some() =>
            {
                return Err(err!(Denied, "action entries change only in bazel/"));
            }
            Control::Cache(request) => {
                let keep = |id, hold| drop(open.holds.lock().insert(id, hold));
                return self.cache.execute(request, self.cache.caller(op.uid), keep, &());
            }
            &Control::Begin { keep_all } => {
                let share = self.quotas.open_staged_file(op.uid).map_err(|_| {
                    err!(Full, "uid {} has 1,024 files open for writing; close some", op.uid)
                })?;
                let import = Arc::new(self.cache.import(op.uid, keep_all)?);
                *open.import.lock() = Some((import, share));
            }
            &Control::Reuse { digest, origin } => {
                return import()?.reuse(digest, origin).map(Response::Found);
            }
            Control::Adopt { name, origin, expected } => {
                let import = import()?;
                let draft = self.scratch.take(op.uid, MountDir::Staging, name);
                let content = draft.map(|(draft, _)| {
                    draft.wait_for_content(|content| std::mem::replace(content, Content::Discarded))
                });
                let Some(Content::Staged(staged)) = content else {
                    return Err(err!(Invalid, "there is no scratch file {name:?}"));
                };
                return import.adopt(*staged, *origin, *expected).map(Response::Stored);
            }
            Control::Commit => import()?.commit()?,
        }
        Ok(Response::Done)
    }
}
