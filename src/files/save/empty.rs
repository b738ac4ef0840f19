//! Clearing the paths: of what a killed restore has left, and for the command of `cached`.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use super::extract::Staged;
use super::git::Listing;
use super::lock::{Turn, lock_checkout};
use super::paths::{Target, nested};
use super::plan::{Destination, Goal, Planner};
use super::stage::{self, Stages};
use super::{Exclusions, Policy, Restore, Restored};
use crate::clock;
use crate::error::{Result, err};
use crate::files::destination::is_empty_directory;
use crate::files::disk::{self, Stat};
use crate::tree::{FlatTree, Time};

/// The paths as a command finds them.
pub(crate) struct Emptied {
    /// The paths in the checkout that have kept what was in them.
    kept: Vec<Target>,
    listing: Listing,
    has_removed: bool,
    time: Time,
}

impl Restore<'_> {
    /// Clears what a restore that was killed has left, and empties a directory that it left unfinished.
    pub fn clean_up(&self) -> Result<()> {
        let (mut targets, mut seen) =
            (self.selection.targets(&Exclusions::default()), HashSet::new());
        targets.retain(|Target { real, .. }| {
            stage::existing(real).next().is_some() && seen.insert(real.clone())
        });
        if targets.is_empty() {
            return Ok(());
        }
        let (_turn, mut stages) =
            (lock_checkout(&self.selection.workspace, Turn::Restore)?, Stages::default());
        let (mut destinations, listing) = self.lock_empty(targets, &mut stages)?;
        destinations.retain(|it| stages.all[it.stage].is_unfinished);
        self.clear(destinations, stages, &listing).map(drop)
    }

    /// Empties each output directory, unless a fallback was `restored` there, and removes each ignored file.
    pub fn empty(
        &self,
        exclusions: &Exclusions,
        restored: &Restored,
        is_fallback: bool,
    ) -> Result<Emptied> {
        let workspace = &self.selection.workspace;
        let (_turn, mut stages) = (lock_checkout(workspace, Turn::Restore)?, Stages::default());
        let mut targets = self.selection.targets(exclusions);
        self.end_volumes(
            targets.iter().filter(|it| !(is_fallback && restored.paths.contains_key(&it.real))),
        )?;
        let mut are_nested = nested(targets.iter()).into_iter();
        targets.retain(|Target { real, .. }| {
            are_nested.next() == Some(false)
                && self.policy != Policy::None
                && real.exists()
                && !is_empty_directory(real)
                && !(is_fallback && restored.paths.contains_key(real))
        });
        let mut emptied = Emptied {
            kept: Vec::new(),
            listing: Listing::default(),
            has_removed: false,
            time: Time::THE_DAY,
        };
        if targets.is_empty() {
            return Ok(emptied);
        }
        let listing = Listing::of(workspace);
        // First, since make would take a stamp file's word for a directory that is gone.
        for Target { real, .. } in targets.iter().filter(|it| it.real.is_file()) {
            if listing.ignores_all_in(real)
                || self.policy == Policy::All
                || restored.paths.get(real) == Some(&true)
            {
                Stat::of(real)?.map_or(Ok(()), |stat| stage::remove(real, &stat))?;
            }
        }
        // Locking takes a stage, which a path outside the checkout may have no right or need to.
        let may_be_output = |Target { real, .. }: &&Target| {
            real.is_dir()
                && (self.policy == Policy::All
                    || listing.ignores_all_in(real)
                    || restored.paths.get(real) == Some(&true))
        };
        let (mut destinations, _) =
            self.lock_empty(targets.iter().filter(may_be_output).cloned().collect(), &mut stages)?;
        for destination in
            destinations.iter_mut().filter(|it| restored.paths.get(&it.target.real) == Some(&true))
        {
            (destination.is_output, destination.is_forced) = (true, true);
        }
        emptied.has_removed = self.clear(destinations, stages, &listing)?;
        targets.retain(|Target { real, .. }| {
            workspace.is_checkout && real.starts_with(&workspace.root)
        });
        let now = SystemTime::now();
        clock::await_file_time(now);
        Ok(Emptied { kept: targets, listing, time: now.into(), ..emptied })
    }

    /// Fails if the paths are not the command's own work, so that a clean build might give others.
    pub fn check_made(&self, exclusions: &Exclusions, emptied: &Emptied) -> Result<()> {
        let is_empty = |target: &Target| !target.real.is_dir() || is_empty_directory(&target.real);
        if emptied.has_removed && self.selection.targets(exclusions).iter().all(is_empty) {
            return Err(err!(
                Invalid,
                "the command has left the directories empty; if it keeps a stamp file, give that as a path too"
            ));
        }
        for Target { typed, real, .. } in &emptied.kept {
            let is_left_out = |path: &Path| {
                exclusions.has((typed, real), path)
                    || self.selection.is_cache(path)
                    || emptied.listing.get(path) == Some(true)
                    || path.ends_with("lost+found")
                    || *path == self.selection.workspace.root.join(".git")
            };
            if let Some(old) =
                Stat::of(real)?.and_then(|it| find_older(real, &it, emptied.time, &is_left_out))
            {
                return Err(err!(
                    Invalid,
                    "{old:?} is from before the command, and {typed:?} may hold other work; have git ignore all of \
                     it, or give --exact or --merge"
                ));
            }
        }
        Ok(())
    }

    fn lock_empty(
        &self,
        targets: Vec<Target>,
        stages: &mut Stages,
    ) -> Result<(Vec<Destination<'static>>, Listing)> {
        self.lock(targets.into_iter().map(|it| (it, Goal::Empty, PathBuf::new())).collect(), stages)
    }

    /// Says whether it has removed anything.
    fn clear(
        &self,
        destinations: Vec<Destination<'_>>,
        stages: Stages,
        listing: &Listing,
    ) -> Result<bool> {
        let (selection, index, exclusions) = (self.selection, self.index, &Exclusions::default());
        let flat_tree = &FlatTree::of(Arc::default(), |_| Ok(Arc::default()))?;
        let plan =
            Planner { selection, listing, index, exclusions, flat_tree }.plan(destinations, &[])?;
        plan.check_finishes(&stages)?;
        let has_removed = plan.destinations.iter().any(|it| it.outcome.changes);
        Staged::new(plan, stages, index)?.commit(|| (), || Ok(())).map(|()| has_removed)
    }
}

/// A file at or below `path` that has not been written since `time`.
fn find_older(
    path: &Path,
    stat: &Stat,
    time: Time,
    is_left_out: &dyn Fn(&Path) -> bool,
) -> Option<PathBuf> {
    match stat.is_dir() {
        _ if is_left_out(path) => None,
        false => (stat.version.changed <= time).then(|| path.into()),
        true => (disk::list(path).ok()?.iter())
            .find_map(|it| find_older(&path.join(&it.name), &it.stat, time, is_left_out)),
    }
}
