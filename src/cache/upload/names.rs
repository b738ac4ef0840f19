//! Sending one name. Of two writes, the later stays on the remote, in whichever order they get there.

use std::time::Duration;

use super::renew::may_soon_expire;
use super::{Round, is_final, nowhere};
use crate::cache::relay::link_of;
use crate::digest::{Blob, Digest};
use crate::error::{ErrorKind, Result, err};
use crate::id::Id;
use crate::names::action_result::{self, Link, MAX_REF, MAX_RESULT, REF_SIZES};
use crate::names::{NameKey, NameKind, SaveKey, Stamp};
use crate::pack::Index;
use crate::policy::Policy;
use crate::remote::{Body, Key, Source};
use crate::route::Route;
use crate::store::{LONG_AGO, Record, Update, Upload, Verify};
use crate::units::size;
use crate::{clock, failpoint};

/// Not for ever, since a proxy may go on giving the old list.
const PURGE_WATCHED_FOR: Duration = Duration::from_secs(30);
const RACE_ENDS_AFTER: Duration = Duration::from_millis(400);

/// What goes up for a name, once all that it leads to is there.
#[derive(Default)]
struct Entries {
    value: Vec<u8>,
    /// These get the same value.
    prefixes: Vec<NameKey>,
    index: Option<Digest>,
}

