//! When to try again.

use std::time::{Duration, Instant};

use super::backend::Failure;
use super::pace::{MAX_PAUSE, Pace};
use super::runtime::{Deadline, STALL};
use crate::route::Route;

/// Attempts stop once this long has passed without progress: a stall is tried again only once.
const MAX_IDLE: Duration = Duration::from_secs(12);
/// A call that is throttled gives up once no request at all has succeeded for this long.
const MAX_THROTTLED: Duration = Duration::from_secs(30);
const MAX_THROTTLES: u32 = 20;
pub(crate) const BRIEF: Duration = Duration::from_millis(1750);

/// How hard a call tries.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Effort {
    /// As long as it makes progress.
    Full,
    /// For under two seconds.
    Brief,
    /// Briefly, during an outage too, and without waiting for its turn.
    Probe,
}

impl Effort {
    /// The longest pause before each retry, in milliseconds.
    pub fn pauses(self) -> &'static [u64] {
        match self {
            Self::Full => &[100, 400, 1200],
            Self::Brief => &[20, 60, 200, 500],
            Self::Probe => &[20],
        }
    }

    pub fn deadline(self) -> Deadline {
        if self == Self::Full { Deadline::NONE } else { Deadline::after(BRIEF) }
    }
}

/// What is left of one call's time and attempts.
pub(super) struct Attempts {
    pub deadline: Deadline,
    pub route: Route,
    /// An upload shows no progress here, however well it goes.
    pub is_upload: bool,
    effort: Effort,
    retries: usize,
    throttles: u32,
    idle: Duration,
    last_progress: Instant,
    began: Instant,
    is_spent: bool,
}

impl Attempts {
    pub fn new(effort: Effort) -> Self {
        Self {
            deadline: effort.deadline(),
            route: Route::NONE,
            is_upload: false,
            effort,
            retries: 0,
            throttles: 0,
            idle: Duration::ZERO,
            last_progress: Instant::now(),
            began: Instant::now(),
            is_spent: false,
        }
    }

    /// The time until now does not count as idle.
    pub fn progressed(&mut self) {
        self.last_progress = Instant::now();
    }

    pub fn has_met_silence(&self) -> bool {
        !self.is_upload && self.last_progress.elapsed() >= STALL
    }

    /// What was gained is kept, so the failures until now no longer count.
    pub fn renew(&mut self) {
        *self = Self { deadline: self.deadline, route: self.route, ..Self::new(self.effort) };
    }

    /// After a failed attempt, pauses and returns true if another is allowed.
    pub fn back_off(&mut self, failure: &Failure, pace: &Pace) -> bool {
        let longest = match failure {
            _ if self.is_spent => None,
            Failure::Transient(_) => self.after_fault(),
            &Failure::Throttled(_, asked) => self.after_throttle(asked, pace),
            _ => None,
        };
        let pause = longest.map(|longest| longest.mul_f32(0.5 + fastrand::f32() / 2.0));
        let pause = pause.filter(|&pause| pause < self.deadline.left());
        self.is_spent = pause.is_none();
        self.progressed();
        pause.map(std::thread::sleep).is_some()
    }

    fn after_fault(&mut self) -> Option<Duration> {
        self.idle += self.last_progress.elapsed();
        self.retries += 1;
        let longest = self.effort.pauses().get(self.retries - 1).filter(|_| self.idle <= MAX_IDLE);
        longest.copied().map(Duration::from_millis)
    }

    fn after_throttle(&mut self, asked: Option<Duration>, pace: &Pace) -> Option<Duration> {
        pace.slow_down(asked);
        self.throttles += 1;
        let in_vain = pace.last_success().map_or(self.began, |at| at.max(self.began)).elapsed();
        let pause = match asked {
            Some(asked) if asked > MAX_PAUSE.min(self.deadline.left()) => return None,
            // The next attempt sits out the rest, along with all others.
            Some(_) => Duration::from_millis(200),
            None => Duration::from_millis(100 << self.throttles.min(6)),
        };
        (in_vain < MAX_THROTTLED && self.throttles <= MAX_THROTTLES).then_some(pause)
    }
}
