//! Reading the shape of a directory, before any of its files.

use std::ffi::OsString;
use std::fs::{self, DirEntry, Metadata};
use std::io;
use std::os::unix::fs::FileTypeExt;
use std::path::Path;

use super::sketch::{Node, Sketch, Unread};
use crate::error::{Context, Result, err};
use crate::tree::{Kind, MAX_DEPTH, MAX_ENTRIES, Properties};

pub(super) type LeavesOut<'a> = &'a dyn Fn(&Path, &Metadata) -> bool;

pub(super) struct Scan<'a> {
    /// Whether to record times and modes.
    preserve: bool,
    /// With this, what vanishes or is of no kind that a tree can hold is skipped too. Without, that is
    /// an error.
    leaves_out: Option<LeavesOut<'a>>,
    entries: u64,
}

impl<'a> Scan<'a> {
    pub fn of_all(preserve: bool) -> Self {
        Self { preserve, leaves_out: None, entries: 0 }
    }

    pub fn leaving_out(leaves_out: LeavesOut<'a>) -> Self {
        Self { preserve: true, leaves_out: Some(leaves_out), entries: 0 }
    }

    fn properties(&self, meta: &Metadata) -> Properties {
        if self.preserve { Properties::of(meta) } else { Properties::default() }
    }

    /// The directory at `path`, which will lie `depth` levels below its tree's root.
    pub fn directory(&mut self, path: &Path, meta: &Metadata, depth: usize) -> Result<Sketch> {
        if depth > MAX_DEPTH {
            return Err(err!(Invalid, "{path:?} lies deeper than a tree's limit of 256 levels"));
        }
        let listed = fs::read_dir(path).and_then(Iterator::collect::<io::Result<Vec<_>>>);
        let mut sketch = Sketch { properties: self.properties(meta), ..Sketch::default() };
        for entry in listed.cannot(|| format!("list {path:?}"))? {
            self.entries += 1;
            if self.entries > MAX_ENTRIES {
                return Err(err!(
                    Invalid,
                    "{path:?} takes the tree past its limit of 10 million entries"
                ));
            }
            match self.entry(&entry, depth + 1) {
                Err(error) if self.leaves_out.is_some() && is_gone(&error) => {
                    warn_gone(&entry.path())
                }
                found => sketch.entries.extend(found?),
            }
        }
        Ok(sketch)
    }

    fn entry(&mut self, entry: &DirEntry, depth: usize) -> Result<Option<(Box<str>, Node)>> {
        let path = entry.path();
        let meta = entry.metadata().cannot(|| format!("stat {path:?}"))?;
        if self.leaves_out.is_some_and(|leaves_out| leaves_out(&path, &meta)) {
            return Ok(None);
        }
        let name = text(entry.file_name(), "name", &path)?;
        Ok(self.node(&path, &meta, depth)?.map(|node| (name, node)))
    }

    pub fn node(&mut self, path: &Path, meta: &Metadata, depth: usize) -> Result<Option<Node>> {
        let what = match meta.file_type() {
            kind if kind.is_file() => return Ok(Some(Node::Unread(Unread::new(path, meta.len())))),
            kind if kind.is_dir() => {
                return Ok(Some(Node::Directory(self.directory(path, meta, depth)?)));
            }
            kind if kind.is_symlink() => {
                let target = fs::read_link(path).cannot(|| format!("read {path:?}"))?;
                let kind = Kind::Symlink(text(target.into(), "target", path)?);
                return Ok(Some(Node::Known(kind, self.properties(meta))));
            }
            kind if kind.is_fifo() => "a FIFO",
            kind if kind.is_socket() => "a socket",
            _ => "a device",
        };
        if self.leaves_out.is_none() {
            return Err(err!(
                Invalid,
                "{path:?} is {what}, and a tree holds only files, directories and symlinks; remove it"
            ));
        }
        log::warn!("skipping {path:?}, which is {what}");
        Ok(None)
    }
}

/// Whether the path no longer leads to what was listed there.
pub(super) fn is_gone(error: &crate::Error) -> bool {
    matches!(error.errno(), Some(libc::ENOENT | libc::ENOTDIR | libc::ELOOP))
}

pub(super) fn warn_gone(path: &Path) {
    log::warn!("skipping {path:?}, which has vanished");
}

fn text(raw: OsString, what: &str, path: &Path) -> Result<Box<str>> {
    raw.into_string().map(String::into_boxed_str).map_err(|_| {
        err!(Invalid, "the {what} of {path:?} is not UTF-8, which a tree requires; change it")
    })
}
