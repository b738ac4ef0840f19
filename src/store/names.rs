//! The records behind pins, refs and action entries, and swapping them atomically.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::Store;
use super::areas::Area;
use super::shared::{Word, word_for};
use super::staged::Staged;
use super::uploads::Upload;
use crate::clock;
use crate::digest::Digest;
use crate::error::{Context, Result};
use crate::id::{Id, Name};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) enum NameKey {
    Pin(Name),
    Ref(Name),
    /// A ref to the object that holds an action's result, by the action's key.
    Action(Digest),
}

impl NameKey {
    /// The name that the file `name` in `area` stands for.
    pub fn from_entry(area: Area, name: &OsStr) -> Option<Self> {
        match area {
            Area::Pins => Name::new(name).ok().map(Self::Pin),
            Area::Refs => Name::new(name).ok().map(Self::Ref),
            Area::Actions(shard) => Digest::in_shard(shard, name).map(Self::Action),
            Area::Objects(_) | Area::Quarantine | Area::Uploads => None,
        }
    }

    pub fn place(&self) -> (Area, OsString) {
        match self {
            Self::Pin(name) => (Area::Pins, name.as_os_str().to_owned()),
            Self::Ref(name) => (Area::Refs, name.as_os_str().to_owned()),
            Self::Action(key) => (Area::Actions(key.shard()), key.to_string().into()),
        }
    }

    fn path(&self) -> PathBuf {
        let (area, name) = self.place();
        area.path().join(name)
    }

    /// One digest for each name. For refs and actions it is their key on a remote.
    pub fn hash(&self) -> Digest {
        let derive = |kind: &[u8], name: &Name| {
            Digest::of([kind, name.as_os_str().as_encoded_bytes()].concat())
        };
        match self {
            Self::Pin(name) => derive(b"digestfs pin\0", name),
            Self::Ref(name) => derive(b"digestfs ref\0", name),
            Self::Action(key) => *key,
        }
    }

    /// How the name goes to a remote. Pins do not.
    pub fn upload(&self) -> Option<Upload> {
        match self {
            Self::Pin(_) => None,
            Self::Ref(_) => Some(Upload::Ref(self.hash())),
            Self::Action(key) => Some(Upload::Action(*key)),
        }
    }
}

impl fmt::Display for NameKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Pin(name) => write!(f, "pin \"{name}\""),
            Self::Ref(name) => write!(f, "ref \"{name}\""),
            Self::Action(key) => write!(f, "action {key}"),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Record {
    pub target: Id,
    /// The uid that made the name. One that came from the remote has none.
    pub owner: Option<u32>,
    pub expires: Option<SystemTime>,
    /// When the remote was last known to have this value. `None` marks a local write that is not
    /// uploaded, which nothing from the remote may replace.
    pub synced: Option<SystemTime>,
}

impl Record {
    pub fn is_expired(&self) -> bool {
        self.expires.is_some_and(|expires| expires <= clock::now())
    }
}

/// Changes with every write or removal of a name, by any process. Names share versions by hash, so
/// now and then it changes for another's sake, which costs one retry.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct NameVersion(u64);

/// A record that is on disk, and waits to be swapped in.
pub(crate) struct Prepared {
    staged: Staged,
    is_local_write: bool,
}

impl Store {
    fn version_word(&self, key: &NameKey) -> &Word {
        word_for(&self.shared.name_versions, key.hash().prefix())
    }

    pub fn name_version(&self, key: &NameKey) -> NameVersion {
        NameVersion(self.version_word(key).get())
    }

    /// The record as it is stored, expired or not. One that cannot be parsed is absent.
    pub fn read_name(&self, key: &NameKey) -> Result<Option<Record>> {
        let bytes = self.root.read(key.path(), 4096)?;
        Ok(bytes.and_then(|bytes| serde_json::from_slice(&bytes).ok()))
    }

    /// The record, and a version that no later state of the name has.
    pub fn read_versioned(&self, key: &NameKey) -> Result<(NameVersion, Option<Record>)> {
        Ok((self.name_version(key), self.read_name(key)?))
    }

    /// When the name was last written or used.
    pub fn name_used(&self, key: &NameKey) -> Result<Option<SystemTime>> {
        Ok(self.root.stat(key.path())?.map(|meta| meta.used))
    }

    /// The names in `area`, in order.
    pub fn name_keys(&self, area: Area) -> Result<Vec<NameKey>> {
        let names = self.names_in(area)?.collect::<Result<BTreeSet<_>>>()?;
        Ok(names.iter().filter_map(|name| NameKey::from_entry(area, name)).collect())
    }

    pub fn prepare_name(self: &Arc<Self>, record: &Record) -> Result<Prepared> {
        let mut staged = self.stage()?;
        let mut text = serde_json::to_vec(record).cannot(|| "write a name's record")?;
        text.push(b'\n');
        staged.write(0, &text)?;
        staged.sync()?;
        Ok(Prepared { staged, is_local_write: record.synced.is_none() })
    }

    /// Replaces the record, or with `None` removes it, if the name is still at `version` and
    /// `still_wanted` agrees. Keeps the upload queue in step. False if nothing was done.
    pub fn swap_name(
        &self,
        key: &NameKey,
        version: NameVersion,
        new: Option<&mut Prepared>,
        still_wanted: impl FnOnce() -> bool,
    ) -> Result<bool> {
        let (area, name) = key.place();
        let mut edit = self.edit(area)?;
        if self.name_version(key) != version || !still_wanted() {
            return Ok(false);
        }
        let upload = key.upload().filter(|_| self.config().uploads());
        let queued = upload.filter(|_| new.as_ref().is_some_and(|new| new.is_local_write));
        match queued {
            Some(upload @ Upload::Ref(_)) => self.enqueue_named(upload, name.as_encoded_bytes())?,
            Some(upload) => self.enqueue(upload)?,
            None => {}
        }

        // Before, in case this process dies; and after, for whoever read the old record meanwhile.
        self.version_word(key).add(1);
        let swapped = match new {
            Some(new) => new.staged.install(&mut edit, &name).map(drop),
            None => edit.remove(&name).map(drop),
        };
        self.version_word(key).add(1);
        swapped?;
        if queued.is_none() {
            key.upload().map_or(Ok(false), |upload| self.dequeue(upload))?;
        }
        Ok(true)
    }

    /// Removes a record that nobody asked to have removed, if the name is still at `version`. An
    /// upload that goes with it is reported as lost, for `reason`.
    pub fn discard_name(&self, key: &NameKey, version: NameVersion, reason: &str) -> Result<bool> {
        let mut lost = None;
        let is_removed = self.swap_name(key, version, None, || {
            lost = key.upload().filter(|&upload| self.is_queued(upload).unwrap_or(false));
            true
        })?;
        lost.inspect(|&upload| self.report_lost_upload(upload, true, reason));
        Ok(is_removed)
    }

    /// Makes a swap of `key` survive power loss.
    pub fn sync_name(&self, key: &NameKey) -> Result<()> {
        let queue = key.upload().filter(|_| self.config().uploads()).map(|_| Area::Uploads);
        self.sync_areas(&queue.into_iter().chain([key.place().0]).collect())
    }
}
