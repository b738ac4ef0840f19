//! Scratch files: each uid's own names, and publishing by rename.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::sync::Arc;
use std::time::Duration;

use derive_new::new;
use parking_lot::Mutex;
use rustix::io::Errno;

use super::draft::{Content, Draft, DraftState};
use super::last_answers::Told;
use super::layout::{Meaning, MountDir};
use super::quota::Share;
use super::{Answer, Found, LastAnswers, Op, Verdicts};
use crate::cache::{Condition, NameEditor, NameWrite, Origin};
use crate::clock;
use crate::digest::Blob;

const IDLE_LIMIT: Duration = Duration::from_secs(3600);
/// A command keeps such a file open until the mount has taken it. So one that is closed was cancelled.
pub(crate) const COMMAND_PREFIX: &str = ".digestfs-command-";

/// A rename that would have to hash more than this first lets go of its directories.
const MOST_UNDER_LOCK: u64 = 16 << 20;

type Key = (u32, MountDir, OsString);
type Counted = (Arc<Draft>, Share);

#[derive(Default)]
pub(super) struct ScratchNames(Mutex<BTreeMap<Key, Counted>>);

impl ScratchNames {
    pub fn get(&self, uid: u32, dir: MountDir, name: &OsStr) -> Option<Arc<Draft>> {
        self.0.lock().get(&(uid, dir, name.to_owned())).map(|(draft, _)| draft.clone())
    }

    pub fn take(&self, uid: u32, dir: MountDir, name: &OsStr) -> Option<Counted> {
        self.0.lock().remove(&(uid, dir, name.to_owned()))
    }

    /// Removes `draft`, but no later file of that name: the caller of a slow rename may have been
    /// killed, and its job run again.
    fn remove(&self, dir: MountDir, name: &OsStr, draft: &Arc<Draft>) {
        let (mut files, key) = (self.0.lock(), (draft.caller.uid, dir, name.to_owned()));
        if files.get(&key).is_some_and(|(named, _)| Arc::ptr_eq(named, draft)) {
            files.remove(&key);
            drop(files);
            draft.unname();
        }
    }

    /// Names `file`, in place of any other.
    pub fn put(&self, dir: MountDir, name: &OsStr, file: Counted) {
        let (mut files, draft) = (self.0.lock(), file.0.clone());
        let replaced = files.insert((draft.caller.uid, dir, name.to_owned()), file);
        // A crash in between leaves a rename undone, and never two files with one name.
        replaced.as_ref().inspect(|(replaced, _)| replaced.save_scratch_name(None));
        draft.save_scratch_name(Some((dir, name)));
        drop(files);
        replaced.inspect(|(replaced, _)| replaced.unname());
    }

    pub fn names(&self, uid: u32, dir: MountDir) -> Vec<OsString> {
        let files = self.0.lock();
        let keys = files.range((uid, dir, OsString::new())..).map(|(key, _)| key);
        keys.take_while(|key| (key.0, key.1) == (uid, dir)).map(|key| key.2.clone()).collect()
    }

    /// Whether `is_it` holds for any of the user's files.
    pub fn any(&self, uid: u32, is_it: impl Fn(DraftState) -> bool) -> bool {
        let files = self.0.lock();
        let files = files.range((uid, MountDir::Root, OsString::new())..);
        files.take_while(|(key, _)| key.0 == uid).any(|(_, (draft, _))| is_it(draft.state()))
    }

    pub fn expire(&self) {
        let now = clock::now();
        self.remove_if(|name, draft| {
            let is_commands = name.as_encoded_bytes().starts_with(COMMAND_PREFIX.as_bytes());
            // A file has its name a moment before it has its first handle.
            let (state, limit) =
                (draft.state(), if is_commands { Duration::from_millis(100) } else { IDLE_LIMIT });
            state.handles == 0 && now.duration_since(state.touched).is_ok_and(|idle| idle >= limit)
        });
    }

    pub fn clear(&self) {
        self.remove_if(|_, _| true);
    }

    fn remove_if(&self, is_due: impl Fn(&OsStr, &Draft) -> bool) {
        let due: Vec<_> =
            self.0.lock().extract_if(.., |key, (draft, _)| is_due(&key.2, draft)).collect();
        due.iter().for_each(|(_, (draft, _))| draft.unname());
    }
}

#[derive(new)]
pub(super) struct Scratch {
    name_editor: Arc<NameEditor>,
    names: Arc<ScratchNames>,
    last_answers: Arc<LastAnswers>,
    verdicts: Arc<Verdicts>,
}

