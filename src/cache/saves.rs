//! The cache's side of saves: their keys and their parts. Packing and unpacking a job's files is `files/save/`.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::sync::{Arc, LazyLock};
use std::time::SystemTime;

use rustix::fs::StatVfs;
use serde::{Deserialize, Serialize};

use super::names::FRESH_FOR;
use super::objects::is_present;
use super::{Cache, Caller, Hold, Principal, Session, Size, missing};
use crate::digest::{Blob, Digest};
use crate::error::{ErrorKind, Result, err};
use crate::id::Id;
use crate::names::action_result::Link;
use crate::names::{NameKey, NameKind, SaveKey, Scope, Space};
use crate::pack::{MAX_INDEX, Manifest, unpacked_size};
use crate::parallel::Pool;
use crate::policy::Policy;
use crate::semaphore::{Permit, Semaphore};
use crate::store::{
    Area, Counter, Domain, KeyUse, LONG_AGO, LockKey, Record, RemoteItem, StoredFile, Traffic,
    Update, Verify,
};
use crate::units::size;
use crate::{clock, failpoint, parallel};

/// Only four manifests or results beyond this size are in memory at once.
const LARGE: u64 = 256 << 10;
static LARGE_READS: LazyLock<Arc<Semaphore>> = LazyLock::new(|| Semaphore::new(4));
/// For the parts of all saves together.
static PART_THREADS: LazyLock<Pool> = LazyLock::new(|| Pool::of(128));
const MAX_SIMILAR: usize = 4;

/// All of `file`, with a permit for that memory.
pub(super) fn read_whole(file: &StoredFile) -> Result<(Vec<u8>, Option<Permit>)> {
    let permit = (file.meta.size > LARGE).then(|| LARGE_READS.enter(false));
    Ok((file.read(0, usize::MAX)?, permit))
}

/// A manifest that is here, and held.
pub(super) struct Save {
    pub blob: Blob,
    pub manifest: Manifest,
    pub hold: Hold,
    _memory: Option<Permit>,
}

impl Save {
    /// That of its key, as if another host had sent it.
    pub fn record(&self, scope: &Scope) -> Record {
        let Manifest { ref key, saved, expires, .. } = self.manifest;
        // A host whose clock is ahead must not have the newest save for ever.
        Record {
            written: saved.min(clock::now()),
            expires,
            ..Record::new(&key.name().within(scope), self.blob.digest.into())
        }
    }

    /// The names that list it. `cached` looks for the last save under what was typed, however that ends.
    pub fn prefixes(&self, scope: &Scope) -> impl Iterator<Item = NameKey> {
        let Manifest { key, inputs, .. } = &self.manifest;
        let stem = key.stem().filter(|stem| !inputs.is_empty() && !stem.is_prefix());
        key.prefixes().chain(stem).map(|prefix| prefix.as_prefix().within(scope))
    }
}

/// Which saves a key stands for.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) enum Lookup {
    Exact,
    /// Those whose keys begin with it.
    Prefix,
    /// Local ones that a save under it is likely to share packs with.
    Similar,
}

/// What a restore has taken.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Restored {
    pub size: u64,
    pub fallback: Option<SaveKey>,
}

/// A line of `key ls`.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct ListedKey {
    pub key: String,
    pub id: Id,
    /// Of its files, and of its packs.
    pub size: u64,
    pub stored_bytes: u64,
    pub saved: String,
    pub age_seconds: u64,
    pub last_used: String,
    pub expires: Option<String>,
    /// Whether other users and hosts see it.
    pub shared: bool,
    pub scope: String,
    /// Where it was written, and by which CI job, if that is known.
    pub host: Option<String>,
    pub job: Option<String>,
}

