//! The requests that have no answer yet, and failing those whose callers want to leave.
//!
//! The kernel tells of a request's first signal only, whatever it is, and of none for the close
//! of a process that is exiting. So such callers are watched. The work goes on without them.

use std::collections::HashMap;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use fuser::RequestId;
use parking_lot::Mutex;

use super::signals::{Fate, fate_of};

const WATCH_EVERY: Duration = Duration::from_millis(50);

#[derive(Default)]
pub(super) struct Waiting(Mutex<State>);

#[derive(Default)]
struct State {
    requests: HashMap<RequestId, Request>,
    has_watcher: bool,
}

struct Request {
    thread: u32,
    is_watched: bool,
    /// Only a wait for the remote ends for a caller that lives on.
    is_for_remote: bool,
    /// Answers with `EINTR`, if the request may be given up.
    abort: Option<Box<dyn FnOnce() + Send>>,
}

impl Waiting {
    pub fn add(&self, id: RequestId, thread: u32, abort: Option<Box<dyn FnOnce() + Send>>) {
        let request = Request { thread, is_watched: false, is_for_remote: false, abort };
        self.0.lock().requests.insert(id, request);
    }

    pub fn waits_for_remote(&self, id: RequestId) {
        self.0.lock().requests.entry(id).and_modify(|request| request.is_for_remote = true);
    }

    pub fn remove(&self, id: RequestId) {
        self.0.lock().requests.remove(&id);
    }

    /// Watches the caller from now on. False if the request does not wait, or not yet.
    pub fn watch(self: &Arc<Self>, id: RequestId) -> bool {
        let state = &mut *self.0.lock();
        let Some(request) = state.requests.get_mut(&id) else { return false };
        request.is_watched = true;
        if !state.has_watcher {
            let this = self.clone();
            let watcher = thread::Builder::new().name("signals".into());
            state.has_watcher = watcher.spawn(move || while this.watch_once() {}).is_ok();
        }
        true
    }

    /// False once there is nobody to watch.
    fn watch_once(&self) -> bool {
        thread::sleep(WATCH_EVERY);
        let mut state = self.0.lock();
        let watched = state.requests.iter().filter(|(_, request)| request.is_watched);
        let watched = Vec::from_iter(watched.map(|(&id, it)| (id, it.thread, it.is_for_remote)));
        state.has_watcher = !watched.is_empty();
        drop(state);
        for &(id, thread, is_for_remote) in &watched {
            let leaves = match fate_of(thread) {
                Some(Fate::Killed) => true,
                Some(Fate::AskedToEnd) | None => is_for_remote,
                Some(Fate::GoesOn) => false,
            };
            let request = leaves.then(|| self.0.lock().requests.remove(&id)).flatten();
            request.and_then(|request| request.abort).into_iter().for_each(|abort| abort());
        }
        !watched.is_empty()
    }
}
