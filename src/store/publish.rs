//! The one way into the store: sync the file, rename it, sync the directory.

use std::ffi::OsString;

use super::Store;
use super::areas::Area;
use super::events::EventKind;
use super::locks::Hold;
use super::objects::{Health, StoredFile, object_path};
use super::staged::Verified;
use crate::digest::{Blob, Digest};
use crate::error::{Result, err};
use crate::id::Id;
use crate::{clock, failpoint};

/// Where an object comes from, which decides whether and how it is uploaded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub(crate) enum Origin {
    /// It stays here until the remote has it.
    File,
    /// A build tool's output. It goes up, but may be evicted first.
    Tool,
    /// A tree's root. All of the tree stays here until the remote has its packs, and if it `is_loose`, its members too.
    Tree {
        is_loose: bool,
    },
    /// A tree's member, a name's target or a part of a save. It goes up with that instead.
    Part,
    Remote,
}

impl Store {
    /// Makes the object visible to every process and, if the settings ask for it, durable. Gives a hold on it.
    pub fn publish(&self, mut file: Verified<'_>, origin: Origin) -> Result<Hold> {
        let digest = file.blob.digest;
        let hold = self.locks.hold_object(digest)?;
        if digest == Digest::EMPTY {
            return Ok(hold);
        }
        self.link(&mut file, origin)?;
        let changed = self.areas_changed_by(digest, origin).collect();
        self.sync_areas(&changed).inspect_err(|_| file.staged.poison())?;
        Ok(hold)
    }

    /// Does the slow part of publishing ahead of time: checks a stored copy, or syncs the file.
    pub fn prepare_publishing(&self, file: &mut Verified<'_>) -> Result<()> {
        file.staged.check_unpoisoned()?;
        if file.staged.duplicate.is_none() {
            let duplicate = self.valid_copy(file.blob.digest)?;
            duplicate
                .iter()
                .try_for_each(|duplicate| self.sync_copy(duplicate))
                .inspect_err(|_| file.staged.poison())?;
            file.staged.duplicate = duplicate.map(|duplicate| duplicate.meta.id);
        }
        match file.staged.duplicate {
            Some(_) => Ok(()),
            None => file.staged.sync(),
        }
    }

    /// The stored copy, if it is valid. Anything else in its place is quarantined.
    pub(super) fn valid_copy(&self, digest: Digest) -> Result<Option<StoredFile>> {
        let Some(meta) = self.root.stat(object_path(digest))? else { return Ok(None) };
        let copy = self.open_copy(digest)?;
        let actual = match copy.as_ref().map(|copy| copy.check()) {
            Some(Ok(Health::Valid)) => return Ok(copy),
            Some(Ok(Health::Damaged(actual))) => Some(actual),
            // Unreadable, or no regular file. The caller has the right bytes at hand.
            Some(Err(_)) | None => None,
        };
        self.quarantine(digest, &copy.map_or(meta, |copy| copy.meta), actual)?;
        Ok(None)
    }

    /// A copy that is already there may have come by hand, or with `sync = false`.
    pub(super) fn sync_copy(&self, copy: &StoredFile) -> Result<()> {
        if self.config().sync { copy.attempt("sync", std::fs::File::sync_all) } else { Ok(()) }
    }

    /// Puts `file` under its digest, unless a valid copy is there. The caller holds the digest.
    pub(super) fn link(&self, file: &mut Verified<'_>, origin: Origin) -> Result<()> {
        let Blob { digest, size } = file.blob;
        let name = OsString::from(digest.to_string());
        // A turn is lost only to another process that puts or quarantines this very object.
        for _ in 0..8 {
            self.prepare_publishing(file)?;
            failpoint::reach("publish-prepared");
            let mut shard = self.edit(Area::Objects(digest.shard()))?;
            match shard.stat(&name)? {
                Some(stored) if Some(stored.id) == file.staged.duplicate => {
                    self.trust(digest, stored.id);
                    return self.republish(digest, origin, file.staged.user);
                }
                None if file.staged.is_ready_to_install() => {
                    // Queued first, so that no crash leaves an object that is never uploaded.
                    self.queue_object(digest, Some(size), origin, file.staged.user)?;
                    // The point of no return: every process can now see the object.
                    let meta = file.staged.install(&mut shard, &name)?;
                    file.staged.duplicate = Some(meta.id);
                    self.trust(digest, meta.id);
                    self.log_event(match origin {
                        Origin::Remote => EventKind::Fetched { digest, size },
                        _ => EventKind::Published { digest, size, uid: file.staged.user },
                    });
                    return Ok(());
                }
                _ => file.staged.duplicate = None,
            }
        }
        Err(err!(Io, "cannot publish {digest}: its file keeps changing; run `digestfs verify`"))
    }

    /// What publishing still means for an object that is there already.
    pub(super) fn republish(
        &self,
        digest: Digest,
        origin: Origin,
        user: Option<u32>,
    ) -> Result<()> {
        self.write_use(digest, clock::now());
        self.queue_object(digest, None, origin, user)
    }

    pub(super) fn areas_changed_by(
        &self,
        digest: Digest,
        origin: Origin,
    ) -> impl Iterator<Item = Area> {
        let queue = self.queues(origin).then_some(Area::Uploads);
        // Nobody was told that a fetched object is stored, so power loss may take its name.
        let shard = (origin != Origin::Remote).then_some(Area::Objects(digest.shard()));
        shard.into_iter().chain(queue)
    }

    /// Finishes publishing what a worker had renamed into place when it died.
    pub fn finish_publishing(&self, digest: Digest) -> Result<Option<Hold>> {
        let hold = self.locks.hold_object(digest)?;
        self.sync_areas(&self.areas_changed_by(digest, Origin::File).collect())?;
        Ok(self.stat_object(digest)?.map(|_| hold))
    }

    /// Makes the names of what `id` covers survive power loss, which a fetch alone does not.
    pub fn sync_names_of(&self, id: Id) -> Result<()> {
        let shards = match id {
            Id::Object(digest) => digest.shard()..=digest.shard(),
            Id::Tree(_) => 0..=u8::MAX,
        };
        self.sync_areas(&shards.map(Area::Objects).filter(|&area| self.entries(area) > 0).collect())
    }
}