impl ListedKey {
    pub(super) fn new(
        key: &str,
        record: &Record,
        used: SystemTime,
        id: Id,
        [size, stored_bytes]: [u64; 2],
    ) -> Self {
        Self {
            key: key.into(),
            id,
            size,
            stored_bytes,
            saved: clock::format(record.written),
            age_seconds: clock::since(record.written).as_secs(),
            last_used: clock::format_past(used),
            expires: record.expires.map(clock::format),
            shared: !record.is_private,
            scope: record.scope.to_string(),
            host: Some(record.host.clone()).filter(|it| !it.is_empty()),
            job: Some(record.job.clone()).filter(|it| !it.is_empty()),
        }
    }
}

/// A filesystem, in bytes. A container's overlay has a device of its own, but the figures of the disk below it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Disk {
    size: u64,
    free: u64,
}

impl From<StatVfs> for Disk {
    fn from(disk: StatVfs) -> Self {
        Self {
            size: disk.f_blocks.saturating_mul(disk.f_frsize),
            free: disk.f_bavail.saturating_mul(disk.f_frsize),
        }
    }
}

/// Manifests and their parts.
impl Cache {
    /// A valid copy, fetched if need be and allowed. What the remote has wrong bytes for is lost.
    fn open_part(
        &self,
        policy: Policy,
        digest: Digest,
        limit: u64,
    ) -> Result<Option<(StoredFile, Hold)>> {
        let hold = self.protect(digest.into())?;
        match self.valid_copy(policy.afresh(), digest, Size::AtMost(limit), Verify::Always) {
            Err(error)
                if error.kind() == ErrorKind::Unavailable
                    && self.store.is_copy_bad(digest)
                    && self.outage().is_none() =>
            {
                log::warn!(
                    "the remote has wrong bytes for {digest}; the next save here sends it again"
                );
                Ok(None)
            }
            copy => Ok(copy?.filter(|copy| copy.meta.size <= limit).map(|copy| (copy, hold))),
        }
    }

    pub(super) fn hold_part(&self, policy: Policy, part: Blob) -> Result<Option<Hold>> {
        let opened = self.open_part(policy, part.digest, part.size)?;
        Ok(opened.filter(|(file, _)| file.blob() == part).map(|(_, hold)| hold))
    }

    /// `None` if it is lost, or no manifest.
    pub(super) fn open_save(&self, policy: Policy, digest: Digest) -> Result<Option<Save>> {
        let Some((file, hold)) = self.open_part(policy, digest, MAX_INDEX)? else {
            return Ok(None);
        };
        let (bytes, _memory) = read_whole(&file)?;
        Ok(Manifest::decode(&bytes).map(|manifest| Save {
            blob: file.blob(),
            manifest,
            hold,
            _memory,
        }))
    }

    /// Whether each is valid here, or on the remote. It downloads none.
    pub(super) fn has_parts(&self, policy: Policy, parts: Vec<Blob>) -> Result<bool> {
        is_present(PART_THREADS.for_each(parts, |part| {
            let is_found = self.store.open_valid(part.digest, Verify::Always)?.is_some()
                || !self.store.is_copy_bad(part.digest)
                    && self.find(policy, part.digest)? == Some(part);
            if is_found { Ok(()) } else { Err(missing(part.digest.into())) }
        }))
    }

    pub(super) fn is_save_whole(&self, policy: Policy, manifest: Digest) -> Result<bool> {
        let save = self.open_save(policy, manifest)?;
        save.map_or(Ok(false), |save| self.has_parts(policy, save.manifest.parts()))
    }

    /// Holds the manifest, and counts as a use of its key. A save that can never fit is refused before it has evicted
    /// anything. If it `is_listed` by a prefix, its own key has the last word, since that may have been removed.
    pub(super) fn use_save(
        &self,
        policy: Policy,
        principal: &Principal,
        manifest: Digest,
        is_listed: bool,
    ) -> Result<Option<Hold>> {
        let Some(Save { manifest: contents, hold, .. }) = self.open_save(policy, manifest)? else {
            return Ok(None);
        };
        let names = contents.key.name().seen_from(&principal.scope);
        if is_listed
            && !self
                .find_saves(policy, principal, &contents.key, Lookup::Exact)?
                .0
                .contains(&manifest)
        {
            return Ok(None);
        }
        self.store.check_fits(contents.stored_size())?;
        for name in names.into_iter().flat_map(|name| principal.visible(name)) {
            if self.store.read_name(&name)?.is_some_and(|it| it.target.digest() == manifest) {
                self.store.record_name_use(&name, None);
            }
        }
        Ok(Some(hold))
    }
}

