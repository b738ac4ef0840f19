//! When to start a worker again, and when to give up.

use std::time::{Duration, Instant};

/// A worker that has served for this long was not doomed from its start.
const LONG_LIFE: Duration = Duration::from_secs(30);
/// Less will do for one that was killed from outside.
const SOME_LIFE: Duration = Duration::from_secs(1);
const SOME_REQUESTS: u64 = 64;

const FREE_STRIKES: u32 = 3;
pub(super) const MAX_STRIKES: u32 = 20;
const FIRST_PAUSE: Duration = Duration::from_millis(10);
const MAX_PAUSE: Duration = Duration::from_secs(2);

/// The default is that of a worker that could not start.
#[derive(Default)]
pub(super) struct Life {
    pub served: Duration,
    pub requests: u64,
    pub was_killed: bool,
}

pub(super) struct Restarts {
    /// How many workers in a row have died young.
    strikes: u32,
    pub due: Instant,
}

impl Restarts {
    pub fn new() -> Self {
        Self { strikes: 0, due: Instant::now() }
    }

    /// A worker has retired in good order.
    pub fn pardon(&mut self) {
        self.strikes = 0;
    }

    /// Counts a worker's death, and gives the pause before the next starts. `None` is the end.
    pub fn count(&mut self, Life { served, requests, was_killed }: Life) -> Option<Duration> {
        let was_healthy =
            served >= LONG_LIFE || was_killed && (served >= SOME_LIFE || requests >= SOME_REQUESTS);
        self.strikes = if was_healthy { 1 } else { self.strikes + 1 };
        let doublings = self.strikes.checked_sub(FREE_STRIKES + 1);
        let pause = doublings.map_or(Duration::ZERO, |it| FIRST_PAUSE * (1 << it)).min(MAX_PAUSE);
        self.due = Instant::now() + pause;
        (self.strikes < MAX_STRIKES).then_some(pause)
    }
}
