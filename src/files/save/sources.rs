//! Finding the sources of a checkout, and comparing them with a tree.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::ffi::OsString;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::FileType;

use super::git::Listing;
use super::paths::Target;
use super::{Index, Selection, stage};
use crate::digest::{Digest, Hasher};
use crate::error::{Context, Result, err};
use crate::files::disk::{self, Stat};
use crate::files::tree_builder::{Node, TreeBuilder, file_kind};
use crate::parallel;
use crate::tree::{FlatTree, Kind, MAX_DEPTH, Time};

/// A file, symlink or directory. In a list of them, a directory comes before what is in it.
pub(super) struct Source {
    pub path: PathBuf,
    pub stat: Stat,
    target: Option<OsString>,
    parent: Option<usize>,
    /// Whether git tracks it, if git has listed it.
    pub is_tracked: Option<bool>,
    /// Whether the save has a source of this name.
    pub is_recorded: bool,
    /// Its time in the save, if it is unchanged since.
    pub unchanged: Option<Time>,
}

/// Which entries of a directory are sources.
#[derive(Clone, Copy, PartialEq)]
enum Filter {
    All,
    Listed,
    /// Within a saved path. A restore leaves those as they are, so they too have to be dated.
    Tracked,
}

pub(super) struct Sources<'a> {
    pub selection: &'a Selection,
    pub listing: &'a Listing,
    index: &'a Index,
    paths: HashSet<&'a Path>,
    /// The directories above the paths.
    holders: HashSet<&'a Path>,
}

impl<'a> Sources<'a> {
    pub fn new(
        selection: &'a Selection,
        listing: &'a Listing,
        index: &'a Index,
        targets: impl Iterator<Item = &'a Target>,
    ) -> Self {
        let paths: HashSet<&Path> = targets.flat_map(|it| [&*it.path, &it.real]).collect();
        let holders = paths.iter().flat_map(|path| path.ancestors().skip(1)).collect();
        Self { selection, listing, index, paths, holders }
    }

    pub fn is_in_path(&self, path: &Path) -> bool {
        path.ancestors().any(|step| self.paths.contains(step))
    }

    /// The real paths of the directories that `--sources` names.
    pub fn named(&self) -> Result<Vec<PathBuf>> {
        let find = |typed: &PathBuf| {
            let path = typed.canonicalize().cannot(|| format!("find the sources {typed:?}"))?;
            let is_other = |step| self.paths.contains(step) || self.selection.is_cache(step);
            if !path.is_dir() || path.ancestors().any(is_other) {
                return Err(err!(
                    Invalid,
                    "--sources needs a directory outside the saved paths, and {typed:?} is none"
                ));
            }
            Ok(path)
        };
        self.selection.sources.iter().map(find).collect()
    }

    /// `top`, and the sources below it. A directory of which git lists nothing is all sources, since
    /// somebody has named it.
    pub fn at(&self, top: &Path) -> Result<Vec<Source>> {
        let mut sources = Vec::new();
        if let Some(stat) = Stat::of(top)? {
            let filter = match self.paths.contains(top) {
                true => Filter::Tracked,
                false if self.listing.has_any(top) => Filter::Listed,
                false => Filter::All,
            };
            let is_inside = self.listing.top.as_ref().is_some_and(|it| top.starts_with(it));
            let filter =
                if is_inside && self.listing.get(top).is_none() { filter } else { Filter::All };
            sources.push(self.source(top.into(), stat, None, None));
            self.walk(&mut sources, filter, 0)?;
        }
        Ok(sources)
    }

    fn source(
        &self,
        path: PathBuf,
        stat: Stat,
        target: Option<OsString>,
        parent: Option<usize>,
    ) -> Source {
        let is_tracked = self.listing.get(&path);
        Source { path, stat, target, parent, is_tracked, is_recorded: false, unchanged: None }
    }

