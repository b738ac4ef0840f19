//! What a thread was last told, for when the kernel comes back on its behalf.
//!
//! An open that gets `ESTALE` makes the kernel walk the path once more, and only once.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;

use super::draft::Draft;
use crate::clock;
use crate::digest::Digest;

/// A thread may be killed before it comes back, and its id be used again.
const LASTS: Duration = Duration::from_secs(5);
const STRIPES: usize = 16;

#[derive(Clone)]
pub(super) enum Note {
    /// It tried to open the object for writing. Its lookups get this draft instead.
    Writing(Arc<Draft>),
    /// It opened a copy that was gone.
    Stale,
    /// It looked for the object in vain, and that was counted.
    Missed,
}

/// What a note is about, the note, and when it was made.
type Noted = (Digest, Note, SystemTime);

#[derive(Default)]
pub(super) struct Notes([Mutex<HashMap<u32, Noted>>; STRIPES]);

impl Notes {
    pub fn put(&self, thread: u32, about: Digest, note: Note) {
        self.0[thread as usize % STRIPES].lock().insert(thread, (about, note, clock::now()));
    }

    pub fn get(&self, thread: u32, about: Digest) -> Option<Note> {
        let stripe = self.0[thread as usize % STRIPES].lock();
        let noted = stripe
            .get(&thread)
            .filter(|(digest, _, at)| *digest == about && clock::since(*at) < LASTS);
        noted.map(|(_, note, _)| note.clone())
    }

    pub fn clear(&self, thread: u32) {
        self.0[thread as usize % STRIPES].lock().remove(&thread);
    }

    pub fn expire(&self) {
        for stripe in &self.0 {
            let mut stripe = stripe.lock();
            stripe.retain(|_, (.., at)| clock::since(*at) < LASTS);
            stripe.shrink_to_fit();
        }
    }
}
