//! Whether a tree is here, holding it, and reading its directories.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::Cache;
use super::fetch::Asker;
use super::reading::missing;
use super::recent::Recent;
use crate::digest::{Blob, Digest};
use crate::error::{Error, ErrorKind, Result, err};
use crate::id::Id;
use crate::progress::Progress;
use crate::store::{Area, Domain, Hold, LockKey, RemoteItem, RemovalCursor};
use crate::{clock, parallel, seam, tree};

/// How many requests a whole tree has under way at once.
const TRANSFERS: usize = 16;

#[derive(Default)]
pub(super) struct Known {
    /// Weighed by members.
    surveys: Recent<Arc<Survey>, 500_000>,
    /// The change time of each shard and when that was read, since many surveys ask in a row.
    shards: Mutex<BTreeMap<u8, (u64, Instant)>>,
}

/// What a look at every member of a tree found. It stays true until one of them is removed.
struct Survey {
    sorted_members: Vec<Digest>,
    unread_directories: Vec<Digest>,
    absent_files: Vec<Blob>,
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
    fn first_gap(&self) -> Option<Digest> {
        self.unread_directories
            .first()
            .copied()
            .or(self.absent_files.first().map(|blob| blob.digest))
    }

    fn is_use_due(&self) -> bool {
        self.use_recorded.lock().is_none_or(|at| at.elapsed() >= self.lasts)
    }
}

fn incomplete(root: Digest, gap: Digest) -> Error {
    match gap == root {
        true => missing(Id::Tree(root)),
        false => err!(Missing, "trees/{root} is not in the cache: its member {gap} is missing"),
    }
}

impl Cache {
    /// The last survey, if it still stands and shows the tree as present.
    fn standing_survey(&self, root: Digest) -> Option<Arc<Survey>> {
        let survey = self.inner.trees.surveys.get(root)?;
        let mut cursor = survey.cursor.lock();
        let now = self.store.removals.cursor();
        if survey.checked.lock().elapsed() > survey.lasts
            || self.store.removals.may_include(&survey.sorted_members, *cursor, now)
        {
            return None;
        }
        *cursor = now;
        drop(cursor);
        survey.first_gap().is_none_or(|gap| gap != root && self.has_remote()).then_some(survey)
    }

