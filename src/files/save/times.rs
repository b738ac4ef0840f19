//! Choosing times for restored files and for sources, so that make, cargo and ninja rebuild all that is out
//! of date.
//!
//! Dating a source forward can only cause a rebuild, so that comes before the restored files appear. Dating
//! one back comes last. A kill at any point then leaves no old output that passes for fresh.

use std::collections::{BTreeSet, HashSet};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use rustix::fs::{self as sys, AtFlags, Timespec, Timestamps};
use rustix::io::Errno;

use super::sources::Source;
use crate::error::{Context, Result, err};
use crate::files::disk::{self, Stat};
use crate::files::extractor::set_time;
use crate::tree::Time;
use crate::{clock, parallel};

/// Gives times their order anew, from one moment on.
#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub(super) struct Shift {
    old: Vec<Time>,
    start: SystemTime,
    step: Duration,
}

impl Shift {
    pub fn apply(&self, time: Time) -> Time {
        (self.start + self.step * self.old.partition_point(|&old| old < time) as u32).into()
    }
}

/// The default gives every restored file its saved time, and dates no source.
#[derive(Default)]
pub(super) struct Dating {
    pub shift: Option<Shift>,
    forward: Vec<(PathBuf, Time)>,
    back: Vec<(Source, Time)>,
}

impl Dating {
    /// `restored` has the saved time of each restored entry, and whether that is a directory.
    pub fn new(
        mut sources: Vec<Source>,
        restored: impl Iterator<Item = (Time, bool)> + Clone,
        has_other_outputs: bool,
        now: SystemTime,
    ) -> Self {
        // On a filesystem with whole seconds, a finer order would be lost.
        let is_coarse =
            !sources.is_empty() && sources.iter().all(|it| it.stat.version.changed.nanos == 0);
        let (step, gap) = match is_coarse {
            true => (Duration::ZERO, Duration::from_secs(1)),
            false => (Duration::from_micros(1), Duration::from_micros(1)),
        };
        let suspect = sources.iter().filter(|it| may_be_output(it)).map(modified).min();
        let is_after_suspect =
            |it: &Source| !it.stat.is_dir() && suspect.is_some_and(|time| time < modified(it));
        // A source that is newer than some saved file may not have been built yet, and must keep that place.
        let oldest = restored.clone().filter(|(_, is_dir)| !is_dir).map(|(time, _)| time).min();
        let is_late = |time: &Time| oldest.is_some_and(|oldest| oldest < *time);
        for source in &mut sources {
            if is_after_suspect(source)
                || is_coarse && source.unchanged.as_ref().is_some_and(is_late)
            {
                source.unchanged = None;
            }
        }
        let late = sources.iter().filter_map(|source| source.unchanged).filter(is_late);
        let old = Vec::from_iter(BTreeSet::from_iter(restored.map(|(time, _)| time).chain(late)));
        let Some(&newest) = old.last() else { return Self::default() };
        // Under a time that is still to come, every edit and every rebuilt file would look old.
        let is_shifted = has_other_outputs || !sources.is_empty() && newest > now.into();
        let shift = is_shifted.then(|| Shift { old, start: now + gap, step });
        let newest = shift.as_ref().map_or(newest, |shift| shift.apply(newest));

        let is_suspect_moved = suspect.is_some_and(|time| time <= newest);
        let (moved, rest): (Vec<_>, Vec<_>) = sources.into_iter().partition(|it| {
            it.unchanged.is_none()
                && (modified(it) <= newest || is_suspect_moved && is_after_suspect(it))
        });
        let old = Vec::from_iter(BTreeSet::from_iter(moved.iter().map(modified)));
        let changed = Shift { old, start: now.max(newest.into()) + gap, step };
        let forward = moved.into_iter().map(|it| (changed.apply(modified(&it)), it.path));
        let (mut forward, mut back) =
            (Vec::from_iter(forward.map(|(time, path)| (path, time))), Vec::new());
        for source in rest {
            match (source.unchanged, &shift) {
                (Some(time), Some(shift)) if is_late(&time) => {
                    forward.push((source.path, shift.apply(time)))
                }
                (Some(time), None) if time > modified(&source) => forward.push((source.path, time)),
                // A directory's time may yet move, as the restore puts a path in it.
                (Some(time), None) if time < modified(&source) || source.stat.is_dir() => {
                    back.push((source, time))
                }
                _ => {}
            }
        }
        Self { shift, forward, back }
    }

    /// What a restored entry gets in place of its saved time.
    pub fn restored(&self, saved: Time) -> Time {
        self.shift.as_ref().map_or(saved, |shift| shift.apply(saved))
    }

    /// An error of the kind `Missing` says that the save cannot be used here.
    pub fn date_forward(&self) -> Result<()> {
        // Whatever is written from here on must be newer than all of these.
        let last_restored = self.shift.as_ref().and_then(|it| Some(it.apply(*it.old.last()?)));
        let last = self.forward.iter().map(|&(_, time)| time).chain(last_restored).max();
        last.inspect(|&last| clock::await_file_time(last.into()));
        parallel::for_each(parallel::cores(), &self.forward, |(path, time)| {
            date(path, *time, |now| now.version.modified < *time, true)
                .cannot(|| format!("date the source {path:?}"))
                .map_err(|error| {
                    err!(Missing, "{error}; restore as the user who owns the checkout")
                })
        })
    }

    /// A source that keeps its later time only costs a rebuild. The restore itself has written in `parents`.
    pub fn date_back(&self, parents: &HashSet<&Path>) {
        let _ = parallel::for_each(parallel::cores(), &self.back, |(source, time)| {
            // An edit since the comparison keeps its time.
            let is_as_compared = |now: &Stat| match now.is_dir() {
                true => now.version.modified == modified(source) || parents.contains(&*source.path),
                false => now.version == source.stat.version,
            };
            let _ = date(&source.path, *time, is_as_compared, false);
            Ok(())
        });
    }
}

fn modified(source: &Source) -> Time {
    source.stat.version.modified
}

/// Whether a changed source may really be an output that nobody has told git to ignore. All sources that
/// are newer than it then stay newer, so it is rebuilt if it was out of date.
fn may_be_output(source: &Source) -> bool {
    let looks_built = !source.is_recorded || source.stat.mode & 0o100 != 0;
    source.stat.kind().is_file()
        && source.unchanged.is_none()
        && source.is_tracked.map_or(looks_built, |is_tracked| !is_tracked)
}

fn date(
    path: &Path,
    time: Time,
    is_due: impl Fn(&Stat) -> bool,
    is_forward: bool,
) -> Result<(), Errno> {
    let Some((parent, name)) = path.parent().zip(path.file_name()) else { return Ok(()) };
    let dated = disk::open_directory(parent).and_then(|parent| {
        let stat = Stat::at(&parent, name)?;
        let now = Timespec { tv_sec: 0, tv_nsec: sys::UTIME_NOW };
        let touch = Timestamps { last_access: now, last_modification: now };
        match is_due(&stat).then(|| set_time(&parent, name.as_ref(), time)) {
            // A job's working directory is often made for it by another user.
            Some(Err(_)) if stat.is_dir() => Ok(()),
            // Whoever may write to another's file can still give it the present time.
            Some(Err(Errno::PERM)) if is_forward => {
                sys::utimensat(&parent, name, &touch, AtFlags::SYMLINK_NOFOLLOW)
            }
            dated => dated.unwrap_or(Ok(())),
        }
    });
    dated.or_else(|cause| if cause == Errno::NOENT { Ok(()) } else { Err(cause) })
}
