//! Each FUSE operation: its arguments in, its reply out.

use std::ffi::OsStr;
use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use fuser::{
    AccessFlags, BsdFileFlags, Errno, FileHandle, Filesystem, FopenFlags, INodeNo, IoctlFlags,
    LockOwner, OpenFlags, Owner, RenameFlags, ReplyAttr, ReplyCreate, ReplyData,
    ReplyDirectoryPlus, ReplyEmpty, ReplyEntry, ReplyIoctl, ReplyOpen, ReplyStatfs, ReplyWrite,
    ReplyXattr, Request, RequestId, TimeOrNow, WriteFlags,
};

use super::convert::{errno, file_attr};
use super::dispatch::{Dispatcher, Reply};
use super::messages::{Fields, Opcode};
use super::replies::{GENERATION, attributes, done, entry, lasting_miss, open_flags, opened_file};
use crate::clock;
use crate::mount::{Answer, AttrChange, Caching, Entry, Fail, Fs, Op};

/// The least that an entry takes in a listing with attributes.
const LISTED_ENTRY: usize = 160;

pub(super) struct Adapter(pub Arc<Dispatcher>);

impl Adapter {
    fn serve<R: Reply, T>(
        &self,
        (name, request): (&'static str, &Request),
        reply: R,
        work: impl Fn(&Fs, &Op) -> Answer<T> + Send + 'static,
        answer: impl FnOnce(&Fs, R, T) + Send + 'static,
    ) {
        self.0.serve(self.0.call(name, request), || None, reply, work, answer);
    }

    /// For a request that may wait for long, which a retiring worker leaves to the next.
    fn serve_repeatable<R: Reply, T>(
        &self,
        (name, request): (&'static str, &Request),
        (opcode, ino, fields): (Opcode, INodeNo, impl FnOnce(Fields) -> Fields),
        reply: R,
        work: impl Fn(&Fs, &Op) -> Answer<T> + Send + 'static,
        answer: impl FnOnce(&Fs, R, T) + Send + 'static,
    ) {
        let message = || Some(fields(Fields::default()).into_request(opcode, ino, request));
        self.0.serve(self.0.call(name, request), message, reply, work, answer);
    }

    /// In the mount of a tree, `ENOSYS` stops opens, flushes and releases for good. Warm reads then
    /// never leave the kernel.
    fn is_stateless(&self) -> bool {
        self.0.fs.options.tree.is_some()
    }

    fn refuse(&self, parent: INodeNo, reply: impl Reply) {
        let refusal = self.0.fs.refuse_change(parent.0).err();
        reply.fail(refusal.map_or(Errno::EPERM, |fail| errno("create", fail)));
    }
}

impl Filesystem for Adapter {
    fn interrupt(&self, _: &Request, id: RequestId) -> Result<(), Errno> {
        if self.0.waiting.interrupt(id) { Ok(()) } else { Err(Errno::EAGAIN) }
    }

    fn lookup(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let (sent, name) = ((Opcode::Lookup, parent, |it: Fields| it.name(name)), name.to_owned());
        let work = move |fs: &Fs, op: &Op| fs.lookup(op, parent.0, &name);
        self.serve_repeatable(
            ("lookup", request),
            sent,
            reply,
            work,
            |fs, reply, found| match found {
                Some(found) => entry(fs, reply, found),
                None => lasting_miss(reply),
            },
        );
    }

    fn forget(&self, request: &Request, ino: INodeNo, lookups: u64) {
        self.0.note_read("forget", request);
        self.0.fs.inodes.forget(ino.0, lookups);
    }

    fn getattr(&self, request: &Request, ino: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        self.serve(("getattr", request), reply, move |fs, _| fs.getattr(ino.0), attributes);
    }

    fn setattr(
        &self,
        request: &Request,
        ino: INodeNo,
        mode: Option<u32>,
        _uid: Option<u32>,
        _gid: Option<u32>,
        size: Option<u64>,
        accessed: Option<TimeOrNow>,
        modified: Option<TimeOrNow>,
        _changed: Option<SystemTime>,
        _: Option<FileHandle>,
        _created: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<BsdFileFlags>,
        _kill_suid: bool,
        reply: ReplyAttr,
    ) {
        let sets_times = size.is_none() && (accessed.is_some() || modified.is_some());
        let modified = modified.map(|time| match time {
            TimeOrNow::SpecificTime(time) => time,
            TimeOrNow::Now => clock::now(),
        });
        let change = AttrChange { size, mode, modified, sets_times };
        self.serve(
            ("setattr", request),
            reply,
            move |fs, op| fs.setattr(op, ino.0, change),
            attributes,
        );
    }

    fn access(&self, request: &Request, ino: INodeNo, mask: AccessFlags, reply: ReplyEmpty) {
        let (write, execute) = (mask.contains(AccessFlags::W_OK), mask.contains(AccessFlags::X_OK));
        self.serve(("access", request), reply, move |fs, _| fs.access(ino.0, write, execute), done);
    }

    fn readlink(&self, request: &Request, ino: INodeNo, reply: ReplyData) {
        let work = move |fs: &Fs, _: &Op| fs.readlink(ino.0);
        self.serve(("readlink", request), reply, work, |_, reply, target| {
            reply.data(target.as_bytes())
        });
    }

    fn symlink(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        target: &Path,
        _: Owner,
        reply: ReplyEntry,
    ) {
        let sent = (Opcode::Symlink, parent, |it: Fields| it.name(name).name(target));
        let (name, target) = (name.to_owned(), target.to_owned());
        let work = move |fs: &Fs, op: &Op| fs.symlink(op, parent.0, &name, &target);
        self.serve_repeatable(("symlink", request), sent, reply, work, entry);
    }

    fn mknod(
        &self,
        _: &Request,
        parent: INodeNo,
        _: &OsStr,
        _: u32,
        _: u32,
        _: u32,
        _: Owner,
        reply: ReplyEntry,
    ) {
        self.refuse(parent, reply);
    }

    fn mkdir(
        &self,
        _: &Request,
        parent: INodeNo,
        _: &OsStr,
        _: u32,
        _: u32,
        _: Owner,
        reply: ReplyEntry,
    ) {
        self.refuse(parent, reply);
    }

    fn link(
        &self,
        request: &Request,
        ino: INodeNo,
        parent: INodeNo,
        name: &OsStr,
        reply: ReplyEntry,
    ) {
        let sent = (Opcode::Link, parent, |it: Fields| it.u64(ino.0).name(name));
        let name = name.to_owned();
        let work = move |fs: &Fs, op: &Op| fs.link(op, ino.0, parent.0, &name);
        self.serve_repeatable(("link", request), sent, reply, work, entry);
    }

    fn rmdir(&self, _: &Request, parent: INodeNo, _: &OsStr, reply: ReplyEmpty) {
        self.refuse(parent, reply);
    }

    fn unlink(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let (sent, name) = ((Opcode::Unlink, parent, |it: Fields| it.name(name)), name.to_owned());
        let work = move |fs: &Fs, op: &Op| fs.unlink(op, parent.0, &name);
        self.serve_repeatable(("unlink", request), sent, reply, work, done);
    }

    fn rename(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        new_parent: INodeNo,
        new_name: &OsStr,
        flags: RenameFlags,
        _: Option<Owner>,
        reply: ReplyEmpty,
    ) {
        let fields =
            |it: Fields| it.u64(new_parent.0).u32(flags.bits()).zeros(4).name(name).name(new_name);
        let (name, new_name) = (name.to_owned(), new_name.to_owned());
        let work = move |fs: &Fs, op: &Op| {
            fs.rename(op, (parent.0, &name), (new_parent.0, &new_name), flags.bits())
        };
        self.serve_repeatable(
            ("rename", request),
            (Opcode::Rename2, parent, fields),
            reply,
            work,
            done,
        );
    }

    fn create(
        &self,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        _umask: u32,
        flags: i32,
        _kill_suid: bool,
        _: Owner,
        reply: ReplyCreate,
    ) {
        let name = name.to_owned();
        let work = move |fs: &Fs, op: &Op| fs.create(op, (parent.0, &name), mode, flags);
        self.serve(("create", request), reply, work, |fs, reply, (found, opened)| {
            let (Entry { attr, name_ttl }, flags) =
                (fs.inodes.remember(found), open_flags(&opened));
            let handle = FileHandle(fs.handles.register(attr.ino, opened));
            reply.created_with_ttls(
                &attr.ttl,
                &name_ttl,
                &file_attr(&attr),
                GENERATION,
                handle,
                flags,
            );
        });
    }

    fn open(
        &self,
        request: &Request,
        ino: INodeNo,
        flags: OpenFlags,
        _kill_suid: bool,
        reply: ReplyOpen,
    ) {
        if self.is_stateless() {
            return reply.error(Errno::ENOSYS);
        }
        let sent = (Opcode::Open, ino, |it: Fields| it.u32(flags.0 as u32).zeros(4));
        let work = move |fs: &Fs, op: &Op| fs.open(op, ino.0, flags.0);
        let answer = move |fs: &Fs, reply, opened| opened_file(fs, reply, ino.0, opened);
        self.serve_repeatable(("open", request), sent, reply, work, answer);
    }

    fn read(
        &self,
        request: &Request,
        ino: INodeNo,
        handle: FileHandle,
        offset: u64,
        len: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let is_stateless = self.is_stateless();
        let work = move |fs: &Fs, _: &Op| match is_stateless {
            true => fs.read_unopened(ino.0, offset, len as usize),
            false => fs.read(handle.0, offset, len as usize),
        };
        let sent = (Opcode::Read, ino, |it: Fields| it.read(handle, offset, len));
        self.serve_repeatable(("read", request), sent, reply, work, |_, reply, bytes| {
            reply.data(&bytes)
        });
    }

    fn write(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        offset: u64,
        bytes: &[u8],
        _: WriteFlags,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        let (call, len) = (self.0.call("write", request), bytes.len() as u32);
        let answer = move |_: &Fs, reply: ReplyWrite, ()| reply.written(len);
        // The bytes are copied only if the write has to wait.
        match self.0.attempt(&call, |fs, _| fs.write(handle.0, offset, bytes)) {
            Err(Fail::Wait(need)) => {
                let bytes = bytes.to_vec();
                let work = move |fs: &Fs, _: &Op| fs.write(handle.0, offset, &bytes);
                self.0.defer(call, need, reply, work, answer);
            }
            result => self.0.finish(&call, reply, result, answer),
        }
    }

    fn fallocate(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        offset: u64,
        len: u64,
        mode: i32,
        reply: ReplyEmpty,
    ) {
        let work = move |fs: &Fs, _: &Op| fs.fallocate(handle.0, offset, len, mode);
        self.serve(("fallocate", request), reply, work, done);
    }

    fn flush(
        &self,
        request: &Request,
        ino: INodeNo,
        handle: FileHandle,
        _: LockOwner,
        reply: ReplyEmpty,
    ) {
        if self.is_stateless() {
            return reply.error(Errno::ENOSYS);
        }
        let sent = (Opcode::Flush, ino, |it: Fields| it.u64(handle.0).zeros(16));
        let work = move |fs: &Fs, op: &Op| fs.flush(op, handle.0);
        self.serve_repeatable(("flush", request), sent, reply, work, done);
    }

    fn fsync(
        &self,
        request: &Request,
        ino: INodeNo,
        handle: FileHandle,
        is_data_only: bool,
        reply: ReplyEmpty,
    ) {
        if self.is_stateless() {
            return reply.ok();
        }
        let sent =
            (Opcode::Fsync, ino, |it: Fields| it.u64(handle.0).u32(is_data_only.into()).zeros(4));
        let work = move |fs: &Fs, op: &Op| fs.fsync(op, handle.0, is_data_only);
        self.serve_repeatable(("fsync", request), sent, reply, work, done);
    }

    fn release(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        _: OpenFlags,
        _: Option<LockOwner>,
        _flush: bool,
        reply: ReplyEmpty,
    ) {
        self.serve(("release", request), reply, move |fs, _| fs.release(handle.0), done);
    }

    fn opendir(&self, request: &Request, ino: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        if self.is_stateless() {
            return reply.error(Errno::ENOSYS);
        }
        let work = move |fs: &Fs, op: &Op| fs.open_directory(op, ino.0);
        let sent = (Opcode::Opendir, ino, |it: Fields| it.zeros(8));
        self.serve_repeatable(("opendir", request), sent, reply, work, move |fs, reply, opened| {
            let flags = match opened.caching {
                Caching::Keep => FopenFlags::FOPEN_KEEP_CACHE | FopenFlags::FOPEN_CACHE_DIR,
                _ => FopenFlags::empty(),
            };
            reply.opened(FileHandle(fs.handles.register(ino.0, opened)), flags);
        });
    }

    fn readdirplus(
        &self,
        request: &Request,
        ino: INodeNo,
        handle: FileHandle,
        offset: u64,
        reply: ReplyDirectoryPlus,
    ) {
        let room = reply.remaining_capacity();
        let sent = (Opcode::Readdirplus, ino, |it: Fields| it.read(handle, offset, room as u32));
        let most = (room / LISTED_ENTRY).max(1);
        let work = move |fs: &Fs, op: &Op| {
            Ok((fs.dots(ino.0, offset)?, fs.list(op, ino.0, handle.0, offset, most)?))
        };
        self.serve_repeatable(
            ("readdir", request),
            sent,
            reply,
            work,
            |fs, mut reply, (dots, page)| {
                let mut is_full_at = |name: &OsStr, offset, Entry { attr, name_ttl }| {
                    reply.add_with_ttls(
                        INodeNo(attr.ino),
                        offset,
                        name,
                        &attr.ttl,
                        &name_ttl,
                        &file_attr(&attr),
                        GENERATION,
                    )
                };
                for (name, offset, attr) in dots {
                    is_full_at(name.as_ref(), offset, Entry { attr, name_ttl: attr.ttl });
                }
                // Every other entry that the kernel gets counts as a lookup.
                for listed in page {
                    let entry = fs.inodes.remember(listed.found);
                    let ino = entry.attr.ino;
                    if is_full_at(&listed.name, listed.offset, entry) {
                        fs.inodes.forget(ino, 1);
                        break;
                    }
                }
                reply.ok();
            },
        );
    }

    fn releasedir(
        &self,
        request: &Request,
        _: INodeNo,
        handle: FileHandle,
        _: OpenFlags,
        reply: ReplyEmpty,
    ) {
        self.serve(("releasedir", request), reply, move |fs, _| fs.release(handle.0), done);
    }

    fn fsyncdir(&self, _: &Request, _: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        // Every change to a directory was synced before it was answered.
        reply.ok();
    }

    fn statfs(&self, request: &Request, _: INodeNo, reply: ReplyStatfs) {
        const BLOCK: u32 = 4096;
        self.serve(
            ("statfs", request),
            reply,
            |fs, _| fs.capacity(),
            |_, reply, capacity| {
                let [total, used, available] = [capacity.total, capacity.used, capacity.available]
                    .map(|bytes| bytes / u64::from(BLOCK));
                let files = capacity.objects.saturating_add(available);
                reply.statfs(total, total - used, available, files, available, BLOCK, 255, BLOCK);
            },
        );
    }

    fn getxattr(
        &self,
        request: &Request,
        ino: INodeNo,
        name: &OsStr,
        room: u32,
        reply: ReplyXattr,
    ) {
        let sent = (Opcode::Getxattr, ino, |it: Fields| it.u32(room).zeros(4).name(name));
        let name = name.to_owned();
        let work = move |fs: &Fs, _: &Op| fs.getxattr(ino.0, &name);
        self.serve_repeatable(("getxattr", request), sent, reply, work, move |_, reply, value| {
            match room {
                0 => reply.size(value.len() as u32),
                _ if value.len() > room as usize => reply.error(Errno::ERANGE),
                _ => reply.data(&value),
            }
        });
    }

    fn listxattr(&self, _: &Request, _: INodeNo, room: u32, reply: ReplyXattr) {
        if room == 0 { reply.size(0) } else { reply.data(&[]) }
    }

    fn setxattr(
        &self,
        _: &Request,
        _: INodeNo,
        _: &OsStr,
        _: &[u8],
        _: i32,
        _: u32,
        reply: ReplyEmpty,
    ) {
        reply.error(Errno::EOPNOTSUPP);
    }

    fn removexattr(&self, _: &Request, _: INodeNo, _: &OsStr, reply: ReplyEmpty) {
        reply.error(Errno::EOPNOTSUPP);
    }

    fn ioctl(
        &self,
        request: &Request,
        ino: INodeNo,
        handle: FileHandle,
        _: IoctlFlags,
        command: u32,
        input: &[u8],
        room: u32,
        reply: ReplyIoctl,
    ) {
        let fields = |it: Fields| {
            it.u64(handle.0)
                .zeros(4)
                .u32(command)
                .zeros(8)
                .u32(input.len() as u32)
                .u32(room)
                .bytes(input)
        };
        let input = input.to_vec();
        let work = move |fs: &Fs, op: &Op| fs.ioctl(op, handle.0, command, &input);
        self.serve_repeatable(
            ("ioctl", request),
            (Opcode::Ioctl, ino, fields),
            reply,
            work,
            |_, reply, output| reply.ioctl(0, &output),
        );
    }
}
