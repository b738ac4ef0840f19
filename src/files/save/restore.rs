//! A restore from start to end: lock the paths, plan, extract, date the sources, and commit.

use std::cell::Cell;
use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::thread;
use std::time::SystemTime;

use super::extract::Staged;
use super::git::Listing;
use super::lock::{Turn, lock_checkout};
use super::paths::{Pair, Target, nested};
use super::plan::{Destination, Goal, Outcome, Plan, Planner};
use super::sources::Sources;
use super::stage::{self, STAGE, Stages};
use super::times::Dating;
use super::volume::{Chosen, Volumes, times_below};
use super::{Exclusions, Index, Selection, changed_setting, read_object};
use crate::digest::Blob;
use crate::error::{ErrorKind, Result, err};
use crate::files::Source;
use crate::files::destination::{is_empty_directory_but_for, must_stay};
use crate::files::disk::Stat;
use crate::pack::{Input, Manifest, Packed, damaged, lost};
use crate::progress::Progress;
use crate::tree::{FlatTree, Kind};
use crate::{failpoint, parallel};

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

    /// Holds a part unchecked, or says that it needs a download.
    fn hold_local(&self, part: Blob) -> bool;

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
    /// Those of `cached`, which takes no save that was made with other settings.
    pub inputs: &'a [Input],
    /// Set while a path that is merged into has a part of a save.
    pub is_partial: Cell<bool>,
    /// With these, output directories are mounted where they can be.
    pub volumes: Option<&'a dyn Volumes>,
    /// The user and group that get the files, in place of the directory's owner.
    pub owner: Option<(u32, u32)>,
}

/// A target, what it is to become, and how the save's job typed it.
pub(super) type Wanted<'a> = (Target, Goal<'a>, PathBuf);

