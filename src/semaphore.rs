//! Letting only so many threads do something at once. The rest wait their turn.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

/// After this long, a few urgent threads may go in beyond the limit. Those inside may be there for
/// minutes.
const URGENT_AFTER: Duration = Duration::from_millis(500);

/// The default admits nobody until it is given a limit.
#[derive(Default)]
pub(crate) struct Semaphore {
    state: Mutex<State>,
    /// For ordinary threads, and for urgent ones.
    freed: [Condvar; 2],
}

#[derive(Default)]
struct State {
    limit: usize,
    inside: usize,
    urgent_inside: usize,
    urgent_waiting: usize,
}

/// A place inside, until it is dropped.
pub(crate) struct Permit {
    semaphore: Arc<Semaphore>,
    is_urgent: bool,
}

impl Semaphore {
    pub fn new(limit: usize) -> Arc<Self> {
        let state = Mutex::new(State { limit, ..State::default() });
        Arc::new(Self { state, freed: Default::default() })
    }

    pub fn limit(&self) -> usize {
        self.state.lock().limit
    }

    pub fn set_limit(&self, limit: usize) {
        let mut state = self.state.lock();
        state.limit = limit.max(1);
        self.wake_next(&state);
    }

    /// Urgent threads go first.
    pub fn enter(self: &Arc<Self>, is_urgent: bool) -> Permit {
        let (mut state, began) = (self.state.lock(), Instant::now());
        if is_urgent {
            state.urgent_waiting += 1;
            while state.inside >= state.limit
                && (began.elapsed() < URGENT_AFTER || state.urgent_inside > state.limit / 8)
            {
                self.freed[1].wait_for(&mut state, URGENT_AFTER);
            }
            state.urgent_waiting -= 1;
            state.urgent_inside += 1;
        } else {
            self.freed[0].wait_while(&mut state, |state| !state.has_space());
        }
        state.inside += 1;
        if state.inside < state.limit {
            self.wake_next(&state);
        }
        Permit { semaphore: self.clone(), is_urgent }
    }

    pub fn try_enter(self: &Arc<Self>) -> Option<Permit> {
        let mut state = self.state.lock();
        state.has_space().then(|| {
            state.inside += 1;
            Permit { semaphore: self.clone(), is_urgent: false }
        })
    }

    fn wake_next(&self, state: &State) {
        self.freed[usize::from(state.urgent_waiting > 0)].notify_one();
    }
}

impl State {
    fn has_space(&self) -> bool {
        self.inside < self.limit && self.urgent_waiting == 0
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut state = self.semaphore.state.lock();
        state.inside -= 1;
        state.urgent_inside -= usize::from(self.is_urgent);
        self.semaphore.wake_next(&state);
    }
}
