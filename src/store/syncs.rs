//! Letting batches, and many small writers, share one sync of the filesystem.

use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::Dir;
use crate::error::{Error, Result};
use crate::failpoint;

/// From this many writers on, they share.
const CROWD: usize = 4;
/// A sync of the filesystem also waits for all that builds have written to it. After one that took this long,
/// writers sync their own files for so many times as long.
const SLOW: (Duration, u32) = (Duration::from_millis(100), 20);

pub(crate) struct Syncs {
    /// Opened for this alone, since the kernel reports a failure once to each open file.
    root: Dir,
    state: Mutex<State>,
    has_ended: Condvar,
}

#[derive(Default)]
struct State {
    is_sharing: bool,
    writers: usize,
    begun: u64,
    ended: u64,
    avoided_until: Option<Instant>,
    /// The kernel reports a failure once, and not whose file it hit. So after one, none is shared again.
    failure: Option<Error>,
}

impl Syncs {
    pub(super) fn new(root: Dir) -> Self {
        Self { root, state: Mutex::default(), has_ended: Condvar::new() }
    }

    /// For a process that serves build tools, which write many small files at once.
    pub fn share(&self) {
        self.state.lock().is_sharing = true;
    }

    /// Runs `alone`, or else waits for a sync of the whole filesystem that began after this call.
    pub(super) fn sync(&self, alone: impl FnOnce() -> Result<()>) -> Result<()> {
        crate::wait::assert_allowed();
        let mut state = self.state.lock();
        state.writers += 1;
        let is_avoided = state.failure.is_some() || state.avoided_until > Some(Instant::now());
        let synced = match !state.is_sharing || state.writers < CROWD || is_avoided {
            true => MutexGuard::unlocked(&mut state, || {
                failpoint::reach("sync-alone");
                alone()
            }),
            false => self.together(&mut state),
        };
        state.writers -= 1;
        synced
    }

    /// Waits for a sync of the whole filesystem that began after this call. `None` if an earlier one has failed, since
    /// the caller's files may be among those that it lost.
    pub(super) fn sync_filesystem(&self) -> Option<Result<()>> {
        crate::wait::assert_allowed();
        let mut state = self.state.lock();
        state.failure.is_none().then(|| self.together(&mut state))
    }

    fn together(&self, state: &mut MutexGuard<'_, State>) -> Result<()> {
        let wanted = state.begun + 1;
        while state.ended < wanted && state.failure.is_none() {
            if state.begun > state.ended {
                self.has_ended.wait(state);
                continue;
            }
            state.begun += 1;
            let began = Instant::now();
            state.failure = MutexGuard::unlocked(state, || self.root.sync_filesystem()).err();
            state.avoided_until =
                (began.elapsed() > SLOW.0).then(|| began + began.elapsed() * SLOW.1);
            state.ended += 1;
            self.has_ended.notify_all();
        }
        state.failure.clone().map_or(Ok(()), Err)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
    use std::thread;

    use super::*;

    /// Gives how many syncs of the filesystem eight more writers begin, and how many of them sync alone.
    fn crowd_after(prepare: impl FnOnce(&mut State)) -> (u64, usize) {
        let root = tempfile::tempdir().unwrap();
        let (syncs, alone) =
            (Syncs::new(Dir::open_root(root.path()).unwrap()), AtomicUsize::new(0));
        // Others have begun a sync, which may have missed what the eight wrote.
        let mut state = State { is_sharing: true, writers: CROWD, begun: 1, ..State::default() };
        prepare(&mut state);
        *syncs.state.lock() = state;
        let sync = || syncs.sync(|| Ok(_ = alone.fetch_add(1, SeqCst))).unwrap();
        thread::scope(|scope| {
            (0..8).for_each(|_| _ = scope.spawn(sync));
            let deadline = Instant::now() + Duration::from_secs(60);
            let have_come = || alone.load(SeqCst) == 8 || syncs.state.lock().writers == CROWD + 8;
            while !have_come() && Instant::now() < deadline {
                thread::yield_now();
            }
            syncs.state.lock().ended = 1;
            syncs.has_ended.notify_all();
        });
        (syncs.state.lock().begun - 1, alone.load(SeqCst))
    }

    #[test]
    fn writers_that_come_during_a_sync_share_the_next() {
        assert_eq!(crowd_after(|_| {}), (1, 0));
    }

    #[test]
    fn after_a_slow_sync_each_writer_syncs_alone() {
        let later = Instant::now() + Duration::from_secs(3600);
        assert_eq!(crowd_after(|state| state.avoided_until = Some(later)), (0, 8));
    }
}
