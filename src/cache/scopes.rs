//! Names that live in scopes: finding the nearest, and removing one or many for the whole fleet.

use std::time::SystemTime;

use super::names::FRESH_FOR;
use super::names::unless_brief;
use super::upstream::Direction;
use super::{Cache, Principal};
use crate::digest::Digest;
use crate::error::{ErrorKind, Result, err};
use crate::names::action_result::Link;
use crate::names::{NameKey, NameKind, Purges, SaveKey, Scope, Space, ToolKey};
use crate::policy::{Asks, Policy};
use crate::store::{Record, RemoteItem, Role, Update};
use crate::{clock, handover, parallel, wait};

/// The name of a key as `key ls` shows it.
pub(super) fn name_in(space: &Space, key: &str) -> Result<NameKey> {
    Ok(match (space.as_str(), Digest::from_hex(key)) {
        (Space::SAVES, _) => key.parse::<SaveKey>()?.name(),
        (Space::ACTIONS, Some(hash)) => NameKind::Action.at(hash),
        (space, _) => ToolKey::new(space, key)?.name(),
    })
}

impl Cache {
    /// What `take` makes of the first of `keys` that is of use. They are one name in a scope and in those above it. What this
    /// host has comes first, and `loading` is the policy for the rest. A removal hides what is above it.
    pub(super) fn find_nearest<T>(
        &self,
        (policy, loading): (Policy, Policy),
        keys: &[NameKey],
        take: impl Fn(Policy, Record) -> Result<Option<T>>,
    ) -> Result<Option<(NameKey, T)>> {
        let try_one = |policy, key: &NameKey, record: Record, last_use| {
            if record.scope != key.scope {
                return Ok(None);
            }
            self.load_purges(loading.briefly(), &key.scope)?;
            let found =
                if self.store.is_live(key.kind, &record)? { take(policy, record)? } else { None };
            Result::Ok(
                found
                    .inspect(|_| self.store.record_name_use(key, last_use))
                    .map(|found| (key.clone(), found)),
            )
        };
        for (nearer, key) in keys.iter().enumerate() {
            let Some((record, last_use)) = self.store.read_name_with_use(key)? else { continue };
            if record.is_removed {
                break;
            }
            self.refresh_later(key, &record);
            if let found @ Some(_) = try_one(Policy::LOCAL, key, record, Some(last_use))? {
                // Another host may have removed it for a nearer scope.
                keys[..nearer]
                    .iter()
                    .filter(|_| self.has_remote())
                    .for_each(|key| self.load_later(key));
                return Ok(found);
            }
        }
        let asks =
            keys.iter().filter(|key| self.would_ask(loading, RemoteItem::Name(key.hash))).count();
        let _blocking = (asks > 1).then(|| wait::remote(loading)).transpose()?;
        let get = |key| self.get_name(loading, key);
        let records = if asks > 1 {
            parallel::map(asks, keys, get)?
        } else {
            keys.iter().map(get).collect::<Result<_>>()?
        };
        for (key, record) in keys.iter().zip(records) {
            let found = match record {
                Some(record) => try_one(policy, key, record, None)?,
                // That miss may have been a removal, which a write may have replaced since.
                None => match self.store.read_name(key)? {
                    Some(record) if record.is_removed => break,
                    Some(record) => try_one(Policy::LOCAL, key, record, None)?,
                    None => None,
                },
            };
            if found.is_some() {
                return Ok(found);
            }
        }
        Ok(None)
    }

    pub(super) fn is_removed(&self, key: &NameKey) -> Result<bool> {
        Ok(self.store.read_name(key)?.is_some_and(|record| record.is_removed))
    }

    pub(super) fn are_purges_due(&self, policy: Policy, scope: &Scope) -> bool {
        policy.asks != Asks::Never
            && self.has_remote()
            && !self
                .store
                .is_noted_within(RemoteItem::Name(NameKey::purges_of(scope).hash), FRESH_FOR)
    }

    /// Adds the remote's purges of `scope` to those here, at most once a minute.
    pub(super) fn load_purges(&self, policy: Policy, scope: &Scope) -> Result<()> {
        if !self.are_purges_due(policy, scope) || policy.is_brief && self.outage().is_some() {
            return Ok(());
        }
        let (_blocking, key) = (wait::remote(policy)?, NameKey::purges_of(scope));
        let item = RemoteItem::Name(key.hash);
        let load = || {
            if let Some((Link::Purges(theirs), _)) = self.remote_link(policy, (&key).into())? {
                self.merge_purges(&key, &theirs, Some(clock::now()))?;
            }
            self.store.note_absence(item);
            Ok(())
        };
        unless_brief(
            policy,
            self.transfer_once(
                policy,
                (Direction::Down, item),
                || Ok(!self.are_purges_due(policy, scope)),
                load,
            ),
        )
    }

