//! The few messages of the FUSE protocol that are made here, and not by the kernel or fuser.

use std::ffi::OsStr;

use fuser::{FileHandle, INodeNo, Request};

/// The requests that a worker can leave to the next, and two that only fuser ever sees.
#[derive(Clone, Copy)]
pub(super) enum Opcode {
    Lookup = 1,
    Forget = 2,
    Symlink = 6,
    Unlink = 10,
    Link = 13,
    Open = 14,
    Read = 15,
    Fsync = 20,
    Getxattr = 22,
    Flush = 25,
    Init = 26,
    Opendir = 27,
    Ioctl = 39,
    Readdirplus = 44,
    Rename2 = 45,
}

#[derive(Clone, Copy)]
pub(super) enum Notification {
    InvalidateInode = 2,
    /// From Linux 6.18 on.
    Prune = 9,
}

/// The fields that follow a header, in the order of `linux/fuse.h`.
#[derive(Default)]
pub(super) struct Fields(Vec<u8>);

impl Fields {
    pub fn u32(self, value: u32) -> Self {
        self.bytes(&value.to_ne_bytes())
    }

    pub fn u64(self, value: u64) -> Self {
        self.bytes(&value.to_ne_bytes())
    }

    /// Padding, and fields that mean nothing here.
    pub fn zeros(mut self, len: usize) -> Self {
        self.0.resize(self.0.len() + len, 0);
        self
    }

    pub fn name(self, name: impl AsRef<OsStr>) -> Self {
        self.bytes(name.as_ref().as_encoded_bytes()).zeros(1)
    }

    pub fn bytes(mut self, bytes: &[u8]) -> Self {
        self.0.extend(bytes);
        self
    }

    pub fn read(self, handle: FileHandle, offset: u64, len: u32) -> Self {
        self.u64(handle.0).u64(offset).u32(len).zeros(20)
    }

    /// As the kernel has sent `request`.
    pub fn into_request(self, opcode: Opcode, ino: INodeNo, request: &Request) -> Vec<u8> {
        let ids = [request.uid(), request.gid(), Some(request.pid())];
        self.with_request_header(
            opcode,
            request.request_id().0,
            ino.0,
            ids.map(|id| id.unwrap_or(u32::MAX)),
        )
    }

    /// As a request from this process.
    fn into_own_request(self, opcode: Opcode) -> Vec<u8> {
        self.with_request_header(opcode, 1, 0, [rustix::process::geteuid().as_raw(), 0, 0])
    }

    fn with_request_header(
        self,
        opcode: Opcode,
        id: u64,
        ino: u64,
        [uid, gid, pid]: [u32; 3],
    ) -> Vec<u8> {
        let header = Self::default().u32(40 + self.0.len() as u32).u32(opcode as u32).u64(id);
        header.u64(ino).u32(uid).u32(gid).u32(pid).zeros(4).bytes(&self.0).0
    }

    /// A notification is a reply to no request, with its code in place of an error.
    pub fn into_notification(self, notification: Notification) -> Vec<u8> {
        self.into_reply(0, notification as i32)
    }

    fn into_reply(self, id: u64, error: i32) -> Vec<u8> {
        Self::default().u32(16 + self.0.len() as u32).u32(error as u32).u64(id).bytes(&self.0).0
    }
}

/// fuser must see one before it serves. Nothing that it reads later depends on the capabilities.
pub(super) fn init(minor: u32) -> Vec<u8> {
    Fields::default().u32(7).u32(minor).u32(128 << 10).zeros(52).into_own_request(Opcode::Init)
}

/// Does nothing, and takes no reply.
pub(super) fn nudge() -> Vec<u8> {
    Fields::default().zeros(8).into_own_request(Opcode::Forget)
}

pub(super) fn failure(id: u64, errno: i32) -> Vec<u8> {
    Fields::default().into_reply(id, -errno)
}

/// The id of a request that [`Fields::into_request`] has made.
pub(super) fn id_of(request: &[u8]) -> Option<u64> {
    request.get(8..)?.first_chunk().copied().map(u64::from_ne_bytes)
}