impl Round<'_> {
    pub(super) fn send_name(&self, key: &NameKey) -> Result<()> {
        let (store, upload) = (&self.cache.store, Upload::from(key));
        let (version, record) = (store.name_version(key), store.read_name(key)?);
        // A newer write has a claim on the same entry of the queue.
        let give_up = || store.dequeue_orphan(upload, || Ok(store.name_version(key) != version));
        let Some(record) = record.filter(|it| !it.is_private && !it.is_expired()) else {
            return give_up();
        };
        let key = &record.name(key);
        if key.kind.is_scoped() && !record.is_removed {
            self.cache.load_purges(self.policy.along(record.route), &key.scope)?;
        }
        // What came from a remote, or went to one, may have been replaced there since. A removal always has a time to go by.
        let is_removal = record.is_removed || key.kind == NameKind::Purge;
        if store.is_purged(key.kind, &record)?
            || record.synced.is_some()
                && !is_removal
                && self.remote.size(self.policy, key.into())?.is_some()
        {
            return give_up();
        }
        let synced = match self
            .send_target(key, &record)
            .and_then(|entries| self.send_entries(key, &record, entries))
        {
            Ok(Some(true)) => clock::now(),
            // The next use loads the later value.
            Ok(Some(false)) => LONG_AGO,
            Ok(None) => return Ok(()),
            Err(error) if is_final(error.kind()) => {
                store.report_lost(upload, true, &format!("the {key}: {error}"));
                return give_up();
            }
            Err(error) => return Err(error),
        };
        failpoint::reach("name-uploaded");
        let mark = |now: Option<Record>| {
            Ok(match now {
                Some(now) if now == record => Update::Set(Record { synced: Some(synced), ..now }),
                // This process was stopped, and has just overwritten what another has sent meanwhile.
                Some(now)
                    if synced != LONG_AGO
                        && now.synced.is_some()
                        && !now.is_private
                        && now.written > record.written =>
                {
                    Update::Set(Record { synced: None, ..now })
                }
                _ => Update::Keep,
            })
        };
        // Without space it stays a local write, which only means that it is not refreshed.
        self.cache.update_name(key, None, mark).map(drop).or_else(|_| give_up())
    }

    /// False if the remote has a later write. `None` if the name has changed here, and has to be looked at again.
    fn send_entries(
        &self,
        key: &NameKey,
        record: &Record,
        entries: Entries,
    ) -> Result<Option<bool>> {
        let names = Vec::from_iter([key].into_iter().chain(&entries.prefixes));
        let stamps =
            crate::parallel::map(names.len(), &names, |name| self.stamp_over(name, record))?;
        if self.cache.store.read_name(key)?.as_ref() != Some(record) {
            return Ok(None);
        }
        if stamps[0].is_none() {
            return Ok(Some(false));
        }
        failpoint::reach("name-compared");
        // Bazel may read the remote itself, so its results stay as they are unless a reader needs more.
        let is_bare = key.kind == NameKind::Action
            && !record.is_removed
            && key.scope.is_root()
            && Stamp::split(&entries.value).1.is_none()
            && self.cache.store.read_name(&NameKey::purges_of(&key.scope))?.is_none();
        let value = |stamp: Stamp| {
            if is_bare { entries.value.clone() } else { stamp.after(entries.value.clone()) }
        };
        let named = names
            .into_iter()
            .zip(stamps)
            .filter_map(|(name, stamp)| Some((name.into(), value(stamp?))));
        let hint = entries.index.map(|hash| (Key::Hint(hash), entries.value.clone()));
        self.pool.for_each(Vec::from_iter(named.chain(hint)), |(entry, value)| {
            let put =
                || self.remote.put(self.policy.along(record.route), entry, Source::Bytes(&value));
            match entry {
                // An index belongs to no scope, so this job may have no right to it. And the save does without.
                Key::Hint(_) if !key.scope.is_root() => {
                    if self
                        .remote
                        .stat(self.policy, entry)
                        .is_ok_and(|found| found.is_none_or(may_soon_expire))
                    {
                        put().unwrap_or_else(|error| {
                            log::debug!("the save's tree gets no index: {error}")
                        });
                    }
                    Ok(())
                }
                _ => put(),
            }
        })?;
        self.report(key.into());
        // Another host may have read the list before this write, and be about to write it back without.
        if key.kind == NameKind::Purge && clock::since(record.written) < PURGE_WATCHED_FOR {
            failpoint::reach("purge-written");
            std::thread::sleep(RACE_ENDS_AFTER.mul_f32(1. + fastrand::f32()));
            let value =
                self.small_value(self.policy.along(Route::END), key.into())?.unwrap_or_default();
            if let Some(Link::Purges(theirs)) = Link::decode(Stamp::split(&value).0)
                && theirs.clone().merged(&record.purges, clock::now()) != theirs
            {
                return Ok(None);
            }
        }
        Ok(Some(true))
    }

    /// The stamp with which `record` replaces what the remote has for `key`, unless that is later.
    fn stamp_over(&self, key: &NameKey, record: &Record) -> Result<Option<Stamp>> {
        // A digestfs server looks for itself before it passes a name on.
        let (policy, mut ours) = (self.policy.along(Route::END), record.stamp());
        let is_worth_reading = match key.kind {
            NameKind::Action => {
                self.remote.size(policy, key.into())?.is_some_and(|it| REF_SIZES.contains(&it))
            }
            kind => kind != NameKind::Index,
        };
        let value =
            is_worth_reading.then(|| self.small_value(policy, key.into())).transpose()?.flatten();
        let (value, theirs) = Stamp::split(value.as_deref().unwrap_or_default());
        match (key.kind, Link::decode(value)) {
            (NameKind::Purge, Some(Link::Purges(more))) => {
                if record.purges.clone().merged(&more, clock::now()) != record.purges {
                    self.cache.merge_purges(key, &more, None)?;
                }
                return Ok(Some(ours));
            }
            (NameKind::Action, Some(Link::Removed(NameKind::Action, _))) => {}
            (NameKind::Action, _) if action_result::resembles_ref(value) => {
                return Err(err!(Refused, "the remote has a ref under that key, which stays"));
            }
            _ => {}
        }
        match theirs.map(|it| it.written) {
            // A host whose clock is ahead must not have the last word for ever, nor lose it to an old write.
            Some(theirs)
                if theirs
                    .duration_since(clock::now())
                    .is_ok_and(|ahead| ahead > clock::since(ours.written)) =>
            {
                ours.written =
                    theirs.checked_add(Duration::from_nanos(1)).unwrap_or(theirs).max(ours.written);
            }
            Some(theirs) if theirs > ours.written => return Ok(None),
            _ => {}
        }
        Ok(Some(ours))
    }

    /// What is too long for a link counts as empty.
    pub(super) fn small_value(&self, policy: Policy, key: Key<'_>) -> Result<Option<Vec<u8>>> {
        let read = |body: &mut Body| match body.announced() {
            Some(size) if size > MAX_REF => Ok(Vec::new()),
            _ => body.read_all(MAX_REF),
        };
        self.remote.get(policy, key, read)
    }

    /// Sends all that the name leads to.
    fn send_target(&self, key: &NameKey, record: &Record) -> Result<Entries> {
        let (store, digest, mut entries) =
            (&self.cache.store, record.target.digest(), Entries::default());
        let size = match (key.kind, record.target) {
            _ if record.is_removed || key.kind == NameKind::Purge => 0,
            (NameKind::Action, _) => {
                return Ok(Entries { value: self.send_outputs(digest)?, ..entries });
            }
            (NameKind::Save, _) => {
                let save =
                    self.cache.open_save(self.policy, digest)?.ok_or_else(|| nowhere(digest))?;
                self.send_parts(save.manifest.parts(), save.blob)?;
                // Two saves of one round would race for a prefix.
                let is_coming = |it: &Record| {
                    let name = it.key.parse().map(|own: SaveKey| own.name().within(&key.scope));
                    it.written > record.written
                        && (it.synced.is_some()
                            || name.is_ok_and(|name| {
                                matches!(store.is_queued((&name).into()), Ok(true))
                            }))
                };
                for prefix in save.prefixes(&key.scope) {
                    if !self.cache.saves_under(&prefix)?.iter().any(is_coming) {
                        entries.prefixes.push(prefix);
                    }
                }
                let index = NameKey::index_of(save.manifest.tree.root.digest);
                entries.index = store
                    .read_name(&index)?
                    .filter(|it| !it.is_private && it.target == record.target)
                    .map(|_| index.hash);
                save.blob.size
            }
            (NameKind::Index, _) => {
                let index = Index::load(store, digest)?.ok_or_else(|| nowhere(digest))?;
                self.ensure_objects(index.parts().iter().map(|part| part.digest))?;
                self.ensure(Upload::Object(digest))?
            }
            (_, Id::Tree(root))
                if store.is_tree_sent(self.remote.address(), root)
                    && !store.is_queued(Upload::Tree(root))?
                    && let Some(size) = self.remote.size(self.policy, Key::Object(root))? =>
            {
                size
            }
            (_, target) => self.ensure(target.into())?,
        };
        let link = link_of(key.kind, record.clone(), Blob { digest, size });
        Ok(Entries {
            value: link.ok_or_else(|| err!(Missing, "its record is damaged"))?.encode(),
            ..entries
        })
    }

    /// The bytes of an action's result, once all that they name is on the remote.
    fn send_outputs(&self, result: Digest) -> Result<Vec<u8>> {
        let read = |digest| match self.cache.store.open_valid(digest, Verify::Always)? {
            Some(copy) if copy.meta.size > MAX_RESULT => Err(err!(
                Refused,
                "{digest} is over the limit of {} for a result",
                size(MAX_RESULT)
            )),
            Some(copy) => copy.read(0, usize::MAX).map(Some),
            None => Ok((digest == Digest::EMPTY).then(Vec::new)),
        };
        let bytes = read(result)?.ok_or_else(|| err!(Missing, "its result is gone"))?;
        action_result::check_is_no_ref(&bytes, ErrorKind::Refused)?;
        let action_result::Outputs { mut files, trees, roots } = action_result::outputs(&bytes);
        for root in roots {
            let walk = self.cache.walk_directories(Policy::LOCAL, root)?;
            files.extend(
                walk.directories.iter().map(|it| it.digest).chain(walk.files).chain([root]),
            );
        }
        self.ensure_objects(files)?;
        self.pool.for_each(&trees, |&tree| {
            self.ensure_objects(
                read(tree)?.map(|it| action_result::files_of_inline_tree(&it)).unwrap_or_default(),
            )
        })?;
        self.ensure_objects(trees).map(|()| bytes)
    }
}