    /// With `synced`, `more` is what the remote has. If that lacks a purge which was made here, it goes up again.
    pub(super) fn merge_purges(
        &self,
        key: &NameKey,
        more: &Purges,
        synced: Option<SystemTime>,
    ) -> Result<()> {
        let merge = |old: Option<Record>| {
            let (now, mut new) = (
                clock::now(),
                old.clone().unwrap_or_else(|| Record::new(key, Digest::EMPTY.into())),
            );
            new.purges = new.purges.merged(more, now);
            let is_news = new.purges != Purges::default().merged(more, now);
            new.written = if synced.is_none() { now } else { new.written };
            new.owner = new.owner.or(synced.is_none().then_some(self.store.root.owner().0));
            new.synced = synced.filter(|_| !(is_news && new.owner.is_some()));
            let is_same = |old: Record| {
                old.purges == new.purges && old.synced.is_some() == new.synced.is_some()
            };
            Ok(if old.is_some_and(is_same) { Update::Keep } else { Update::Set(new) })
        };
        self.update_name(key, None, merge).map(drop)
    }

    /// Ends all that any host has written so far under `prefix`, in the principal's scope alone. Gives the name to upload.
    pub(super) fn purge(
        &self,
        principal: &Principal,
        space: &Space,
        prefix: &str,
    ) -> Result<NameKey> {
        principal.check_may_write(Role::Job)?;
        if prefix.len() > ToolKey::MAX_PATH || prefix.contains(char::is_control) {
            return Err(err!(Invalid, "no key begins with {:?}", format!("{prefix:.80}")));
        }
        let (key, mut purges) = (NameKey::purges_of(&principal.scope), Purges::default());
        purges.add(&format!("{}/{prefix}", space.as_str()), clock::now());
        handover::commit();
        self.merge_purges(&key, &purges, None).map(|()| key)
    }

    /// Removes a key of any space from the principal's scope: on every host, or if `is_local` only this host's copy.
    /// Gives the names to upload.
    pub(super) fn remove_in_space(
        &self,
        principal: &Principal,
        space: &Space,
        key: &str,
        is_local: bool,
    ) -> Result<Vec<NameKey>> {
        let name = name_in(space, key)?;
        let role = if name.kind == NameKind::Save { Role::Job } else { Role::Tool };
        let (keys, mut had_own) = (name.seen_from(&principal.scope), false);
        for key in keys.iter().filter(|_| role == Role::Job && !principal.caller.is_privileged) {
            had_own |= self.remove_key(&key.clone().private_to(principal.caller.user()))?;
        }
        let may_write = principal.check_may_write(role);
        let is_there = match is_local {
            _ if had_own && may_write.is_err() => return Ok(Vec::new()),
            true => self.store.live_name(&keys[0])?.is_some(),
            false => self.exists_anywhere(&keys)?,
        };
        if !is_there {
            let place = if is_local { " on this host" } else { "" };
            let missing = || {
                err!(
                    Missing,
                    "there is no key {key:?} in {}{place} for the scope \"{}\"",
                    space.as_str(),
                    principal.scope
                )
            };
            return had_own.then(Vec::new).ok_or_else(missing);
        }
        may_write?;
        handover::commit();
        if is_local {
            return self.remove_key(&keys[0]).map(|_| Vec::new());
        }
        let removal = principal.record(&keys[0], Digest::EMPTY.into()).into_removal();
        self.update_name(&keys[0], principal.caller.user(), |old| {
            Ok(removal.clone().over(old.as_ref()))
        })?;
        Ok(keys[..1].to_vec())
    }

    /// In an outage, it may.
    fn exists_anywhere(&self, keys: &[NameKey]) -> Result<bool> {
        let load = |key| self.load_name(Policy::COMMAND, key, std::time::Duration::ZERO);
        match parallel::for_each(keys.len(), keys, load) {
            Err(error) if error.kind() == ErrorKind::Unavailable => return Ok(true),
            loaded => loaded?,
        }
        for key in keys {
            if self.is_removed(key)? {
                break;
            }
            if self.store.live_name(key)?.is_some() {
                return Ok(true);
            }
        }
        Ok(false)
    }
}