impl Scratch {
    /// Renames a scratch file: to another scratch name, to its digest, or to a name with content.
    pub fn rename(&self, op: &Op, from: (MountDir, &OsStr), to: (MountDir, &OsStr)) -> Answer<()> {
        let draft = self.names.get(op.caller.uid, from.0, from.1).ok_or(Errno::NOENT)?;
        if let Meaning::Scratch = to.0.meaning(to.1) {
            let file = self.names.take(op.caller.uid, from.0, from.1).ok_or(Errno::NOENT)?;
            self.names.put(to.0, to.1, file);
            return Ok(());
        }
        self.publish(op, &draft, to)?;
        // The kernel moves its entry for the draft to the new name. That entry has no time to live,
        // so the next lookup finds the object instead.
        self.names.remove(from.0, from.1, &draft);
        Ok(())
    }

    /// Publishes a scratch file, which keeps its name. The new name gets the object's own inode.
    pub fn link(&self, op: &Op, draft: &Arc<Draft>, dir: MountDir, name: &OsStr) -> Answer<Found> {
        let is_own = draft.caller.uid == op.caller.uid && draft.state().is_scratch;
        match dir.meaning(name) {
            Meaning::Object(_) if is_own => {
                Ok(Found::object(dir, self.publish(op, draft, (dir, name))?))
            }
            Meaning::Nothing if is_own && dir == MountDir::ByDigest => Err(Errno::INVAL.into()),
            _ => Err(Errno::PERM.into()),
        }
    }

    fn publish(&self, op: &Op, draft: &Arc<Draft>, to: (MountDir, &OsStr)) -> Answer<Blob> {
        let (digest, key) = match to.0.meaning(to.1) {
            Meaning::Object(digest) => (Some(digest), None),
            Meaning::Content(key) => (None, Some(key)),
            _ => return Err(Errno::INVAL.into()),
        };
        // So that it does not expire in the middle of this.
        draft.touch(|_| {});
        if op.budget.disk().is_err() {
            self.hash_outside_the_lock(op, draft)?;
        }
        let budget = *op.budget.turn(draft.line())?;
        let origin = match to.0 {
            MountDir::CasShard(_) => Origin::Tool,
            _ if digest.is_some() => Origin::File,
            _ => Origin::Name,
        };
        let sealed = draft.with_content(budget, |content| {
            self.verdicts.seal(budget, draft, content, digest, origin)
        });
        // Not before, since the next worker may have to run this again.
        self.last_answers.end_rename(op.thread);
        let blob = sealed?;
        if let Some(key) = key {
            let (target, condition) = (blob.digest.into(), Condition::None);
            let write = NameWrite { key, target, ttl: None, condition };
            self.name_editor.write(budget, &write, op.caller, &())?;
        }
        Ok(blob)
    }

    /// A rename or link has its directories locked, for all users. `ESTALE` makes the kernel let go
    /// and walk the paths once more, and the lookups on the way can wait for the hash.
    fn hash_outside_the_lock(&self, op: &Op, draft: &Arc<Draft>) -> Answer<()> {
        let is_long = draft.state().size > MOST_UNDER_LOCK
            && draft
                .with_content(op.budget, |content| Answer::Ok(unhashed(content) > MOST_UNDER_LOCK))
                .unwrap_or(true);
        let is_second_try = matches!(self.last_answers.latest(op.thread), Some(Told::Renaming(_)));
        if is_second_try || !is_long || op.thread == 0 {
            return Ok(());
        }
        self.last_answers.put(op.thread, None, Told::Renaming(Some(draft.clone())));
        Err(Errno::STALE.into())
    }

    /// Does the slow part of the rename that this thread is on its way back to, if it is.
    pub fn prepare_rename(&self, op: &Op) -> Answer<()> {
        let Some(Told::Renaming(Some(draft))) = self.last_answers.latest(op.thread) else {
            return Ok(());
        };
        let wait = op.budget.turn(draft.line())?;
        draft.with_content(*wait, |content| {
            if let Content::Writing(writer) = content {
                // The rename meets any error again, and reports it.
                let _ = writer.prepare(wait);
            }
            self.last_answers.put(op.thread, None, Told::Renaming(None));
            Ok(())
        })
    }
}

fn unhashed(content: &Content) -> u64 {
    if let Content::Writing(writer) = content { writer.unhashed() } else { 0 }
}