    /// Lets the survey of a complete tree stand on, unless a member was removed by hand. Looks only
    /// in shards that have changed.
    fn renew_survey(&self, root: Digest) -> Result<()> {
        let survey = self.inner.trees.surveys.get(root);
        let Some(survey) = survey.filter(|survey| survey.first_gap().is_none()) else {
            return Ok(());
        };
        let (mut stamps, began) = (survey.stamps.lock(), Instant::now());
        for members in survey.sorted_members.chunk_by(|a, b| a.shard() == b.shard()) {
            let shard = members[0].shard();
            let changed = self.shard_changed(shard, began)?;
            if stamps[usize::from(shard)] != changed {
                for &member in members {
                    if self.size_at_a_glance(member)?.is_none() {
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
        let shards = &self.inner.trees.shards;
        let known = shards.lock().get(&shard).copied();
        if let Some((changed, _)) = known.filter(|&(_, at)| now - at < Duration::from_millis(100)) {
            return Ok(changed);
        }
        let changed = self.store.areas.changed(Area::Objects(shard))?;
        shards.lock().insert(shard, (changed, now));
        Ok(changed)
    }

    fn survey(&self, root: Digest) -> Result<Arc<Survey>> {
        self.survey_with(root, || ())
    }

    /// Looks at every member. A removal that was announced before the cursor has ended or still has
    /// its lock, so it waits for those members alone, and calls `before_waiting` first.
    fn survey_with(&self, root: Digest, mut before_waiting: impl FnMut()) -> Result<Arc<Survey>> {
        let (store, started) = (&*self.store, Instant::now());
        let (cursor, stamps) = (store.removals.cursor(), store.areas.shard_stamps());
        let locked = store.locks.locked_keys(Domain::Object)?;
        let mut await_removal = |digest| -> Result<()> {
            if locked.contains(&LockKey::of(Domain::Object, digest)) {
                before_waiting();
                store.locks.hold_object(digest)?;
            }
            Ok(())
        };
        let members = tree::walk(root, |digest| {
            await_removal(digest).and_then(|()| tree::load(store, digest))
        })?;
        let mut absent_files = Vec::new();
        for &blob in &members.files {
            await_removal(blob.digest)?;
            match store.objects.size(blob.digest)? {
                Some(size) if size == blob.size => {}
                Some(_)
                    if self
                        .local_copy(blob.digest, true)?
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
        let earlier = self.inner.trees.surveys.get(root);
        let survey = Arc::new(Survey {
            sorted_members: members.sorted_digests(),
            unread_directories: members.unread,
            absent_files,
            cursor: Mutex::new(cursor),
            checked: Mutex::new(Instant::now()),
            stamps: Mutex::new(stamps),
            lasts: (started.elapsed() * 100).max(Duration::from_secs(1)),
            use_recorded: Mutex::new(earlier.and_then(|earlier| *earlier.use_recorded.lock())),
        });
        if survey.first_gap() != Some(root) {
            self.inner.trees.surveys.put(root, survey.clone(), survey.sorted_members.len() + 80);
        } else {
            self.inner.trees.surveys.forget(root);
        }
        Ok(survey)
    }

    /// Whether the tree is known to be present, without touching the disk.
    pub(crate) fn is_tree_known(&self, root: Digest) -> bool {
        self.standing_survey(root).is_some()
    }

    /// Fails unless the tree is present: every member is here, or its root is and a remote can be
    /// asked for the rest. If the caller holds the tree, it stays so.
    pub(crate) fn require_tree(&self, root: Digest, asker: Asker) -> Result<()> {
        // The turn only spares others the same work, so it is given up before any wait.
        let mut turn = Some(self.inner.trees.surveys.turn(root));
        if !self.is_tree_known(root) {
            self.renew_survey(root)?;
        }
        if self.is_tree_known(root) {
            return Ok(());
        }
        let mut survey = self.survey_with(root, || drop(turn.take()))?;
        drop(turn);
        if survey.first_gap() == Some(root) && self.would_ask(RemoteItem::Object(root), asker) {
            let _root = self.store.locks.hold_object(root)?;
            if !self.fetch_message(root)? && asker != Asker::Command {
                self.store.remote_state.note_absence(RemoteItem::Object(root));
            }
            survey = self.survey(root)?;
        }
        match survey.first_gap() {
            Some(gap) if gap == root || !self.has_remote() => Err(incomplete(root, gap)),
            _ => Ok(()),
        }
    }

    /// Protects whatever of the tree is here or comes here. It does not say that anything is.
    pub(crate) fn hold_tree(&self, root: Digest) -> Result<Hold> {
        self.store.locks.hold(LockKey::of(Domain::Tree, root))
    }

    /// Holds the tree, with every member here.
    pub(crate) fn obtain_tree(&self, root: Digest, progress: &dyn Progress) -> Result<Hold> {
        let hold = self.hold_tree(root)?;
        // The second round is for members that were being evicted when the hold began.
        for round in 0.. {
            let survey = match self.standing_survey(root) {
                Some(survey) if survey.first_gap().is_none() => survey,
                _ => self.survey(root)?,
            };
            match survey.first_gap() {
                None => break,
                Some(gap) if !self.has_remote() || round > 3 => return Err(incomplete(root, gap)),
                Some(_) => {}
            }
            let survey = self.fetch_directories(root, survey)?;
            let size =
                survey.absent_files.iter().fold(0, |sum, blob| blob.size.saturating_add(sum));
            self.store.limits.check_fits(size).map_err(|error| error.about(Id::Tree(root)))?;
            progress.expect(survey.absent_files.len() as u64);
            parallel::for_each(TRANSFERS, &survey.absent_files, |blob| {
                let _hold = self.store.locks.hold_object(blob.digest)?;
                self.fetch(blob.digest, Some(blob.size))?;
                progress.advance();
                self.store
                    .objects
                    .size(blob.digest)?
                    .map(drop)
                    .ok_or_else(|| incomplete(root, blob.digest))
            })?;
        }
        Ok(hold)
    }

    /// Fetches the messages that `survey` lacks, level by level. The caller holds the tree.
    fn fetch_directories(&self, root: Digest, survey: Arc<Survey>) -> Result<Arc<Survey>> {
        let mut level = survey.unread_directories.clone();
        if level.is_empty() {
            return Ok(survey);
        }
        // Each walk also enforces the limits on what has come so far.
        for _ in 0..=2 * tree::MAX_DEPTH {
            parallel::for_each(TRANSFERS, &level, |&digest| match self.fetch_message(digest)? {
                true => Ok(()),
                false => Err(incomplete(root, digest)),
            })?;
            level = tree::walk(root, |digest| tree::load(&self.store, digest))?.unread;
            if level.is_empty() {
                break;
            }
        }
        self.survey(root)
    }

    /// Whether the message is here afterwards.
    pub(super) fn fetch_message(&self, digest: Digest) -> Result<bool> {
        let _hold = self.store.locks.hold_object(digest)?;
        self.fetch_within(digest, None, tree::MAX_MESSAGE)?;
        Ok(self.store.objects.size(digest)?.is_some())
    }

    /// Whether every member is here or, unless `local`, on the remote. Fetches only messages.
    pub(crate) fn has_tree(&self, root: Digest, local: bool) -> Result<bool> {
        let check = || {
            let survey = self.survey(root)?;
            match survey.first_gap() {
                None => return Ok(()),
                Some(gap) if local || !self.has_remote() => return Err(incomplete(root, gap)),
                Some(_) => {}
            }
            let _hold = self.hold_tree(root)?;
            parallel::for_each(
                TRANSFERS,
                &self.fetch_directories(root, survey)?.absent_files,
                |blob| {
                    let size =
                        self.size(blob.digest, Asker::Command)?.filter(|&size| size == blob.size);
                    size.map(drop).ok_or_else(|| incomplete(root, blob.digest))
                },
            )
        };
        is_present(check())
    }

    /// Whether [`Self::use_tree`] has work to do.
    pub(crate) fn is_tree_use_due(&self, root: Digest) -> bool {
        self.inner.trees.surveys.get(root).is_some_and(|survey| survey.is_use_due())
    }

    /// Records a use of every member of a tree that has been found present.
    pub(crate) fn use_tree(&self, root: Digest) {
        let Some(survey) = self.inner.trees.surveys.get(root) else { return };
        *survey.use_recorded.lock() = Some(Instant::now());
        let now = clock::now();
        survey.sorted_members.iter().for_each(|&digest| self.store.uses.write(digest, now));
    }

    /// Drops what is known about a tree, one of whose members turned out not to be here.
    pub(crate) fn doubt_tree(&self, root: Digest) {
        self.inner.trees.surveys.forget(root);
    }
}

/// Turns the errors that mean "no such thing" into `false`.
pub(crate) fn is_present(found: Result<()>) -> Result<bool> {
    match found {
        Err(error) if matches!(error.kind(), ErrorKind::Missing | ErrorKind::NotATree) => Ok(false),
        found => found.map(|()| true),
    }
}
