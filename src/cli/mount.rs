//! `mount` and `serve`.

use std::ffi::CString;
use std::path::Path;

use anyhow::{Context, Result, bail};
use nix::unistd::{Group, User, getuid, initgroups, setgid, setuid};

use super::access::Access;
use super::args::{Mount, Serve};
use super::{Globals, YES, output};
use crate::daemon::{self, Addresses, MountOptions};
use crate::tree::Owner;
use crate::{erofs, mount, store};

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
    arguments.setuid.as_deref().map(become_user).transpose()?;
    if arguments.kernel {
        erofs::check_support()?;
    } else if !arguments.foreground
        && let Some(code) = daemon::detach()?
    {
        return Ok(code);
    }
    let resolve = |id| anyhow::Ok(Access::to(globals.cache()?).fetched(id)?.digest());
    let tree = arguments.tree.as_ref().map(resolve).transpose()?;
    // Like mount(8), drop the labels where the kernel would refuse them.
    let has_selinux = Path::new("/sys/fs/selinux/enforce").exists();
    let options = MountOptions {
        mount_point: arguments.mount_point,
        fs: mount::Options {
            read_only: arguments.read_only || tree.is_some(),
            bazel: arguments.bazel,
            tree,
            owner: arguments.owner.as_deref().map(parse_owner).transpose()?,
            trust_users: arguments.trust_users,
            scope: globals.scope.as_deref().unwrap_or_default().parse().context("--scope")?,
        },
        allow_other: arguments.allow_other,
        no_exec: arguments.noexec,
        labels: if has_selinux { arguments.selinux } else { Vec::new() },
        passthrough: !arguments.no_passthrough,
        addresses: Addresses {
            cache: arguments.listen,
            no_auth: arguments.no_auth,
            metrics: arguments.metrics_listen,
        },
    };
    match tree.filter(|_| arguments.kernel) {
        Some(root) => daemon::mount_in_kernel(
            &globals.cache()?,
            root,
            options,
            &output::Bar::new("checking"),
        )?,
        None => daemon::keep(&globals.store_path()?, options)?,
    }
    Ok(YES)
}

pub(super) fn unmount(mount_point: &Path) -> Result<u8> {
    let mount = daemon::mount_at(mount_point)?.filter(|mount| mount.has_daemon);
    daemon::unmount(mount_point)?;
    // A job's host may be gone a moment later, and its queue with it.
    if let Some(mount) = mount
        && let Ok(queued @ 1..) = store::count_queued_uploads(&mount.store)
    {
        log::warn!(
            "{queued} uploads are still queued in {:?}; `digestfs push` sends them",
            mount.store
        );
    }
    Ok(YES)
}

pub(super) fn serve(
    globals: &Globals,
    Serve { listen, read_only, no_auth, metrics_listen }: Serve,
) -> Result<u8> {
    let addresses = Addresses { cache: Some(listen), no_auth, metrics: metrics_listen };
    daemon::serve_http(&globals.store_path()?, &addresses, read_only)?;
    Ok(YES)
}

/// `USER` or `USER:GROUP`, each a name or a number. A container's user may have no entry on the host.
fn parse_owner(typed: &str) -> Result<Owner> {
    let (user, group) = typed.trim().split_once(':').unwrap_or((typed.trim(), ""));
    let number = |text: &str| text.parse::<u32>().ok().filter(|&id| id != u32::MAX);
    let entry =
        number(user).map_or_else(|| User::from_name(user), |uid| User::from_uid(uid.into()))?;
    let uid = number(user).or(entry.as_ref().map(|entry| entry.uid.into()));
    let uid =
        uid.with_context(|| format!("--owner: there is no user {user:?}; give a name or a uid"))?;
    let gid = match group {
        "" => Some(entry.map_or(uid, |entry| entry.gid.into())),
        _ => number(group).or(Group::from_name(group)?.map(|entry| entry.gid.into())),
    };
    let gid =
        gid.with_context(|| format!("--owner: there is no group {group:?}; give a name or a gid"))?;
    Ok(Owner { uid, gid, may_write: true })
}

/// Obeys `setuid=USER`.
fn become_user(name: &str) -> Result<()> {
    let Ok(Some(User { uid, gid, .. })) = User::from_name(name) else {
        bail!("setuid={name:?} names no user; correct it")
    };
    if getuid() == uid {
        return Ok(());
    }
    let changed =
        initgroups(&CString::new(name)?, gid).and_then(|()| setgid(gid)).and_then(|()| setuid(uid));
    changed
        .map_err(std::io::Error::from)
        .with_context(|| format!("cannot become {name:?}, which takes root"))
}
