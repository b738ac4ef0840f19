//! Users that are named on the command line.

use std::ffi::CString;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result, bail};
use nix::unistd::{Group, User, getgrouplist, getuid, initgroups, setgid, setgroups, setuid};

use crate::tree::Owner;

/// `USER` or `USER:GROUP`, each a name or a number. A container's user may have no entry on the host.
pub(super) fn parse_owner(typed: &str) -> Result<Owner> {
    let (user, group) = typed.trim().split_once(':').unwrap_or((typed.trim(), ""));
    let number = |text: &str| text.parse::<u32>().ok().filter(|&id| id != u32::MAX);
    let entry =
        number(user).map_or_else(|| User::from_name(user), |uid| User::from_uid(uid.into()))?;
    let uid = number(user).or(entry.as_ref().map(|entry| entry.uid.into()));
    let uid = uid.with_context(|| format!("there is no user {user:?}; give a name or a uid"))?;
    let gid = match group {
        "" => Some(entry.map_or(uid, |entry| entry.gid.into())),
        _ => number(group).or(Group::from_name(group)?.map(|entry| entry.gid.into())),
    };
    let gid = gid.with_context(|| format!("there is no group {group:?}; give a name or a gid"))?;
    Ok(Owner { uid, gid, may_write: true })
}

/// Obeys `setuid=USER`.
pub(super) fn become_user(name: &str) -> Result<()> {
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

/// Has `command` run with the owner's groups, and none of root's.
pub(super) fn run_as(command: &mut Command, Owner { uid, gid, .. }: Owner) -> Result<()> {
    let (user, home) =
        (User::from_uid(uid.into())?, std::env::home_dir().and_then(|home| home.metadata().ok()));
    if let Some(user) = user.as_ref().filter(|_| home.is_none_or(|home| home.uid() != uid)) {
        command.env("HOME", &user.dir).env("USER", &user.name).env("LOGNAME", &user.name);
    }
    let name = user.map(|user| CString::new(user.name)).transpose()?;
    let groups = name.map(|name| getgrouplist(&name, gid.into())).transpose()?.unwrap_or_default();
    let change = move || {
        Ok(setgroups(&groups)
            .and_then(|()| setgid(gid.into()))
            .and_then(|()| setuid(uid.into()))?)
    };
    // SAFETY: it makes three system calls, and allocates nothing.
    unsafe { command.pre_exec(change) };
    Ok(())
}
