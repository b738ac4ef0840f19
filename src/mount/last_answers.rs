//! What a thread was last told, for when the kernel comes back on its behalf.
//!
//! A call that gets `ESTALE` makes the kernel walk the path once more, and only once.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant, SystemTime};

use parking_lot::{Mutex, MutexGuard};
use rustix::io::Errno;
use rustix::process::{Pid, test_kill_process};

use super::recovery::records::{AnswerRecord, ToldRecord};
use super::staged::StagedInode;
use super::{Fail, Op};
use crate::cache::Cache;
use crate::digest::Digest;
use crate::{clock, handover};

const LASTS: Duration = Duration::from_secs(5);
/// A writer's way back takes the directory's lock, behind any number of renames and remote lookups.
/// If this were forgotten, its open would fail.
const LASTS_FOR_WRITER: Duration = Duration::from_secs(600);
/// For this long after a crash, a walk may be the second without this worker knowing.
const AFTERMATH: Duration = Duration::from_secs(2);
/// Less than the kernel keeps the entry that it has just looked up, so that no `stat` meets the staged inode.
const LASTS_IN_AFTERMATH: Duration = Duration::from_millis(700);
const STRIPES: usize = 16;

#[derive(Clone)]
pub(super) enum Told {
    /// It tried to open the object for writing. Its lookups get this staged inode instead. If it also
    /// `reads`, they miss when the object does. After that, or after a crash, the kernel may stay away.
    Writing { staged: Arc<Offered>, reads: bool, may_stay_away: bool },
    /// It tried to publish this scratch file, which has to be hashed first; `None` once it is.
    Renaming(Option<Arc<StagedInode>>),
    /// It opened something that was gone, and is on its second walk.
    Stale,
    /// It looked for the object in vain, and that was counted. The kernel may look again within the
    /// same walk and find it, so a miss must not erase that the walk is the second.
    Missed { after_stale: bool, by_copier: bool },
}

/// A staged inode that waits to be opened. If that never happens, it must not go on holding its object.
pub(super) struct Offered(pub Arc<StagedInode>);

impl Drop for Offered {
    fn drop(&mut self) {
        self.0.unname();
    }
}

impl Told {
    fn record(&self) -> ToldRecord {
        match *self {
            Self::Writing { ref staged, reads, may_stay_away } => {
                ToldRecord::Writing { staged: staged.0.serial, reads, may_stay_away }
            }
            Self::Renaming(ref staged) => ToldRecord::Renaming(staged.as_ref().map(|it| it.serial)),
            Self::Stale => ToldRecord::Stale,
            Self::Missed { after_stale, by_copier } => {
                ToldRecord::Missed { after_stale, by_copier }
            }
        }
    }

    fn resume(record: ToldRecord, find: impl Fn(u64) -> Option<Arc<StagedInode>>) -> Option<Self> {
        Some(match record {
            ToldRecord::Writing { staged, reads, may_stay_away } => {
                Self::Writing { staged: Arc::new(Offered(find(staged)?)), reads, may_stay_away }
            }
            ToldRecord::Renaming(staged) => Self::Renaming(staged.and_then(find)),
            ToldRecord::Stale => Self::Stale,
            ToldRecord::Missed { after_stale, by_copier } => {
                Self::Missed { after_stale, by_copier }
            }
        })
    }

    fn is_fresh(&self, made: SystemTime) -> bool {
        let is_expected =
            matches!(self, Self::Writing { may_stay_away: false, .. } | Self::Renaming(Some(_)));
        clock::since(made) < if is_expected { LASTS_FOR_WRITER } else { LASTS }
    }
}

/// The object that the answer was about, the answer, and when it was given.
type Entry = (Option<Digest>, Told, SystemTime);

#[derive(Default)]
pub(super) struct LastAnswers {
    stripes: [Mutex<HashMap<u32, Entry>>; STRIPES],
    crashed: OnceLock<Instant>,
}

