//! A restore from start to end: lock the paths, plan, extract, date the sources, and commit.

use std::cell::Cell;
use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::SystemTime;

use super::extract::Staged;
use super::git::Listing;
use super::paths::{Pair, Target, nested};
use super::plan::{Destination, Goal, Outcome, Plan, Planner};
use super::sources::{self, Source as SourceFile, Sources};
use super::stage::{self, STAGE, Stages};
use super::times::Dating;
use super::{Exclusions, Index, Selection, read_object};
use crate::digest::Blob;
use crate::error::{ErrorKind, Result, err};
use crate::progress::Progress;
use crate::transfer::Source;
use crate::transfer::destination::{is_empty_directory, is_empty_directory_but_for, must_stay};
use crate::transfer::disk::Stat;
use crate::tree::save::{Manifest, ReadPack, damaged, lost};
use crate::tree::{Kind, Outline};
use crate::{parallel, seam};

const MAX_DOWNLOADS: usize = 32;
const PATH_MAX: usize = 4095;

/// Which paths become exactly the save.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Policy {
    Outputs,
    All,
    None,
}

/// What a restore needs of the cache.
pub(crate) trait Parts: Sync {
    fn source(&self) -> &dyn Source;

    /// Brings a part here and holds it, or says that it is lost.
    fn hold(&self, part: Blob) -> Result<bool>;

    /// Evicts until the filesystem of `path` has `bytes` free, if the store lies there too. False if that
    /// has freed nothing.
    fn free_disk(&self, path: &Path, bytes: u64) -> bool;
}

#[derive(Default)]
pub(crate) struct Restored {
    /// Whether each path now equals the save, exclusions aside.
    pub is_equal: bool,
    /// The real path of each destination, and whether it is an output directory.
    pub paths: HashMap<PathBuf, bool>,
}

pub(crate) struct Restore<'a> {
    pub selection: &'a Selection,
    pub index: &'a Index,
    pub policy: Policy,
    /// Whether to take a save that is bound to another checkout, and count all sources as changed.
    pub relocates: bool,
    /// Set while a path that is merged into has a part of a save.
    pub is_partial: Cell<bool>,
}

/// A target, what it is to become, and how the save's job typed it.
type Wanted<'a> = (Target, Goal<'a>, PathBuf);

