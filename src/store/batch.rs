//! Publishing many objects at once.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Store;
use super::limits::reservation_for;
use super::locks::{Domain, Hold, LockKey};
use super::publish::Origin;
use super::staged::{Staged, StagedRecord};
use crate::digest::Digest;
use crate::error::{Result, err};
use crate::parallel;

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
    /// A stored copy is held from its check on, and a staged file only while it is published. Each lock on the
    /// store's objects takes longer the more holds there are.
    hold: Option<Hold>,
    is_published: bool,
}

enum Source {
    Staged(Box<Staged>),
    /// A valid copy is in the store already. With the user who waits for its upload.
    Stored(Option<u32>),
}

/// What another worker needs to go on with a batch.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct BatchRecord {
    members: Vec<(Digest, Origin, SourceRecord)>,
    bytes: u64,
}

#[derive(Debug, Serialize, Deserialize)]
enum SourceRecord {
    Staged(StagedRecord),
    Stored(Option<u32>),
}

impl Batch {
    /// From this many members on, syncing the filesystem beats syncing each.
    const MANY: usize = 16;
    /// Up to this many members are published in their order.
    const ORDERED: usize = 64;

    pub fn record(&self) -> BatchRecord {
        let members = self.members.iter().map(|member| {
            let source = match &member.source {
                Source::Staged(staged) => SourceRecord::Staged(staged.record()),
                &Source::Stored(user) => SourceRecord::Stored(user),
            };
            (member.digest, member.origin, source)
        });
        BatchRecord { members: members.collect(), bytes: self.bytes }
    }

    pub fn resume(record: BatchRecord, store: &Arc<Store>) -> Result<Self> {
        let members = record.members.into_iter().map(|(digest, origin, source)| {
            let lost = || err!(Io, "the staged copy of {digest} is gone; put it again");
            let source = match source {
                SourceRecord::Staged(staged) => {
                    Source::Staged(store.resume_staged(&staged).ok_or_else(lost)?.into())
                }
                SourceRecord::Stored(user) => Source::Stored(user),
            };
            let hold = matches!(source, Source::Stored(_))
                .then(|| store.locks.resume_hold(LockKey::of(Domain::Object, digest)));
            Ok(Member { digest, origin, source, hold, is_published: false })
        });
        Ok(Self { members: members.collect::<Result<_>>()?, bytes: record.bytes })
    }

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

    pub fn has(&self, digest: Digest, origin: Origin) -> bool {
        self.members.iter().any(|member| (member.digest, member.origin) == (digest, origin))
    }

    pub fn append(&mut self, mut other: Self) {
        self.members.append(&mut other.members);
        self.bytes += other.bytes;
    }

    /// Lets go of all members but the last.
    pub fn keep_last(mut self) -> Self {
        let last =
            self.members.pop().map(|member| Member { source: Source::Stored(None), ..member });
        Self { members: last.into_iter().collect(), bytes: 0 }
    }

    /// A batch of the one object that `staged` hashes to.
    pub fn of_staged(mut staged: Staged, origin: Origin) -> Result<Self> {
        let blob = staged.verify()?.blob;
        if blob.digest == Digest::EMPTY {
            return Ok(Self::default());
        }
        staged.park();
        let (digest, source) = (blob.digest, Source::Staged(Box::new(staged)));
        let members = vec![Member { digest, origin, source, hold: None, is_published: false }];
        Ok(Self { members, bytes: reservation_for(blob.size) })
    }

    /// A batch of the one object `digest`, if the store has a valid copy of it.
    pub fn of_stored(
        store: &Store,
        digest: Digest,
        origin: Origin,
        user: Option<u32>,
    ) -> Result<Option<Self>> {
        if digest == Digest::EMPTY {
            return Ok(Some(Self::default()));
        }
        let (source, hold) = (Source::Stored(user), Some(store.locks.hold_object(digest)?));
        let member = Member { digest, origin, source, hold, is_published: false };
        Ok(store
            .valid_copy(digest)?
            .map(|copy| Self { members: vec![member], bytes: copy.meta.disk }))
    }

    /// Publishes the members. The last comes last, and stays held until the batch is dropped. After an error
    /// it can be called again.
    pub fn commit(&mut self, store: &Store) -> Result<()> {
        self.publish_all(store).inspect_err(|_| {
            // The caller may evict to make space for the rest.
            for member in self.members.iter_mut().filter(|it| it.is_published && it.hold.is_none())
            {
                member.hold = store.locks.hold_object(member.digest).ok();
            }
        })
    }

    fn publish_all(&mut self, store: &Store) -> Result<()> {
        let is_many = self.len() >= Self::MANY && store.config().sync;
        let synced = is_many.then(|| store.syncs.sync_filesystem()).flatten();
        if let Some(synced) = &synced {
            for member in &mut self.members {
                if let Source::Staged(staged) = &mut member.source {
                    staged.note_sync(synced.is_ok());
                }
            }
        }
        let is_synced = synced.transpose()?.is_some();
        let threads = if self.len() > Self::ORDERED { parallel::few() } else { 1 };
        let Some((last, others)) = self.members.split_last_mut() else { return Ok(()) };
        parallel::for_each(threads, others, |member| {
            member.publish(store, is_synced).map(|()| member.hold = None)
        })?;
        last.publish(store, is_synced)?;
        let changed =
            self.members.iter().flat_map(|it| store.areas_changed_by(it.digest, it.origin));
        let changed = BTreeSet::from_iter(changed);
        let synced = (is_synced && !changed.is_empty()).then(|| store.syncs.sync_filesystem());
        synced.flatten().unwrap_or_else(|| store.sync_areas(&changed))
    }
}

impl Member {
    fn publish(&mut self, store: &Store, is_synced: bool) -> Result<()> {
        let Self { digest, origin, .. } = *self;
        if self.is_published {
            return Ok(());
        }
        match &mut self.source {
            Source::Staged(staged) => {
                self.hold = Some(store.locks.hold_object(digest)?);
                let mut file = staged.verify()?;
                if file.blob.digest != digest {
                    return Err(err!(Io, "the staged copy of {digest} has changed; put it again"));
                }
                store.link(&mut file, origin)?;
            }
            &mut Source::Stored(user) => {
                if !is_synced && let Some(copy) = store.open_copy(digest)? {
                    store.sync_copy(&copy)?;
                }
                store.republish(digest, origin, user)?;
            }
        }
        self.is_published = true;
        Ok(())
    }
}
