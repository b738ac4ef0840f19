//! Where a job runs, and names for its paths that mean the same in every checkout and home directory.

use std::path::{Component, Path, PathBuf};

use crate::error::{Context, Result};
use crate::os::real_path;

/// All of its paths are real ones.
pub(crate) struct Workspace {
    pub(super) cwd: PathBuf,
    /// The checkout, or without one, the working directory.
    pub root: PathBuf,
    pub is_checkout: bool,
    /// The git work tree around the working directory, though it may hold the home directory.
    pub(super) work_tree: Option<PathBuf>,
    pub(super) home: Option<PathBuf>,
}

pub(super) fn has_git(directory: &Path) -> bool {
    directory.join(".git").symlink_metadata().is_ok()
}

impl Workspace {
    pub fn find() -> Result<Self> {
        let cwd = std::env::current_dir().cannot(|| "find the working directory")?;
        let home =
            std::env::home_dir().filter(|home| home.is_absolute()).map(|home| real_path(&home));
        let work_tree = cwd.ancestors().find(|directory| has_git(directory)).map(Path::to_owned);
        let mut workspace = Self { root: cwd.clone(), cwd, is_checkout: false, work_tree, home };
        // A home directory under git ignores nearly everything, and none of that is build output.
        if let Some(top) = &workspace.work_tree
            && !workspace.holds_home(top)
        {
            (workspace.root, workspace.is_checkout) = (top.into(), true);
        }
        Ok(workspace)
    }

    /// The address that the checkout was cloned from.
    pub fn origin(&self) -> Option<String> {
        super::git::origin(self.is_checkout.then_some(&self.root)?)
    }

    pub(super) fn holds_home(&self, real: &Path) -> bool {
        real.parent().is_none() || self.home.as_ref().is_some_and(|home| home.starts_with(real))
    }

    /// `typed` in full. It keeps its symlinks, but for those on the way to the checkout or to home.
    pub(super) fn absolute(&self, typed: &Path) -> PathBuf {
        let mut path = PathBuf::new();
        for part in self.cwd.join(typed).components() {
            if part == Component::ParentDir {
                path = real_path(&path);
                path.pop();
            } else {
                path.push(part);
            }
        }
        let below = |base: &PathBuf| {
            if path.starts_with(base) {
                return Some(path.clone());
            }
            let steps = path.ancestors().skip(1).map(|step| (step, real_path(step)));
            let (step, real) = steps.filter(|(_, real)| real.starts_with(base)).last()?;
            Some(real.join(path.strip_prefix(step).ok()?))
        };
        below(&self.root).or_else(|| below(self.home.as_ref()?)).unwrap_or(path)
    }

    /// What a save calls the absolute `path`: `./out`, `~/.npm` or `/opt/sdk`.
    pub(super) fn place(&self, path: &Path) -> String {
        let below = |(name, base): (&str, Option<&PathBuf>)| {
            Some(Path::new(name).join(path.strip_prefix(base?).ok()?))
        };
        let places = [(".", Some(&self.root)), ("~", self.home.as_ref())].into_iter();
        let place = places.filter_map(below).min_by_key(|place| place.components().count());
        place.as_deref().unwrap_or(path).components().as_path().to_string_lossy().into_owned()
    }

    /// Where `place` lies for this job.
    pub(super) fn path_of(&self, place: &str) -> Option<PathBuf> {
        match Path::new(place).strip_prefix("~") {
            Ok(below) => Some(self.home.as_ref()?.join(below)),
            Err(_) => Some(self.root.join(place).components().collect()),
        }
    }

    /// Such as `~/.npm`. No build is dated against it.
    pub(super) fn is_tools_own(&self, path: &Path) -> bool {
        !(self.is_checkout && path.starts_with(&self.root))
            && (self.home.iter().filter_map(|home| path.strip_prefix(home).ok()))
                .any(|below| below.as_os_str().as_encoded_bytes().starts_with(b"."))
    }

    /// The absolute paths that bind a save of `paths` if it contains them: the checkout's, also as the shell
    /// spells it in `$PWD`, and for a save of something in the home directory, that.
    pub(super) fn bindings(
        &self,
        mut paths: impl Iterator<Item = impl AsRef<Path>>,
    ) -> Vec<PathBuf> {
        let shell = std::env::var_os("PWD").map(PathBuf::from).filter(|pwd| pwd.is_absolute());
        let spelt = shell.and_then(|pwd| {
            pwd.ancestors().find(|step| real_path(step) == self.root).map(Path::to_owned)
        });
        let is_in_home =
            paths.any(|path| self.place(&self.absolute(path.as_ref())).starts_with('~'));
        let all = [Some(self.root.clone()), spelt, self.home.clone().filter(|_| is_in_home)];
        let mut bindings =
            Vec::from_iter(all.into_iter().flatten().filter(|it| it.parent().is_some()));
        bindings.dedup();
        bindings
    }

    /// Whether a save that is bound to `path` works here.
    pub(super) fn is_at(&self, path: &str) -> bool {
        let real = real_path(path.as_ref());
        let mut bases = [Some(&self.root), self.home.as_ref()].into_iter().flatten();
        bases.any(|base| *base == real || base.to_string_lossy() == path)
    }
}