/// Keys.
impl Cache {
    /// The manifests of the saves that `key` stands for, the best first. With them comes why the remote could not be asked.
    pub(super) fn find_saves(
        &self,
        policy: Policy,
        principal: &Principal,
        key: &SaveKey,
        lookup: Lookup,
    ) -> Result<(Vec<Digest>, Option<String>)> {
        let scope = &principal.scope;
        let outage = match self.load_saves(policy, scope, key, lookup) {
            Err(error) if error.kind() == ErrorKind::Unavailable => Some(error.to_string()),
            asked => asked.map(|()| None)?,
        };
        let (exact, prefixes) = match lookup {
            Lookup::Exact => (Some(key), Vec::new()),
            // Only the first prefixes of a key are names, so the last of those stands in for a longer one.
            Lookup::Prefix => {
                (None, Vec::from_iter(key.prefixes().last().into_iter().chain([key.clone()])))
            }
            Lookup::Similar => (Some(key), Vec::from_iter(key.prefixes().chain(key.stem()))),
        };
        let mut found = Vec::new();
        for name in exact
            .into_iter()
            .flat_map(|key| key.name().seen_from(scope))
            .flat_map(|it| principal.visible(it))
        {
            match self.store.read_name(&name)? {
                Some(record) if record.is_removed => break,
                Some(record) if self.store.is_live(name.kind, &record)? => found.push(record),
                _ => {}
            }
        }
        for name in prefixes
            .iter()
            .rev()
            .flat_map(|it| it.as_prefix().seen_from(scope))
            .flat_map(|it| principal.visible(it))
        {
            found.extend(self.saves_under(&name)?);
        }
        let mut seen = HashSet::new();
        found.retain(|save| match lookup {
            _ if !seen.insert(save.target) => false,
            Lookup::Exact | Lookup::Prefix => save.key.starts_with(key.as_str()),
            Lookup::Similar => matches!(self.store.has_object(save.target.digest()), Ok(true)),
        });
        found.truncate(if let Lookup::Similar = lookup { MAX_SIMILAR } else { usize::MAX });
        Ok((found.iter().map(|save| save.target.digest()).collect(), outage))
    }

    /// Asks the remote about all readable scopes at once.
    fn load_saves(
        &self,
        policy: Policy,
        scope: &Scope,
        key: &SaveKey,
        lookup: Lookup,
    ) -> Result<()> {
        let mut names = match lookup {
            Lookup::Exact => key.name().seen_from(scope),
            Lookup::Prefix => key.as_prefix().seen_from(scope),
            Lookup::Similar => return Ok(()),
        };
        let mut is_waiting = matches!(lookup, Lookup::Prefix);
        for name in names.iter().filter(|name| name.kind == NameKind::Save) {
            // One whose manifest has gone makes way.
            self.local_name(policy, name)?;
            is_waiting |= self.would_load(policy, name, FRESH_FOR)?;
        }
        names.extend(
            scope
                .and_above()
                .filter(|it| self.are_purges_due(policy, it))
                .map(|it| NameKey::purges_of(&it)),
        );
        let threads = if self.has_remote() { names.len() } else { 1 };
        // Each goes on if another fails, since any of them may be the hit.
        let loaded = parallel::map(threads, &names, |name| {
            Ok(match name.kind {
                NameKind::Save => self.load_name(policy, name, FRESH_FOR),
                NameKind::Prefix => self.load_prefix(policy, name),
                // A fresh save does not wait long for a silent remote.
                _ => self
                    .load_purges(if is_waiting { policy } else { policy.briefly() }, &name.scope),
            })
        });
        loaded?.into_iter().collect()
    }

