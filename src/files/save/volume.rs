//! Volumes: output directories that show a save through a writable mount, in place of a copy.

use std::collections::HashSet;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use rustix::fs::{self as sys, Mode};
use rustix::io::Errno;
use rustix::mount::{MoveMountFlags, move_mount};
use serde::{Deserialize, Serialize};

use super::lock::{Turn, lock_checkout};
use super::paths::{Target, nested};
use super::plan::{Destination, Goal, Plan, Planner};
use super::stage::{self, Owner, STAGE, Stages, in_parent};
use super::times::{Dating, Shift};
use super::{Exclusions, Policy, Restore};
use crate::digest::Blob;
use crate::error::{Context, Result, err};
use crate::files::destination::is_empty_directory;
use crate::files::disk::{self, Stat};
use crate::files::extractor::set_time;
use crate::pack::{self, Manifest, Packed};
use crate::tree::{Directory, FlatTree, Kind, Properties, Time};

/// What the kernel and the store do for volumes.
pub(crate) trait Volumes: Sync {
    /// Has all members of these folders here as checked objects, until the command ends.
    fn unpack(&self, packed: Packed<'_>, tops: &[usize]) -> Result<()>;

    /// Keeps `packs` until the command ends, and gives those that are absent or damaged. It reads none that it has
    /// checked before.
    fn keep(&self, packs: &[Blob]) -> Result<HashSet<Blob>>;

    /// A mount of an unpacked tree, which is in no namespace yet.
    fn make(&self, tree: FlatTree, view: &View, mount_point: &Path) -> Result<OwnedFd>;

    /// The volume whose root has this device and inode.
    fn find(&self, inode: (u64, u64)) -> Result<Option<Layers>>;

    /// Whether `path` lies inside a volume, whose save would leave out a mount there.
    fn contains(&self, path: &Path) -> bool;

    /// Discards the volume at `path`, if there is one and it is not in use.
    fn end(&self, path: &Path);
}

/// How a volume shows its tree.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct View {
    pub uid: u32,
    pub gid: u32,
    /// The set-group-id bit, if its directories have it.
    pub inherited: u32,
    /// False for the empty volume of a miss.
    pub(super) has_save: bool,
    shift: Option<Shift>,
    /// The paths that its save is bound to.
    pub(super) bound: Vec<String>,
}

impl View {
    fn plain(Owner { uid, gid, inherited }: Owner) -> Self {
        Self { uid, gid, inherited, ..Self::default() }
    }

    pub fn time(&self, saved: Time) -> Time {
        self.shift.as_ref().map_or(saved, |shift| shift.apply(saved))
    }
}

/// A volume that is mounted.
pub(crate) struct Layers {
    /// The directory with the job's changes.
    pub upper: PathBuf,
    pub lower: FlatTree,
    pub view: View,
}

/// A destination that is to be a volume, and the folder of the save that it shows.
#[derive(Clone, Copy)]
pub(super) struct Chosen {
    pub destination: usize,
    pub top: usize,
}

impl Planner<'_> {
    /// Picks the destinations that get a volume. For the plan, each of those is then only to be emptied.
    pub fn choose_volumes(
        &self,
        volumes: &dyn Volumes,
        destinations: &mut [Destination<'_>],
    ) -> Result<Vec<Chosen>> {
        let (tree, mut chosen) = (self.flat_tree, Vec::new());
        for (number, destination) in destinations.iter_mut().enumerate() {
            let Goal::Saved(name) = destination.goal else { continue };
            let Some(top) = tree.child(FlatTree::ROOT, name) else { continue };
            match self.obstacle(volumes, destination)? {
                Some(cause) => {
                    log::warn!("copying into {:?}, since {cause}", destination.target.typed)
                }
                None => {
                    (destination.goal, destination.outcome.changes) = (Goal::Empty, true);
                    chosen.push(Chosen { destination: number, top });
                }
            }
        }
        Ok(chosen)
    }

    fn obstacle(
        &self,
        volumes: &dyn Volumes,
        destination: &Destination<'_>,
    ) -> Result<Option<&'static str>> {
        const HAS_WORK: &str = "it may hold other work, which a volume would hide";
        let real = &destination.target.real;
        Ok(match destination.stat {
            _ if !destination.is_output => Some(HAS_WORK),
            _ if self.selection.holds_own_place(real) => {
                Some("the store or the working directory is in it")
            }
            _ if volumes.contains(real) => Some("it lies in a volume"),
            None => None,
            Some(stat) if !stat.is_dir() => Some("it is a file now"),
            Some(stat) if stat.is_mount_point => Some("it is a mount point already"),
            Some(_) if real.join(STAGE).exists() => Some("it cannot be renamed"),
            Some(_) => match self.list(destination, real, &Directory::default())?.1 {
                extras if extras.has_git && !destination.is_forced => Some(HAS_WORK),
                extras => extras.has_mount.then_some("something is mounted in it"),
            },
        })
    }
}

/// The saved time of each entry at or below `top`, and whether that is a directory.
pub(super) fn times_below(tree: &FlatTree, top: usize) -> impl Iterator<Item = (Time, bool)> {
    tree.span(top).map(|folder| tree.directory(folder)).flat_map(|directory| {
        let entries = directory.entries().filter(|it| !matches!(it.kind, Kind::Directory(_)));
        let times = entries.filter_map(|it| Some((it.properties.modified?, false)));
        times.chain(directory.properties.modified.map(|time| (time, true)))
    })
}

