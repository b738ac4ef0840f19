//! Scratch files: each uid's own names, and publishing by rename.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rustix::io::Errno;

use super::last_answers::Told;
use super::layout::{Meaning, MountDir};
use super::quota::Share;
use super::staged::{Content, StagedInode, StagedState};
use super::{Answer, Found, Fs, Op};
use crate::cache::NameWrite;
use crate::clock;
use crate::digest::Blob;
use crate::store::Origin;
use crate::wait;

const IDLE_LIMIT: Duration = Duration::from_secs(3600);
/// A command keeps such a file open until the mount has taken it. So one that is closed was cancelled.
pub(crate) const COMMAND_PREFIX: &str = ".digestfs-command-";

/// A rename that would have to hash more than this first lets go of its directories.
const MAX_UNDER_LOCK: u64 = 16 << 20;

type Key = (u32, MountDir, OsString);
type Counted = (Arc<StagedInode>, Share);

#[derive(Default)]
pub(super) struct ScratchNames(Mutex<BTreeMap<Key, Counted>>);

impl ScratchNames {
    pub fn get(&self, uid: u32, dir: MountDir, name: &OsStr) -> Option<Arc<StagedInode>> {
        self.0.lock().get(&(uid, dir, name.to_owned())).map(|(staged, _)| staged.clone())
    }

    pub fn take(&self, uid: u32, dir: MountDir, name: &OsStr) -> Option<Counted> {
        self.0.lock().remove(&(uid, dir, name.to_owned()))
    }

    /// Removes `staged`, but no later file of that name: the caller of a slow rename may have been
    /// killed, and its job run again.
    fn remove(&self, dir: MountDir, name: &OsStr, staged: &Arc<StagedInode>) {
        let (mut files, key) = (self.0.lock(), (staged.caller.uid, dir, name.to_owned()));
        if files.get(&key).is_some_and(|(named, _)| Arc::ptr_eq(named, staged)) {
            files.remove(&key);
            drop(files);
            staged.unname();
        }
    }

    /// Names `file`, in place of any other.
    pub fn put(&self, dir: MountDir, name: &OsStr, file: Counted) {
        let (mut files, staged) = (self.0.lock(), file.0.clone());
        let replaced = files.insert((staged.caller.uid, dir, name.to_owned()), file);
        // A crash in between leaves a rename undone, and never two files with one name.
        replaced.as_ref().inspect(|(replaced, _)| replaced.save_scratch_name(None));
        staged.save_scratch_name(Some((dir, name)));
        drop(files);
        replaced.inspect(|(replaced, _)| replaced.unname());
    }

    pub fn names(&self, uid: u32, dir: MountDir) -> Vec<OsString> {
        let files = self.0.lock();
        let keys = files.range((uid, dir, OsString::new())..).map(|(key, _)| key);
        keys.take_while(|key| (key.0, key.1) == (uid, dir)).map(|key| key.2.clone()).collect()
    }

    /// Whether `is_it` holds for any of the user's files.
    pub fn any(&self, uid: u32, is_it: impl Fn(StagedState) -> bool) -> bool {
        let files = self.0.lock();
        let files = files.range((uid, MountDir::Root, OsString::new())..);
        files.take_while(|(key, _)| key.0 == uid).any(|(_, (staged, _))| is_it(staged.state()))
    }

    pub fn expire(&self) {
        let now = clock::now();
        self.remove_if(|name, staged| {
            let is_commands = name.as_encoded_bytes().starts_with(COMMAND_PREFIX.as_bytes());
            // A file has its name a moment before it has its first handle.
            let (state, limit) =
                (staged.state(), if is_commands { Duration::from_millis(100) } else { IDLE_LIMIT });
            state.handles == 0 && now.duration_since(state.touched).is_ok_and(|idle| idle >= limit)
        });
    }

    pub fn clear(&self) {
        self.remove_if(|_, _| true);
    }

    fn remove_if(&self, is_due: impl Fn(&OsStr, &StagedInode) -> bool) {
        let due: Vec<_> =
            self.0.lock().extract_if(.., |key, (staged, _)| is_due(&key.2, staged)).collect();
        due.iter().for_each(|(_, (staged, _))| staged.unname());
    }
}

