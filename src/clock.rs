//! The wall clock, for times of use and expiry.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rustix::time::{ClockId, clock_gettime};

use crate::failpoint;

pub(crate) fn now() -> SystemTime {
    SystemTime::now() + failpoint::clock_offset()
}

/// How long ago `time` was; zero if it is still to come.
pub(crate) fn since(time: SystemTime) -> Duration {
    now().duration_since(time).unwrap_or_default()
}

pub(crate) fn since_epoch(time: SystemTime) -> Duration {
    time.duration_since(UNIX_EPOCH).unwrap_or_default()
}

/// Whether there is such a time, and it is over.
pub(crate) fn has_passed(time: Option<SystemTime>) -> bool {
    time.is_some_and(|time| time <= now())
}

/// Returns once a file that is written gets a later time than `time`, unless that is far off. The kernel
/// dates files by a clock that moves only with its ticks.
pub(crate) fn await_file_time(time: SystemTime) {
    let ahead = || {
        let coarse = clock_gettime(ClockId::RealtimeCoarse).try_into().unwrap_or_default();
        since_epoch(time).checked_sub(coarse).filter(|ahead| ahead.as_secs() < 5)
    };
    while let Some(ahead) = ahead() {
        std::thread::sleep((ahead / 2).max(Duration::from_micros(200)));
    }
}

pub(crate) fn millis() -> u64 {
    since_epoch(now()).as_millis() as u64
}

/// As [`format()`], for a time that a wrong clock may have put ahead.
pub(crate) fn format_past(time: SystemTime) -> String {
    format(time.min(now()))
}

/// RFC 3339 in UTC, to the millisecond.
pub(crate) fn format(time: SystemTime) -> String {
    const END_OF_YEAR_9999: Duration = Duration::from_secs(253_402_300_799);
    humantime::format_rfc3339_millis(UNIX_EPOCH + since_epoch(time).min(END_OF_YEAR_9999))
        .to_string()
}
