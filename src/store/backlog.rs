//! Knowing without a scan that the cache holds only what waits for upload, as in a long outage.

use std::time::Duration;

use super::Store;
use super::areas::Area;
use super::counters::Counter;
use crate::clock;

/// For how many milliseconds at most a scan speaks for later ones.
const MAX_BELIEF: u64 = 600_000;

impl Store {
    /// Whether all that could be evicted waits for upload, as far as the counts or a recent scan
    /// by any process tell.
    pub fn has_only_uploads(&self) -> bool {
        let [state, until] = &self.shared.only_uploads;
        let left = until.get().wrapping_sub(clock::millis());
        self.unqueued() <= 0 || state.get() == self.upload_state() && left <= MAX_BELIEF
    }

    /// Notes that a scan has found only what waits for upload, which is to be believed for `time`.
    pub fn note_only_uploads(&self, time: Duration) {
        let [state, until] = &self.shared.only_uploads;
        until.set(clock::millis() + (time.as_millis() as u64).min(MAX_BELIEF));
        state.set(self.upload_state());
    }

    /// By how many the objects and the names that travel outnumber the queued uploads.
    fn unqueued(&self) -> i64 {
        let areas = Area::all().filter(|area| {
            area.kind().map_or(matches!(area, Area::Objects(_)), |_| *area != Area::PINS)
        });
        let entries = areas.fold(0, |sum, area| self.entries(area).wrapping_add(sum));
        entries.wrapping_sub(self.entries(Area::Uploads)) as i64
    }

    /// Moves with an upload, a fetch or an unpinning, but not as queued objects come and go.
    fn upload_state(&self) -> u64 {
        let counts = [self.counter(Counter::Uploaded), self.counter(Counter::Fetched)];
        let counts =
            counts.into_iter().chain([self.entries(Area::PINS), self.config().upload.into()]);
        counts.fold(0, |state: u64, count| state.rotate_left(16) ^ count)
    }
}
