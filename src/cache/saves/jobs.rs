//! What the cache does for a job beside keeping its saves: room for them, the job's index, and its claim on a key.

use std::sync::Arc;

use derive_new::new;
use rustix::fs::StatVfs;
use serde::{Deserialize, Serialize};

use crate::cache::room::Room;
use crate::cache::{Caller, Session};
use crate::digest::{Blob, Digest};
use crate::error::{Result, err};
use crate::gc::Collector;
use crate::namespace::{NameKey, Namespace, SaveKey};
use crate::store::{Domain, LockKey, Record, Store};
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
    room: Arc<Room>,
}

/// It is filed with the hints that stay on this host.
fn index_name(caller: Caller, slot: Digest) -> NameKey {
    Namespace::SAVED_TREES.key_of(Digest::of(format!("digestfs index\0{}\0{slot}", caller.uid)))
}

impl Jobs {
    pub fn index(&self, caller: Caller, slot: Digest) -> Result<Option<Blob>> {
        let name = index_name(caller, slot);
        let record = self.store.names.read(&name)?.filter(|it| it.owner == Some(caller.uid));
        let Some(digest) = record.map(|record| record.target.digest()) else { return Ok(None) };
        self.store.names.record_use(&name);
        Ok(self.store.objects.stat(digest)?.map(|meta| Blob { digest, size: meta.size }))
    }

    pub fn set_index(&self, wait: Wait, caller: Caller, slot: Digest, index: Digest) -> Result<()> {
        let (name, owner) = (index_name(caller, slot), Some(caller.uid));
        let (version, old) = self.store.names.read_versioned(&name)?;
        let record =
            Record { target: index.into(), owner, expires: None, synced: None, label: None };
        // A user may have named any object, so only the owner's last index is removed at once.
        if self.room.swap_name(wait, &name, version, &record, None)?
            && let Some(old) =
                old.filter(|old| caller.is_privileged && old.owner == owner && *old != record)
        {
            self.collector.remove(wait, old.target.digest())?;
        }
        Ok(())
    }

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
