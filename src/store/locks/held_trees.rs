//! Which trees are held. Listing the kernel's locks takes quadratic time, so each new hold is also
//! announced in a ring, and a remover that has listed them once reads on from there.

use super::{Domain, KEY_BITS, LockKey, Locks, Process};
use crate::error::Result;
use crate::store::shared::word_for;

/// A place in the sequence of holds on trees by all processes.
#[derive(Clone, Copy)]
pub(crate) struct HoldCursor(u64);

/// An entry of the ring is a key, under the low bits of its number. Unwritten ones match none.
fn tag(number: u64) -> u64 {
    number.wrapping_add(1) << KEY_BITS
}

/// Held for life by a process that cannot write to the ring, because its store is a read-only bind.
pub(in crate::store) fn unannounced_holds() -> LockKey {
    LockKey::numbered(Domain::Task, 1)
}

impl Locks {
    pub(super) fn announce_hold(&self, key: LockKey) {
        let number = self.shared.tree_hold_count.add(1);
        word_for(&self.shared.tree_holds, number).set(tag(number) | key.number());
    }

    /// All holds on trees, and the place from which later ones are announced.
    pub fn held_trees(&self) -> Result<(HoldCursor, Vec<(LockKey, Process)>)> {
        Ok((HoldCursor(self.shared.tree_hold_count.get()), self.holders(Domain::Tree)?))
    }

    /// The trees that have been held since `cursor`, which moves on. `None` if the ring does not
    /// tell: it has gone round, or a process is about that announces nothing.
    pub fn trees_held_since(&self, cursor: &mut HoldCursor) -> Option<Vec<LockKey>> {
        let count = self.shared.tree_hold_count.get().wrapping_sub(cursor.0);
        if count > self.shared.tree_holds.len() as u64
            || !matches!(self.holder(unannounced_holds()), Ok(None))
        {
            return None;
        }
        let keys = (0..count).map(|step| cursor.0.wrapping_add(step)).map(|number| {
            let key = word_for(&self.shared.tree_holds, number).get() ^ tag(number);
            (key >> KEY_BITS == 0).then(|| LockKey::numbered(Domain::Tree, key))
        });
        let keys = keys.collect::<Option<_>>()?;
        cursor.0 = cursor.0.wrapping_add(count);
        Some(keys)
    }
}
