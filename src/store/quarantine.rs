//! Setting damaged files aside, which respects no protection.

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::sync::Arc;

use derive_new::new;

use super::areas::{Area, Edit};
use super::dir::{Dir, Meta};
use super::events::EventKind;
use super::{Areas, Events, Removals, Uploads};
use crate::digest::Digest;
use crate::error::Result;
use crate::seam;
use crate::wait::Wait;

#[derive(new)]
#[new(visibility = "pub(super)")]
pub(crate) struct Quarantine {
    events: Arc<Events>,
    areas: Arc<Areas>,
    uploads: Arc<Uploads>,
    removals: Arc<Removals>,
}

impl Quarantine {
    /// Moves whatever `seen` describes out of `digest`'s place, unless it has been replaced since.
    pub fn add(
        &self,
        wait: Wait,
        digest: Digest,
        seen: &Meta,
        actual: Option<Digest>,
    ) -> Result<()> {
        seam::reach("damage-found");
        self.add_from(
            wait,
            self.areas.edit(wait, Area::Objects(digest.shard()))?,
            digest,
            seen,
            actual,
        )
    }

    pub(super) fn add_from(
        &self,
        wait: Wait,
        mut shard: Edit<'_>,
        digest: Digest,
        seen: &Meta,
        actual: Option<Digest>,
    ) -> Result<()> {
        let name = OsString::from(digest.to_string());
        let Some(meta) = shard.stat(&name)?.filter(|meta| meta.id == seen.id) else {
            return Ok(());
        };
        shard.extract(&meta, |dir| self.set_aside(wait, dir, &name, &meta))?;
        self.removals.announce(digest);
        log::warn!("quarantined a damaged copy of {digest}");
        self.events.record(EventKind::Quarantined { digest, size: meta.size, actual });
        self.uploads.abandon_object(wait, digest, true, "its only copy was damaged");
        Ok(())
    }

    /// Moves any entry of the store into `quarantine/`.
    pub fn set_aside(&self, wait: Wait, dir: &Dir, name: &OsStr, meta: &Meta) -> Result<()> {
        let stem: String = name.to_string_lossy().chars().filter(char::is_ascii).take(64).collect();
        let new_name = OsString::from(format!("{stem}.{:08x}", fastrand::u32(..)));
        let mut quarantine = self.areas.edit(wait, Area::Quarantine)?;
        quarantine.insert(&new_name, |to| dir.rename(name, to, &new_name).map(|()| *meta))
    }

    /// The objects of which a copy came here after the change time `changed`, and is still here.
    pub fn added_after(&self, changed: u64) -> Result<HashSet<Digest>> {
        let mut digests = HashSet::new();
        if let Some(dir) = self.areas.dir(Area::Quarantine)? {
            dir.scan(|name, meta| {
                digests.extend(Digest::from_stem(&name).filter(|_| meta.changed > changed));
                Ok(())
            })?;
        }
        Ok(digests)
    }

    /// Deletes a file in `quarantine/`, and says what it was.
    pub fn discard(&self, wait: Wait, name: &OsStr) -> Result<Option<Meta>> {
        self.areas.edit(wait, Area::Quarantine)?.remove(name)
    }
}
