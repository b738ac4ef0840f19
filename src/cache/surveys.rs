//! Looking at every member of a tree, and knowing for how long the result stays true.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use derive_new::new;
use parking_lot::Mutex;

use super::checks::{Checks, Rigour};
use super::recent::Recent;
use super::turns::Turns;
use crate::digest::{Blob, Digest};
use crate::error::{Result, err};
use crate::store::{Area, Areas, Domain, LockKey, Locks, Objects, RemovalCursor, Removals, Uses};
use crate::wait::Wait;
use crate::{clock, seam, tree};

#[derive(new)]
pub(super) struct Surveys {
    locks: Arc<Locks>,
    areas: Arc<Areas>,
    removals: Arc<Removals>,
    objects: Arc<Objects>,
    uses: Arc<Uses>,
    checks: Arc<Checks>,
    /// Weighed by members.
    #[new(default)]
    latest: Recent<Arc<Survey>, 500_000>,
    #[new(default)]
    in_progress: Turns,
    /// The change time of each shard and when that was read, since many surveys ask in a row.
    #[new(default)]
    shards: Mutex<BTreeMap<u8, (u64, Instant)>>,
}

/// What a look at every member of a tree found. It stays true until one of them is removed.
pub(super) struct Survey {
    sorted_members: Vec<Digest>,
    pub unread_directories: Vec<Digest>,
    pub absent_files: Vec<Blob>,
    pub has_properties: bool,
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

impl Survey {
    pub fn first_gap(&self) -> Option<Digest> {
        self.unread_directories
            .first()
            .copied()
            .or(self.absent_files.first().map(|blob| blob.digest))
    }

    /// In order.
    pub fn members(&self) -> &[Digest] {
        &self.sorted_members
    }

    fn is_use_due(&self) -> bool {
        self.use_recorded.lock().is_none_or(|at| at.elapsed() >= self.lasts)
    }
}

impl Surveys {
    /// The last survey, if it still stands.
    pub fn standing(&self, root: Digest) -> Option<Arc<Survey>> {
        let survey = self.latest.get(root)?;
        let mut cursor = survey.cursor.lock();
        let now = self.removals.cursor();
        if survey.checked.lock().elapsed() > survey.lasts
            || self.removals.may_include(&survey.sorted_members, *cursor, now)
        {
            return None;
        }
        *cursor = now;
        drop(cursor);
        Some(survey)
    }

    /// Lets the survey of a complete tree stand on, unless a member was removed by hand. Looks only
    /// in shards that have changed.
    fn renew(&self, wait: Wait, root: Digest) -> Result<()> {
        let survey = self.latest.get(root);
        let Some(survey) = survey.filter(|survey| survey.first_gap().is_none()) else {
            return Ok(());
        };
        let (mut stamps, began) = (survey.stamps.lock(), Instant::now());
        for members in survey.sorted_members.chunk_by(|a, b| a.shard() == b.shard()) {
            let shard = members[0].shard();
            let changed = self.shard_changed(shard, began)?;
            if stamps[usize::from(shard)] != changed {
                for &member in members {
                    if self.objects.size(*wait, member)?.is_none() {
                        return Ok(());
                    }
                }
                stamps[usize::from(shard)] = changed;
            }
        }
        *survey.checked.lock() = began;
        Ok(())
    }

    fn shard_changed(&self, shard: u8, now: Instant) -> Result<u64> {
        let shards = &self.shards;
        let known = shards.lock().get(&shard).copied();
        if let Some((changed, _)) = known.filter(|&(_, at)| now - at < Duration::from_millis(100)) {
            return Ok(changed);
        }
        let changed = self.areas.changed(Area::Objects(shard))?;
        shards.lock().insert(shard, (changed, now));
        Ok(changed)
    }

    /// The latest survey, however old: what a tree is made of never changes.
    pub fn any(&self, wait: Wait, root: Digest) -> Result<Arc<Survey>> {
        self.latest.get(root).map_or_else(|| self.current(wait, root, |_| true), Ok)
    }