    /// The records of the saves that a prefix lists, the newest first.
    pub(super) fn saves_under(&self, prefix: &NameKey) -> Result<Vec<Record>> {
        let Some(list) = self.store.read_name(prefix)? else { return Ok(Vec::new()) };
        let read = |&(_, hash): &_| self.usable_save(hash).transpose();
        let mut saves = list.saves.iter().filter_map(read).collect::<Result<Vec<Record>>>()?;
        if saves.is_empty() && list.is_full() {
            saves = self.relist(prefix, &list)?;
        }
        saves.sort_by_key(|save| Reverse(save.written));
        Ok(saves)
    }

    fn usable_save(&self, hash: Digest) -> Result<Option<Record>> {
        let Some(save) = self.store.live_name(&NameKind::Save.at(hash))? else { return Ok(None) };
        Ok((self.has_remote() && !save.is_private
            || self.store.has_object(save.target.digest())?)
        .then_some(save))
    }

    /// Fills a list whose saves have all gone with those that it had no space for. Only this reads every save.
    fn relist(&self, prefix: &NameKey, old: &Record) -> Result<Vec<Record>> {
        let (mut new, mut saves) = (Record { saves: Vec::new(), ..old.clone() }, Vec::new());
        for name in self.store.list_names(Area::Names(NameKind::Save, 0))? {
            if let Some(save) = self.usable_save(name.hash)?
                && let Ok(key) = save.key.parse::<SaveKey>()
                && key.prefixes().chain(key.stem()).any(|it| {
                    it.as_prefix().within(&save.scope).private_to(save.private_to()).hash
                        == prefix.hash
                })
            {
                new.list_save(name.hash, &save);
                saves.push(save);
            }
        }
        let relisted = |now: Option<Record>| {
            Ok(if now.as_ref() == Some(old) { Update::Set(new.clone()) } else { Update::Keep })
        };
        match self.update_name(prefix, None, relisted) {
            Err(error) if error.need().is_some() => Err(error),
            _ => Ok(saves),
        }
    }

    /// Takes the save that the remote last got under `prefix`, unless its key has a later write here.
    pub(super) fn load_prefix(&self, policy: Policy, prefix: &NameKey) -> Result<()> {
        let Some((Link::Manifest(manifest), stamp)) = self.remote_link(policy, prefix.into())?
        else {
            return Ok(());
        };
        let save = self.open_save(policy, manifest.digest)?;
        let Some(save) =
            save.filter(|save| save.prefixes(&prefix.scope).any(|it| it.hash == prefix.hash))
        else {
            log::warn!(
                "what the remote has for the {prefix} is no such save, and counts as a miss"
            );
            return Ok(());
        };
        // The key's own entry is loaded before the save is used.
        let record = Record { synced: Some(LONG_AGO), ..save.record(&prefix.scope).relayed(stamp) };
        let name = save.manifest.key.name().within(&prefix.scope);
        self.local_name(policy, &name)?;
        // A key that was just removed here stays so.
        let is_wanted =
            || !record.is_expired() && self.would_ask(Policy::MOUNT, RemoteItem::Name(name.hash));
        let is_older = |old: Record| {
            old.is_expired()
                || old.synced.is_some()
                    && old.target != record.target
                    && old.written < record.written
        };
        self.update_name(&name, None, |old| {
            failpoint::reach("name-loaded");
            Ok(if is_wanted() && old.is_none_or(is_older) {
                Update::Set(record.clone())
            } else {
                Update::Keep
            })
        })?;
        let current = self.store.live_name(&name)?.filter(|now| now.target == record.target);
        current.map_or(Ok(()), |current| self.link_save(&save, &current, true))
    }

    pub(super) fn link_loaded_save(&self, record: &Record) -> Result<()> {
        let save = self.open_save(Policy::LOCAL, record.target.digest())?;
        save.map_or(Ok(()), |save| self.link_save(&save, record, true))
    }

