//! A tree as it would lie on disk: every directory in every place that it has.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use super::walk::excess;
use super::{Directory, Kind, Properties};
use crate::digest::{Blob, Digest};
use crate::error::{Result, err};
use crate::store::Store;

/// The directories are numbered from the root down: each comes before its subdirectories, which are in
/// the order of their names.
pub(crate) struct FlatTree(Vec<Folder>);

/// It has no path, since a few small messages can name millions of long ones.
struct Folder {
    parent: usize,
    name: Box<str>,
    /// The number after the last that lies below it.
    end: usize,
    blob: Blob,
    directory: Arc<Directory>,
}

/// A regular file, in one of its places.
pub(crate) struct Member {
    pub folder: usize,
    pub name: Box<str>,
    pub blob: Blob,
    pub executable: bool,
    pub properties: Properties,
}

impl FlatTree {
    pub const ROOT: usize = 0;

    /// Has `load` give each directory below `root`, in order.
    pub fn of(
        root: Arc<Directory>,
        mut load: impl FnMut(Blob) -> Result<Arc<Directory>>,
    ) -> Result<Self> {
        let blob = Blob::of(root.message());
        let mut flat_tree =
            Self(vec![Folder { parent: 0, name: "".into(), end: 0, blob, directory: root }]);
        flat_tree.descend(0, &mut 0, &mut load).map(|()| flat_tree)
    }

    /// From the messages in the store, which may come to `limit` bytes with every repetition counted.
    pub fn load(store: &Store, root: Digest, mut limit: u64) -> Result<Self> {
        let mut directories = HashMap::new();
        let mut load = |digest, size: Option<u64>| {
            if let Entry::Vacant(unread) = directories.entry(digest) {
                super::load(store, digest)?
                    .map(|(directory, _)| unread.insert(Arc::new(directory)));
            }
            let found = directories.get(&digest).map(|it| (it.clone(), it.message().len() as u64));
            let (directory, len) = (found.filter(|it| size.is_none_or(|size| size == it.1)))
                .ok_or_else(|| err!(Missing, "{digest} is not in the cache"))?;
            limit = limit
                .checked_sub(len)
                .ok_or_else(|| err!(NotATree, "its messages are too long"))?;
            Ok(directory)
        };
        Self::of(load(root, None)?, |blob| load(blob.digest, Some(blob.size)))
    }

    /// Adds what lies below the last folder.
    fn descend(
        &mut self,
        depth: usize,
        entries: &mut u64,
        load: &mut impl FnMut(Blob) -> Result<Arc<Directory>>,
    ) -> Result<()> {
        let parent = self.0.len() - 1;
        let directory = self.0[parent].directory.clone();
        *entries += directory.len() as u64;
        if let Some(why) = excess(depth, *entries) {
            return Err(err!(NotATree, "it is not a tree: {why}"));
        }
        for entry in directory.entries() {
            if let Kind::Directory(blob) = entry.kind {
                self.0.push(Folder {
                    parent,
                    name: entry.name,
                    end: 0,
                    blob,
                    directory: load(blob)?,
                });
                self.descend(depth + 1, entries, load)?;
            }
        }
        self.0[parent].end = self.0.len();
        Ok(())
    }

    /// `top`, and all that lie below it.
    pub fn span(&self, top: usize) -> Range<usize> {
        top..self.0[top].end
    }

    pub fn directory(&self, folder: usize) -> &Directory {
        &self.0[folder].directory
    }

    pub fn blob(&self, folder: usize) -> Blob {
        self.0[folder].blob
    }

    pub fn name(&self, folder: usize) -> &str {
        &self.0[folder].name
    }

    pub fn children(&self, folder: usize) -> impl Iterator<Item = usize> {
        let within = move |child: usize| (child < self.0[folder].end).then_some(child);
        std::iter::successors(within(folder + 1), move |&child| within(self.0[child].end))
    }

    pub fn child(&self, folder: usize, name: &str) -> Option<usize> {
        self.children(folder).find(|&child| self.name(child) == name)
    }

    /// The tree whose root is `top`.
    pub fn below(&self, top: usize) -> Self {
        let moved = |Folder { parent, name, end, blob, directory }: &Folder| Folder {
            parent: parent.saturating_sub(top),
            name: name.clone(),
            end: end - top,
            blob: *blob,
            directory: directory.clone(),
        };
        Self(self.0[self.span(top)].iter().map(moved).collect())
    }

    /// The messages and the files at and below `top`, some more than once.
    pub fn members(&self, top: usize) -> impl Iterator<Item = Blob> {
        self.span(top).flat_map(|it| self.files_in(it).map(|file| file.blob).chain([self.blob(it)]))
    }

    /// The way from `top` down to `folder`.
    pub fn path(&self, top: usize, folder: usize) -> PathBuf {
        let upwards = std::iter::successors(Some(folder), |&folder| Some(self.0[folder].parent));
        let steps = Vec::from_iter(upwards.take_while(|&folder| folder > top));
        steps.into_iter().rev().map(|folder| self.name(folder)).collect()
    }

    /// In the order of their directories, and then of their names.
    pub fn files(&self) -> impl Iterator<Item = Member> + Clone {
        self.span(Self::ROOT).flat_map(|folder| self.files_in(folder))
    }

    pub fn files_in(&self, folder: usize) -> impl Iterator<Item = Member> + Clone {
        self.directory(folder).entries().filter_map(move |entry| {
            let Kind::File { blob, executable } = entry.kind else { return None };
            Some(Member {
                folder,
                name: entry.name,
                blob,
                executable,
                properties: entry.properties,
            })
        })
    }
}
