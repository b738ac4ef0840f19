//! Setting `run/state` right after something has written over it.

use super::UNKNOWN_TOKEN;
use crate::store::Store;
use crate::store::locks::Domain;
use crate::store::shared::SLOTS;

/// No count gets this far, and of a few random words one surely does.
const ABSURD: u64 = 1 << 60;

impl Store {
    /// Starts the counts afresh if they are absurd, and restores this process's own slot.
    pub fn mend_state(&self) {
        let shared = &self.shared;
        if shared.slots_used.get() > SLOTS as u64
            || shared.counters.iter().chain([&shared.failed_uploads]).any(|n| n.get() > ABSURD)
            || self.shared.usage() > ABSURD
        {
            self.wipe_state();
        }
        self.restore_own_slot();
    }

    /// Versions, rings and hints stay: they are only ever compared, so any value will do.
    fn wipe_state(&self) {
        let Ok(live) = self.locks.holders(Domain::Session) else { return };
        log::warn!("run/state in the store held garbage, so its counters start again from zero");
        let shared = &self.shared;
        shared.counters.iter().chain([&shared.failed_uploads]).for_each(|count| count.set(0));
        for row in &shared.spaces {
            row.counters.iter().chain([&row.claim]).for_each(|word| word.set(0));
        }
        for count in &shared.counts {
            // Without a stamp, the next audit recounts it.
            [&count.bytes, &count.entries, &count.stamp].iter().for_each(|word| word.set(0));
        }
        for (index, slot) in shared.slots.iter().enumerate() {
            let is_live = live.iter().any(|(_, process)| process.slot == index);
            slot.staged.set(0);
            slot.token.set(if is_live { UNKNOWN_TOKEN } else { 0 });
        }
        let used = live.iter().map(|(_, process)| process.slot as u64 + 1).max();
        shared.slots_used.set(used.unwrap_or(0));
    }
}
