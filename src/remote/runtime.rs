//! The bridge from blocking callers to the async runtime, with their deadlines.

use std::pin::pin;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use tokio::runtime::{Builder, Handle, Runtime};
use tokio::task::coop::unconstrained;

use super::backend::{Attempt, Failure};

/// A read that yields nothing for this long has stalled.
pub(super) const STALL: Duration = Duration::from_secs(10);

/// Runs `work` on the calling thread. The runtime's own threads only move bytes.
pub(super) fn block_on<T>(work: impl Future<Output = Attempt<T>>) -> Attempt<T> {
    let runtime = runtime()?;
    match Handle::try_current() {
        Err(_) => runtime.block_on(work),
        Ok(_) => block_inside_another(runtime, work),
    }
}

/// Runs `work` on the runtime's own threads.
pub(super) fn spawn(work: impl Future<Output = ()> + Send + 'static) -> Attempt<()> {
    runtime().map(|runtime| drop(runtime.spawn(work)))
}

fn runtime() -> Attempt<&'static Runtime> {
    static RUNTIME: OnceLock<Runtime> = OnceLock::new();
    if let Some(runtime) = RUNTIME.get() {
        return Ok(runtime);
    }
    let built =
        Builder::new_multi_thread().worker_threads(2).thread_name("remote").enable_all().build();
    let built =
        built.map_err(|cause| Failure::Local(format!("cannot start the client: {cause}")))?;
    if let Err(spare) = RUNTIME.set(built) {
        // Another thread was faster. Dropping a runtime panics inside another one.
        spare.shutdown_background();
    }
    Ok(RUNTIME.wait())
}

/// For a caller that is in a tokio runtime of its own, where [`Runtime::block_on`] would panic.
fn block_inside_another<T>(runtime: &Runtime, work: impl Future<Output = T>) -> T {
    struct Unpark(Thread);

    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }

    // Timers, sockets and tasks must not go to the caller's runtime, which this thread may drive.
    let _entered = runtime.enter();
    // The caller's task cannot yield here, so its cooperative budget would never be refilled.
    let mut work = pin!(unconstrained(work));
    let waker = Waker::from(Arc::new(Unpark(thread::current())));
    loop {
        match work.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(output) => return output,
            Poll::Pending => thread::park(),
        }
    }
}

/// Gives `work` up after `limit`.
pub(super) async fn within<T>(
    limit: Duration,
    work: impl Future<Output = Attempt<T>>,
) -> Attempt<T> {
    tokio::time::timeout(limit, work).await.unwrap_or_else(|_| Err(timed_out()))
}

fn timed_out() -> Failure {
    Failure::Transient("timed out waiting for the remote".into())
}

/// When a whole call must end, if ever.
#[derive(Clone, Copy)]
pub(super) struct Deadline(Option<Instant>);

impl Deadline {
    pub const NONE: Self = Self(None);

    pub fn after(limit: Duration) -> Self {
        Self(Some(Instant::now() + limit))
    }

    pub fn postpone(&mut self, by: Duration) {
        self.0 = self.0.map(|end| end + by);
    }

    pub fn or_sooner(self, other: Self) -> Self {
        if other.left() < self.left() { other } else { self }
    }

    pub fn left(self) -> Duration {
        self.0.map_or(Duration::MAX, |end| end.saturating_duration_since(Instant::now()))
    }

    /// Waits for one step of a read, until the deadline or a stall.
    pub fn wait<T>(self, step: impl Future<Output = Attempt<T>>) -> Attempt<T> {
        self.wait_at_most(STALL, step)
    }

    pub fn wait_at_most<T>(
        self,
        most: Duration,
        step: impl Future<Output = Attempt<T>>,
    ) -> Attempt<T> {
        match self.left().min(most) {
            // A timer alone would let a body that is always ready run on for ever.
            Duration::ZERO => Err(timed_out()),
            left => block_on(within(left, step)),
        }
    }
}
