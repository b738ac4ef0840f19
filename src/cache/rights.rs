//! Who asks, and which names they may read and write.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Cache;
use crate::clock;
use crate::error::{Error, Result, err};
use crate::id::Id;
use crate::names::{NameKey, Scope};
use crate::store::{Actor, Record, Rights, Role, ServerInfo};

/// Marks the uid of root or the store's owner in a container, so that nothing of theirs passes for the host's.
const CONTAINED: u32 = 1 << 31;

/// A user of the cache.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Caller {
    pub uid: u32,
    /// Whoever can open the store's directory.
    pub is_privileged: bool,
    /// Whether they write every scope and the refs, and see every digest.
    pub is_trusted: bool,
}

impl Caller {
    /// Whoever runs this process. Having opened the store, they could change it by hand.
    pub fn own() -> Self {
        Self { uid: rustix::process::geteuid().as_raw(), is_privileged: true, is_trusted: true }
    }

    /// A user of a mount of the store of `owner`.
    pub fn visitor(
        uid: u32,
        owner: u32,
        trusts_users: bool,
        is_contained: impl FnOnce() -> bool,
    ) -> Self {
        let is_owners = uid == 0 || uid == owner;
        let is_privileged = is_owners && !is_contained();
        let uid = if is_owners && !is_privileged { uid | CONTAINED } else { uid };
        Self { uid, is_privileged, is_trusted: is_privileged || trusts_users }
    }

    /// As the kernel knows the user `uid`.
    pub fn real_uid(uid: u32, owner: u32) -> u32 {
        [0, owner].into_iter().find(|real| real | CONTAINED == uid).unwrap_or(uid)
    }

    /// The uid whose uploads and saves are told apart from all others. Root and the owner answer for all.
    pub(super) fn user(self) -> Option<u32> {
        (!self.is_privileged).then_some(self.uid)
    }

    /// Whether they may be told the digests in what `uid` did. A digest lets whoever knows it read the object.
    pub(super) fn sees(self, uid: Option<u32>) -> bool {
        self.is_trusted || uid == Some(self.uid)
    }
}

/// What a command says of the job that it runs in.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct JobContext {
    pub scope: Scope,
    pub token: Option<String>,
    /// How its CI system calls it.
    pub label: String,
}

impl JobContext {
    /// As records and events have it.
    pub fn clean_label(&self) -> String {
        self.label.chars().filter(|c| !c.is_control()).take(60).collect()
    }

    pub fn actor(&self, caller: Caller) -> Actor {
        let job = Some(self.clean_label()).filter(|job| !job.is_empty());
        Actor { scope: self.scope.to_string(), job, uid: caller.user() }
    }
}

/// A caller at work in one scope, which they may read.
#[derive(Clone)]
pub(crate) struct Principal {
    pub caller: Caller,
    pub scope: Scope,
    pub rights: Rights,
    /// Whether they have neither trust nor a token.
    is_plain: bool,
    /// The one that their rights come from, if they use a mount.
    token: Option<String>,
}

impl Principal {
    /// A client of the HTTP server.
    pub fn holding(rights: Rights, scope: Scope) -> Result<Self> {
        Self { caller: Caller::own(), scope, rights, is_plain: false, token: None }.admitted()
    }

    fn admitted(self) -> Result<Self> {
        let (allowed, scope) = (&self.rights.scope, &self.scope);
        match allowed.is_in_line_with(scope) {
            true => Ok(self),
            false => Err(err!(
                Denied,
                "the token is for the scope \"{allowed}\", and cannot use the scope \"{scope}\""
            )),
        }
    }

    pub fn check_may_write(&self, role: Role) -> Result<()> {
        let (allowed, scope) = (&self.rights.scope, &self.scope);
        match () {
            () if self.is_plain => Err(err!(
                Denied,
                "only root and the store's owner write keys through a mount without --trust-users; give a token as DIGESTFS_TOKEN"
            )),
            () if self.rights.role < role => Err(err!(
                Denied,
                "the token does not allow that; get one that does from `digestfs token`"
            )),
            () if !allowed.contains(scope) => Err(err!(
                Denied,
                "the token is for the scope \"{allowed}\", and cannot write the scope \"{scope}\""
            )),
            () => Ok(()),
        }
    }

    /// False for one whose saves are private. It fails for one who may share saves, but not in this scope.
    pub(super) fn may_share_saves(&self) -> Result<bool> {
        if self.is_plain { Ok(false) } else { self.check_may_write(Role::Job).map(|()| true) }
    }

