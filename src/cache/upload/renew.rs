//! Keeping what is pinned on a remote whose rules expire what is old.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use super::Round;
use crate::cache::Cache;
use crate::clock;
use crate::digest::Digest;
use crate::error::Result;
use crate::names::action_result::Link;
use crate::names::{NameKey, NameKind};
use crate::policy::Policy;
use crate::remote::{Key, Source, Stat};
use crate::store::{Domain, LockKey, Upload};
use crate::tree;

const DAY: Duration = Duration::from_secs(24 * 3600);
/// A bucket's rules go by the time of an upload, however often the object is used. An upload renews what is older than this.
const ON_UPLOAD: Duration = DAY.saturating_mul(2);
/// A pinned tree is renewed when its root is this old. No part is then older by more than [`ON_UPLOAD`].
const WHEN_PINNED: Duration = DAY.saturating_mul(6);

fn is_older(stat: Stat, age: Duration) -> bool {
    stat.modified.is_some_and(|time| clock::since(time) > age)
}

pub(super) fn may_soon_expire(stat: Stat) -> bool {
    is_older(stat, ON_UPLOAD)
}

impl Cache {
    /// Once a day, renews what is pinned here and has grown old on the remote, with the refs to it. It sends nothing that
    /// the remote never had.
    pub(crate) fn renew_pinned(&self) -> Result<()> {
        let store = &self.store;
        let is_due = || {
            store.last_renewal().is_none_or(|time| time > clock::now() || clock::since(time) >= DAY)
        };
        if !store.config().uploads() || store.entries(crate::store::Area::PINS) == 0 || !is_due() {
            return Ok(());
        }
        let lock =
            store.locks.try_lock(LockKey::of(Domain::Task, Digest::of("digestfs renewal")))?;
        if lock.is_none() || !is_due() {
            return Ok(());
        }
        let pins = store.read_pins()?.into_iter().filter(|(_, pin)| !pin.is_expired());
        let pinned = BTreeSet::from_iter(
            pins.map(|(_, pin)| pin.within.map_or(pin.target.into(), Upload::Tree)),
        );
        let mut refs = HashMap::<_, Vec<_>>::new();
        for key in store.list_names(crate::store::Area::Names(NameKind::Ref, 0))? {
            store
                .live_name(&key)?
                .inspect(|it| refs.entry(it.target.digest()).or_default().push(key));
        }
        self.send_each(Vec::from_iter(pinned), &(), |round, upload| {
            round.renew(upload)?;
            refs.get(&upload.digest())
                .into_iter()
                .flatten()
                .try_for_each(|key| round.renew_ref(key, upload.digest()))
        })?;
        store.note_renewal()
    }
}

impl Round<'_> {
    fn renew(&self, upload: Upload) -> Result<()> {
        let (digest, stat) = (upload.digest(), |key| self.remote.stat(Policy::COMMAND, key));
        let found = match (stat(Key::Object(digest))?, upload) {
            // The root of a save is only in its packs.
            (None, Upload::Tree(root)) => stat(Key::Hint(NameKey::index_of(root).hash))?,
            (found, _) => found,
        };
        match upload {
            _ if !found.is_some_and(|it| is_older(it, WHEN_PINNED)) => Ok(()),
            Upload::Tree(root) => {
                // Any one file may be there by chance, or as a member of another tree.
                let files = tree::walk(root, |digest| tree::load(&self.cache.store, digest))?.files;
                let mut is_loose = true;
                for file in files.iter().filter(|file| file.size > 0).step_by(files.len() / 8 + 1) {
                    is_loose = is_loose && stat(Key::Object(file.digest))?.is_some();
                }
                self.send_tree(root, (true, is_loose)).map(drop)
            }
            _ => self.send_object(upload).map(drop),
        }
    }

    /// It writes back what the remote has, with its time, and only while that points at `target`.
    fn renew_ref(&self, key: &NameKey, target: Digest) -> Result<()> {
        let is_old = self
            .remote
            .stat(Policy::COMMAND, key.into())?
            .is_some_and(|it| is_older(it, WHEN_PINNED));
        let value =
            is_old.then(|| self.small_value(Policy::COMMAND, key.into())).transpose()?.flatten();
        match value.filter(
            |it| matches!(Link::decode(it), Some(Link::Ref(now, _)) if now.digest() == target),
        ) {
            Some(value) if !self.remote.renew(key.into()) => {
                self.remote.put(Policy::COMMAND, key.into(), Source::Bytes(&value))
            }
            _ => Ok(()),
        }
    }
}