    /// Lets the save be found by its prefixes, and by its tree. An index belongs to no scope. So unless the writer
    /// `is_trusted` with all of them, it is believed only once it is unpacked, and never leaves this host.
    pub(super) fn link_save(&self, save: &Save, record: &Record, is_trusted: bool) -> Result<()> {
        let (index, user) =
            (NameKey::index_of(save.manifest.tree.root.digest), record.private_to());
        let may_replace = is_trusted && (record.scope.is_root() || record.synced.is_none());
        self.update_name(&index, None, |old| {
            let stays = |old: Record| match () {
                () if is_trusted && old.is_private => Ok(false),
                () if may_replace => Ok(old.target == record.target),
                () => self.store.has_object(old.target.digest()),
            };
            let new = Record { is_private: !is_trusted, ..record.derived(&index) };
            Ok(if old.map_or(Ok(false), stays)? { Update::Keep } else { Update::Set(new) })
        })?;
        let hash = save.manifest.key.name().within(&record.scope).private_to(user).hash;
        for prefix in save.prefixes(&record.scope).map(|prefix| prefix.private_to(user)) {
            self.update_name(&prefix, None, |old| {
                let mut new = old.clone().unwrap_or_else(|| record.derived(&prefix));
                new.list_save(hash, record);
                Ok(if old.as_ref() == Some(&new) { Update::Keep } else { Update::Set(new) })
            })?;
        }
        Ok(())
    }

    /// Gives the save its key in the principal's scope, and says whether it is shared. One who may write no shared saves
    /// gets a private one. With `only_over`, the key must have no save but those.
    pub(super) fn set_save(
        &self,
        principal: &Principal,
        manifest: Digest,
        only_over: Option<&[Digest]>,
    ) -> Result<bool> {
        let (&Principal { caller, ref scope, .. }, is_shared) =
            (principal, principal.may_share_saves()?);
        let save =
            self.open_save(Policy::LOCAL, manifest)?.ok_or_else(|| missing(manifest.into()))?;
        let (name, expires) = (save.manifest.key.name().within(scope), save.manifest.expires);
        let record =
            Record { expires, is_private: !is_shared, ..principal.record(&name, manifest.into()) };
        // First, since the key's upload takes the prefixes with it.
        self.link_save(&save, &record, caller.is_trusted)?;
        self.update_name(&name.clone().private_to(record.private_to()), caller.user(), |old| {
            for name in only_over.iter().flat_map(|_| principal.visible(name.clone())) {
                let current = self.store.live_name(&name)?.map(|it| it.target.digest());
                if current.zip(only_over).is_some_and(|(current, known)| !known.contains(&current))
                {
                    return Err(err!(Conflict, "the key has a save already"));
                }
            }
            failpoint::reach("name-checked");
            Ok(record.clone().over(old.as_ref()))
        })?;
        // One from before the user was trusted would hide this one.
        let own = name.private_to(caller.user());
        if is_shared && !caller.is_privileged && self.store.read_name(&own)?.is_some() {
            self.remove_key(&own)?;
        }
        let saved = KeyUse::new(Space::SAVES, &save.manifest.key, principal.actor());
        let note = (!is_shared).then(|| "it is private".into());
        self.store
            .log_traffic(Traffic::Write(save.manifest.stored_size()), KeyUse { note, ..saved });
        Ok(is_shared)
    }

    /// Visits the saves for which `is_wanted`, each with its last use and its manifest.
    pub(super) fn each_save(
        &self,
        is_wanted: impl Fn(&Record) -> bool,
        mut visit: impl FnMut(Record, SystemTime, Manifest) -> Result<()>,
    ) -> Result<()> {
        for name in self.store.list_names(Area::Names(NameKind::Save, 0))? {
            if let Some((record, used)) = self.store.read_name_with_use(&name)?
                && is_wanted(&record)
                && let Some(manifest) = Manifest::load(&self.store, record.target.digest())?
            {
                visit(record, used, manifest)?;
            }
        }
        Ok(())
    }

