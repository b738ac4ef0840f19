//! Moving what a restore has staged into its paths.
//!
//! Every output directory that changes is first renamed into its stage, and all come back only when all are
//! whole. So a kill leaves none as a mixture, and no new one beside an old one that was built from its
//! predecessor. A directory that cannot be renamed is marked as unfinished instead.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use rustix::fs::{self as sys, AtFlags};

use super::extract::Staged;
use super::plan::{Destination, Goal, Node};
use super::stage::{self, STAGE, in_parent};
use crate::error::{Context, Result};
use crate::files::disk::Stat;
use crate::files::extractor::set_time;
use crate::tree::Time;
use crate::{failpoint, parallel};

/// Where each destination is while it is changed, if it is out of its place.
struct Detached(Vec<Option<PathBuf>>);

impl Staged<'_> {
    /// `merging` is called before anything changes in a path that cannot be made whole or absent, and `mount` once
    /// the directories are back.
    pub fn commit(
        &mut self,
        merging: impl FnOnce(),
        mount: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let changing = |it: &&Destination<'_>| it.outcome.changes;
        if !self.plan.destinations.iter().any(|it| it.outcome.changes) {
            return Ok(());
        }
        let detached = Detached(
            (0..self.plan.destinations.len()).map(|it| self.detach(it)).collect::<Result<_>>()?,
        );
        failpoint::reach("outputs-detached");
        if self.plan.destinations.iter().filter(changing).any(|it| !it.is_output) {
            merging();
        }
        self.change(&detached)?;
        failpoint::reach("outputs-changed");
        self.attach(detached)?;
        mount()?;
        for (number, node) in self.changing().filter(|(_, it)| it.is_dir() && it.parent.is_none()) {
            self.finish(number, &node.path, false)?;
        }
        self.stages.all.iter_mut().try_for_each(|stage| stage.set_unfinished(false))?;
        self.settle()
    }

    fn detach(&mut self, number: usize) -> Result<Option<PathBuf>> {
        let Destination { target, stat, stage, is_output, outcome, .. } =
            &self.plan.destinations[number];
        let away = self.path_in(&self.stages.all[*stage], "old");
        let stage = &mut self.stages.all[*stage];
        let Some(stat) = stat.filter(|stat| outcome.changes && *is_output && stat.is_dir()) else {
            return Ok(None);
        };
        stage::unlock(&target.real, &stat);
        // An overlay refuses to rename a directory of its lower layer, as in a container's image.
        if !stage.path.ends_with(STAGE)
            && !outcome.has_mount
            && stage::rename(&target.real, &away).is_ok()
        {
            return Ok(Some(away));
        }
        stage.set_unfinished(true).map(|()| None)
    }

    /// Where `path` of a destination is now.
    fn now(&self, detached: &Detached, destination: usize, path: &Path) -> PathBuf {
        let below = path.strip_prefix(&self.plan.destinations[destination].target.real).ok();
        match detached.0[destination].as_ref().zip(below) {
            Some((away, below)) => away.iter().chain(below).collect(),
            None => path.into(),
        }
    }

    /// The nodes of the destinations that change.
    fn changing(&self) -> impl DoubleEndedIterator<Item = (usize, &Node)> + Send {
        let nodes = self.plan.nodes.iter().enumerate();
        nodes.filter(|(_, node)| self.plan.destinations[node.destination].outcome.changes)
    }

    fn change(&self, detached: &Detached) -> Result<()> {
        let (plan, threads) = (&self.plan, parallel::cores());
        let now = |node: &Node| self.now(detached, node.destination, &node.path);
        let removals = plan.destinations.iter().enumerate();
        let removals = Vec::from_iter(
            removals
                .flat_map(|(number, it)| it.outcome.removals.iter().map(move |it| (number, it))),
        );
        let renamed = Vec::from_iter(
            self.changing().filter(|&(number, it)| plan.is_renamed(number) && it.parent.is_some()),
        );
        let paths = removals
            .iter()
            .map(|(_, (path, _))| path)
            .chain(renamed.iter().map(|(_, node)| &node.path));
        let written_in: BTreeSet<&Path> = paths.filter_map(|path| path.parent()).collect();
        let is_written_in = |node: &Node| node.is_dir() && written_in.contains(&*node.path);
        for (_, node) in self.changing().filter(|(_, node)| node.is_kept && is_written_in(node)) {
            node.found.inspect(|found| stage::unlock(&now(node), found));
        }
        parallel::for_each(threads, &removals, |(destination, (path, stat))| {
            stage::remove(&self.now(detached, *destination, path), stat)
        })?;
        failpoint::reach("extras-removed");
        parallel::for_each(threads, &renamed, |&(number, node)| {
            self.rename_into_place(number, &now(node))
        })?;
        let is_wrong =
            |node: &Node| node.is_kept && (node.has_wrong_mode() || node.has_wrong_time());
        let files =
            self.changing().filter(|(_, it)| !it.is_dir() && it.link.is_none() && is_wrong(it));
        parallel::for_each(threads, files, |(number, node)| self.mend(number, &now(node)))?;
        for (number, node) in self.changing().rev().filter(|(_, node)| node.is_dir()) {
            if node.is_kept && (is_wrong(node) || is_written_in(node))
                || plan.is_renamed(number) && node.parent.is_some()
            {
                self.finish(number, &now(node), node.parent.is_none())?;
            }
        }
        for (number, Destination { target, goal, outcome, .. }) in
            plan.destinations.iter().enumerate()
        {
            if outcome.changes && !matches!(goal, Goal::Saved(_)) {
                // For make, a directory that is a target must not look fresh once it is empty.
                let date =
                    |parent: &_, name: &OsStr| set_time(parent, name.as_ref(), Time::THE_DAY);
                let _ = in_parent(&self.now(detached, number, &target.real), date);
            }
        }
        Ok(())
    }

    fn rename_into_place(&self, number: usize, path: &Path) -> Result<()> {
        let node = &self.plan.nodes[number];
        // A rename cannot put a directory in place of a file, or a file in place of a directory.
        if let Some(found) = node.found.filter(|found| found.is_dir() != node.is_dir()) {
            let flags = if found.is_dir() { AtFlags::REMOVEDIR } else { AtFlags::empty() };
            let _ = in_parent(path, |parent, name| sys::unlinkat(parent, name, flags));
        }
        stage::rename(&self.path_of(number), path).cannot(|| format!("replace {:?}", node.path))
    }

    /// Gives a file or symlink that has the right content its mode and time.
    fn mend(&self, number: usize, path: &Path) -> Result<()> {
        let node = &self.plan.nodes[number];
        let mended = in_parent(path, |parent, name| {
            let mut stat = Stat::at(parent, name)?;
            let is_as_compared = node.found.is_some_and(|found| found.version == stat.version);
            node.mode()
                .filter(|_| node.has_wrong_mode())
                .map_or(Ok(()), |mode| stage::set_mode(path, mode))?;
            stat.version.modified = node.properties.modified.unwrap_or(stat.version.modified);
            set_time(parent, name.as_ref(), stat.version.modified)?;
            self.unsettled
                .lock()
                .extend(node.content.filter(|_| is_as_compared).map(|it| (number, stat, it)));
            Ok(())
        });
        mended.cannot(|| format!("set the time and mode of {:?}", node.path))
    }

    fn attach(&self, Detached(mut detached): Detached) -> Result<()> {
        for (number, node) in
            self.changing().filter(|&(number, it)| it.parent.is_none() && self.plan.is_new(number))
        {
            detached[node.destination] = None;
            self.rename_into_place(number, &node.path)?;
        }
        for (Destination { target, goal, .. }, away) in self.plan.destinations.iter().zip(detached)
        {
            if let Some(away) = away.filter(|_| *goal != Goal::Absent) {
                stage::rename(&away, &target.real)
                    .cannot(|| format!("replace {:?}", target.real))?;
            }
            failpoint::reach("output-attached");
        }
        Ok(())
    }

    /// Tells the index of the files that have moved.
    fn settle(&self) -> Result<()> {
        parallel::for_each(parallel::cores(), &*self.unsettled.lock(), |(number, then, content)| {
            let unmoved = |stat: &Stat| (stat.inode(), stat.version.size, stat.version.modified);
            if let Ok(Some(now)) = Stat::of(&self.plan.nodes[*number].path)
                && unmoved(&now) == unmoved(then)
            {
                self.index.record(&now, *content);
            }
            Ok(())
        })
    }
}
