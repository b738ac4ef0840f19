//! The one way into the store: sync the file, rename it, sync the directory.

use std::ffi::OsString;
use std::sync::Arc;

use derive_new::new;

use super::areas::Area;
use super::dir::FileId;
use super::events::EventKind;
use super::locks::Hold;
use super::objects::{Health, StoredFile, object_path};
use super::staged::Verified;
use super::uploads::{ROOT, Upload};
use super::{Areas, Dir, Events, Locks, Objects, Quarantine, Settings, Uploads, Uses};
use crate::digest::{Blob, Digest};
use crate::error::{Result, err};
use crate::id::Id;
use crate::wait::{Budget, Wait};
use crate::{clock, seam};

/// Where an object comes from, which decides whether and how it is uploaded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub(crate) enum Origin {
    File,
    /// A tree's message, which goes up after what it names.
    Directory,
    /// The message of a whole tree, whose packs go up with it.
    Root,
    /// A name's content, or a part of a save. It goes up with that name instead.
    Name,
    Remote,
    /// A build tool's output, or what was here before the remote was. It goes up, but unlike a file that
    /// somebody has put, it may be evicted first.
    Tool,
}

#[derive(new)]
#[new(visibility = "pub(super)")]
pub(crate) struct Publisher {
    pub(super) root: Arc<Dir>,
    pub(super) locks: Arc<Locks>,
    pub(super) settings: Arc<Settings>,
    events: Arc<Events>,
    pub(super) areas: Arc<Areas>,
    uploads: Arc<Uploads>,
    quarantine: Arc<Quarantine>,
    pub(super) objects: Arc<Objects>,
    uses: Arc<Uses>,
}

impl Publisher {
    /// Fails if what was put, and waits for upload, takes half of the cache.
    pub fn check_backlog(&self, origin: Origin) -> Result<()> {
        if self.is_kept(origin) { self.uploads.check_backlog() } else { Ok(()) }
    }

    fn is_kept(&self, origin: Origin) -> bool {
        origin != Origin::Tool && self.upload_for(Digest::EMPTY, origin).is_some()
    }

    fn note_kept(&self, origin: Origin, size: impl FnOnce() -> Result<u64>) -> Result<()> {
        if self.is_kept(origin) {
            self.uploads.note_kept(size()?);
        }
        Ok(())
    }

    pub fn hold(&self, budget: Budget, digest: Digest) -> Result<Hold> {
        self.locks.hold_object(budget, digest)
    }

    /// Makes the object visible to every process and, if the settings ask for it, durable. Gives the
    /// copy that is known to be sound, of which the empty object has none, and a hold on it.
    pub fn publish(
        &self,
        wait: Wait,
        mut file: Verified<'_>,
        origin: Origin,
    ) -> Result<(Option<FileId>, Hold)> {
        let digest = file.blob.digest;
        let hold = self.hold(*wait, digest)?;
        if digest == Digest::EMPTY {
            return Ok((None, hold));
        }
        let copy = self.link(wait, &mut file, origin)?;
        let changed = self.areas_changed_by(digest, origin).collect();
        self.areas.sync(wait, &changed).inspect_err(|_| file.staged.spoil())?;
        Ok((Some(copy), hold))
    }

    /// Does the slow part of publishing ahead of time: checks a stored copy, or syncs the file.
    pub fn prepare(&self, wait: Wait, file: &mut Verified<'_>) -> Result<()> {
        file.staged.check_unspoilt()?;
        if file.staged.twin.is_none() {
            let twin = self.sound_copy(wait, file.blob.digest)?;
            twin.iter()
                .try_for_each(|twin| self.sync_copy(twin))
                .inspect_err(|_| file.staged.spoil())?;
            file.staged.twin = twin.map(|twin| twin.meta.id);
        }
        match file.staged.twin {
            Some(_) => Ok(()),
            None => file.staged.sync(wait),
        }
    }

    /// The stored copy, if it is sound. Anything else in its place is quarantined.
    pub(super) fn sound_copy(&self, wait: Wait, digest: Digest) -> Result<Option<StoredFile>> {
        let Some(meta) = self.root.stat(object_path(digest))? else { return Ok(None) };
        let copy = self.objects.open(digest)?;
        let actual = match copy.as_ref().map(|copy| copy.check(*wait)) {
            Some(Ok(Health::Sound)) => return Ok(copy),
            Some(Ok(Health::Damaged(actual))) => Some(actual),
            // Unreadable, or no regular file. The caller has the right bytes at hand.
            Some(Err(_)) | None => None,
        };
        self.quarantine.add(wait, digest, &copy.map_or(meta, |copy| copy.meta), actual)?;
        Ok(None)
    }

