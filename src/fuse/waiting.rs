//! The requests that have no answer yet, and failing those whose callers want to leave.
//!
//! The kernel tells of a request's first signal only, whatever it is, and of none for the close
//! of a process that is exiting. So such callers are watched. The work goes on without them.

use std::collections::HashMap;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use fuser::RequestId;
use parking_lot::Mutex;

use super::in_flight::{InFlight, InFlightTable};
use super::signals::{Fate, fate_of};
use crate::handover;

const WATCH_EVERY: Duration = Duration::from_millis(50);

pub(super) struct Waiting {
    state: Mutex<State>,
    pub in_flight: InFlightTable,
}

#[derive(Default)]
struct State {
    requests: HashMap<RequestId, Request>,
    /// Places in the in-flight table that requests have had, and none has now.
    free_places: Vec<usize>,
    has_watcher: bool,
}

impl State {
    fn remove(&mut self, id: RequestId) -> Option<Request> {
        self.requests.remove(&id).inspect(|request| self.free_places.push(request.place))
    }
}

struct Request {
    thread: u32,
    since: Instant,
    place: usize,
    /// The request as the kernel has sent it, if the next worker may run it again.
    message: Option<Vec<u8>>,
    is_watched: bool,
    is_interrupted: bool,
    /// Only a wait for the remote ends for a caller that lives on.
    is_for_remote: bool,
    /// Answers with `EINTR`, if the request may be given up.
    abort: Option<Box<dyn FnOnce() + Send>>,
}

impl Waiting {
    pub fn new(in_flight: InFlightTable) -> Self {
        Self { state: Mutex::default(), in_flight }
    }

    pub fn add(
        &self,
        entry: InFlight,
        thread: u32,
        message: Option<Vec<u8>>,
        abort: Option<Box<dyn FnOnce() + Send>>,
    ) {
        let State { requests, free_places, .. } = &mut *self.state.lock();
        let place = free_places.pop().unwrap_or(requests.len());
        self.in_flight.note_waiting(place, entry);
        let request = Request {
            thread,
            since: Instant::now(),
            place,
            message,
            is_watched: false,
            is_interrupted: false,
            is_for_remote: false,
            abort,
        };
        requests.insert(RequestId(entry.id()), request);
    }

    /// Since when the oldest request waits, of those that can or cannot be run again.
    pub fn oldest(&self, is_repeatable: bool) -> Option<Instant> {
        let requests = &self.state.lock().requests;
        requests
            .values()
            .filter(|it| it.message.is_some() == is_repeatable)
            .map(|it| it.since)
            .min()
    }

    pub fn repeatable(&self) -> Vec<Vec<u8>> {
        self.state.lock().requests.values().filter_map(|request| request.message.clone()).collect()
    }

    pub fn waits_for_remote(&self, id: RequestId) {
        self.state.lock().requests.entry(id).and_modify(|request| request.is_for_remote = true);
    }

    /// The caller must answer the request within the same [`handover::request`].
    pub fn remove(&self, id: RequestId) {
        handover::commit();
        self.state.lock().remove(id);
    }

    /// The kernel says that the caller has had a signal. False if the request does not wait, or not yet.
    pub fn interrupt(self: &Arc<Self>, id: RequestId) -> bool {
        self.state.lock().requests.entry(id).and_modify(|request| request.is_interrupted = true);
        self.watch(id)
    }

    /// Watches the caller from now on.
    pub fn watch(self: &Arc<Self>, id: RequestId) -> bool {
        let state = &mut *self.state.lock();
        let Some(request) = state.requests.get_mut(&id) else { return false };
        request.is_watched = true;
        if !state.has_watcher {
            let this = self.clone();
            let watcher = thread::Builder::new().name("signals".into());
            state.has_watcher = watcher.spawn(move || while this.watch_once() {}).is_ok();
        }
        true
    }

    fn abort(&self, id: RequestId) {
        handover::commit();
        let mut state = self.state.lock();
        let abort = state.requests.get_mut(&id).and_then(|request| request.abort.take());
        match abort {
            Some(_) => drop(state.remove(id)),
            None => drop(state.requests.entry(id).and_modify(|request| request.is_watched = false)),
        }
        drop(state);
        abort.into_iter().for_each(|abort| abort());
    }

    /// False once there is nobody to watch.
    fn watch_once(&self) -> bool {
        thread::sleep(WATCH_EVERY);
        let mut state = self.state.lock();
        let watched = state.requests.iter().filter(|(_, request)| request.is_watched);
        let watched = Vec::from_iter(
            watched.map(|(&id, it)| (id, it.thread, it.is_for_remote, it.is_interrupted)),
        );
        state.has_watcher = !watched.is_empty();
        drop(state);
        for &(id, thread, is_for_remote, is_interrupted) in &watched {
            let leaves = match fate_of(thread) {
                Some(Fate::Killed) => true,
                Some(Fate::AskedToEnd) => is_for_remote,
                None => is_for_remote && is_interrupted,
                Some(Fate::GoesOn) => false,
            };
            if leaves {
                handover::request(|| self.abort(id));
            }
        }
        !watched.is_empty()
    }
}
