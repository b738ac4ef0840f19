//! The sources that a save was built from, and dating a checkout so that make and cargo rebuild exactly
//! what differs from them.

use std::collections::HashSet;
use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use rustix::fs::{Access, CWD, access};
use rustix::io::Errno;

use super::Selection;
use super::paths::Inodes;
use super::steady::read_steady;
use crate::digest::{Blob, Hasher};
use crate::error::{Context, Result, err};
use crate::transfer::scan::Scan;
use crate::transfer::site::set_time;
use crate::transfer::sketch::{Node, Sketch};
use crate::tree::{Kind, Outline, Properties, Time};
use crate::{clock, parallel, units};

/// What is no source, although it lies among them.
struct Others(Inodes);

impl Others {
    fn of(selection: &Selection) -> Self {
        Self(Inodes::of(selection.paths.iter().chain(&selection.cache)))
    }

    fn has(&self, path: &Path, meta: &Metadata) -> bool {
        let is_special = !meta.is_file() && !meta.is_dir() && !meta.is_symlink();
        // Such as the volume of a container, from which this user has built nothing.
        let is_closed = meta.is_dir() && access(path, Access::READ_OK | Access::EXEC_OK).is_err();
        is_special || is_closed || path.ends_with(".git") || self.0.has(meta)
    }

    /// The directory that `--sources` names.
    fn top(&self, typed: &Path) -> Result<(PathBuf, Metadata)> {
        let found = typed.canonicalize().and_then(|path| Ok((path.metadata()?, path)));
        let (meta, path) = found.cannot(|| format!("find the sources {typed:?}"))?;
        if !meta.is_dir()
            || path.ancestors().any(|up| up.metadata().is_ok_and(|up| self.0.has(&up)))
        {
            return Err(err!(
                Invalid,
                "--sources needs a directory outside the saved paths, and {typed:?} is none"
            ));
        }
        Ok((path, meta))
    }
}

/// A source that cannot be read counts as changed.
fn hash(path: &Path) -> Option<(Blob, Metadata)> {
    let hashed = read_steady(path, |file, size| {
        let mut hasher = Hasher::default();
        hasher.catch_up(file, size).cannot(|| "read it").map(|()| hasher.blob())
    });
    hashed
        .inspect_err(|_| log::warn!("the source {path:?} cannot be read, so it counts as changed"))
        .ok()?
}

/// The digests and times of the sources, as a tree whose files are stored nowhere.
pub(super) fn record(selection: &Selection) -> Result<Option<Sketch>> {
    let others = Others::of(selection);
    // A name that a tree cannot have goes unrecorded, and so counts as changed.
    let leaves_out = |path: &Path, meta: &Metadata| {
        others.has(path, meta)
            || path.file_name().is_some_and(|name| name.to_str().is_none())
            || meta.is_symlink()
                && fs::read_link(path).is_ok_and(|target| target.to_str().is_none())
    };
    let mut root = Sketch::default();
    for (number, typed) in selection.sources.iter().enumerate() {
        let (path, meta) = others.top(typed)?;
        let sketch = Scan::leaving_out(&leaves_out).directory(&path, &meta, 1)?;
        root.entries.insert(number.to_string().into(), Node::Directory(sketch));
    }
    parallel::for_each(parallel::cores(), root.unread(), |(_, file)| {
        hash(&file.path).inspect(|(blob, meta)| file.record(*blob, meta, true));
        Ok(())
    })?;
    Ok(Some(root).filter(|root| !root.entries.is_empty()))
}

/// The sources of this checkout, against those that were recorded.
pub(super) struct Comparison(Vec<Source>);

struct Source {
    path: PathBuf,
    meta: Metadata,
    /// Its time in the save, if it is unchanged.
    recorded: Option<Time>,
    /// What a file must hash to for that to hold.
    due: Option<Blob>,
}

impl Comparison {
    pub fn of(selection: &Selection, recorded: Option<&Outline>) -> Result<Self> {
        let mut walk = Walk { others: Others::of(selection), outline: recorded, found: Vec::new() };
        for (number, typed) in selection.sources.iter().enumerate() {
            let name = number.to_string();
            let folder = recorded
                .and_then(|it| it.children(Outline::ROOT).find(|&top| it.name(top) == name));
            if folder.is_none() {
                log::warn!(
                    "the save has no record of {typed:?}, so all there counts as changed; save with --sources"
                );
            }
            let (path, meta) = walk.others.top(typed)?;
            walk.directory(path, meta, folder)?;
        }
        parallel::for_each(parallel::cores(), &mut walk.found, |source| {
            if let Some(due) = source.due
                && hash(&source.path).is_none_or(|(blob, _)| blob != due)
            {
                source.recorded = None;
            }
            Ok(())
        })?;
        let mut comparison = Self(walk.found);
        comparison.follow_changed_symlinks();
        Ok(comparison)
    }

