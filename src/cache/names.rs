//! What names mean: when one exists, who may change it, and on what
//! condition.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Cache;
use super::fetch::Asker;
use super::reading::missing;
use super::trees::is_present;
use crate::digest::Digest;
use crate::error::{Error, ErrorKind, Result, err};
use crate::id::Id;
use crate::namespace::{Format, NameKey, action_result};
use crate::progress::Progress;
use crate::remote::Key;
use crate::store::{Hold, NameVersion, Record, RemoteItem};
use crate::{clock, seam};

/// On whose behalf a name is changed.
#[derive(Clone, Copy)]
pub(crate) struct Caller {
    pub uid: u32,
    /// Root or the store's owner.
    pub is_privileged: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Condition {
    None,
    Absent,
    Is(Id),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct NameWrite {
    pub key: NameKey,
    pub target: Id,
    pub ttl: Option<Duration>,
    pub condition: Condition,
}

impl Caller {
    fn check_may_change(self, key: &NameKey, current: Option<&Record>) -> Result<()> {
        match current.and_then(|record| record.owner) {
            Some(owner) if key.namespace.is_owned && owner != self.uid && !self.is_privileged => {
                Err(err!(Denied, "the {key} belongs to uid {owner}; choose another name"))
            }
            _ => Ok(()),
        }
    }
}

impl Cache {
    pub(crate) fn caller(&self, uid: u32) -> Caller {
        Caller { uid, is_privileged: uid == 0 || uid == self.store.root.owner().0 }
    }

    /// Whoever runs this process. Having opened the store, they could change it by hand.
    pub(crate) fn own_caller(&self) -> Caller {
        Caller { uid: rustix::process::geteuid().as_raw(), is_privileged: true }
    }

    /// The name's record, if the name exists: here, or else on the remote.
    pub(crate) fn resolve(&self, key: &NameKey, asker: Asker) -> Result<Option<Record>> {
        let (version, mut record) = self.resolve_here(key, asker)?;
        if record.is_none() {
            seam::reach("name-missed");
            if self.would_load(key)? {
                self.load(key, asker)?;
            }
            // By this load, or by another's that made this one needless.
            if self.store.names.version(key) != version {
                record = self.resolve_here(key, asker)?.1;
            }
        }
        if let Some(record) = &record {
            self.refresh_if_due(key, record);
        }
        Ok(record)
    }

    /// The record, if it plainly exists. `None` means that only [`Self::resolve`] can tell.
    pub(crate) fn resolve_quickly(&self, key: &NameKey) -> Result<Option<Record>> {
        let Some(record) = self.store.names.read(key)?.filter(|record| !record.is_expired()) else {
            return Ok(None);
        };
        let is_live = match record.target {
            _ if key.namespace.protects => true,
            Id::Object(digest) => self.size_at_a_glance(digest)?.is_some(),
            Id::Tree(root) => self.is_tree_known(root),
        };
        self.refresh_if_due(key, &record);
        Ok(is_live.then_some(record))
    }

    /// The size of a local object. An empty file in its place is left for one who may wait for the
    /// locks that quarantine takes.
    pub(crate) fn size_at_a_glance(&self, digest: Digest) -> Result<Option<u64>> {
        if digest == Digest::EMPTY {
            return Ok(Some(0));
        }
        Ok(self.store.objects.stat(digest)?.map(|meta| meta.size).filter(|&size| size > 0))
    }

    /// The record, for a listing. That asks no remote and fails for no entry, so it shows a name
    /// unless its target is known to be gone.
    pub(crate) fn resolve_listed(&self, key: &NameKey) -> Option<Record> {
        let stored = self.store.names.read(key).inspect_err(|error| log::warn!("{error}"));
        let record = stored.ok()?.filter(|record| !record.is_expired())?;
        self.refresh_if_due(key, &record);
        let target = record.target.digest();
        let found = match key {
            _ if key.namespace.protects => return Some(record),
            _ if self.may_lead_to_remote(key) => {
                let is_gone = self.store.remote_state.is_noted_absent(RemoteItem::Object(target))
                    && matches!(self.size_at_a_glance(target), Ok(None));
                return (!is_gone).then_some(record);
            }
            _ => self.resolve_here(key, Asker::Reader),
        };
        let found = found.inspect_err(|error| log::warn!("cannot check the {key}: {error}"));
        found.map_or(Some(record), |(_, record)| record)
    }

    /// As [`Self::resolve`], without loading. Also gives the version that the answer holds for.
    pub(crate) fn resolve_here(
        &self,
        key: &NameKey,
        asker: Asker,
    ) -> Result<(NameVersion, Option<Record>)> {
        loop {
            let (version, record) = self.store.names.read_versioned(key)?;
            let Some(record) = record.filter(|record| !record.is_expired()) else {
                return Ok((version, None));
            };
            let is_live = match key.namespace.content {
                _ if key.namespace.protects => true,
                None => self.is_available(record.target, asker)?,
                Some(_) => self.store.objects.size(record.target.digest())?.is_some(),
            };
            if is_live {
                return Ok((version, Some(record)));
            }
            if !self.may_lead_to_remote(key) {
                // Seen absent, it must not come back with its target.
                self.store.names.discard(key, version, "its target was gone before its turn")?;
            } else if self.store.names.read(key)?.is_none_or(|now| now.target == record.target) {
                // A remote may get the target yet, so only then is a ref without one kept.
                return Ok((version, None));
            }
        }
    }

    fn may_lead_to_remote(&self, key: &NameKey) -> bool {
        key.namespace.content.is_none() && self.has_remote()
    }

    fn is_available(&self, target: Id, asker: Asker) -> Result<bool> {
        // `ls -l` looks up one ref after another, and must not sit through the retries for each.
        if asker == Asker::Reader
            && let Some(cause) = self.remote().and_then(|remote| remote.outage())
            && self.would_ask(RemoteItem::Object(target.digest()), asker)
            && self.store.objects.size(target.digest())?.is_none()
        {
            return match target {
                // Whoever follows the link meets the outage in `trees/`.
                Id::Tree(_) => Ok(true),
                // In `by-digest/` it would pass for a miss.
                Id::Object(_) => {
                    Err(err!(Unavailable, "{target} is not here, and the remote is down: {cause}"))
                }
            };
        }
        match target {
            Id::Object(digest) => Ok(self.size(digest, asker)?.is_some()),
            Id::Tree(root) => match is_present(self.require_tree(root, asker)) {
                Err(error) if asker == Asker::Reader && error.kind() == ErrorKind::Unavailable => {
                    Ok(true)
                }
                present => present,
            },
        }
    }

    /// Holds `id`, with all of it here. That counts as a use.
    pub(crate) fn obtain(&self, id: Id, progress: &dyn Progress) -> Result<Hold> {
        match id {
            Id::Tree(root) => self.obtain_tree(root, progress).inspect(|_| self.use_tree(root)),
            Id::Object(digest) => {
                let hold = self.store.locks.hold_object(digest)?;
                if self.store.objects.size(digest)?.is_none() {
                    self.fetch(digest, None)?;
                    self.store.objects.size(digest)?.ok_or_else(|| missing(id))?;
                }
                self.store.uses.record(digest);
                Ok(hold)
            }
        }
    }

    /// Holds what a ref is about to point at, which may stay on the remote.
    fn hold_available(&self, target: Id) -> Result<Hold> {
        match target {
            Id::Tree(root) => {
                let hold = self.hold_tree(root)?;
                self.require_tree(root, Asker::Command).map(|()| hold)
            }
            Id::Object(digest) => {
                let hold = self.store.locks.hold_object(digest)?;
                self.size(digest, Asker::Command)?.map(|_| hold).ok_or_else(|| missing(target))
            }
        }
    }

    pub(crate) fn write_name(
        &self,
        write: &NameWrite,
        caller: Caller,
        progress: &dyn Progress,
    ) -> Result<()> {
        let NameWrite { key, target, ttl, condition } = write;
        // From before the check that the target is here until the pin has taken over.
        let _hold = match key.namespace.protects {
            true => self.obtain(*target, progress)?,
            false => self.hold_available(*target)?,
        };
        seam::reach("target-held");
        if key.namespace.protects {
            self.store.publisher.sync_names_of(*target)?;
        }
        if let Some(format) = &key.namespace.content {
            self.check_content(target.digest(), format).map_err(|error| error.about(key))?;
        }
        let expires = ttl.map(|ttl| {
            clock::now().checked_add(ttl).ok_or_else(|| err!(Invalid, "the time is too long"))
        });
        let mut record = Record {
            target: *target,
            owner: Some(caller.uid),
            expires: expires.transpose()?,
            synced: None,
        };
        if *condition != Condition::None {
            self.resolve(key, Asker::Command)?;
        }
        let mut prepared = None;
        loop {
            let (version, stored) = self.store.names.read_versioned(key)?;
            let stored = stored.filter(|stored| !stored.is_expired());
            let is_allowed = caller.check_may_change(key, stored.as_ref()).is_ok();
            let (version, current) = match condition {
                // Nothing depends on the old target, so a remote that is down does not matter.
                Condition::None if self.has_remote() && is_allowed => (version, stored),
                _ => self.resolve_here(key, Asker::Command)?,
            };
            check_condition(key, *condition, current.as_ref().map(|current| current.target))?;
            caller.check_may_change(key, current.as_ref())?;
            // A name stays its creator's when root changes it.
            let owner = current.as_ref().and_then(|current| current.owner).or(Some(caller.uid));
            if std::mem::replace(&mut record.owner, owner) != owner {
                prepared = None;
            }
            let ready = match &mut prepared {
                Some(ready) => ready,
                none => none.insert(self.with_room(0, || self.store.names.prepare(&record))?),
            };
            seam::reach("name-checked");
            // Expiry changes no version, and others may have seen the name absent by now.
            let is_current = || !current.as_ref().is_some_and(Record::is_expired);
            if self.with_room(0, || self.store.names.swap(key, version, Some(ready), is_current))? {
                return self.store.names.sync(key);
            }
        }
    }

    /// The uploader checks too, but the one that drains the queue may be of an older release.
    fn check_content(&self, digest: Digest, format: &Format) -> Result<()> {
        let Some(copy) =
            self.store.objects.open(digest)?.filter(|copy| copy.meta.size <= format.longest)
        else {
            return Ok(());
        };
        action_result::check_is_no_ref(&copy.read(0, usize::MAX)?, ErrorKind::Denied)
    }

    /// Removes the name from this host. A remote keeps its copy.
    pub(crate) fn remove_name(&self, key: &NameKey, caller: Caller) -> Result<()> {
        let remote = self.remote().filter(|_| key.namespace.travels);
        loop {
            let (version, current) = match &remote {
                Some(_) => self.store.names.read_versioned(key)?,
                None => self.resolve_here(key, Asker::Command)?,
            };
            let exists = match (&current, &remote) {
                (Some(record), None) => !record.is_expired(),
                // An outage is no reason to keep a name that is here.
                (Some(record), Some(_)) => {
                    !record.is_expired()
                        && self.is_available(record.target, Asker::Command).unwrap_or(true)
                }
                (None, Some(remote))
                    if !self.store.remote_state.is_noted_absent(RemoteItem::Name(key.hash())) =>
                {
                    remote.size(Key::Name(key.hash()), Asker::Command.patience())?.is_some()
                }
                (None, _) => caller.is_privileged && self.store.names.is_damaged_pin(key)?,
            };
            if exists {
                caller.check_may_change(key, current.as_ref())?;
                if self.remove_version(key, version)? {
                    return Ok(());
                }
            } else if self.store.names.version(key) == version {
                return Err(no_such(key));
            }
        }
    }

    /// False if the name has changed since `version`.
    fn remove_version(&self, key: &NameKey, version: NameVersion) -> Result<bool> {
        let note_removal = || {
            if self.has_remote() && key.namespace.travels {
                self.store.remote_state.note_absence(RemoteItem::Name(key.hash()));
            }
            true
        };
        Ok(self.store.names.swap(key, version, None, note_removal)?
            && self.store.names.sync(key).map(|()| true)?)
    }

    /// Gives `to` the value of `from`, and then removes `from`. Each step is atomic for its name.
    pub(crate) fn move_name(
        &self,
        from: &NameKey,
        to: NameKey,
        condition: Condition,
        caller: Caller,
    ) -> Result<()> {
        let moved = self.resolve_here(from, Asker::Reader)?.1.ok_or_else(|| no_such(from))?;
        caller.check_may_change(from, Some(&moved))?;
        if *from == to {
            return Ok(());
        }
        let ttl = moved.expires.map(|at| at.duration_since(clock::now()).unwrap_or_default());
        let write = NameWrite { key: to, target: moved.target, ttl, condition };
        self.write_name(&write, caller, &())?;
        loop {
            // Any other value was written after the move, and stays.
            let (version, current) = self.store.names.read_versioned(from)?;
            let is_same =
                current.is_some_and(|now| Record { synced: moved.synced, ..now } == moved);
            if !is_same || self.remove_version(from, version)? {
                return Ok(());
            }
        }
    }
}

fn no_such(key: &NameKey) -> Error {
    err!(Missing, "there is no {key}")
}

fn check_condition(key: &NameKey, condition: Condition, current: Option<Id>) -> Result<()> {
    match (condition, current) {
        (Condition::None, _) | (Condition::Absent, None) => Ok(()),
        (Condition::Is(expected), Some(current)) if expected.digest() == current.digest() => Ok(()),
        (Condition::Is(expected), None) => {
            Err(err!(Conflict, "the {key} is absent, not {expected}"))
        }
        (Condition::Is(expected), Some(current)) => {
            Err(err!(Conflict, "the {key} is {current}, not {expected}"))
        }
        (Condition::Absent, Some(current)) => {
            Err(err!(Conflict, "the {key} exists, and is {current}"))
        }
    }
}
