//! Keeping what is pinned on a remote whose rules expire what is old.

use std::collections::HashMap;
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
use crate::store::{Area, Domain, LockKey, REMOVAL_KEPT, Upload};
use crate::tree;

const DAY: Duration = Duration::from_secs(24 * 3600);
/// A bucket's rules go by the time of an upload, however often the object is used. An upload renews what is older than this.
const ON_UPLOAD: Duration = DAY.saturating_mul(2);
/// A pinned tree is renewed when its root is this old. No part is then older by more than [`ON_UPLOAD`].
const WHEN_PINNED: Duration = DAY.saturating_mul(6);

fn is_older(stat: Stat, age: Duration, by_default: bool) -> bool {
    stat.modified.map_or(by_default, |time| clock::since(time) > age)
}

pub(super) fn may_soon_expire(stat: Stat) -> bool {
    is_older(stat, ON_UPLOAD, false)
}

impl Cache {
    /// Once a day, renews what is pinned here and has grown old on the remote, with the refs to it, and the removals that
    /// were made here. It sends nothing that the remote never had.
    pub(crate) fn renew_pinned(&self) -> Result<()> {
        let store = &self.store;
        let is_due = || {
            store.last_renewal().is_none_or(|time| time > clock::now() || clock::since(time) >= DAY)
        };
        if !store.config().uploads() || !is_due() {
            return Ok(());
        }
        let lock =
            store.locks.try_lock(LockKey::of(Domain::Task, Digest::of("digestfs renewal")))?;
        if lock.is_none() || !is_due() {
            return Ok(());
        }
        let pins = store.read_pins()?.into_iter().filter(|(_, pin)| !pin.is_expired());
        // A remote that tells no times, such as a digestfs server, is sent all but the newest pins.
        let mut is_old = HashMap::<Upload, bool>::new();
        for (_, pin) in pins {
            *is_old.entry(pin.within.map_or(pin.target.into(), Upload::Tree)).or_default() |=
                clock::since(pin.written) > DAY;
        }
        let (mut refs, mut removals) = (HashMap::<_, Vec<_>>::new(), Vec::new());
        for kind in [NameKind::Ref, NameKind::Save, NameKind::Purge] {
            for key in store.list_names(Area::Names(kind, 0))? {
                match store.read_name(&key)? {
                    Some(it) if it.is_removed || kind == NameKind::Purge => {
                        let is_due = it.synced.is_some()
                            && (DAY..REMOVAL_KEPT).contains(&clock::since(it.written));
                        removals
                            .extend((is_due && it.owner.is_some()).then_some(Upload::from(&key)));
                    }
                    Some(it) if kind == NameKind::Ref && !it.is_expired() => {
                        refs.entry(it.target.digest()).or_default().push(key)
                    }
                    _ => {}
                }
            }
        }
        self.send_each(
            Policy::COMMAND,
            is_old.keys().copied().chain(removals).collect(),
            &(),
            |round, upload| {
                if let Upload::Name(kind, hash) = upload {
                    return round.send_name(&kind.at(hash));
                }
                let (digest, by_default) = (upload.digest(), is_old[&upload]);
                round.renew(upload, by_default)?;
                let is_wanted = |link| matches!(link, Link::Ref(now, _) if now.digest() == digest);
                refs.get(&digest)
                    .into_iter()
                    .flatten()
                    .try_for_each(|key| round.renew_entry(key.into(), by_default, is_wanted))
            },
        )?;
        store.note_renewal()
    }
}

impl Round<'_> {
    fn renew(&self, upload: Upload, by_default: bool) -> Result<()> {
        let (digest, stat) = (upload.digest(), |key| self.remote.stat(Policy::COMMAND, key));
        let found = match (stat(Key::Object(digest))?, upload) {
            // The root of a save is only in its packs.
            (None, Upload::Tree(root)) => stat(Key::Hint(NameKey::index_of(root).hash))?,
            (found, _) => found,
        };
        match upload {
            _ if !found.is_some_and(|it| is_older(it, WHEN_PINNED, by_default)) => Ok(()),
            Upload::Tree(root) => {
                // Any one file may be there by chance, or as a member of another tree.
                let files = tree::walk(root, |digest| tree::load(&self.cache.store, digest))?.files;
                let mut is_loose = true;
                for file in files.iter().filter(|file| file.size > 0).step_by(files.len() / 8 + 1) {
                    is_loose = is_loose && stat(Key::Object(file.digest))?.is_some();
                }
                self.send_tree(root, (true, is_loose))?;
                self.renew_entry(Key::Hint(NameKey::index_of(root).hash), by_default, |_| true)
            }
            _ => self.send_object(upload).map(drop),
        }
    }

    /// It writes back what the remote has, with its time, and only while that `is_wanted`.
    fn renew_entry(
        &self,
        key: Key<'_>,
        by_default: bool,
        is_wanted: impl Fn(Link) -> bool,
    ) -> Result<()> {
        let is_old = self
            .remote
            .stat(Policy::COMMAND, key)?
            .is_some_and(|it| is_older(it, WHEN_PINNED, by_default));
        let value = is_old.then(|| self.small_value(Policy::COMMAND, key)).transpose()?.flatten();
        match value.filter(|it| Link::decode(it).is_some_and(&is_wanted)) {
            Some(value) if !self.remote.renew(key) => {
                self.remote.put(Policy::COMMAND, key, Source::Bytes(&value))
            }
            _ => Ok(()),
        }
    }
}
