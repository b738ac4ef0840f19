//! Asking the kernel to forget idle inodes, which it otherwise keeps until memory is short.

use std::thread;
use std::time::Duration;

use super::Device;
use crate::mount::Fs;

/// Returns when the kernel has no such notification, or the mount is gone.
pub(super) fn keep_pruning(fs: &Fs, device: &Device) {
    // The most that there have been since memory was last given back.
    let mut max_inodes = 0;
    loop {
        thread::sleep(Duration::from_millis(200));
        max_inodes = fs.inodes.count().max(max_inodes);
        if fs.inodes.surplus().try_for_each(|inodes| device.prune(&inodes)).is_err() {
            return;
        }
        if fs.inodes.count() + 4096 < max_inodes {
            max_inodes = 0;
            return_free_memory();
        }
    }
}

/// glibc keeps what is freed in the middle of its heap unless it is asked.
fn return_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the call takes no pointers, and may be made at any time.
    unsafe {
        libc::malloc_trim(0)
    };
}
