//! What a thread was last told, for when the kernel comes back on its behalf.
//!
//! An open that gets `ESTALE` makes the kernel walk the path once more, and only once.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use rustix::io::Errno;
use rustix::process::{Pid, test_kill_process};

use super::draft::Draft;
use crate::clock;
use crate::digest::Digest;

const LASTS: Duration = Duration::from_secs(5);
/// A writer's way back takes the directory's lock, behind any number of renames and remote lookups.
/// Without its note, its open would fail.
const LASTS_FOR_WRITER: Duration = Duration::from_secs(600);
const STRIPES: usize = 16;

#[derive(Clone)]
pub(super) enum Note {
    /// It tried to open the object for writing. Its lookups get this draft instead.
    Writing(Arc<Draft>),
    /// It opened a copy that was gone.
    Stale,
    /// It looked for the object in vain, and that was counted. The kernel may look again within the
    /// same walk and find it, so a miss must not erase that the walk is the second.
    Missed { after_stale: bool },
}

impl Note {
    fn is_fresh(&self, made: SystemTime) -> bool {
        clock::since(made) < if let Self::Writing(_) = self { LASTS_FOR_WRITER } else { LASTS }
    }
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
        let noted =
            stripe.get(&thread).filter(|(digest, note, at)| *digest == about && note.is_fresh(*at));
        noted.map(|(_, note, _)| note.clone())
    }

    pub fn clear(&self, thread: u32) {
        self.0[thread as usize % STRIPES].lock().remove(&thread);
    }

    /// A thread may be killed before it comes back, and its id be used again.
    pub fn expire(&self) {
        for stripe in &self.0 {
            let mut stripe = stripe.lock();
            stripe.retain(|&thread, (_, note, at)| note.is_fresh(*at) && !has_ended(thread));
            stripe.shrink_to_fit();
        }
    }
}

fn has_ended(thread: u32) -> bool {
    let id = i32::try_from(thread).ok().and_then(Pid::from_raw);
    id.is_some_and(|id| test_kill_process(id) == Err(Errno::SRCH))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fs::draft::Content;

    #[test]
    fn a_writers_note_ends_with_its_thread() {
        let mut child = std::process::Command::new("true").spawn().unwrap();
        child.wait().unwrap();
        let (ended, living) = (child.id(), rustix::thread::gettid().as_raw_pid() as u32);
        let (notes, draft) = (Notes::default(), Draft::new(0, 0, None, Content::Untouched));
        for thread in [ended, living] {
            notes.put(thread, Digest::EMPTY, Note::Writing(draft.clone()));
        }
        notes.expire();
        assert!(notes.get(ended, Digest::EMPTY).is_none());
        assert!(notes.get(living, Digest::EMPTY).is_some());
    }
}
