//! Attributes and errors in the kernel's terms.

use fuser::{Errno, FileAttr, FileType, INodeNo};

use crate::error::ErrorKind;
use crate::mount::{Attr, Fail, FileKind};

pub(super) fn file_attr(attr: &Attr) -> FileAttr {
    FileAttr {
        ino: INodeNo(attr.ino),
        size: attr.size,
        blocks: attr.size.div_ceil(512),
        atime: attr.time,
        mtime: attr.time,
        ctime: attr.time,
        crtime: attr.time,
        kind: match attr.kind {
            FileKind::File => FileType::RegularFile,
            FileKind::Directory => FileType::Directory,
            FileKind::Symlink => FileType::Symlink,
        },
        perm: attr.mode,
        // For a directory, 1 tells `find` that the count says nothing about subdirectories.
        nlink: 1,
        uid: attr.uid,
        gid: attr.gid,
        rdev: 0,
        blksize: attr.io_size,
        flags: 0,
    }
}

/// The one place where errors become numbers. What a number cannot tell goes to the log.
pub(super) fn errno(operation: &str, fail: Fail) -> Errno {
    let error = match fail {
        Fail::Errno(errno) => return Errno::from_i32(errno.raw_os_error()),
        Fail::Wait(_) => return Errno::EIO,
        Fail::Cache(error) => error,
    };
    let errno = match (error.kind(), error.errno()) {
        (ErrorKind::Missing | ErrorKind::NotATree, _) => return Errno::ENOENT,
        (ErrorKind::Mismatch, _) => return Errno::EBADMSG,
        (ErrorKind::Busy, _) => return Errno::EBUSY,
        (ErrorKind::Conflict, _) => return Errno::EEXIST,
        (ErrorKind::Denied, _) => return Errno::EPERM,
        (ErrorKind::Invalid, _) => Errno::EINVAL,
        (ErrorKind::Full, _) | (_, Some(libc::ENOSPC | libc::EDQUOT)) => Errno::ENOSPC,
        (_, Some(libc::EFBIG)) => Errno::EFBIG,
        (_, Some(libc::EMFILE | libc::ENFILE)) => Errno::ENFILE,
        // The store's own `ENOENT` or `ENOSYS` would mean something else to the kernel.
        _ => Errno::EIO,
    };
    log::error!("{operation}: {error}");
    errno
}