impl Fs {
    /// Renames a scratch file: to another scratch name, to its digest, or to a name with content.
    pub(super) fn rename_scratch(
        &self,
        op: &Op,
        from: (MountDir, &OsStr),
        to: (MountDir, &OsStr),
    ) -> Answer<()> {
        let staged =
            self.scratch_names.get(self.caller(op).uid, from.0, from.1).ok_or(Errno::NOENT)?;
        if let Meaning::Scratch = to.0.meaning(to.1) {
            let file =
                self.scratch_names.take(self.caller(op).uid, from.0, from.1).ok_or(Errno::NOENT)?;
            self.scratch_names.put(to.0, to.1, file);
            return Ok(());
        }
        self.publish_scratch(op, &staged, to)?;
        // The kernel moves its entry for the staged inode to the new name. That entry has no time to live,
        // so the next lookup finds the object instead.
        self.scratch_names.remove(from.0, from.1, &staged);
        Ok(())
    }

    /// Publishes a scratch file, which keeps its name. The new name gets the object's own inode.
    pub(super) fn link_scratch(
        &self,
        op: &Op,
        staged: &Arc<StagedInode>,
        dir: MountDir,
        name: &OsStr,
    ) -> Answer<Found> {
        let is_own = staged.caller.uid == self.caller(op).uid && staged.state().is_scratch;
        match dir.meaning(name) {
            Meaning::Object(_) if is_own => {
                Ok(Found::object(dir, self.publish_scratch(op, staged, (dir, name))?))
            }
            Meaning::Nothing if is_own && dir == MountDir::ByDigest => Err(Errno::INVAL.into()),
            _ => Err(Errno::PERM.into()),
        }
    }

    fn publish_scratch(
        &self,
        op: &Op,
        staged: &Arc<StagedInode>,
        to: (MountDir, &OsStr),
    ) -> Answer<Blob> {
        let (digest, key) = match to.0.meaning(to.1) {
            Meaning::Object(digest) => (Some(digest), None),
            Meaning::Content(key) => (None, Some(self.in_own_scope(key))),
            _ => return Err(Errno::INVAL.into()),
        };
        // So that it does not expire in the middle of this.
        staged.touch(|_| {});
        if wait::disk().is_err() {
            self.hash_outside_the_lock(op, staged)?;
        }
        let _blocking = wait::turn(staged.queue())?;
        let origin = match to.0 {
            MountDir::CasShard(_) => Origin::Tool,
            _ if digest.is_some() => Origin::File,
            _ => Origin::Part,
        };
        let sealed = staged.with_content(|content| self.seal(staged, content, digest, origin));
        // Not before, since the next worker may have to run this again.
        self.last_answers.end_rename(op.thread);
        let blob = sealed?;
        if let Some(key) = key {
            let write = NameWrite::new(key, blob.digest.into());
            self.cache.set_name(op.policy, &write, self.caller(op), &())?;
        }
        Ok(blob)
    }

    /// A rename or link has its directories locked, for all users. `ESTALE` makes the kernel let go
    /// and walk the paths once more, and the lookups on the way can wait for the hash.
    fn hash_outside_the_lock(&self, op: &Op, staged: &Arc<StagedInode>) -> Answer<()> {
        let is_long = staged.state().size > MAX_UNDER_LOCK
            && staged
                .with_content(|content| Answer::Ok(unhashed(content) > MAX_UNDER_LOCK))
                .unwrap_or(true);
        let is_second_try = matches!(self.last_answers.latest(op.thread), Some(Told::Renaming(_)));
        if is_second_try || !is_long || op.thread == 0 {
            return Ok(());
        }
        self.last_answers.put(op.thread, None, Told::Renaming(Some(staged.clone())));
        Err(Errno::STALE.into())
    }

    /// Does the slow part of the rename that this thread is on its way back to, if it is.
    pub(super) fn prepare_rename(&self, op: &Op) -> Answer<()> {
        let Some(Told::Renaming(Some(staged))) = self.last_answers.latest(op.thread) else {
            return Ok(());
        };
        let _blocking = wait::turn(staged.queue())?;
        staged.with_content(|content| {
            if let Content::Writing(writer) = content {
                // The rename meets any error again, and reports it.
                let _ = writer.prepare();
            }
            self.last_answers.put(op.thread, None, Told::Renaming(None));
            Ok(())
        })
    }
}

fn unhashed(content: &Content) -> u64 {
    if let Content::Writing(writer) = content { writer.unhashed() } else { 0 }
}
