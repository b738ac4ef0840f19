//! Changing the keys of saves: for a job, or from the remote.

use std::sync::Arc;

use derive_new::new;

use super::{Manifests, Save, SaveList};
use crate::cache::room::Room;
use crate::cache::upstream::Upstream;
use crate::cache::{Caller, loading, missing};
use crate::digest::Digest;
use crate::error::{Result, err};
use crate::namespace::{NameKey, Namespace, SaveKey};
use crate::remote::Key;
use crate::route::Route;
use crate::store::{Label, Limits, Names, Objects, Record, RemoteItem, Upgrade};
use crate::wait::{Asks, Wait};
use crate::{clock, seam};

#[derive(new)]
pub(in crate::cache) struct SaveKeys {
    names: Arc<Names>,
    objects: Arc<Objects>,
    limits: Arc<Limits>,
    upgrade: Arc<Upgrade>,
    upstream: Arc<Upstream>,
    room: Arc<Room>,
    manifests: Arc<Manifests>,
    list: Arc<SaveList>,
}

impl SaveKeys {
    /// Gives the save its key: among the shared saves if the caller is trusted, and else among their own.
    /// Returns the size of its packs.
    pub fn name(
        &self,
        wait: Wait,
        caller: Caller,
        digest: Digest,
        only_over: Option<&[Digest]>,
    ) -> Result<u64> {
        self.upgrade.require(*wait)?;
        let save = self
            .manifests
            .get(wait.locally().disk()?, digest)?
            .ok_or_else(|| missing(digest.into()))?;
        let key = &save.manifest.key;
        let name = if caller.is_trusted { key.shared() } else { key.own(caller.uid) };
        let label = Some(Label {
            key: key.to_string(),
            written: clock::now(),
            size: None,
            route: Route::NONE,
        });
        let (target, expires) = (digest.into(), save.manifest.expires);
        let record = Record { target, owner: Some(caller.uid), expires, synced: None, label };
        self.note_tree(wait, &save, (!caller.is_trusted).then_some(caller.uid))?;
        loop {
            let version = self.names.version(&name);
            if let Some(known) = only_over
                && self.list.exactly(caller, key)?.iter().any(|save| !known.contains(save))
            {
                return Err(err!(Conflict, "the key has a save already"));
            }
            seam::reach("name-checked");
            if self.room.swap_name(wait, &name, version, &record, caller.user())? {
                break;
            }
        }
        // One from before the user was trusted would hide this one.
        if caller.is_trusted {
            self.erase(wait, &key.own(caller.uid))?;
        }
        self.names.sync(wait, &name).map(|()| save.manifest.stored_size())
    }

    /// Takes in a save that another host has sent to this one as its remote, and queues it to be passed on.
    pub fn receive(&self, wait: Wait, save: &Save) -> Result<()> {
        self.upgrade.require(*wait)?;
        self.note_tree(wait, save, None)?;
        let (name, record) = (save.manifest.key.shared(), record_from_afar(save, wait.route));
        loop {
            // It comes once for its key, and once for each prefix.
            let (version, old) = self.names.read_versioned(&name)?;
            if old.is_some_and(|old| old.target == record.target)
                || self.room.swap_name(wait, &name, version, &record, None)?
            {
                return self.names.sync(wait, &name);
            }
        }
    }

    /// Takes the remote's save for `key`, unless the one here is recent or still to be uploaded.
    pub fn load(&self, wait: Wait, key: &SaveKey) -> Result<()> {
        let name = key.shared();
        let remote_key = Key::Name(name.hash());
        self.adopt(wait, &name, loading::is_due, || {
            self.manifests.ask(wait, remote_key, |it| it.key == *key)
        })
    }

    /// Takes the save that the remote last got under `prefix`.
    pub fn load_prefix(&self, wait: Wait, prefix: &SaveKey) -> Result<()> {
        let entry = Key::Name(prefix.as_remote_prefix());
        let found =
            self.manifests.ask(wait, entry, |it| it.key.as_str().starts_with(prefix.as_str()))?;
        let Some(save) = found else { return Ok(()) };
        let (name, saved, target) =
            (save.manifest.key.shared(), save.manifest.saved, save.blob.digest);
        let is_older = |old: &Record| {
            old.synced.is_some()
                && old.target.digest() != target
                && old.label.as_ref().is_none_or(|label| label.written < saved)
        };
        self.adopt(wait, &name, is_older, || Ok(Some(save)))
    }

