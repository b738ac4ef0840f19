//! Paths with wildcards, and the patterns of `--exclude`.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::fs;
use std::path::{Component, Path, PathBuf};

use globset::{Glob, GlobBuilder, GlobMatcher, GlobSet, GlobSetBuilder};

use super::stage;
use crate::error::{Result, err};

/// A path as it was typed, which may have `*`, `?`, `[…]` and `**`.
pub(crate) struct Pattern {
    pub typed: PathBuf,
    /// The start that has no wildcard, or that exists as typed.
    pub(super) base: PathBuf,
    parts: Vec<Part>,
}

enum Part {
    Name(OsString),
    Glob(OsString, GlobMatcher),
    AnyDepth,
}

impl Part {
    fn new(name: &OsStr) -> Self {
        let glob = |text: &str| {
            // Braces are the shell's to expand.
            let text = text.replace('{', "[{]").replace('}', "[}]");
            GlobBuilder::new(&text).backslash_escape(false).build().ok()
        };
        match name.to_str().filter(|text| text.contains(['*', '?', '['])) {
            Some("**") => Self::AnyDepth,
            Some(text) if let Some(glob) = glob(text) => {
                Self::Glob(name.into(), glob.compile_matcher())
            }
            _ => Self::Name(name.into()),
        }
    }
}

/// The parts that may come next in a match. One past the last stands for a whole match.
type States = BTreeSet<usize>;

impl Pattern {
    pub fn new(typed: &Path) -> Self {
        let (mut base, mut parts) = (PathBuf::new(), Vec::new());
        for name in typed {
            let part = Part::new(name);
            let exists = || base.join(name).symlink_metadata().is_ok();
            match parts.is_empty() && (matches!(part, Part::Name(_)) || exists()) {
                true => base.push(name),
                false => parts.push(part),
            }
        }
        Self { typed: typed.into(), base, parts }
    }

    /// Everything below `directory`.
    pub(super) fn all_in(directory: &Path) -> Self {
        let parts = vec![Part::AnyDepth, Part::new("*".as_ref())];
        Self { typed: directory.into(), base: directory.into(), parts }
    }

    pub(super) fn is_literal(&self) -> bool {
        self.parts.is_empty()
    }

    /// `state`, and those that follow from it if `**` matches nothing.
    fn from(&self, state: usize) -> impl Iterator<Item = usize> + use<> {
        let skipped = self.parts[state..].iter().take_while(|it| matches!(it, Part::AnyDepth));
        state..=state + skipped.count()
    }

    /// As in a shell, `**` leads through no symlink. Unlike there, wildcards match names that start with a
    /// dot, since a file that is overlooked makes a wrong hit.
    fn step(&self, states: &States, name: &OsStr, is_symlink: bool) -> States {
        let is_wild = name != ".git" && name != "..";
        let next = |&state: &usize| match self.parts.get(state)? {
            Part::Name(text) | Part::Glob(text, _) if text == name => Some(state + 1),
            Part::Glob(_, glob) if is_wild && glob.is_match(name) => Some(state + 1),
            Part::AnyDepth if is_wild && !is_symlink => Some(state),
            _ => None,
        };
        states.iter().filter_map(next).flat_map(|state| self.from(state)).collect()
    }

    /// Whether the path that lies so below the base matches.
    pub(super) fn matches(&self, below: &Path) -> bool {
        let step = |states: States, name| self.step(&states, name, false);
        below.iter().fold(self.from(0).collect(), step).contains(&self.parts.len())
    }

    /// The matches on disk that are `wanted`, in order, but none below another and none that is `skipped`.
    /// A path that a killed restore has left absent counts, so that its stage is cleared.
    pub(super) fn expand(
        &self,
        wanted: &dyn Fn(&Path) -> bool,
        skipped: &dyn Fn(&Path) -> bool,
    ) -> Vec<PathBuf> {
        let (mut found, mut pending) =
            (Vec::new(), vec![(self.base.clone(), self.from(0).collect())]);
        while let Some((path, states)) = pending.pop() {
            let states: States = states;
            let path = if path.as_os_str().is_empty() { ".".into() } else { path };
            if states.contains(&self.parts.len()) && wanted(&path) {
                found.push(path);
                continue;
            }
            for entry in fs::read_dir(&path).into_iter().flatten().flatten() {
                let name = entry.file_name();
                let Ok(kind) = entry.file_type() else { continue };
                let name = match stage::made_for(&name) {
                    Some(absent) if path.join(absent).symlink_metadata().is_err() => absent,
                    _ if stage::is_stage(&name) => continue,
                    _ => &name,
                };
                let next = self.step(&states, name, kind.is_symlink());
                let is_of_use =
                    next.contains(&self.parts.len()) || !next.is_empty() && !kind.is_file();
                if is_of_use && !skipped(&path.join(name)) {
                    pending.push((plain(&path.join(name)), next));
                }
            }
        }
        found.sort();
        found
    }
}

/// Without `./` and doubled or trailing slashes.
pub(super) fn plain(path: &Path) -> PathBuf {
    path.components().filter(|part| *part != Component::CurDir).collect()
}

/// The patterns of `--exclude`. As with tar, one may match from any slash on, and `*` matches slashes.
#[derive(Default)]
pub(crate) struct Exclusions {
    pub(super) patterns: Vec<String>,
    set: GlobSet,
}

impl Exclusions {
    pub fn new(patterns: &[String]) -> Result<Self> {
        let invalid =
            |cause| err!(Invalid, "--exclude: {cause}; put a special character in [brackets]");
        let plain = patterns.iter().map(|it| plain(it.as_ref()).to_string_lossy().into_owned());
        let (patterns, mut set) =
            (Vec::from_iter(BTreeSet::from_iter(plain)), GlobSetBuilder::new());
        for pattern in &patterns {
            set.add(Glob::new(pattern).map_err(invalid)?);
            set.add(Glob::new(&format!("*/{pattern}")).map_err(invalid)?);
        }
        Ok(Self { patterns, set: set.build().map_err(invalid)? })
    }

    /// Whether it leaves out `path`, which lies at or below the `real` path that was `typed` so.
    pub(super) fn has(&self, (typed, real): (&Path, &Path), path: &Path) -> bool {
        !self.set.is_empty()
            && path.strip_prefix(real).is_ok_and(|below| self.set.is_match(typed.join(below)))
    }

    /// Whether it leaves out a match of a pattern, or a directory on the way there.
    pub(super) fn has_match(&self, typed: &Path) -> bool {
        typed.ancestors().any(|step| self.set.is_match(step))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wildcards_match_by_component() {
        for (pattern, below, is_match) in [
            ("**/modules", "modules", true),
            ("**/modules", "a/.b/modules", true),
            ("**/modules", ".git/modules", false),
            ("**/modules", "../modules", false),
            ("*/dist", "a/b/dist", false),
            ("a?/**/[xy]", "ab/y", true),
            ("[id]/out", "[id]/out", true),
            ("{a,b}*", "a", false),
            ("{a,b}*", "{a,b}c", true),
        ] {
            assert_eq!(
                Pattern::new(pattern.as_ref()).matches(below.as_ref()),
                is_match,
                "{pattern} {below}"
            );
        }
    }
}
