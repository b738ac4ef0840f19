//! Changing a name: who may, and on what condition.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::names::FRESH_FOR;
use super::{Cache, Caller, JobContext};
use crate::digest::Digest;
use crate::error::{Error, ErrorKind, Result, err};
use crate::id::Id;
use crate::names::{NameKey, NameKind, Stamp};
use crate::policy::Policy;
use crate::progress::Progress;
use crate::route::Route;
use crate::store::{Actor, LONG_AGO, Record, RemoteItem, Update};
use crate::{clock, failpoint, handover, wait};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Condition {
    None,
    Absent,
    Is(Id),
}

pub(crate) struct NameWrite {
    pub key: NameKey,
    pub target: Id,
    pub ttl: Option<Duration>,
    pub condition: Condition,
    /// The tree that the target was found in.
    pub within: Option<Digest>,
    /// The job that writes it; or for a write that another host has sent, its stamp.
    pub job: JobContext,
    pub stamp: Option<Stamp>,
}

impl NameWrite {
    pub fn new(key: NameKey, target: Id) -> Self {
        Self {
            key,
            target,
            ttl: None,
            condition: Condition::None,
            within: None,
            job: JobContext::default(),
            stamp: None,
        }
    }
}

impl Cache {
    /// As [`crate::store::Store::update_name`], and evicts if there is no space.
    pub(super) fn update_name(
        &self,
        key: &NameKey,
        actor: impl Into<Actor>,
        mut decide: impl FnMut(Option<Record>) -> Result<Update>,
    ) -> Result<bool> {
        let _blocking = wait::disk()?;
        // Evicting again would not help `decide`, so its errors go past.
        let (actor, mut failure) = (actor.into(), None);
        let mut decide = |old| {
            decide(old).or_else(|error| {
                failure = Some(error);
                Ok(Update::Keep)
            })
        };
        let is_changed =
            self.with_space(0, || self.store.update_name(key, actor.clone(), &mut decide))?;
        failure.map_or(Ok(is_changed), Err)
    }

    /// Sets a pin, a ref or an action.
    pub(crate) fn set_name(
        &self,
        policy: Policy,
        write: &NameWrite,
        caller: Caller,
        progress: &dyn Progress,
    ) -> Result<()> {
        let (&NameWrite { ref key, target, ttl, condition, within, .. }, policy) =
            (write, policy.afresh());
        let _blocking = if key.kind == NameKind::Action {
            wait::disk()
        } else {
            self.wait_for_remote_or_disk(policy)
        }?;
        // From before the check that the target is here until the pin or the queue has taken over.
        let _hold = match key.kind {
            NameKind::Pin => self.obtain(policy, target, progress)?,
            _ => self.hold_available(policy, target)?,
        };
        failpoint::reach("target-held");
        match key.kind {
            NameKind::Pin => self.store.sync_names_of(target)?,
            NameKind::Action => {
                self.check_result(target.digest()).map_err(|error| error.about(key))?
            }
            _ => {}
        }
        let expires = ttl.map(|ttl| {
            clock::now().checked_add(ttl).ok_or_else(|| err!(Invalid, "the time is too long"))
        });
        let mut record = Record {
            expires: expires.transpose()?,
            route: policy.route,
            job: write.job.clean_label(),
            ..Record::new(key, target)
        };
        if policy.route != Route::NONE {
            // It may have waited in its host's queue since before a purge.
            record =
                Record { is_untimed: write.stamp.is_none(), ..record.relayed(write.stamp.clone()) };
        } else {
            record.owner = Some(caller.uid);
        }
        if key.kind == NameKind::Ref && !caller.is_trusted {
            // It stays on this host, and gives way to the remote's at any use.
            (record.is_private, record.synced) = (true, Some(LONG_AGO));
            self.load_name(policy.briefly(), key, FRESH_FOR)?;
        }
        // A pin's file has its name.
        record.key.retain(|_| key.kind != NameKind::Pin);
        if within.is_some() {
            (record.within, record.size) =
                (within, self.store.object_size(target.digest())?.unwrap_or(0));
        }
        match condition {
            Condition::None => {}
            Condition::Absent => drop(self.get_name(policy, key)?),
            // Another host may have changed it a moment ago.
            Condition::Is(_) => drop(self.get_fresh_name(policy, key, Duration::ZERO)?),
        }
        self.update_name(key, write.job.actor(caller), |stored| {
            let update = record.clone().over(stored.as_ref());
            if record.is_private
                && stored.as_ref().is_some_and(|it| it.is_removed && it.synced.is_none())
            {
                return Err(err!(
                    Denied,
                    "the {key} was removed for all hosts; choose another name"
                ));
            }
            let stored = stored.filter(|stored| !stored.is_expired() && !stored.is_removed);
            // Where nothing depends on the old target, a remote that is down does not matter.
            let is_free = condition == Condition::None
                && check_may_change(caller, key, stored.as_ref()).is_ok();
            let current =
                if is_free && self.has_remote() { stored } else { self.local_name(policy, key)? };
            let gives_way = |it: &&Record| {
                it.is_private && caller.is_privileged && condition == Condition::Absent
            };
            check_condition(
                key,
                condition,
                current.as_ref().filter(|it| !gives_way(it)).map(|it| it.target),
            )?;
            check_may_change(caller, key, current.as_ref())?;
            failpoint::reach("name-checked");
            handover::commit();
            if key.kind == NameKind::Ref && !record.is_private {
                self.keep_until_uploaded(target, caller)?;
            }
            Ok(update)
        })?;
        Ok(())
    }

