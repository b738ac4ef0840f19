//! How many requests are under way, and slowing down when the remote asks for that.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::backend::{Attempt, Failure};
use super::runtime::Deadline;
use crate::semaphore::{Permit, Semaphore};

/// A longer `Retry-After` fails the request, and counts as this long.
pub(super) const MAX_PAUSE: Duration = Duration::from_secs(60);
/// After this long without throttling, each success allows one more request at once.
const CALM: Duration = Duration::from_secs(5);
/// The refusals of one burst of requests come within this time, and count once.
const BURST: Duration = Duration::from_millis(250);

pub(super) struct Pace {
    requests: Arc<Semaphore>,
    /// These two bound the memory that transfers of large objects take.
    ranges_ahead: Arc<Semaphore>,
    pub large_uploads: Arc<Semaphore>,
    state: Mutex<State>,
}

struct State {
    /// The most requests at once that the settings allow.
    most: usize,
    /// When the remote last asked for fewer, or when the pause that it asked for ends.
    throttled: Option<Instant>,
    last_success: Option<Instant>,
}

impl Pace {
    pub fn new(most: usize) -> Self {
        Self {
            requests: Semaphore::new(most),
            ranges_ahead: Semaphore::new(12),
            large_uploads: Semaphore::new(8),
            state: Mutex::new(State { most, throttled: None, last_success: None }),
        }
    }

    pub fn set_most(&self, most: usize) {
        if std::mem::replace(&mut self.state.lock().most, most) != most {
            self.requests.set_limit(most);
        }
    }

    /// Waits for a pause to end, and for a turn. A crowd says nothing about the remote, so unless that
    /// is throttling, the wait for a turn moves `deadline` back.
    pub fn enter(&self, is_urgent: bool, deadline: &mut Deadline) -> Attempt<Permit> {
        self.sit_out_pause(*deadline)?;
        let began = Instant::now();
        let permit = self.requests.enter(is_urgent);
        if self.state.lock().throttled.is_none_or(|at| at.elapsed() > CALM) {
            deadline.postpone(began.elapsed());
        }
        self.sit_out_pause(*deadline).map(|()| permit)
    }

    /// The right to a further request for the same transfer, if one is spare.
    pub fn spare(&self) -> Option<Permit> {
        self.pause_left().is_zero().then(|| self.requests.try_enter()).flatten()
    }

    /// As [`Self::spare`], with the right to keep its answer in memory.
    pub fn spare_range(&self) -> Option<(Permit, Permit)> {
        let memory = self.ranges_ahead.try_enter()?;
        Some((self.spare()?, memory))
    }

    fn pause_left(&self) -> Duration {
        let until = self.state.lock().throttled;
        until.map_or(Duration::ZERO, |until| until.saturating_duration_since(Instant::now()))
    }

    /// Fails if the remote has asked for a pause that outlasts `deadline`.
    pub fn sit_out_pause(&self, deadline: Deadline) -> Attempt<()> {
        loop {
            match self.pause_left() {
                left if left >= deadline.left() => {
                    return Err(Failure::Throttled(
                        "the server has asked for a pause".into(),
                        None,
                    ));
                }
                Duration::ZERO => return Ok(()),
                left => thread::sleep(left),
            }
        }
    }

    pub fn slow_down(&self, pause: Option<Duration>) {
        let (mut state, now) = (self.state.lock(), Instant::now());
        if state.throttled.is_none_or(|at| now > at + BURST) {
            self.requests.set_limit(self.requests.limit() / 3);
        } else if pause.is_none() {
            return;
        }
        state.throttled = state.throttled.max(Some(now + pause.unwrap_or_default().min(MAX_PAUSE)));
    }

    pub fn note_success(&self) {
        let mut state = self.state.lock();
        state.last_success = Some(Instant::now());
        if state.throttled.is_some_and(|at| at.elapsed() > CALM) {
            self.requests.set_limit(state.most.min(self.requests.limit() + 1));
        }
    }

    pub fn last_success(&self) -> Option<Instant> {
        self.state.lock().last_success
    }
}
