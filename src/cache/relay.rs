//! This store as the remote of other hosts: the links that they send and ask for under `ac/`.

use super::Cache;
use super::names::FRESH_FOR;
use crate::digest::{Blob, Digest};
use crate::error::{Result, err};
use crate::names::action_result::{Link, MAX_RESULT};
use crate::names::{NameKey, NameKind};
use crate::pack::Index;
use crate::policy::Policy;
use crate::remote::Key;
use crate::store::{Origin, Record, Role, Update, Upload};

impl Cache {
    /// The link of the name that has `hash` on this host, whatever its kind.
    pub(crate) fn local_link(&self, policy: Policy, hash: Digest) -> Result<Option<Link>> {
        use NameKind::{Index, Prefix, Ref, Save, Tool};
        // Without an answer, the old value is better than none. And the asking host may be the one that is asked.
        let (policy, briefly) = (policy.afresh(), policy.afresh().briefly());
        for key in [Tool, Ref, Save, Prefix, Index].map(|kind| kind.at(hash)) {
            if self.store.read_name(&key)?.is_none_or(|record| record.is_private) {
                continue;
            }
            let record = match key.kind {
                Prefix => self
                    .load_prefix(briefly, &key)
                    .and_then(|()| self.saves_under(&key))?
                    .into_iter()
                    .next(),
                Index => self.local_name(policy, &key)?,
                _ => self
                    .load_name(briefly, &key, FRESH_FOR)
                    .and_then(|()| self.local_name(policy, &key))?,
            };
            let Some(record) = record else { continue };
            // A host that reads a tree from its packs never asks for the root, which the ref lives by.
            self.store.record_use(record.target.digest());
            self.store.record_name_use(&key, None);
            return Ok(self
                .find(policy, record.target.digest())?
                .and_then(|blob| link_of(key.kind, record, blob)));
        }
        Ok(None)
    }

    /// What this host's own remote has. It joins no other lookup of `hash`, which may be waiting for the very
    /// server that asks.
    pub(crate) fn passed_on_value(&self, policy: Policy, hash: Digest) -> Result<Option<Vec<u8>>> {
        self.remote_value(policy, Key::Name(hash), MAX_RESULT)
    }

    /// Queues an object that a host was about to send. This host's own remote may have it only in a pack.
    pub(crate) fn pass_on(&self, digest: Digest) -> Result<()> {
        if self.store.queues(Origin::Tool) && !self.store.is_queued(Upload::Object(digest))? {
            let _blocking = crate::wait::disk()?;
            self.with_space(0, || self.store.queue_object(digest, None, Origin::Tool, None))?;
        }
        Ok(())
    }

    /// Takes in `value`, which resembles a ref, and queues it to be passed on.
    pub(crate) fn receive_link(
        &self,
        policy: Policy,
        role: Role,
        hash: Digest,
        value: &[u8],
    ) -> Result<()> {
        let is_allowed = |link: &Link| {
            role == Role::Owner || matches!(link, Link::Tool(key, ..) if key.name().hash == hash)
        };
        let link = Link::decode(value).filter(is_allowed).ok_or_else(|| {
            err!(Denied, "it would pass for a ref or a save, which only a host with the store's own token may send")
        })?;
        let misplaced = || err!(Invalid, "it is the entry of another key");
        let (key, record) = match link {
            Link::Ref(target, _) => {
                (NameKind::Ref.at(hash), Record::new(&NameKind::Ref.at(hash), target))
            }
            Link::Tool(key, note, body) if key.name().hash == hash => {
                // Nx runs a cached task's outputs as they are, so a later job must not swap them.
                if key.space() == "nx" && self.local_name(Policy::LOCAL, &key.name())?.is_some() {
                    return Ok(());
                }
                (
                    key.name(),
                    Record {
                        note,
                        size: body.size,
                        ..Record::new(&key.name(), body.digest.into())
                    },
                )
            }
            // A manifest is its tree's index too, and as such it says nothing of the key.
            Link::Manifest(blob)
                if let Some(save) = self.open_save(policy, blob.digest)?
                    && NameKey::index_of(save.manifest.tree.root.digest).hash != hash =>
            {
                let key = save.manifest.key.name();
                if key.hash != hash {
                    // The key comes too, and brings its prefixes with it.
                    return save
                        .prefixes()
                        .any(|it| it.hash == hash)
                        .then_some(())
                        .ok_or_else(misplaced);
                }
                self.link_save(&save, &save.record(), None)?;
                (key, save.record())
            }
            Link::Manifest(blob) => {
                let index = Index::load(&self.store, blob.digest)?;
                let index = index
                    .ok_or_else(|| err!(Missing, "its manifest is not here; send that first"))?;
                let key =
                    Some(NameKey::index_of(index.tree.root.digest)).filter(|key| key.hash == hash);
                let key = key.ok_or_else(misplaced)?;
                (key.clone(), Record::new(&key, blob.digest.into()))
            }
            Link::Tool(..) => return Err(misplaced()),
            Link::Format2Index(_) => {
                return Err(err!(Invalid, "it names packs of an older format; upgrade that host"));
            }
        };
        self.update_name(&key, None, |old| {
            let mut record = Record { route: policy.route, ..record.clone() };
            if let Some(old) = old.filter(|_| key.kind == NameKind::Ref) {
                (record.key, record.owner) = (old.key, old.owner);
            }
            Ok(Update::Set(record))
        })?;
        Ok(())
    }
}

/// What stands on a remote for a name whose target is `blob`.
pub(super) fn link_of(kind: NameKind, record: Record, blob: Blob) -> Option<Link> {
    match kind {
        NameKind::Ref => Some(Link::Ref(record.target, blob.size)),
        NameKind::Tool => Some(Link::Tool(record.key.try_into().ok()?, record.note, blob)),
        NameKind::Save | NameKind::Prefix | NameKind::Index => Some(Link::Manifest(blob)),
        NameKind::Pin | NameKind::Action => None,
    }
}
