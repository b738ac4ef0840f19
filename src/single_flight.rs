//! Working something out for a digest only once, when many threads need it.

use std::collections::HashSet;

use parking_lot::{Condvar, Mutex};

use crate::digest::Digest;
use crate::wait;

#[derive(Default)]
pub(crate) struct SingleFlight {
    in_progress: Mutex<HashSet<Digest>>,
    finished: Condvar,
}

pub(crate) struct Flight<'a>(&'a SingleFlight, Digest);

impl SingleFlight {
    /// Waits until no other thread works on `digest`, and keeps them off until the result is dropped.
    pub fn enter(&self, digest: Digest) -> Flight<'_> {
        wait::assert_allowed();
        let mut in_progress = self.in_progress.lock();
        self.finished.wait_while(&mut in_progress, |all| !all.insert(digest));
        Flight(self, digest)
    }
}

impl Drop for Flight<'_> {
    fn drop(&mut self) {
        self.0.in_progress.lock().remove(&self.1);
        self.0.finished.notify_all();
    }
}