impl Restore<'_> {
    /// Makes the chosen volumes, each with the place that it is to go to. Nothing changes there yet.
    pub(super) fn make_volumes(
        &self,
        volumes: &dyn Volumes,
        (plan, chosen): (&Plan<'_>, &[Chosen]),
        (manifest, packed): (&Manifest, Packed<'_>),
        dating: &Dating,
    ) -> Result<Vec<(OwnedFd, PathBuf)>> {
        volumes.unpack(packed, &Vec::from_iter(chosen.iter().map(|it| it.top)))?;
        // By these, the next save finds the packs of all that has not changed.
        for range in
            pack::pack_ranges(packed.files, packed.tree.files().map(|file| (file.blob, ())))?
        {
            self.index.record_packs(range.files.iter().map(|file| file.0), range.packs);
        }
        let make = |&Chosen { destination, top }: &Chosen| {
            let Destination { target, is_tools_own, .. } = &plan.destinations[destination];
            let view = View {
                shift: dating.shift.clone().filter(|_| !is_tools_own),
                bound: manifest.bound.clone(),
                has_save: true,
                ..View::plain(self.owner_at(&target.real)?)
            };
            Ok((volumes.make(packed.tree.below(top), &view, &target.real)?, target.real.clone()))
        };
        chosen.iter().map(make).collect()
    }

    fn owner_at(&self, path: &Path) -> Result<Owner> {
        let nearest = path.ancestors().find_map(|step| Stat::of(step).transpose());
        Ok(Owner::wanted_in(&nearest.ok_or_else(|| err!(Io, "{path:?} has vanished; try again"))??)
            .or(self.owner))
    }

    /// Discards the volumes that earlier jobs have left at the paths.
    pub(super) fn end_volumes<'t>(
        &self,
        targets: impl IntoIterator<Item = &'t Target>,
    ) -> Result<()> {
        let Some(volumes) = self.volumes.filter(|_| self.policy != Policy::None) else {
            return Ok(());
        };
        for target in targets {
            if Stat::of(&target.real)?.is_some_and(|it| it.is_mount_point) {
                target.check_way()?;
                volumes.end(&target.real);
            }
        }
        Ok(())
    }

    /// What `restore` does on a miss. One path that is absent can only be meant as a directory.
    pub fn mount_nothing(&self) -> Result<()> {
        if self.volumes.is_some() {
            self.end_volumes(&self.selection.targets(&Exclusions::default()))?;
            self.mount_empty(self.selection.paths.len() == 1);
        }
        Ok(())
    }

    /// Gives each empty directory an empty volume. An absent path gets one if it ends in a slash, or with `makes_all`.
    pub fn mount_empty(&self, makes_all: bool) {
        let Some(volumes) = self.volumes.filter(|_| self.policy != Policy::None) else { return };
        let (selection, targets) = (self.selection, self.selection.targets(&Exclusions::default()));
        let has_slash = |target: &Target| {
            let mut typed = selection.paths.iter().map(|it| &it.typed);
            typed.any(|it| {
                it.as_os_str().as_encoded_bytes().ends_with(b"/")
                    && selection.workspace.absolute(it) == target.path
            })
        };
        // That of its root, if the target is to get one.
        let mode = |target @ Target { real, .. }: &Target| {
            Result::Ok(match Stat::of(real)? {
                _ if selection.holds_own_place(real) || volumes.contains(real) => None,
                Some(stat) => {
                    (!stat.is_mount_point && is_empty_directory(real)).then_some(stat.mode)
                }
                None => (makes_all || has_slash(target)).then_some(0o755),
            })
        };
        let mount = |target @ Target { real, .. }: &Target| {
            let Some(_) = mode(target)? else { return Ok(()) };
            target.check_way()?;
            let (_turn, mut stages) =
                (lock_checkout(&selection.workspace, Turn::Restore)?, Stages::default());
            stages.add(stage::beside(real))?;
            let Some(mode) = mode(target)? else { return Ok(()) };
            let message = Directory::encode(Vec::new(), Properties::new(Time::THE_DAY, mode))?;
            let tree =
                FlatTree::of(Directory::decode(message)?.into(), |_| Ok(Default::default()))?;
            volumes.unpack(
                Packed { tree: &tree, files: &[], read: &|part| Err(pack::lost(part)) },
                &[FlatTree::ROOT],
            )?;
            self.attach(volumes.make(tree, &View::plain(self.owner_at(real)?), real)?, real)
        };
        for (target, _) in
            targets.iter().zip(nested(targets.iter())).filter(|(_, is_nested)| !is_nested)
        {
            mount(target)
                .unwrap_or_else(|error| log::warn!("{:?} gets no volume: {error}", target.typed));
        }
    }

    /// It goes by descriptors, so a symlink that a job swaps into `path` leads the mount nowhere.
    pub(super) fn attach(&self, mount: OwnedFd, path: &Path) -> Result<()> {
        let owner = self.owner_at(path)?;
        let attached = in_parent(path, |parent, name| {
            match sys::mkdirat(parent, name, Mode::from_raw_mode(0o777)) {
                Err(Errno::EXIST) => {}
                made => made.map(|()| owner.take(parent, name))?,
            }
            // For make, what is left after the volume must not look fresh.
            set_time(parent, name.as_ref(), Time::THE_DAY)?;
            crate::failpoint::reach("mount-point-made");
            let flags =
                MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
            move_mount(&mount, "", disk::open_directory(path)?, "", flags)
        });
        attached.cannot(|| format!("mount at {path:?}"))
    }
}
