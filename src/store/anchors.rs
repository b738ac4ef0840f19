//! Holds on trees that the kernel serves, which no process carries.
//!
//! Each such mount keeps a small file open, its anchor. So the hold lasts exactly as long as the mount, in
//! whichever namespace that is, and any collector can tell: the anchor belongs to the store's owner.

use std::ffi::OsString;
use std::fs::File;
use std::io::{Read, Write};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use derive_new::new;
use rustix::fs::{FlockOperation, OFlags, flock};

use super::lease::is_open_elsewhere;
use super::{Dir, Domain, LockKey, Locks, MountInfo, Upgrade};
use crate::backoff::Backoff;
use crate::digest::Digest;
use crate::error::{Context, Result};
use crate::id::Id;
use crate::wait::Wait;

pub(crate) const MOUNTS: &str = "mounts";

#[derive(Clone, Debug)]
pub(crate) struct KernelMount {
    pub root: Digest,
    /// Where it was made. It may have been moved or bound since.
    pub path: String,
    /// The anchor's change time.
    pub made: u64,
}

impl From<KernelMount> for MountInfo {
    fn from(KernelMount { root, path, .. }: KernelMount) -> Self {
        let tree = Some(Id::Tree(root));
        Self {
            path,
            pid: None,
            worker: None,
            read_only: true,
            tree,
            log: None,
            remote_outage: None,
        }
    }
}

#[derive(new)]
#[new(visibility = "pub(super)")]
pub(crate) struct Anchors {
    root: Arc<Dir>,
    locks: Arc<Locks>,
    upgrade: Arc<Upgrade>,
}

impl Anchors {
    /// Protects the tree while the returned file is open anywhere. The caller holds the tree until this returns.
    pub fn add(&self, wait: Wait, root: Digest, mount_point: &Path) -> Result<File> {
        self.upgrade.require(*wait)?;
        let (dir, name) =
            (self.root.require_dir(MOUNTS)?, format!("{root}.{:016x}", fastrand::u64(..)));
        let mut anchor = dir.open_writable(&name, OFlags::CREATE | OFlags::EXCL)?;
        // Without leases, it would protect the tree for ever.
        is_open_elsewhere(&dir.open_writable(&name, OFlags::empty())?)
            .and_then(|_| anchor.write_all(mount_point.to_string_lossy().as_bytes()))
            .cannot(|| format!("take a lease on a file in {:?}", dir.path()))
            .inspect_err(|_| drop(dir.remove(&name)))?;
        Ok(anchor)
    }

    pub fn mounts(&self) -> Result<Vec<KernelMount>> {
        self.live(|_| true)
    }

    /// Those whose trees a hold with this key would cover.
    pub fn mounts_with(&self, key: LockKey) -> Result<Vec<KernelMount>> {
        self.live(|root| LockKey::of(Domain::Tree, root) == key)
    }

    /// Removes the anchors of mounts that have ended.
    pub fn sweep(&self) -> Result<()> {
        let Some(dir) = self.directory()? else { return Ok(()) };
        for (name, root) in anchors_in(&dir)? {
            // Its maker has a hold for as long as it is unwritten.
            let is_abandoned = is_written(&dir, &name)?
                || self.locks.holder(LockKey::of(Domain::Tree, root))?.is_none();
            if is_abandoned && mount_at(&dir, &name, root)?.is_none() {
                dir.remove(name)?;
            }
        }
        Ok(())
    }

    fn live(&self, is_wanted: impl Fn(Digest) -> bool) -> Result<Vec<KernelMount>> {
        let Some(dir) = self.directory()? else { return Ok(Vec::new()) };
        let wanted = anchors_in(&dir)?.into_iter().filter(|&(_, root)| is_wanted(root));
        wanted.filter_map(|(name, root)| mount_at(&dir, &name, root).transpose()).collect()
    }

    /// Two that look at one anchor would take each other for its mount, so they take turns if they can.
    fn directory(&self) -> Result<Option<Dir>> {
        let mut backoff = Backoff::new(Duration::from_millis(20));
        Ok(self.root.dir(MOUNTS)?.inspect(|dir| {
            while flock(dir, FlockOperation::NonBlockingLockExclusive).is_err() && backoff.wait() {}
        }))
    }
}

fn anchors_in(dir: &Dir) -> Result<Vec<(OsString, Digest)>> {
    let names = dir.names()?.collect::<Result<Vec<_>>>()?;
    Ok(names
        .into_iter()
        .filter_map(|name| Digest::from_stem(&name).map(|root| (name, root)))
        .collect())
}

/// Before that, it may not be open yet, and may still be root's.
fn is_written(dir: &Dir, name: &OsString) -> Result<bool> {
    Ok(dir.stat(name)?.is_some_and(|meta| meta.size > 0))
}

/// In doubt, it is mounted.
fn mount_at(dir: &Dir, name: &OsString, root: Digest) -> Result<Option<KernelMount>> {
    let anchor = if is_written(dir, name)? { dir.open(name)? } else { None };
    Ok(anchor.filter(|(file, _)| is_open_elsewhere(file).unwrap_or(true)).map(|(file, meta)| {
        let mut path = String::new();
        let _ = file.take(libc::PATH_MAX as u64).read_to_string(&mut path);
        KernelMount { root, path, made: meta.changed }
    }))
}
