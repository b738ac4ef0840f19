//! The latest removals by all processes, so that whoever holds a tree need not look at every member.

use super::Store;
use super::shared::word_for;
use crate::digest::Digest;

/// A place in the sequence of removals by all processes.
#[derive(Clone, Copy)]
pub(crate) struct RemovalCursor(u64);

/// An entry of the ring of removals is the top of a digest's prefix, over the low bits of its number.
const NUMBER_MASK: u64 = (1 << 24) - 1;

impl Store {
    pub(super) fn announce_removal(&self, digest: Digest) {
        let number = self.shared.removal_count.add(1);
        let entry = digest.prefix() & !NUMBER_MASK | number & NUMBER_MASK;
        word_for(&self.shared.removals, number).set(entry);
    }

    pub fn removal_cursor(&self) -> RemovalCursor {
        RemovalCursor(self.shared.removal_count.get())
    }

    /// Whether one of these sorted digests may have been removed from `since` up to `until`.
    /// True as well when the ring no longer tells.
    pub fn may_have_removed(
        &self,
        sorted: &[Digest],
        since: RemovalCursor,
        until: RemovalCursor,
    ) -> bool {
        let count = until.0.wrapping_sub(since.0);
        count > self.shared.removals.len() as u64
            || (0..count).map(|step| since.0.wrapping_add(step)).any(|number| {
                let entry = word_for(&self.shared.removals, number).get();
                let top = entry & !NUMBER_MASK;
                entry & NUMBER_MASK != number & NUMBER_MASK
                    || sorted.binary_search_by_key(&top, |d| d.prefix() & !NUMBER_MASK).is_ok()
            })
    }
}
