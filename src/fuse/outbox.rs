//! A file that takes the device's place when a worker must read no more requests, but still has replies.
//!
//! fuser reads and replies through one descriptor, and cannot be told to stop. Its threads end when that
//! descriptor is open for writing only. What they write there is passed on.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsRawFd;

use rustix::fs::{MemfdFlags, memfd_create};

use super::Device;

pub(super) struct Outbox {
    pub slot: File,
    file: File,
    /// What has been read, and is not a whole reply yet.
    partial: Vec<u8>,
}

impl Outbox {
    pub fn new() -> io::Result<Self> {
        let file = File::from(memfd_create("outbox", MemfdFlags::CLOEXEC)?);
        // Appends do not mix, so each reply stays in one piece.
        let slot =
            File::options().append(true).open(format!("/proc/self/fd/{}", file.as_raw_fd()))?;
        Ok(Self { slot, file, partial: Vec::new() })
    }

    pub fn relay(&mut self, device: &Device) -> io::Result<()> {
        self.file.read_to_end(&mut self.partial)?;
        let mut rest = &self.partial[..];
        while let Some(&len) = rest.first_chunk()
            && let Some((reply, later)) =
                rest.split_at_checked(u32::from_ne_bytes(len).max(16) as usize)
        {
            // The kernel refuses a reply only if nobody waits for it.
            let _ = device.send(reply);
            rest = later;
        }
        self.partial = rest.to_vec();
        Ok(())
    }
}
