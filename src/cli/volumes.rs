//! `--mount`, and `unmount`.

use std::collections::HashSet;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::OnceLock;
use std::time::Duration;

use super::access::Access;
use super::output::Bar;
use super::{Globals, YES, complain};
use crate::backoff::Backoff;
use crate::cache::Cache;
use crate::daemon::{self, TableEntry};
use crate::digest::Blob;
use crate::erofs::{self, Mounter};
use crate::error::{Result, err};
use crate::files::save::{Layers, View, Volumes};
use crate::pack::Packed;
use crate::store::{self, IfAbsent};
use crate::tree::FlatTree;

/// Volumes on this machine's kernel.
pub(super) struct Overlays {
    mounter: Mounter,
    works: OnceLock<Result<()>>,
}

impl Overlays {
    /// Only root can mount a volume, or read one's layers.
    pub fn open(globals: &Globals, access: Option<&Access>) -> anyhow::Result<Self> {
        anyhow::ensure!(rustix::process::geteuid().is_root(), "a volume needs root");
        let cache = match access {
            Some(Access::Direct(cache, _)) => cache.clone(),
            Some(Access::Mounted(_)) => globals.cache()?,
            None => Cache::at(&globals.store_path()?, IfAbsent::Create)?,
        };
        Ok(Self { mounter: Mounter::new(cache), works: OnceLock::new() })
    }

    /// For `--mount`. Without them, it says why.
    pub fn for_mounting(globals: &Globals, access: Option<&Access>) -> Option<Self> {
        let opened = Self::open(globals, access)
            .and_then(|overlays| Ok(erofs::check_support().map(|()| overlays)?));
        opened.inspect_err(|error| log::warn!("copying in place of --mount: {error:#}")).ok()
    }
}

impl Volumes for Overlays {
    fn unpack(&self, packed: Packed<'_>, tops: &[usize]) -> Result<()> {
        // Before the first pack, so that a kernel that must copy in the end does not fill the store first.
        let read = |part| {
            self.works
                .get_or_init(|| self.mounter.probe())
                .clone()
                .and_then(|()| (packed.read)(part))
        };
        self.mounter.unpack(Packed { read: &read, ..packed }, tops, &Bar::new("unpacking"))
    }

    fn keep(&self, packs: &[Blob]) -> Result<HashSet<Blob>> {
        self.mounter.keep(packs)
    }

    fn make(&self, tree: FlatTree, view: &View, mount_point: &Path) -> Result<OwnedFd> {
        self.mounter.make(tree, view, mount_point)
    }

    fn find(&self, inode: (u64, u64)) -> Result<Option<Layers>> {
        Ok(self.mounter.find(inode)?.inspect(|_| _ = self.works.set(Ok(()))))
    }

    fn contains(&self, path: &Path) -> bool {
        let all = daemon::volumes_below("/".as_ref()).unwrap_or_default();
        all.iter().any(|it| path.parent().is_some_and(|parent| parent.starts_with(&it.mount_point)))
    }

    fn end(&self, path: &Path) {
        if let Ok(Some(mount)) = daemon::mount_at(path)
            && mount.is_volume
            && let Err(error) = end(&mount)
        {
            log::warn!("an earlier volume stays: {error}");
        }
    }
}

fn end(mount: &TableEntry) -> Result<()> {
    let is_it =
        |other: &TableEntry| other.device == mount.device && other.mount_point == mount.mount_point;
    if !daemon::mount_at(&mount.mount_point)?.is_some_and(|top| is_it(&top)) {
        // It may have gone with one that it was a copy of.
        let is_hidden = daemon::volumes_below(&mount.mount_point)?.iter().any(is_it);
        return if is_hidden {
            Err(err!(Busy, "{:?} is covered by another mount; unmount that", mount.mount_point))
        } else {
            Ok(())
        };
    }
    daemon::unmount(mount)?;
    let store = match Cache::at(&mount.store, IfAbsent::Fail) {
        Ok(cache) => cache.store,
        Err(error) => {
            log::warn!("the changes of {:?} stay in the store: {error}", mount.mount_point);
            return Ok(());
        }
    };
    // The kernel lets go of the mount root a moment later, unless the volume is still bound elsewhere.
    let (path, mut backoff) =
        (mount.mount_point.to_string_lossy(), Backoff::new(Duration::from_millis(200)));
    while store.kernel_mounts()?.iter().any(|it| it.path == path) && backoff.wait() {}
    store.sweep_volumes().map(drop)
}

pub(super) fn unmount(path: &Path, all: bool) -> anyhow::Result<u8> {
    if all {
        let codes = daemon::volumes_below(path)?
            .into_iter()
            .map(|it| end(&it).map_or_else(|error| complain(&error.into()), |()| YES));
        return Ok(codes.max().unwrap_or(YES));
    }
    let mount = daemon::require_mount(path)?;
    if mount.is_volume { end(&mount) } else { daemon::unmount(&mount) }?;
    // A job's host may be gone a moment later, and its queue with it.
    if mount.has_daemon
        && let Ok(queued @ 1..) = store::count_queued_uploads(&mount.store)
    {
        log::warn!(
            "{:?} still has {} queued; run `digestfs push`",
            mount.store,
            crate::units::count(queued as u64, "upload")
        );
    }
    Ok(YES)
}
