//! Finding digestfs mounts in the kernel's table, without asking their daemons.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use crate::erofs::TREE_LAYER;
use crate::error::{Context, Result, err};
use crate::fuse::FILESYSTEM_TYPE;
use crate::os::real_path;

#[derive(Clone)]
pub(crate) struct TableEntry {
    pub mount_point: PathBuf,
    /// The store's path, as its daemon sees it.
    pub store: PathBuf,
    /// Tells this mount from any other that is alive.
    pub device: OsString,
    /// The uid of its daemon.
    pub mounted_by: Option<u32>,
    pub has_daemon: bool,
    pub is_volume: bool,
}

impl TableEntry {
    /// As `stat` gives it.
    pub fn device_number(&self) -> Option<u64> {
        let (major, minor) = self.device.to_str()?.split_once(':')?;
        Some(rustix::fs::makedev(major.parse().ok()?, minor.parse().ok()?))
    }

    /// The process whose command line made this mount, if that can be seen. It is for naming a daemon
    /// of another format, which cannot be asked.
    pub fn started_by(&self) -> Option<u32> {
        fs::read_dir("/proc").ok()?.flatten().find_map(|process| {
            let line = fs::read(process.path().join("cmdline")).ok()?;
            let words = || line.split(|&byte| byte == 0).map(|it| Path::new(OsStr::from_bytes(it)));
            let is_digestfs = words().next()?.file_name()?.to_str()?.contains("digestfs");
            let is_mounting = words().any(|it| it.file_stem().is_some_and(|stem| stem == "mount"));
            let is_here =
                words().any(|it| it.file_name().is_some() && self.mount_point.ends_with(it));
            process
                .file_name()
                .to_str()?
                .parse()
                .ok()
                .filter(|_| is_digestfs && is_mounting && is_here)
        })
    }
}

/// The digestfs mount whose root `path` is, if that is the topmost mount there.
pub(crate) fn mount_at(path: &Path) -> Result<Option<TableEntry>> {
    mount_at_resolved(&resolve(path)?)
}

/// As [`mount_at`], for a command that needs one.
pub(crate) fn require_mount(path: &Path) -> Result<TableEntry> {
    mount_at(path)?.ok_or_else(|| {
        err!(Invalid, "{path:?} is not mounted by digestfs; `digestfs status` lists the mounts")
    })
}

/// As [`mount_at`], for a path without symlinks, which is not looked at.
pub(super) fn mount_at_resolved(path: &Path) -> Result<Option<TableEntry>> {
    Ok(rows()?.into_iter().find(|(point, _)| point == path).and_then(|(_, entry)| entry))
}

/// Those at and below `path`, each before the one that it lies in or on.
pub(crate) fn volumes_below(path: &Path) -> Result<Vec<TableEntry>> {
    let path = resolve(path)?;
    Ok(rows()?
        .into_iter()
        .filter_map(|(point, entry)| entry.filter(|it| it.is_volume && point.starts_with(&path)))
        .collect())
}

/// Each mount point, the latest first, with its entry if it is digestfs's.
fn rows() -> Result<Vec<(PathBuf, Option<TableEntry>)>> {
    let table = fs::read("/proc/self/mountinfo").cannot(|| "read the mount table in /proc")?;
    let row = |line: &[u8]| {
        let fields = Vec::from_iter(line.split(|&byte| byte == b' ').map(unescape));
        let [_, _, device, _, point, .., kind, store, options] = &fields[..] else { return None };
        let text = options.to_string_lossy();
        let option = |name| text.split(',').find_map(|option| option.strip_prefix(name));
        let entry =
            (kind == FILESYSTEM_TYPE || is_kernel_tree(kind, options)).then(|| TableEntry {
                mount_point: point.into(),
                store: store.into(),
                device: device.clone(),
                has_daemon: kind == FILESYSTEM_TYPE,
                is_volume: option("upperdir=").is_some(),
                mounted_by: option("user_id=").and_then(|uid| uid.parse().ok()),
            });
        Some((point.into(), entry))
    };
    Ok(table.rsplit(|&byte| byte == b'\n').filter_map(row).collect())
}

fn is_kernel_tree(kind: &OsStr, options: &OsStr) -> bool {
    kind == "overlay" && options.to_string_lossy().contains(&format!("/{TREE_LAYER}::"))
}

/// As [`real_path`], and it fails for a path that leads nowhere.
pub(super) fn resolve(path: &Path) -> Result<PathBuf> {
    Ok(real_path(&std::path::absolute(path).cannot(|| format!("resolve {path:?}"))?))
}

/// The table writes a space, a tab, a newline or a backslash as a backslash and three octal digits.
fn unescape(mut field: &[u8]) -> OsString {
    let mut bytes = Vec::new();
    while let [first, rest @ ..] = field {
        let octal = rest.get(..3).filter(|_| *first == b'\\');
        let escaped =
            octal.and_then(|digits| u8::from_str_radix(str::from_utf8(digits).ok()?, 8).ok());
        bytes.push(escaped.unwrap_or(*first));
        field = &rest[if escaped.is_some() { 3 } else { 0 }..];
    }
    OsString::from_vec(bytes)
}
