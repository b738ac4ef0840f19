//! The paths of a save: what they are called, which lie within others, and what is left out below them.

use std::collections::HashSet;
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use globset::{Glob, GlobSet, GlobSetBuilder};

use crate::error::{Context, Result, err};
use crate::os::real_path;
use crate::tree::save::SavedPath;

/// By this, a path is paired with one of another job.
pub(super) fn last_component(path: &Path) -> String {
    path.file_name().map_or(".".into(), |name| name.to_string_lossy().into_owned())
}

/// Without `./` and doubled or trailing slashes.
fn plain(path: &Path) -> PathBuf {
    path.components().filter(|part| *part != Component::CurDir).collect()
}

/// What tells `path` from others in a key: the same for every checkout and every home directory.
pub(crate) fn identity_of(path: &Path) -> PathBuf {
    let below = |base: Option<PathBuf>| path.strip_prefix(base?).ok();
    (below(std::env::current_dir().ok()).map(plain))
        .or_else(|| Some(Path::new("~").join(plain(below(std::env::home_dir())?))))
        .unwrap_or_else(|| plain(path))
}

/// For each path, whether the way to it leads through another that `counts`. Such a one is dealt with as a part of
/// the other: by its own name, a restore would follow whatever symlinks the save has put on the way.
pub(super) fn nested(paths: &[PathBuf], counts: impl Fn(usize) -> bool) -> Result<Vec<bool>> {
    let absolute = |path| std::path::absolute(path).cannot(|| format!("find {path:?}"));
    let absolute = paths.iter().map(absolute).collect::<Result<Vec<_>>>()?;
    let ends = Vec::from_iter(absolute.iter().map(|path| real_path(path)));
    let is_nested = |(index, path): (usize, &PathBuf)| {
        // Above a `..`, the way has left those directories again.
        let way = path.ancestors().skip(1).take_while(|step| step.file_name().is_some());
        let way = Vec::from_iter(way.map(real_path));
        ends.iter().enumerate().filter(|&(other, _)| other != index && counts(other)).any(
            |(other, end)| match *end == ends[index] {
                true => other < index,
                false => way.iter().chain([&ends[index]]).any(|step| step.starts_with(end)),
            },
        )
    };
    Ok(absolute.iter().enumerate().map(is_nested).collect())
}

/// For each of `paths`, the entry of the tree's root that it stands for, if any.
pub(super) fn pair<'a>(paths: &[PathBuf], saved: &'a [SavedPath]) -> Vec<Option<&'a str>> {
    if let ([_], [only]) = (paths, saved) {
        return vec![only.entry.as_deref()];
    }
    let mut unpaired = Vec::from_iter(saved);
    let take = |path: &PathBuf| {
        let name = last_component(path);
        let given = paths.iter().filter(|other| last_component(other) == name).count();
        if saved.iter().filter(|saved| saved.name == name).count() > given {
            log::warn!(
                "the save has more paths called {name:?} than were given, and they pair up in order"
            );
        }
        unpaired.remove(unpaired.iter().position(|saved| saved.name == name)?).entry.as_deref()
    };
    paths.iter().map(take).collect()
}

/// Files and directories, by whatever path they are met.
pub(super) struct Inodes(HashSet<(u64, u64)>);

impl Inodes {
    pub fn of<'a>(paths: impl IntoIterator<Item = &'a PathBuf>) -> Self {
        let found = paths.into_iter().filter_map(|path| path.metadata().ok());
        Self(found.map(|meta| (meta.dev(), meta.ino())).collect())
    }

    pub fn has(&self, meta: &Metadata) -> bool {
        self.0.contains(&(meta.dev(), meta.ino()))
    }
}

/// The patterns of `--exclude`. As with tar, one may match from any slash on, and `*` matches slashes.
pub(crate) struct Exclusions(GlobSet);

impl Exclusions {
    pub fn new(patterns: &[String]) -> Result<Self> {
        let invalid =
            |cause| err!(Invalid, "--exclude: {cause}; put a special character in [brackets]");
        let mut set = GlobSetBuilder::new();
        for pattern in patterns {
            let pattern = plain(pattern.as_ref()).to_string_lossy().into_owned();
            set.add(Glob::new(&pattern).map_err(invalid)?);
            set.add(Glob::new(&format!("*/{pattern}")).map_err(invalid)?);
        }
        set.build().map(Self).map_err(invalid)
    }

    pub(super) fn has(&self, path: &Path) -> bool {
        !self.0.is_empty() && self.0.is_match(path)
    }
}
