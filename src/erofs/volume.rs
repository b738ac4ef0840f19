//! Volumes: a tree that the kernel serves, below a writable layer in the store's `volumes/`.
//!
//! A volume's directory there is root's. It has the overlay's two directories, and the view in which it shows its tree.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::fs::{self as sys, AtFlags, Gid, Mode, OFlags, Timespec, Timestamps, Uid, XattrFlags};

use super::format::Attributes;
use super::image::Shape;
use super::mounting::{UPPER, WORK};
use super::{Detached, Settings};
use crate::cache::{Cache, Hold};
use crate::digest::Blob;
use crate::error::{Context, Result, err};
use crate::failpoint;
use crate::files::save::{Layers, View};
use crate::pack::Packed;
use crate::progress::Progress;
use crate::store::{Dir, TempRoot};
use crate::tree::{FlatTree, Properties};

const VIEW: &str = "view";
/// Has the device and inode of the volume's root. Only whoever can read the overlay's own attributes can read it.
const IDENTITY: &str = "trusted.digestfs.root";

/// Makes and finds the volumes of one store. What it has unpacked stays held until it is dropped.
pub(crate) struct Mounter {
    pub cache: Cache,
    kept: Mutex<(Vec<Hold>, Vec<TempRoot>)>,
}

fn identity((device, inode): (u64, u64)) -> String {
    format!("{device} {inode}")
}

impl Mounter {
    pub fn new(cache: Cache) -> Self {
        Self { cache, kept: Mutex::default() }
    }

    pub fn unpack(
        &self,
        packed: Packed<'_>,
        tops: &[usize],
        progress: &dyn Progress,
    ) -> Result<()> {
        let holds = self.cache.unpack_for_export(packed, tops, progress)?;
        self.kept.lock().0.extend(holds);
        Ok(())
    }

    pub fn keep(&self, packs: &[Blob]) -> Result<HashSet<Blob>> {
        let (temp_root, lacking) = self.cache.keep_checked(packs)?;
        self.kept.lock().1.push(temp_root);
        Ok(lacking)
    }

    pub fn make(&self, tree: FlatTree, view: &View, mount_point: &Path) -> Result<OwnedFd> {
        let (store, root) = (&self.cache.store, tree.blob(FlatTree::ROOT).digest);
        let attributes = |saved: Properties, shape| Attributes {
            mode: match shape {
                Shape::File { executable } => {
                    saved.mode().unwrap_or(if executable { 0o755 } else { 0o644 })
                }
                Shape::Directory => saved.mode().unwrap_or(0o755) | view.inherited,
                Shape::Symlink => 0o777,
            } as u16,
            uid: view.uid,
            gid: view.gid,
            time: view.time(saved.shown_time(root)),
        };
        let top = attributes(tree.directory(FlatTree::ROOT).properties, Shape::Directory);
        // First, since the directory goes once its mount root is closed.
        let export = self.cache.export_unpacked(tree, mount_point)?;
        let dir = store.add_volume(&export.name)?;
        lay_out(&dir, top, view).cannot(|| format!("make a volume in {:?}", dir.path()))?;
        let settings = Settings {
            source: store.root.path().to_string_lossy().into(),
            no_exec: false,
            labels: Vec::new(),
            volume: Some(export.name.clone()),
        };
        let Detached(mount) = Detached::showing(&self.cache, &export, &attributes, &settings)?;
        let mark = |stat: sys::Stat| {
            sys::fsetxattr(
                &dir,
                IDENTITY,
                identity((stat.st_dev, stat.st_ino)).as_bytes(),
                XattrFlags::CREATE,
            )
        };
        sys::fstat(&mount).and_then(mark).cannot(|| format!("mark {:?}", dir.path()))?;
        failpoint::reach("overlay-made");
        Ok(mount)
    }

    pub fn find(&self, inode: (u64, u64)) -> Result<Option<Layers>> {
        for mount in self.cache.store.kernel_mounts()? {
            let Ok(Some(dir)) = self.cache.store.volume(&mount.name) else { continue };
            let mut found = [0; 64];
            if sys::fgetxattr(&dir, IDENTITY, &mut found)
                .is_ok_and(|length| found[..length] == *identity(inode).as_bytes())
            {
                let view =
                    dir.read(VIEW, u64::MAX)?.and_then(|bytes| postcard::from_bytes(&bytes).ok());
                let view = view.ok_or_else(|| err!(Io, "{:?} is damaged", dir.path()))?;
                let lower = FlatTree::load(&self.cache.store, mount.root, u64::MAX)?;
                return Ok(Some(Layers { upper: dir.path().join(UPPER), lower, view }));
            }
        }
        Ok(None)
    }

    /// Fails if this kernel, or the store's filesystem, can have no volume. That is told only by making one.
    pub fn probe(&self) -> Result<()> {
        let tree = FlatTree::of(Arc::default(), |_| Ok(Arc::default()))?;
        self.make(tree, &View::default(), self.cache.store.root.path()).map(drop)
    }
}

/// The overlay's root gets its attributes from the upper layer.
fn lay_out(
    dir: &Dir,
    Attributes { mode, uid, gid, time }: Attributes,
    view: &View,
) -> io::Result<()> {
    let (dir, flags) =
        (dir.as_fd(), OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC);
    let bytes = postcard::to_allocvec(view).map_err(|error| io::Error::other(error.to_string()))?;
    File::from(sys::openat(dir, VIEW, flags, Mode::RUSR)?).write_all(&bytes)?;
    [WORK, UPPER].into_iter().try_for_each(|name| sys::mkdirat(dir, name, Mode::RWXU))?;
    sys::chownat(dir, UPPER, Some(Uid::from_raw(uid)), Some(Gid::from_raw(gid)), AtFlags::empty())?;
    sys::chmodat(dir, UPPER, Mode::from_raw_mode(mode.into()), AtFlags::empty())?;
    let time = Timespec { tv_sec: time.seconds, tv_nsec: time.nanos.into() };
    Ok(sys::utimensat(
        dir,
        UPPER,
        &Timestamps { last_access: time, last_modification: time },
        AtFlags::empty(),
    )?)
}
