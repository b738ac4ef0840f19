//! Making the new entries of a restore in their stages. Each pack is unpacked once, and each file is checked
//! as it is written. Nothing outside the stages changes.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use parking_lot::Mutex;
use rustix::fs::{self as sys, AtFlags, Mode, OFlags};
use rustix::io::Errno;

use super::Index;
use super::index::Content;
use super::plan::{Node, Plan};
use super::stage::{self, STAGE, Stage, Stages, in_parent};
use crate::digest::Blob;
use crate::error::{Context, Result};
use crate::files::disk::{self, Stat};
use crate::files::extractor::{only_modified, set_time};
use crate::files::sparse;
use crate::pack;
use crate::pack::{Manifest, PackRange, ReadPack, Unpacked, wrong_bytes};
use crate::progress::Progress;
use crate::tree::Kind;
use crate::{failpoint, parallel};

/// Each has a pack in memory.
const MAX_THREADS: usize = 8;

/// A plan, with the stages that it is carried out in.
pub(super) struct Staged<'a> {
    pub plan: Plan<'a>,
    pub stages: Stages,
    pub index: &'a Index,
    /// The stage inside each mount point that gets a new entry, by its node.
    mounts: HashMap<usize, usize>,
    /// How making each new directory has gone, by its node.
    directories: HashMap<usize, OnceLock<Result<()>>>,
    /// Keeps this restore's names apart from what an earlier one could not remove.
    run: u32,
    /// Files whose change time is yet to move, by a link or a rename. The index learns of them after that.
    pub unsettled: Mutex<Vec<(usize, Stat, Content)>>,
}

impl<'a> Staged<'a> {
    pub fn new(plan: Plan<'a>, mut stages: Stages, index: &'a Index) -> Result<Self> {
        let mut mounts = HashMap::new();
        for node in (0..plan.nodes.len()).filter(|&node| plan.is_renamed(node)) {
            if let Some(mount) = plan.nodes[node].mount.filter(|it| !mounts.contains_key(it)) {
                mounts.insert(mount, stages.add(plan.nodes[mount].path.join(STAGE))?);
            }
        }
        let new = (0..plan.nodes.len()).filter(|&it| plan.is_new(it) && plan.nodes[it].is_dir());
        let directories = new.map(|number| (number, OnceLock::new())).collect();
        Ok(Self {
            directories,
            plan,
            stages,
            index,
            mounts,
            run: fastrand::u32(..),
            unsettled: Mutex::default(),
        })
    }

    fn stage(&self, node: &Node) -> &Stage {
        let own = self.plan.destinations[node.destination].stage;
        &self.stages.all[*node.mount.and_then(|mount| self.mounts.get(&mount)).unwrap_or(&own)]
    }

    /// A name in `stage` that nothing else has.
    pub fn path_in(&self, stage: &Stage, name: impl std::fmt::Display) -> PathBuf {
        stage.path.join(format!("{:x}-{name}", self.run))
    }

    /// Where a new node is made.
    pub fn path_of(&self, number: usize) -> PathBuf {
        let node = &self.plan.nodes[number];
        match node.parent.filter(|&parent| self.plan.is_new(parent)) {
            Some(parent) => self.path_of(parent).join(node.path.file_name().unwrap_or_default()),
            None => self.path_in(self.stage(node), number),
        }
    }

    fn new_nodes(&self) -> impl DoubleEndedIterator<Item = (usize, &Node)> + Send {
        self.plan.nodes.iter().enumerate().filter(|&(number, _)| self.plan.is_new(number))
    }

    /// About how much disk the new entries take.
    pub fn size(&self) -> u64 {
        let size = |(_, node): (usize, &Node)| match node.kind {
            Kind::File { blob, .. } if node.link.is_none() => blob.size.next_multiple_of(4096),
            _ => 4096,
        };
        self.new_nodes().map(size).fold(0, u64::saturating_add)
    }