    /// Their own name, if they have any, and then the shared one. A token's holder has none: another job of the same
    /// uid could drop its token, and write that.
    pub(super) fn visible(&self, name: NameKey) -> impl Iterator<Item = NameKey> + use<> {
        let user = self.caller.user().filter(|_| self.token.is_none());
        user.map(|_| name.clone().private_to(user)).into_iter().chain([name])
    }

    /// Whether a listing shows them the save or the key.
    pub(super) fn sees(&self, record: &Record) -> bool {
        let is_own = record.owner == Some(self.caller.uid);
        self.scope.is_in_line_with(&record.scope)
            && self.rights.scope.is_in_line_with(&record.scope)
            && (is_own || !record.is_private && !self.is_plain)
    }

    pub fn job(&self) -> JobContext {
        JobContext { scope: self.scope.clone(), token: None, label: self.rights.job.clone() }
    }

    pub fn actor(&self) -> Actor {
        self.job().actor(self.caller)
    }

    /// A write of theirs, made now.
    pub(super) fn record(&self, key: &NameKey, target: Id) -> Record {
        Record {
            owner: Some(self.caller.uid),
            job: self.rights.job.clone(),
            ..Record::new(key, target)
        }
    }
}

/// A token that is asked for.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Wish {
    /// The most that it should allow.
    pub role: Role,
    pub ttl: Option<Duration>,
    pub renew: bool,
}

/// A token, and where to use it.
#[derive(Serialize, Deserialize)]
pub(crate) struct Grant {
    pub token: String,
    pub read_only: bool,
    pub server: Option<ServerInfo>,
}

fn ended_token() -> Error {
    err!(
        Denied,
        "DIGESTFS_TOKEN has expired, or is not this store's; get another from `digestfs token`"
    )
}

impl Cache {
    pub(super) fn principal(&self, caller: Caller, job: JobContext) -> Result<Principal> {
        let (label, JobContext { scope, token, .. }) = (job.clean_label(), job);
        let token = token.unwrap_or_default();
        let (valid, mut is_plain) = (self.store.rights_of(&token), false);
        let mut rights = match valid {
            // The token may be one for the remote, which would refuse any other scope.
            _ if caller.is_trusted => Rights {
                scope: Rights::claimed_by(&token).map(|it| it.scope).unwrap_or_default(),
                expires: valid.and_then(|it| it.expires),
                ..Role::Owner.into()
            },
            Some(rights) => rights,
            None if Rights::is_signed(&token) => return Err(ended_token()),
            None => {
                is_plain = true;
                Role::Reader.into()
            }
        };
        if rights.job.is_empty() {
            rights.job = label;
        }
        let token = (!caller.is_trusted && !is_plain).then_some(token);
        Principal { caller, scope, rights, is_plain, token }.admitted()
    }

    /// A token for the principal's scope, which allows no more than they may do, and for no longer.
    pub(super) fn grant(
        &self,
        principal: &Principal,
        Wish { role, ttl, renew }: Wish,
    ) -> Result<Grant> {
        let (Principal { caller, scope, rights: own, .. }, mut servers) =
            (principal, self.store.servers()?);
        let mounts = servers.iter().position(|server| server.pid == self.store.pid());
        if !caller.is_privileged && renew {
            return Err(err!(Denied, "only root and the store's owner can renew a token"));
        }
        if !caller.is_privileged && mounts.is_none() && role != Role::Job {
            return Err(err!(Denied, "a mount gives other users a token only if it has --listen"));
        }
        if !own.scope.contains(scope) {
            return Err(err!(
                Denied,
                "the token is for the scope \"{}\", and gives none for the scope \"{scope}\"",
                own.scope
            ));
        }
        let role = match role.min(own.role) {
            Role::Owner if !caller.is_privileged => Role::Tool,
            Role::Owner if !scope.is_root() => Role::Job,
            role => role,
        };
        let end = ttl.map(|ttl| {
            clock::now().checked_add(ttl).ok_or_else(|| err!(Invalid, "the time is too long"))
        });
        let expires = end.transpose()?.into_iter().chain(own.expires).min();
        let token = self
            .store
            .token(&Rights { role, scope: scope.clone(), expires, job: own.job.clone() }, renew)?;
        // Otherwise one that is asked for during a renewal would be signed with the new secret.
        if principal.token.as_ref().is_some_and(|own| self.store.rights_of(own).is_none()) {
            return Err(ended_token());
        }
        let best = mounts.or(servers.iter().position(|server| !server.read_only));
        let server = (!servers.is_empty()).then(|| servers.remove(best.unwrap_or(0)));
        Ok(Grant { token, read_only: role == Role::Reader, server })
    }
}
