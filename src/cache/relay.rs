//! This store as the remote of other hosts: the entries that they send and ask for under `ac/`.
//!
//! A host names an entry by its scope and by the hash that it has without one. The principal's scope is that of the entry.

use std::time::Duration;

use super::names::FRESH_FOR;
use super::{Cache, Principal};
use crate::digest::{Blob, Digest};
use crate::error::{Result, err};
use crate::names::action_result::{Link, MAX_RESULT};
use crate::names::{NameKey, NameKind, SaveKey, Scope, Stamp, ToolKey};
use crate::pack::Index;
use crate::policy::Policy;
use crate::store::{Record, Role};

impl Cache {
    /// The entry of the name that has `base` in `scope` on this host, unless that is the result of an action.
    pub(crate) fn local_entry(
        &self,
        policy: Policy,
        scope: &Scope,
        base: Digest,
    ) -> Result<Option<Vec<u8>>> {
        use NameKind::{Action, Index, Prefix, Purge, Ref, Save, Tool};
        // Without an answer, the old value is better than none. And the asking host may be the one that is asked.
        let (policy, briefly) = (policy.afresh(), policy.afresh().briefly());
        for key in
            [Ref, Index, Purge, Save, Prefix, Tool, Action].map(|kind| kind.at(base).within(scope))
        {
            if key == NameKey::purges_of(scope) {
                self.load_purges(briefly, scope)?;
            }
            let Some(stored) =
                self.store.read_name(&key)?.filter(|it| !it.is_private && it.scope == *scope)
            else {
                continue;
            };
            let key = stored.name(&key);
            let record = match key.kind {
                Action if !stored.is_removed => continue,
                Prefix => self
                    .load_prefix(briefly, &key)
                    .and_then(|()| self.saves_under(&key))?
                    .into_iter()
                    .next(),
                Index | Purge => self.local_name(policy, &key)?,
                _ => {
                    // The host that asks keeps the answer for a minute itself.
                    let fresh_for =
                        if matches!(key.kind, Ref | Save) { Duration::ZERO } else { FRESH_FOR };
                    self.load_name(briefly, &key, fresh_for)?;
                    let removal = self.store.read_name(&key)?.filter(|it| it.is_removed);
                    if removal.is_some() || key.kind == Action {
                        removal
                    } else {
                        self.local_name(policy, &key)?
                    }
                }
            };
            let Some(record) = record else { continue };
            // A host that reads a tree from its packs never asks for the root, which the ref lives by.
            self.store.record_use(record.target.digest());
            self.store.record_name_use(&key, None);
            let (stamp, blob) = (record.stamp(), self.find(policy, record.target.digest())?);
            return Ok(blob
                .and_then(|blob| link_of(key.kind, record, blob))
                .map(|link| stamp.after(link.encode())));
        }
        Ok(None)
    }

    /// What this host's own remote has. It joins no other lookup of `key`, which may be waiting for the very
    /// server that asks.
    pub(crate) fn passed_on_entry(&self, policy: Policy, key: &NameKey) -> Result<Option<Vec<u8>>> {
        self.remote_value(policy, key.into(), MAX_RESULT + Stamp::MAX_SIZE as u64)
    }

