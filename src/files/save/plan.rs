//! Comparing a save with what is on disk, and deciding what a restore writes, keeps and deletes.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use super::git::Listing;
use super::index::Content;
use super::paths::Target;
use super::stage::{self, Owner, STAGE, Stages};
use super::times::Dating;
use super::workspace::has_git;
use super::{Exclusions, Index, Selection};
use crate::digest::Blob;
use crate::error::{Result, err};
use crate::files::destination::is_empty_directory;
use crate::files::disk::{self, Found, Stat};
use crate::pack::damaged;
use crate::parallel;
use crate::tree::{Directory, Entry, FlatTree, Kind, MAX_DEPTH, Properties};

/// What a path is to become.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Goal<'a> {
    /// This entry of the save's root.
    Saved(&'a str),
    Empty,
    Absent,
}

/// A path, and how the restore treats it.
pub(super) struct Destination<'a> {
    pub target: Target,
    pub goal: Goal<'a>,
    /// The path as the save's job typed it, which is what the save's exclusions were matched against.
    pub typed: PathBuf,
    pub stat: Option<Stat>,
    pub stage: usize,
    /// Whether it becomes exactly the save. Otherwise the save is merged into it.
    pub is_output: bool,
    /// Whether the user has said so, whatever is in it.
    pub is_forced: bool,
    pub is_tools_own: bool,
    /// The user and group of `--owner`.
    pub owner: Option<(u32, u32)>,
    pub outcome: Outcome,
}

#[derive(Default)]
pub(super) struct Outcome {
    pub removals: Vec<(PathBuf, Stat)>,
    pub changes: bool,
    /// Whether it will differ from the save, exclusions aside.
    pub differs: bool,
    /// Whether it keeps files that are neither the save's nor tracked, and so may be other outputs.
    pub has_leftovers: bool,
    /// Whether it holds a mount, which must not be moved out of its place.
    pub has_mount: bool,
    /// Whether it has a `.git` that the save lacks.
    pub has_git: bool,
    /// The directories that have a `.git`, whether the save has it or not.
    pub repositories: Vec<PathBuf>,
}

impl Outcome {
    fn add(&mut self, other: Self) {
        self.removals.extend(other.removals);
        self.differs |= other.differs;
        self.has_leftovers |= other.has_leftovers;
        self.has_mount |= other.has_mount;
    }
}

/// An entry of the save at its place on disk. A directory comes before what is in it.
pub(super) struct Node {
    pub destination: usize,
    pub parent: Option<usize>,
    pub path: PathBuf,
    pub kind: Kind,
    pub properties: Properties,
    /// What is there now.
    pub found: Option<Stat>,
    /// Whether that has the right content, and is not made anew.
    pub is_kept: bool,
    pub content: Option<Content>,
    /// Whether it keeps its mode and time too: a tracked file, or a directory that holds other work.
    pub is_spared: bool,
    pub owner: Owner,
    /// The nearest mount point above it and below its destination. No rename leads across that.
    pub mount: Option<usize>,
    /// The first of the nodes that are hard links to one file, if it is a later one.
    pub link: Option<usize>,
}

impl Node {
    pub fn is_dir(&self) -> bool {
        matches!(self.kind, Kind::Directory(_))
    }

    /// A directory keeps the set-group-id bit that it has, or would inherit.
    pub fn mode(&self) -> Option<u32> {
        let found = self.found.filter(|_| self.is_kept);
        let bit = found.map_or(self.owner.inherited, |found| found.mode & libc::S_ISGID);
        match self.kind {
            Kind::Symlink(_) => None,
            Kind::Directory(_) => Some(self.properties.mode()? | bit),
            Kind::File { .. } => self.properties.mode(),
        }
    }

    pub fn has_wrong_mode(&self) -> bool {
        let is_wrong = |(found, mode): (Stat, u32)| found.mode & 0o7777 != mode;
        !self.is_spared && self.found.zip(self.mode()).is_some_and(is_wrong)
    }

