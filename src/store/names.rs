//! The records behind names, and the one way to change them.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::shared::{Word, word_for};
use super::uses::USE_WINDOW;
use super::{Actor, Area, EventKind, RemoteItem, Staged, Store, Upload};
use crate::clock;
use crate::digest::Digest;
use crate::error::{Context, Result};
use crate::id::Id;
use crate::names::{NameKey, NameKind, Purges, Scope, Space, Stamp};
use crate::route::Route;

pub(crate) const LONG_AGO: SystemTime = SystemTime::UNIX_EPOCH;
/// How long a removal is kept. A host that uploads even later brings the old value back.
pub(crate) const REMOVAL_KEPT: Duration = Duration::from_secs(90 * 24 * 3600);
const MAX_RECORD: u64 = 16 << 10;
static HOST: LazyLock<String> = LazyLock::new(|| {
    let name = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
    name.chars().filter(|c| !c.is_control()).collect()
});
/// How many saves a prefix lists.
const MAX_SAVES: usize = 16;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Record {
    pub target: Id,
    /// The uid that made the name. One that came from the remote has none.
    pub owner: Option<u32>,
    pub expires: Option<SystemTime>,
    /// When the remote was last known to have this value. `None` marks a local write that is not
    /// uploaded, which nothing from the remote may replace.
    pub synced: Option<SystemTime>,
    #[serde(default = "long_ago")]
    pub written: SystemTime,
    /// Whether `written` is only when it came here. It then counts as older than every other write.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_untimed: bool,
    /// Where it was written, and by which CI job, as far as is known.
    #[serde(default, skip_serializing_if = "is_default")]
    pub host: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub job: String,
    /// Whether the write is a removal. Its target is then the empty object.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_removed: bool,
    /// Its scope, and unless that is the fleet's, its [`NameKey::base`].
    #[serde(default, skip_serializing_if = "is_default")]
    pub scope: Scope,
    #[serde(default, skip_serializing_if = "is_default")]
    pub base: Option<Digest>,
    /// The name's [`NameKey::text`], if this host has learnt it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub key: String,
    /// For a tool's key: the size of the body, and what the tool has put beside it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub size: u64,
    #[serde(default, skip_serializing_if = "is_default")]
    pub note: String,
    /// For a pin of a part of a tree: that tree, whose packs have the part. `size` is then that of the part.
    #[serde(default, skip_serializing_if = "is_default")]
    pub within: Option<Digest>,
    /// For a prefix: when each save was written and the hash of its name, the newest first.
    #[serde(default, skip_serializing_if = "is_default")]
    pub saves: Vec<(SystemTime, Digest)>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub purges: Purges,
    /// Whether it is by a user whom others do not trust. It then never leaves this host.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_private: bool,
    /// The stores that have passed it on to this one.
    #[serde(default, skip_serializing_if = "is_default")]
    pub route: Route,
}

