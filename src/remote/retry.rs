//! When to try again.

use std::time::{Duration, Instant};

use super::runtime::Deadline;
use crate::wait::Wait;

/// Attempts stop once this long has passed without progress: a stall is tried again only once.
const MOST_IDLE: Duration = Duration::from_secs(12);
pub(crate) const BRIEF: Duration = Duration::from_millis(1750);

/// What is left of one call's time and attempts.
pub(super) struct Attempts {
    pub deadline: Deadline,
    pub is_upload: bool,
    /// The longest pause before each remaining retry, in milliseconds.
    pauses: &'static [u64],
    idle: Duration,
    last_progress: Instant,
}

impl Attempts {
    /// A brief call ends within 1.8 seconds, body included. Any other is retried with backoff, and
    /// lasts as long as it makes progress.
    pub fn of(wait: Wait) -> Self {
        match wait.is_brief {
            // One retry, lest a kept connection that the server has just closed start an outage.
            true => Self::new(Deadline::after(BRIEF), &[20]),
            false => Self::new(Deadline::NONE, &[100, 400, 1200]),
        }
    }

    pub fn for_upload(wait: Wait) -> Self {
        Self { is_upload: true, ..Self::of(wait.afresh()) }
    }

    pub fn single(_: Wait) -> Self {
        Self::new(Deadline::after(BRIEF), &[])
    }

    fn new(deadline: Deadline, pauses: &'static [u64]) -> Self {
        Self {
            deadline,
            is_upload: false,
            pauses,
            idle: Duration::ZERO,
            last_progress: Instant::now(),
        }
    }

    pub fn progressed(&mut self, at: Instant) {
        self.last_progress = at;
    }

    /// After a failed attempt, pauses and returns true if another is allowed.
    pub fn back_off(&mut self) -> bool {
        self.idle += self.last_progress.elapsed();
        let Some(&longest) = self.pauses.split_off_first() else { return false };
        let pause = Duration::from_millis(fastrand::u64(longest / 2..=longest));
        if self.idle > MOST_IDLE || pause >= self.deadline.left() {
            return false;
        }
        self.last_progress = Instant::now();
        std::thread::sleep(pause);
        true
    }
}