    pub fn has_wrong_time(&self) -> bool {
        let is_wrong = |(found, time): (Stat, _)| found.version.modified != time;
        !self.is_spared && self.found.zip(self.properties.modified).is_some_and(is_wrong)
    }
}

pub(super) struct Plan<'a> {
    pub destinations: Vec<Destination<'a>>,
    pub nodes: Vec<Node>,
    /// The save's files in the order of its flattened tree, each with its node if it is restored.
    pub files: Vec<(Blob, Option<usize>)>,
    /// How many names each file with hard links has, by its first node.
    pub linked: HashMap<usize, u32>,
    /// The directories among the removals.
    removed: HashSet<PathBuf>,
}

pub(super) struct Planner<'a> {
    pub selection: &'a Selection,
    pub listing: &'a Listing,
    pub index: &'a Index,
    pub exclusions: &'a Exclusions,
    pub flat_tree: &'a FlatTree,
}

/// A directory on disk, and what is to become of the entries that the save lacks.
type Listed = (Vec<Found>, Outcome);

impl Planner<'_> {
    /// `links` pairs the number of each file that is a hard link with that of the first such file.
    pub fn plan<'d>(
        &self,
        mut destinations: Vec<Destination<'d>>,
        links: &[(usize, usize)],
    ) -> Result<Plan<'d>> {
        let (mut listed, mut tops) = (self.list_all(&mut destinations)?, HashMap::new());
        for (number, destination) in destinations.iter_mut().enumerate() {
            match destination.goal {
                Goal::Saved(name) => drop(tops.insert(name, number)),
                _ => self.clear(destination)?,
            }
        }
        let others = self.other_repositories(&destinations, &listed);
        let mut plan = Plan {
            destinations,
            nodes: Vec::new(),
            files: Vec::new(),
            linked: HashMap::new(),
            removed: HashSet::new(),
        };
        let mut directories = vec![None; listed.len()];
        for folder in self.flat_tree.span(FlatTree::ROOT) {
            let (parent, mut children) = (directories[folder], self.flat_tree.children(folder));
            let on_disk =
                std::mem::take(&mut listed[folder]).map(|(found, _)| found).unwrap_or_default();
            for entry in self.flat_tree.directory(folder).entries() {
                let child =
                    matches!(entry.kind, Kind::Directory(_)).then(|| children.next()).flatten();
                let blob = if let Kind::File { blob, .. } = entry.kind { Some(blob) } else { None };
                let properties =
                    child.map_or(entry.properties, |it| self.flat_tree.directory(it).properties);
                let entry = Entry { properties, ..entry };
                let node =
                    match (parent, tops.get(&*entry.name).filter(|_| folder == FlatTree::ROOT)) {
                        (Some(parent), _) => Some(plan.below(parent, entry, &on_disk)),
                        (None, Some(&destination)) => Some(plan.top(destination, entry)?),
                        (None, None) => None,
                    };
                let below = child.and_then(|child| listed[child].as_mut());
                let node = node
                    .map(|node| self.admit(&mut plan, node, below, &others))
                    .transpose()?
                    .flatten();
                child.inspect(|&child| directories[child] = node);
                plan.files.extend(blob.map(|blob| (blob, node)));
            }
        }
        self.compare_files(&mut plan.nodes)?;
        plan.link(links)?;
        plan.sum_up();
        Ok(plan)
    }

    /// Lists each directory that is both in the save and on disk, by its folder.
    fn list_all(&self, destinations: &mut [Destination<'_>]) -> Result<Vec<Option<Listed>>> {
        let flat_tree = self.flat_tree;
        let tops: HashMap<_, _> =
            flat_tree.children(FlatTree::ROOT).map(|top| (flat_tree.name(top), top)).collect();
        let top_of = |destination: &Destination<'_>| match destination.goal {
            Goal::Saved(name) if destination.stat.is_some_and(|it| it.is_dir()) => {
                tops.get(name).copied()
            }
            _ => None,
        };
        let folders = destinations.iter().filter_map(|it| Some((it, top_of(it)?)));
        let folders =
            folders.flat_map(|(it, top)| flat_tree.span(top).map(move |folder| (it, top, folder)));
        let lists = parallel::map(parallel::cores(), folders, |(destination, top, folder)| {
            let path = destination
                .target
                .real
                .iter()
                .chain(&flat_tree.path(top, folder))
                .collect::<PathBuf>();
            match self.list(destination, &path, flat_tree.directory(folder)) {
                // A directory that its owner cannot list is made anew.
                Err(error) if error.errno() == Some(libc::EACCES) && folder != top => {
                    Ok((folder, None))
                }
                listed => Ok((folder, disk::unless_gone(listed)?)),
            }
        })?;
        let mut listed = Vec::from_iter(flat_tree.span(FlatTree::ROOT).map(|_| None));
        lists.into_iter().for_each(|(folder, list)| listed[folder] = list);
        for destination in destinations.iter_mut().filter(|it| !it.is_forced) {
            let own = top_of(destination).map_or(&[][..], |top| &listed[flat_tree.span(top)]);
            destination.is_output &= !own.iter().flatten().any(|(_, extras)| extras.has_git);
        }
        Ok(listed)
    }

    /// What is tracked by the repositories in and around the merged paths, other than the checkout's own.
    fn other_repositories(
        &self,
        destinations: &[Destination<'_>],
        listed: &[Option<Listed>],
    ) -> HashMap<PathBuf, Listing> {
        let merged = destinations.iter().filter(|it| !it.is_output);
        let around: HashSet<&Path> = merged.flat_map(|it| it.target.real.ancestors()).collect();
        let within = listed.iter().flatten().flat_map(|(_, extras)| &extras.repositories);
        let tops =
            around.into_iter().filter(|step| has_git(step)).chain(within.map(PathBuf::as_path));
        let tops = tops.filter(|top| !self.listing.has_answered_for(top));
        tops.map(|top| (top.into(), Listing::of_tracked(top))).collect()
    }

    pub fn list(
        &self,
        destination: &Destination<'_>,
        path: &Path,
        saved: &Directory,
    ) -> Result<Listed> {
        let (listed, mut extras) = (disk::list(path)?, Outcome::default());
        extras.repositories.extend(listed.iter().any(|it| it.name == ".git").then(|| path.into()));
        for found in &listed {
            let name = found.name.as_encoded_bytes();
            let is_saved = match found.stat.is_dir() {
                true => {
                    saved.find(name).is_some_and(|entry| matches!(entry.kind, Kind::Directory(_)))
                }
                false => saved.has(name),
            };
            if !is_saved {
                self.sort_out(destination, (path.join(&found.name), found.stat), 0, &mut extras);
            }
        }
        Ok((listed, extras))
    }

    /// Adds to the removals as much of an entry as may go, and says whether that is all of it.
    fn sort_out(
        &self,
        destination: &Destination<'_>,
        (path, stat): (PathBuf, Stat),
        depth: usize,
        extras: &mut Outcome,
    ) -> bool {
        let real = &destination.target.real;
        let is_top_mounted = destination.stat.is_some_and(|top| top.is_mount_point);
        if path.ends_with(STAGE) && depth == 0
            || self.selection.is_cache(&path)
            || is_top_mounted && path == real.join("lost+found")
        {
            return false;
        }
        let is_excluded = self.exclusions.has((&destination.typed, real), &path);
        if is_excluded || stat.is_mount_point || depth > MAX_DEPTH {
            extras.has_leftovers = true;
            extras.has_mount |= stat.is_mount_point;
            extras.differs |= !is_excluded;
            return false;
        }
        extras.has_git |= path.ends_with(".git");
        // For a merge, one is enough to know that the directory holds other work.
        if stat.is_dir() && (destination.is_output || extras.removals.is_empty()) {
            let (before, mut is_whole) = (extras.removals.len(), true);
            for found in disk::list(&path).unwrap_or_default() {
                is_whole &= self.sort_out(
                    destination,
                    (path.join(found.name), found.stat),
                    depth + 1,
                    extras,
                );
            }
            if !is_whole {
                return false;
            }
            extras.removals.truncate(before);
        }
        extras.removals.push((path, stat));
        true
    }

    /// Plans a path that is to have nothing of the save.
    fn clear(&self, destination: &mut Destination<'_>) -> Result<()> {
        let Some(stat) = destination.stat else { return Ok(()) };
        let listed = (stat.is_dir() && destination.is_output)
            .then(|| self.list(destination, &destination.target.real, &Directory::default()));
        match listed.transpose()? {
            Some((_, extras)) if destination.is_forced || !extras.has_git => {
                // A mount point or a symlink's target stays, and so does a directory with excluded files.
                let stays = stat.is_mount_point
                    || extras.has_leftovers
                    || destination.target.path.is_symlink();
                destination.goal = if stays { Goal::Empty } else { destination.goal };
                destination.outcome.add(extras);
                destination.outcome.changes |= destination.goal == Goal::Absent;
            }
            _ => {
                destination.is_output = false;
                destination.outcome =
                    Outcome { differs: true, has_leftovers: true, ..Outcome::default() };
            }
        }
        Ok(())
    }

    /// Adds `node` to the plan, unless something that must stay is in its way. `listed` is what is in it now.
    fn admit(
        &self,
        plan: &mut Plan<'_>,
        mut node: Node,
        listed: Option<&mut Listed>,
        others: &HashMap<PathBuf, Listing>,
    ) -> Result<Option<usize>> {
        let Destination { is_output, outcome, target, .. } =
            &mut plan.destinations[node.destination];
        let is_found_dir = node.found.is_some_and(|found| found.is_dir());
        let is_in_way = |cache: &&PathBuf| {
            node.path.starts_with(cache) || !node.is_dir() && cache.starts_with(&node.path)
        };
        if let Some(cache) = self
            .selection
            .cache
            .iter()
            .filter(|_| is_found_dir || node.parent.is_none())
            .find(is_in_way)
        {
            return Err(err!(
                Invalid,
                "it would overwrite the cache at {cache:?}; move that, or save with --exclude"
            ));
        }
        if stage::is_stage(node.path.file_name().unwrap_or_default()) {
            return Err(damaged(format_args!("it has {:?}", node.path)));
        }
        let is_exact = *is_output && node.mount.is_none();
        let protects = |listing: &Listing| listing.protects(&node.path, node.found.is_some());
        let is_tracked = !*is_output
            && (protects(self.listing)
                || node.path.ancestors().filter_map(|it| others.get(it)).any(protects));
        // Old refs over new ones would lose commits.
        let is_repository = !*is_output && node.found.is_some() && node.path.ends_with(".git");
        let is_blocked = match listed.filter(|_| is_found_dir && !is_repository) {
            Some((_, extras)) => {
                let mut extras = std::mem::take(extras);
                let is_mount =
                    node.parent.is_some() && node.found.is_some_and(|it| it.is_mount_point);
                if !is_exact || is_mount {
                    let kept = std::mem::take(&mut extras.removals);
                    node.is_spared = !kept.is_empty() || self.listing.has_tracked(&node.path);
                    extras.differs |= !kept.is_empty();
                    extras.has_leftovers |=
                        kept.iter().any(|(path, _)| self.listing.get(path) != Some(true));
                }
                extras.has_mount |= is_mount;
                let directories = extras.removals.iter().filter(|(_, stat)| stat.is_dir());
                plan.removed.extend(directories.map(|(path, _)| path.clone()));
                outcome.add(extras);
                node.is_kept = true;
                false
            }
            None if is_found_dir && node.parent.is_none() && !is_empty_directory(&node.path) => {
                return Err(err!(
                    Invalid,
                    "it has a file for {:?}, which is a directory; remove it, or give another path",
                    target.typed
                ));
            }
            None if is_found_dir && is_exact && node.is_dir() => {
                outcome.removals.extend(node.found.map(|found| (node.path.clone(), found)));
                false
            }
            None if is_found_dir => {
                is_repository
                    || !plan.removed.contains(&node.path) && !is_empty_directory(&node.path)
            }
            None => {
                node.is_spared = is_tracked || is_repository;
                node.is_spared && node.is_dir()
            }
        };
        outcome.differs |= is_blocked;
        plan.nodes.extend((!is_blocked).then_some(node));
        Ok((!is_blocked).then(|| plan.nodes.len() - 1))
    }

    fn compare_files(&self, nodes: &mut [Node]) -> Result<()> {
        parallel::for_each(parallel::cores(), nodes.chunks_mut(64), |nodes| {
            for node in nodes {
                // A file that cannot be read is made anew.
                if let (Kind::File { blob, .. }, Some(found)) = (&node.kind, node.found)
                    && found.kind().is_file()
                    && found.version.size == blob.size
                    && let Ok(Some((content, stat))) = self.index.content(&node.path, &found)
                {
                    (node.is_kept, node.found, node.content) =
                        (content.blob == *blob, Some(stat), Some(content));
                }
            }
            Ok(())
        })
    }
}

