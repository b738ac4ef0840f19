//! What fills the cache, why something is still in it, and who has written a key: `pins` and `why`.

use std::collections::{HashMap, HashSet};

use serde::{Deserialize, Serialize};

use super::status::{Holder, Pin, holders, members_of};
use super::{Cache, Caller, Lookup, Principal};
use crate::clock;
use crate::digest::Digest;
use crate::error::{ErrorKind, Result};
use crate::id::Id;
use crate::names::{NameKey, NameKind, SaveKey, Space};
use crate::pack::Index;
use crate::policy::Policy;
use crate::remote::Key;
use crate::store::{Event, EventKind, Record, Upload};

const MAX_EVENTS: usize = 10;
/// Of those that begin with a key, in each scope.
const MAX_SAVES: usize = 3;

/// Sizes are bytes of disk.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct PinUse {
    #[serde(flatten)]
    pub pin: Pin,
    pub size: u64,
    /// What no other pin keeps.
    pub exclusive_bytes: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Why {
    pub id: Id,
    /// Whether all of it is here as objects, and how much disk those that are here take.
    pub local: bool,
    pub size: u64,
    pub last_used: Option<String>,
    /// Whether it is a tree that is here as packs.
    pub packed: bool,
    /// Whether the remote has the object, or the tree's root or save. `None` if there is none, or no answer.
    pub remote: Option<bool>,
    pub remote_error: Option<String>,
    pub awaits_upload: bool,
    /// What protects it, by itself or as a member of a tree.
    pub pins: Vec<Pin>,
    pub holders: Vec<Holder>,
    /// Where the kernel serves a tree that it is in.
    pub mounts: Vec<String>,
    /// Whether some process has its file mapped, or open by passthrough.
    pub mapped: bool,
    /// The saves that it belongs to, which protect nothing.
    pub keys: Vec<String>,
    pub events: Vec<Event>,
}

/// Who has written a name, where and when.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct NameWriter {
    pub key: String,
    pub scope: String,
    /// `live`, `removed`, `purged` or `expired`.
    pub state: String,
    pub written: Option<String>,
    pub host: Option<String>,
    pub job: Option<String>,
    pub uid: Option<u32>,
    pub shared: bool,
}

