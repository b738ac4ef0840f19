//! Mounting a tree that the kernel serves, which leaves no process behind.

use super::{MountOptions, mount_point};
use crate::cache::{Cache, Owner, Parts};
use crate::digest::Digest;
use crate::error::Result;
use crate::overlay::{Detached, Settings};
use crate::progress::Progress;
use crate::seam;
use crate::wait::Wait;

pub(crate) fn mount_in_kernel(
    cache: &Cache,
    root: Digest,
    options: MountOptions,
    progress: &dyn Progress,
) -> Result<()> {
    let Parts { exports, owner, .. } = &*cache.parts;
    let path = &mount_point::check(&options.mount_point, exports.store_path())?;
    let export = exports.export(Wait::COMMAND, root, path, progress)?;
    let (source, owner) = (
        exports.store_path().to_string_lossy().into(),
        options.fs.owner.unwrap_or(Owner::read_only(*owner)),
    );
    let settings = Settings {
        source,
        no_exec: options.no_exec,
        allow_other: options.allow_other,
        labels: options.labels,
    };
    mount_point::occupy(path, || {
        let mount = Detached::of(exports, &export, owner, path, &settings)?;
        seam::reach("overlay-made");
        mount.attach(path)
    })
}
