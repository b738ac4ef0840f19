//! What build tools ask of the cache: keys, and the results of actions.

use std::collections::BTreeSet;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::objects::is_present;
use super::saves::{ListedKey, read_whole};
use super::write::Published;
use super::{Cache, Principal, Reader, Session, Size};
use crate::digest::{Blob, Digest};
use crate::error::{ErrorKind, Result, err};
use crate::names::action_result::{self, MAX_NOTE, MAX_RESULT};
use crate::names::{NameKey, NameKind, Scope, Space, ToolKey};
use crate::policy::{Asks, Policy};
use crate::store::{Area, Domain, LockKey, MAPPABLE_SIZE, Record, Role, Traffic, Verify};
use crate::{parallel, wait};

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

/// Keys. Each points at a body, which is an object.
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
        self.store.count_traffic(key.space(), size.map_or(Traffic::Miss, Traffic::Hit));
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
        self.store.count_traffic(key.space(), Traffic::Write(body.size));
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

/// The results of actions.
impl Cache {
    /// The first of `names` whose result names only blobs that are valid here or on the remote. Each then counts as used:
    /// Bazel takes a hit without its outputs, and fails the build if one is gone when it needs it. `loading` is the policy
    /// for the name itself.
    pub(crate) fn get_action(
        &self,
        policy: Policy,
        loading: Policy,
        names: &[NameKey],
    ) -> Result<Option<(NameKey, Record)>> {
        self.find_nearest((policy, loading), names, |policy, record| {
            let outputs = self.outputs_of(policy, record.target.digest())?;
            Ok(outputs.map_or(Ok(false), |outputs| self.renew(policy, outputs))?.then_some(record))
        })
    }

    /// The blobs that a result names, those in its trees too. `None` if it or one of those trees cannot be had.
    pub(super) fn outputs_of(
        &self,
        policy: Policy,
        result: Digest,
    ) -> Result<Option<BTreeSet<Digest>>> {
        let Some((mut outputs, trees)) =
            self.parse(Policy::LOCAL, result, action_result::outputs)?
        else {
            return Ok(None);
        };
        for tree in trees {
            let Some(mut files) = self.parse(policy, tree, action_result::files_of_inline_tree)?
            else {
                return Ok(None);
            };
            outputs.append(&mut files);
            outputs.insert(tree);
        }
        Ok(Some(outputs))
    }

    pub(super) fn parse<T>(
        &self,
        policy: Policy,
        digest: Digest,
        parse: impl FnOnce(&[u8]) -> T,
    ) -> Result<Option<T>> {
        let Some(Blob { size, .. }) =
            self.find(policy, digest)?.filter(|blob| blob.size <= MAX_RESULT)
        else {
            return Ok(None);
        };
        if size == 0 {
            return Ok(Some(parse(&[])));
        }
        let _blocking = (size >= MAPPABLE_SIZE).then(wait::disk).transpose()?;
        let copy = self.valid_copy(policy, digest, Size::AtMost(MAX_RESULT), Verify::AsSet)?;
        copy.map(|copy| read_whole(&copy).map(|(bytes, _memory)| parse(&bytes))).transpose()
    }

    fn renew(&self, policy: Policy, outputs: BTreeSet<Digest>) -> Result<bool> {
        let mut absent = Vec::new();
        for digest in outputs {
            // A remover that is past its look at the last use ends first, and a later one sees this use.
            let _hold = self.protect(digest.into())?;
            self.store.record_use(digest);
            if !self.is_readable(Policy::LOCAL, digest)? {
                absent.push(digest);
            }
        }
        if absent.is_empty() || !self.has_remote() || policy.asks == Asks::Never {
            return Ok(absent.is_empty());
        }
        let _blocking = wait::remote(policy)?;
        is_present(parallel::for_each(self.transfers(), absent, |digest| {
            self.require(policy, digest.into())
        }))
    }

    pub(super) fn check_result(&self, result: Digest) -> Result<()> {
        let check = |bytes: &[u8]| action_result::check_is_no_ref(bytes, ErrorKind::Denied);
        self.parse(Policy::LOCAL, result, check)?.unwrap_or(Ok(()))
    }
}