impl Restore<'_> {
    /// Fails with `Missing` unless the save is of use for these paths, in this checkout.
    pub fn check(&self, manifest: &Manifest) -> Result<()> {
        match self.bound_elsewhere(manifest) {
            Some(path) if !self.relocates => {
                Err(err!(Missing, "its files contain the path {path:?}, so it works only there"))
            }
            _ => self.selection.pair(manifest).map(drop),
        }
    }

    fn bound_elsewhere<'m>(&self, manifest: &'m Manifest) -> Option<&'m String> {
        manifest.bound.iter().find(|path| !self.selection.workspace.is_at(path))
    }

    /// A save that is damaged or has lost a part is an error of the kind `Mismatch`, and changes nothing.
    pub fn run(
        &self,
        manifest: &Manifest,
        cache: &dyn Parts,
        progress: &dyn Progress,
    ) -> Result<Restored> {
        self.check(manifest)?;
        let parts = manifest.parts();
        let outcomes: HashMap<Blob, OnceLock<Result<bool>>> =
            parts.iter().map(|&it| (it, OnceLock::new())).collect();
        let is_held = |part: Blob| outcomes[&part].get_or_init(|| cache.hold(part)).clone();
        let hold = |part: Blob| is_held(part)?.then_some(()).ok_or_else(|| lost(part));
        let read = |part: Blob| {
            hold(part).and_then(|()| read_object(cache.source(), part.digest, part.size))
        };
        let hold_all = || parts.iter().try_for_each(|&part| hold(part));
        thread::scope(|scope| {
            // It goes on past a lost part, so that the next save knows of all that it must send again.
            let download =
                || parallel::for_each(MAX_DOWNLOADS, &parts, |&part| is_held(part).map(drop));
            // Without that thread, each part comes when its turn does.
            let _ = thread::Builder::new().spawn_scoped(scope, download);
            let outline = manifest.tree.outline(&read)?;
            check_shape(&outline)?;
            let mut slack = 1 << 20;
            loop {
                let mut needs = HashMap::new();
                match self.attempt(manifest, &outline, (&read, &hold_all), &mut needs, progress) {
                    Err(error) if error.kind() == ErrorKind::Full => {
                        hold_all()?;
                        let free = |(path, size): &(PathBuf, u64)| {
                            cache.free_disk(path, size.saturating_add(slack))
                        };
                        if slack > 1 << 30 || needs.values().filter(|need| free(need)).count() == 0
                        {
                            return Err(error.into_final().cure("make room, and run it again"));
                        }
                        slack *= 8;
                    }
                    restored => return restored,
                }
            }
        })
    }

    /// `needs` gets, for each device, a directory there and the bytes that the restore will write.
    fn attempt(
        &self,
        manifest: &Manifest,
        outline: &Outline,
        (read, hold_all): (ReadPack<'_>, &dyn Fn() -> Result<()>),
        needs: &mut HashMap<u64, (PathBuf, u64)>,
        progress: &dyn Progress,
    ) -> Result<Restored> {
        let pairs = self.selection.pair(manifest)?;
        let (wanted, unsaved) = wanted(&pairs, outline)?;
        for (target, ..) in &wanted {
            let existing = |step: &Path| Some((step.to_owned(), Stat::of(step).ok()??));
            let nearest = target.real.ancestors().find_map(existing);
            needs.extend(nearest.map(|(path, stat)| (stat.version.device, (path, 0))));
        }
        let (exclusions, mut stages) = (Exclusions::new(&manifest.exclude)?, Stages::default());
        let (mut destinations, listing) = self.lock(wanted, &mut stages)?;
        // Whoever names sources has built something from them, wherever that lies.
        if destinations.iter().all(|it| it.is_tools_own)
            && (manifest.sources.is_some() || !self.selection.sources.is_empty())
        {
            destinations.iter_mut().for_each(|it| it.is_tools_own = false);
        }
        let (selection, index) = (self.selection, self.index);
        let planner =
            Planner { selection, listing: &listing, index, exclusions: &exclusions, outline };
        let mut plan = planner.plan(destinations, &manifest.links)?;

        let sources =
            Sources::new(selection, &listing, index, pairs.iter().map(|pair| &pair.target));
        let own = Vec::from_iter(stages.all.iter().map(|stage| stage.path.clone()));
        let has_leftovers = unsaved.iter().any(|it| it.real.exists())
            || plan.destinations.iter().any(|it| it.outcome.has_leftovers && !it.is_tools_own);
        let has_other_outputs = || {
            let own = HashSet::from_iter(own.iter().map(PathBuf::as_path));
            selection.workspace.is_checkout
                && sources.has_other_outputs(&selection.workspace.root, &own)
        };
        let named = sources.named()?;
        let dating = if plan.changes_outputs()
            && (selection.workspace.is_checkout || !named.is_empty())
        {
            let found = self.compare_sources(&sources, &named, &plan, manifest, read)?;
            let restored =
                plan.outputs().filter_map(|it| Some((it.properties.modified?, it.is_dir())));
            Dating::new(found, restored, has_leftovers || has_other_outputs(), SystemTime::now())
        } else if !named.is_empty() && manifest.sources.is_some() {
            // The outputs are the save's already, but a source that is known to differ must still be newer.
            let mut found = self.compare_sources(&sources, &named, &plan, manifest, read)?;
            found.retain(|source| source.unchanged.is_none());
            let kept = plan.outputs().filter(|it| !it.is_dir());
            let kept = kept.filter_map(|it| Some((it.found?.version.modified, false)));
            Dating::new(found, kept, false, SystemTime::now())
        } else {
            Dating::default()
        };
        plan.date(&dating);
        let restored = report(&plan, &unsaved);

        let staged = Staged::new(plan, stages, index)?;
        needs.values_mut().for_each(|(_, size)| *size = staged.size());
        staged.extract(manifest, read, progress)?;
        hold_all()?;
        seam::reach("save-checked");
        dating.date_forward()?;
        for Destination { target, outcome, .. } in &staged.plan.destinations {
            if outcome.differs {
                log::warn!(
                    "{:?} may hold other work, so nothing is deleted there, and it differs from the save",
                    target.typed
                );
            }
        }
        unsaved.iter().for_each(|it| {
            log::warn!("leaving {:?} alone, since the save does not have it", it.typed)
        });
        // From here on it is too late for a miss, and for trying another save.
        let committed = staged.commit(|| self.is_partial.set(true));
        committed.map_err(|error| error.into_final().cure("the restore is not complete"))?;
        self.is_partial.set(false);
        seam::reach("outputs-committed");
        // Another restore into this checkout may have begun meanwhile.
        if dating.dates_back() && !has_other_outputs() {
            dating.date_back();
        }
        Ok(restored)
    }

    /// Takes each path's stage, and then tells the output directories from the other paths.
    fn lock<'a>(
        &self,
        mut wanted: Vec<Wanted<'a>>,
        stages: &mut Stages,
    ) -> Result<(Vec<Destination<'a>>, Listing)> {
        let Selection { workspace, cache, .. } = self.selection;
        // In one order for all, so that two restores cannot wait for each other.
        wanted.sort_by(|one, other| one.0.real.cmp(&other.0.real));
        let mut own = Vec::new();
        for (target @ Target { real, .. }, ..) in &wanted {
            target.check_way()?;
            let is_fixed = || {
                must_stay(real)
                    || cache.iter().chain([&workspace.cwd]).any(|it| it.starts_with(real))
            };
            let path =
                if real.is_dir() && is_fixed() { real.join(STAGE) } else { stage::beside(real) };
            // An earlier run may have had its stage at the other place.
            let mut was_unfinished = false;
            for other in stage::existing(real).filter(|other| *other != path) {
                let mut left = Stages::default();
                let number = left.add(other)?;
                was_unfinished |= left.all[number].is_unfinished;
                left.all[number].set_unfinished(false)?;
            }
            let number = stages.add(path)?;
            let stage = &mut stages.all[number];
            stage.set_unfinished(stage.is_unfinished || was_unfinished)?;
            own.push(number);
        }
        let listing = Listing::of(workspace);
        let destination = |((target, goal, typed), stage): (Wanted<'a>, usize)| {
            let (real, is_unfinished) = (&target.real, stages.all[stage].is_unfinished);
            let (stat, is_empty) = (Stat::of(real)?, is_empty_directory_but_for(real, STAGE));
            let is_precious = workspace.holds_home(real)
                || workspace.is_checkout && workspace.root.starts_with(real);
            if self.policy == Policy::All && is_precious && !is_empty {
                return Err(err!(
                    Invalid,
                    "--exact would delete the checkout or the home directory in {:?}; name what lies below it",
                    target.typed
                ));
            }
            let is_forced = self.policy == Policy::All || is_unfinished && !is_precious;
            let is_ignored = || stat.is_some_and(|it| it.is_dir()) && listing.ignores_all_in(real);
            let is_output = is_forced
                || self.policy == Policy::Outputs && (stat.is_none() || is_empty || is_ignored());
            let is_tools_own = workspace.is_tools_own(&target.path);
            let outcome = Outcome { changes: is_unfinished, ..Outcome::default() };
            Ok(Destination {
                target,
                goal,
                typed,
                stat,
                stage,
                is_output,
                is_forced,
                is_tools_own,
                outcome,
            })
        };
        Ok((wanted.into_iter().zip(own).map(destination).collect::<Result<_>>()?, listing))
    }

    /// The sources that the restore dates: those that are `named`, or else all of the checkout's.
    fn compare_sources(
        &self,
        sources: &Sources<'_>,
        named: &[PathBuf],
        plan: &Plan<'_>,
        manifest: &Manifest,
        read: ReadPack<'_>,
    ) -> Result<Vec<SourceFile>> {
        let workspace = &self.selection.workspace;
        let mut all = if named.is_empty() { sources.at(&workspace.root)? } else { Vec::new() };
        let is_usable = !named.is_empty() && self.bound_elsewhere(manifest).is_none();
        let record = manifest
            .sources
            .as_ref()
            .filter(|_| is_usable)
            .map(|it| it.outline(read))
            .transpose()?;
        for (number, top) in named.iter().enumerate() {
            let places = &manifest.source_places;
            let number = match places.is_empty() || places.len() == 1 && named.len() == 1 {
                true => Some(number),
                false => {
                    places.iter().position(|place| workspace.path_of(place).as_ref() == Some(top))
                }
            };
            let folder = |(outline, number): (&Outline, usize)| {
                outline.children(Outline::ROOT).find(|&top| outline.name(top) == number.to_string())
            };
            let mut found = sources.at(top)?;
            match record.as_ref().zip(record.as_ref().zip(number).and_then(folder)) {
                Some((outline, folder)) => sources.compare(&mut found, outline, folder)?,
                None if is_usable => log::warn!(
                    "the save has no record of {top:?}, so all there counts as changed; save with --sources"
                ),
                None => log::warn!(
                    "the save was made at another path, so all of {top:?} counts as changed"
                ),
            }
            all.append(&mut found);
        }
        sources::follow_changed_symlinks(&mut all);
        let outputs = plan.destinations.iter().filter(|it| it.is_output);
        let outputs: HashSet<&Path> = outputs.map(|it| &*it.target.real).collect();
        all.retain(|source| !source.path.ancestors().any(|step| outputs.contains(step)));
        Ok(all)
    }

    /// Clears what a restore that was killed has left, and empties a directory that it left unfinished.
    pub fn clean_up(&self) -> Result<()> {
        let mut targets = self.selection.targets(&Exclusions::default());
        targets.retain(|target| stage::existing(&target.real).next().is_some());
        Restore { policy: Policy::None, is_partial: false.into(), ..*self }
            .empty_targets(targets, &HashMap::new())
    }

    /// Empties each output directory. What an earlier restore has found a path to be, that is.
    pub fn empty(
        &self,
        exclusions: &Exclusions,
        restored: &Restored,
        is_fallback: bool,
    ) -> Result<()> {
        let mut targets = self.selection.targets(exclusions);
        let mut are_nested = nested(targets.iter()).into_iter();
        targets.retain(|_| are_nested.next() == Some(false));
        targets.retain(|Target { real, .. }| {
            real.is_dir()
                && !is_empty_directory(real)
                && !(is_fallback && restored.paths.contains_key(real))
        });
        self.empty_targets(targets, &restored.paths)
    }

    fn empty_targets(&self, targets: Vec<Target>, outputs: &HashMap<PathBuf, bool>) -> Result<()> {
        let mut seen = HashSet::new();
        let targets = targets.into_iter().filter(|target| seen.insert(target.real.clone()));
        let wanted = Vec::from_iter(targets.map(|target| (target, Goal::Empty, PathBuf::new())));
        if wanted.is_empty() {
            return Ok(());
        }
        let (selection, index, mut stages) = (self.selection, self.index, Stages::default());
        let (mut destinations, listing) = self.lock(wanted, &mut stages)?;
        for destination in
            destinations.iter_mut().filter(|it| outputs.get(&it.target.real) == Some(&true))
        {
            (destination.is_output, destination.is_forced) = (true, true);
        }
        let (exclusions, outline) =
            (&Exclusions::default(), &Outline::of(Arc::default(), |_| Ok(Arc::default()))?);
        let plan = Planner { selection, listing: &listing, index, exclusions, outline }
            .plan(destinations, &[])?;
        Staged::new(plan, stages, index)?.commit(|| ())
    }
}

