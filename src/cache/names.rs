//! Names of every kind: reading one, and loading it from the remote.

use std::time::Duration;

use super::objects::is_present;
use super::upstream::Direction;
use super::{Cache, Caller, Hold};
use crate::digest::Digest;
use crate::error::{ErrorKind, Result, err};
use crate::id::Id;
use crate::names::action_result::{self, Link, MAX_REF, MAX_RESULT};
use crate::names::{NameKey, NameKind, Stamp};
use crate::policy::{Asks, Policy};
use crate::remote::Key;
use crate::store::{Area, LONG_AGO, Origin, Record, RemoteItem, Update};
use crate::{clock, failpoint, parallel, wait};

/// For this long after it was loaded or uploaded, a name is used without asking the remote.
pub(super) const FRESH_FOR: Duration = Duration::from_secs(60);
const MAX_REFRESHES: usize = 4096;

/// A brief lookup goes on without what it could not load.
pub(super) fn unless_brief(policy: Policy, loaded: Result<()>) -> Result<()> {
    loaded.or_else(|error| match error.kind() {
        ErrorKind::Unavailable | ErrorKind::Full if policy.is_brief => Ok(()),
        _ => Err(error),
    })
}

/// Reading.
impl Cache {
    /// The name's record, if the name exists: here, or else on the remote.
    pub(crate) fn get_name(&self, policy: Policy, key: &NameKey) -> Result<Option<Record>> {
        self.get_fresh_name(policy, key, FRESH_FOR)
    }

    pub(super) fn get_fresh_name(
        &self,
        policy: Policy,
        key: &NameKey,
        fresh_for: Duration,
    ) -> Result<Option<Record>> {
        let version = self.store.name_version(key);
        // A tool's key may be refreshed in the background, since it hashes the tool's inputs.
        if (policy.asks == Asks::Always || key.kind == NameKind::Ref)
            && self.store.read_name(key)?.is_some()
        {
            // Without an answer, the old value is better than none. A known outage takes no time.
            let is_brief = self.outage().is_some() || policy.asks != Asks::Always;
            let asking = if is_brief { policy.briefly() } else { policy };
            match self.load_name(asking, key, fresh_for) {
                Err(error) if error.kind() == ErrorKind::Unavailable => {
                    log::warn!("the {key} may be out of date: {error}");
                }
                loaded => loaded?,
            }
        }
        let mut record = self.local_name(policy, key)?;
        if record.is_none() && policy.asks != Asks::Never {
            failpoint::reach("name-missed");
            self.load_name(policy, key, FRESH_FOR)?;
            // By this load, or by another's that made this one needless.
            if self.store.name_version(key) != version {
                record = self.local_name(policy, key)?;
            }
        }
        Ok(record.inspect(|record| self.refresh_later(key, record)))
    }

    /// As [`Self::get_name`], without loading. The remote may be asked for the target.
    pub(super) fn local_name(&self, policy: Policy, key: &NameKey) -> Result<Option<Record>> {
        while let Some(record) = self.store.live_name(key)? {
            // An action's result and a save's manifest come with the name.
            let is_content = matches!(key.kind, NameKind::Action | NameKind::Save);
            if key.kind == NameKind::Pin
                || self
                    .has_target(if is_content { Policy::LOCAL } else { policy }, record.target)?
            {
                return self.learn_text(key, record).map(Some);
            }
            // A remote may get a ref's target yet, and may have one that it was not asked for.
            if self.has_remote()
                && !is_content
                && (key.kind == NameKind::Ref || policy.asks == Asks::Never)
            {
                if self.store.read_name(key)?.is_none_or(|now| now.target == record.target) {
                    break;
                }
                continue;
            }
            // Seen absent, it must not come back with its target.
            let gone = || Update::Discard("its target was gone before its turn");
            self.update_name(key, None, |now| {
                Ok(if now.as_ref() == Some(&record) { gone() } else { Update::Keep })
            })?;
        }
        Ok(None)
    }

