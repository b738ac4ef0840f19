//! The cache's side of saves: their keys, their parts, and their trees. Packing and unpacking a job's
//! files is `transfer/save/`.

mod expanding;
mod jobs;
mod keys;
mod listing;
mod manifests;

use std::sync::Arc;

use derive_new::new;
use serde::{Deserialize, Serialize};

pub(super) use expanding::Expander;
pub(crate) use jobs::Disk;
pub(super) use jobs::Jobs;
pub(super) use keys::SaveKeys;
pub(crate) use listing::ListedKey;
pub(super) use listing::SaveList;
pub(super) use manifests::{Manifests, Save, tree_hint};

use super::upload::Uploader;
use super::{Caller, Response, Session};
use crate::digest::{Blob, Digest};
use crate::error::{ErrorKind, Result};
use crate::namespace::{SaveKey, Space};
use crate::store::{Spaces, Traffic};
use crate::wait::Wait;

/// The spelling of each request is part of the control protocol. A save is named by its manifest's digest.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum SaveRequest {
    /// The saves that a key or a prefix stands for, the best first.
    Find {
        key: SaveKey,
        is_prefix: bool,
    },
    /// Local saves that one under this key is likely to share packs with.
    Similar(SaveKey),
    /// Whether every part is sound here, or on the remote. Downloads none.
    IsWhole(Digest),
    /// Holds the manifest for the session, and counts as a use of its key.
    Use(Digest),
    /// Counts a restore: a hit of so many bytes, or a miss.
    Count(Option<u64>),
    /// Holds a part for the session, unless it is lost.
    HoldPart(Blob),
    /// Points the save's key at it. With `only_over`, the key must have no save but those.
    Name {
        save: Digest,
        only_over: Option<Vec<Digest>>,
    },
    /// Returns once the remote has it.
    Send(SaveKey),
    List {
        prefix: String,
    },
    Remove(SaveKey),
    /// Whether the session is now the one of the caller's that makes this key.
    Claim(SaveKey),
    /// Fails unless so many more bytes can be made to fit. Evicts nothing.
    CheckRoom(u64),
    /// Evicts for a restore, until the disk has so many bytes free.
    FreeDisk {
        disk: Disk,
        bytes: u64,
    },
}

impl SaveRequest {
    pub fn is_write(&self) -> bool {
        matches!(self, Self::Name { .. } | Self::Send(_) | Self::Remove(_) | Self::FreeDisk { .. })
    }
}

#[derive(new)]
pub(super) struct Saves {
    manifests: Arc<Manifests>,
    list: Arc<SaveList>,
    keys: Arc<SaveKeys>,
    uploader: Arc<Uploader>,
    spaces: Arc<Spaces>,
    jobs: Arc<Jobs>,
}

impl Saves {
    pub fn run(
        &self,
        wait: Wait,
        session: &Session,
        caller: Caller,
        request: &SaveRequest,
    ) -> Result<Response> {
        let Self { manifests, list, keys, uploader, spaces, jobs } = self;
        Ok(match request {
            SaveRequest::Find { key, is_prefix } => {
                let asked =
                    if *is_prefix { keys.load_prefix(wait, key) } else { keys.load(wait, key) };
                let outage = match asked {
                    Err(error) if error.kind() == ErrorKind::Unavailable => Some(error.to_string()),
                    asked => asked.map(|()| None)?,
                };
                let found =
                    if *is_prefix { list.under(caller, key)? } else { list.exactly(caller, key)? };
                Response::Saves { found, outage }
            }
            SaveRequest::Similar(key) => {
                Response::Saves { found: list.similar(caller, key)?, outage: None }
            }
            &SaveRequest::IsWhole(save) => {
                let save = manifests.get(wait, save)?;
                Response::Found(save.map_or(Ok(false), |save| manifests.is_whole(wait, &save))?)
            }
            &SaveRequest::Use(save) => {
                let Some(save) = manifests.get(wait, save)? else {
                    return Ok(Response::Found(false));
                };
                keys.begin_use(caller, &save)?;
                session.keep(save.hold);
                Response::Found(true)
            }
            SaveRequest::Count(size) => {
                spaces.count(
                    Space::SAVES,
                    size.map_or(Traffic::Miss, |size| Traffic::Hit(size.min(1 << 40))),
                );
                Response::Done
            }
            &SaveRequest::HoldPart(part) => Response::Found(
                manifests.hold_part(wait, part)?.map(|hold| session.keep(hold)).is_some(),
            ),
            SaveRequest::Name { save, only_over } => {
                let size = keys.name(wait, caller, *save, only_over.as_deref())?;
                spaces.count(Space::SAVES, Traffic::Write(size));
                Response::Found(caller.is_trusted)
            }
            SaveRequest::Send(key) => {
                uploader.send_now(wait, &key.shared()).map(|()| Response::Done)?
            }
            SaveRequest::List { prefix } => Response::Keys(list.describe(wait, caller, prefix)?),
            SaveRequest::Remove(key) => keys.remove(wait, caller, key).map(|()| Response::Done)?,
            SaveRequest::Claim(key) => Response::Found(jobs.claim(session, caller, key)?),
            &SaveRequest::CheckRoom(bytes) => {
                jobs.check_room(wait, bytes).map(|()| Response::Done)?
            }
            &SaveRequest::FreeDisk { disk, bytes } => {
                Response::Found(jobs.free_disk(wait, disk, bytes)?)
            }
        })
    }
}
