//! Reading the shape of a directory, before any of its files.

use std::ffi::OsString;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use rustix::fs::FileType;

use super::disk::{self, Stat};
use super::tree_builder::{Node, TreeBuilder, Unread};
use crate::error::{Result, err};
use crate::parallel::{self, Pool};
use crate::tree::{Kind, MAX_DEPTH, MAX_ENTRIES, Properties};

pub(super) type LeavesOut<'a> = &'a (dyn Fn(&Path) -> bool + Sync);

pub(super) struct Scan {
    /// Whether to record times and modes.
    preserve: bool,
    /// Whether to skip what vanishes or is of no kind that a tree can hold. Otherwise that is an error.
    is_lenient: bool,
    entries: AtomicU64,
    pool: Pool,
}

impl Scan {
    pub fn strict(preserve: bool) -> Self {
        Self { preserve, is_lenient: false, entries: 0.into(), pool: Pool::of(parallel::cores()) }
    }

    pub fn lenient() -> Self {
        Self { is_lenient: true, ..Self::strict(true) }
    }

    fn properties(&self, stat: &Stat) -> Properties {
        if self.preserve { stat.properties() } else { Properties::default() }
    }

    /// The directory at the real `path`, which will lie `depth` levels below its tree's root.
    pub fn directory(
        &self,
        (path, stat): (&Path, &Stat),
        depth: usize,
        leaves_out: LeavesOut<'_>,
    ) -> Result<TreeBuilder> {
        if depth > MAX_DEPTH {
            return Err(err!(Invalid, "{path:?} lies deeper than a tree's limit of 256 levels"));
        }
        let listed = disk::list(path)?;
        let count = listed.len() as u64;
        if self.entries.fetch_add(count, Ordering::Relaxed) + count > MAX_ENTRIES {
            return Err(err!(
                Invalid,
                "{path:?} takes the tree past its limit of 10 million entries"
            ));
        }
        let tree_builder =
            Mutex::new(TreeBuilder { properties: self.properties(stat), ..TreeBuilder::default() });
        let add = |found: disk::Found| {
            let path = path.join(&found.name);
            if leaves_out(&path) {
                return Ok(());
            }
            let name = text(found.name, "name", &path)?;
            let node = match found.target {
                Some(target) => {
                    let kind = Kind::Symlink(text(target, "target", &path)?);
                    Some(Node::Known(kind, self.properties(&found.stat)))
                }
                None => self.node((&path, &found.stat), depth + 1, leaves_out)?,
            };
            tree_builder.lock().entries.extend(node.map(|node| (name, node)));
            Ok(())
        };
        let (directories, others): (Vec<_>, Vec<_>) =
            listed.into_iter().partition(|found| found.stat.is_dir());
        others.into_iter().try_for_each(add)?;
        self.pool.for_each(directories, add)?;
        Ok(tree_builder.into_inner())
    }

    /// Anything but a symlink.
    pub fn node(
        &self,
        (path, stat): (&Path, &Stat),
        depth: usize,
        leaves_out: LeavesOut<'_>,
    ) -> Result<Option<Node>> {
        let what = match stat.kind() {
            FileType::RegularFile => return Ok(Some(Node::Unread(Unread::new(path, *stat)))),
            FileType::Directory => {
                let tree_builder =
                    self.directory((path, stat), depth, leaves_out).map(Node::Directory);
                return if self.is_lenient {
                    skip_if_gone(path, tree_builder)
                } else {
                    tree_builder.map(Some)
                };
            }
            FileType::Fifo => "a FIFO",
            FileType::Socket => "a socket",
            FileType::Symlink => "a loop of symlinks",
            _ => "a device",
        };
        if !self.is_lenient {
            return Err(err!(
                Invalid,
                "{path:?} is {what}, and a tree holds only files, directories and symlinks; remove it"
            ));
        }
        log::warn!("skipping {path:?}, which is {what}");
        Ok(None)
    }
}

pub(super) fn skip_if_gone<T>(path: &Path, outcome: Result<T>) -> Result<Option<T>> {
    let found = disk::unless_gone(outcome)?;
    if found.is_none() {
        log::warn!("skipping {path:?}, which has vanished");
    }
    Ok(found)
}

pub(super) fn text(raw: OsString, what: &str, path: &Path) -> Result<Box<str>> {
    raw.into_string().map(String::into_boxed_str).map_err(|_| {
        err!(Invalid, "the {what} of {path:?} is not UTF-8, which a tree requires; change it")
    })
}