impl Plan<'_> {
    fn top(&self, destination: usize, entry: Entry) -> Result<Node> {
        let Destination { target, stat, owner, .. } = &self.destinations[destination];
        let parent = target.real.parent().unwrap_or(&target.real);
        let parent =
            Stat::of(parent)?.ok_or_else(|| err!(Io, "{parent:?} has vanished; try again"))?;
        Ok(Node {
            destination,
            parent: None,
            path: target.real.clone(),
            kind: entry.kind,
            properties: entry.properties,
            found: *stat,
            is_kept: false,
            content: None,
            is_spared: false,
            owner: Owner::wanted_in(&parent).or(*owner),
            mount: None,
            link: None,
        })
    }

    fn below(&self, parent: usize, entry: Entry, on_disk: &[Found]) -> Node {
        let above = &self.nodes[parent];
        let kept = above.found.filter(|_| above.is_kept);
        let place =
            on_disk.binary_search_by(|it| it.name.as_encoded_bytes().cmp(entry.name.as_bytes()));
        let found = place.ok().filter(|_| kept.is_some()).map(|place| &on_disk[place]);
        let target = found.and_then(|found| found.target.as_ref());
        let is_mount = above.parent.is_some() && kept.is_some_and(|it| it.is_mount_point);
        Node {
            destination: above.destination,
            parent: Some(parent),
            path: above.path.join(&*entry.name),
            is_kept: matches!(&entry.kind, Kind::Symlink(saved) if target.is_some_and(|it| *it == **saved)),
            kind: entry.kind,
            properties: entry.properties,
            found: found.map(|found| found.stat),
            content: None,
            is_spared: false,
            owner: kept.map_or(above.owner, |it| {
                Owner::wanted_in(&it).or(self.destinations[above.destination].owner)
            }),
            mount: if is_mount { Some(parent) } else { above.mount },
            link: None,
        }
    }

    /// Keeps files only if they share inodes exactly as the saved ones did.
    fn link(&mut self, links: &[(usize, usize)]) -> Result<()> {
        let (mut firsts, nodes) = (HashMap::new(), &mut self.nodes);
        let node_of = |file: usize| self.files.get(file)?.1;
        for (file, first) in links.iter().flat_map(|&(file, first)| [(first, first), (file, first)])
        {
            let Some(node) = node_of(file).filter(|&node| !nodes[node].is_spared) else { continue };
            let first = *firsts.entry(first).or_insert(node);
            if first > node
                || nodes[first].link.is_some()
                || (&nodes[node].kind, nodes[node].properties)
                    != (&nodes[first].kind, nodes[first].properties)
            {
                return Err(damaged("it has hard links between files that differ"));
            }
            nodes[node].link = Some(first).filter(|&first| first != node);
        }
        nodes
            .iter()
            .filter_map(|node| node.link)
            .for_each(|it| *self.linked.entry(it).or_insert(1) += 1);
        let (mut inodes, mut wrong) = (HashMap::new(), HashSet::new());
        for (number, node) in
            nodes.iter().enumerate().filter(|(_, it)| !it.is_dir() && !it.is_spared)
        {
            let (first, inode) = (node.link.unwrap_or(number), node.found.map(|it| it.inode()));
            let is_shared = node.is_kept && node.found.is_some_and(|found| found.links > 1);
            if node.link.is_some() && inode != nodes[first].found.map(|it| it.inode())
                || is_shared && *inodes.entry(inode).or_insert(first) != first
            {
                wrong.insert(first);
            }
        }
        self.replace(&wrong);
        Ok(())
    }

    /// Has each of `firsts` made anew, and every hard link to a file that is.
    fn replace(&mut self, firsts: &HashSet<usize>) {
        for number in 0..self.nodes.len() {
            let first = self.nodes[number].link.unwrap_or(number);
            self.nodes[number].is_kept &= self.nodes[first].is_kept && !firsts.contains(&first);
        }
    }

    fn sum_up(&mut self) {
        for node in &self.nodes {
            let outcome = &mut self.destinations[node.destination].outcome;
            let is_anothers = node.is_dir()
                && node.owner.uid != node.found.map_or(0, |it| it.uid)
                && !stage::is_root();
            outcome.differs |= node.is_spared && !node.is_kept;
            outcome.changes |=
                !node.is_spared && !node.is_kept || node.has_wrong_mode() && !is_anothers;
        }
        for Destination { outcome, .. } in &mut self.destinations {
            outcome.changes |= !outcome.removals.is_empty();
        }
    }

    /// A merge cannot mend a directory that an earlier restore has left as a mixture.
    pub fn check_finishes(&self, stages: &Stages) -> Result<()> {
        let is_stuck = |it: &&Destination<'_>| stages.all[it.stage].is_unfinished && !it.is_output;
        self.destinations.iter().find(is_stuck).map_or(Ok(()), |it| Err(it.target.unfinished()))
    }

    /// Whether the restore changes a path that builds are dated against. If not, it moves none of their times.
    pub fn changes_outputs(&self) -> bool {
        self.destinations.iter().any(|it| it.outcome.changes && !it.is_tools_own)
    }

    /// The nodes that builds are dated against.
    pub fn outputs(&self) -> impl Iterator<Item = &Node> + Clone {
        self.nodes
            .iter()
            .filter(|node| !self.destinations[node.destination].is_tools_own && !node.is_spared)
    }

    /// Gives the nodes their times. Those of the outputs move together, or not at all.
    pub fn date(&mut self, dating: &Dating) {
        let (changes_outputs, mut foreign) = (self.changes_outputs(), HashSet::new());
        for node in &mut self.nodes {
            let Destination { is_tools_own, outcome, .. } =
                &mut self.destinations[node.destination];
            if changes_outputs && !*is_tools_own {
                node.properties.modified =
                    node.properties.modified.map(|time| dating.restored(time));
                outcome.changes |= node.has_wrong_time();
            }
        }
        for (number, node) in
            self.nodes.iter().enumerate().filter(|(_, it)| !it.is_dir() && it.link.is_none())
        {
            // A new time would fail on another user's file, and reach beyond the save by a hard link.
            let is_foreign = |it: Stat| {
                it.uid != node.owner.uid || it.links > *self.linked.get(&number).unwrap_or(&1)
            };
            if self.destinations[node.destination].outcome.changes
                && (node.has_wrong_mode() || node.has_wrong_time())
                && node.found.is_some_and(is_foreign)
            {
                foreign.insert(number);
            }
        }
        self.replace(&foreign);
        self.sum_up();
    }

    /// Whether the node is made in a stage.
    pub fn is_new(&self, number: usize) -> bool {
        !self.nodes[number].is_kept && !self.nodes[number].is_spared
    }

    /// Whether the node is made in a stage, and then renamed with all that is in it.
    pub fn is_renamed(&self, number: usize) -> bool {
        self.is_new(number) && self.nodes[number].parent.is_none_or(|parent| !self.is_new(parent))
    }
}
