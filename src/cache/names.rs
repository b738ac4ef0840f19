//! Changing names: who may, and on what condition.

use std::sync::Arc;
use std::time::Duration;

use derive_new::new;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::Caller;
use super::catalog::Catalog;
use super::resolve::Resolver;
use super::room::Room;
use super::upstream::Upstream;
use crate::digest::Digest;
use crate::error::{Error, ErrorKind, Result, err};
use crate::id::Id;
use crate::namespace::{Format, NameKey, action_result};
use crate::progress::Progress;
use crate::remote::Key;
use crate::store::{Label, NameVersion, Names, Objects, Publisher, Record, RemoteItem};
use crate::wait::{Budget, Wait};
use crate::{clock, handover, seam};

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

#[derive(new)]
#[new(visibility = "pub(super)")]
pub(crate) struct NameEditor {
    names: Arc<Names>,
    objects: Arc<Objects>,
    publisher: Arc<Publisher>,
    upstream: Arc<Upstream>,
    room: Arc<Room>,
    catalog: Arc<Catalog>,
    resolver: Arc<Resolver>,
    #[new(default)]
    large_content: Mutex<()>,
}

impl NameEditor {
    pub fn write(
        &self,
        budget: Budget,
        write: &NameWrite,
        caller: Caller,
        progress: &dyn Progress,
    ) -> Result<()> {
        let NameWrite { key, target, ttl, condition } = write;
        // The target of a name with content is here, or the name is absent.
        let is_link = key.namespace.content().is_none();
        let wait = if is_link { self.upstream.reach(budget) } else { budget.disk() }?.afresh();
        // From before the check that the target is here until the pin has taken over.
        let _hold = match key.namespace.protects {
            true => self.catalog.obtain(wait, *target, progress)?,
            false => self.catalog.hold_available(wait, *target)?,
        };
        seam::reach("target-held");
        if key.namespace.protects {
            self.publisher.sync_names_of(wait, *target)?;
        }
        if let Some(format) = key.namespace.content() {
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
            label: (!wait.route.is_none()).then(|| Label {
                key: String::new(),
                written: clock::now(),
                size: None,
                route: wait.route,
            }),
        };
        self.resolver.take_relayed(*wait, key)?;
        if *condition != Condition::None {
            self.resolver.resolve(*wait, key)?;
        }
        let mut prepared = None;
        loop {
            let (version, stored) = self.names.read_versioned(key)?;
            let stored = stored.filter(|stored| !stored.is_expired());
            let is_allowed = check_may_change(caller, key, stored.as_ref()).is_ok();
            let (version, current) = match condition {
                // Nothing depends on the old target, so a remote that is down does not matter.
                Condition::None if self.upstream.is_set() && is_allowed => (version, stored),
                _ => self.resolver.resolve_here(*wait, key)?,
            };
            check_condition(key, *condition, current.as_ref().map(|current| current.target))?;
            check_may_change(caller, key, current.as_ref())?;
            // A name stays its creator's when root changes it.
            let owner = current.as_ref().and_then(|current| current.owner).or(Some(caller.uid));
            if std::mem::replace(&mut record.owner, owner) != owner {
                prepared = None;
            }
            let ready = match &mut prepared {
                Some(ready) => ready,
                none => none.insert(
                    self.room
                        .with(*wait, 0, || self.names.prepare(wait, &record, caller.user()))?,
                ),
            };
            seam::reach("name-checked");
            handover::commit();
            // Expiry changes no version, and others may have seen the name absent by now.
            let is_current = || !current.as_ref().is_some_and(Record::is_expired);
            if self
                .room
                .with(*wait, 0, || self.names.swap(wait, key, version, Some(ready), is_current))?
            {
                return self.names.sync(wait, key);
            }
        }
    }

    /// The uploader checks too, but the one that drains the queue may be of an older release.
    fn check_content(&self, digest: Digest, format: &Format) -> Result<()> {
        let Some(copy) = self.objects.open(digest)?.filter(|copy| copy.meta.size <= format.longest)
        else {
            return Ok(());
        };
        // Many may be written at once, and each is read whole.
        let _memory = (copy.meta.size > action_result::MAX_REF).then(|| self.large_content.lock());
        action_result::check_is_no_ref(&copy.read(0, usize::MAX)?, ErrorKind::Denied)
    }

    /// Removes the name from this host. A remote keeps its copy.
    pub fn remove(&self, budget: Budget, key: &NameKey, caller: Caller) -> Result<()> {
        let wait = budget.disk()?.afresh();
        self.resolver.take_relayed(*wait, key)?;
        let remote = self.upstream.remote().filter(|_| key.namespace.travels);
        loop {
            let (version, current) = match &remote {
                Some(_) => self.names.read_versioned(key)?,
                None => self.resolver.resolve_here(*wait, key)?,
            };
            let exists = match (&current, &remote) {
                (Some(record), None) => !record.is_expired(),
                // An outage is no reason to keep a name that is here.
                (Some(record), Some(_)) => {
                    !record.is_expired()
                        && self.resolver.is_available(*wait, record.target).unwrap_or(true)
                }
                (None, Some(remote))
                    if self.upstream.is_worth_asking(RemoteItem::Name(key.hash())) =>
                {
                    remote.size(wait, Key::Name(key.hash()))?.is_some()
                }
                (None, _) => caller.is_privileged && self.names.is_damaged_pin(key)?,
            };
            if exists {
                check_may_change(caller, key, current.as_ref())?;
                if self.remove_version(wait, key, version)? {
                    return Ok(());
                }
            } else if self.names.version(key) == version {
                return Err(no_such(key));
            }
        }
    }

    /// False if the name has changed since `version`.
    fn remove_version(&self, wait: Wait, key: &NameKey, version: NameVersion) -> Result<bool> {
        handover::commit();
        let note_removal = || {
            if key.namespace.travels {
                self.upstream.note_absence(RemoteItem::Name(key.hash()));
            }
            true
        };
        Ok(self.names.swap(wait, key, version, None, note_removal)?
            && self.names.sync(wait, key).map(|()| true)?)
    }

    /// Gives `to` the value of `from`, and then removes `from`. Each step is atomic for its name.
    pub fn rename(
        &self,
        budget: Budget,
        from: &NameKey,
        to: NameKey,
        condition: Condition,
        caller: Caller,
    ) -> Result<()> {
        let wait = self.upstream.reach(budget)?;
        let moved = self.resolver.resolve_here(*wait, from)?.1.ok_or_else(|| no_such(from))?;
        check_may_change(caller, from, Some(&moved))?;
        if *from == to {
            return Ok(());
        }
        let ttl = moved.expires.map(|at| at.duration_since(clock::now()).unwrap_or_default());
        let write = NameWrite { key: to, target: moved.target, ttl, condition };
        self.write(*wait, &write, caller, &())?;
        loop {
            // Any other value was written after the move, and stays.
            let (version, current) = self.names.read_versioned(from)?;
            let is_same =
                current.is_some_and(|now| Record { synced: moved.synced, ..now } == moved);
            if !is_same || self.remove_version(wait, from, version)? {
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

fn check_may_change(caller: Caller, key: &NameKey, current: Option<&Record>) -> Result<()> {
    match current.and_then(|record| record.owner) {
        Some(owner) if key.namespace.is_owned && owner != caller.uid && !caller.is_privileged => {
            Err(err!(Denied, "the {key} belongs to uid {owner}; choose another name"))
        }
        _ => Ok(()),
    }
}
