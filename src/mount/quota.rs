//! How much of the daemon one user may take.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::io::Errno;

use super::Answer;
use crate::error::err;
use crate::os::descriptor_limit;

const MAX_SCRATCH_FILES: usize = 10_000;
const MAX_OPEN_STAGED_FILES: usize = 1024;
const MAX_LISTINGS: usize = 64;
const MAX_REPORTS: usize = 16;

pub(super) struct Quotas {
    scratch_files: Quota,
    open_staged_files: Quota,
    listings: Quota,
    reports: Quota,
    /// For all users together. A file that gets none is opened anew for each request.
    descriptors: Quota,
}

impl Quotas {
    pub fn new() -> Self {
        let descriptors = descriptor_limit() / 4;
        Self {
            scratch_files: Quota::new(MAX_SCRATCH_FILES),
            open_staged_files: Quota::new(MAX_OPEN_STAGED_FILES),
            listings: Quota::new(MAX_LISTINGS),
            reports: Quota::new(MAX_REPORTS),
            descriptors: Quota::new(descriptors.try_into().unwrap_or(usize::MAX)),
        }
    }

    pub fn scratch_file(&self, uid: u32) -> Answer<Share> {
        Ok(self.scratch_files.take(uid).ok_or(Errno::DQUOT)?)
    }

    pub fn open_staged_file(&self, uid: u32) -> Answer<Share> {
        Ok(self.open_staged_files.take(uid).ok_or(Errno::MFILE)?)
    }

    /// The right to keep what a listing has read ahead.
    pub fn listing(&self, uid: u32) -> Option<Share> {
        self.listings.take(uid)
    }

    /// The right to run a report, such as `status`, through the mount.
    pub fn report(&self, uid: u32) -> crate::Result<Share> {
        self.reports.take(uid).ok_or_else(|| {
            err!(Full, "uid {uid} has {MAX_REPORTS} reports open on this mount; end some")
        })
    }

    /// What a user had under the worker before stays theirs, whatever the limits are now.
    pub fn resume_scratch_file(&self, uid: u32) -> Share {
        self.scratch_files.take_anyway(uid)
    }

    pub fn resume_open_staged_file(&self, uid: u32) -> Share {
        self.open_staged_files.take_anyway(uid)
    }

    pub fn resume_report(&self, uid: u32) -> Share {
        self.reports.take_anyway(uid)
    }

    /// The right to keep a descriptor between requests.
    pub fn descriptor(&self) -> Option<Share> {
        self.descriptors.take(0)
    }
}

type Counts = Arc<Mutex<HashMap<u32, usize>>>;

struct Quota {
    most: usize,
    taken: Counts,
}

/// One of a user's allowance, until it is dropped.
pub(super) struct Share {
    uid: u32,
    taken: Counts,
}

impl Quota {
    fn new(most: usize) -> Self {
        Self { most, taken: Arc::default() }
    }

    fn take(&self, uid: u32) -> Option<Share> {
        let mut taken = self.taken.lock();
        let count = taken.entry(uid).or_default();
        (*count < self.most).then(|| {
            *count += 1;
            Share { uid, taken: self.taken.clone() }
        })
    }

    fn take_anyway(&self, uid: u32) -> Share {
        *self.taken.lock().entry(uid).or_default() += 1;
        Share { uid, taken: self.taken.clone() }
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        let mut taken = self.taken.lock();
        match taken.get_mut(&self.uid) {
            Some(count) if *count > 1 => *count -= 1,
            _ => drop(taken.remove(&self.uid)),
        }
    }
}