    pub fn make(&self, wait: Wait, root: Digest) -> Result<Arc<Survey>> {
        self.make_with(wait, root, || ())
    }

    /// Looks at every member. A removal that was announced before the cursor has ended or still has
    /// its lock, so it waits for those members alone, and calls `before_waiting` first.
    fn make_with(
        &self,
        wait: Wait,
        root: Digest,
        mut before_waiting: impl FnMut(),
    ) -> Result<Arc<Survey>> {
        let started = Instant::now();
        let (cursor, stamps) = (self.removals.cursor(), self.areas.shard_stamps());
        let locked = self.locks.locked_keys(Domain::Object)?;
        let mut await_removal = |digest| -> Result<()> {
            if locked.contains(&LockKey::of(Domain::Object, digest)) {
                before_waiting();
                self.locks.hold_object(*wait, digest)?;
            }
            Ok(())
        };
        let members = tree::walk(root, |digest| {
            await_removal(digest).and_then(|()| tree::load(wait, &self.objects, digest))
        })?;
        let mut absent_files = Vec::new();
        for &blob in &members.files {
            await_removal(blob.digest)?;
            match self.objects.size(*wait, blob.digest)? {
                Some(size) if size == blob.size => {}
                Some(_)
                    if self
                        .checks
                        .sound_file(*wait, blob.digest, Rigour::Always)?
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
        seam::reach("tree-surveyed");
        let earlier = self.latest.get(root);
        let survey = Arc::new(Survey {
            sorted_members: members.sorted_digests(),
            unread_directories: members.unread,
            absent_files,
            has_properties: members.has_properties,
            root_properties: members.root_properties,
            cursor: Mutex::new(cursor),
            checked: Mutex::new(Instant::now()),
            stamps: Mutex::new(stamps),
            lasts: (started.elapsed() * 100).max(Duration::from_secs(1)),
            use_recorded: Mutex::new(earlier.and_then(|earlier| *earlier.use_recorded.lock())),
        });
        if survey.first_gap() != Some(root) {
            self.latest.put(root, survey.clone(), survey.sorted_members.len() + 80);
        } else {
            self.latest.forget(root);
        }
        Ok(survey)
    }

    /// As [`Self::standing`] if that gives one for which `suffices`, and else a new one. Threads that
    /// ask at the same time share the work.
    pub fn current(
        &self,
        wait: Wait,
        root: Digest,
        suffices: impl Fn(&Survey) -> bool,
    ) -> Result<Arc<Survey>> {
        // The turn only spares others the same work, so it is given up before any wait.
        let mut turn = Some(self.in_progress.turn(root));
        let standing = || self.standing(root).filter(|survey| suffices(survey));
        if standing().is_none() {
            self.renew(wait, root)?;
        }
        standing().map_or_else(|| self.make_with(wait, root, || drop(turn.take())), Ok)
    }

    /// Whether [`Self::record_use`] has work to do.
    pub fn is_use_due(&self, root: Digest) -> bool {
        self.latest.get(root).is_some_and(|survey| survey.is_use_due())
    }

    /// Records a use of every member of a tree that has been found present. The `fresh` files, which are in
    /// order, have just been stored, and need none.
    pub fn record_use(&self, _: Wait, root: Digest, fresh: &[Blob]) {
        let Some(survey) = self.latest.get(root) else { return };
        *survey.use_recorded.lock() = Some(Instant::now());
        let now = clock::now();
        let is_old =
            |digest: &&Digest| fresh.binary_search_by_key(*digest, |it| it.digest).is_err();
        for shard in survey.sorted_members.chunk_by(|a, b| a.shard() == b.shard()) {
            self.uses.write_in_shard(&Vec::from_iter(shard.iter().filter(is_old).copied()), now);
        }
    }

    /// Drops what is known about a tree, one of whose members turned out not to be here.
    pub fn forget(&self, root: Digest) {
        self.latest.forget(root);
    }
}
