//! Looking at every member of a tree, and knowing for how long the result stays true.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::Cache;
use crate::digest::{Blob, Digest};
use crate::error::{Queue, Result, err};
use crate::names::NameKey;
use crate::pack::Index;
use crate::recent::Recent;
use crate::single_flight::SingleFlight;
use crate::store::{Area, Domain, LockKey, RemovalCursor, Verify};
use crate::{clock, failpoint, tree, wait};

#[derive(Default)]
pub(super) struct Presences {
    /// Weighed by members.
    latest: Recent<Arc<Presence>, 500_000>,
    in_progress: SingleFlight,
    /// The change time of each shard and when that was read, since many trees ask in a row.
    shards: Mutex<BTreeMap<u8, (u64, Instant)>>,
}

/// What a look at every member of a tree found. It stays true until one of them is removed.
pub(super) struct Presence {
    sorted_members: Vec<Digest>,
    pub unread_directories: Vec<Digest>,
    pub absent_files: Vec<Blob>,
    /// Whether all packs of a save are here, from which the absent members can be had. Those then count as members too.
    pub has_packs: bool,
    pub root_properties: tree::Properties,
    /// No member was removed before this point.
    cursor: Mutex<RemovalCursor>,
    /// When it last looked for removals by hand.
    checked: Mutex<Instant>,
    /// The change time of each shard, from before its members were last looked at.
    stamps: Mutex<Vec<u64>>,
    /// How long before looking again, for removals by hand, and before recording another use.
    /// A hundred times what it took, so that large trees are not walked all the time.
    lasts: Duration,
    use_recorded: Mutex<Option<Instant>>,
}

impl Presence {
    pub fn first_gap(&self) -> Option<Digest> {
        self.unread_directories
            .first()
            .copied()
            .or(self.absent_files.first().map(|blob| blob.digest))
    }

    fn is_use_due(&self) -> bool {
        self.use_recorded.lock().is_none_or(|at| at.elapsed() >= self.lasts)
    }
}

impl Cache {
    /// The last result, if it still stands.
    pub(super) fn known_presence(&self, root: Digest) -> Option<Arc<Presence>> {
        let presence = self.trees.presences.latest.get(root)?;
        let mut cursor = presence.cursor.lock();
        let now = self.store.removal_cursor();
        if presence.checked.lock().elapsed() > presence.lasts
            || self.store.may_have_removed(&presence.sorted_members, *cursor, now)
        {
            return None;
        }
        *cursor = now;
        drop(cursor);
        Some(presence)
    }

    /// Lets the result for a complete tree stand on, unless a member was removed by hand. Looks only
    /// in shards that have changed.
    fn renew_presence(&self, root: Digest) -> Result<()> {
        let presence = self.trees.presences.latest.get(root);
        let Some(presence) = presence.filter(|presence| presence.first_gap().is_none()) else {
            return Ok(());
        };
        let (mut stamps, began) = (presence.stamps.lock(), Instant::now());
        for members in presence.sorted_members.chunk_by(|a, b| a.shard() == b.shard()) {
            let shard = members[0].shard();
            let changed = self.shard_changed(shard, began)?;
            if stamps[usize::from(shard)] != changed {
                for &member in members {
                    if self.store.object_size(member)?.is_none() {
                        return Ok(());
                    }
                }
                stamps[usize::from(shard)] = changed;
            }
        }
        *presence.checked.lock() = began;
        Ok(())
    }

    fn shard_changed(&self, shard: u8, now: Instant) -> Result<u64> {
        let shards = &self.trees.presences.shards;
        let known = shards.lock().get(&shard).copied();
        if let Some((changed, _)) = known.filter(|&(_, at)| now - at < Duration::from_millis(100)) {
            return Ok(changed);
        }
        let changed = self.store.area_changed(Area::Objects(shard))?;
        shards.lock().insert(shard, (changed, now));
        Ok(changed)
    }

    pub(super) fn check_presence(&self, root: Digest) -> Result<Arc<Presence>> {
        self.check_presence_with(root, || ())
    }