    /// Points `name` at what `ask` gives, if its record is dead or `is_outdated`.
    fn adopt(
        &self,
        wait: Wait,
        name: &NameKey,
        is_outdated: impl Fn(&Record) -> bool,
        ask: impl FnOnce() -> Result<Option<Save>>,
    ) -> Result<()> {
        let is_lost = |old: &Record| matches!(self.objects.stat(old.target.digest()), Ok(None));
        let (version, old) = self.names.read_versioned(name)?;
        // Its upload has to be reported as lost, which replacing it would not do.
        if old.is_some_and(|old| old.synced.is_none() && is_lost(&old)) {
            self.names.discard(wait, name, version, "its manifest was gone before its turn")?;
        }
        let (mut version, old) = self.names.read_versioned(name)?;
        if wait.asks == Asks::Never
            || !self.upstream.is_worth_asking(RemoteItem::Name(name.hash()))
            || old
                .as_ref()
                .is_some_and(|old| !old.is_expired() && !is_lost(old) && !is_outdated(old))
        {
            return Ok(());
        }
        let Some(save) = ask()?.filter(|save| !save.manifest.is_expired()) else { return Ok(()) };
        self.upgrade.require(*wait)?;
        self.note_tree(wait, &save, None)?;
        let record = Record { synced: Some(clock::now()), ..record_from_afar(&save, Route::NONE) };
        seam::reach("name-loaded");
        while !self.room.swap_name(wait, name, version, &record, None)? {
            // A version can move for another name's sake. If this one was changed or removed, that stands.
            let (later, current) = self.names.read_versioned(name)?;
            if current != old || !self.upstream.is_worth_asking(RemoteItem::Name(name.hash())) {
                break;
            }
            version = later;
        }
        Ok(())
    }

    /// Lets a mount find the save by its tree. An `untrusted` user cannot take that from another save.
    fn note_tree(&self, wait: Wait, save: &Save, untrusted: Option<u32>) -> Result<()> {
        let name = Namespace::SAVED_TREES.key_of(save.manifest.tree.root.digest);
        let record = Record {
            target: save.blob.digest.into(),
            owner: untrusted,
            expires: None,
            synced: None,
            label: None,
        };
        loop {
            let (version, old) = self.names.read_versioned(&name)?;
            let is_alive =
                |old: &Record| matches!(self.objects.stat(old.target.digest()), Ok(Some(_)));
            if old.is_some_and(|old| old == record || untrusted.is_some() && is_alive(&old))
                || self.room.swap_name(wait, &name, version, &record, None)?
            {
                return Ok(());
            }
        }
    }

    /// A save that can never fit is refused before it has evicted anything.
    pub fn begin_use(&self, caller: Caller, save: &Save) -> Result<()> {
        self.limits.check_fits(save.manifest.stored_size())?;
        for name in [save.manifest.key.own(caller.uid), save.manifest.key.shared()] {
            if self
                .names
                .read(&name)?
                .is_some_and(|record| record.target.digest() == save.blob.digest)
            {
                self.names.record_use(&name);
            }
        }
        Ok(())
    }

    /// Removes the key from this host. A remote keeps its copy.
    pub fn remove(&self, wait: Wait, caller: Caller, key: &SaveKey) -> Result<()> {
        let had_own = self.erase(wait, &key.own(caller.uid))?;
        if had_own | (caller.is_trusted && self.erase(wait, &key.shared())?) {
            return Ok(());
        }
        Err(match self.list.exactly(caller, key)?.is_empty() {
            true => err!(Missing, "there is no key {:?} on this host", key.as_str()),
            false => err!(
                Denied,
                "the key {:?} is shared, and this mount has no --trust-users; remove it as the store's owner",
                key.as_str()
            ),
        })
    }

    /// Whether there was a name to remove.
    fn erase(&self, wait: Wait, name: &NameKey) -> Result<bool> {
        let note_removal = || {
            self.upstream.note_absence(RemoteItem::Name(name.hash()));
            true
        };
        loop {
            let (version, record) = self.names.read_versioned(name)?;
            let Some(record) = record else { return Ok(false) };
            if self.names.swap(wait, name, version, None, note_removal)? {
                return self.names.sync(wait, name).map(|()| !record.is_expired());
            }
        }
    }
}

fn record_from_afar(Save { blob, manifest, .. }: &Save, route: Route) -> Record {
    // A host whose clock is ahead must not have the newest save for ever.
    let written = manifest.saved.min(clock::now());
    let label = Some(Label { key: manifest.key.to_string(), written, size: None, route });
    Record {
        target: blob.digest.into(),
        owner: None,
        expires: manifest.expires,
        synced: None,
        label,
    }
}
