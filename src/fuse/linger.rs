//! Serving a run of quick requests on one thread that stays awake.
//!
//! A process that opens or reads many files sends its next request within microseconds. Waking a
//! thread for it takes longer than the request itself, most of all in a virtual machine. So after a quick
//! answer one thread, the leader, polls for the next request. The others stand aside, since the kernel would
//! wake one of them for each request. They return when the leader falls behind, or stops.

use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::Device;

const MOMENT: Duration = Duration::from_micros(60);
/// The longest that a request waits for a thread because the leader is at a slow one is twice this.
const ABSENCE: Duration = Duration::from_millis(1);
/// When it has found this many requests waiting in a row, the leader has more work than it can do.
const BACKLOG: u32 = 6;
/// For how many of the leader's answers the others then stay.
const CROWDED: u64 = 256;

#[derive(Default)]
pub(super) struct Linger {
    state: Mutex<State>,
    needed: Condvar,
}

#[derive(Default)]
struct State {
    leader: Option<ThreadId>,
    answers: u64,
    backlog: u32,
    last_caller: u32,
    crowded_until: u64,
}

impl Linger {
    /// Returns when this thread should read the next request. The last came from the thread `caller`,
    /// if anyone waited for it, and `took` this long.
    pub fn for_next_request(&self, device: &Device, caller: Option<u32>, took: Duration) {
        let (Ok(device), own) = (device.connected(), thread::current().id()) else { return };
        let is_quiet = || {
            poll(&mut [PollFd::new(&device.lane, PollFlags::IN)], Some(&Timespec::default()))
                == Ok(0)
        };
        let mut state = self.state.lock();
        if *state.leader.get_or_insert(own) != own {
            return self.stand_aside(state);
        }
        state.answers += 1;
        // All threads outside our pid namespace come as 0.
        let is_another =
            caller.is_some_and(|it| std::mem::replace(&mut state.last_caller, it) != it || it == 0);
        if !is_quiet() {
            // One caller alone is often that quick, and more threads would only slow it down.
            state.backlog += u32::from(is_another || took > MOMENT);
            if state.backlog >= BACKLOG {
                state.crowded_until = state.answers + CROWDED;
                self.needed.notify_all();
            }
            return;
        }
        state.backlog = 0;
        drop(state);
        let began = Instant::now();
        while began.elapsed() < MOMENT {
            // The time is only to come out of an idle core's, never out of a compiler's.
            thread::yield_now();
            if !is_quiet() {
                return;
            }
        }
        self.state.lock().leader = None;
    }

    fn stand_aside(&self, mut state: MutexGuard<State>) {
        while state.leader.is_some() && state.answers >= state.crowded_until {
            let answers = state.answers;
            self.needed.wait_for(&mut state, ABSENCE);
            if state.answers == answers {
                state.leader = None;
            }
        }
    }
}