    /// Looks at every member. A removal that was announced before the cursor has ended or still has
    /// its lock, so it waits for those members alone, and calls `before_waiting` first.
    fn check_presence_with(
        &self,
        root: Digest,
        mut before_waiting: impl FnMut(),
    ) -> Result<Arc<Presence>> {
        let started = Instant::now();
        let (cursor, stamps) = (self.store.removal_cursor(), self.store.shard_stamps());
        let locked = self.store.locks.locked_keys(Domain::Object)?;
        let mut await_removal = |digest| -> Result<()> {
            if locked.contains(&LockKey::of(Domain::Object, digest)) {
                before_waiting();
                self.store.locks.hold_object(digest)?;
            }
            Ok(())
        };
        let members = tree::walk(root, |digest| {
            await_removal(digest).and_then(|()| tree::load(&self.store, digest))
        })?;
        let mut absent_files = Vec::new();
        for &blob in &members.files {
            await_removal(blob.digest)?;
            match self.store.object_size(blob.digest)? {
                Some(size) if size == blob.size => {}
                Some(_)
                    if self
                        .store
                        .open_valid(blob.digest, Verify::Always)?
                        .is_some_and(|copy| copy.blob() != blob) =>
                {
                    return Err(err!(
                        NotATree,
                        "{root} is not a tree: it gives a wrong size for {}",
                        blob.digest
                    ));
                }
                _ => absent_files.push(blob),
            }
        }
        let mut sorted_members = members.sorted_digests();
        let is_whole = absent_files.is_empty() && members.unread.is_empty();
        let packs = if is_whole { None } else { self.local_packs(root)? };
        let mut has_packs = packs.is_some();
        for &pack in packs.iter().flatten() {
            await_removal(pack)?;
            has_packs &= self.store.has_object(pack)?;
            sorted_members.push(pack);
        }
        sorted_members.sort_unstable();
        failpoint::reach("tree-surveyed");
        let earlier = self.trees.presences.latest.get(root);
        let presence = Arc::new(Presence {
            sorted_members,
            unread_directories: members.unread,
            absent_files,
            has_packs,
            root_properties: members.root_properties,
            cursor: Mutex::new(cursor),
            checked: Mutex::new(Instant::now()),
            stamps: Mutex::new(stamps),
            lasts: (started.elapsed() * 100).max(Duration::from_secs(1)),
            use_recorded: Mutex::new(earlier.and_then(|earlier| *earlier.use_recorded.lock())),
        });
        if presence.first_gap() != Some(root) {
            self.trees.presences.latest.put(
                root,
                presence.clone(),
                presence.sorted_members.len() + 80,
            );
        } else {
            self.trees.presences.latest.forget(root);
        }
        Ok(presence)
    }

    /// The manifest and the packs of the save that has the tree, unless that is private.
    fn local_packs(&self, root: Digest) -> Result<Option<Vec<Digest>>> {
        let record = self.store.read_name(&NameKey::index_of(root))?.filter(|it| !it.is_private);
        let Some(digest) = record.map(|record| record.target.digest()) else { return Ok(None) };
        let index = Index::load(&self.store, digest)?.filter(|it| it.tree.root.digest == root);
        Ok(index.map(|it| it.parts().iter().map(|part| part.digest).chain([digest]).collect()))
    }

    /// As [`Self::known_presence`] if that gives one for which `suffices`, and else a new one. Threads that
    /// ask at the same time share the work.
    pub(super) fn current_presence(
        &self,
        root: Digest,
        suffices: impl Fn(&Presence) -> bool,
    ) -> Result<Arc<Presence>> {
        // The turn only spares others the same work, so it is given up before any wait.
        let mut turn = Some(self.trees.presences.in_progress.enter(root));
        let standing = || self.known_presence(root).filter(|presence| suffices(presence));
        if standing().is_none() {
            self.renew_presence(root)?;
        }
        standing().map_or_else(|| self.check_presence_with(root, || drop(turn.take())), Ok)
    }

    /// Records a use of every member of a tree that is held, unless that was just done.
    pub(crate) fn record_tree_use(&self, root: Digest) -> Result<()> {
        if self.trees.presences.latest.get(root).is_some_and(|presence| presence.is_use_due()) {
            let _blocking = wait::turn(Queue::Presence(root.prefix()))?;
            self.record_tree_use_now(root, &[]);
        }
        Ok(())
    }

    /// Records a use of every member of a tree that has been found present. The `fresh` files, which are in
    /// order, have just been stored, and need none.
    pub(crate) fn record_tree_use_now(&self, root: Digest, fresh: &[Blob]) {
        let Some(presence) = self.trees.presences.latest.get(root) else { return };
        *presence.use_recorded.lock() = Some(Instant::now());
        let now = clock::now();
        let is_old =
            |digest: &&Digest| fresh.binary_search_by_key(*digest, |it| it.digest).is_err();
        for shard in presence.sorted_members.chunk_by(|a, b| a.shard() == b.shard()) {
            self.store.write_uses(&Vec::from_iter(shard.iter().filter(is_old).copied()), now);
        }
    }

    /// Drops what is known about a tree, one of whose members turned out not to be here.
    pub(super) fn forget_presence(&self, root: Digest) {
        self.trees.presences.latest.forget(root);
    }
}
