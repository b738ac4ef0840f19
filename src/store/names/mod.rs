//! The records behind names, and swapping them atomically.

mod pins;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use derive_new::new;
use serde::{Deserialize, Serialize};

use super::areas::Area;
use super::shared::{Word, word_for};
use super::staged::Staged;
use super::uploads::Upload;
use super::uses::USE_WINDOW;
use super::{Areas, Dir, Mapping, Settings, Staging, Uploads};
use crate::clock;
use crate::digest::Blob;
use crate::error::{Context, Result};
use crate::id::Id;
use crate::namespace::NameKey;
use crate::namespace::action_result::Link;
use crate::route::Route;
use crate::wait::Wait;
pub(crate) use pins::PinReader;

fn path_of(key: &NameKey) -> PathBuf {
    Area::from(key).path().join(key.name.as_os_str())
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
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub label: Option<Label>,
}

/// What a name that is only a hash stands for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Label {
    pub key: String,
    pub written: SystemTime,
    /// Of the target, for an entry.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub size: Option<u64>,
    /// The stores that have passed it on to this one.
    #[serde(default, skip_serializing_if = "Route::is_none")]
    pub route: Route,
}

impl Record {
    /// A local write of an entry, which has come along `route`.
    pub fn of_entry(Link { path: key, blob }: Link, route: Route) -> Self {
        let label = Some(Label { key, written: clock::now(), size: Some(blob.size), route });
        Self { target: blob.digest.into(), owner: None, expires: None, synced: None, label }
    }

    /// What it is on a remote, if it is the record of an entry.
    pub fn link(&self) -> Option<Link> {
        let label = self.label.as_ref()?;
        Some(Link {
            path: label.key.clone(),
            blob: Blob { digest: self.target.digest(), size: label.size? },
        })
    }

    pub fn is_expired(&self) -> bool {
        clock::has_passed(self.expires)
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

#[derive(new)]
#[new(visibility = "pub(super)")]
pub(crate) struct Names {
    root: Arc<Dir>,
    shared: Arc<Mapping>,
    settings: Arc<Settings>,
    areas: Arc<Areas>,
    staging: Arc<Staging>,
    uploads: Arc<Uploads>,
}

impl Names {
    fn version_word(&self, key: &NameKey) -> &Word {
        word_for(&self.shared.name_versions, key.hash().prefix())
    }

    pub fn version(&self, key: &NameKey) -> NameVersion {
        NameVersion(self.version_word(key).get())
    }

    /// The record as it is stored, expired or not. One that cannot be parsed is absent.
    pub fn read(&self, key: &NameKey) -> Result<Option<Record>> {
        Ok(self.read_with_use(key)?.map(|(record, _)| record))
    }

    /// The record, and when it was last used.
    pub fn read_with_use(&self, key: &NameKey) -> Result<Option<(Record, SystemTime)>> {
        let read = self.root.read_with_meta(&path_of(key), 4096)?;
        Ok(read.and_then(|(bytes, meta)| Some((serde_json::from_slice(&bytes).ok()?, meta.used))))
    }

    /// The record, and a version that no later state of the name has.
    pub fn read_versioned(&self, key: &NameKey) -> Result<(NameVersion, Option<Record>)> {
        Ok((self.version(key), self.read(key)?))
    }

    /// A number that moves when any name in `area` changes. `None` while one does.
    pub fn settled_edits(&self, area: Area) -> Option<u64> {
        self.areas.settled_edits(area)
    }

    /// When the name was last written or used.
    pub fn last_use(&self, key: &NameKey) -> Result<Option<SystemTime>> {
        Ok(self.root.stat(path_of(key))?.map(|meta| meta.used))
    }

    pub fn record_use(&self, key: &NameKey) {
        if let Ok(Some(used)) = self.last_use(key) {
            self.record_use_since(key, used);
        }
    }

    pub fn record_use_since(&self, key: &NameKey, last_use: SystemTime) {
        if !clock::now().duration_since(last_use).is_ok_and(|age| age <= USE_WINDOW) {
            self.areas.set_used(key.into(), key.name.as_os_str(), clock::now());
        }
    }

    /// The names in `area`, in order.
    pub fn keys(&self, area: Area) -> Result<Vec<NameKey>> {
        let names = self.areas.names(area)?.collect::<Result<BTreeSet<_>>>()?;
        Ok(names.iter().filter_map(|name| area.key(name)).collect())
    }

    pub fn prepare(&self, wait: Wait, record: &Record, user: Option<u32>) -> Result<Prepared> {
        let mut staged = self.staging.create(user)?;
        let mut text = serde_json::to_vec(record).cannot(|| "write a name's record")?;
        text.push(b'\n');
        staged.write(0, &text)?;
        staged.sync(wait)?;
        Ok(Prepared { staged, is_local_write: record.synced.is_none() })
    }

    /// Replaces the record, or with `None` removes it, if the name is still at `version` and
    /// `still_wanted` agrees. Keeps the upload queue in step. False if nothing was done.
    pub fn swap(
        &self,
        wait: Wait,
        key: &NameKey,
        version: NameVersion,
        new: Option<&mut Prepared>,
        still_wanted: impl FnOnce() -> bool,
    ) -> Result<bool> {
        let (area, name) = (Area::from(key), key.name.as_os_str());
        let mut edit = self.areas.edit(wait, area)?;
        if self.version(key) != version || !still_wanted() {
            return Ok(false);
        }
        let upload = Upload::of(key).filter(|_| self.settings.get().uploads());
        let queued = upload.filter(|_| new.as_ref().is_some_and(|new| new.is_local_write));
        if let (Some(_), Some(new)) = (queued, &new) {
            self.uploads.enqueue_name(wait, key, new.staged.user)?;
        }

        // Before, in case this process dies; and after, for whoever read the old record meanwhile.
        self.version_word(key).add(1);
        let swapped = match new {
            Some(new) => new.staged.install(&mut edit, name).map(drop),
            None => edit.remove(name).map(drop),
        };
        self.version_word(key).add(1);
        swapped?;
        if queued.is_none() {
            Upload::of(key).map_or(Ok(false), |upload| self.uploads.dequeue(wait, upload))?;
        }
        Ok(true)
    }

    /// Removes a record that nobody asked to have removed, if the name is still at `version`. An
    /// upload that goes with it is reported as lost, for `reason`.
    pub fn discard(
        &self,
        wait: Wait,
        key: &NameKey,
        version: NameVersion,
        reason: &str,
    ) -> Result<bool> {
        self.swap(wait, key, version, None, || {
            let lost =
                Upload::of(key).filter(|&upload| self.uploads.is_queued(upload).unwrap_or(false));
            lost.inspect(|&upload| self.uploads.report_lost(upload, true, reason));
            true
        })
    }

    /// Makes a swap of `key` survive power loss.
    pub fn sync(&self, wait: Wait, key: &NameKey) -> Result<()> {
        let queue =
            Upload::of(key).filter(|_| self.settings.get().uploads()).map(|_| Area::Uploads);
        self.areas.sync(wait, &queue.into_iter().chain([key.into()]).collect())
    }
}