    /// Removes a ref from every host. That is a write, unless the caller's refs stay on this host.
    pub(super) fn remove_ref_everywhere(
        &self,
        key: &NameKey,
        caller: Caller,
        job: &JobContext,
    ) -> Result<()> {
        let is_unknown = match self.load_name(Policy::COMMAND, key, Duration::ZERO) {
            Err(error) if error.kind() == ErrorKind::Unavailable => true,
            loaded => loaded.map(|()| false)?,
        };
        let removal = Record {
            owner: Some(caller.uid),
            job: job.clean_label(),
            ..Record::new(key, Digest::EMPTY.into())
        }
        .into_removal();
        let remove = |stored: Option<Record>| {
            let current = match self.has_remote() {
                true => stored.clone().filter(|it| !it.is_removed && !it.is_expired()),
                false => self.local_name(Policy::LOCAL, key)?,
            };
            if current.is_none() && !(is_unknown && caller.is_trusted) {
                return Ok(Update::Keep);
            }
            check_may_change(caller, key, current.as_ref())?;
            handover::commit();
            Ok(if caller.is_trusted {
                removal.clone().over(stored.as_ref())
            } else {
                Update::Remove
            })
        };
        loop {
            let version = self.store.name_version(key);
            let is_removed = self.update_name(key, job.actor(caller), remove)?;
            if is_removed || self.store.name_version(key) == version {
                return if is_removed { Ok(()) } else { Err(no_such(key)) };
            }
        }
    }

    /// Removes a pin, a ref or an action from this host. A remote keeps its copy.
    pub(crate) fn remove_name(
        &self,
        policy: Policy,
        key: &NameKey,
        caller: Caller,
        job: &JobContext,
    ) -> Result<()> {
        let (policy, item) = (policy.afresh(), RemoteItem::Name(key.hash));
        let remote = self.remote().filter(|_| key.kind != NameKind::Pin);
        let exists = |stored: &Option<Record>| match (stored, &remote) {
            (Some(it), _) if it.is_removed => Ok(false),
            (Some(_), None) => Ok(self.local_name(policy, key)?.is_some()),
            // An outage is no reason to keep a name that is here.
            (Some(it), Some(_)) => {
                Ok(!it.is_expired() && self.has_target(policy, it.target).unwrap_or(true))
            }
            (None, Some(remote)) if !self.store.is_noted_absent(item) => {
                Ok(remote.size(policy, key.into())?.is_some())
            }
            (None, _) => Result::Ok(caller.is_privileged && self.store.is_damaged_pin(key)?),
        };
        loop {
            let version = self.store.name_version(key);
            let is_removed = self.update_name(key, job.actor(caller), |stored| {
                if !exists(&stored)? {
                    return Ok(Update::Keep);
                }
                check_may_change(caller, key, stored.as_ref())?;
                handover::commit();
                Ok(Update::Remove)
            })?;
            if is_removed || self.store.name_version(key) == version {
                return if is_removed { Ok(()) } else { Err(no_such(key)) };
            }
        }
    }

