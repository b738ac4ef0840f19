//! Reading and checking the next small file of a listing, while its reader is busy with this one.
//!
//! `tar`, `cp -r` and `grep -r` read files in the order of their listing. Such a reader then waits
//! only for the answer to travel.

use std::sync::Arc;

use derive_new::new;
use parking_lot::Mutex;

use super::checks::Checks;
use super::recent::Recent;
use crate::digest::{Blob, Digest};
use crate::store::MAPPABLE_SIZE;

#[derive(new)]
#[new(visibility = "pub(super)")]
pub(crate) struct ReadAhead {
    checks: Arc<Checks>,
    /// For each file of the latest listings, the one after it.
    #[new(default)]
    successors: Recent<Blob, 8192>,
    #[new(default)]
    last_listed: Mutex<Option<Digest>>,
    #[new(default)]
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
    pub fn note_listed(&self, file: Blob) {
        if (1..MAPPABLE_SIZE).contains(&file.size)
            && let Some(before) = self.last_listed.lock().replace(file.digest)
        {
            self.successors.put(before, file, 1);
        }
    }

    /// Notes that a reader has come to `blob`, and gives its bytes if they are ready.
    pub(super) fn arrive_at(&self, blob: Blob) -> Option<Vec<u8>> {
        let (next, mut guess) = (self.successors.get(blob.digest), self.guess.lock());
        let right = guess.take().filter(|guess| guess.blob == blob);
        *guess = next.map(|blob| Guess { blob, is_due: right.is_some(), checked_bytes: None });
        right?.checked_bytes
    }

    /// Call it after an answer has gone out. It leaves a file that is absent or damaged to its reader.
    pub fn prepare_next(&self) {
        let take = |guess: &mut Guess| std::mem::take(&mut guess.is_due).then_some(guess.blob);
        let Some(blob) = self.guess.lock().as_mut().and_then(take) else { return };
        let bytes = self.checks.small_and_sound(blob).ok().flatten();
        if let Some(guess) = self.guess.lock().as_mut().filter(|guess| guess.blob == blob) {
            guess.checked_bytes = bytes;
        }
    }
}
