//! What processes tell each other about the remote. Each table is small, and a newer entry may
//! push out an older one, which costs a request and nothing else.

use std::time::{Duration, SystemTime};

use super::Store;
use super::shared::{Word, word_for};
use crate::address::Address;
use crate::clock;
use crate::digest::Digest;
use crate::error::Result;

const RENEWED: &str = "renewed";
const ABSENCE_LASTS: Duration = Duration::from_secs(5);
const SENT_TREE_LASTS: Duration = Duration::from_secs(3600);
/// A stamp is the top of a hash, over the low bits of the time in milliseconds.
const TIME_MASK: u64 = (1 << 36) - 1;

/// Something that a remote may have.
#[derive(Clone, Copy)]
pub(crate) enum RemoteItem {
    Object(Digest),
    /// By the hash of the name.
    Name(Digest),
}

impl RemoteItem {
    pub fn hash(self) -> u64 {
        match self {
            Self::Object(digest) => digest.prefix(),
            // A name's hash may be an object's digest too.
            Self::Name(hash) => !hash.prefix(),
        }
    }
}

fn stamp(hash: u64) -> u64 {
    hash & !TIME_MASK | clock::millis() & TIME_MASK
}

/// The time in `stamp`, if it was made for `hash`.
fn time_in(stamp: u64, hash: u64) -> Option<u64> {
    ((stamp ^ hash) & !TIME_MASK == 0).then_some(stamp & TIME_MASK)
}

fn is_recent<const N: usize>(table: &[Word; N], hash: u64, lasts: Duration) -> bool {
    time_in(word_for(table, hash).get(), hash).is_some_and(|time| {
        Duration::from_millis(clock::millis().wrapping_sub(time) & TIME_MASK) < lasts
    })
}

fn hash_of_tree(address: &Address, root: Digest) -> u64 {
    Digest::of(format!("{address} {root}")).prefix()
}

impl Store {
    /// Notes that the remote lacks `item`, or that it was just removed here.
    pub fn note_absence(&self, item: RemoteItem) {
        if self.config().remote.is_some() {
            word_for(&self.shared.absences, item.hash()).set(stamp(item.hash()));
        }
    }

    pub fn is_noted_absent(&self, item: RemoteItem) -> bool {
        self.is_noted_within(item, ABSENCE_LASTS)
    }

    pub fn is_noted_within(&self, item: RemoteItem, time: Duration) -> bool {
        is_recent(&self.shared.absences, item.hash(), time)
    }

    /// When all that is pinned was last renewed on the remote.
    pub fn last_renewal(&self) -> Option<SystemTime> {
        serde_json::from_slice(&self.locks.run.read(RENEWED, 256).ok()??).ok()
    }

    pub fn note_renewal(&self) -> Result<()> {
        self.write_file(
            serde_json::json!(clock::now()).to_string().as_bytes(),
            &self.locks.run,
            RENEWED,
        )
    }

    /// Notes that every member of a tree was just seen on the remote at `address`.
    pub fn note_tree_sent(&self, address: &Address, root: Digest) {
        let hash = hash_of_tree(address, root);
        word_for(&self.shared.sent_trees, hash).set(stamp(hash));
    }

    pub fn is_tree_sent(&self, address: &Address, root: Digest) -> bool {
        is_recent(&self.shared.sent_trees, hash_of_tree(address, root), SENT_TREE_LASTS)
    }

    /// Tells those who wait for a transfer that it is getting on.
    pub fn heartbeat(&self, item: RemoteItem) {
        let hash = item.hash();
        word_for(&self.shared.heartbeats, hash).set(stamp(hash));
    }

    /// A number that changes with the heartbeats of `item`, unless another's has pushed it out.
    pub fn last_heartbeat(&self, item: RemoteItem) -> Option<u64> {
        let hash = item.hash();
        time_in(word_for(&self.shared.heartbeats, hash).get(), hash)
    }

    /// Notes that the remote has wrong bytes under `digest`, so that an upload replaces them.
    pub fn note_bad_copy(&self, digest: Digest) {
        word_for(&self.shared.bad_remote_copies, digest.prefix()).set(digest.prefix());
    }

    pub fn is_copy_bad(&self, digest: Digest) -> bool {
        word_for(&self.shared.bad_remote_copies, digest.prefix()).get() == digest.prefix()
    }

    pub fn note_copy_mended(&self, digest: Digest) {
        word_for(&self.shared.bad_remote_copies, digest.prefix()).replace_if(digest.prefix(), 0);
    }
}
