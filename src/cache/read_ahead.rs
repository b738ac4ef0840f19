//! Reading and checking the next small file of a listing, while its reader is busy with this one.
//!
//! `tar`, `cp -r` and `grep -r` read files in the order of their listing. Such a reader then waits
//! only for the answer to travel.

use parking_lot::Mutex;

use super::Cache;
use crate::digest::{Blob, Digest};
use crate::recent::Recent;
use crate::store::{MAPPABLE_SIZE, Verify};

#[derive(Default)]
pub(super) struct ReadAhead {
    /// For each file of the latest listings, the one after it.
    successors: Recent<Blob, 8192>,
    last_listed: Mutex<Option<Digest>>,
    guess: Mutex<Option<Guess>>,
}

/// The file that may be read next.
struct Guess {
    blob: Blob,
    /// Whether the guess before this one was right, and nobody has begun to read this one.
    is_due: bool,
    checked_bytes: Option<Vec<u8>>,
}

impl ReadAhead {
    /// Notes that a reader has come to `blob`, and gives its bytes if they are ready.
    pub(super) fn arrive_at(&self, blob: Blob) -> Option<Vec<u8>> {
        let (next, mut guess) = (self.successors.get(blob.digest), self.guess.lock());
        let right = guess.take().filter(|guess| guess.blob == blob);
        *guess = next.map(|blob| Guess { blob, is_due: right.is_some(), checked_bytes: None });
        right?.checked_bytes
    }
}

impl Cache {
    pub(crate) fn note_listed(&self, file: Blob) {
        let ReadAhead { successors, last_listed, .. } = &self.trees.read_ahead;
        if (1..MAPPABLE_SIZE).contains(&file.size)
            && let Some(before) = last_listed.lock().replace(file.digest)
        {
            successors.put(before, file, 1);
        }
    }

    /// Call it after an answer has gone out. It leaves a file that is absent or damaged to its reader.
    pub(crate) fn read_ahead(&self) {
        let guess = &self.trees.read_ahead.guess;
        let take = |guess: &mut Guess| std::mem::take(&mut guess.is_due).then_some(guess.blob);
        let Some(blob) = guess.lock().as_mut().and_then(take) else { return };
        let bytes = self.store.read_valid(blob, Verify::AsSet).ok().flatten();
        if let Some(guess) = guess.lock().as_mut().filter(|guess| guess.blob == blob) {
            guess.checked_bytes = bytes;
        }
    }
}
