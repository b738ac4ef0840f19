//! How well each space of keys and the trees serve, and how much disk they take.

use std::collections::{BTreeMap, HashSet};

use serde::{Deserialize, Serialize};

use super::Cache;
use crate::error::Result;
use crate::id::Id;
use crate::names::{NameKind, Space};
use crate::policy::Policy;
use crate::store::{Area, BLOCK, Counter, SpaceCounts};

/// Once so many files of one kind of key have been looked at, the shards so far stand for the rest.
const SAMPLE: usize = 20_000;
/// Clients can make up any number of spaces.
const MAX_SPACES: usize = 64;

#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct SpaceUse {
    #[serde(flatten)]
    pub counts: SpaceCounts,
    /// Of its keys and all that they lead to. What two spaces share counts in both.
    pub disk_bytes: u64,
    pub is_estimate: bool,
}

/// The trees that are pinned, mounted or named by a ref.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct TreeUse {
    pub count: u64,
    /// Files that mounts have read: those that were here, and those that had to be fetched or unpacked first.
    pub hits: u64,
    pub misses: u64,
    pub disk_bytes: u64,
}

impl Cache {
    pub(super) fn space_uses(&self) -> Result<BTreeMap<String, SpaceUse>> {
        let counted = self.store.space_counts().into_iter();
        let mut uses = BTreeMap::from_iter(
            counted.map(|(space, counts)| (space, SpaceUse { counts, ..SpaceUse::default() })),
        );
        for kind in [NameKind::Save, NameKind::Tool, NameKind::Action] {
            let shards: u64 = if kind.is_sharded() { 256 } else { 1 };
            let (mut disk, mut seen, mut looks, mut read) =
                (BTreeMap::<String, u64>::new(), HashSet::new(), 0, 0);
            while read < shards && looks < SAMPLE {
                for name in self.store.list_names(Area::Names(kind, read as u8))? {
                    let Some(record) = self.store.read_name(&name)? else { continue };
                    let (target, space) = (
                        record.target.digest(),
                        match kind {
                            NameKind::Save => Space::SAVES,
                            NameKind::Action => Space::ACTIONS,
                            _ => record.key.split('/').next().unwrap_or_default(),
                        },
                    );
                    let mut objects = vec![target];
                    match kind {
                        NameKind::Save => objects.extend(self.parts_of_save(target)?),
                        NameKind::Action => objects.extend(
                            self.outputs_of(Policy::LOCAL, target).into_iter().flatten().flatten(),
                        ),
                        _ => {}
                    }
                    let total = disk.entry(space.into()).or_default();
                    looks += objects.len();
                    *total += BLOCK;
                    for digest in
                        objects.into_iter().filter(|&it| seen.insert((space.to_owned(), it)))
                    {
                        *total += self.disk_of_object(digest)?;
                    }
                }
                read += 1;
            }
            for (space, bytes) in disk {
                let has_row = uses.len() < MAX_SPACES || uses.contains_key(&space);
                let row = uses.entry(if has_row { space } else { "other".into() }).or_default();
                row.disk_bytes = (row.disk_bytes + bytes * shards / read).min(self.store.usage());
                row.is_estimate |= read < shards;
            }
        }
        Ok(uses)
    }

    fn parts_of_save(&self, manifest: crate::Digest) -> Result<Vec<crate::Digest>> {
        let parts = crate::pack::Manifest::load(&self.store, manifest)?.map(|it| it.parts());
        Ok(parts.into_iter().flatten().map(|part| part.digest).collect())
    }

    /// `protected` is what is pinned or held.
    pub(super) fn tree_use(&self, protected: impl Iterator<Item = Id>) -> Result<TreeUse> {
        let mut trees = HashSet::<Id>::from_iter(protected);
        for name in self.store.list_names(Area::Names(NameKind::Ref, 0))? {
            trees.extend(self.store.live_name(&name)?.map(|record| record.target));
        }
        trees.retain(|id| matches!(id, Id::Tree(_)));
        let [reads, misses] =
            [Counter::TreeReads, Counter::TreeFetches].map(|it| self.store.counter(it));
        Ok(TreeUse {
            count: trees.len() as u64,
            hits: reads.saturating_sub(misses),
            misses,
            disk_bytes: self.disk_of(trees.into_iter(), &mut HashSet::new())?,
        })
    }
}
