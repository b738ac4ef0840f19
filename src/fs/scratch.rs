//! Scratch files: each uid's own names, and publishing by rename.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rustix::io::Errno;

use super::draft::Draft;
use super::place::{Meaning, Place};
use super::{Answer, Fs, Op, Pace};
use crate::cache::{Condition, NameWrite};
use crate::clock;
use crate::store::{NameKey, Origin};

const IDLE_LIMIT: Duration = Duration::from_secs(3600);

type Key = (u32, Place, OsString);

#[derive(Default)]
pub(super) struct ScratchFiles(Mutex<BTreeMap<Key, Arc<Draft>>>);

impl ScratchFiles {
    pub fn get(&self, uid: u32, place: Place, name: &OsStr) -> Option<Arc<Draft>> {
        self.0.lock().get(&(uid, place, name.to_owned())).cloned()
    }

    pub fn take(&self, uid: u32, place: Place, name: &OsStr) -> Option<Arc<Draft>> {
        self.0.lock().remove(&(uid, place, name.to_owned()))
    }

    /// Names `draft`, in place of any other.
    pub fn put(&self, place: Place, name: &OsStr, draft: Arc<Draft>) {
        let replaced = self.0.lock().insert((draft.uid, place, name.to_owned()), draft);
        replaced.inspect(|replaced| replaced.unname());
    }

    pub fn names(&self, uid: u32, place: Place) -> Vec<OsString> {
        let files = self.0.lock();
        let keys = files.range((uid, place, OsString::new())..).map(|(key, _)| key);
        keys.take_while(|key| (key.0, key.1) == (uid, place)).map(|key| key.2.clone()).collect()
    }

    pub fn expire(&self) {
        let now = clock::now();
        self.remove_if(|draft| {
            let face = draft.face();
            face.handles == 0
                && now.duration_since(face.touched).is_ok_and(|idle| idle >= IDLE_LIMIT)
        });
    }

    pub fn clear(&self) {
        self.remove_if(|_| true);
    }

    fn remove_if(&self, is_due: impl Fn(&Draft) -> bool) {
        let due: Vec<_> = self.0.lock().extract_if(.., |_, draft| is_due(draft)).collect();
        due.iter().for_each(|(_, draft)| draft.unname());
    }
}

impl Fs {
    /// Renames a scratch file: to another scratch name, to its digest, or to an action's key.
    pub(super) fn rename_scratch(
        &self,
        op: &Op,
        from: (Place, &OsStr),
        to: (Place, &OsStr),
    ) -> Answer<()> {
        op.needs(Pace::Disk)?;
        let draft = self.scratch.get(op.uid, from.0, from.1).ok_or(Errno::NOENT)?;
        // So that it does not expire in the middle of this.
        draft.touch(|_| {});
        match to.0.meaning(to.1) {
            Meaning::Nothing => return Err(Errno::INVAL.into()),
            Meaning::Scratch => {
                let draft = self.scratch.take(op.uid, from.0, from.1).ok_or(Errno::NOENT)?;
                self.scratch.put(to.0, to.1, draft);
                return Ok(());
            }
            Meaning::Object(digest) => {
                self.seal(&draft, &mut *draft.content(op)?, Some(digest), Origin::File, true)?;
            }
            Meaning::Action(key) => {
                let result =
                    self.seal(&draft, &mut *draft.content(op)?, None, Origin::ActionResult, false)?;
                let (target, condition) = (result.digest.into(), Condition::None);
                let write = NameWrite { key: NameKey::Action(key), target, ttl: None, condition };
                self.cache.write_name(&write, self.cache.caller(op.uid), &())?;
            }
        };
        // The kernel moves its entry for the draft to the new name. That entry has no time to live,
        // so the next lookup finds the object instead.
        self.scratch.take(op.uid, from.0, from.1);
        draft.unname();
        Ok(())
    }
}
