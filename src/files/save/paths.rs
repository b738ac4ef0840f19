//! The paths of a job as they lie on disk, and pairing them with those of a save.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use super::pattern::{Exclusions, plain};
use super::{Selection, Workspace, stage};
use crate::error::{Error, Result, err};
use crate::files::disk::{self, Stat};
use crate::os::real_path;
use crate::pack::{Manifest, SavedPath};

/// A path that was typed, or that a pattern has matched.
#[derive(Clone)]
pub(super) struct Target {
    pub typed: PathBuf,
    /// In full, with its symlinks.
    pub path: PathBuf,
    /// Where those lead. Unlike below a path, they are followed.
    pub real: PathBuf,
    /// Each that was followed, with its owner at that moment.
    symlinks: Vec<(PathBuf, u32)>,
    pub is_match: bool,
}

impl Target {
    fn new(workspace: &Workspace, typed: &Path, is_match: bool) -> Self {
        let path = workspace.absolute(typed);
        let typed = Some(plain(typed)).filter(|it| it != Path::new("")).unwrap_or(".".into());
        let (real, symlinks) = resolve(&path);
        Self { typed, real, symlinks, path, is_match }
    }

    pub fn last_component(&self) -> String {
        self.typed.file_name().map_or(".".into(), |name| name.to_string_lossy().into_owned())
    }

    pub fn unfinished(&self) -> Error {
        let typed = &self.typed;
        err!(
            Invalid,
            "a restore has left {typed:?} unfinished; restore it again, with --exact if it holds no other work"
        )
    }

    /// Root must not be led by a user's symlink to where that user could not write.
    pub fn check_way(&self) -> Result<()> {
        if self.symlinks.is_empty() || !stage::is_root() {
            return Ok(());
        }
        let owner = self.real.ancestors().find_map(|step| Stat::of(step).ok()?).map(|it| it.uid);
        self.symlinks.iter().find(|&&(_, uid)| uid != 0 && Some(uid) != owner).map_or(Ok(()), |(link, _)| {
            Err(err!(
                Denied,
                "{link:?} is a user's symlink to a place that is not theirs; run this as that user"
            ))
        })
    }
}

/// As [`real_path`], but also through a symlink to what does not exist yet. With it come the symlinks and their owners.
fn resolve(path: &Path) -> (PathBuf, Vec<(PathBuf, u32)>) {
    let steps =
        |path: &Path| Vec::from_iter(path.components().rev().map(|it| it.as_os_str().to_owned()));
    let (mut real, mut rest, mut symlinks) = (PathBuf::new(), steps(path), Vec::new());
    while let Some(name) = rest.pop() {
        match name.as_encoded_bytes() {
            b"." => continue,
            b".." => _ = real.pop(),
            _ => real.push(name),
        }
        if symlinks.len() < 40
            && let Some((target, owner)) = disk::read_symlink(&real)
        {
            symlinks.push((real.clone(), owner));
            real.pop();
            rest.extend(steps(target.as_ref()));
        }
    }
    (real, symlinks)
}

/// For each target, whether the way to it leads through another. Such a one is dealt with as a part of the
/// other: by its own name, a restore would follow whatever symlinks the save has put on the way.
pub(super) fn nested<'a>(targets: impl Iterator<Item = &'a Target> + Clone) -> Vec<bool> {
    // Of several with one real path, the first that is no symlink stands for all.
    let mut outermost = HashMap::new();
    for is_direct in [true, false] {
        for (index, target) in targets.clone().enumerate() {
            if (target.real == target.path) == is_direct {
                outermost.entry(&*target.real).or_insert(index);
            }
        }
    }
    let is_nested = |(index, target): (usize, &Target)| {
        let is_in_other = |real: &Path| {
            real.ancestors().any(|step| outermost.get(step).is_some_and(|&other| other != index))
        };
        is_in_other(&target.real)
            || target.real != target.path
                && target.path.ancestors().skip(1).any(|step| is_in_other(&real_path(step)))
    };
    targets.enumerate().map(is_nested).collect()
}

/// A target, and the path of the save that it stands for, if any.
pub(super) struct Pair<'a> {
    pub target: Target,
    pub saved: Option<&'a SavedPath>,
}

