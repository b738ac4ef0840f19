//! The replies that tell the kernel of entries, attributes and open files.

use std::time::UNIX_EPOCH;

use fuser::{FileHandle, FopenFlags, Generation, ReplyAttr, ReplyEmpty, ReplyEntry, ReplyOpen};

use super::convert::file_attr;
use crate::mount::{Attr, Caching, Entry, FOREVER, FileKind, Found, Fs, Opened};

pub(super) const GENERATION: Generation = Generation(0);

pub(super) fn done(_: &Fs, reply: ReplyEmpty, (): ()) {
    reply.ok();
}

pub(super) fn attributes(_: &Fs, reply: ReplyAttr, attr: Attr) {
    reply.attr(&attr.ttl, &file_attr(&attr));
}

pub(super) fn entry(fs: &Fs, reply: ReplyEntry, found: Found) {
    let Entry { attr, name_ttl } = fs.inodes.remember(found);
    reply.entry_with_ttls(&attr.ttl, &name_ttl, &file_attr(&attr), GENERATION);
}

/// Inode 0 is a miss that the kernel caches.
pub(super) fn lasting_miss(reply: ReplyEntry) {
    let (kind, time, ttl) = (FileKind::File, UNIX_EPOCH, FOREVER);
    let nothing = Attr { ino: 0, kind, size: 0, mode: 0, uid: 0, gid: 0, time, io_size: 0, ttl };
    reply.entry(&ttl, &file_attr(&nothing), GENERATION);
}

pub(super) fn open_flags(opened: &Opened) -> FopenFlags {
    let flags = match opened.caching {
        Caching::Keep => FopenFlags::FOPEN_KEEP_CACHE,
        Caching::Drop => FopenFlags::empty(),
        Caching::Bypass => FopenFlags::FOPEN_DIRECT_IO,
    };
    if opened.is_object() { flags | FopenFlags::FOPEN_NOFLUSH } else { flags }
}

pub(super) fn opened_file(fs: &Fs, reply: ReplyOpen, ino: u64, opened: Opened) {
    let (flags, backing) = (open_flags(&opened), opened.backing());
    let handle = FileHandle(fs.handles.register(ino, opened));
    let Some(id) = backing else { return reply.opened(handle, flags) };
    // SAFETY: the id is open for as long as the handle is, and the wrapper is not left to close it.
    let backing = unsafe { reply.wrap_backing(id) };
    reply.opened_passthrough(handle, FopenFlags::FOPEN_NOFLUSH, &backing);
    backing.into_raw();
}
