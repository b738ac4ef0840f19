//! Which saves this host knows, as one user sees them.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::sync::Arc;
use std::time::SystemTime;

use derive_new::new;
use serde::{Deserialize, Serialize};

use crate::cache::Caller;
use crate::cache::upstream::Upstream;
use crate::clock;
use crate::digest::Digest;
use crate::error::Result;
use crate::id::Id;
use crate::namespace::{NameKey, Namespace, SaveKey};
use crate::store::{Area, Label, Names, Objects, Record};
use crate::tree::save::{Manifest, unpacked_size};
use crate::wait::Wait;

/// How many saves under one prefix a restore tries.
const MOST_CANDIDATES: usize = 32;
const MOST_SIMILAR: usize = 4;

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
}

pub(in crate::cache) struct Known {
    pub name: NameKey,
    pub is_synced: bool,
    pub save: Digest,
    pub label: Label,
}

#[derive(new)]
pub(in crate::cache) struct SaveList {
    names: Arc<Names>,
    objects: Arc<Objects>,
    upstream: Arc<Upstream>,
}

impl SaveList {
    fn live(&self, name: &NameKey) -> Result<Option<Record>> {
        Ok(self.names.read(name)?.filter(|record| !record.is_expired()))
    }

    /// The caller's own save under `key`, and then the shared one.
    pub fn exactly(&self, caller: Caller, key: &SaveKey) -> Result<Vec<Digest>> {
        let records = [self.live(&key.own(caller.uid))?, self.live(&key.shared())?];
        Ok(records.into_iter().flatten().map(|record| record.target.digest()).collect())
    }

    /// Those in `namespace` whose record and key are `wanted`, the newest first.
    pub fn search(
        &self,
        namespace: Namespace,
        wanted: impl Fn(&Record, &str) -> bool,
    ) -> Result<Vec<Known>> {
        let mut found = Vec::new();
        for name in self.names.keys(Area::Names(namespace, 0))? {
            if let Some(mut record) = self.live(&name)?
                && let Some(label) = record.label.take().filter(|label| wanted(&record, &label.key))
            {
                let (save, is_synced) = (record.target.digest(), record.synced.is_some());
                found.push(Known { name, is_synced, save, label });
            }
        }
        found.sort_by_key(|known| Reverse(known.label.written));
        Ok(found)
    }

    /// The caller's own come first.
    pub fn visible(&self, caller: Caller, prefix: &str) -> Result<Vec<Known>> {
        let is_own = |record: &Record, key: &str| {
            record.owner == Some(caller.uid) && key.starts_with(prefix)
        };
        let mut found = self.search(Namespace::OWN_SAVES, is_own)?;
        found.extend(self.search(Namespace::SAVES, |_, key| key.starts_with(prefix))?);
        Ok(found)
    }

    pub fn under(&self, caller: Caller, prefix: &SaveKey) -> Result<Vec<Digest>> {
        let found = self.visible(caller, prefix.as_str())?;
        Ok(found.iter().take(MOST_CANDIDATES).map(|known| known.save).collect())
    }

    /// The newest of those whose keys have the longest start in common with `key`.
    pub fn similar(&self, caller: Caller, key: &SaveKey) -> Result<Vec<Digest>> {
        let mut found = self.visible(caller, "")?;
        let prefixes = Vec::from_iter(key.prefixes().chain([key.clone()]));
        let common =
            |other: &str| prefixes.iter().filter(|it| other.starts_with(it.as_str())).count();
        found.sort_by_cached_key(|known| Reverse(common(&known.label.key)));
        let is_here = |save: &Digest| matches!(self.objects.stat(*save), Ok(Some(_)));
        Ok(found.iter().map(|known| known.save).filter(is_here).take(MOST_SIMILAR).collect())
    }

    /// A save that has lost a part for good is left out.
    pub fn describe(&self, _: Wait, caller: Caller, prefix: &str) -> Result<Vec<ListedKey>> {
        let mut listed = Vec::new();
        for Known { name, save, label, .. } in self.visible(caller, prefix)? {
            let Some(manifest) = Manifest::load(&self.objects, save)? else { continue };
            let (parts, shared) = (manifest.parts(), name.namespace.travels);
            let is_here = |digest| matches!(self.objects.stat(digest), Ok(Some(_)));
            if shared && self.upstream.is_set() || parts.iter().all(|part| is_here(part.digest)) {
                let used = self.names.last_use(&name)?.unwrap_or(SystemTime::UNIX_EPOCH);
                listed.push(ListedKey {
                    key: label.key,
                    id: Id::Tree(manifest.tree.root.digest),
                    size: unpacked_size(&manifest.files),
                    stored_bytes: manifest.stored_size(),
                    saved: clock::format(label.written),
                    age_seconds: clock::since(label.written).as_secs(),
                    last_used: clock::format_past(used),
                    expires: manifest.expires.map(clock::format),
                    shared,
                });
            }
        }
        Ok(listed)
    }

    /// The keys of the saves that have `digest` as their tree, their manifest or a part.
    pub fn keys_with(&self, caller: Caller, digest: Digest) -> Result<Vec<String>> {
        let mut keys = Vec::new();
        for Known { save, label, .. } in self.visible(caller, "")? {
            let has_it = |it: Manifest| {
                it.tree.root.digest == digest || it.packs().any(|pack| pack.digest == digest)
            };
            if save == digest || Manifest::load(&self.objects, save)?.is_some_and(has_it) {
                keys.push(label.key);
            }
        }
        Ok(keys)
    }

    /// The manifests and parts of all saves. They go to a remote with their key, or not at all.
    pub fn objects(&self) -> Result<HashSet<Digest>> {
        let mut objects = HashSet::new();
        for namespace in [Namespace::SAVES, Namespace::OWN_SAVES] {
            for Known { save, .. } in self.search(namespace, |_, _| true)? {
                let parts =
                    Manifest::load(&self.objects, save)?.map(|it| it.parts()).unwrap_or_default();
                objects.extend(parts.iter().map(|part| part.digest).chain([save]));
            }
        }
        Ok(objects)
    }
}
