//! The bridge from blocking callers to the async runtime, with their deadlines.

use std::sync::OnceLock;
use std::time::{Duration, Instant};

use tokio::runtime::{Builder, Runtime};

use super::backend::{Attempt, Failure};

/// A read that yields nothing for this long has stalled.
pub(super) const STALL: Duration = Duration::from_secs(10);

/// Runs `work` on the calling thread. The runtime's own threads only move bytes.
pub(super) fn block_on<T>(work: impl Future<Output = Attempt<T>>) -> Attempt<T> {
    static RUNTIME: OnceLock<Runtime> = OnceLock::new();
    let runtime = match RUNTIME.get() {
        Some(runtime) => runtime,
        None => {
            let mut builder = Builder::new_multi_thread();
            let built = builder.worker_threads(2).thread_name("remote").enable_all().build();
            let built = built
                .map_err(|cause| Failure::Local(format!("cannot start the client: {cause}")))?;
            RUNTIME.get_or_init(|| built)
        }
    };
    runtime.block_on(work)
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

    pub fn left(self) -> Duration {
        self.0.map_or(Duration::MAX, |end| end.saturating_duration_since(Instant::now()))
    }

    /// Waits for one step of a read, until the deadline or a stall.
    pub fn wait<T>(self, step: impl Future<Output = Attempt<T>>) -> Attempt<T> {
        match self.left() {
            // A timer alone would let a body that is always ready run on for ever.
            Duration::ZERO => Err(timed_out()),
            left => block_on(within(left.min(STALL), step)),
        }
    }
}
