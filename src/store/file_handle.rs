//! Telling files apart on a filesystem without birth times, such as ext4 with 128-byte inodes.

use std::ffi::CString;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use crate::digest::Digest;

const MAX_LEN: usize = libc::MAX_HANDLE_SZ as usize;

/// The kernel's `struct file_handle`, with room for any handle.
#[repr(C)]
struct FileHandle {
    len: u32,
    kind: i32,
    bytes: [u8; MAX_LEN],
}

/// A hash of the handle by which NFS would know `name` in `dir`, or with no name `dir` itself. A
/// file that reuses an inode number gets another.
pub(super) fn handle_hash(dir: BorrowedFd<'_>, name: &Path) -> Option<u64> {
    let name = CString::new(name.as_os_str().as_bytes()).ok()?;
    let mut handle = FileHandle { len: MAX_LEN as u32, kind: 0, bytes: [0; MAX_LEN] };
    let mut mount: libc::c_int = 0;
    // SAFETY: all three pointers outlive the call, which writes at most `len` bytes of handle.
    let outcome = unsafe {
        libc::name_to_handle_at(
            dir.as_raw_fd(),
            name.as_ptr(),
            (&raw mut handle).cast(),
            &raw mut mount,
            libc::AT_EMPTY_PATH,
        )
    };
    (outcome == 0).then(|| Digest::of(handle.bytes).prefix())
}
