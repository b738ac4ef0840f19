//! Taking turns in a checkout, and waiting for another job.

use std::fs::{self, File};
use std::time::{Duration, Instant};

use libc::{F_OFD_GETLK, F_OFD_SETLK, F_RDLCK, F_UNLCK, F_WRLCK};

use super::Workspace;
use crate::error::{Result, err};
use crate::failpoint;
use crate::os::lock_range;

/// For a job that is at work, and for one that is stopped.
const MAX_WAIT: Duration = Duration::from_secs(600);
const MAX_STOPPED: Duration = Duration::from_secs(25);
/// Above every process ID.
const RANGE: u64 = 1 << 23;

/// Paces the tries to get what another job has.
pub(super) struct Waiting {
    began: Instant,
    last_at_work: Instant,
}

impl Waiting {
    pub fn begin() -> Self {
        Self { began: Instant::now(), last_at_work: Instant::now() }
    }

    pub fn pause(&mut self, holder: Option<u64>, what: impl std::fmt::Debug) -> Result<()> {
        failpoint::reach("job-awaited");
        let status = holder.and_then(|pid| fs::read_to_string(format!("/proc/{pid}/status")).ok());
        if !status.is_some_and(|status| status.contains("(stopped)")) {
            self.last_at_work = Instant::now();
        }
        if self.began.elapsed() > MAX_WAIT || self.last_at_work.elapsed() > MAX_STOPPED {
            let holder = holder.map_or("another job".into(), |pid| format!("process {pid}"));
            return Err(err!(
                Stuck,
                "{holder} is restoring or saving in {what:?}, and does not end; end it"
            ));
        }
        let pause =
            (self.began.elapsed() / 8).clamp(Duration::from_millis(1), Duration::from_millis(50));
        std::thread::sleep(pause.mul_f32(0.5 + fastrand::f32()));
        Ok(())
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Turn {
    Restore,
    Save,
}

/// Keeps other restores out of the checkout until it is dropped, and for a restore, saves too. Each restore
/// dates sources by what it finds of other outputs, and a save must not read what a restore is moving.
///
/// A directory takes only read locks. So a job locks the byte of its process ID, and then gives way if it finds
/// another's. That writes nothing, and does not collide with a job's own `flock`.
pub(super) fn lock_checkout(workspace: &Workspace, turn: Turn) -> Result<Option<File>> {
    let own = u64::from(std::process::id()) + if turn == Turn::Save { RANGE } else { 0 };
    let rivals = if turn == Turn::Save { RANGE } else { 2 * RANGE };
    let mut waiting = Waiting::begin();
    loop {
        let opened = workspace.is_checkout.then(|| File::open(&workspace.root).ok());
        let Some(root) = opened.flatten() else { return Ok(None) };
        let found = lock_range(&root, F_OFD_SETLK, F_RDLCK, own, 1)
            .and_then(|_| lock_range(&root, F_OFD_GETLK, F_WRLCK, 0, rivals));
        // A filesystem without locks leaves it to the stages.
        let Some(rival) = found.ok().filter(|lock| i32::from(lock.l_type) != F_UNLCK) else {
            return Ok(Some(root));
        };
        drop(root);
        waiting.pause(Some(rival.l_start as u64 % RANGE), &workspace.root)?;
    }
}
