//! Finding all that a tree is made of, in time that depends on its distinct parts only.

use std::collections::HashMap;

use super::decoding::Decoding;
use super::message::{Directory, Kind, check_size};
use super::{MAX_DEPTH, MAX_ENTRIES, Properties};
use crate::digest::{Blob, Digest};
use crate::error::{Error, Result, err};
use crate::store::{Store, StoredFile};

/// The distinct objects of a tree, as far as its messages could be read.
#[derive(Default)]
pub(crate) struct Members {
    pub files: Vec<Blob>,
    /// Each after all that lie below it.
    pub directories: Vec<Digest>,
    /// For each of those, how many levels lie below it.
    pub heights: Vec<usize>,
    /// Directories whose messages are not at hand.
    pub unread: Vec<Digest>,
    /// With every use of a repeated subtree counted.
    pub entries: u64,
    pub root_properties: Properties,
}

impl Members {
    pub fn sorted_digests(&self) -> Vec<Digest> {
        let files = self.files.iter().map(|blob| &blob.digest);
        let mut all: Vec<_> = files.chain(&self.directories).chain(&self.unread).copied().collect();
        all.sort_unstable();
        all.dedup();
        all
    }
}

/// Reads a directory and its message's size from the store. A damaged message is quarantined.
pub(crate) fn load(store: &Store, digest: Digest) -> Result<Option<(Directory, u64)>> {
    load_with(store, digest, |damaged| store.verify_copy(damaged).map(drop))
}

pub(crate) fn load_with(
    store: &Store,
    digest: Digest,
    on_damage: impl FnOnce(&StoredFile) -> Result<()>,
) -> Result<Option<(Directory, u64)>> {
    if digest == Digest::EMPTY {
        return Ok(Some((Directory::default(), 0)));
    }
    let Some(copy) = store.open_copy(digest)? else { return Ok(None) };
    let no_tree = |error: Error| error.about(format_args!("{digest} is not a tree"));
    check_size(copy.meta.size).map_err(no_tree)?;
    let _room = Decoding::admit(copy.blob())?;
    let bytes = copy.read(0, usize::MAX)?;
    if Digest::of(&bytes) != digest {
        drop((bytes, _room));
        return on_damage(&copy).map(|()| None);
    }
    Ok(Some((Directory::decode(bytes).map_err(no_tree)?, copy.meta.size)))
}

/// Walks the tree at `root`, reading each distinct directory once, and enforces the limits.
pub(crate) fn walk(
    root: Digest,
    load: impl FnMut(Digest) -> Result<Option<(Directory, u64)>>,
) -> Result<Members> {
    let mut walk =
        Walk { root, load, seen: HashMap::new(), entries_read: 0, members: Members::default() };
    walk.members.entries = walk.visit(root, 0)?.entries;
    let mut members = walk.members;
    members.files.sort_unstable_by_key(|blob| (blob.digest, blob.size));
    members.files.dedup();
    Ok(members)
}

/// The limit that a tree of this depth and so many entries exceeds, if any.
pub(super) fn excess(depth: usize, entries: u64) -> Option<&'static str> {
    if depth > MAX_DEPTH {
        return Some("it is deeper than the limit of 256 levels");
    }
    (entries > MAX_ENTRIES).then_some("it expands to more than the limit of 10 million entries")
}

struct Walk<L> {
    root: Digest,
    load: L,
    seen: HashMap<Digest, Extent>,
    entries_read: u64,
    members: Members,
}

/// The measurements of a directory with all below it.
#[derive(Clone, Copy, Default)]
struct Extent {
    height: usize,
    entries: u64,
    message_size: Option<u64>,
}

impl<L: FnMut(Digest) -> Result<Option<(Directory, u64)>>> Walk<L> {
    fn refuse(&self, why: &str) -> Error {
        err!(NotATree, "{} is not a tree: {why}", self.root)
    }

    fn check(&self, depth: usize, entries: u64) -> Result<()> {
        excess(depth, entries).map_or(Ok(()), |why| Err(self.refuse(why)))
    }

    fn visit(&mut self, digest: Digest, depth: usize) -> Result<Extent> {
        if let Some(&extent) = self.seen.get(&digest) {
            return self.check(depth + extent.height, 0).map(|()| extent);
        }
        self.check(depth, self.entries_read)?;
        let mut extent = Extent::default();
        match (self.load)(digest)? {
            None => self.members.unread.push(digest),
            Some((directory, size)) => {
                extent.message_size = Some(size);
                extent.entries = directory.len() as u64;
                self.entries_read += extent.entries;
                if depth == 0 {
                    self.members.root_properties = directory.properties;
                }
                for child in self.take_in(directory) {
                    let below = self.visit(child.digest, depth + 1)?;
                    if below.message_size.is_some_and(|size| size != child.size) {
                        return Err(
                            self.refuse(&format!("it gives a wrong size for {}", child.digest))
                        );
                    }
                    extent.height = extent.height.max(below.height + 1);
                    extent.entries += below.entries;
                    self.check(depth, extent.entries)?;
                }
                self.members.directories.push(digest);
                self.members.heights.push(extent.height);
            }
        }
        self.seen.insert(digest, extent);
        Ok(extent)
    }

    /// Notes the files, and keeps only the subdirectories for the descent.
    fn take_in(&mut self, directory: Directory) -> Vec<Blob> {
        let mut subdirectories = Vec::new();
        for entry in directory.entries() {
            match entry.kind {
                Kind::File { blob, .. } => self.members.files.push(blob),
                Kind::Directory(blob) => subdirectories.push(blob),
                Kind::Symlink(_) => {}
            }
        }
        subdirectories
    }
}