    /// Another host sends a ref under its hash, so a listing can show it only once somebody has named it here.
    fn learn_text(&self, key: &NameKey, record: Record) -> Result<Record> {
        if key.kind == NameKind::Ref && record.key.is_empty() && !key.text.is_empty() {
            let named = |now: Record| Update::Set(Record { key: key.text.clone(), ..now });
            match self.update_name(key, None, |now| Ok(now.map_or(Update::Keep, named))) {
                Err(error) if error.need().is_some() => return Err(error),
                _ => {}
            }
        }
        Ok(record)
    }

    pub(super) fn has_target(&self, policy: Policy, target: Id) -> Result<bool> {
        let (digest, is_lookup) =
            (target.digest(), policy.asks == Asks::Sparingly && !policy.is_brief);
        // `ls -l` looks up one ref after another, and must not sit through the retries for each.
        let found = match is_lookup.then(|| self.outage()).flatten() {
            Some(cause)
                if self.would_ask(policy, RemoteItem::Object(digest))
                    && self.store.object_size(digest)?.is_none() =>
            {
                Err(err!(Unavailable, "{target} is not here, and the remote is down: {cause}"))
            }
            _ => is_present(self.require(policy, target)),
        };
        match (found, target) {
            // Whoever follows the link meets the outage in `trees/`. In `by-digest/` it would pass for a miss.
            (Err(error), Id::Tree(_)) if is_lookup && error.kind() == ErrorKind::Unavailable => {
                Ok(true)
            }
            (found, _) => found,
        }
    }

    /// What may be names of one shard on this host, each with its text.
    pub(crate) fn stored_names(&self, kind: NameKind, shard: u8) -> Result<Vec<NameKey>> {
        let mut keys = self.store.list_names(Area::Names(kind, shard))?;
        if kind == NameKind::Ref {
            for key in &mut keys {
                key.text = self.store.read_name(key)?.map(|record| record.key).unwrap_or_default();
            }
            keys.retain(|key| !key.text.is_empty());
        }
        Ok(keys)
    }

    /// As [`Self::listed_name`]. A listing must not hand out the digests that other users have named.
    pub(crate) fn listed_for(&self, caller: Caller, key: &NameKey) -> Option<Record> {
        let is_public = |record: &Record| match key.kind {
            NameKind::Pin => {
                record.owner.is_none_or(|uid| uid == 0 || uid == self.store.root.owner().0)
            }
            NameKind::Ref => !record.is_private,
            _ => false,
        };
        self.listed_name(key)
            .filter(|it| it.scope == key.scope && (caller.sees(it.owner) || is_public(it)))
    }

    /// The record, for a listing. That asks no remote and fails for no entry, so it shows a name
    /// unless its target is known to be gone.
    pub(crate) fn listed_name(&self, key: &NameKey) -> Option<Record> {
        let record =
            self.store.live_name(key).inspect_err(|error| log::warn!("{error}")).ok()??;
        self.refresh_later(key, &record);
        let target = record.target.digest();
        if key.kind == NameKind::Ref && self.has_remote() {
            let is_gone = self.store.is_noted_absent(RemoteItem::Object(target))
                && matches!(self.store.object_size(target), Ok(None));
            return (!is_gone).then_some(record);
        }
        let found = self.local_name(Policy::LOCAL, key);
        found
            .inspect_err(|error| log::warn!("cannot check the {key}: {error}"))
            .unwrap_or(Some(record))
    }
}

