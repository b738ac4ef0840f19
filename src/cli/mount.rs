//! `mount`.

use std::path::Path;

use anyhow::{Result, bail};

use super::access::Access;
use super::args::Mount;
use super::{Globals, YES, helper};
use crate::daemon::{self, MountOptions};
use crate::fs;

pub(super) fn mount(globals: &Globals, arguments: Mount) -> Result<u8> {
    if arguments.fake {
        return Ok(YES);
    }
    if arguments.remount {
        bail!(
            "a mount cannot change its options; unmount {:?}, and mount it again",
            arguments.mount_point
        );
    }
    arguments.setuid.as_deref().map(helper::become_user).transpose()?;
    if daemon::is_detached() {
        daemon::leave_parent();
    } else if !arguments.foreground {
        return Ok(daemon::spawn_detached()?);
    }
    let resolve = |id| anyhow::Ok(Access::to(globals.cache()?).resolve(id)?.digest());
    let tree = arguments.tree.as_ref().map(resolve).transpose()?;
    // Like mount(8), drop the labels where the kernel would refuse them.
    let has_selinux = Path::new("/sys/fs/selinux/enforce").exists();
    let options = MountOptions {
        mount_point: arguments.mount_point,
        fs: fs::Options {
            read_only: arguments.read_only || tree.is_some(),
            bazel: arguments.bazel,
            tree,
        },
        allow_other: arguments.allow_other,
        no_exec: arguments.noexec,
        labels: if has_selinux { arguments.selinux } else { Vec::new() },
        passthrough: !arguments.no_passthrough,
        metrics_address: arguments.metrics_listen,
    };
    daemon::serve(&globals.store_path()?, options)?;
    Ok(YES)
}
