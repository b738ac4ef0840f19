//! This store as the remote of other hosts: the links that they send and ask for under `ac/`.

use std::sync::Arc;

use derive_new::new;

use super::own_names::{OwnName, OwnNames};
use crate::cache::entries::Entries;
use crate::cache::saves::{Manifests, SaveKeys, SaveList, tree_hint};
use crate::cache::upstream::Upstream;
use crate::cache::{Catalog, Resolver, loading};
use crate::digest::Digest;
use crate::error::{ErrorKind, Result, err};
use crate::namespace::Namespace;
use crate::namespace::action_result::{self, Link, MAX_REF, Meaning};
use crate::remote::Key;
use crate::store::{Names, Record, RemoteItem, Role};
use crate::wait::Wait;

#[derive(new)]
#[new(visibility = "pub(in crate::cache)")]
pub(crate) struct Relay {
    names: Arc<Names>,
    upstream: Arc<Upstream>,
    entries: Arc<Entries>,
    own_names: Arc<OwnNames>,
    catalog: Arc<Catalog>,
    resolver: Arc<Resolver>,
    manifests: Arc<Manifests>,
    save_list: Arc<SaveList>,
    save_keys: Arc<SaveKeys>,
}

impl Relay {
    /// Why the remote is down, if this process knows that it is.
    pub fn outage(&self) -> Option<String> {
        self.upstream.outage()
    }

    /// The link that this host has under `hash`: one that it was sent, or that of a name of its own.
    pub fn link_here(&self, wait: Wait, hash: Digest) -> Result<Option<Vec<u8>>> {
        let Some(entry) = self.entries.read(hash)? else {
            return self
                .own_names
                .find(wait, hash)?
                .map_or(Ok(None), |name| self.link_of(wait, &name));
        };
        self.names.record_use(&Namespace::KEYS.key_of(hash));
        // Without an answer, the old value is better than none.
        let ask = || self.value_there(wait.briefly(), hash).ok()?;
        let newer = loading::is_due(&entry).then(ask).flatten();
        Ok(newer
            .filter(|it| action_result::resembles_ref(it))
            .or_else(|| Some(entry.link()?.encode())))
    }

    /// What this host's own remote has. It joins no other lookup of `hash`, which may be waiting for the very
    /// server that asks.
    pub fn value_there(&self, wait: Wait, hash: Digest) -> Result<Option<Vec<u8>>> {
        let item = RemoteItem::Name(hash);
        if !self.upstream.would_ask(*wait, item) {
            return Ok(None);
        }
        let longest = Namespace::ACTIONS.content().map_or(MAX_REF, |format| format.longest);
        self.upstream
            .ask(wait, item, |it| it.get(wait, Key::Name(hash), |body| body.read_all(longest)))
    }

    fn link_of(&self, wait: Wait, name: &OwnName) -> Result<Option<Vec<u8>>> {
        let refreshed = |loaded: Result<()>| {
            loaded.or_else(|error| match error.kind() {
                ErrorKind::Unavailable => Ok(()),
                _ => Err(error),
            })
        };
        let record = match name {
            OwnName::Ref(key) => {
                let Some(Record { target, .. }) = self.resolver.resolve(*wait.afresh(), key)?
                else {
                    return Ok(None);
                };
                let blob = self.catalog.find(*wait, target.digest())?;
                return Ok(blob.map(|blob| action_result::encode_ref(target, blob.size)));
            }
            OwnName::Save(key) => {
                refreshed(self.save_keys.load(wait, key))?;
                self.names.read(&key.shared())?
            }
            OwnName::Prefix(prefix) => {
                refreshed(self.save_keys.load_prefix(wait, prefix))?;
                let under = self
                    .save_list
                    .search(Namespace::SAVES, |_, key| key.starts_with(prefix.as_str()))?;
                under.first().map_or(Ok(None), |newest| self.names.read(&newest.name))?
            }
            // One with an owner is that user's alone.
            OwnName::SavedTree(root) => self
                .names
                .read(&Namespace::SAVED_TREES.key_of(*root))?
                .filter(|it| it.owner.is_none()),
        };
        let Some(record) = record.filter(|record| !record.is_expired()) else { return Ok(None) };
        Ok(self.catalog.find(*wait, record.target.digest())?.map(action_result::encode_save))
    }

    /// Takes in `value`, which resembles a ref, and queues it to be passed on.
    pub fn receive(&self, wait: Wait, role: Role, hash: Digest, value: &[u8]) -> Result<()> {
        let link = Link::decode(value).filter(|link| link.meaning().is_some());
        let link = link.filter(|link| role == Role::Owner || link.is_key_at(hash)).ok_or_else(|| {
            err!(Denied, "it would pass for a ref or a save, which only a host with the store's own token may send")
        })?;
        let misplaced = || err!(Invalid, "it is the entry of another key");
        match link.meaning() {
            Some(Meaning::Save) => {
                let save = self.manifests.get(wait, link.blob.digest)?;
                let save =
                    save.ok_or_else(|| err!(Missing, "its manifest is not here; send that first"))?;
                let (key, tree) = (&save.manifest.key, tree_hint(save.manifest.tree.root.digest));
                let mut entries = key
                    .prefixes()
                    .map(|it| it.as_remote_prefix())
                    .chain([key.shared().hash(), tree.digest()]);
                if entries.any(|entry| entry == hash) {
                    self.save_keys.receive(wait, &save)
                } else {
                    Err(misplaced())
                }
            }
            Some(Meaning::Key(..)) if !link.is_key_at(hash) => Err(misplaced()),
            _ => {
                self.entries.write(
                    wait,
                    hash,
                    &Record::of_entry(link.clone(), wait.route),
                    None,
                )?;
                // The entry can be evicted, and would then uncover the value that it has replaced.
                match self.own_names.find(wait, hash) {
                    Ok(Some(OwnName::Ref(key))) => self.entries.take_ref(*wait, &key),
                    found => found.map(drop),
                }
            }
        }
    }
}
