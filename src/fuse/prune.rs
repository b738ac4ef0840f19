//! Asking the kernel to forget idle inodes, which it otherwise keeps until memory is short.
//!
//! Pruning is the only notification that is sent. Invalidating a name and filling a page both wait,
//! beyond the reach of signals, for requests in progress. A daemon that is killed there answers none
//! any more, so it never exits, and keeps its holds.

use std::fs::File;
use std::io::{self, Write};
use std::thread;
use std::time::Duration;

use crate::fs::Fs;

/// `FUSE_NOTIFY_PRUNE`, from Linux 6.18 on, for which fuser has no call.
const PRUNE: u32 = 9;

/// Returns when the kernel has no such notification, or the mount is gone.
pub(super) fn keep_pruning(fs: &Fs, device: &File) {
    // The most that there have been since memory was last given back.
    let mut most_inodes = 0;
    loop {
        thread::sleep(Duration::from_millis(200));
        most_inodes = fs.inodes.count().max(most_inodes);
        if fs.inodes.surplus().try_for_each(|inodes| prune(device, &inodes)).is_err() {
            return;
        }
        if fs.inodes.count() + 4096 < most_inodes {
            most_inodes = 0;
            return_free_memory();
        }
    }
}

/// The kernel passes over those that are in use.
fn prune(mut device: &File, inodes: &[u64]) -> io::Result<()> {
    let count = inodes.len() as u32;
    // The header of a reply to no request, with the code in place of an error; then the count, padded.
    let header = [32 + 8 * count, PRUNE, 0, 0, count, 0, 0, 0].map(u32::to_ne_bytes);
    let mut message = header.as_flattened().to_vec();
    message.extend(inodes.iter().flat_map(|ino| ino.to_ne_bytes()));
    device.write_all(&message)
}

/// glibc keeps what is freed in the middle of its heap unless it is asked.
fn return_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the call takes no pointers, and may be made at any time.
    unsafe {
        libc::malloc_trim(0)
    };
}
