//! Where volumes keep their changes: a directory for each, which is called as its mount root is.

use std::ffi::OsStr;

use rustix::fs::{FlockOperation, Mode, flock, fstat, mkdirat};

use super::dir::attempt;
use super::{Dir, Store};
use crate::error::{Result, err};

pub(crate) const VOLUMES: &str = "volumes";

impl Store {
    /// Unlike all else in the store, it stays root's.
    pub fn add_volume(&self, name: &OsStr) -> Result<Dir> {
        let all = self.root.require_dir(VOLUMES)?;
        let path = || all.path().join(name);
        attempt("create", path, || mkdirat(&all, name, Mode::RWXU))?;
        let is_roots = |dir: &Dir| fstat(dir).is_ok_and(|stat| stat.st_uid == 0);
        all.dir(name)?.filter(is_roots).ok_or_else(|| err!(Denied, "{:?} is not root's", path()))
    }

    pub fn volume(&self, name: &OsStr) -> Result<Option<Dir>> {
        self.root.dir(VOLUMES)?.map_or(Ok(None), |all| all.dir(name))
    }

    pub(super) fn is_volume(&self, name: &OsStr) -> Result<bool> {
        Ok(self.root.dir(VOLUMES)?.map(|all| all.stat(name)).transpose()?.flatten().is_some())
    }

    /// The disk that a volume's changes take, if this user may look.
    pub fn size_of_volume(&self, name: &OsStr) -> Option<u64> {
        fn size(dir: &Dir, depth: usize) -> u64 {
            let mut sum = 0;
            let _ = dir.scan(|name, meta| {
                let below =
                    (meta.kind.is_dir() && depth < 256).then(|| dir.dir(name).ok().flatten());
                sum += meta.disk + below.flatten().map_or(0, |below| size(&below, depth + 1));
                Ok(())
            });
            sum
        }
        Some(size(&self.volume(name).ok()??.dir("upper").ok()??, 0))
    }

    /// Removes the changes of volumes that have ended, and gives how many it had to leave. It takes root.
    pub fn sweep_volumes(&self) -> Result<usize> {
        let Some(all) = self.root.dir(VOLUMES)? else { return Ok(0) };
        // In this order, since a mount root is made before its volume.
        let mut ended = all.names()?.collect::<Result<Vec<_>>>()?;
        if !ended.is_empty() {
            let live = self.kernel_mounts()?;
            ended.retain(|name| !live.iter().any(|mount| mount.name == *name));
        }
        if !ended.is_empty() {
            self.sweep_mount_roots()?;
        }
        let mut left = 0;
        for name in ended {
            // Two that remove one directory would hide its entries from each other.
            let remove = |dir: Option<Dir>| match dir
                .as_ref()
                .map(|it| flock(it, FlockOperation::NonBlockingLockExclusive))
            {
                Some(Err(_)) => Ok(()),
                _ => all.remove(&name),
            };
            match all.dir(&name).and_then(remove) {
                Err(error) if error.errno() == Some(libc::EACCES) => left += 1,
                removed => removed?,
            }
        }
        Ok(left)
    }
}
