//! What build tools ask of the cache: keys, the results of actions, and tokens.

use std::collections::BTreeSet;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::objects::is_present;
use super::saves::{ListedKey, read_whole};
use super::write::Published;
use super::{Cache, Caller, Reader, Session, Size};
use crate::digest::{Blob, Digest};
use crate::error::{ErrorKind, Result, err};
use crate::names::action_result::{self, MAX_NOTE, MAX_RESULT};
use crate::names::{NameKey, NameKind, Space, ToolKey};
use crate::policy::{Asks, Policy};
use crate::store::{
    Area, Domain, LockKey, MAPPABLE_SIZE, Record, Role, ServerInfo, Traffic, Update, Verify,
};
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

/// A token, and where to use it.
#[derive(Serialize, Deserialize)]
pub(crate) struct Grant {
    pub token: String,
    pub read_only: bool,
    pub server: Option<ServerInfo>,
}

/// Keys. Each points at a body, which is an object.
impl Cache {
    /// The body, from the remote if need be. That has two seconds to say that it has it.
    pub(crate) fn open_key(&self, policy: Policy, key: &ToolKey) -> Result<Option<Hit>> {
        let name = key.name();
        let open = |policy, Record { target, note, written, .. }, size| {
            let reader = self.open_object(policy, target.digest(), size, Verify::AsSet)?;
            Result::Ok(reader.map(|reader| Hit { reader, note, written }))
        };
        // The usual case. Without a size, the file is opened at once, which saves a `stat`. A damaged one is set aside.
        if let Some((record, last_use)) = self.store.read_name_with_use(&name)? {
            self.refresh_later(&name, &record);
            if let hit @ Some(_) = open(Policy::LOCAL, record, Size::Unknown)? {
                self.store.record_name_use(&name, Some(last_use));
                return Ok(hit);
            }
        }
        let asking =
            if policy.asks == Asks::Never { policy } else { Policy::MOUNT.along(policy.route) };
        let Some(record) = self.get_name(asking.briefly(), &name)? else { return Ok(None) };
        let size = Size::AtMost(record.size);
        open(policy, record, size)
    }

    /// As [`Self::open_key`], for a command. It counts the hit or the miss, and holds the body for the session.
    pub(super) fn hold_key(&self, session: &Session, key: &ToolKey) -> Result<Option<Body>> {
        let hit = self.open_key(Policy::COMMAND, key);
        let size = hit.as_ref().ok().and_then(|hit| Some(hit.as_ref()?.reader.blob.size));
        self.store.count_traffic(key.space(), size.map_or(Traffic::Miss, Traffic::Hit));
        let Some(Hit { reader, written, .. }) = hit? else { return Ok(None) };
        session.keep(self.protect(reader.blob.digest.into())?);
        Ok(Some(Body { blob: reader.blob, written }))
    }

    /// Points `key` at `body`, which the caller holds. It never waits for the remote.
    pub(crate) fn set_key(
        &self,
        caller: Caller,
        key: &ToolKey,
        note: &str,
        body: Blob,
    ) -> Result<()> {
        check_may_write(caller)?;
        if note.len() > MAX_NOTE || note.contains(char::is_control) {
            return Err(err!(
                Invalid,
                "what goes with the key {key} is over the limit of 512 bytes"
            ));
        }
        let name = key.name();
        let record =
            Record { note: note.into(), size: body.size, ..Record::new(&name, body.digest.into()) };
        self.update_name(&name, caller.user(), |_| Ok(Update::Set(record.clone())))?;
        self.store.count_traffic(key.space(), Traffic::Write(body.size));
        Ok(())
    }

    /// As [`Self::set_key`], for a command that has published the body. It holds that for the session.
    pub(super) fn set_held_key(
        &self,
        session: &Session,
        caller: Caller,
        key: &ToolKey,
        body: Digest,
    ) -> Result<()> {
        session.keep(self.obtain(Policy::LOCAL, body.into(), &())?);
        self.set_key(
            caller,
            key,
            "",
            Blob { digest: body, size: self.store.object_size(body)?.unwrap_or(0) },
        )
    }

