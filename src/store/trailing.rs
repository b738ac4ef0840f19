//! Hashing a large staged file on a second core, just behind its writer.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::thread::{self, JoinHandle};

use crossbeam_channel::{Sender, bounded};

use crate::digest::Hasher;

/// How far the hasher goes between looks at the writer, and between pushes to the disk.
const STRIDE: u64 = 4 << 20;

pub(super) struct TrailingHasher {
    /// The bytes before this offset will not change.
    settled: Arc<AtomicU64>,
    running: Option<(Sender<()>, JoinHandle<Hasher>)>,
}

impl TrailingHasher {
    /// Carries on from `hasher`. With `write_back`, hashed bytes start on their way to the disk, so
    /// that the final sync has little left to wait for.
    pub fn start(file: Arc<File>, mut hasher: Hasher, write_back: bool) -> Option<Self> {
        let settled = Arc::new(AtomicU64::new(hasher.len()));
        let (wake, woken) = bounded(1);
        let end = settled.clone();
        let follow = move || {
            let mut written_back = hasher.len();
            for () in woken {
                while hasher.len() < end.load(SeqCst) {
                    let from = hasher.len();
                    let read = hasher.catch_up(&file, end.load(SeqCst).min(from + STRIDE));
                    if read.is_err() || hasher.len() == from {
                        // Whoever finishes the hash meets the same fault, and reports it.
                        return hasher;
                    }
                    if write_back && hasher.len() >= written_back + STRIDE {
                        start_write_back(&file, written_back, hasher.len());
                        written_back = hasher.len();
                    }
                }
            }
            hasher
        };
        let thread = thread::Builder::new().name("hasher".into()).spawn(follow).ok()?;
        Some(Self { settled, running: Some((wake, thread)) })
    }

    pub fn settled(&self) -> u64 {
        self.settled.load(SeqCst)
    }

    /// Says that the bytes before `end` are written. The writer never waits for the hasher.
    pub fn advance(&self, end: u64) {
        self.settled.store(end, SeqCst);
        if let Some((wake, _)) = &self.running {
            let _ = wake.try_send(());
        }
    }

    /// Waits for the hash of all that is settled, or of as much as could be read.
    pub fn finish(mut self) -> Hasher {
        let thread = self.running.take().map(|(_wake, thread)| thread);
        thread.and_then(|thread| thread.join().ok()).unwrap_or_default()
    }
}

impl Drop for TrailingHasher {
    fn drop(&mut self) {
        // Nobody wants the hash any more: this ends the thread within a stride.
        self.settled.store(0, SeqCst);
    }
}

fn start_write_back(file: &File, from: u64, to: u64) {
    let (offset, len) = (from as libc::off64_t, (to - from) as libc::off64_t);
    // SAFETY: the call takes no pointers. It is only a hint: errors surface at the final sync.
    unsafe { libc::sync_file_range(file.as_raw_fd(), offset, len, libc::SYNC_FILE_RANGE_WRITE) };
}
