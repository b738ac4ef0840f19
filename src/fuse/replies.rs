//! The replies that tell the kernel of entries, attributes and open files.

use std::time::UNIX_EPOCH;

use fuser::{
    BackingId, FileHandle, FopenFlags, Generation, ReplyAttr, ReplyEmpty, ReplyEntry, ReplyOpen,
};

use super::convert::file_attr;
use crate::fs::{Attr, Caching, Entry, FOREVER, FileKind, Found, Fs, Opened};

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
    if opened.object().is_some() { flags | FopenFlags::FOPEN_NOFLUSH } else { flags }
}

/// The first open of a large object decides for all that overlap it: the kernel allows an inode one
/// mode and one backing file at a time. Drafts never get one, as a mapping would outlive the seal.
pub(super) fn opened_file(fs: &Fs, reply: ReplyOpen, opened: Opened, passthrough: bool) {
    let (flags, object) = (open_flags(&opened), opened.object().filter(|_| passthrough));
    let handle = FileHandle(fs.handles.register(opened));
    let backing = object.as_ref().and_then(|object| {
        let file = object.file()?;
        // This needs CAP_SYS_ADMIN, and a store that is not on a stacked filesystem.
        let backing = object.backing.get_or_init(|| Box::new(reply.open_backing(file).ok()));
        backing.downcast_ref::<Option<BackingId>>()?.as_ref()
    });
    match backing {
        Some(backing) => reply.opened_passthrough(handle, FopenFlags::FOPEN_NOFLUSH, backing),
        None => reply.opened(handle, flags),
    }
}
