//! What a thread was last told, for when the kernel comes back on its behalf.
//!
//! A call that gets `ESTALE` makes the kernel walk the path once more, and only once.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::{Mutex, MutexGuard};
use rustix::io::Errno;
use rustix::process::{Pid, test_kill_process};

use super::draft::Draft;
use super::{Fail, Op};
use crate::cache::Catalog;
use crate::clock;
use crate::digest::Digest;

const LASTS: Duration = Duration::from_secs(5);
/// A writer's way back takes the directory's lock, behind any number of renames and remote lookups.
/// If this were forgotten, its open would fail.
const LASTS_FOR_WRITER: Duration = Duration::from_secs(600);
const STRIPES: usize = 16;

#[derive(Clone)]
pub(super) enum Told {
    /// It tried to open the object for writing. Its lookups get this draft instead. If it also
    /// `reads`, they miss when the object does, and the kernel may then not come back.
    Writing { draft: Arc<Offered>, reads: bool, has_missed: bool },
    /// It tried to publish this scratch file, which has to be hashed first; `None` once it is.
    Renaming(Option<Arc<Draft>>),
    /// It opened something that was gone, and is on its second walk.
    Stale,
    /// It looked for the object in vain, and that was counted. The kernel may look again within the
    /// same walk and find it, so a miss must not erase that the walk is the second.
    Missed { after_stale: bool, by_copier: bool },
}

/// A draft that waits to be opened. If that never happens, it must not go on holding its object.
pub(super) struct Offered(pub Arc<Draft>);

impl Drop for Offered {
    fn drop(&mut self) {
        self.0.unname();
    }
}

impl Told {
    fn is_fresh(&self, made: SystemTime) -> bool {
        let is_expected =
            matches!(self, Self::Writing { has_missed: false, .. } | Self::Renaming(Some(_)));
        clock::since(made) < if is_expected { LASTS_FOR_WRITER } else { LASTS }
    }
}

/// The object that the answer was about, the answer, and when it was given.
type Entry = (Option<Digest>, Told, SystemTime);

#[derive(Default)]
pub(super) struct LastAnswers([Mutex<HashMap<u32, Entry>>; STRIPES]);

impl LastAnswers {
    fn stripe(&self, thread: u32) -> MutexGuard<'_, HashMap<u32, Entry>> {
        self.0[thread as usize % STRIPES].lock()
    }

    pub fn put(&self, thread: u32, about: Option<Digest>, told: Told) {
        self.stripe(thread).insert(thread, (about, told, clock::now()));
    }

    /// What the thread was told, unless it was about another object.
    pub fn get(&self, thread: u32, about: Digest) -> Option<Told> {
        self.find(thread, |entry| entry.is_none_or(|entry| entry == about))
    }

    pub fn latest(&self, thread: u32) -> Option<Told> {
        self.find(thread, |_| true)
    }

    fn find(&self, thread: u32, applies: impl Fn(Option<Digest>) -> bool) -> Option<Told> {
        let stripe = self.stripe(thread);
        let (about, told, at) = stripe.get(&thread)?;
        (applies(*about) && told.is_fresh(*at)).then(|| told.clone())
    }

    fn take_if(&self, thread: u32, is_it: impl Fn(&Told) -> bool) -> Option<Told> {
        let mut stripe = self.stripe(thread);
        is_it(&stripe.get(&thread)?.1).then(|| stripe.remove(&thread))?.map(|entry| entry.1)
    }

    pub fn take_rename(&self, thread: u32) -> Option<Told> {
        self.take_if(thread, |told| matches!(told, Told::Renaming(_)))
    }

    /// The thread's walk has come to its end, so its next is a first one again.
    pub fn end_walk(&self, thread: u32) {
        self.take_if(thread, |told| matches!(told, Told::Stale));
    }

    pub fn clear(&self, thread: u32) {
        self.stripe(thread).remove(&thread);
    }

    /// Counts one miss, however often a tool asks before it gives up.
    pub fn miss(&self, catalog: &Catalog, op: &Op, digest: Digest, may_create: bool) -> Fail {
        let told = self.get(op.thread, digest);
        if !matches!(told, Some(Told::Missed { .. })) {
            catalog.count_miss();
        }
        let after_stale = match told {
            // The rename has its own way back.
            Some(Told::Renaming(_)) => return Errno::NOENT.into(),
            Some(Told::Stale) => true,
            Some(Told::Missed { after_stale, .. }) => after_stale,
            _ => false,
        };
        let by_copier = may_create && is_copier(op.thread);
        if by_copier || !matches!(told, Some(Told::Missed { .. })) {
            self.put(op.thread, Some(digest), Told::Missed { after_stale, by_copier });
        }
        Errno::NOENT.into()
    }

    /// A copier that has unlinked its target goes on to create it, as after a miss.
    pub fn note_unlink(&self, op: &Op, digest: Digest) {
        if is_copier(op.thread) {
            self.put(op.thread, Some(digest), Told::Missed { after_stale: false, by_copier: true });
        }
    }

    /// `ESTALE`, which makes the kernel drop its entry and try again. A second one would reach the
    /// caller, who gets `otherwise` instead, whatever the second walk has led to.
    pub fn stale(&self, op: &Op, otherwise: Errno) -> Fail {
        if op.thread != 0 && matches!(self.latest(op.thread), Some(Told::Stale)) {
            self.clear(op.thread);
            return otherwise.into();
        }
        self.put(op.thread, None, Told::Stale);
        Errno::STALE.into()
    }

    /// The answer to an open of what is gone.
    pub fn gone(&self, op: &Op, digest: Digest) -> Fail {
        if let Some(Told::Missed { after_stale: true, .. }) = self.get(op.thread, digest) {
            self.put(op.thread, None, Told::Stale);
        }
        self.stale(op, Errno::NOENT)
    }

    /// A thread may be killed before it comes back, and its id be used again.
    pub fn expire(&self) {
        for stripe in &self.0 {
            let mut stripe = stripe.lock();
            stripe.retain(|&thread, (_, told, at)| told.is_fresh(*at) && !has_ended(thread));
            stripe.shrink_to_fit();
        }
    }
}

/// Whether `thread` is a tool that looks for its target, and then creates it with `O_EXCL`. Its miss
/// is repeated until then, or it would fail when another job publishes in between. Any other
/// program may be polling, and must see the object at once.
fn is_copier(thread: u32) -> bool {
    std::fs::read(format!("/proc/{thread}/comm"))
        .is_ok_and(|name| matches!(&name[..], b"cp\n" | b"install\n" | b"mv\n"))
}

fn has_ended(thread: u32) -> bool {
    let id = i32::try_from(thread).ok().and_then(Pid::from_raw);
    id.is_some_and(|id| test_kill_process(id) == Err(Errno::SRCH))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cache::Caller;
    use crate::fs::draft::Content;

    #[test]
    fn what_a_writer_was_told_ends_with_its_thread() {
        let mut child = std::process::Command::new("true").spawn().unwrap();
        child.wait().unwrap();
        let (ended, living) = (child.id(), rustix::thread::gettid().as_raw_pid() as u32);
        let (last_answers, draft) =
            (LastAnswers::default(), Draft::new(Caller::own(), 0, None, Content::Discarded));
        for thread in [ended, living] {
            let told = Told::Writing {
                draft: Arc::new(Offered(draft.clone())),
                reads: false,
                has_missed: false,
            };
            last_answers.put(thread, Some(Digest::EMPTY), told);
        }
        last_answers.expire();
        assert!(last_answers.get(ended, Digest::EMPTY).is_none());
        assert!(last_answers.get(living, Digest::EMPTY).is_some());
    }
}
