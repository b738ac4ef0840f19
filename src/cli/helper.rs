//! Being called by mount(8).

use std::ffi::OsString;
use std::path::Path;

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
    "sync",
    "dirsync",
    "diratime",
    "norelatime",
    "nostrictatime",
    "nolazytime",
    "iversion",
    "noiversion",
    "nomand",
    "silent",
    "loud",
    "seclabel",
    "comment",
    "nonempty",
    "",
];

const SELINUX: &[&str] = &["context", "fscontext", "defcontext", "rootcontext"];

/// mount(8) calls its helper as `STORE MNT [-o OPTIONS]`, directly or through mount.fuse3. This
/// turns such a call into a `mount` command, and leaves any other as it is.
pub(super) fn translate_call(arguments: Vec<OsString>) -> Vec<OsString> {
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
        // A label has commas of its own, and comes in quotes.
        let mut is_quoted = false;
        let ends_option = |c| {
            is_quoted ^= c == '"';
            c == ',' && !is_quoted
        };
        for option in list.split(ends_option) {
            let (name, value) = option.split_at(option.find('=').unwrap_or(option.len()));
            if name == "ro" {
                command.push("--read-only".into());
            } else if SELINUX.contains(&name) {
                command.push(format!("--selinux={option}").into());
            } else if name == "owner" && !value.is_empty() {
                // Without a value, it is mount(8)'s own option.
                command.push(format!("--{option}").into());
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