impl NameWriter {
    pub fn of(record: &Record, is_purged: bool) -> Self {
        let text = |text: &String| Some(text.clone()).filter(|text| !text.is_empty());
        let state = match () {
            () if record.is_removed => "removed",
            () if is_purged => "purged",
            () if record.is_expired() => "expired",
            () => "live",
        };
        Self {
            key: record.key.clone(),
            scope: record.scope.to_string(),
            state: state.into(),
            written: (!record.is_untimed).then(|| clock::format(record.written)),
            host: text(&record.host),
            job: text(&record.job),
            uid: record.owner,
            shared: !record.is_private,
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct WhyKey {
    pub key: String,
    pub space: String,
    /// Those that the job reads, the nearest first.
    pub scopes: Vec<String>,
    /// The key's in those scopes, and then those of the newest saves whose keys begin with it.
    pub writes: Vec<NameWriter>,
    pub remote_error: Option<String>,
    pub events: Vec<Event>,
}

impl Cache {
    /// It loads the key from the remote, but is no use of it.
    pub(super) fn why_key(
        &self,
        principal: &Principal,
        space: &Space,
        key: &str,
    ) -> Result<WhyKey> {
        let (scope, name) = (&principal.scope, super::scopes::name_in(space, key)?);
        let names = name.seen_from(scope);
        let prefix = key.parse::<SaveKey>().ok().filter(|_| name.kind == NameKind::Save);
        let load = |name: &NameKey| {
            self.load_purges(Policy::JOB, &name.scope)?;
            self.load_name(Policy::JOB, name, std::time::Duration::ZERO)
        };
        let remote_error = match crate::parallel::for_each(names.len(), &names, load) {
            Err(error) if error.kind() == ErrorKind::Unavailable => Some(error.to_string()),
            loaded => match &loaded.map(|()| prefix.clone())? {
                Some(prefix) => self.find_saves(Policy::JOB, principal, prefix, Lookup::Prefix)?.1,
                None => None,
            },
        };
        let mut records = Vec::new();
        for name in names.into_iter().flat_map(|name| principal.visible(name)) {
            records.extend(self.store.read_name(&name)?);
        }
        let prefixes = prefix.iter().flat_map(|prefix| prefix.as_prefix().seen_from(scope));
        for name in prefixes.flat_map(|name| principal.visible(name)) {
            records.extend(
                self.saves_under(&name)?.into_iter().filter(|it| it.key != key).take(MAX_SAVES),
            );
        }
        let describe = |it| Ok(NameWriter::of(it, self.store.is_purged(name.kind, it)?));
        let is_it = |text: &Option<String>| {
            text.as_ref()
                .is_some_and(|text| text == key || prefix.is_some() && text.starts_with(key))
        };
        let mut events = self.store.event_reader().read()?;
        events.retain(|Event { what, .. }| {
            principal.caller.sees(what.uid())
                && what.key_use().is_some_and(|it| {
                    it.space == space.as_str() && (is_it(&it.key) || is_it(&it.fallback))
                })
        });
        events.drain(..events.len().saturating_sub(MAX_EVENTS));
        Ok(WhyKey {
            key: key.into(),
            space: space.as_str().into(),
            scopes: scope.and_above().map(|scope| scope.to_string()).collect(),
            writes: records.iter().map(describe).collect::<Result<_>>()?,
            remote_error,
            events,
        })
    }

    fn live_pins(&self) -> Result<Vec<Pin>> {
        let pins = self.store.read_pins()?;
        Ok(pins
            .iter()
            .filter(|(_, pin)| !pin.is_expired())
            .map(|(name, pin)| Pin::new(name, pin))
            .collect())
    }

    pub(super) fn disk_of_object(&self, digest: Digest) -> Result<u64> {
        Ok(self.store.stat_object(digest)?.map_or(0, |meta| meta.disk))
    }

    fn distinct_members(&self, id: Id) -> Result<HashSet<Digest>> {
        members_of(&self.store, id).map(HashSet::from_iter)
    }

    pub(crate) fn pin_uses(&self) -> Result<Vec<PinUse>> {
        let mut uses = Vec::new();
        // For each object, its disk and the one pin that keeps it, unless several do.
        let mut keepers = HashMap::<Digest, (u64, Option<usize>)>::new();
        for (number, pin) in self.live_pins()?.into_iter().enumerate() {
            let mut size = 0;
            for digest in self.distinct_members(pin.id)? {
                let keeper = match keepers.get(&digest) {
                    Some(&(disk, _)) => (disk, None),
                    None => (self.disk_of_object(digest)?, Some(number)),
                };
                size += keeper.0;
                keepers.insert(digest, keeper);
            }
            uses.push(PinUse { pin, size, exclusive_bytes: 0 });
        }
        for (disk, only) in keepers.into_values() {
            only.inspect(|&number| uses[number].exclusive_bytes += disk);
        }
        Ok(uses)
    }

    /// `whole` is the tree that `id` was found in, or else the same. This fetches nothing, and is no use.
    pub(crate) fn why(&self, caller: Caller, id: Id, whole: Id) -> Result<Why> {
        let (store, digest) = (&self.store, id.digest());
        let meta = store.stat_object(digest)?;
        let (local, packed) = match id {
            Id::Object(_) => (store.object_size(digest)?.is_some(), false),
            Id::Tree(root) => {
                let record = store.read_name(&NameKey::index_of(root))?;
                let index = record.map_or(Ok(None), |it| Index::load(store, it.target.digest()))?;
                let packed =
                    index.map_or(Ok(false), |it| self.has_parts(Policy::LOCAL, it.parts()))?;
                (self.check_presence(root)?.first_gap().is_none(), packed)
            }
        };
        let (mut pins, mut holders) = self.protectors(id)?;
        // The digest of one member must not lead to all of its tree.
        pins.retain(|pin| pin.id == id || caller.sees(pin.uid));
        holders.retain(|holder| holder.id == Some(id) || caller.sees(holder.uid()));
        let remote = match self.is_on_remote(id) {
            Ok(Some(false)) if whole != id => self.is_on_remote(whole),
            answer => answer,
        };
        let mut events = store.event_reader().read()?;
        events.retain(|event| event.what.digest() == Some(digest));
        events.retain(|Event { what, .. }| {
            caller.sees(what.uid())
                || !matches!(what, EventKind::Rejected { .. } | EventKind::Moved { .. })
        });
        events.drain(..events.len().saturating_sub(MAX_EVENTS));
        Ok(Why {
            id,
            local,
            size: self
                .distinct_members(id)?
                .into_iter()
                .map(|it| self.disk_of_object(it))
                .sum::<Result<_>>()?,
            last_used: meta.map(|meta| clock::format_past(meta.used)),
            packed,
            remote_error: remote.as_ref().err().map(ToString::to_string),
            remote: remote.unwrap_or_default(),
            awaits_upload: store.awaits_upload(digest)? || self.is_in_queued_tree(digest)?,
            pins,
            holders,
            mounts: self.kernel_mounts(id)?,
            mapped: meta.map_or(Ok(false), |meta| store.is_mapped(digest, &meta))?,
            keys: self.saves_with(caller, digest)?,
            events,
        })
    }

    fn protectors(&self, id: Id) -> Result<(Vec<Pin>, Vec<Holder>)> {
        let (mut pins, mut holders) = (self.live_pins()?, holders(&self.store)?);
        let mut covering = HashSet::new();
        for whole in HashSet::<Id>::from_iter(
            pins.iter().map(|it| it.id).chain(holders.iter().map(|&(id, _)| id)),
        ) {
            if members_of(&self.store, whole)?.contains(&id.digest()) {
                covering.insert(whole);
            }
        }
        pins.retain(|pin| covering.contains(&pin.id));
        holders.retain(|(id, _)| covering.contains(id));
        Ok((pins, holders.into_iter().map(|(id, process)| Holder::new(id, process)).collect()))
    }

    fn is_in_queued_tree(&self, digest: Digest) -> Result<bool> {
        for upload in self.store.queued_uploads()? {
            if let Upload::Tree(root) = upload?
                && members_of(&self.store, Id::Tree(root))?.contains(&digest)
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn kernel_mounts(&self, id: Id) -> Result<Vec<String>> {
        let mut paths = Vec::new();
        for mount in self.store.kernel_mounts()? {
            if members_of(&self.store, Id::Tree(mount.root))?.contains(&id.digest()) {
                paths.push(mount.path);
            }
        }
        Ok(paths)
    }

    fn is_on_remote(&self, id: Id) -> Result<Option<bool>> {
        let Some(remote) = self.remote() else { return Ok(None) };
        let has = |key| remote.size(Policy::COMMAND, key).map(|size| size.is_some());
        Ok(Some(
            has(Key::Object(id.digest()))?
                || matches!(id, Id::Tree(_))
                    && has(Key::Hint(NameKey::index_of(id.digest()).hash))?,
        ))
    }
}
