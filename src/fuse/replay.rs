//! Holding back the requests that a worker was left, until their replies can reach the kernel.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

type Job = Box<dyn FnOnce() + Send>;

#[derive(Default)]
pub(super) struct Replay {
    /// Changes only with `held` locked.
    is_over: AtomicBool,
    held: Mutex<Vec<Job>>,
    arrived: Condvar,
}

impl Replay {
    pub fn is_over(&self) -> bool {
        self.is_over.load(Ordering::Acquire)
    }

    /// Runs `job` when the replay is over.
    pub fn hold(&self, job: impl FnOnce() + Send + 'static) {
        let mut held = self.held.lock();
        if self.is_over() {
            drop(held);
            return job();
        }
        held.push(Box::new(job));
        self.arrived.notify_one();
    }

    /// False if fewer than `count` have arrived in good time.
    pub fn wait_for(&self, count: usize) -> bool {
        let (mut held, timeout) = (self.held.lock(), Duration::from_secs(10));
        self.arrived.wait_while_for(&mut held, |held| held.len() < count, timeout);
        held.len() >= count
    }

    pub fn end(&self) {
        let mut held = self.held.lock();
        self.is_over.store(true, Ordering::Release);
        let jobs = std::mem::take(&mut *held);
        drop(held);
        jobs.into_iter().for_each(|job| job());
    }
}
