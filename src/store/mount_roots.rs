//! Holds on trees that the kernel serves, which no process carries.
//!
//! Each such mount keeps a small file open, its mount root. So the hold lasts exactly as long as the mount, in
//! whichever namespace that is, and any collector can tell: the mount root belongs to the store's owner.

use std::ffi::OsString;
use std::fs::File;
use std::io::{Read, Write};
use std::path::Path;
use std::time::Duration;

use rustix::fs::{FlockOperation, OFlags, flock};

use super::Store;
use super::lease::is_open_elsewhere;
use super::{Dir, Domain, LockKey, MountInfo};
use crate::backoff::Backoff;
use crate::digest::Digest;
use crate::error::{Context, Result};
use crate::id::Id;

pub(crate) const MOUNTS: &str = "mounts";

#[derive(Clone, Debug)]
pub(crate) struct KernelMount {
    /// That of its mount root.
    pub name: OsString,
    pub root: Digest,
    pub is_volume: bool,
    /// Where it was made. It may have been moved or bound since.
    pub path: String,
    /// The mount root's change time.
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
            remote: Default::default(),
        }
    }
}

impl Store {
    /// Protects the tree while the returned file is open anywhere. The caller holds the tree until this returns.
    pub fn add_mount_root(&self, root: Digest, mount_point: &Path) -> Result<(OsString, File)> {
        let (dir, name) =
            (self.root.require_dir(MOUNTS)?, format!("{root}.{:016x}", fastrand::u64(..)));
        let mut mount_root = dir.open_writable(&name, OFlags::CREATE | OFlags::EXCL)?;
        // Without leases, it would protect the tree for ever.
        is_open_elsewhere(&dir.open_writable(&name, OFlags::empty())?)
            .and_then(|_| mount_root.write_all(mount_point.to_string_lossy().as_bytes()))
            .cannot(|| format!("take a lease on a file in {:?}", dir.path()))
            .inspect_err(|_| drop(dir.remove(&name)))?;
        Ok((name.into(), mount_root))
    }

    pub fn kernel_mounts(&self) -> Result<Vec<KernelMount>> {
        self.live_mount_roots(|_| true)
    }

    /// Those whose trees a hold with this key would cover.
    pub fn kernel_mounts_with(&self, key: LockKey) -> Result<Vec<KernelMount>> {
        self.live_mount_roots(|root| LockKey::of(Domain::Tree, root) == key)
    }

    /// Removes the mount roots of mounts that have ended.
    pub fn sweep_mount_roots(&self) -> Result<()> {
        let Some(dir) = self.mount_roots_dir()? else { return Ok(()) };
        for (name, root) in mount_roots_in(&dir)? {
            // Its maker has a hold for as long as it is unwritten.
            let is_abandoned = is_written(&dir, &name)?
                || self.locks.holder(LockKey::of(Domain::Tree, root))?.is_none();
            if is_abandoned && mount_at(&dir, &name, root)?.is_none() {
                dir.remove(name)?;
            }
        }
        Ok(())
    }

    fn live_mount_roots(&self, is_wanted: impl Fn(Digest) -> bool) -> Result<Vec<KernelMount>> {
        let Some(dir) = self.mount_roots_dir()? else { return Ok(Vec::new()) };
        let wanted = mount_roots_in(&dir)?.into_iter().filter(|&(_, root)| is_wanted(root));
        let live = wanted.filter_map(|(name, root)| mount_at(&dir, &name, root).transpose());
        live.map(|it| {
            it.and_then(|it| Ok(KernelMount { is_volume: self.is_volume(&it.name)?, ..it }))
        })
        .collect()
    }

    /// Two that look at one mount root would take each other for its mount, so they take turns if they can.
    fn mount_roots_dir(&self) -> Result<Option<Dir>> {
        let mut backoff = Backoff::new(Duration::from_millis(20));
        Ok(self.root.dir(MOUNTS)?.inspect(|dir| {
            while flock(dir, FlockOperation::NonBlockingLockExclusive).is_err() && backoff.wait() {}
        }))
    }
}

fn mount_roots_in(dir: &Dir) -> Result<Vec<(OsString, Digest)>> {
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
    let mount_root = if is_written(dir, name)? { dir.open(name)? } else { None };
    Ok(mount_root.filter(|(file, _)| is_open_elsewhere(file).unwrap_or(true)).map(
        |(file, meta)| {
            let mut path = String::new();
            let _ = file.take(libc::PATH_MAX as u64).read_to_string(&mut path);
            KernelMount { name: name.clone(), root, is_volume: false, path, made: meta.changed }
        },
    ))
}
