//! Counting what was removed, on filesystems that are slow to show it as free.
//!
//! The first removal notes the free space and the usage. For a short while after that, the free
//! space is taken to have moved against the usage, by no more than was removed.

use std::path::Path;

use super::Store;
use crate::clock;
use crate::error::Result;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Lag {
    AtOnce,
    /// XFS frees blocks a moment after the unlink.
    Soon,
    /// btrfs shows them after its next commit, up to half a minute later.
    AtCommit,
}

impl Lag {
    pub fn at(path: &Path) -> Self {
        const XFS: u32 = libc::XFS_SUPER_MAGIC as u32;
        const BTRFS: u32 = libc::BTRFS_SUPER_MAGIC as u32;
        match rustix::fs::statfs(path).map(|disk| disk.f_type as u32) {
            Ok(XFS) => Self::Soon,
            Ok(BTRFS) => Self::AtCommit,
            _ => Self::AtOnce,
        }
    }

    /// For how many milliseconds a count is believed. It may hide other programs' writes.
    fn timeout(self) -> u64 {
        match self {
            Self::AtOnce => 0,
            Self::Soon => 100,
            Self::AtCommit => 5000,
        }
    }
}

impl Store {
    fn is_counting_freed(&self) -> bool {
        let since = self.shared.freed.since.get();
        self.lag != Lag::AtOnce && clock::millis().wrapping_sub(since) < self.lag.timeout()
    }

    /// Takes note of `bytes` that are about to be removed.
    pub(super) fn note_freeing(&self, bytes: u64) -> Result<()> {
        let freed = &self.shared.freed;
        if self.lag != Lag::AtOnce && !self.is_counting_freed() {
            let disk = self.root.filesystem()?;
            freed.bytes.set(0);
            freed
                .free_and_used
                .set((disk.f_bavail * disk.f_frsize).saturating_add(self.shared.usage()));
            freed.since.set(clock::millis());
        }
        freed.bytes.add(bytes);
        Ok(())
    }

    /// The free space, given what the filesystem shows.
    pub(super) fn free_space(&self, shown: u64, usage: u64) -> u64 {
        if !self.is_counting_freed() {
            return shown;
        }
        let freed = &self.shared.freed;
        let expected = freed.free_and_used.get().saturating_sub(usage);
        expected.clamp(shown, shown.saturating_add(freed.bytes.get()))
    }

    /// Makes the filesystem show removals that are no longer counted. True if there were any.
    pub fn show_freed(&self) -> Result<bool> {
        let freed = &self.shared.freed.bytes;
        let bytes = freed.get();
        if self.lag != Lag::AtCommit || bytes == 0 || self.is_counting_freed() {
            return Ok(false);
        }
        // On a descriptor of its own, which takes no report of an error away from a publisher.
        self.root.require_dir(".")?.sync_filesystem()?;
        freed.replace_if(bytes, 0);
        Ok(true)
    }
}
