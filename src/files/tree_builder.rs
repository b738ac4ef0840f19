//! A tree while it is being made: its shape is known before its files are, and its messages come last.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::OnceLock;

use super::disk::Stat;
use crate::digest::{Blob, Digest};
use crate::error::Result;
use crate::tree::{Directory, Entry, Kind, Properties};

#[derive(Default)]
pub(super) struct TreeBuilder {
    pub properties: Properties,
    pub entries: BTreeMap<Box<str>, Node>,
}

pub(super) enum Node {
    Directory(TreeBuilder),
    /// A symlink, or a file that has been read.
    Known(Kind, Properties),
    Unread(Box<Unread>),
}

/// A file on disk. It is left out of the tree unless it is recorded.
pub(super) struct Unread {
    pub path: Box<Path>,
    /// As it was when its directory was listed.
    pub stat: Stat,
    pub found: OnceLock<(Kind, Properties)>,
    /// Whether it lies in an overlay's upper layer.
    pub is_upper: bool,
}

impl Unread {
    pub fn new(path: &Path, stat: Stat) -> Box<Self> {
        Box::new(Self { path: path.into(), stat, found: OnceLock::new(), is_upper: false })
    }

    /// `stat` is from when the file had the bytes of `blob`.
    pub fn record(&self, blob: Blob, stat: &Stat, preserve: bool) {
        let properties = if preserve { stat.properties() } else { Properties::default() };
        self.found.get_or_init(|| (file_kind(blob, stat.mode), properties));
    }
}

#[derive(Clone, Copy)]
pub(super) enum Member<'a> {
    Unread(&'a Unread),
    /// Its bytes are an object's.
    Stored(&'a Blob, &'a Properties),
}

impl<'a> Member<'a> {
    pub fn unread(self) -> Option<&'a Unread> {
        if let Self::Unread(file) = self { Some(file) } else { None }
    }
}

pub(super) fn file_kind(blob: Blob, mode: u32) -> Kind {
    Kind::File { blob, executable: mode & 0o100 != 0 }
}

impl TreeBuilder {
    /// The files, in the order of a flattened tree. Each comes with a hash of its place, which leaves out
    /// the directory at the top: a job may restore that under another name.
    pub fn files(&self) -> Vec<(u64, Member<'_>)> {
        let mut files = Vec::new();
        self.collect(None, &mut files);
        files
    }

    fn collect<'a>(&'a self, place: Option<u64>, files: &mut Vec<(u64, Member<'a>)>) {
        let hash = |place: u64, name: &str| {
            Digest::of([&place.to_le_bytes(), name.as_bytes()].concat()).prefix()
        };
        for (name, node) in &self.entries {
            let member = match node {
                Node::Unread(file) => Member::Unread(file),
                Node::Known(Kind::File { blob, .. }, properties) => {
                    Member::Stored(blob, properties)
                }
                _ => continue,
            };
            files.push((hash(place.unwrap_or(0), name), member));
        }
        for (name, node) in &self.entries {
            if let Node::Directory(directory) = node {
                directory.collect(Some(place.map_or(0, |place| hash(place, name))), files);
            }
        }
    }

    /// Tells `found` of each symlink's target.
    pub fn symlinks(&self, found: &mut impl FnMut(&str)) {
        for node in self.entries.values() {
            match node {
                Node::Directory(below) => below.symlinks(found),
                Node::Known(Kind::Symlink(target), _) => found(target),
                _ => {}
            }
        }
    }

    /// Has `store` take the message of each directory below this one, the lowest first, and returns this
    /// one's. `path` is for errors.
    pub fn encode(
        self,
        path: &Path,
        store: &mut impl FnMut(Vec<u8>) -> Result<Blob>,
    ) -> Result<Vec<u8>> {
        let mut entries = Vec::new();
        for (name, node) in self.entries {
            let found = match node {
                Node::Directory(below) => {
                    let message = below.encode(&path.join(&*name), store)?;
                    Some((Kind::Directory(store(message)?), Properties::default()))
                }
                Node::Known(kind, properties) => Some((kind, properties)),
                Node::Unread(file) => file.found.into_inner(),
            };
            entries.extend(found.map(|(kind, properties)| Entry { name, kind, properties }));
        }
        Directory::encode(entries, self.properties)
            .map_err(|error| error.about(format_args!("{path:?} cannot be a tree")))
    }
}