/// What each target is to become, and the targets of which the save knows nothing.
fn wanted<'a>(
    pairs: &'a [Pair<'a>],
    outline: &Outline,
) -> Result<(Vec<Wanted<'a>>, Vec<&'a Target>)> {
    let goal = |Pair { target, saved }: &Pair<'a>| match saved {
        Some(saved) if saved.is_nested => None,
        Some(saved) => Some(saved.entry.as_deref().map_or(Goal::Absent, Goal::Saved)),
        None => target.is_match.then_some(Goal::Absent),
    };
    // What the save has comes first: a path that it lacks must not hide one that it has.
    let (saved, others): (Vec<_>, Vec<_>) =
        pairs.iter().partition(|pair| matches!(goal(pair), Some(Goal::Saved(_))));
    let are_nested = nested(saved.iter().map(|pair| &pair.target));
    let saved = Vec::from_iter(saved.into_iter().zip(are_nested).filter(|it| !it.1).map(|it| it.0));
    let holders: HashSet<&Path> =
        saved.iter().flat_map(|pair| pair.target.real.ancestors().skip(1)).collect();
    let others = others.into_iter().filter(|pair| !holders.contains(&*pair.target.real));
    let all = Vec::from_iter(saved.iter().copied().chain(others));
    let (mut wanted, mut unsaved, mut entries) = (Vec::new(), Vec::new(), HashSet::new());
    for (number, (pair, is_nested)) in
        all.iter().zip(nested(all.iter().map(|it| &it.target))).enumerate()
    {
        let Pair { target, saved: path } = pair;
        match goal(pair) {
            _ if is_nested && number >= saved.len() => {}
            Some(Goal::Saved(name))
                if !entries.insert(name)
                    || !outline.directory(Outline::ROOT).has(name.as_bytes()) =>
            {
                return Err(damaged(format_args!(
                    "it has no entry of its own for {:?}",
                    target.typed
                )));
            }
            Some(Goal::Absent) if target.real.symlink_metadata().is_err() => {}
            Some(goal) => {
                let typed = path
                    .and_then(|it| it.typed.as_ref())
                    .map_or(target.typed.clone(), PathBuf::from);
                wanted.push((target.clone(), goal, typed));
            }
            None => unsaved.push(target),
        }
    }
    Ok((wanted, unsaved))
}

fn report(plan: &Plan<'_>, unsaved: &[&Target]) -> Restored {
    let destinations = plan.destinations.iter();
    Restored {
        is_equal: unsaved.is_empty() && destinations.clone().all(|it| !it.outcome.differs),
        paths: destinations.map(|it| (it.target.real.clone(), it.is_output)).collect(),
    }
}

/// Refuses what `save` never makes, and what could not be written whole.
fn check_shape(outline: &Outline) -> Result<()> {
    // A later restore would follow it, as it does a symlink that the user has put there.
    if outline
        .directory(Outline::ROOT)
        .entries()
        .any(|entry| matches!(entry.kind, Kind::Symlink(_)))
    {
        return Err(damaged("one of its paths is a symlink"));
    }
    let is_too_long =
        |top| outline.span(top).any(|it| outline.path(top, it).as_os_str().len() > PATH_MAX);
    match outline.children(Outline::ROOT).any(is_too_long) {
        true => Err(damaged("it has a path of over 4,095 bytes")),
        false => Ok(()),
    }
}
