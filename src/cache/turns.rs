//! Working something out for a digest only once, when many threads need it.

use std::collections::HashSet;

use parking_lot::{Condvar, Mutex};

use crate::digest::Digest;

#[derive(Default)]
pub(super) struct Turns {
    in_progress: Mutex<HashSet<Digest>>,
    finished: Condvar,
}

impl Turns {
    /// Waits until no other thread works on `digest`, and keeps them off until the result is dropped.
    pub fn turn(&self, digest: Digest) -> Turn<'_> {
        let mut in_progress = self.in_progress.lock();
        while !in_progress.insert(digest) {
            self.finished.wait(&mut in_progress);
        }
        Turn { digest, in_progress: &self.in_progress, finished: &self.finished }
    }
}

pub(super) struct Turn<'a> {
    digest: Digest,
    in_progress: &'a Mutex<HashSet<Digest>>,
    finished: &'a Condvar,
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.in_progress.lock().remove(&self.digest);
        self.finished.notify_all();
    }
}