    /// A copy that is already there may have come by hand, or with `sync = false`.
    pub(super) fn sync_copy(&self, copy: &StoredFile) -> Result<()> {
        if self.settings.get().sync {
            copy.attempt("sync", std::fs::File::sync_all)
        } else {
            Ok(())
        }
    }

    /// Puts `file` under its digest, unless a sound copy is there. The caller holds the digest.
    pub(super) fn link(
        &self,
        wait: Wait,
        file: &mut Verified<'_>,
        origin: Origin,
    ) -> Result<FileId> {
        let Blob { digest, size } = file.blob;
        let name = OsString::from(digest.to_string());
        // A turn is lost only to another process that puts or quarantines this very object.
        for _ in 0..8 {
            self.prepare(wait, file)?;
            seam::reach("publish-prepared");
            let mut shard = self.areas.edit(wait, Area::Objects(digest.shard()))?;
            match shard.stat(&name)? {
                Some(stored) if Some(stored.id) == file.staged.twin => {
                    self.republish(wait, digest, origin, file.staged.user)?;
                    return Ok(stored.id);
                }
                None if file.staged.is_ready_to_install() => {
                    // Queued first, so that no crash leaves an object that is never uploaded.
                    self.queue_object(wait, digest, origin, file.staged.user)?;
                    self.note_kept(origin, || Ok(size))?;
                    // The point of no return: every process can now see the object.
                    let meta = file.staged.install(&mut shard, &name)?;
                    file.staged.twin = Some(meta.id);
                    self.events.record(match origin {
                        Origin::Remote => EventKind::Fetched { digest, size },
                        _ => EventKind::Published { digest, size },
                    });
                    return Ok(meta.id);
                }
                _ => file.staged.twin = None,
            }
        }
        Err(err!(Io, "cannot publish {digest}: its file keeps changing; run `digestfs verify`"))
    }

    /// What publishing still means for an object that is there already.
    pub(super) fn republish(
        &self,
        wait: Wait,
        digest: Digest,
        origin: Origin,
        user: Option<u32>,
    ) -> Result<()> {
        self.uses.write(digest, clock::now());
        self.queue_object(wait, digest, origin, user)?;
        self.note_kept(origin, || Ok(self.objects.stat(digest)?.map_or(0, |meta| meta.size)))
    }

    fn upload_for(&self, digest: Digest, origin: Origin) -> Option<Upload> {
        let upload = match origin {
            Origin::File | Origin::Tool => Upload::Object(digest),
            Origin::Directory | Origin::Root => Upload::Directory(digest),
            Origin::Name | Origin::Remote => return None,
        };
        self.settings.get().uploads().then_some(upload)
    }

    pub fn queue_object(
        &self,
        wait: Wait,
        digest: Digest,
        origin: Origin,
        user: Option<u32>,
    ) -> Result<()> {
        let note = if origin == Origin::Root { ROOT } else { b"" };
        self.upload_for(digest, origin).map_or(Ok(()), |upload| {
            self.uploads.enqueue(wait, upload, note, user, origin != Origin::Tool)
        })
    }

    pub(super) fn areas_changed_by(
        &self,
        digest: Digest,
        origin: Origin,
    ) -> impl Iterator<Item = Area> {
        let queue = self.upload_for(digest, origin).map(|_| Area::Uploads);
        // Nobody was told that a fetched object is stored, so power loss may take its name.
        let shard = (origin != Origin::Remote).then_some(Area::Objects(digest.shard()));
        shard.into_iter().chain(queue)
    }

    /// Finishes publishing what a worker had renamed into place when it died.
    pub fn finish(&self, wait: Wait, digest: Digest) -> Result<Option<Hold>> {
        let hold = self.hold(*wait, digest)?;
        self.areas.sync(wait, &self.areas_changed_by(digest, Origin::File).collect())?;
        Ok(self.objects.stat(digest)?.map(|_| hold))
    }

    /// Makes the names of what `id` covers survive power loss, which a fetch alone does not.
    pub fn sync_names_of(&self, wait: Wait, id: Id) -> Result<()> {
        let shards = match id {
            Id::Object(digest) => digest.shard()..=digest.shard(),
            Id::Tree(_) => 0..=u8::MAX,
        };
        self.areas.sync(
            wait,
            &shards.map(Area::Objects).filter(|&area| self.areas.entries(area) > 0).collect(),
        )
    }
}
