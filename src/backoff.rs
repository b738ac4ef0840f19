//! Timeout, for waits on other processes.

use std::thread;
use std::time::{Duration, Instant};

/// Paces the retries of something that has no blocking form with a deadline.
pub(crate) struct Backoff {
    deadline: Instant,
    pause: Duration,
}

impl Backoff {
    pub fn new(timeout: Duration) -> Self {
        Self { deadline: Instant::now() + timeout, pause: Duration::from_micros(20) }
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