    /// Removes a save's or a tool's key from this host, and says whether it was here.
    pub(crate) fn remove_key(&self, key: &NameKey) -> Result<bool> {
        let mut was_here = false;
        self.update_name(key, None, |old| {
            was_here = old.as_ref().map_or(Ok(false), |old| self.store.is_live(key.kind, old))?;
            Ok(if old.is_some_and(|old| old.is_removed) { Update::Keep } else { Update::Remove })
        })?;
        Ok(was_here)
    }

    /// Gives `to` the value of `from`, and then removes `from`. Each step is atomic for its name.
    pub(crate) fn rename_name(
        &self,
        from: &NameKey,
        to: NameKey,
        condition: Condition,
        caller: Caller,
    ) -> Result<()> {
        let _blocking = self.wait_for_remote_or_disk(Policy::MOUNT)?;
        let moved = self.local_name(Policy::MOUNT, from)?.ok_or_else(|| no_such(from))?;
        check_may_change(caller, from, Some(&moved))?;
        if *from == to {
            return Ok(());
        }
        let ttl = moved.expires.map(|at| at.duration_since(clock::now()).unwrap_or_default());
        self.set_name(
            Policy::MOUNT,
            &NameWrite { ttl, condition, within: moved.within, ..NameWrite::new(to, moved.target) },
            caller,
            &(),
        )?;
        // Any other value was written after the move, and stays.
        let is_same = |now: Record| Record { synced: moved.synced, ..now } == moved;
        self.update_name(from, caller.user(), |now| {
            Ok(if now.is_some_and(is_same) { Update::Remove } else { Update::Keep })
        })?;
        Ok(())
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

/// Bazel's users trust each other's results, and overwrite them.
fn check_may_change(caller: Caller, key: &NameKey, current: Option<&Record>) -> Result<()> {
    match current.map(|record| record.owner) {
        _ if key.kind == NameKind::Action || caller.is_privileged => Ok(()),
        Some(Some(owner)) if owner != caller.uid => {
            Err(err!(Denied, "the {key} belongs to uid {owner}; choose another name"))
        }
        Some(None) if !caller.is_trusted => {
            Err(err!(Denied, "the {key} has come from another host; choose another name"))
        }
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_condition_compares_digests_and_not_their_kinds() {
        let (key, [one, other]) =
            (NameKind::Ref.at(Digest::EMPTY), ["one", "other"].map(Digest::of));
        let holds = |condition| {
            [None, Some(Id::Tree(one)), Some(other.into())]
                .map(|now| check_condition(&key, condition, now).is_ok())
        };
        assert_eq!(holds(Condition::None), [true; 3]);
        assert_eq!(holds(Condition::Absent), [true, false, false]);
        assert_eq!(holds(Condition::Is(one.into())), [false, true, false]);
    }

    #[test]
    fn a_name_is_changed_by_its_maker_the_stores_owner_and_root_and_an_action_by_anyone() {
        let allowed = |kind: NameKind| {
            let key = kind.at(Digest::EMPTY);
            let record = Record { owner: Some(1000), ..Record::new(&key, Digest::EMPTY.into()) };
            [1000, 500, 0, 1001].map(|uid| {
                check_may_change(Caller::visitor(uid, 500, false, || false), &key, Some(&record))
                    .is_ok()
            })
        };
        assert_eq!(
            [allowed(NameKind::Ref), allowed(NameKind::Pin)],
            [[true, true, true, false]; 2]
        );
        assert_eq!(allowed(NameKind::Action), [true; 4]);
    }
}
