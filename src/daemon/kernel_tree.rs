//! Mounting a tree that the kernel serves, which leaves no process behind.

use super::{MountOptions, mount_point};
use crate::cache::Cache;
use crate::digest::Digest;
use crate::erofs::{Detached, Settings};
use crate::error::{Error, Result};
use crate::failpoint;
use crate::progress::Progress;
use crate::tree::Owner;

pub(crate) fn without_kernel(error: Error) -> Error {
    error.cure("the mount works without --kernel")
}

pub(crate) fn mount_in_kernel(
    cache: &Cache,
    root: Digest,
    options: MountOptions,
    progress: &dyn Progress,
) -> Result<()> {
    let store = &cache.store.root;
    let path = &mount_point::check(&options.mount_point, store.path())?;
    let export = cache.export(root, path, progress)?;
    let (source, owner) = (
        store.path().to_string_lossy().into(),
        options.fs.owner.unwrap_or(Owner::read_only(store.owner())),
    );
    let settings =
        Settings { source, no_exec: options.no_exec, volume: None, labels: options.labels };
    mount_point::occupy(path, || {
        let mount = Detached::of(cache, &export, (owner, options.allow_other), &settings)
            .map_err(without_kernel)?;
        failpoint::reach("overlay-made");
        mount.attach(path)
    })
}
