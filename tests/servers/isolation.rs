//! Keeping tests apart that run side by side in one process.

use std::cell::Cell;
use std::ffi::CString;

use rustix::mount::{MountPropagationFlags, mount_change};
use rustix::thread::{UnshareFlags, gettid, set_name, unshare_unsafe};

/// Gives this test's thread, and those that it starts, descriptors of their own, and as root mounts of their own.
/// Otherwise each child of one test would close the others' open files, and a close publishes.
///
/// False in a program that calls the library's remotes, whose runtime needs its descriptors in every thread.
pub fn isolate() -> bool {
    thread_local!(static IS_DONE: Cell<bool> = const { Cell::new(false) });
    if env!("CARGO_CRATE_NAME") != "suite" {
        return false;
    }
    // Only a test's own thread has a name.
    if std::thread::current().name().is_some() && !IS_DONE.replace(true) {
        // Its threads inherit this name in /proc.
        set_name(&CString::new(gettid().to_string()).unwrap()).unwrap();
        // SAFETY: no test passes a descriptor to another.
        unsafe { unshare_unsafe(UnshareFlags::FILES) }.unwrap();
        // SAFETY: as above, and this flag leaves descriptors alone.
        if unsafe { unshare_unsafe(UnshareFlags::NEWNS) }.is_ok() {
            mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC).unwrap();
        }
    }
    true
}
