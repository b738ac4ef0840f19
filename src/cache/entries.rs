//! Names that this host knows only as a remote would: by their hash, with a link as their value.

use std::sync::Arc;

use derive_new::new;

use super::room::Room;
use super::upstream::Upstream;
use crate::digest::Digest;
use crate::error::Result;
use crate::namespace::action_result::Meaning;
use crate::namespace::{NameKey, Namespace};
use crate::store::{Names, Record, RemoteItem, Upgrade};
use crate::wait::{Budget, Wait};

#[derive(new)]
pub(super) struct Entries {
    names: Arc<Names>,
    upgrade: Arc<Upgrade>,
    upstream: Arc<Upstream>,
    room: Arc<Room>,
}

impl Entries {
    pub fn read(&self, hash: Digest) -> Result<Option<Record>> {
        self.names.read(&Namespace::KEYS.key_of(hash))
    }

    /// Replaces whatever is there, durably. `user` waits for its upload.
    pub fn write(
        &self,
        wait: Wait,
        hash: Digest,
        record: &Record,
        user: Option<u32>,
    ) -> Result<()> {
        self.upgrade.require(*wait)?;
        let name = Namespace::KEYS.key_of(hash);
        let mut prepared = self.room.with(*wait, 0, || self.names.prepare(wait, record, user))?;
        let mut swap = || {
            self.names.swap(wait, &name, self.names.version(&name), Some(&mut prepared), || true)
        };
        while !self.room.with(*wait, 0, &mut swap)? {}
        self.names.sync(wait, &name)
    }

    /// Removes it from this host, and says whether it was here.
    pub fn erase(&self, wait: Wait, hash: Digest) -> Result<bool> {
        self.upstream.note_absence(RemoteItem::Name(hash));
        let name = Namespace::KEYS.key_of(hash);
        while let (version, Some(_)) = self.names.read_versioned(&name)? {
            if self.names.swap(wait, &name, version, None, || true)? {
                return self.names.sync(wait, &name).map(|()| true);
            }
        }
        Ok(false)
    }

    /// Removes it if it is still `record`. An upload that goes with it is reported as lost, for `reason`.
    pub fn discard(
        &self,
        wait: Wait,
        hash: Digest,
        record: &Record,
        reason: Option<&str>,
    ) -> Result<()> {
        let name = Namespace::KEYS.key_of(hash);
        loop {
            let (version, current) = self.names.read_versioned(&name)?;
            let remove = || match reason {
                Some(reason) => self.names.discard(wait, &name, version, reason),
                None => self.names.swap(wait, &name, version, None, || true),
            };
            if current.as_ref() != Some(record) || remove()? {
                return Ok(());
            }
        }
    }

    /// Another host sends a ref under its hash. This moves it to its name, now that one is known. Every use of
    /// a ref comes here first, so an entry is always newer than the ref that it replaces.
    pub fn take_ref(&self, budget: Budget, key: &NameKey) -> Result<()> {
        if !key.namespace.travels || !key.namespace.is_link() {
            return Ok(());
        }
        loop {
            // The two names have one hash, and so one version.
            let (hash, version) = (key.hash(), self.names.version(key));
            let Some(entry) = self.read(hash)? else { return Ok(()) };
            let link = entry.link();
            let Some(Meaning::Ref(target)) = link.as_ref().and_then(|link| link.meaning()) else {
                return Ok(());
            };
            let (wait, owner) = (budget.disk()?, self.names.read(key)?.and_then(|old| old.owner));
            let record = Record { target, owner, ..entry.clone() };
            if self.room.swap_name(wait, key, version, &record, None)? {
                self.names.sync(wait, key)?;
                self.discard(wait, hash, &entry, None)?;
                // If it came back after power loss, it would undo what has been done to the ref since.
                return self.names.sync(wait, &Namespace::KEYS.key_of(hash));
            }
        }
    }
}