    /// As [`Self::set_key`], with what `publish` gives, unless the key has a valid body here or on the remote.
    pub(crate) fn set_key_once(
        &self,
        policy: Policy,
        key: &ToolKey,
        publish: impl FnOnce() -> Result<Published>,
    ) -> Result<()> {
        let lock = LockKey::of(Domain::Task, Digest::of(format!("digestfs once\0{key}")));
        let lock = self.store.locks.try_lock(lock)?;
        if lock.is_none() || self.open_key(policy, key)?.is_some() {
            return Err(err!(Conflict, "{key} is there already, and is written only once"));
        }
        publish().and_then(|body| self.set_key(Caller::own(), key, "", body.blob))
    }

    /// Removes a key of any space from this host.
    pub(super) fn remove_in_space(&self, caller: Caller, space: &Space, key: &str) -> Result<()> {
        if space.as_str() == Space::SAVES {
            return self.remove_save(caller, &key.parse()?);
        }
        check_may_write(caller)?;
        match self.remove_key(&ToolKey::new(space.as_str(), key)?.name())? {
            true => Ok(()),
            false => {
                Err(err!(Missing, "there is no key {key:?} in {} on this host", space.as_str()))
            }
        }
    }

    /// The keys of one shard whose bodies are here. All saves are in the first.
    pub(super) fn list_space(
        &self,
        caller: Caller,
        space: &Space,
        prefix: &str,
        shard: u8,
    ) -> Result<Vec<ListedKey>> {
        if space.as_str() == Space::SAVES {
            return if shard == 0 { self.list_saves(caller, prefix) } else { Ok(Vec::new()) };
        }
        let mut listed = Vec::new();
        for name in self.store.list_names(Area::Names(NameKind::Tool, shard))? {
            if let Some((record, used)) = self.store.read_name_with_use(&name)?
                && let Some((own_space, path)) = record.key.split_once('/')
                && own_space == space.as_str()
                && path.starts_with(prefix)
                && let Some(size) = self.store.object_size(record.target.digest())?
            {
                listed.push(ListedKey::new(path, &record, used, record.target, [size; 2]));
            }
        }
        Ok(listed)
    }

    pub(super) fn grant(&self, caller: Caller, read_only: bool, renew: bool) -> Result<Grant> {
        let mut servers = self.store.servers()?;
        let own = servers.iter().position(|server| server.pid == self.store.pid());
        if !caller.is_privileged && renew {
            return Err(err!(Denied, "only root and the store's owner can renew a token"));
        }
        if !caller.is_privileged && own.is_none() {
            return Err(err!(Denied, "a mount gives other users a token only if it has --listen"));
        }
        let role = match caller {
            _ if read_only || !caller.is_trusted => Role::Reader,
            Caller { is_privileged: false, .. } => Role::Writer,
            _ => Role::Owner,
        };
        let best = own.or(servers.iter().position(|server| !server.read_only));
        let server = (!servers.is_empty()).then(|| servers.remove(best.unwrap_or(0)));
        Ok(Grant { token: self.store.token(role, renew)?, read_only: role == Role::Reader, server })
    }
}

pub(super) fn check_may_write(caller: Caller) -> Result<()> {
    let denied = || {
        err!(
            Denied,
            "only root and the store's owner write keys through a mount without --trust-users"
        )
    };
    caller.is_trusted.then_some(()).ok_or_else(denied)
}

/// The results of actions.
impl Cache {
    /// The action's record, if every blob that its result names is valid here or on the remote. Each then counts as used:
    /// Bazel takes a hit without its outputs, and fails the build if one is gone when it needs it. `loading` is the policy
    /// for the name itself.
    pub(crate) fn get_action(
        &self,
        policy: Policy,
        loading: Policy,
        key: &NameKey,
    ) -> Result<Option<Record>> {
        // A damaged result is set aside in the first round, and may come from the remote in the second.
        for _ in 0..2 {
            let Some(record) = self.get_name(loading, key)? else { break };
            match self.outputs_of(policy, record.target.digest())? {
                Some(outputs) => return Ok(self.renew(policy, outputs)?.then_some(record)),
                None if self.store.has_object(record.target.digest())? => break,
                None => {}
            }
        }
        Ok(None)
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
        if absent.is_empty() || !self.has_remote() {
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