impl Selection {
    pub(super) fn is_cache(&self, real: &Path) -> bool {
        self.cache.iter().any(|cache| cache.as_os_str() == real.as_os_str())
    }

    /// Whether the store or the working directory lies in it, so that it must stay in its place.
    pub(super) fn holds_own_place(&self, real: &Path) -> bool {
        self.cache.iter().chain([&self.workspace.cwd]).any(|it| it.starts_with(real))
    }

    /// The literal paths, whether they exist or not, and what the patterns match on disk.
    pub(super) fn targets(&self, exclusions: &Exclusions) -> Vec<Target> {
        let (workspace, mut targets) = (&self.workspace, Vec::new());
        let is_cache = |typed: &Path| {
            self.cache.iter().any(|it| it.file_name() == typed.file_name())
                && self.is_cache(&real_path(typed))
        };
        for pattern in &self.paths {
            if pattern.is_literal() {
                targets.push(Target::new(workspace, &pattern.typed, false));
                continue;
            }
            let skipped = |typed: &Path| is_cache(typed) || exclusions.has_match(&plain(typed));
            let matches =
                pattern.expand(&|typed| typed != pattern.base || typed.exists(), &skipped);
            targets.extend(matches.iter().map(|typed| Target::new(workspace, typed, true)));
        }
        distinct(targets)
    }

    /// As [`Self::targets`], with what the patterns match in the save. Fails if the save is of no use for them.
    pub(super) fn pair<'a>(&self, manifest: &'a Manifest) -> Result<Vec<Pair<'a>>> {
        let workspace = &self.workspace;
        let place = |saved: &'a SavedPath| Some((workspace.path_of(saved.place.as_ref()?)?, saved));
        let by_path: HashMap<_, _> = manifest.paths.iter().filter_map(place).collect();
        let mut targets = self.targets(&Exclusions::new(&manifest.exclude)?);
        for pattern in self.paths.iter().filter(|pattern| !pattern.is_literal()) {
            let base = workspace.absolute(&pattern.base);
            let below = by_path.keys().filter_map(|path| path.strip_prefix(&base).ok());
            let matches = below.filter(|below| pattern.matches(below));
            targets.extend(matches.map(|it| Target::new(workspace, &pattern.base.join(it), true)));
        }
        let targets = distinct(targets);
        let saved = match (&self.paths[..], &manifest.paths[..]) {
            ([given], [only]) if given.is_literal() => vec![Some(only)],
            _ if by_path.is_empty() => self.pair_by_name(&targets, &manifest.paths)?,
            _ => targets.iter().map(|target| by_path.get(&target.path).copied()).collect(),
        };
        if saved.iter().flatten().all(|saved| saved.entry.is_none()) {
            let names = manifest.paths.iter().map(|it| it.place.as_ref().unwrap_or(&it.name));
            return Err(err!(
                Missing,
                "it has none of these paths, but {:?}",
                Vec::from_iter(names)
            ));
        }
        Ok(targets.into_iter().zip(saved).map(|(target, saved)| Pair { target, saved }).collect())
    }

    /// Format 2 recorded only the last component of each path.
    fn pair_by_name<'a>(
        &self,
        targets: &[Target],
        saved: &'a [SavedPath],
    ) -> Result<Vec<Option<&'a SavedPath>>> {
        let ambiguous =
            || err!(Missing, "an earlier release made it, and did not record where each path lay");
        if !self.paths.iter().all(|pattern| pattern.is_literal()) {
            return Err(ambiguous());
        }
        let mut taken = HashSet::new();
        let pair = |target: &Target| {
            let name = target.last_component();
            let mut alike = saved.iter().filter(|saved| saved.name == name);
            match (alike.next(), alike.next()) {
                (Some(only), None) if taken.insert(&only.name) => Ok(Some(only)),
                (None, _) => Ok(None),
                _ => Err(ambiguous()),
            }
        };
        targets.iter().map(pair).collect()
    }
}

/// In order, so that a save does not depend on how its paths were typed.
fn distinct(mut targets: Vec<Target>) -> Vec<Target> {
    targets.sort_by(|one, other| (&one.path, one.is_match).cmp(&(&other.path, other.is_match)));
    targets.dedup_by(|later, first| later.path == first.path);
    targets
}