    /// A save that has lost a part for good is left out.
    pub(super) fn list_saves(&self, principal: &Principal, prefix: &str) -> Result<Vec<ListedKey>> {
        let mut listed = Vec::new();
        let is_wanted = |it: &Record| {
            it.key.starts_with(prefix)
                && principal.sees(it)
                && matches!(self.store.is_live(NameKind::Save, it), Ok(true))
        };
        self.each_save(is_wanted, |record, used, manifest| {
            let is_here = |part: &Blob| matches!(self.store.has_object(part.digest), Ok(true));
            if !record.is_private && self.has_remote() || manifest.parts().iter().all(is_here) {
                let (tree, sizes) = (
                    Id::Tree(manifest.tree.root.digest),
                    [unpacked_size(&manifest.files), manifest.stored_size()],
                );
                listed.push(ListedKey::new(&record.key, &record, used, tree, sizes));
            }
            Ok(())
        })?;
        listed.sort_by_key(|it| it.shared);
        Ok(listed)
    }

    /// The keys of the saves that have `digest` as their tree, their manifest or a part.
    pub(super) fn saves_with(&self, caller: Caller, digest: Digest) -> Result<Vec<String>> {
        let mut keys = Vec::new();
        let is_wanted = |it: &Record| {
            (it.owner == Some(caller.uid) || caller.is_trusted && !it.is_private)
                && matches!(self.store.is_live(NameKind::Save, it), Ok(true))
        };
        self.each_save(is_wanted, |record, _, manifest| {
            let own = [record.target.digest(), manifest.tree.root.digest];
            if own.contains(&digest) || manifest.packs().any(|pack| pack.digest == digest) {
                keys.push(record.key);
            }
            Ok(())
        })?;
        keys.sort();
        Ok(keys)
    }
}

/// What else a job needs.
impl Cache {
    /// Only the job knows whether a save was of use. `note` says why its own key was not.
    pub(super) fn count_restore(
        &self,
        principal: &Principal,
        key: &SaveKey,
        restored: Option<Restored>,
        note: Option<String>,
    ) {
        let traffic =
            restored.as_ref().map_or(Traffic::Miss, |it| Traffic::Hit(it.size.min(1 << 40)));
        let fallback = restored.and_then(|it| Some(it.fallback?.to_string()));
        self.store.count(Counter::Fallbacks, fallback.is_some().into());
        let note = note.map(|note| format!("{note:.1000}"));
        self.store.log_traffic(
            traffic,
            KeyUse { fallback, note, ..KeyUse::new(Space::SAVES, key, principal.actor()) },
        );
    }

    /// False if another job of the same user is making this key in the same scope. The lock ends with the session.
    pub(super) fn lock_key(
        &self,
        session: &Session,
        principal: &Principal,
        key: &SaveKey,
    ) -> Result<bool> {
        let hash = Digest::of(format!(
            "digestfs claim\0{}\0{}\0{key}",
            principal.caller.uid, principal.scope
        ));
        let mut lock = session.key_lock.lock();
        *lock = self.store.locks.try_lock(LockKey::of(Domain::Task, hash))?;
        Ok(lock.is_some())
    }

    /// Fails unless so many more bytes can be made to fit. It evicts nothing.
    pub(super) fn check_space(&self, bytes: u64) -> Result<()> {
        self.store.check_fits(bytes)?;
        if self.store.space()?.shortfall(bytes) == 0 || self.collector.could_make_space(bytes)? {
            return Ok(());
        }
        Err(err!(
            Full,
            "no space for {}: too little can be evicted; `digestfs status` shows what is pinned or held",
            size(bytes)
        ))
    }

    /// Evicts until `disk` has `bytes` free, if it is the store's and that can be done.
    pub(super) fn free_disk(&self, disk: Disk, bytes: u64) -> Result<bool> {
        failpoint::reach("disk-measured");
        let own = Disk::from(self.store.root.filesystem()?);
        let is_shared = own.size == disk.size && own.free.abs_diff(disk.free) <= own.size / 100;
        // With space by these figures, the disk is short of inodes, or of a quota.
        let lacking = if bytes > own.free { bytes - own.free } else { bytes / 8 };
        Ok(is_shared && lacking <= self.store.usage() && self.collector.free_disk(lacking)?)
    }
}
