//! Trees that the kernel serves, with no daemon.
//!
//! An EROFS image has the tree's names and attributes, and for each file a redirect to its object.
//! overlayfs follows those into the store.

mod format;
mod image;
mod loop_device;
mod mounting;
mod volume;

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use rustix::fs::{CWD, Mode, OFlags, openat};
use rustix::mount::{MoveMountFlags, move_mount};

pub(crate) use image::TREE_LAYER;
pub(crate) use mounting::{Settings, check_support};
pub(crate) use volume::Mounter;

use format::{Attributes, Image};
use image::{Shape, Show};

use crate::cache::{Cache, Export};
use crate::error::{Context, Result, err};
use crate::failpoint;
use crate::tree::{FlatTree, Owner, Properties};

/// A mount that is in no namespace yet. Dropping it ends it.
pub(crate) struct Detached(OwnedFd);

impl Detached {
    /// With `allow_other`, all users may read what the tree's own modes keep from them. Nothing else could: the kernel
    /// admits every user to such a mount.
    pub fn of(
        cache: &Cache,
        export: &Export,
        (owner, allow_other): (Owner, bool),
        settings: &Settings,
    ) -> Result<Self> {
        let root = export.flat_tree.blob(FlatTree::ROOT).digest;
        let show = |recorded: Properties, shape| {
            let mode = |opened_up| {
                if allow_other { opened_up } else { owner.own_mode(recorded, opened_up) }
            };
            let mode = match shape {
                Shape::File { executable } => mode(owner.file_mode(recorded, executable)),
                Shape::Directory => mode(owner.directory_mode(recorded)),
                Shape::Symlink => 0o777,
            };
            Attributes { mode, uid: owner.uid, gid: owner.gid, time: recorded.shown_time(root) }
        };
        Self::showing(cache, export, &show, settings)
    }

    fn showing(
        cache: &Cache,
        export: &Export,
        show: Show<'_>,
        settings: &Settings,
    ) -> Result<Self> {
        let (file, room) = cache.private_file()?;
        image::write(Image::new(&file, room), &export.flat_tree, show)
            .cannot(|| format!("write the tree's image in {:?}", cache.store.root.path()))?;
        failpoint::reach("image-written");
        let layers = mounting::make(
            &file,
            &export.mount_root,
            cache.store.objects_dir()?.as_fd(),
            settings,
        )?;
        let mount = Self(layers);
        mount.try_a_file(cache, &export.flat_tree).map(|()| mount)
    }

    /// A kernel that does not follow the redirects gives zeros, and no error.
    fn try_a_file(&self, cache: &Cache, flat_tree: &FlatTree) -> Result<()> {
        const HEAD: usize = 4096;
        for file in flat_tree.files().filter(|file| file.blob.size > 0) {
            let path = flat_tree.path(FlatTree::ROOT, file.folder).join(&*file.name);
            let expected = cache.head_of(file.blob, HEAD)?;
            if path.as_os_str().len() >= libc::PATH_MAX as usize
                || expected.iter().all(|&byte| byte == 0)
            {
                continue;
            }
            let mut found = Vec::new();
            let opened = openat(&self.0, &path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty());
            let read = opened
                .map_err(io::Error::from)
                .and_then(|it| File::from(it).take(HEAD as u64).read_to_end(&mut found));
            read.cannot(|| format!("read {path:?} through overlayfs"))?;
            return match found == expected {
                true => Ok(()),
                false => Err(err!(Io, "overlayfs gives wrong bytes for {path:?}")),
            };
        }
        Ok(())
    }

    pub fn attach(self, mount_point: &Path) -> Result<()> {
        move_mount(&self.0, "", CWD, mount_point, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)
            .cannot(|| format!("mount at {mount_point:?}"))
    }
}
