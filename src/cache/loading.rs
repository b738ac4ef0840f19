//! Loading names from the remote, and refreshing them, without ever undoing a local change.

use std::collections::HashSet;
use std::time::Duration;

use parking_lot::Mutex;

use super::Cache;
use super::fetch::Asker;
use super::sharing::Direction;
use crate::digest::Digest;
use crate::error::{ErrorKind, Result, err};
use crate::id::Id;
use crate::namespace::NameKey;
use crate::namespace::action_result::{self, MAX_REF};
use crate::remote::{Body, Key, Remote};
use crate::store::{Hold, Origin, Record, RemoteItem};
use crate::{clock, parallel, seam};

const FRESH_FOR: Duration = Duration::from_secs(60);
const MOST_REFRESHES: usize = 4096;
/// The longest that a publisher's lookup waits for another's load.
const BRIEF: Duration = Duration::from_millis(1800);

/// Names that were served although they are due for a refresh.
#[derive(Default)]
pub(super) struct Refreshes(Mutex<HashSet<NameKey>>);

/// Whether the remote's value should replace `record`. A local write that is not uploaded has no
/// time of syncing, so it never is.
fn is_due(record: &Record) -> bool {
    !record.is_expired() && record.synced.is_some_and(|synced| clock::since(synced) > FRESH_FOR)
}

impl Cache {
    /// Whether a name that does not exist here would be looked for on the remote. An expired record
    /// stands in the way, or expiry would only bring the value back.
    pub(crate) fn would_load(&self, key: &NameKey) -> Result<bool> {
        Ok(key.namespace.travels
            && self.would_ask(RemoteItem::Name(key.hash()), Asker::Reader)
            && self.store.names.read(key)?.is_none_or(|record| is_due(&record)))
    }

    pub(super) fn refresh_if_due(&self, key: &NameKey, record: &Record) {
        let mut queue = self.inner.refreshes.0.lock();
        if is_due(record) && queue.len() < MOST_REFRESHES {
            queue.insert(key.clone());
        }
    }

    /// Refreshes the names that were served stale.
    pub(crate) fn refresh_names(&self) {
        let due = std::mem::take(&mut *self.inner.refreshes.0.lock());
        let _ = parallel::for_each(8, &due, |key| {
            if let Err(error) = self.load(key, Asker::Publisher) {
                log::warn!("cannot refresh the {key}: {error}");
            }
            Ok(())
        });
    }

    /// Takes the remote's value for `key`, once for all who ask at the same time.
    pub(super) fn load(&self, key: &NameKey, asker: Asker) -> Result<()> {
        let Some(remote) = self.remote() else { return Ok(()) };
        let item = RemoteItem::Name(key.hash());
        let patience = (asker == Asker::Publisher).then_some(BRIEF);
        let loaded = self.shared(
            Direction::Down,
            item,
            patience,
            || Ok(!self.would_load(key)?),
            || {
                // A version can move for another name's sake. If it moved for this one's, no load is due.
                for _ in 0..3 {
                    if self.load_once(&remote, key, asker)? || !self.would_load(key)? {
                        break;
                    }
                }
                Ok(())
            },
        );
        match loaded {
            Err(error)
                if asker == Asker::Publisher
                    && matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::Full) =>
            {
                Ok(())
            }
            loaded => loaded,
        }
    }

    /// False if the answer was discarded, because the name changed while it was on its way.
    fn load_once(&self, remote: &Remote, key: &NameKey, asker: Asker) -> Result<bool> {
        let item = RemoteItem::Name(key.hash());
        let (version, old) = self.store.names.read_versioned(key)?;
        if !self.would_load(key)? {
            return Ok(true);
        }
        let limit = key.namespace.content.as_ref().map_or(MAX_REF, |format| format.longest);
        let get =
            || remote.get(Key::Name(key.hash()), asker.patience(), |body| read_all(body, limit));
        let Some(bytes) = self.asking(remote, item, asker, get)? else { return Ok(true) };
        let (target, _hold) = match key.namespace.content {
            // A miss, but not one to remember: the ref of that key is there.
            Some(_) if action_result::resembles_ref(&bytes) => return Ok(true),
            Some(_) => self.store_content(&bytes).map(|(id, hold)| (id, Some(hold)))?,
            _ => {
                let target = action_result::decode_ref(&bytes);
                (
                    target.ok_or_else(|| {
                        err!(
                            Unavailable,
                            "what the remote has for the {key} is no ref; set it again"
                        )
                    })?,
                    None,
                )
            }
        };
        let (owner, expires) = old.as_ref().map_or((None, None), |old| (old.owner, old.expires));
        let record = Record { target, owner, expires, synced: Some(clock::now()) };
        let mut prepared = self.with_room(0, || self.store.names.prepare(&record))?;
        seam::reach("name-loaded");
        self.store.names.swap(key, version, Some(&mut prepared), || !record.is_expired())
    }

    fn store_content(&self, bytes: &[u8]) -> Result<(Id, Hold)> {
        let digest = Digest::of(bytes);
        let mut staged = self.stage(Some(bytes.len() as u64))?;
        self.write_at(&mut staged, 0, bytes)?;
        Ok((digest.into(), self.publish(&mut staged, digest, Origin::Remote)?.hold))
    }
}

pub(super) fn read_all(body: &mut Body, limit: u64) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    while let Some(chunk) = body.next_chunk()? {
        if (bytes.len() + chunk.len()) as u64 > limit {
            return Err(err!(
                Unavailable,
                "the remote's entry is longer than the limit of {limit} bytes"
            ));
        }
        bytes.extend_from_slice(chunk);
    }
    Ok(bytes)
}
