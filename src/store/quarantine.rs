//! Setting damaged files aside, which respects no protection.

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};

use super::Store;
use super::areas::{Area, Edit};
use super::dir::{Dir, Meta};
use super::events::EventKind;
use crate::digest::Digest;
use crate::error::Result;
use crate::failpoint;

impl Store {
    /// Moves whatever `seen` describes out of `digest`'s place, unless it has been replaced since.
    pub fn quarantine(&self, digest: Digest, seen: &Meta, actual: Option<Digest>) -> Result<()> {
        failpoint::reach("damage-found");
        self.quarantine_from(self.edit(Area::Objects(digest.shard()))?, digest, seen, actual)
    }

    pub(super) fn quarantine_from(
        &self,
        mut shard: Edit<'_>,
        digest: Digest,
        seen: &Meta,
        actual: Option<Digest>,
    ) -> Result<()> {
        let name = OsString::from(digest.to_string());
        let Some(meta) = shard.stat(&name)?.filter(|meta| meta.id == seen.id) else {
            return Ok(());
        };
        shard.extract(&meta, |dir| self.set_aside(dir, &name, &meta))?;
        self.announce_removal(digest);
        log::warn!("quarantined a damaged copy of {digest}");
        self.log_event(EventKind::Quarantined { digest, size: meta.size, actual });
        self.abandon_uploads_of(digest, true, "its only copy was damaged");
        Ok(())
    }

    /// Moves any entry of the store into `quarantine/`.
    pub fn set_aside(&self, dir: &Dir, name: &OsStr, meta: &Meta) -> Result<()> {
        let stem: String = name.to_string_lossy().chars().filter(char::is_ascii).take(64).collect();
        let new_name = OsString::from(format!("{stem}.{:08x}", fastrand::u32(..)));
        let mut quarantine = self.edit(Area::Quarantine)?;
        quarantine.insert(&new_name, |to| dir.rename(name, to, &new_name).map(|()| *meta))
    }

    /// The objects of which a copy came here after the change time `changed`, and is still here.
    pub fn quarantined_after(&self, changed: u64) -> Result<HashSet<Digest>> {
        let mut digests = HashSet::new();
        if let Some(dir) = self.area_dir(Area::Quarantine)? {
            dir.scan(|name, meta| {
                digests.extend(Digest::from_stem(&name).filter(|_| meta.changed > changed));
                Ok(())
            })?;
        }
        Ok(digests)
    }

    /// Deletes a file in `quarantine/`, and says what it was.
    pub fn discard_quarantined(&self, name: &OsStr) -> Result<Option<Meta>> {
        self.edit(Area::Quarantine)?.remove(name)
    }
}