/// Loading, which never undoes a local change.
impl Cache {
    pub(super) fn would_load(
        &self,
        policy: Policy,
        key: &NameKey,
        fresh_for: Duration,
    ) -> Result<bool> {
        // An expired ref stands in the way, or expiry would only bring its value back.
        let is_due = |old: Record| match old.synced {
            _ if old.is_expired() => Ok(key.kind == NameKind::Save || old.is_private),
            Some(synced) => Ok(clock::since(synced) > fresh_for),
            None => self.store.is_purged(key.kind, &old),
        };
        let asking = if fresh_for.is_zero() { policy } else { Policy::MOUNT };
        Ok(key.kind != NameKind::Pin
            && policy.asks != Asks::Never
            && self.would_ask(asking, RemoteItem::Name(key.hash))
            && self.store.read_name(key)?.map_or(Ok(true), is_due)?)
    }

    /// Takes the remote's value for `key` unless the one here is fresh, once for all who ask at the same time.
    pub(super) fn load_name(
        &self,
        policy: Policy,
        key: &NameKey,
        fresh_for: Duration,
    ) -> Result<()> {
        let is_done = || Ok(!self.would_load(policy, key, fresh_for)?);
        if is_done()? {
            return Ok(());
        }
        let _blocking = wait::remote(policy)?;
        let load = || {
            let mut held = None;
            let is_set = self.update_name(key, None, |old| {
                held = if is_done()? { None } else { self.remote_record(policy, key)? };
                let Some((loaded, _)) = held.as_ref() else { return Ok(Update::Keep) };
                failpoint::reach("name-loaded");
                Ok(Update::Set(self.after_load(key, old, loaded.clone())?))
            })?;
            failpoint::reach("load-ended");
            match is_set && key.kind == NameKind::Save {
                true => self
                    .store
                    .live_name(key)?
                    .map_or(Ok(()), |record| self.link_loaded_save(&record)),
                false => Ok(()),
            }
        };
        unless_brief(
            policy,
            self.transfer_once(
                policy,
                (Direction::Down, RemoteItem::Name(key.hash)),
                is_done,
                load,
            ),
        )
    }

    /// The later of `old` and what the remote has.
    fn after_load(&self, key: &NameKey, old: Option<Record>, loaded: Record) -> Result<Record> {
        let synced = Some(clock::now());
        let Some(old) = old.filter(|old| !old.is_private) else {
            return Ok(Record { synced, ..loaded });
        };
        let is_same = (old.target, old.is_removed, &old.note)
            == (loaded.target, loaded.is_removed, &loaded.note);
        if is_same && old.time() >= loaded.time() {
            return Ok(Record { synced, ..old });
        }
        if !loaded.is_untimed
            && old.time() > loaded.time()
            && (old.is_removed || self.store.is_live(key.kind, &old)?)
        {
            // A slow upload has crossed this write. Whoever made it sends it again.
            let is_sent_again = old.owner.is_some() && self.store.config().uploads();
            return Ok(Record { synced: synced.filter(|_| !is_sent_again), ..old });
        }
        // A ref's time to live stays on its host.
        let expires = if key.kind == NameKind::Ref && !loaded.is_removed {
            old.expires
        } else {
            loaded.expires
        };
        let key = if loaded.key.is_empty() { old.key } else { loaded.key.clone() };
        Ok(Record { synced, expires, key, ..loaded })
    }

