//! Threads for slow requests: as many as there are such requests, up to a limit.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender, unbounded};
use parking_lot::Mutex;

/// How long a thread waits for more work before it ends.
const LINGER: Duration = Duration::from_secs(5);

type Job = Box<dyn FnOnce() + Send>;

pub(super) struct Pool {
    name: &'static str,
    max_threads: usize,
    jobs: (Sender<Job>, Receiver<Job>),
    load: Arc<Mutex<Load>>,
}

#[derive(Default)]
struct Load {
    threads: usize,
    /// Queued or running.
    jobs: usize,
}

impl Pool {
    pub fn new(name: &'static str, max_threads: usize) -> Self {
        Self { name, max_threads, jobs: unbounded(), load: Arc::default() }
    }

    /// `job` must not panic.
    pub fn run(&self, job: impl FnOnce() + Send + 'static) {
        let mut load = self.load.lock();
        load.jobs += 1;
        let _ = self.jobs.0.send(Box::new(job));
        if load.jobs > load.threads && load.threads < self.max_threads {
            let (jobs, shared_load) = (self.jobs.1.clone(), self.load.clone());
            match thread::Builder::new()
                .name(self.name.into())
                .spawn(move || work(&jobs, &shared_load))
            {
                Ok(_) => load.threads += 1,
                Err(error) if load.threads > 0 => {
                    log::warn!("cannot start another thread: {error}")
                }
                // Dropping a job fails its request, where nothing would ever run it.
                Err(_) => load.jobs -= self.jobs.1.try_iter().count(),
            }
        }
    }
}

fn work(jobs: &Receiver<Job>, load: &Mutex<Load>) {
    loop {
        let ran = jobs.recv_timeout(LINGER).map(|job| job()).is_ok();
        let mut load = load.lock();
        if ran {
            load.jobs -= 1;
        } else if load.jobs < load.threads {
            load.threads -= 1;
            return;
        }
    }
}
