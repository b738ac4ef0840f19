//! What processes tell each other about the remote. Each table is small, and a newer entry may
//! push out an older one, which costs a request and nothing else.

use std::time::Duration;

use super::Store;
use super::shared::word_for;
use crate::clock;
use crate::digest::Digest;

const ABSENCE_LASTS: Duration = Duration::from_secs(5);
/// An absence is the top of a hash, over the low bits of the time in milliseconds.
const TIME_MASK: u64 = (1 << 36) - 1;

/// Something that a remote may have.
#[derive(Clone, Copy)]
pub(crate) enum Subject {
    Object(Digest),
    /// By the hash of the name.
    Name(Digest),
}

impl Subject {
    pub fn hash(self) -> u64 {
        match self {
            Self::Object(digest) => digest.prefix(),
            // Bazel stores an action's own message as an object, under the action's key.
            Self::Name(hash) => !hash.prefix(),
        }
    }
}

fn now_millis() -> u64 {
    clock::since_epoch(clock::now()).as_millis() as u64
}

impl Store {
    /// Notes that the remote lacks `subject`, or that it was just removed here.
    pub fn note_absence(&self, subject: Subject) {
        let hash = subject.hash();
        word_for(&self.shared.absences, hash).set(hash & !TIME_MASK | now_millis() & TIME_MASK);
    }

    pub fn is_noted_absent(&self, subject: Subject) -> bool {
        let hash = subject.hash();
        let entry = word_for(&self.shared.absences, hash).get();
        let age = now_millis().wrapping_sub(entry) & TIME_MASK;
        (entry ^ hash) & !TIME_MASK == 0 && Duration::from_millis(age) < ABSENCE_LASTS
    }

    /// Tells those who wait for a transfer that it is getting on.
    pub fn pulse(&self, subject: Subject) {
        word_for(&self.shared.fetch_pulses, subject.hash()).add(1);
    }

    pub fn pulses(&self, subject: Subject) -> u64 {
        word_for(&self.shared.fetch_pulses, subject.hash()).get()
    }

    /// Notes that the remote has wrong bytes under `digest`, so that an upload replaces them.
    pub fn note_bad_remote_copy(&self, digest: Digest) {
        word_for(&self.shared.bad_remote_copies, digest.prefix()).set(digest.prefix());
    }

    pub fn is_remote_copy_bad(&self, digest: Digest) -> bool {
        word_for(&self.shared.bad_remote_copies, digest.prefix()).get() == digest.prefix()
    }

    pub fn note_remote_copy_mended(&self, digest: Digest) {
        word_for(&self.shared.bad_remote_copies, digest.prefix()).replace_if(digest.prefix(), 0);
    }
}