    /// Takes in `entry`, which resembles a ref, and queues it to be passed on. Only the owner writes a name that does not
    /// follow from what the entry says.
    pub(crate) fn receive_entry(
        &self,
        policy: Policy,
        principal: &Principal,
        base: Digest,
        entry: &[u8],
    ) -> Result<()> {
        let (scope, (link, stamp)) = (&principal.scope, Stamp::split(entry));
        let misplaced = || err!(Denied, "it would pass for a ref, a save or another key");
        let check = |key: NameKey| {
            principal.check_may_write(match key.kind {
                NameKind::Tool | NameKind::Action => Role::Tool,
                NameKind::Save | NameKind::Prefix | NameKind::Purge => Role::Job,
                _ => Role::Owner,
            })?;
            let is_in_place = key.hash == base
                && (scope.is_root() || !matches!(key.kind, NameKind::Ref | NameKind::Index));
            is_in_place.then(|| key.within(scope)).ok_or_else(misplaced)
        };
        let received = |key: &NameKey, target| {
            Record { route: policy.route, ..Record::new(key, target) }.relayed(stamp.clone())
        };
        let (key, record) = match Link::decode(link).ok_or_else(misplaced)? {
            Link::Ref(target, _) => {
                check(NameKind::Ref.at(base)).map(|key| (key.clone(), received(&key, target)))?
            }
            Link::Tool(tool, note, body) => {
                let key = check(tool.name())?;
                // Nx runs a cached task's outputs as they are, so a later job must not swap them.
                if tool.space() == "nx" && self.local_name(Policy::LOCAL, &key)?.is_some() {
                    return Ok(());
                }
                (
                    key.clone(),
                    Record { note, size: body.size, ..received(&key, body.digest.into()) },
                )
            }
            Link::Removed(kind, text) => {
                let key = check(match kind {
                    NameKind::Save => text.parse::<SaveKey>()?.name(),
                    NameKind::Tool => ToolKey::try_from(text)?.name(),
                    NameKind::Ref | NameKind::Action => kind.at(base),
                    _ => return Err(misplaced()),
                })?;
                (key.clone(), received(&key, Digest::EMPTY.into()).into_removal())
            }
            Link::Purges(more) => {
                return self.merge_purges(
                    &check(NameKey::purges_of(&Scope::default()))?,
                    &more,
                    None,
                );
            }
            Link::Manifest(blob) => {
                principal.check_may_write(Role::Job)?;
                // A manifest is its tree's index too, and as such it says nothing of the key.
                match self.open_save(policy, blob.digest)? {
                    Some(save) if save.manifest.key.name().hash == base => {
                        let key = check(save.manifest.key.name())?;
                        let record = Record {
                            expires: save.manifest.expires,
                            ..received(&key, blob.digest.into())
                        };
                        self.link_save(&save, &record, principal.rights.role == Role::Owner)?;
                        (key, record)
                    }
                    // The key comes too, and brings its prefixes with it.
                    Some(save) if save.prefixes(&Scope::default()).any(|it| it.hash == base) => {
                        return Ok(());
                    }
                    _ => {
                        principal.check_may_write(Role::Owner)?;
                        let index = Index::load(&self.store, blob.digest)?;
                        let index = index.ok_or_else(|| {
                            err!(Missing, "its manifest is not here; send that first")
                        })?;
                        let key = check(NameKey::index_of(index.tree.root.digest))?;
                        (key.clone(), received(&key, blob.digest.into()))
                    }
                }
            }
            Link::Format2Index(_) => {
                return Err(err!(Invalid, "it names packs of an older format; upgrade that host"));
            }
        };
        self.update_name(&key, None, |old| {
            let mut record = record.clone();
            old.as_ref()
                .filter(|_| key.kind == NameKind::Ref)
                .inspect(|old| record.key.clone_from(&old.key));
            // An index has no order, and what a user keeps private gives way.
            Ok(record
                .over(old.as_ref().filter(|old| key.kind != NameKind::Index && !old.is_private)))
        })?;
        Ok(())
    }
}

/// What stands on a remote for a name whose target is `blob`.
pub(super) fn link_of(kind: NameKind, record: Record, blob: Blob) -> Option<Link> {
    match kind {
        // The remote is not told what a ref is called.
        _ if record.is_removed => Some(Link::Removed(
            kind,
            if kind == NameKind::Ref { String::new() } else { record.key },
        )),
        NameKind::Ref => Some(Link::Ref(record.target, blob.size)),
        NameKind::Tool => Some(Link::Tool(record.key.try_into().ok()?, record.note, blob)),
        NameKind::Save | NameKind::Prefix | NameKind::Index => Some(Link::Manifest(blob)),
        NameKind::Purge => Some(Link::Purges(record.purges)),
        NameKind::Pin | NameKind::Action => None,
    }
}
