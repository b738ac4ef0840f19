//! Holds on trees that the kernel serves, which no process carries.
//!
//! Each such mount keeps a small file open, its anchor. So the hold lasts exactly as long as the mount, in
//! whichever namespace that is, and any collector can tell: the anchor belongs to the store's owner.

use std::ffi::OsString;
use std::fs::File;
use std::io::{Read, Write};
use std::path::Path;
use std::sync::Arc;

use derive_new::new;
use rustix::fs::OFlags;

use super::lease::is_open_elsewhere;
use super::{Dir, Domain, LockKey, Locks, MountInfo, Upgrade};
use crate::digest::Digest;
use crate::error::{Context, Result};
use crate::id::Id;
use crate::wait::Wait;

const MOUNTS: &str = "mounts";

#[derive(Clone, Debug)]
pub(crate) struct KernelMount {
    pub root: Digest,
    /// Where it was made. It may have been moved or bound since.
    pub path: String,
}

impl From<KernelMount> for MountInfo {
    fn from(KernelMount { root, path }: KernelMount) -> Self {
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

    pub fn mount_of(&self, root: Digest) -> Result<Option<KernelMount>> {
        Ok(self.live(|it| it == root)?.pop())
    }

    /// Removes the anchors of mounts that have ended.
    pub fn sweep(&self) -> Result<()> {
        let Some(dir) = self.root.dir(MOUNTS)? else { return Ok(()) };
        for (name, root) in anchors_in(&dir)? {
            // A new one has a name just before it is open.
            if self.locks.holder(LockKey::of(Domain::Tree, root))?.is_none()
                && mount_at(&dir, &name, root)?.is_none()
            {
                dir.remove(name)?;
            }
        }
        Ok(())
    }

    fn live(&self, is_wanted: impl Fn(Digest) -> bool) -> Result<Vec<KernelMount>> {
        let Some(dir) = self.root.dir(MOUNTS)? else { return Ok(Vec::new()) };
        let wanted = anchors_in(&dir)?.into_iter().filter(|&(_, root)| is_wanted(root));
        wanted.filter_map(|(name, root)| mount_at(&dir, &name, root).transpose()).collect()
    }
}

fn anchors_in(dir: &Dir) -> Result<Vec<(OsString, Digest)>> {
    let root_in = |name: &OsString| Digest::from_hex(name.to_str()?.split_once('.')?.0);
    let names = dir.names()?.collect::<Result<Vec<_>>>()?;
    Ok(names.into_iter().filter_map(|name| root_in(&name).map(|root| (name, root))).collect())
}

/// In doubt, it is mounted.
fn mount_at(dir: &Dir, name: &OsString, root: Digest) -> Result<Option<KernelMount>> {
    let anchor = dir.open(name)?.filter(|(file, _)| is_open_elsewhere(file).unwrap_or(true));
    Ok(anchor.map(|(file, _)| {
        let mut path = String::new();
        let _ = file.take(libc::PATH_MAX as u64).read_to_string(&mut path);
        KernelMount { root, path }
    }))
}