    /// Make and cargo go by the time of what a symlink leads to, so that has to show its change.
    fn follow_changed_symlinks(&mut self) {
        let changed = self.0.iter().filter(|it| it.meta.is_symlink() && it.recorded.is_none());
        let targets: HashSet<PathBuf> =
            changed.filter_map(|link| link.path.canonicalize().ok()).collect();
        for source in self.0.iter_mut().filter(|_| !targets.is_empty()) {
            source.recorded.take_if(|_| source.path.ancestors().any(|path| targets.contains(path)));
        }
    }

    /// Dates what has changed after `restored`, and after all that has not. This comes before the restore,
    /// so that no failure leaves an old output that passes for new.
    pub fn date_changed(&self, restored: Option<Time>) -> Result<()> {
        let newest = self.0.iter().filter_map(|source| source.recorded).chain(restored).max();
        let after = newest.map(|time| SystemTime::from(time) + Duration::from_millis(1));
        let time = SystemTime::now().max(after.unwrap_or(SystemTime::UNIX_EPOCH));
        if self.has_changes() {
            await_clock(time);
        }
        let time = Time::after_epoch(clock::since_epoch(time));
        self.0
            .iter()
            .filter(|source| source.recorded.is_none())
            .try_for_each(|source| source.date(time))
    }

    pub fn has_changes(&self) -> bool {
        self.0.iter().any(|source| source.recorded.is_none() && !source.meta.is_dir())
    }

    pub fn date_unchanged(&self) -> Result<()> {
        for source in &self.0 {
            let version = |meta: &Metadata| (meta.ino(), meta.len(), Time::of(meta));
            // An edit since the comparison keeps its time. The restore itself may have edited a directory.
            let is_as_compared =
                |now| source.meta.is_dir() || version(&now) == version(&source.meta);
            if let Some(time) = source.recorded
                && source.path.symlink_metadata().is_ok_and(is_as_compared)
            {
                source.date(time)?;
            }
        }
        Ok(())
    }
}

/// What is rebuilt before `time` looks older than what was restored, and so its dependents stay stale.
fn await_clock(time: SystemTime) {
    const LONGEST_WAIT: Duration = Duration::from_secs(5);
    match time.duration_since(SystemTime::now()) {
        Ok(skew) if skew > LONGEST_WAIT => log::warn!(
            "the save has times {} ahead of this clock, so a build may skip steps; set the hosts' clocks right",
            units::age(skew.as_secs())
        ),
        Ok(skew) => std::thread::sleep(skew),
        Err(_) => {}
    }
}

impl Source {
    fn date(&self, time: Time) -> Result<()> {
        match set_time(CWD, &self.path, time) {
            Err(Errno::NOENT) => Ok(()),
            // A job's working directory is often made for it by another user.
            Err(Errno::PERM) if self.meta.is_dir() => Ok(()),
            set => set
                .cannot(|| format!("date the source {:?}", self.path))
                .map_err(|error| error.cure("restore as the user who owns the checkout")),
        }
    }
}

struct Walk<'a> {
    others: Others,
    outline: Option<&'a Outline>,
    found: Vec<Source>,
}

impl Walk<'_> {
    /// A directory is unchanged if it has the same names. Cargo looks at its time to notice a removal.
    fn directory(&mut self, path: PathBuf, meta: Metadata, folder: Option<usize>) -> Result<()> {
        let outline = self.outline.zip(folder);
        let recorded = outline.map(|(outline, folder)| outline.directory(folder));
        let below = Vec::from_iter(
            outline
                .into_iter()
                .flat_map(|(it, folder)| it.children(folder).map(|child| (it.name(child), child))),
        );
        let listed = fs::read_dir(&path).and_then(Iterator::collect::<std::io::Result<Vec<_>>>);
        let (mut names, mut known) = (0, 0);
        for entry in listed.cannot(|| format!("list {path:?}"))? {
            let (path, name) = (entry.path(), entry.file_name());
            let meta = entry.metadata().cannot(|| format!("stat {path:?}"))?;
            if self.others.has(&path, &meta) {
                continue;
            }
            let old = recorded.and_then(|directory| directory.find(name.as_encoded_bytes()));
            (names, known) = (names + 1, known + usize::from(old.is_some()));
            if meta.is_dir() {
                let place =
                    below.binary_search_by_key(&name.as_encoded_bytes(), |it| it.0.as_bytes());
                self.directory(path, meta, place.ok().map(|place| below[place].1))?;
                continue;
            }
            let (properties, due) = match old.map(|old| (old.kind, old.properties)) {
                Some((Kind::File { blob, .. }, properties))
                    if meta.is_file() && meta.len() == blob.size =>
                {
                    (properties, Some(blob))
                }
                Some((Kind::Symlink(target), properties))
                    if fs::read_link(&path).is_ok_and(|now| now.as_os_str() == &*target) =>
                {
                    (properties, None)
                }
                _ => (Properties::default(), None),
            };
            self.found.push(Source { path, meta, recorded: properties.modified, due });
        }
        let same = recorded.filter(|directory| directory.len() == names && known == names);
        let recorded = same.and_then(|directory| directory.properties.modified);
        self.found.push(Source { path, meta, recorded, due: None });
        Ok(())
    }
}