    /// Adds what is in the last of `sources`.
    fn walk(&self, sources: &mut Vec<Source>, filter: Filter, depth: usize) -> Result<()> {
        let parent = sources.len() - 1;
        let directory = sources[parent].path.clone();
        if depth >= MAX_DEPTH {
            return Err(err!(
                Invalid,
                "{directory:?} lies deeper than a tree's limit of 256 levels"
            ));
        }
        let is_checkout =
            self.listing.top.as_ref() == Some(&directory) && self.listing.get(&directory).is_none();
        let filter = if is_checkout && filter == Filter::All { Filter::Listed } else { filter };
        let listed = match disk::list(&directory) {
            // Such as the volume of a container, from which this user has built nothing.
            Err(error) if error.errno() == Some(libc::EACCES) => return Ok(()),
            listed => disk::unless_gone(listed)?.unwrap_or_default(),
        };
        for disk::Found { name, stat, target } in listed {
            let path = directory.join(&name);
            let filter = if self.paths.contains(&*path) { Filter::Tracked } else { filter };
            let is_source = match filter {
                Filter::All => true,
                Filter::Listed => self.listing.has_any(&path),
                Filter::Tracked => self.listing.has_tracked(&path),
            };
            let is_plain = matches!(
                stat.kind(),
                FileType::RegularFile | FileType::Directory | FileType::Symlink
            );
            if !is_source
                || !is_plain
                || name == ".git"
                || stage::is_stage(&name)
                || self.selection.is_cache(&path)
            {
                continue;
            }
            let (source, count) = (self.source(path, stat, target, Some(parent)), sources.len());
            let is_opaque = filter == Filter::Listed && source.is_tracked.is_some();
            sources.push(source);
            if stat.is_dir() {
                self.walk(sources, if is_opaque { Filter::All } else { filter }, depth + 1)?;
                // Git knows no empty directory, so a clone would lack this one.
                if sources.len() == count + 1 && filter != Filter::All {
                    sources.pop();
                }
            }
        }
        Ok(())
    }

