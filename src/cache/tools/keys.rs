//! The keys of build tools. Each points at a body, which is an object.

use std::sync::Arc;
use std::time::SystemTime;

use derive_new::new;

use crate::cache::entries::Entries;
use crate::cache::loading::Loader;
use crate::cache::saves::ListedKey;
use crate::cache::writer::Published;
use crate::cache::{Caller, Catalog, Reader, Readers, Rigour};
use crate::clock;
use crate::digest::{Blob, Digest};
use crate::error::{Result, err};
use crate::namespace::action_result::{Link, Meaning};
use crate::namespace::{Namespace, Space, ToolKey};
use crate::route::Route;
use crate::store::{Area, Domain, LockKey, Locks, Names, Record, Spaces, Traffic};
use crate::wait::{Asks, Budget, Wait};

pub(crate) struct Hit {
    pub reader: Reader,
    /// What the tool put beside the body.
    pub note: String,
    pub written: SystemTime,
}

#[derive(new)]
#[new(visibility = "pub(in crate::cache)")]
pub(crate) struct ToolKeys {
    locks: Arc<Locks>,
    names: Arc<Names>,
    spaces: Arc<Spaces>,
    entries: Arc<Entries>,
    loader: Arc<Loader>,
    catalog: Arc<Catalog>,
    readers: Arc<Readers>,
}

impl ToolKeys {
    /// The body, from the remote if need be. That has two seconds to say that it has it.
    pub fn open(&self, budget: Budget, key: &ToolKey) -> Result<Option<Hit>> {
        let name = key.name();
        if let Some((record, last_use)) = self.names.read_with_use(&name)? {
            // A body that is damaged is set aside here, and may then come from the remote.
            let mut hit = self.open_body(budget.locally(), key, &record)?;
            if hit.is_none()
                && self.catalog.find(budget.briefly(), record.target.digest())?.is_some()
            {
                hit = self.open_body(budget, key, &record)?;
            }
            if hit.is_some() {
                self.names.record_use_since(&name, last_use);
                self.loader.refresh_if_due(&name, &record);
                return Ok(hit);
            }
            self.entries.discard(
                budget.disk()?,
                name.hash(),
                &record,
                Some("its body was gone before its turn"),
            )?;
        }
        if budget.asks != Asks::Never && self.loader.would_load(&name)? {
            self.loader.load(budget.briefly().remote()?, &name)?;
        }
        self.names.read(&name)?.map_or(Ok(None), |record| self.open_body(budget, key, &record))
    }

    fn open_body(&self, budget: Budget, key: &ToolKey, record: &Record) -> Result<Option<Hit>> {
        let (Some(link), Some(label)) = (record.link(), &record.label) else { return Ok(None) };
        let note = match link.meaning() {
            Some(Meaning::Key(found, note)) if found == *key => note.to_owned(),
            _ => return Ok(None),
        };
        let reader = match budget.asks {
            // Without a size, the reader opens the file at once, which saves a `stat`.
            Asks::Never => self.readers.open(budget, link.blob.digest, None, Rigour::AsSet)?,
            _ => self.readers.open_blob(budget, link.blob)?,
        };
        Ok(reader.map(|reader| Hit { reader, note, written: label.written }))
    }

    /// Points `key` at `body`, which the caller holds. It never waits for the remote.
    pub fn set(
        &self,
        wait: Wait,
        caller: Caller,
        key: &ToolKey,
        note: &str,
        body: Blob,
    ) -> Result<()> {
        let link = Link::of_key(key, note, body);
        if link.meaning().is_none() {
            return Err(err!(
                Invalid,
                "what goes with the key {key} is over the limit of 512 bytes"
            ));
        }
        self.entries.write(
            wait,
            key.name().hash(),
            &Record::of_entry(link, Route::NONE),
            caller.user(),
        )?;
        self.spaces.count(key.space(), Traffic::Write(body.size));
        Ok(())
    }

    /// As [`Self::set`], with what `publish` gives, unless the key has a sound body here or on the remote.
    pub fn set_once(
        &self,
        wait: Wait,
        caller: Caller,
        key: &ToolKey,
        publish: impl FnOnce() -> Result<Published>,
    ) -> Result<()> {
        let turn = Digest::of(format!("digestfs once\0{key}"));
        let turn = self.locks.try_lock(LockKey::of(Domain::Task, turn))?;
        if turn.is_none() || matches!(self.open(*wait, key), Ok(Some(_))) {
            return Err(err!(Conflict, "{key} is there already, and is written only once"));
        }
        publish().and_then(|body| self.set(wait, caller, key, "", body.blob))
    }

    /// Whether it was on this host. A remote keeps its copy.
    pub fn remove(&self, wait: Wait, key: &ToolKey) -> Result<bool> {
        self.entries.erase(wait, key.name().hash())
    }

    /// Those of one shard whose bodies are here.
    pub(super) fn list(
        &self,
        wait: Wait,
        space: &Space,
        prefix: &str,
        shard: u8,
    ) -> Result<Vec<ListedKey>> {
        let mut listed = Vec::new();
        for name in self.names.keys(Area::Names(Namespace::KEYS, shard))? {
            if let Some((record, used)) = self.names.read_with_use(&name)?
                && let (Some(link), Some(label)) = (record.link(), record.label)
                && let Some(Meaning::Key(key, _)) = link.meaning()
                && key.space() == space.as_str()
                && key.path().starts_with(prefix)
                && let Some(Blob { size, .. }) =
                    self.catalog.find(wait.locally(), link.blob.digest)?
            {
                listed.push(ListedKey {
                    key: key.path().into(),
                    id: record.target,
                    size,
                    stored_bytes: size,
                    saved: clock::format(label.written),
                    age_seconds: clock::since(label.written).as_secs(),
                    last_used: clock::format_past(used),
                    expires: None,
                    shared: true,
                });
            }
        }
        Ok(listed)
    }
}
