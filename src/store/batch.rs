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
            let _hold = store.locks.resume_hold(LockKey::of(Domain::Object, digest));
            Ok(Member { digest, origin, source, _hold })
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
    pub fn of_staged(store: &Store, mut staged: Staged, origin: Origin) -> Result<Self> {
        let blob = staged.verify()?.blob;
        if blob.digest == Digest::EMPTY {
            return Ok(Self::default());
        }
        staged.park();
        let (source, _hold) =
            (Source::Staged(Box::new(staged)), store.locks.hold_object(blob.digest)?);
        let members = vec![Member { digest: blob.digest, origin, source, _hold }];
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
        let _hold = store.locks.hold_object(digest)?;
        let member = Member { digest, origin, source: Source::Stored(user), _hold };
        Ok(store
            .valid_copy(digest)?
            .map(|copy| Self { members: vec![member], bytes: copy.meta.disk }))
    }

    /// Publishes the members in order. They stay held until the batch is dropped. After an error
    /// it can be called again.
    pub fn commit(&mut self, store: &Store) -> Result<()> {
        let sync_at_once = self.len() >= Self::MANY && store.config().sync;
        if sync_at_once {
            let synced = store.root.sync_filesystem();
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
                    let mut file = staged.verify()?;
                    if file.blob.digest != *digest {
                        return Err(err!(
                            Io,
                            "the staged copy of {digest} has changed; put it again"
                        ));
                    }
                    store.link(&mut file, *origin)?;
                }
                Source::Stored(user) => {
                    if !sync_at_once && let Some(copy) = store.open_copy(*digest)? {
                        store.sync_copy(&copy)?;
                    }
                    store.republish(*digest, *origin, *user)?;
                }
            }
            changed.extend(store.areas_changed_by(*digest, *origin));
        }
        match sync_at_once {
            true if !changed.is_empty() => store.root.sync_filesystem(),
            _ => store.sync_areas(&changed),
        }
    }
}