    /// What lies below `directory` and is neither a source nor in one of the paths: the files, and the topmost
    /// directories with files, that git ignores. Stages do not count.
    pub fn ignored(&self, directory: &Path) -> Box<dyn Iterator<Item = PathBuf> + '_> {
        let Ok(entries) = fs::read_dir(directory) else {
            return Box::new(std::iter::once(directory.into()));
        };
        Box::new(entries.flatten().flat_map(|entry| {
            let (path, name) = (entry.path(), entry.file_name());
            let is_known = name == ".git"
                || stage::is_stage(&name)
                || self.paths.contains(&*path)
                || self.selection.is_cache(&path)
                || self.listing.get(&path).is_some();
            let is_dir = entry.file_type().is_ok_and(|kind| kind.is_dir());
            if is_dir && !is_known && (self.listing.has_any(&path) || self.holders.contains(&*path))
            {
                return self.ignored(&path);
            }
            let has_files = !is_known && (!is_dir || self.ignored(&path).next().is_some());
            Box::new(has_files.then_some(path).into_iter())
        }))
    }

    /// The entry that `source` has in a tree, unless it cannot be read or recorded.
    fn kind(&self, source: &mut Source) -> Option<Kind> {
        if let Some(target) = &source.target {
            return Some(Kind::Symlink(target.to_str()?.into()));
        }
        let content = self.index.content(&source.path, &source.stat).inspect_err(|_| {
            log::warn!("the source {:?} cannot be read, so it counts as changed", source.path);
        });
        let (content, stat) = content.ok()??;
        source.stat = stat;
        Some(file_kind(content.blob, stat.mode))
    }

    fn kinds(&self, sources: &mut [Source]) -> Result<Vec<Option<Kind>>> {
        let kind =
            |source: &mut Source| if source.stat.is_dir() { None } else { self.kind(source) };
        let chunks = parallel::map(parallel::cores(), sources.chunks_mut(32), |chunk| {
            Ok(Vec::from_iter(chunk.iter_mut().map(kind)))
        });
        Ok(chunks?.concat())
    }

    /// A hash of the names and contents of `sources`, which lie at `top`.
    pub fn digest(&self, top: &Path, sources: &mut [Source]) -> Result<Digest> {
        let (kinds, mut hasher) = (self.kinds(sources)?, Hasher::default());
        for (source, kind) in sources.iter().zip(kinds).filter(|(it, _)| !it.stat.is_dir()) {
            let content = match (kind, &source.target) {
                (_, Some(target)) => [b"-> ", target.as_bytes()].concat(),
                (Some(Kind::File { blob, executable }), _) => {
                    format!("{} {executable}", blob.digest).into()
                }
                _ => format!("unread {:?}", source.stat.version.changed).into(),
            };
            let name = source.path.strip_prefix(top).unwrap_or(&source.path).as_os_str();
            [name.as_bytes(), b"\0", &content, b"\0"].iter().for_each(|it| hasher.update(it));
        }
        Ok(hasher.blob().digest)
    }

    /// Where the symlinks among `sources` lead beyond `top`: to files, or to other sources of the checkout.
    pub fn linked(&self, top: &Path, sources: &[Source]) -> BTreeSet<PathBuf> {
        let links = sources.iter().filter(|source| source.target.is_some());
        let is_input = |real: &PathBuf| {
            let is_in_checkout = real.starts_with(&self.selection.workspace.root);
            !real.starts_with(top)
                && !self.is_in_path(real)
                && if is_in_checkout { self.listing.has_any(real) } else { real.is_file() }
        };
        links.filter_map(|link| link.path.canonicalize().ok()).filter(is_input).collect()
    }

    /// The digests and times of the sources at `top`, as a tree whose files are stored nowhere.
    pub fn tree_builder(&self, top: &Path) -> Result<TreeBuilder> {
        let mut sources = self.at(top)?;
        let kinds = self.kinds(&mut sources)?;
        let mut directories = HashMap::<usize, TreeBuilder>::new();
        for (number, (source, kind)) in sources.iter().zip(kinds).enumerate().rev() {
            let properties = source.stat.properties();
            let own = TreeBuilder { properties, ..directories.remove(&number).unwrap_or_default() };
            let Some(parent) = source.parent else { return Ok(own) };
            let node = match kind {
                Some(kind) => Node::Known(kind, properties),
                None if source.stat.is_dir() => Node::Directory(own),
                None => continue,
            };
            // A name that a tree cannot have goes unrecorded, and so counts as changed.
            if let Some(name) = source.path.file_name().and_then(|name| name.to_str()) {
                directories.entry(parent).or_default().entries.insert(name.into(), node);
            }
        }
        Ok(TreeBuilder::default())
    }

    /// Notes which of the `sources` of one directory are as `flat_tree` has them at `top`.
    pub fn compare(&self, sources: &mut [Source], flat_tree: &FlatTree, top: usize) -> Result<()> {
        let named = |folder| {
            flat_tree.children(folder).map(move |it| ((folder, flat_tree.name(it).as_bytes()), it))
        };
        let children: HashMap<_, _> = flat_tree.span(top).flat_map(named).collect();
        // For each directory: its folder in the save, how many entries it has, and how many of those the save has.
        let mut directories = HashMap::from([(0, (top, 0, 0))]);
        let kinds = self.kinds(sources)?;
        for (number, (source, kind)) in sources.iter_mut().zip(kinds).enumerate() {
            let Some((folder, count, known)) =
                source.parent.and_then(|it| directories.get_mut(&it))
            else {
                continue;
            };
            let name = source.path.file_name().unwrap_or_default().as_bytes();
            let old = flat_tree.directory(*folder).find(name);
            source.is_recorded = old.is_some();
            (*count, *known) = (*count + 1, *known + usize::from(source.is_recorded));
            source.unchanged = old
                .filter(|old| Some(&old.kind) == kind.as_ref())
                .and_then(|old| old.properties.modified);
            if let Some(&child) = children.get(&(*folder, name)).filter(|_| source.stat.is_dir()) {
                directories.insert(number, (child, 0, 0));
            }
        }
        // A directory is unchanged if it has the same names. Cargo looks at its time to notice a removal.
        for (number, (folder, count, known)) in directories {
            let old = flat_tree.directory(folder);
            if let Some(source) =
                sources.get_mut(number).filter(|_| [count, known] == [old.len(); 2])
            {
                source.unchanged = old.properties.modified;
            }
        }
        Ok(())
    }
}

/// Make and cargo go by the time of what a symlink leads to, so that has to show the symlink's change.
pub(super) fn follow_changed_symlinks(sources: &mut [Source]) {
    let changed = sources.iter().filter(|it| it.target.is_some() && it.unchanged.is_none());
    let targets: HashSet<PathBuf> =
        changed.filter_map(|link| link.path.canonicalize().ok()).collect();
    for source in sources.iter_mut().filter(|_| !targets.is_empty()) {
        source.unchanged.take_if(|_| source.path.ancestors().any(|path| targets.contains(path)));
    }
}
