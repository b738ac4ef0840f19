//! Loading names from the remote, and refreshing them, without ever undoing a local change.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use derive_new::new;
use parking_lot::Mutex;

use super::room::Room;
use super::transfers::{Direction, Transfers};
use super::upstream::Upstream;
use super::writer::Writers;
use crate::error::{ErrorKind, Result, err};
use crate::namespace::action_result::{self, Link, MAX_REF};
use crate::namespace::{NameKey, Target};
use crate::remote::Key;
use crate::route::Route;
use crate::store::{Names, Origin, Record, RemoteItem, Upgrade};
use crate::wait::Wait;
use crate::{clock, parallel, seam};

const FRESH_FOR: Duration = Duration::from_secs(60);
const MOST_REFRESHES: usize = 4096;

#[derive(new)]
pub(super) struct Loader {
    names: Arc<Names>,
    upgrade: Arc<Upgrade>,
    upstream: Arc<Upstream>,
    transfers: Arc<Transfers>,
    room: Arc<Room>,
    writers: Arc<Writers>,
    /// Names that were served although they are due for a refresh.
    #[new(default)]
    stale: Mutex<HashSet<NameKey>>,
}

/// Whether the remote's value should replace `record`. A local write that is not uploaded has no
/// time of syncing, so it never is.
pub(super) fn is_due(record: &Record) -> bool {
    !record.is_expired() && record.synced.is_some_and(|synced| clock::since(synced) > FRESH_FOR)
}

impl Loader {
    /// Whether a name that does not exist here would be looked for on the remote. An expired record
    /// stands in the way, or expiry would only bring the value back.
    pub fn would_load(&self, key: &NameKey) -> Result<bool> {
        Ok(key.namespace.travels
            && self.upstream.is_worth_asking(RemoteItem::Name(key.hash()))
            && self.names.read(key)?.is_none_or(|record| is_due(&record)))
    }

    pub fn refresh_if_due(&self, key: &NameKey, record: &Record) {
        let mut stale = self.stale.lock();
        if is_due(record) && stale.len() < MOST_REFRESHES {
            stale.insert(key.clone());
        }
    }

    /// Refreshes the names that were served stale.
    pub fn refresh(&self, wait: Wait) {
        let due = std::mem::take(&mut *self.stale.lock());
        let _ = parallel::for_each(self.upstream.width().div_ceil(4), &due, |key| {
            if let Err(error) = self.load(wait.briefly(), key) {
                log::warn!("cannot refresh the {key}: {error}");
            }
            Ok(())
        });
    }

    /// Whether the name is here, and due to be checked against the remote.
    pub fn is_stale(&self, key: &NameKey) -> Result<bool> {
        Ok(self.would_load(key)? && self.names.read(key)?.is_some())
    }

    /// Takes the remote's value for `key`, once for all who ask at the same time.
    pub fn load(&self, wait: Wait, key: &NameKey) -> Result<()> {
        let (item, is_done) = (RemoteItem::Name(key.hash()), || Ok(!self.would_load(key)?));
        let loaded = self.transfers.once(wait, Direction::Down, item, is_done, || {
            // A version can move for another name's sake. If it moved for this one's, no load is due.
            for _ in 0..3 {
                if self.load_once(wait, key)? || is_done()? {
                    break;
                }
            }
            Ok(())
        });
        match loaded.as_ref().map_err(|error| error.kind()) {
            Err(ErrorKind::Unavailable | ErrorKind::Full) if wait.is_brief => Ok(()),
            _ => loaded,
        }
    }

    /// False if the answer was discarded, because the name changed while it was on its way.
    fn load_once(&self, wait: Wait, key: &NameKey) -> Result<bool> {
        let (version, old) = self.names.read_versioned(key)?;
        if !self.would_load(key)? {
            return Ok(true);
        }
        let (hash, content) = (key.hash(), key.namespace.content());
        let limit = content.map_or(MAX_REF, |format| format.longest);
        let value = self.upstream.ask(wait, RemoteItem::Name(hash), |remote| {
            remote.get(wait, Key::Name(hash), |body| body.read_all(limit))
        });
        let Some(value) = value? else { return Ok(true) };
        let plain =
            |target| Record { target, owner: None, expires: None, synced: None, label: None };
        let (loaded, _hold) = match &key.namespace.target {
            // A miss, but not one to remember: the ref of that key is there.
            Target::Content(_) if action_result::resembles_ref(&value) => return Ok(true),
            Target::Content(_) => {
                let mut writer = self.writers.begin(None);
                writer.expect(wait, Some(value.len() as u64))?;
                writer.append(wait, &value)?;
                let published = writer.publish(*wait, None, Origin::Remote)?;
                (plain(published.blob.digest.into()), Some(published))
            }
            Target::Entry => {
                let Some(link) = Link::decode(&value).filter(|link| link.is_key_at(hash)) else {
                    log::warn!(
                        "what the remote has for the {key} is not that key, and counts as a miss"
                    );
                    return Ok(true);
                };
                self.upgrade.require(*wait)?;
                let mut record = Record::of_entry(link, Route::NONE);
                if let Some(old) = old.as_ref().filter(|old| old.link() == record.link()) {
                    record.label.clone_from(&old.label);
                }
                (record, None)
            }
            Target::Link | Target::Manifest => {
                let no_ref = || {
                    err!(Unavailable, "what the remote has for the {key} is no ref; set it again")
                };
                (plain(action_result::decode_ref(&value).ok_or_else(no_ref)?), None)
            }
        };
        let (owner, expires) = old.as_ref().map_or((None, None), |old| (old.owner, old.expires));
        let record = Record { owner, expires, synced: Some(clock::now()), ..loaded };
        let mut prepared = self.room.with(*wait, 0, || self.names.prepare(wait, &record, None))?;
        seam::reach("name-loaded");
        self.names.swap(wait, key, version, Some(&mut prepared), || !record.is_expired())
    }
}
