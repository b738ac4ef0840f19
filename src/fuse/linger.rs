//! Staying awake for a moment after a quick answer.
//!
//! A process that opens or reads many files sends its next request within microseconds. Waking a
//! core that has gone idle meanwhile takes longer than the request itself, most of all in a virtual
//! machine.

use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::Device;

const MOMENT: Duration = Duration::from_micros(60);

#[derive(Default)]
pub(super) struct Linger {
    /// One thread is enough.
    lingering: Mutex<()>,
}

impl Linger {
    /// Returns when there is a request to read, or the moment is over.
    pub fn for_next_request(&self, device: &Device) {
        let (Ok(device), Some(_alone)) = (device.connected(), self.lingering.try_lock()) else {
            return;
        };
        let (began, no_wait) = (Instant::now(), Timespec::default());
        let is_quiet =
            || poll(&mut [PollFd::new(&device.lane, PollFlags::IN)], Some(&no_wait)) == Ok(0);
        while began.elapsed() < MOMENT && is_quiet() {
            // The time is only to come out of an idle core's, never out of a compiler's.
            thread::yield_now();
        }
    }
}
