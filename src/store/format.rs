//! Telling a store from any other directory, and making one.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use rustix::fs::{OFlags, RenameFlags, renameat_with};
use rustix::io::Errno;

use super::dir::Dir;
use super::settings;
use crate::config;
use crate::error::{Context, Result, err};

/// Programs of one format work together. So it covers `run/state`, the locks, and all that a mount's processes and
/// its commands tell each other.
pub(crate) const FORMAT: u64 = 3;
/// The number of the error for a process of another format.
pub(crate) const OTHER_FORMAT: i32 = libc::EPROTO;
pub(super) const FILE: &str = "format";
const TAG: &str = "CACHEDIR.TAG";
const TAG_TEXT: &str = "Signature: 8a477f597d28d172789f06886806bc55
# This is a digestfs store. Backup tools skip it for as long as this file is here.
";
/// How the name of each of these files starts while it is being written. A file of just this name marks settings that
/// belong to a store which is being made.
const UNFINISHED: &str = ".format.";

/// What to do about a directory that is not a store yet.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum IfAbsent {
    Create,
    Fail,
}

pub(super) fn open_root(path: &Path, if_absent: IfAbsent) -> Result<Dir> {
    let absent = || {
        err!(
            Invalid,
            "there is no store at {path:?}; check --store, or make one with `mount`, `serve` or `put`"
        )
        .with_errno(libc::ENOENT)
    };
    let settings = || config::text_of(&config::from_variables()?);
    let root = match Dir::open_root(path) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => match if_absent {
            // A typo in a variable leaves no directory behind.
            IfAbsent::Create => settings()
                .and_then(|_| make_root(path).cannot(|| format!("create the store {path:?}")))?,
            IfAbsent::Fail => return Err(absent()),
        },
        Err(cause) if cause.kind() == io::ErrorKind::PermissionDenied => {
            return Err(err!(
                Denied,
                "cannot open the store {path:?}: {cause}; to use another user's store, give its \
                 mount point as --store"
            ));
        }
        opened => opened.cannot(|| format!("open the store {path:?}"))?,
    };
    if has_format(&root)? {
        return Ok(root);
    }
    for name in root.names()? {
        let name = name?;
        if name == "lost+found"
            || name.as_bytes().starts_with(UNFINISHED.as_bytes())
            || name == settings::FILE && root.stat(UNFINISHED)?.is_some()
        {
            continue;
        }
        // Another process may have made the store since the first look.
        return match has_format(&root)? {
            true => Ok(root),
            false => Err(err!(
                Invalid,
                "{path:?} is not a store: it holds {name:?} and no `format` file; give --store an \
                 empty or new directory"
            )),
        };
    }
    match if_absent {
        IfAbsent::Create if root.is_mount_point() => Err(err!(
            Invalid,
            "{path:?} is a mount point, and its mount is down; mount it again, or to make a store here, remove the directory first"
        )),
        IfAbsent::Create => {
            write_settings(&root, &settings()?)?;
            write_format(&root)?;
            root.remove(UNFINISHED).map(|()| root)
        }
        IfAbsent::Fail => Err(absent()),
    }
}

fn make_root(path: &Path) -> io::Result<Dir> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    DirBuilder::new().recursive(true).mode(0o700).create(path)?;
    Dir::open_root(path)
}

pub(super) fn has_format(root: &Dir) -> Result<bool> {
    version(root).map(|version| version.is_some())
}

pub(super) fn version(root: &Dir) -> Result<Option<u64>> {
    let Some(bytes) = root.read(FILE, 64)? else { return Ok(None) };
    let path = root.path();
    match String::from_utf8_lossy(&bytes).trim().parse::<u64>() {
        Ok(version @ 1..=FORMAT) => Ok(Some(version)),
        Ok(newer) if newer > FORMAT => Err(err!(
            Invalid,
            "the store {path:?} has format {newer}, which is newer than this program's format \
             {FORMAT}; upgrade digestfs"
        )),
        _ => Err(err!(
            Invalid,
            "{path:?} has a `format` file that holds no version known to this program; upgrade \
             digestfs, or give --store another directory"
        )),
    }
}

/// Makes a store again of one that has lost its `format`, unless nothing is left of it.
pub(super) fn restore(root: &Dir) -> Result<()> {
    for name in root.names()? {
        if name? != "lost+found" {
            return if has_format(root)? { Ok(()) } else { write_format(root) };
        }
    }
    Ok(())
}

pub(super) fn set_version(root: &Dir, version: u64) -> Result<()> {
    write(root, FILE, &format!("{version}\n")).and_then(|()| root.sync())
}

fn write(root: &Dir, name: &str, text: &str) -> Result<()> {
    root.write_to(&format!("{UNFINISHED}{:x}", fastrand::u64(..)), text.as_bytes(), root, name)
}

/// Before `format`, so that no process finds the store without them. Of several makers, the first has its way.
fn write_settings(root: &Dir, text: &str) -> Result<()> {
    if text.is_empty() {
        return Ok(());
    }
    let whole = format!("{UNFINISHED}{:x}", fastrand::u64(..));
    root.open_writable(UNFINISHED, OFlags::CREATE)?;
    write(root, &whole, text)?;
    match renameat_with(root, &*whole, root, settings::FILE, RenameFlags::NOREPLACE) {
        Err(Errno::EXIST) => root.remove(whole),
        renamed => renamed.cannot(|| format!("write the settings of {:?}", root.path())),
    }
}

fn write_format(root: &Dir) -> Result<()> {
    root.make_private()?;
    write(root, FILE, &format!("{FORMAT}\n"))?;
    // Second, because a directory with anything but a `format` in it is refused.
    write(root, TAG, TAG_TEXT)?;
    // This also covers the root's own entry, in parents that we may not be able to open.
    root.sync_filesystem()
}
