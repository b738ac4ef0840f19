//! The one way into the store: sync the file, rename it, sync the directory.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::sync::Arc;

use derive_new::new;

use super::areas::Area;
use super::dir::FileId;
use super::events::EventKind;
use super::limits::reservation_for;
use super::locks::Hold;
use super::objects::{Health, StoredFile, object_path};
use super::staged::{Staged, Verified};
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
}

#[derive(new)]
#[new(visibility = "pub(super)")]
pub(crate) struct Publisher {
    root: Arc<Dir>,
    locks: Arc<Locks>,
    settings: Arc<Settings>,
    events: Arc<Events>,
    areas: Arc<Areas>,
    uploads: Arc<Uploads>,
    quarantine: Arc<Quarantine>,
    objects: Arc<Objects>,
    uses: Arc<Uses>,
}

impl Publisher {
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
    fn sound_copy(&self, wait: Wait, digest: Digest) -> Result<Option<StoredFile>> {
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
    fn sync_copy(&self, copy: &StoredFile) -> Result<()> {
        if self.settings.get().sync {
            copy.attempt("sync", std::fs::File::sync_all)
        } else {
            Ok(())
        }
    }

    /// Puts `file` under its digest, unless a sound copy is there. The caller holds the digest.
    fn link(&self, wait: Wait, file: &mut Verified<'_>, origin: Origin) -> Result<FileId> {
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
    fn republish(
        &self,
        wait: Wait,
        digest: Digest,
        origin: Origin,
        user: Option<u32>,
    ) -> Result<()> {
        self.uses.write(digest, clock::now());
        self.queue_object(wait, digest, origin, user)
    }

    fn upload_for(&self, digest: Digest, origin: Origin) -> Option<Upload> {
        let upload = match origin {
            Origin::File => Upload::Object(digest),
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
        self.upload_for(digest, origin)
            .map_or(Ok(()), |upload| self.uploads.enqueue(wait, upload, note, user))
    }

    fn areas_changed_by(&self, digest: Digest, origin: Origin) -> impl Iterator<Item = Area> {
        let queue = self.upload_for(digest, origin).map(|_| Area::Uploads);
        // Nobody was told that a fetched object is stored, so power loss may take its name.
        let shard = (origin != Origin::Remote).then_some(Area::Objects(digest.shard()));
        shard.into_iter().chain(queue)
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

/// Objects that are published together, for two syncs in all.
#[derive(Default)]
pub(crate) struct Batch {
    members: Vec<Member>,
    bytes: u64,
}

struct Member {
    digest: Digest,
    origin: Origin,
    source: Source,
    _hold: Hold,
}

enum Source {
    Staged(Box<Staged>),
    /// A sound copy is in the store already. With the user who waits for its upload.
    Stored(Option<u32>),
}

impl Batch {
    /// From this many members on, syncing the filesystem beats syncing each.
    const MANY: usize = 16;

    pub fn len(&self) -> usize {
        self.members.len()
    }

    /// The space that the members keep from being evicted.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub fn digests(&self) -> impl Iterator<Item = Digest> {
        self.members.iter().map(|member| member.digest)
    }

    pub fn append(&mut self, mut other: Self) {
        self.members.append(&mut other.members);
        self.bytes += other.bytes;
    }

    /// Takes note that its one member is a tree's root.
    pub fn into_root(mut self) -> Self {
        self.members.iter_mut().for_each(|member| member.origin = Origin::Root);
        self
    }

    /// Lets go of all members but the last.
    pub fn keep_last(mut self) -> Self {
        let last =
            self.members.pop().map(|member| Member { source: Source::Stored(None), ..member });
        Self { members: last.into_iter().collect(), bytes: 0 }
    }

    /// A batch of the one object that `staged` hashes to.
    pub fn of_staged(
        wait: Wait,
        publisher: &Publisher,
        mut staged: Staged,
        origin: Origin,
    ) -> Result<Self> {
        let blob = staged.verify(wait)?.blob;
        if blob.digest == Digest::EMPTY {
            return Ok(Self::default());
        }
        staged.park();
        let (source, _hold) =
            (Source::Staged(Box::new(staged)), publisher.locks.hold_object(*wait, blob.digest)?);
        let members = vec![Member { digest: blob.digest, origin, source, _hold }];
        Ok(Self { members, bytes: reservation_for(blob.size) })
    }

    /// A batch of the one object `digest`, if the store has a sound copy of it.
    pub fn of_stored(
        wait: Wait,
        publisher: &Publisher,
        digest: Digest,
        origin: Origin,
        user: Option<u32>,
    ) -> Result<Option<Self>> {
        if digest == Digest::EMPTY {
            return Ok(Some(Self::default()));
        }
        let _hold = publisher.locks.hold_object(*wait, digest)?;
        let member = Member { digest, origin, source: Source::Stored(user), _hold };
        Ok(publisher
            .sound_copy(wait, digest)?
            .map(|copy| Self { members: vec![member], bytes: copy.meta.disk }))
    }

    /// Publishes the members in order. They stay held until the batch is dropped. After an error
    /// it can be called again.
    pub fn commit(&mut self, wait: Wait, publisher: &Publisher) -> Result<()> {
        let sync_at_once = self.len() >= Self::MANY && publisher.settings.get().sync;
        if sync_at_once {
            let synced = publisher.root.sync_filesystem();
            for member in &mut self.members {
                if let Source::Staged(staged) = &mut member.source {
                    staged.note_sync(synced.is_ok());
                }
            }
            synced?;
        }
        let mut changed = BTreeSet::new();
        for Member { digest, origin, source, .. } in &mut self.members {
            match source {
                Source::Staged(staged) => {
                    publisher.link(wait, &mut staged.verify(wait)?, *origin)?;
                }
                Source::Stored(user) => {
                    if !sync_at_once && let Some(copy) = publisher.objects.open(*digest)? {
                        publisher.sync_copy(&copy)?;
                    }
                    publisher.republish(wait, *digest, *origin, *user)?;
                }
            }
            changed.extend(publisher.areas_changed_by(*digest, *origin));
        }
        match sync_at_once {
            true if !changed.is_empty() => publisher.root.sync_filesystem(),
            _ => publisher.areas.sync(wait, &changed),
        }
    }
}
