//! Reading the shape of a directory, before any of its files.

use std::fs;
use std::ops::Range;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use crate::error::{Context, Result, err};
use crate::store::BLOCK;
use crate::tree::{MAX_DEPTH, MAX_ENTRIES};

#[derive(Default)]
pub(super) struct Shape {
    /// Each after all that lie below it, so the root is last.
    pub directories: Vec<Listing>,
    /// The directory and the name of each regular file.
    pub files: Vec<(usize, Box<str>)>,
    /// About how much disk the files take in a store, if no two are the same.
    pub disk: u64,
    entries: u64,
}

pub(super) struct Listing {
    pub path: PathBuf,
    /// Into [`Shape::files`].
    pub files: Range<usize>,
    /// Into [`Shape::directories`].
    pub subdirectories: Vec<(Box<str>, usize)>,
    pub symlinks: Vec<(Box<str>, Box<str>)>,
}

impl Shape {
    pub fn of(root: &Path) -> Result<Self> {
        let mut shape = Self::default();
        shape.visit(root.to_owned(), 0)?;
        Ok(shape)
    }

    pub fn path_of(&self, (directory, name): &(usize, Box<str>)) -> PathBuf {
        self.directories[*directory].path.join(&**name)
    }

    fn visit(&mut self, path: PathBuf, depth: usize) -> Result<usize> {
        if depth > MAX_DEPTH {
            return Err(err!(Invalid, "{path:?} lies deeper than a tree's limit of 256 levels"));
        }
        let (mut files, mut below, mut symlinks) = (Vec::new(), Vec::new(), Vec::new());
        for entry in fs::read_dir(&path).cannot(|| format!("list {path:?}"))? {
            let entry = entry.cannot(|| format!("list {path:?}"))?;
            self.entries += 1;
            if self.entries > MAX_ENTRIES {
                return Err(err!(
                    Invalid,
                    "{path:?} takes the tree past its limit of 10 million entries"
                ));
            }
            let text = |what: &str, raw: std::ffi::OsString| {
                raw.into_string().map(String::into_boxed_str).map_err(|_| {
                    err!(
                        Invalid,
                        "the {what} of {:?} is not UTF-8, which a tree requires; change it",
                        entry.path()
                    )
                })
            };
            let name = text("name", entry.file_name())?;
            let kind = entry.file_type().cannot(|| format!("stat {:?}", entry.path()))?;
            if kind.is_file() {
                let size = entry.metadata().cannot(|| format!("stat {:?}", entry.path()))?.len();
                self.disk = self.disk.saturating_add(size.next_multiple_of(BLOCK));
                files.push(name);
            } else if kind.is_dir() {
                below.push(name);
            } else if kind.is_symlink() {
                let target =
                    fs::read_link(entry.path()).cannot(|| format!("read {:?}", entry.path()))?;
                symlinks.push((name, text("target", target.into_os_string())?));
            } else {
                let what = match () {
                    () if kind.is_fifo() => "a FIFO",
                    () if kind.is_socket() => "a socket",
                    () => "a device",
                };
                return Err(err!(
                    Invalid,
                    "{:?} is {what}, and a tree holds only files, directories and symlinks; remove it",
                    entry.path()
                ));
            }
        }
        let mut subdirectories = Vec::new();
        for name in below {
            let index = self.visit(path.join(&*name), depth + 1)?;
            subdirectories.push((name, index));
        }
        let (index, first_file) = (self.directories.len(), self.files.len());
        self.files.extend(files.into_iter().map(|name| (index, name)));
        let files = first_file..self.files.len();
        self.directories.push(Listing { path, files, subdirectories, symlinks });
        Ok(index)
    }
}
