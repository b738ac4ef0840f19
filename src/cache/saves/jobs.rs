//! What the cache does for a job beside keeping its saves: room, and its claim on a key.

use std::sync::Arc;

use derive_new::new;
use rustix::fs::StatVfs;
use serde::{Deserialize, Serialize};

use crate::cache::{Caller, Session};
use crate::digest::Digest;
use crate::error::{Result, err};
use crate::gc::Collector;
use crate::namespace::SaveKey;
use crate::store::{Domain, LockKey, Store};
use crate::units::size;
use crate::wait::Wait;

/// A filesystem, in bytes. A container's overlay has a device of its own, but the figures of the disk below it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Disk {
    size: u64,
    free: u64,
}

impl From<StatVfs> for Disk {
    fn from(disk: StatVfs) -> Self {
        Self {
            size: disk.f_blocks.saturating_mul(disk.f_frsize),
            free: disk.f_bavail.saturating_mul(disk.f_frsize),
        }
    }
}

#[derive(new)]
pub(in crate::cache) struct Jobs {
    store: Arc<Store>,
    collector: Arc<Collector>,
}

impl Jobs {
    /// False if another job of the caller's has the key. The claim ends with the session.
    pub fn claim(&self, session: &Session, caller: Caller, key: &SaveKey) -> Result<bool> {
        let hash = Digest::of(format!("digestfs claim\0{}\0{key}", caller.uid));
        let mut claim = session.claim.lock();
        *claim = self.store.locks.try_lock(LockKey::of(Domain::Task, hash))?;
        Ok(claim.is_some())
    }

    pub fn check_room(&self, wait: Wait, bytes: u64) -> Result<()> {
        let limits = &self.store.limits;
        limits.check_fits(bytes)?;
        if limits.space()?.shortfall(bytes) == 0 || self.collector.could_make_room(wait, bytes)? {
            return Ok(());
        }
        Err(err!(
            Full,
            "no space for {}: too little can be evicted; `digestfs status` shows what is pinned or held",
            size(bytes)
        ))
    }

    /// Evicts until `disk` has `bytes` free, if it is the store's and that can be done.
    pub fn free_disk(&self, wait: Wait, disk: Disk, bytes: u64) -> Result<bool> {
        let own = Disk::from(self.store.root.filesystem()?);
        let (is_shared, lacking) = (
            own.size == disk.size && own.free.abs_diff(disk.free) <= own.size / 100,
            bytes.saturating_sub(own.free),
        );
        // With room by these figures, the disk is short of inodes, or of a quota.
        let lacking = if lacking == 0 { bytes / 8 } else { lacking };
        Ok(is_shared
            && lacking <= self.store.limits.usage()
            && self.collector.free_disk(wait, lacking)?)
    }
}
