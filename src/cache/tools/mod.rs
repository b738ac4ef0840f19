//! What build tools and other hosts ask of the cache: keys, tokens, and the entries of a remote.

mod keys;
mod own_names;
mod relay;

use std::sync::Arc;
use std::time::SystemTime;

use derive_new::new;
use serde::{Deserialize, Serialize};

pub(crate) use keys::{Hit, ToolKeys};
pub(super) use own_names::OwnNames;
pub(crate) use relay::Relay;

use super::{Caller, Catalog, Response, Session};
use crate::digest::Blob;
use crate::error::{Result, err};
use crate::namespace::{Space, ToolKey};
use crate::store::{self, Role, ServerInfo, Spaces, Tokens, Traffic};
use crate::wait::Wait;

/// The spelling of each request is part of the control protocol.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum ToolRequest {
    /// Holds the body for the session. An outage is a miss.
    Get(ToolKey),
    /// Points the key at a body that is published, and holds that for the session.
    Put(ToolKey, Blob),
    MayWrite,
    List {
        space: Space,
        prefix: String,
        shard: u8,
    },
    Remove(ToolKey),
    Token {
        read_only: bool,
        renew: bool,
    },
}

impl ToolRequest {
    pub fn is_write(&self) -> bool {
        matches!(
            self,
            Self::Put(..) | Self::MayWrite | Self::Remove(_) | Self::Token { renew: true, .. }
        )
    }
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

/// It leaves the token out, since an answer may be quoted in an error.
impl std::fmt::Debug for Grant {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Grant").finish_non_exhaustive()
    }
}

#[derive(new)]
pub(super) struct Tools {
    session: Arc<store::Session>,
    tokens: Arc<Tokens>,
    spaces: Arc<Spaces>,
    catalog: Arc<Catalog>,
    keys: Arc<ToolKeys>,
}

impl Tools {
    pub fn run(
        &self,
        wait: Wait,
        session: &Session,
        caller: Caller,
        request: &ToolRequest,
    ) -> Result<Response> {
        let here = wait.locally().disk()?;
        let hold = |blob: Blob| {
            self.catalog.obtain(here, blob.digest.into(), &()).map(|hold| session.keep(hold))
        };
        match request {
            ToolRequest::Put(..) | ToolRequest::Remove(_) | ToolRequest::MayWrite
                if !caller.is_trusted =>
            {
                Err(err!(
                    Denied,
                    "only root and the store's owner write keys through a mount without --trust-users"
                ))
            }
            ToolRequest::MayWrite => Ok(Response::Done),
            ToolRequest::Get(key) => {
                let hit = self.keys.open(*wait, key);
                let size = hit.as_ref().ok().and_then(|hit| Some(hit.as_ref()?.reader.blob.size));
                self.spaces.count(key.space(), size.map_or(Traffic::Miss, Traffic::Hit));
                let Some(Hit { reader, written, .. }) = hit? else {
                    return Ok(Response::Body(None));
                };
                hold(reader.blob)
                    .map(|()| Response::Body(Some(Body { blob: reader.blob, written })))
            }
            ToolRequest::Put(key, blob) => {
                hold(*blob)?;
                let blob = self.catalog.find(*here, blob.digest)?.unwrap_or(*blob);
                self.keys
                    .set(wait.sharing_syncs().disk()?, caller, key, "", blob)
                    .map(|()| Response::Done)
            }
            ToolRequest::List { space, prefix, shard } => {
                self.keys.list(wait, space, prefix, *shard).map(Response::Keys)
            }
            ToolRequest::Remove(key) => match self.keys.remove(wait, key)? {
                true => Ok(Response::Done),
                false => Err(err!(
                    Missing,
                    "there is no key {:?} in {} on this host",
                    key.path(),
                    key.space()
                )),
            },
            &ToolRequest::Token { read_only, renew } => {
                self.grant(wait, caller, read_only, renew).map(Response::Grant)
            }
        }
    }

    fn grant(&self, wait: Wait, caller: Caller, read_only: bool, renew: bool) -> Result<Grant> {
        let mut servers = self.session.servers()?;
        let own = servers.iter().position(|server| server.pid == self.session.pid());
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
        Ok(Grant {
            token: self.tokens.get(wait, role, renew)?,
            read_only: role == Role::Reader,
            server,
        })
    }
}