impl LastAnswers {
    fn stripe(&self, thread: u32) -> MutexGuard<'_, HashMap<u32, Entry>> {
        self.stripes[thread as usize % STRIPES].lock()
    }

    /// A request that has changed this would be answered differently if it were run again.
    fn stripe_to_change(&self, thread: u32) -> MutexGuard<'_, HashMap<u32, Entry>> {
        handover::commit();
        self.stripe(thread)
    }

    pub fn put(&self, thread: u32, about: Option<Digest>, told: Told) {
        self.stripe_to_change(thread).insert(thread, (about, told, clock::now()));
    }

    /// The thread is about to get `ESTALE`, so that it comes back for `staged`.
    pub fn offer(&self, thread: u32, digest: Digest, staged: Arc<StagedInode>, reads: bool) {
        let may_stay_away = self.crashed.get().is_some_and(|since| since.elapsed() < AFTERMATH);
        let age = if may_stay_away { LASTS - LASTS_IN_AFTERMATH } else { Duration::ZERO };
        let told = Told::Writing { staged: Arc::new(Offered(staged)), reads, may_stay_away };
        self.stripe_to_change(thread).insert(thread, (Some(digest), told, clock::now() - age));
    }

    /// What the worker before has told threads is lost, and so is which of them its supervisor has sent round.
    pub fn note_crash(&self) {
        self.crashed.get_or_init(Instant::now);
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

    fn clear_if(&self, thread: u32, is_it: impl Fn(&Told) -> bool) {
        let mut stripe = self.stripe_to_change(thread);
        if stripe.get(&thread).is_some_and(|entry| is_it(&entry.1)) {
            stripe.remove(&thread);
        }
    }

    pub fn end_rename(&self, thread: u32) {
        self.clear_if(thread, |told| matches!(told, Told::Renaming(_)));
    }

    /// The thread's walk has come to its end, so its next is a first one again.
    pub fn end_walk(&self, thread: u32) {
        self.clear_if(thread, |told| matches!(told, Told::Stale));
    }

    pub fn clear(&self, thread: u32) {
        self.stripe_to_change(thread).remove(&thread);
    }

    /// Counts one miss, however often a tool asks before it gives up.
    pub fn miss(&self, cache: &Cache, op: &Op, digest: Digest, may_create: bool) -> Fail {
        let told = self.get(op.thread, digest);
        if !matches!(told, Some(Told::Missed { .. })) {
            cache.count_miss();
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

    pub fn records(&self) -> Vec<AnswerRecord> {
        let record = |(&thread, &(about, ref told, at)): (&u32, &Entry)| AnswerRecord {
            thread,
            about,
            told: told.record(),
            at: at.into(),
        };
        self.stripes
            .iter()
            .flat_map(|stripe| Vec::from_iter(stripe.lock().iter().map(record)))
            .collect()
    }

    pub fn resume(
        &self,
        records: Vec<AnswerRecord>,
        staged: impl Fn(u64) -> Option<Arc<StagedInode>>,
    ) {
        for AnswerRecord { thread, about, told, at } in records {
            let entry = Told::resume(told, &staged).map(|told| (thread, (about, told, at.into())));
            self.stripe(thread).extend(entry);
        }
    }

    /// A thread may be killed before it comes back, and its id be used again.
    pub fn expire(&self) {
        for stripe in &self.stripes {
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
    use crate::mount::recovery::ledger::Ledger;
    use crate::mount::staged::Content;

    #[test]
    fn what_a_writer_was_told_ends_with_its_thread() {
        let mut child = std::process::Command::new("true").spawn().unwrap();
        child.wait().unwrap();
        let (ended, living) = (child.id(), rustix::thread::gettid().as_raw_pid() as u32);
        let (ledger, _) = Ledger::open(tempfile::tempfile().unwrap(), 1).unwrap();
        let (last_answers, staged) = (
            LastAnswers::default(),
            StagedInode::new(&ledger, Caller::own(), 0, None, Content::Discarded),
        );
        for thread in [ended, living] {
            let told = Told::Writing {
                staged: Arc::new(Offered(staged.clone())),
                reads: false,
                may_stay_away: false,
            };
            last_answers.put(thread, Some(Digest::EMPTY), told);
        }
        last_answers.expire();
        assert!(last_answers.get(ended, Digest::EMPTY).is_none());
        assert!(last_answers.get(living, Digest::EMPTY).is_some());
    }
}
