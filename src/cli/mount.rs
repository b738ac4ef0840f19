//! `mount`, as a command and as the helper of mount(8).

use std::ffi::OsString;
use std::path::Path;

use anyhow::Result;

use super::args::Mount;
use super::{Setting, YES};
use crate::daemon::{self, MountOptions};
use crate::fs;

pub(super) fn mount(setting: &Setting, arguments: Mount) -> Result<u8> {
    if arguments.fake {
        return Ok(YES);
    }
    if !arguments.foreground && !daemon::is_detached() {
        return Ok(daemon::spawn_detached()?);
    }
    let tree = arguments.tree.map(|id| id.digest());
    let options = MountOptions {
        mount_point: arguments.mount_point,
        fs: fs::Options {
            read_only: arguments.read_only || tree.is_some(),
            bazel: arguments.bazel,
            tree,
        },
        allow_other: arguments.allow_other,
        no_exec: arguments.noexec,
        passthrough: !arguments.no_passthrough,
        metrics_address: arguments.metrics_listen,
    };
    daemon::serve(&setting.store_path()?, options)?;
    Ok(YES)
}

/// Options that are meant for mount(8) or systemd, or that say what holds in any case.
const IGNORED: &[&str] = &[
    "rw",
    "defaults",
    "auto",
    "noauto",
    "user",
    "users",
    "nouser",
    "owner",
    "group",
    "nofail",
    "_netdev",
    "suid",
    "nosuid",
    "dev",
    "nodev",
    "exec",
    "atime",
    "noatime",
    "relatime",
    "nodiratime",
    "strictatime",
    "lazytime",
    "async",
    "comment",
    "nonempty",
    "",
];

/// mount(8) calls its helper as `STORE MNT [-o OPTIONS]`, directly or through mount.fuse3. This
/// turns such a call into a `mount` command, and leaves any other as it is.
pub(super) fn translate_helper_call(arguments: Vec<OsString>) -> Vec<OsString> {
    let [program, store, mount_point, rest @ ..] = &arguments[..] else { return arguments };
    let is_helper = Path::new(program)
        .file_name()
        .is_some_and(|name| name.as_encoded_bytes().starts_with(b"mount."));
    let is_path =
        store.as_encoded_bytes().contains(&b'/') && !store.as_encoded_bytes().starts_with(b"-");
    // mount.fuse3 calls the program by its usual name, but always with options.
    let is_from_mount_fuse = is_path && rest.first().is_some_and(|flag| flag == "-o");
    if !is_helper && !is_from_mount_fuse {
        return arguments;
    }
    let mut command: Vec<OsString> =
        vec!["digestfs".into(), "--store".into(), store.clone(), "mount".into()];
    let lists =
        rest.windows(2).filter(|pair| pair[0] == "-o").map(|pair| pair[1].to_string_lossy());
    for list in lists {
        for option in list.split(',') {
            let (name, value) = option.split_at(option.find('=').unwrap_or(option.len()));
            if name == "ro" {
                command.push("--read-only".into());
            } else if !IGNORED.contains(&name) && !name.to_ascii_lowercase().starts_with("x-") {
                // An unknown option becomes an unknown flag, which the parser reports.
                command.push(format!("--{}{value}", name.replace('_', "-")).into());
            }
        }
    }
    if rest.iter().any(|flag| flag == "-f") {
        command.push("--fake".into());
    }
    command.extend(["--".into(), mount_point.clone()]);
    command
}