fn long_ago() -> SystemTime {
    LONG_AGO
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

impl Record {
    /// A local write, made now.
    pub fn new(key: &NameKey, target: Id) -> Self {
        let (owner, expires, synced, size, note, within, saves, purges, job, route) =
            Default::default();
        let [is_untimed, is_removed, is_private] = [false; 3];
        let (written, host, scope) = (clock::now(), HOST.clone(), key.scope.clone());
        let base = (!scope.is_root()).then_some(key.base);
        let key =
            if key.kind == NameKind::Action { key.base.to_string() } else { key.text.clone() };
        Self {
            target,
            owner,
            expires,
            synced,
            written,
            is_untimed,
            host,
            job,
            is_removed,
            scope,
            base,
            key,
            size,
            note,
            within,
            saves,
            purges,
            is_private,
            route,
        }
    }

    /// As a write of another host, which no clock can put in the future.
    pub fn relayed(self, stamp: Option<Stamp>) -> Self {
        match stamp {
            Some(Stamp { written, host, job, .. }) => {
                Self { written: written.min(clock::now()), host, job, ..self }
            }
            None => Self { host: String::new(), ..self },
        }
    }

    pub fn into_removal(self) -> Self {
        Self { is_removed: true, ..self }
    }

    /// When it was written, for putting writes in order.
    pub fn time(&self) -> SystemTime {
        if self.is_untimed { LONG_AGO } else { self.written }
    }

    pub fn stamp(&self) -> Stamp {
        Stamp {
            written: self.time(),
            scope: self.scope.clone(),
            host: self.host.clone(),
            job: self.job.clone(),
        }
    }

    /// What this write does to a name that has `old`. One that another host has sent gives way to a later one. One
    /// that is made here is the later, whatever the clock says.
    pub fn over(self, old: Option<&Self>) -> Update {
        match old.map(Self::time).filter(|&time| time >= self.written) {
            Some(time) if self.route == Route::NONE => Update::Set(Self {
                written: time.checked_add(Duration::from_nanos(1)).unwrap_or(time),
                ..self
            }),
            Some(time) if time > self.written => Update::Keep,
            _ => Update::Set(self),
        }
    }

    /// All of its name, of which `filed` may have only the kind and the hash.
    pub fn name(&self, filed: &NameKey) -> NameKey {
        let text = if filed.text.is_empty() && filed.kind != NameKind::Action {
            &self.key
        } else {
            &filed.text
        };
        NameKey {
            text: text.clone(),
            scope: self.scope.clone(),
            base: self.base.unwrap_or(filed.hash),
            ..filed.clone()
        }
    }

    pub fn is_expired(&self) -> bool {
        clock::has_passed(self.expires)
    }

    fn live_target(&self) -> Option<Id> {
        (!self.is_removed && !self.is_expired()).then_some(self.target)
    }

    /// The record of a prefix or an index for this save. Those go up with their save, so they are never queued.
    pub fn derived(&self, key: &NameKey) -> Self {
        let Self { target, written, is_private, .. } = *self;
        Self {
            written,
            is_private,
            synced: Some(written),
            host: String::new(),
            ..Self::new(key, target)
        }
    }

    /// The user that it is private to.
    pub fn private_to(&self) -> Option<u32> {
        self.owner.filter(|_| self.is_private)
    }

    /// Whether a prefix may have had to leave older saves out.
    pub fn is_full(&self) -> bool {
        self.saves.len() == MAX_SAVES
    }

    /// Takes a save into a prefix's list. The prefix points at the manifest of the newest.
    pub fn list_save(&mut self, hash: Digest, save: &Self) {
        self.saves.retain(|&(_, other)| other != hash);
        let place = self.saves.partition_point(|&(written, _)| written > save.written);
        self.saves.insert(place, (save.written, hash));
        self.saves.truncate(MAX_SAVES);
        if place == 0 {
            self.target = save.target;
        }
    }

    pub(super) fn encode(&self) -> Result<Vec<u8>> {
        Ok((serde_json::to_string(self).cannot(|| "write a name's record")? + "\n").into())
    }
}

/// What is to become of a name.
#[allow(clippy::large_enum_variant, reason = "there is one at a time")]
pub(crate) enum Update {
    Keep,
    Set(Record),
    /// Somebody has asked for that. For a few seconds, the remote's value is then not loaded.
    Remove,
    /// Nobody has asked for that. An upload that goes with the name is reported as lost, for this reason.
    Discard(&'static str),
}

pub(super) fn path_of(key: &NameKey) -> PathBuf {
    Area::from(key).path().join(key.file_name())
}

impl Store {
    fn version_word(&self, key: &NameKey) -> &Word {
        word_for(&self.shared.name_versions, key.hash.prefix())
    }

    /// Changes with every write or removal of the name, by any process. Names share versions by hash, so
    /// now and then it changes for another's sake, which costs one retry.
    pub fn name_version(&self, key: &NameKey) -> u64 {
        self.version_word(key).get()
    }

    /// The record as it is stored, expired or not. One that cannot be parsed is absent.
    pub fn read_name(&self, key: &NameKey) -> Result<Option<Record>> {
        Ok(self.read_name_with_use(key)?.map(|(record, _)| record))
    }

    /// The record, unless it has expired, or was removed or purged.
    pub fn live_name(&self, key: &NameKey) -> Result<Option<Record>> {
        let Some(record) = self.read_name(key)? else { return Ok(None) };
        Ok(self.is_live(key.kind, &record)?.then_some(record))
    }

    pub fn is_live(&self, kind: NameKind, record: &Record) -> Result<bool> {
        Ok(!record.is_expired() && !record.is_removed && !self.is_purged(kind, record)?)
    }

    pub fn is_purged(&self, kind: NameKind, record: &Record) -> Result<bool> {
        let may_be = kind.is_scoped() && !record.is_removed;
        let list = may_be
            .then(|| self.read_name(&NameKey::purges_of(&record.scope)))
            .transpose()?
            .flatten();
        let key = || match kind {
            NameKind::Save => format!("{}/{}", Space::SAVES, record.key),
            NameKind::Action => format!("{}/{}", Space::ACTIONS, record.key),
            _ => record.key.clone(),
        };
        Ok(list.is_some_and(|list| list.purges.covers(&key(), record.time())))
    }

    /// The record, and when it was last used.
    pub fn read_name_with_use(&self, key: &NameKey) -> Result<Option<(Record, SystemTime)>> {
        let read = self.root.read_with_meta(&path_of(key), MAX_RECORD)?;
        Ok(read.and_then(|(bytes, meta)| {
            let mut record: Record = serde_json::from_slice(&bytes).ok()?;
            // Earlier formats wrote an action's record without it.
            if key.kind == NameKind::Action && record.key.is_empty() {
                record.key = key.hash.to_string();
            }
            Some((record, meta.used))
        }))
    }

    /// When the name was last written or used.
    pub fn last_use_of_name(&self, key: &NameKey) -> Result<Option<SystemTime>> {
        Ok(self.root.stat(path_of(key))?.map(|meta| meta.used))
    }

    /// `last_use` spares a `stat`, if the caller knows it.
    pub fn record_name_use(&self, key: &NameKey, last_use: Option<SystemTime>) {
        if let Some(used) = last_use.or_else(|| self.last_use_of_name(key).ok()?)
            && !clock::now().duration_since(used).is_ok_and(|age| age <= USE_WINDOW)
        {
            self.set_used(key.into(), &key.file_name(), clock::now());
        }
    }

    /// The names in `area`, in the order of their files. Only a pin's has its text.
    pub fn list_names(&self, area: Area) -> Result<Vec<NameKey>> {
        let names = self.list_area(area)?.collect::<Result<BTreeSet<_>>>()?;
        Ok(names.iter().filter_map(|name| area.key(name)).collect())
    }

    /// Does to the name what `decide` says, given its record. If the name changes or expires before that is done, `decide`
    /// is asked again, so it may take long. It keeps the upload queue in step, where the actor then waits. A local change is
    /// durable on return. False for [`Update::Keep`].
    pub fn update_name(
        self: &Arc<Self>,
        key: &NameKey,
        actor: impl Into<Actor>,
        mut decide: impl FnMut(Option<Record>) -> Result<Update>,
    ) -> Result<bool> {
        let (area, actor, mut staged) = (Area::from(key), actor.into(), None::<(Record, Staged)>);
        let (before, update, mut edit) = loop {
            let (version, current) = (self.name_version(key), self.read_name(key)?);
            // Expiry changes no version, and others may see the name absent from then on.
            let expires = current.as_ref().filter(|it| !it.is_expired()).and_then(|it| it.expires);
            let before = current.as_ref().and_then(Record::live_target);
            let update = decide(current)?;
            match &update {
                Update::Keep => return Ok(false),
                Update::Set(record) if staged.as_ref().is_none_or(|it| it.0 != *record) => {
                    let mut file = self.stage(None)?;
                    file.write(0, &record.encode()?).and_then(|()| file.sync())?;
                    staged = Some((record.clone(), file));
                }
                _ => {}
            }
            let edit = self.edit(area)?;
            if self.name_version(key) == version && !clock::has_passed(expires) {
                break (before, update, edit);
            }
        };

        let is_replicated = key.kind != NameKind::Pin;
        let is_local_write = matches!(&update, Update::Set(record) if record.synced.is_none());
        let is_private = matches!(&update, Update::Set(record) if record.is_private);
        let queues = is_replicated && !is_private && self.config().uploads();
        match update {
            Update::Set(_) if queues && is_local_write => self.queue_name(key, actor.uid)?,
            Update::Remove if is_replicated => self.note_absence(RemoteItem::Name(key.hash)),
            Update::Discard(reason) if is_replicated && self.is_queued(key.into())? => {
                self.report_lost(key.into(), true, reason);
            }
            _ => {}
        }
        // Before, in case this process dies; and after, for whoever has read the old record meanwhile.
        self.version_word(key).add(1);
        let swapped = match (&update, &mut staged) {
            (Update::Set(_), Some((_, file))) => {
                file.install(&mut edit, &key.file_name()).map(drop)
            }
            _ => edit.remove(&key.file_name()).map(drop),
        };
        self.version_word(key).add(1);
        swapped?;
        let record = if let Update::Set(record) = &update { Some(record) } else { None };
        if matches!(key.kind, NameKind::Ref | NameKind::Pin)
            && before != record.and_then(Record::live_target)
        {
            self.log_move(key, record, actor);
        }
        if is_replicated && !(queues && is_local_write) {
            self.dequeue(Upload::from(key))?;
        }
        drop(edit);
        if is_local_write || is_private || matches!(update, Update::Remove) {
            self.sync_areas(&queues.then_some(Area::Uploads).into_iter().chain([area]).collect())?;
        }
        Ok(true)
    }

    fn log_move(&self, key: &NameKey, record: Option<&Record>, actor: Actor) {
        let name = record.map_or_else(|| key.name(), |record| record.name(key).name());
        let foreign = record.filter(|record| record.owner.is_none());
        let text = |text: &String| Some(text.clone()).filter(|text| !text.is_empty());
        self.log_event(EventKind::Moved {
            kind: key.kind.noun().into(),
            name: name.to_string_lossy().into(),
            target: record.and_then(Record::live_target),
            host: foreign.and_then(|record| text(&record.host)),
            actor: Actor { job: foreign.map_or(actor.job, |record| text(&record.job)), ..actor },
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::IfAbsent;

    fn record(number: u64) -> Record {
        let written = long_ago() + Duration::from_secs(number);
        Record {
            written,
            ..Record::new(&NameKind::Save.at(Digest::EMPTY), Digest::of(number.to_string()).into())
        }
    }

    #[test]
    fn a_prefix_lists_its_newest_saves_in_whatever_order_they_come() {
        let mut numbers = Vec::from_iter((0..40).chain(30..40));
        fastrand::Rng::with_seed(1).shuffle(&mut numbers);
        let mut prefix = record(0);
        numbers
            .into_iter()
            .map(record)
            .for_each(|save| prefix.list_save(save.target.digest(), &save));
        let newest = (24..40).rev().map(record).map(|save| (save.written, save.target.digest()));
        assert_eq!((prefix.target, prefix.saves), (record(39).target, newest.collect()));
    }

    #[test]
    fn an_update_decides_again_if_the_name_has_changed_meanwhile() {
        let directory = tempfile::tempdir().unwrap();
        let store = Arc::new(Store::open(directory.path(), IfAbsent::Create).unwrap());
        let (key, mut seen) = (NameKind::Ref.at(Digest::EMPTY), Vec::new());
        let decide = |old: Option<Record>| {
            if old.is_none() {
                store.update_name(&key, None, |_| Ok(Update::Set(record(1))))?;
            }
            seen.push(old);
            Ok(Update::Set(record(2)))
        };
        assert!(store.update_name(&key, None, decide).unwrap());
        assert_eq!(
            (seen, store.read_name(&key).unwrap()),
            (vec![None, Some(record(1))], Some(record(2)))
        );
    }
}
