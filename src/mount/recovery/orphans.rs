//! Ending the handles that a crash has left without an owner.
//!
//! A worker may have died between reading a release and acting on it, or between recording a handle and
//! announcing it. Nothing says which, so every handle from before the crash is a suspect. It ends once
//! its file is known to be closed everywhere.

use std::collections::HashSet;
use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};

use rustix::fs::{AtFlags, CWD, StatxFlags, makedev, statx};

use super::ledger::Row;
use super::records::{HandleKind, HandleRecord, Record};
use crate::mount::Fs;

/// It is often closed even to root, and it inherits from nobody. Below it is 0, for an opener that is
/// outside this pid namespace.
const INIT: u32 = 1;
const MAX_PAUSE: Duration = Duration::from_secs(30);

pub(in crate::mount) struct OrphanSearch {
    below: u64,
    began: Instant,
    due: Instant,
    /// The directories that the last search did not find. One may miss a descriptor that moves.
    missed: HashSet<u64>,
    _row: Row,
}

impl Fs {
    /// Suspects all handles with a number below this.
    pub fn seek_orphans(&self, below: u64) {
        let (now, _row) = (Instant::now(), self.ledger.add(&Record::Orphans { below }));
        *self.orphan_search.lock() =
            Some(OrphanSearch { below, began: now, due: now, missed: HashSet::new(), _row });
    }

    /// Looks at the suspects, the more rarely the longer they have stayed open.
    pub fn release_orphans(&self) {
        let mut current = self.orphan_search.lock();
        let Some(orphan_search) = current.as_mut().filter(|it| it.due <= Instant::now()) else {
            return;
        };
        let orphans =
            self.handles.records().into_iter().filter(|it| it.number < orphan_search.below);
        let (directories, files): (Vec<_>, Vec<_>) =
            orphans.partition(|handle| matches!(handle.kind, HandleKind::Directory));
        if directories.is_empty() && files.is_empty() {
            *current = None;
            return;
        }
        let unused = self.kernel.unused(&Vec::from_iter(files.iter().map(|handle| handle.ino)));
        let unused = HashSet::<u64>::from_iter(unused);
        let closed_files = files.iter().filter(|it| unused.contains(&it.ino)).map(|it| it.number);
        let missed = self.not_found(&directories).unwrap_or_default();
        for number in closed_files.chain(missed.intersection(&orphan_search.missed).copied()) {
            let _ = self.release(number);
        }
        orphan_search.missed = missed;
        orphan_search.due = Instant::now() + (orphan_search.began.elapsed() / 8).min(MAX_PAUSE);
    }

    /// The kernel keeps a directory for as long as it keeps anything in it, so only /proc can tell.
    fn not_found(&self, directories: &[HandleRecord]) -> Option<HashSet<u64>> {
        let device = self.kernel.device_number().filter(|_| !directories.is_empty())?;
        let mut found = Descriptors::on(device)?;
        // A thread may have descriptors of its own, and another uid than its process.
        let mut openers = HashSet::<u32>::from_iter(directories.iter().map(|handle| handle.thread));
        openers.retain(|&thread| thread > INIT && found.look_into(thread, device));
        let Descriptors { inodes, hidden_users } = found;
        let is_missing = |handle: &&HandleRecord| {
            openers.contains(&handle.thread)
                && !hidden_users.contains(&handle.uid)
                && !inodes.contains(&handle.ino)
        };
        Some(directories.iter().filter(is_missing).map(|handle| handle.number).collect())
    }
}

/// What all processes have open on one filesystem.
#[derive(Default)]
struct Descriptors {
    inodes: HashSet<u64>,
    /// Those with a process that this one may not look into.
    hidden_users: HashSet<u32>,
}

impl Descriptors {
    fn on(device: u64) -> Option<Self> {
        // With `hidepid`, others' processes are not even listed.
        fs::metadata("/proc/1").ok()?;
        let mut found = Self::default();
        for process in fs::read_dir("/proc").ok()? {
            let process = process.ok()?;
            let pid = process.file_name().to_str().and_then(|name| name.parse::<u32>().ok());
            if pid.is_some_and(|pid| pid > INIT && !found.look_into(pid, device)) {
                found.hidden_users.extend(process.metadata().map(|meta| meta.uid()));
            }
        }
        Some(found)
    }

    /// False if it exists, and its descriptors cannot be seen.
    fn look_into(&mut self, thread: u32, device: u64) -> bool {
        self.add(thread, device).err().is_none_or(|cause| cause.kind() == ErrorKind::NotFound)
    }

    fn add(&mut self, thread: u32, device: u64) -> std::io::Result<()> {
        for descriptor in fs::read_dir(format!("/proc/{thread}/fd"))? {
            // This asks no filesystem's server, least of all this one.
            match statx(CWD, descriptor?.path(), AtFlags::STATX_DONT_SYNC, StatxFlags::empty()) {
                Ok(file) if makedev(file.stx_dev_major, file.stx_dev_minor) == device => {
                    self.inodes.insert(file.stx_ino);
                }
                Err(cause @ (rustix::io::Errno::ACCESS | rustix::io::Errno::PERM)) => {
                    return Err(cause.into());
                }
                _ => {}
            }
        }
        Ok(())
    }
}