    pub fn extract(
        &self,
        manifest: &Manifest,
        read: ReadPack<'_>,
        progress: &dyn Progress,
    ) -> Result<()> {
        progress.expect(
            self.new_nodes().filter(|(_, it)| matches!(it.kind, Kind::File { .. })).count() as u64,
        );
        let pack_ranges = pack::pack_ranges(&manifest.files, self.plan.files.iter().copied())?;
        parallel::for_each(parallel::cores().min(MAX_THREADS), pack_ranges, |pack_range| {
            self.write_range(&pack_range, read, progress)
        })?;
        // After the files, so that none is lost to a symlink where names that differ in case collide.
        let rest = self
            .new_nodes()
            .filter(|(_, it)| it.link.is_some() || !matches!(it.kind, Kind::File { .. }));
        parallel::for_each(parallel::cores(), rest, |(number, node)| match node.is_dir() {
            true => self.make_directory(number),
            false => self.make(number, |parent, name| self.make_link(node, parent, name)),
        })?;
        let finish =
            |(number, _)| self.finish(number, &self.path_of(number), self.plan.is_renamed(number));
        // A directory that its owner may not enter comes after all that is in it.
        let (open, shut): (Vec<_>, Vec<_>) = self
            .new_nodes()
            .filter(|(_, it)| it.is_dir())
            .partition(|(_, it)| it.mode().is_none_or(|mode| mode & 0o100 != 0));
        parallel::for_each(parallel::cores(), open, finish)?;
        shut.into_iter().rev().try_for_each(finish)
    }

    /// Has `make` create a node, given its directory in the stage and its name there.
    fn make<T>(
        &self,
        number: usize,
        make: impl FnOnce(&OwnedFd, &OsStr) -> Result<T, Errno>,
    ) -> Result<T> {
        let node = &self.plan.nodes[number];
        node.parent
            .filter(|&it| self.plan.is_new(it))
            .map_or(Ok(()), |it| self.make_directory(it))?;
        in_parent(&self.path_of(number), make).cannot(|| format!("create {:?}", node.path))
    }

    /// Whichever thread first needs a directory makes it. So threads mostly work in different ones.
    fn make_directory(&self, number: usize) -> Result<()> {
        let node = &self.plan.nodes[number];
        let mode = Mode::from_raw_mode(node.properties.mode().unwrap_or(0o777) | 0o700);
        let mkdir = |parent: &OwnedFd, name: &OsStr| {
            sys::mkdirat(parent, name, mode).map(|()| self.give(node, parent, name))
        };
        self.directories[&number].get_or_init(|| self.make(number, mkdir)).clone()
    }

    fn give(&self, node: &Node, fd: impl std::os::fd::AsFd, name: &OsStr) {
        if node.owner != self.stage(node).owner {
            node.owner.take(fd, name);
        }
    }

    fn make_link(&self, node: &Node, parent: &OwnedFd, name: &OsStr) -> Result<(), Errno> {
        if let Kind::Symlink(target) = &node.kind {
            sys::symlinkat(&**target, parent, name)?;
            self.give(node, parent, name);
            return node
                .properties
                .modified
                .map_or(Ok(()), |time| set_time(parent, name.as_ref(), time));
        }
        let Some(first) = node.link.map(|first| self.path_of(first)) else { return Ok(()) };
        match in_parent(&first, |from, old| sys::linkat(from, old, parent, name, AtFlags::empty()))
        {
            // The paths lie on two filesystems, or this one has no more links to give.
            Err(Errno::XDEV | Errno::MLINK | Errno::PERM) => {
                let (mut from, mut to) = (
                    File::from(disk::open(&first, OFlags::RDONLY)?),
                    self.create(node, parent, name)?,
                );
                io::copy(&mut from, &mut to)
                    .map_err(|cause| Errno::from_io_error(&cause).unwrap_or(Errno::IO))?;
                seal(node, &to).map(drop)
            }
            linked => linked,
        }
    }

    fn create(&self, node: &Node, parent: &OwnedFd, name: &OsStr) -> Result<File, Errno> {
        let is_executable = matches!(node.kind, Kind::File { executable: true, .. });
        let mode = node.mode().unwrap_or(if is_executable { 0o777 } else { 0o666 });
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let file = sys::openat(parent, name, flags, Mode::from_raw_mode(mode))?;
        self.give(node, &file, "".as_ref());
        Ok(file.into())
    }