    /// What the remote has for `key`, with a hold on what has come with it. A name of one kind is never believed as another.
    fn remote_record(
        &self,
        policy: Policy,
        key: &NameKey,
    ) -> Result<Option<(Record, Option<Hold>)>> {
        let limit = if key.kind == NameKind::Action {
            MAX_RESULT + Stamp::MAX_SIZE as u64
        } else {
            MAX_REF
        };
        let Some(entry) = self.remote_value(policy, key.into(), limit)? else { return Ok(None) };
        let (value, stamp) = Stamp::split(&entry);
        let new = |target| Record { is_untimed: stamp.is_none(), ..Record::new(key, target) };
        let loaded = match (key.kind, Link::decode(value)) {
            (kind, Some(Link::Removed(removed, text))) if removed == kind => {
                let record = new(Digest::EMPTY.into()).into_removal();
                Some((if text.is_empty() { record } else { Record { key: text, ..record } }, None))
            }
            // A miss, but not one to remember: the ref of that hash is there.
            (NameKind::Action, _) if action_result::resembles_ref(value) => return Ok(None),
            (NameKind::Action, _) => {
                let mut writer = self.writer(None);
                writer.expect(Some(value.len() as u64)).and_then(|()| writer.append(value))?;
                let published = writer.publish(None, Origin::Remote)?;
                let result = published.blob.digest.into();
                Some((new(result), Some(self.protect(result)?)))
            }
            (NameKind::Ref, Some(Link::Ref(target, _))) => Some((new(target), None)),
            (NameKind::Ref, _) => {
                return Err(err!(
                    Unavailable,
                    "what the remote has for the {key} is no ref; set it again"
                ));
            }
            (NameKind::Tool, Some(Link::Tool(found, note, body)))
                if found.name().hash == key.base =>
            {
                Some((
                    Record {
                        key: found.to_string(),
                        note,
                        size: body.size,
                        ..new(body.digest.into())
                    },
                    None,
                ))
            }
            (NameKind::Save, Some(Link::Manifest(manifest))) => {
                let save = self.open_save(policy, manifest.digest)?;
                let save = save.filter(|it| {
                    it.manifest.key.name().hash == key.base && !it.manifest.is_expired()
                });
                // Though it has expired or is lost, it has replaced the saves before it.
                let ended = || Record { expires: Some(LONG_AGO), ..new(Digest::EMPTY.into()) };
                save.map(|save| (save.record(&key.scope), Some(save.hold)))
                    .or(stamp.as_ref().map(|_| (ended(), None)))
            }
            _ => None,
        };
        if loaded.is_none() {
            log::warn!(
                "what the remote has for the {key} is not that {}, and counts as a miss",
                key.kind.noun()
            );
        }
        Ok(loaded.map(|(record, hold)| (record.relayed(stamp.clone()), hold)))
    }

    /// Anyone can work out the hash of another scope's name, and must not get its entry by asking for that.
    pub(super) fn remote_value(
        &self,
        policy: Policy,
        key: Key<'_>,
        limit: u64,
    ) -> Result<Option<Vec<u8>>> {
        let is_in_scope = |entry: &Vec<u8>| match (key, Stamp::split(entry).1) {
            (Key::Name(_), Some(stamp)) => stamp.scope.is_root(),
            (Key::Scoped(name), Some(stamp)) => stamp.scope == name.scope,
            _ => true,
        };
        let item = RemoteItem::Name(key.digest());
        Ok(self
            .ask(policy, item, |remote| remote.get(policy, key, |body| body.read_all(limit)))?
            .filter(is_in_scope))
    }

    pub(super) fn remote_link(
        &self,
        policy: Policy,
        key: Key<'_>,
    ) -> Result<Option<(Link, Option<Stamp>)>> {
        let entry = self.remote_value(policy, key, MAX_REF)?.unwrap_or_default();
        let (value, stamp) = Stamp::split(&entry);
        Ok(Link::decode(value).map(|link| (link, stamp)))
    }

    pub(super) fn refresh_later(&self, key: &NameKey, record: &Record) {
        if record.synced.is_some_and(|synced| clock::since(synced) > FRESH_FOR) {
            self.load_later(key);
        }
    }

    pub(super) fn load_later(&self, key: &NameKey) {
        let mut stale = self.upstream.stale.lock();
        if stale.len() < MAX_REFRESHES {
            stale.insert(key.clone());
        }
    }

    /// Loads the names that were served stale.
    pub(crate) fn refresh_names(&self) {
        let due = std::mem::take(&mut *self.upstream.stale.lock());
        let _ = parallel::for_each(self.transfers().div_ceil(4), &due, |key| {
            if let Err(error) = self.load_name(Policy::MOUNT.briefly(), key, FRESH_FOR) {
                log::warn!("cannot refresh the {key}: {error}");
            }
            Ok(())
        });
    }
}
