//! The wall clock, for times of use and expiry, and patience, for waits on other processes.

use std::thread;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use crate::seam;

pub(crate) fn now() -> SystemTime {
    SystemTime::now() + seam::clock_offset()
}

/// How long ago `time` was; zero if it is still to come.
pub(crate) fn since(time: SystemTime) -> Duration {
    now().duration_since(time).unwrap_or_default()
}

pub(crate) fn since_epoch(time: SystemTime) -> Duration {
    time.duration_since(UNIX_EPOCH).unwrap_or_default()
}

pub(crate) fn millis() -> u64 {
    since_epoch(now()).as_millis() as u64
}

/// RFC 3339 in UTC, to the millisecond.
pub(crate) fn format(time: SystemTime) -> String {
    const END_OF_YEAR_9999: Duration = Duration::from_secs(253_402_300_799);
    humantime::format_rfc3339_millis(UNIX_EPOCH + since_epoch(time).min(END_OF_YEAR_9999))
        .to_string()
}

/// Paces the retries of something that has no blocking form with a deadline.
pub(crate) struct Backoff {
    deadline: Instant,
    pause: Duration,
}

impl Backoff {
    pub fn new(patience: Duration) -> Self {
        Self { deadline: Instant::now() + patience, pause: Duration::from_micros(20) }
    }

    /// Sleeps before the next try, or returns false if the time is up.
    pub fn wait(&mut self) -> bool {
        if Instant::now() >= self.deadline {
            return false;
        }
        thread::sleep(self.pause.mul_f32(0.5 + fastrand::f32()));
        self.pause = (self.pause * 2).min(Duration::from_millis(8));
        true
    }
}