    fn write_range(
        &self,
        pack_range: &PackRange<'_, Option<usize>>,
        read: ReadPack<'_>,
        progress: &dyn Progress,
    ) -> Result<()> {
        let blobs = pack_range.files.iter().map(|&(blob, _)| blob);
        let is_due =
            |&number: &usize| self.plan.is_new(number) && self.plan.nodes[number].link.is_none();
        if !pack_range.files.iter().flat_map(|(_, number)| number).any(is_due) {
            // The index keeps only what is asked for, and the next save will ask for this.
            self.index.packs(blobs);
            return Ok(());
        }
        let (mut unpacked, mut open) =
            (Unpacked::new(pack_range.packs, read), None::<(Option<usize>, OwnedFd)>);
        for &(blob, number) in &pack_range.files {
            let Some(number) = number.filter(is_due) else {
                unpacked.take_checked(blob, |_| Ok(()))?;
                continue;
            };
            let (node, is_renamed) = (&self.plan.nodes[number], self.plan.is_renamed(number));
            let creating = || format!("create {:?}", node.path);
            let file = match &open {
                Some((parent, fd)) if *parent == node.parent && !is_renamed => self
                    .create(node, fd, node.path.file_name().unwrap_or_default())
                    .cannot(creating),
                _ => self.make(number, |fd, name| {
                    open = Some((node.parent, rustix::io::fcntl_dupfd_cloexec(fd, 0)?));
                    self.create(node, fd, name)
                }),
            }?;
            let content = self.fill((&file, &node.path), blob, &mut unpacked)?;
            let stat = seal(node, &file).cannot(creating)?;
            match is_renamed || self.plan.linked.contains_key(&number) {
                true => self.unsettled.lock().push((number, stat, content)),
                false => self.index.record(&stat, content),
            }
            failpoint::reach("member-copied");
            progress.advance();
        }
        self.index.record_packs(blobs, pack_range.packs);
        Ok(())
    }

    fn fill(
        &self,
        (mut file, path): (&File, &Path),
        blob: Blob,
        unpacked: &mut Unpacked<'_>,
    ) -> Result<Content> {
        let (size, mut examiner, writing) =
            (blob.size, self.index.examiner(), || format!("write {path:?}"));
        let is_sparse = size >= sparse::SMALL;
        unpacked.take(size, |bytes| {
            examiner.update(bytes);
            if is_sparse { sparse::write_around_zeros(bytes, file) } else { file.write_all(bytes) }
                .cannot(writing)
        })?;
        if is_sparse {
            file.set_len(size).cannot(writing)?;
        }
        Some(examiner.finish())
            .filter(|content| content.blob == blob)
            .ok_or_else(|| wrong_bytes(blob))
    }

    /// Gives the directory of a node, which is now at `path`, its mode and time. A directory that `is_moving`
    /// stays writable, since a rename changes its `..`.
    pub fn finish(&self, number: usize, path: &Path, is_moving: bool) -> Result<()> {
        let node = &self.plan.nodes[number];
        let mode =
            if node.is_spared { node.found.map(|found| found.mode & 0o7777) } else { node.mode() };
        let mode = mode.map(|mode| if is_moving { mode | 0o700 } else { mode });
        let finished = in_parent(path, |parent, name| {
            if let Some(time) = node.properties.modified.filter(|_| !node.is_spared) {
                set_time(parent, name.as_ref(), time)?;
            }
            // A user outside the directory's group would lose its set-group-id bit even by setting the same mode.
            let found = Stat::at(parent, name)?.mode & 0o7777;
            mode.filter(|&mode| mode != found).map_or(Ok(()), |mode| stage::set_mode(path, mode))
        });
        match finished {
            // It was there before, as a container's volume is, and belongs to another.
            Err(Errno::PERM | Errno::BUSY) if node.is_kept => Ok(()),
            finished => finished.cannot(|| format!("set the time and mode of {:?}", node.path)),
        }
    }
}

/// Gives a new file its time and mode.
fn seal(node: &Node, file: &File) -> Result<Stat, Errno> {
    node.properties.modified.map_or(Ok(()), |time| sys::futimens(file, &only_modified(time)))?;
    let stat = Stat::at(file, "".as_ref())?;
    // Mostly the umask has left it as it should be.
    match node.mode().filter(|&mode| mode != stat.mode & 0o7777) {
        Some(mode) => {
            sys::fchmod(file, Mode::from_raw_mode(mode)).and_then(|()| Stat::at(file, "".as_ref()))
        }
        None => Ok(stat),
    }
}
