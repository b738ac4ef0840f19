//! What a retiring worker must finish. It leaves other requests to its successor, who runs them again
//! from the start, and abandons other work as a crash would.
//!
//! A request that is about to do what must not be done twice calls [`commit`]. It is then finished
//! and answered in this process. Once the gate is closed, it stops there for good instead.

use std::cell::RefCell;
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::backoff::Backoff;

static COMMITS: Gate = Gate::new();
static EDITS: Gate = Gate::new();

/// When each of those inside came in. `None` once it is closed.
struct Gate(Mutex<Option<Vec<Instant>>>);

/// Keeps its gate open, and so the process alive.
pub(crate) struct Pass(&'static Gate, Instant);

impl Gate {
    const fn new() -> Self {
        Self(Mutex::new(Some(Vec::new())))
    }

    fn pass(&'static self) -> Pass {
        let now = Instant::now();
        while self.0.lock().as_mut().map(|inside| inside.push(now)).is_none() {
            thread::park();
        }
        Pass(self, now)
    }

    /// It never waits for those inside, since they may need others to come in.
    fn try_close(&self) -> bool {
        let mut inside = self.0.lock();
        inside.take_if(|inside| inside.is_empty());
        inside.is_none()
    }
}

impl Drop for Pass {
    fn drop(&mut self) {
        if let Some(inside) = &mut *self.0.0.lock()
            && let Some(index) = inside.iter().rposition(|&since| since == self.1)
        {
            inside.remove(index);
        }
    }
}

enum Stage {
    NoRequest,
    Repeatable,
    Committed { _pass: Pass },
}

thread_local!(static STAGE: RefCell<Stage> = const { RefCell::new(Stage::NoRequest) });

/// Runs `work`, which is a request from its start to its answer. It must not panic.
pub(crate) fn request<T>(work: impl FnOnce() -> T) -> T {
    STAGE.set(Stage::Repeatable);
    let outcome = work();
    STAGE.set(Stage::NoRequest);
    outcome
}

/// The point of no return for this thread's request, if it has one.
pub(crate) fn commit() {
    STAGE.with_borrow_mut(|stage| {
        if let Stage::Repeatable = stage {
            *stage = Stage::Committed { _pass: COMMITS.pass() };
        }
    });
}

/// The earliest commit of a request that has no answer yet.
pub(crate) fn oldest_commit() -> Option<Instant> {
    COMMITS.0.lock().as_ref()?.first().copied()
}

/// Lets no request commit, ever. False if one that has committed has no answer yet.
pub(crate) fn try_close() -> bool {
    COMMITS.try_close()
}

/// For as long as a change to the store takes, with its count and its event.
pub(crate) fn editing() -> Pass {
    EDITS.pass()
}

/// Waits for a moment in which no thread is [`editing`], and lets none begin again.
pub(crate) fn end_edits(timeout: Duration) {
    let mut backoff = Backoff::new(timeout);
    while !EDITS.try_close() && backoff.wait() {}
}
