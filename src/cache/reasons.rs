//! What fills the cache, and why something is still in it: `pins` and `why`.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use derive_new::new;
use serde::{Deserialize, Serialize};

use super::Caller;
use super::saves::{Expander, SaveList, tree_hint};
use super::status::{Holder, Pin, holders, members_of};
use super::surveys::Surveys;
use super::upstream::Upstream;
use crate::clock;
use crate::digest::Digest;
use crate::error::Result;
use crate::id::Id;
use crate::remote::Key;
use crate::store::{Event, Store};
use crate::wait::Wait;

const MOST_EVENTS: usize = 10;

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
    /// Whether it is a tree that is here as the packs of a save.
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

#[derive(new)]
pub(super) struct Reasons {
    store: Arc<Store>,
    upstream: Arc<Upstream>,
    surveys: Arc<Surveys>,
    expander: Arc<Expander>,
    save_list: Arc<SaveList>,
}

impl Reasons {
    fn live_pins(&self, wait: Wait) -> Result<Vec<Pin>> {
        let pins = self.store.names.read_pins(wait)?;
        Ok(pins
            .iter()
            .filter(|(_, pin)| !pin.is_expired())
            .map(|(name, pin)| Pin::new(name, pin))
            .collect())
    }

    fn disk(&self, digest: Digest) -> Result<u64> {
        Ok(self.store.objects.stat(digest)?.map_or(0, |meta| meta.disk))
    }

    fn distinct_members(&self, wait: Wait, id: Id) -> Result<HashSet<Digest>> {
        members_of(wait, &self.store, id).map(HashSet::from_iter)
    }

    pub fn pins(&self, wait: Wait) -> Result<Vec<PinUse>> {
        let mut uses = Vec::new();
        // For each object, its disk and the one pin that keeps it, unless several do.
        let mut keepers = HashMap::<Digest, (u64, Option<usize>)>::new();
        for (number, pin) in self.live_pins(wait)?.into_iter().enumerate() {
            let mut size = 0;
            for digest in self.distinct_members(wait, pin.id)? {
                let keeper = match keepers.get(&digest) {
                    Some(&(disk, _)) => (disk, None),
                    None => (self.disk(digest)?, Some(number)),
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

    /// Fetches nothing, and is no use.
    pub fn why(&self, wait: Wait, caller: Caller, id: Id) -> Result<Why> {
        let (store, digest, here) = (&self.store, id.digest(), wait.locally().disk()?);
        let meta = store.objects.stat(digest)?;
        let (local, packed) = match id {
            Id::Object(_) => (store.objects.size(*wait, digest)?.is_some(), false),
            Id::Tree(root) => {
                let save = self.expander.known_here(here, root, true)?;
                let save = save.map_or_else(
                    || self.expander.known_here(here, root, false),
                    |it| Ok(Some(it)),
                )?;
                let packed = save.map_or(Ok(false), |save| self.expander.is_whole(here, &save))?;
                (self.surveys.make(here, root)?.first_gap().is_none(), packed)
            }
        };
        let (pins, holders) = self.protectors(wait, id)?;
        let remote = self.is_on_remote(wait, id);
        let mut events = store.events.reader().read()?;
        events.retain(|event| event.what.digest() == digest);
        events.drain(..events.len().saturating_sub(MOST_EVENTS));
        Ok(Why {
            id,
            local,
            size: self
                .distinct_members(wait, id)?
                .into_iter()
                .map(|it| self.disk(it))
                .sum::<Result<_>>()?,
            last_used: meta.map(|meta| clock::format_past(meta.used)),
            packed,
            remote_error: remote.as_ref().err().map(ToString::to_string),
            remote: remote.unwrap_or_default(),
            awaits_upload: store.uploads.has_object(digest)?,
            pins,
            holders,
            mounts: self.kernel_mounts(wait, id)?,
            mapped: meta.map_or(Ok(false), |meta| store.remover.is_mapped(digest, &meta))?,
            keys: self.save_list.keys_with(caller, digest)?,
            events,
        })
    }

    fn protectors(&self, wait: Wait, id: Id) -> Result<(Vec<Pin>, Vec<Holder>)> {
        let (mut pins, mut holders) = (self.live_pins(wait)?, holders(&self.store)?);
        let mut covering = HashSet::new();
        for whole in HashSet::<Id>::from_iter(
            pins.iter().map(|it| it.id).chain(holders.iter().map(|&(id, _)| id)),
        ) {
            if members_of(wait, &self.store, whole)?.contains(&id.digest()) {
                covering.insert(whole);
            }
        }
        pins.retain(|pin| covering.contains(&pin.id));
        holders.retain(|(id, _)| covering.contains(id));
        Ok((pins, holders.into_iter().map(|(id, process)| Holder::new(id, process)).collect()))
    }

    fn kernel_mounts(&self, wait: Wait, id: Id) -> Result<Vec<String>> {
        let mut paths = Vec::new();
        for mount in self.store.anchors.mounts()? {
            if members_of(wait, &self.store, Id::Tree(mount.root))?.contains(&id.digest()) {
                paths.push(mount.path);
            }
        }
        Ok(paths)
    }

    fn is_on_remote(&self, wait: Wait, id: Id) -> Result<Option<bool>> {
        let Some(remote) = self.upstream.remote() else { return Ok(None) };
        let has = |key| remote.size(wait, key).map(|size| size.is_some());
        Ok(Some(
            has(Key::Object(id.digest()))?
                || matches!(id, Id::Tree(_)) && has(tree_hint(id.digest()))?,
        ))
    }
}
