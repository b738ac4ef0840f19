//! What build tools ask of the cache: keys, each of which points at a body, which is an object.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::saves::ListedKey;
use super::write::Published;
use super::{Cache, Principal, Reader, Session, Size};
use crate::digest::{Blob, Digest};
use crate::error::{Result, err};
use crate::names::action_result::MAX_NOTE;
use crate::names::{NameKey, NameKind, Scope, Space, ToolKey};
use crate::policy::{Asks, Policy};
use crate::store::{Area, Domain, KeyUse, LockKey, Record, Role, Traffic, Verify};

pub(crate) struct Hit {
    pub reader: Reader,
    /// What the tool put beside the body.
    pub note: String,
    pub written: SystemTime,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Body {
    pub blob: Blob,
    pub written: SystemTime,
}

impl Cache {
    /// The body in the nearest scope, from the remote if need be. That has two seconds to say that it has it.
    pub(crate) fn open_key(
        &self,
        policy: Policy,
        scope: &Scope,
        key: &ToolKey,
    ) -> Result<Option<Hit>> {
        self.open_nearest(policy, &key.name().seen_from(scope))
    }

    fn open_nearest(&self, policy: Policy, names: &[NameKey]) -> Result<Option<Hit>> {
        let open = |policy: Policy, Record { target, note, written, size, .. }| {
            // Without a size, the file is opened at once, which saves a `stat`. A damaged one is set aside.
            let size = if policy.asks == Asks::Never { Size::Unknown } else { Size::AtMost(size) };
            let reader = self.open_object(policy, target.digest(), size, Verify::AsSet)?;
            Ok(reader.map(|reader| Hit { reader, note, written }))
        };
        let asking =
            if policy.asks == Asks::Never { policy } else { Policy::MOUNT.along(policy.route) };
        Ok(self.find_nearest((policy, asking.briefly()), names, open)?.map(|(_, hit)| hit))
    }

    /// As [`Self::open_key`], for a command. It counts the hit or the miss, and holds the body for the session.
    pub(super) fn hold_key(
        &self,
        session: &Session,
        principal: &Principal,
        key: &ToolKey,
    ) -> Result<Option<Body>> {
        let hit = self.open_key(Policy::COMMAND, &principal.scope, key);
        let size = hit.as_ref().ok().and_then(|hit| Some(hit.as_ref()?.reader.blob.size));
        let used = KeyUse::new(key.space(), key.path(), principal.actor());
        self.store.log_traffic(size.map_or(Traffic::Miss, Traffic::Hit), used);
        let Some(Hit { reader, written, .. }) = hit? else { return Ok(None) };
        session.keep(self.protect(reader.blob.digest.into())?);
        Ok(Some(Body { blob: reader.blob, written }))
    }

    /// Points `key` at `body`, which the caller holds. It never waits for the remote.
    pub(crate) fn set_key(
        &self,
        principal: &Principal,
        key: &ToolKey,
        note: &str,
        body: Blob,
    ) -> Result<()> {
        principal.check_may_write(Role::Tool)?;
        if note.len() > MAX_NOTE || note.contains(char::is_control) {
            return Err(err!(
                Invalid,
                "what goes with the key {key} is over the limit of 512 bytes"
            ));
        }
        let name = key.name().within(&principal.scope);
        let record = Record {
            note: note.into(),
            size: body.size,
            ..principal.record(&name, body.digest.into())
        };
        self.update_name(&name, principal.caller.user(), |old| {
            Ok(record.clone().over(old.as_ref()))
        })?;
        let used = KeyUse::new(key.space(), key.path(), principal.actor());
        self.store.log_traffic(Traffic::Write(body.size), used);
        Ok(())
    }

    /// As [`Self::set_key`], for a command that has published the body. It holds that for the session.
    pub(super) fn set_held_key(
        &self,
        session: &Session,
        principal: &Principal,
        key: &ToolKey,
        body: Digest,
    ) -> Result<()> {
        session.keep(self.obtain(Policy::LOCAL, body.into(), &())?);
        self.set_key(
            principal,
            key,
            "",
            Blob { digest: body, size: self.store.object_size(body)?.unwrap_or(0) },
        )
    }

    /// As [`Self::set_key`], with what `publish` gives, unless the key has a valid body in that scope, here or on the remote.
    pub(crate) fn set_key_once(
        &self,
        policy: Policy,
        principal: &Principal,
        key: &ToolKey,
        publish: impl FnOnce() -> Result<Published>,
    ) -> Result<()> {
        let name = key.name().within(&principal.scope);
        let lock = self.store.locks.try_lock(LockKey::of(
            Domain::Task,
            Digest::of(format!("digestfs once\0{}", name.hash)),
        ))?;
        if lock.is_none() || self.open_nearest(policy, &[name])?.is_some() {
            return Err(err!(Conflict, "{key} is there already, and is written only once"));
        }
        publish().and_then(|body| self.set_key(principal, key, "", body.blob))
    }

    /// The keys of one shard whose bodies are here. All saves are in the first.
    pub(super) fn list_space(
        &self,
        principal: &Principal,
        space: &Space,
        prefix: &str,
        shard: u8,
    ) -> Result<Vec<ListedKey>> {
        if space.as_str() == Space::SAVES {
            return if shard == 0 { self.list_saves(principal, prefix) } else { Ok(Vec::new()) };
        }
        let (mut listed, start) = (Vec::new(), format!("{}/", space.as_str()));
        for kind in [NameKind::Tool]
            .into_iter()
            .chain((space.as_str() == Space::ACTIONS).then_some(NameKind::Action))
        {
            for name in self.store.list_names(Area::Names(kind, shard))? {
                if let Some((record, used)) = self.store.read_name_with_use(&name)?
                    && let Some(path) =
                        record.key.strip_prefix(if kind == NameKind::Tool { &*start } else { "" })
                    && path.starts_with(prefix)
                    && principal.sees(&record)
                    && self.store.is_live(kind, &record)?
                    && let Some(size) = self.store.object_size(record.target.digest())?
                {
                    listed.push(ListedKey::new(path, &record, used, record.target, [size; 2]));
                }
            }
        }
        Ok(listed)
    }
}