impl Restore<'_> {
    /// Fails with `Missing` unless the save is of use for these paths, in this checkout.
    pub fn check(&self, manifest: &Manifest) -> Result<()> {
        if let Some(name) = changed_setting(self.inputs, &manifest.inputs) {
            return Err(err!(
                Missing,
                "{} differs from what it was made with",
                name.escape_debug()
            ));
        }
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
        let may_mount = self.volumes.is_some();
        // Before any write, which on the store's disk may cause the eviction of a part whose turn has not come.
        let is_here = parts.iter().filter(|&&part| cache.hold_local(part)).count() == parts.len();
        thread::scope(|scope| {
            // It goes on past a lost part, so that the next save knows of all that it must send again.
            let download = || {
                failpoint::reach("download-started");
                // Parts that are here need only hashing, which must leave a core to the thread that plans.
                let threads = if is_here { parallel::cores() - 1 } else { MAX_DOWNLOADS };
                // A volume may need none of them.
                let needed = if is_here && may_mount { &[][..] } else { &parts };
                parallel::for_each(threads, needed, |&part| is_held(part).map(drop))
            };
            // Without that thread, each part comes when its turn does.
            let _ = thread::Builder::new().spawn_scoped(scope, download);
            let flat_tree = manifest.tree.flat_tree(&read)?;
            check_shape(&flat_tree)?;
            let _turn = lock_checkout(&self.selection.workspace, Turn::Restore)?;
            let (mut slack, mut volumes) = (1 << 20, self.volumes);
            let packed = Packed { tree: &flat_tree, files: &manifest.files, read: &read };
            loop {
                let (mut needs, was_mounting) = (HashMap::new(), volumes.is_some());
                match self.attempt(
                    (manifest, packed),
                    &hold_all,
                    &mut volumes,
                    &mut needs,
                    progress,
                ) {
                    Err(error) if was_mounting && volumes.is_none() => {
                        log::warn!("copying in place of --mount: {error}")
                    }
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

    /// `needs` gets, for each device, a directory there and the bytes that the restore will write. It takes `volumes`
    /// away if a copy may do where they have failed.
    fn attempt(
        &self,
        (manifest, packed): (&Manifest, Packed<'_>),
        hold_all: &dyn Fn() -> Result<()>,
        volumes: &mut Option<&dyn Volumes>,
        needs: &mut HashMap<u64, (PathBuf, u64)>,
        progress: &dyn Progress,
    ) -> Result<Restored> {
        let (Packed { tree: flat_tree, read, .. }, pairs) =
            (packed, self.selection.pair(manifest)?);
        let (wanted, unsaved) = wanted(&pairs, flat_tree)?;
        self.end_volumes(wanted.iter().map(|(target, ..)| target))?;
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
            Planner { selection, listing: &listing, index, exclusions: &exclusions, flat_tree };
        let chosen =
            volumes.map_or(Ok(Vec::new()), |it| planner.choose_volumes(it, &mut destinations))?;
        let mut plan = planner.plan(destinations, &manifest.links)?;
        plan.check_finishes(&stages)?;

        let sources =
            Sources::new(selection, &listing, index, pairs.iter().map(|pair| &pair.target));
        let has_leftovers = unsaved.iter().any(|it| it.real.exists())
            || plan.destinations.iter().any(|it| it.outcome.has_leftovers && !it.is_tools_own);
        let dating = self.dating(&sources, (&plan, &chosen), has_leftovers, (manifest, packed))?;
        plan.date(&dating);
        let restored = report(&plan, &unsaved);

        let mounts = volumes
            .filter(|_| !chosen.is_empty())
            .map(|it| self.make_volumes(it, (&plan, &chosen), (manifest, packed), &dating));
        let mounts = mounts.transpose().inspect_err(|error| {
            volumes
                .take_if(|_| !matches!(error.kind(), ErrorKind::Mismatch | ErrorKind::Unavailable));
        })?;
        let mut staged = Staged::new(plan, stages, index)?;
        needs.values_mut().for_each(|(_, size)| *size = staged.size());
        if mounts.is_none() || !staged.plan.nodes.is_empty() {
            staged.extract(manifest, read, progress)?;
        }
        mounts.is_none().then(hold_all).transpose()?;
        failpoint::reach("save-checked");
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
        for volume in chosen {
            staged.stages.all[staged.plan.destinations[volume.destination].stage]
                .set_unfinished(true)?;
        }
        let attach =
            || mounts.into_iter().flatten().try_for_each(|(mount, path)| self.attach(mount, &path));
        let committed = staged.commit(|| self.is_partial.set(true), attach);
        committed.map_err(|error| error.into_final().cure("the restore is not complete"))?;
        self.is_partial.set(false);
        failpoint::reach("outputs-committed");
        let paths = staged.plan.destinations.iter().filter(|it| it.outcome.changes);
        dating.date_back(&paths.flat_map(|it| it.target.real.ancestors()).collect());
        Ok(restored)
    }

    /// Takes each path's stage, and then tells the output directories from the other paths.
    pub(super) fn lock<'a>(
        &self,
        mut wanted: Vec<Wanted<'a>>,
        stages: &mut Stages,
    ) -> Result<(Vec<Destination<'a>>, Listing)> {
        let workspace = &self.selection.workspace;
        // In one order for all, so that two restores cannot wait for each other.
        wanted.sort_by(|one, other| one.0.real.cmp(&other.0.real));
        let mut own = Vec::new();
        for (target @ Target { real, .. }, ..) in &wanted {
            target.check_way()?;
            let is_fixed = || must_stay(real) || self.selection.holds_own_place(real);
            let path =
                if real.is_dir() && is_fixed() { real.join(STAGE) } else { stage::beside(real) };
            let number = stages.add(path.clone())?;
            // An earlier run may have had its stage at the other place.
            for other in stage::existing(real).filter(|other| *other != path) {
                let mut left = Stages::default();
                let other = left.add(other)?;
                if left.all[other].is_unfinished {
                    stages.all[number].set_unfinished(true)?;
                    left.all[other].set_unfinished(false)?;
                }
            }
            own.push(number);
        }
        let listing = if wanted.is_empty() { Listing::default() } else { Listing::of(workspace) };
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
            let is_forced = self.policy == Policy::All;
            let is_ignored = || stat.is_some_and(|it| it.is_dir()) && listing.ignores_all_in(real);
            // It was an output directory when it was left so, unless it has got other work since.
            let was_output = is_unfinished && !is_precious && !listing.has_tracked(real);
            let is_output = is_forced
                || self.policy == Policy::Outputs
                    && (stat.is_none() || is_empty || was_output || is_ignored());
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
                owner: self.owner,
                outcome,
            })
        };
        Ok((wanted.into_iter().zip(own).map(destination).collect::<Result<_>>()?, listing))
    }

    fn dating(
        &self,
        sources: &Sources<'_>,
        (plan, volumes): (&Plan<'_>, &[Chosen]),
        has_leftovers: bool,
        (manifest, Packed { tree, read, .. }): (&Manifest, Packed<'_>),
    ) -> Result<Dating> {
        let (workspace, named, changes) =
            (&self.selection.workspace, sources.named()?, plan.changes_outputs());
        let has_record = !named.is_empty() && manifest.sources.is_some();
        if !has_record && (!changes || named.is_empty() && !workspace.is_checkout) {
            return Ok(Dating::default());
        }
        let doubt = match () {
            _ if named.is_empty() => None,
            _ if !has_record => Some("the save has no record of its sources; save with --sources".into()),
            _ if self.bound_elsewhere(manifest).is_some() => Some("the save was made at another path".into()),
            _ if !changes => None,
            _ => sources.changed_ignored(manifest)?.map(|name| {
                format!("the save may have been built from {name:?}, which differs here; if not, --exclude that")
            }),
        };
        doubt.as_ref().inspect(|why| log::warn!("all sources count as changed, since {why}"));
        let record = manifest.sources.as_ref().filter(|_| has_record && doubt.is_none());
        let record = record.map(|record| record.flat_tree(read)).transpose()?;
        let mut found = sources.to_date(&named, record.as_ref(), &manifest.source_places)?;
        let outputs = plan.destinations.iter().filter(|it| it.is_output);
        let outputs: HashSet<&Path> = outputs.map(|it| &*it.target.real).collect();
        found.retain(|source| !source.path.ancestors().any(|step| outputs.contains(step)));
        if !changes {
            // The outputs are the save's already, but a source that is known to differ must still be newer.
            found.retain(|source| source.unchanged.is_none());
            let kept = plan.outputs().filter(|it| !it.is_dir());
            let kept = kept.filter_map(|it| Some((it.found?.version.modified, false)));
            return Ok(Dating::new(found, kept, false, SystemTime::now()));
        }
        // Where one output lies outside the checkout others may, and nothing finds those.
        let is_outside =
            |it: &Destination<'_>| !it.is_tools_own && !it.target.real.starts_with(&workspace.root);
        // If nothing is known of the repository, all that `--sources` names is taken for sources.
        let is_source = |path: &PathBuf| {
            sources.listing.top.is_none() && named.iter().any(|it| path.starts_with(it))
        };
        let has_other_outputs = has_leftovers
            || workspace.is_checkout
                && (record.is_some() && plan.destinations.iter().any(is_outside)
                    || sources.ignored(&workspace.root).any(|path| !is_source(&path)));
        let restored = plan.outputs().filter_map(|it| Some((it.properties.modified?, it.is_dir())));
        let mounted = volumes.iter().filter(|it| !plan.destinations[it.destination].is_tools_own);
        let mounted = Vec::from_iter(mounted.flat_map(|it| times_below(tree, it.top)));
        Ok(Dating::new(
            found,
            restored.chain(mounted.iter().copied()),
            has_other_outputs,
            SystemTime::now(),
        ))
    }
}

/// What each target is to become, and the targets of which the save knows nothing.
fn wanted<'a>(
    pairs: &'a [Pair<'a>],
    flat_tree: &FlatTree,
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
                    || !flat_tree.directory(FlatTree::ROOT).has(name.as_bytes()) =>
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
fn check_shape(flat_tree: &FlatTree) -> Result<()> {
    // A later restore would follow it, as it does a symlink that the user has put there.
    if flat_tree
        .directory(FlatTree::ROOT)
        .entries()
        .any(|entry| matches!(entry.kind, Kind::Symlink(_)))
    {
        return Err(damaged("one of its paths is a symlink"));
    }
    let is_too_long =
        |top| flat_tree.span(top).any(|it| flat_tree.path(top, it).as_os_str().len() > PATH_MAX);
    match flat_tree.children(FlatTree::ROOT).any(is_too_long) {
        true => Err(damaged("it has a path of over 4,095 bytes")),
        false => Ok(()),
    }
}
