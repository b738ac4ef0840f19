//! Bins: the directories whose contents count against the limits, and their tallies.
//!
//! Every change to a bin goes through an [`Edit`], which has its lock and keeps its tally. A tally
//! carries its directory's change time, so a crash in mid-edit and a change by hand both show as a
//! stale tally, and cost a recount of that one directory.

use std::ffi::{OsStr, OsString};
use std::path::PathBuf;
use std::time::Duration;

use super::Store;
use super::dir::{Dir, Meta};
use super::locks::{Domain, Lock, LockKey};
use super::shared::Tally;
use super::uses::use_by_now;
use crate::error::Result;
use crate::{clock, seam};

/// The stamp of a bin that has no directory. An empty bin has none, and so takes no space.
const NO_DIRECTORY: u64 = 1;

/// In the order in which their locks are taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Bin {
    Pins,
    Refs,
    Objects(u8),
    Actions(u8),
    Quarantine,
    Uploads,
}

impl Bin {
    pub fn all() -> impl Iterator<Item = Self> + Clone {
        let shards = (0..=255).flat_map(|shard| [Self::Objects(shard), Self::Actions(shard)]);
        [Self::Pins, Self::Refs, Self::Quarantine, Self::Uploads].into_iter().chain(shards)
    }

    /// The directory, from the store's root.
    pub fn path(self) -> PathBuf {
        match self {
            Self::Pins => "pins".into(),
            Self::Refs => "refs".into(),
            Self::Quarantine => "quarantine".into(),
            Self::Uploads => "uploads".into(),
            Self::Objects(shard) => format!("cas/{shard:02x}").into(),
            Self::Actions(shard) => format!("ac/{shard:02x}").into(),
        }
    }

    fn lock_key(self) -> LockKey {
        LockKey::numbered(Domain::Bin, self.index() as u64)
    }

    fn index(self) -> usize {
        match self {
            Self::Objects(shard) => shard.into(),
            Self::Actions(shard) => 256 + usize::from(shard),
            Self::Pins => 512,
            Self::Refs => 513,
            Self::Quarantine => 514,
            Self::Uploads => 515,
        }
    }
}

/// The right to change one bin. Nothing slow, and no sync, happens while one exists.
pub(super) struct Edit<'a> {
    store: &'a Store,
    bin: Bin,
    /// The directory, and the disk that it took itself when last tallied.
    dir: Option<(Dir, u64)>,
    state: State,
    _lock: Lock,
}

#[derive(PartialEq)]
enum State {
    Unchanged,
    Changed,
    /// A change failed, or is under way, so the tally may not be declared right.
    Uncertain,
}

impl Store {
    pub(super) fn tally(&self, bin: Bin) -> &Tally {
        &self.shared.tallies[bin.index()]
    }

    pub fn entries(&self, bin: Bin) -> u64 {
        self.tally(bin).entries.get()
    }

    /// A number that moves before any process changes `bin`.
    pub fn edits(&self, bin: Bin) -> u64 {
        self.tally(bin).edits.get()
    }

    /// As [`Self::edits`], unless one is under way, whose change may or may not show yet.
    pub fn settled_edits(&self, bin: Bin) -> Option<u64> {
        let (edits, tally) = (self.edits(bin), self.tally(bin));
        (tally.stamp.get() != 0 || edits == 0).then_some(edits)
    }

    pub fn bin_dir(&self, bin: Bin) -> Result<Option<Dir>> {
        self.root.dir(bin.path())
    }

    /// The names in `bin`, in no order.
    pub fn names_in(&self, bin: Bin) -> Result<impl Iterator<Item = Result<OsString>> + use<>> {
        Ok(self.bin_dir(bin)?.map(|dir| dir.names()).transpose()?.into_iter().flatten())
    }

    /// Visits each entry of `bin`. One whose last use is still to come is marked as used now.
    pub fn scan(
        &self,
        bin: Bin,
        mut visit: impl FnMut(OsString, Meta) -> Result<()>,
    ) -> Result<()> {
        let (Some(dir), began) = (self.bin_dir(bin)?, clock::now()) else { return Ok(()) };
        dir.scan(|name, meta| {
            let used = if meta.used > began { use_by_now(&dir, &name, &meta) } else { meta.used };
            visit(name, Meta { used, ..meta })
        })
    }

    pub(super) fn edit(&self, bin: Bin) -> Result<Edit<'_>> {
        self.edit_under(bin, self.lock(bin.lock_key())?)
    }

    /// As [`Self::edit`], unless the bin, or the quarantine that an edit may lead to, stays locked.
    pub(super) fn edit_within(&self, bin: Bin, patience: Duration) -> Result<Option<Edit<'_>>> {
        let is_free = self.lock_within(Bin::Quarantine.lock_key(), patience)?.is_some();
        if is_free { self.try_edit(bin, patience) } else { Ok(None) }
    }

    /// As [`Self::edit`], unless another keeps the lock for longer than `patience`.
    pub(super) fn try_edit(&self, bin: Bin, patience: Duration) -> Result<Option<Edit<'_>>> {
        let lock = self.lock_within(bin.lock_key(), patience)?;
        lock.map(|lock| self.edit_under(bin, lock)).transpose()
    }

    fn edit_under(&self, bin: Bin, lock: Lock) -> Result<Edit<'_>> {
        let dir = self.bin_dir(bin)?;
        let meta = dir.as_ref().map(Dir::meta).transpose()?;
        let dir = dir.zip(meta.map(|meta| meta.disk));
        let mut edit = Edit { store: self, bin, dir, state: State::Unchanged, _lock: lock };
        // The edit ends by stamping the tally as right. So it must first take in what it has not
        // seen, or that would stay uncounted for good.
        if self.tally(bin).stamp.get() != meta.map_or(NO_DIRECTORY, |meta| meta.changed) {
            edit.recount()?;
        }
        Ok(edit)
    }

    /// Whether `bin` has changed behind its tally, or is being changed.
    pub fn is_stale(&self, bin: Bin) -> Result<bool> {
        let dir = self.root.stat(bin.path())?.filter(|meta| meta.kind.is_dir());
        Ok(self.tally(bin).stamp.get() != dir.map_or(NO_DIRECTORY, |meta| meta.changed))
    }

    /// Recounts `bin` if its directory has changed behind its tally. One `stat` if not.
    pub fn audit(&self, bin: Bin) -> Result<()> {
        if self.is_stale(bin)? {
            self.edit(bin)?;
        }
        Ok(())
    }

    /// Audits every bin, but leaves one that stays locked to its editor, who recounts it anyway.
    /// So a process that is stopped in mid-edit holds up neither `status` nor all eviction.
    pub fn audit_all(&self) -> Result<()> {
        const PATIENCE: Duration = Duration::from_millis(250);
        self.mend_state();
        for bin in Bin::all() {
            if self.is_stale(bin)? {
                self.try_edit(bin, PATIENCE)?;
            }
        }
        Ok(())
    }

    /// Recounts `bin` in any case, which also finds files that were changed in place.
    pub fn recount(&self, bin: Bin) -> Result<()> {
        self.edit(bin)?.recount()
    }

    /// Makes the changes to `bin` so far survive power loss.
    pub(super) fn sync_bin(&self, bin: Bin) -> Result<()> {
        let dir = self.bin_dir(bin)?;
        dir.as_ref().map_or(Ok(()), Dir::sync)?;
        // Whoever made the directory may not have got as far as syncing its parent.
        let tally = self.tally(bin);
        let edits = tally.edits.get();
        if tally.anchored.get() != 1 {
            let path = bin.path();
            if let Some(parent) = path.parent().filter(|parent| !parent.as_os_str().is_empty()) {
                self.root.require_dir(parent)?.sync()?;
            }
            self.root.sync()?;
            if dir.is_some() && tally.edits.get() == edits {
                tally.anchored.set(1);
            }
        }
        Ok(())
    }
}

impl Edit<'_> {
    fn tally(&self) -> &Tally {
        self.store.tally(self.bin)
    }

    pub fn stat(&self, name: &OsStr) -> Result<Option<Meta>> {
        self.dir.as_ref().map_or(Ok(None), |(dir, _)| dir.stat(name))
    }

    /// Runs one change, so that the tally is left stale unless it succeeds.
    fn change(&mut self, change: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let before = std::mem::replace(&mut self.state, State::Uncertain);
        self.tally().stamp.set(0);
        self.tally().edits.add(1);
        change(self)?;
        if before != State::Uncertain {
            self.state = State::Changed;
        }
        Ok(())
    }

    fn recount(&mut self) -> Result<()> {
        self.change(|edit| {
            let (mut bytes, mut entries) = (0, 0);
            if let Some((dir, own_disk)) = &edit.dir {
                bytes = *own_disk;
                let began = clock::now();
                dir.scan(|name, meta| {
                    if meta.used > began {
                        use_by_now(dir, &name, &meta);
                    }
                    bytes += meta.disk;
                    entries += 1;
                    Ok(())
                })?;
            }
            edit.tally().bytes.set(bytes);
            edit.tally().entries.set(entries);
            Ok(())
        })
    }

    /// The directory above the bin's, and the bin's name in it.
    fn parent(&self) -> Result<(Dir, OsString)> {
        let path = self.bin.path();
        let parent = path.parent().filter(|parent| !parent.as_os_str().is_empty());
        let parent = self.store.root.require_dir(parent.unwrap_or(".".as_ref()))?;
        Ok((parent, path.file_name().unwrap_or_default().to_owned()))
    }

    /// Has `make` put an entry at `name`, in place of any that is there.
    pub fn insert(&mut self, name: &OsStr, make: impl FnOnce(&Dir) -> Result<Meta>) -> Result<()> {
        let old = self.stat(name)?;
        self.change(|edit| {
            let (dir, _) = match edit.dir.take() {
                Some(dir) => edit.dir.insert(dir),
                None => {
                    edit.tally().anchored.set(0);
                    let (parent, name) = edit.parent()?;
                    edit.dir.insert((parent.require_dir(name)?, 0))
                }
            };
            let new = make(dir)?;
            seam::reach("entry-made");
            edit.tally().bytes.add(new.disk);
            edit.tally().entries.add(1);
            old.inspect(|old| edit.uncount(old));
            Ok(())
        })
    }

    /// Has `take` move or unlink the entry that `meta` describes.
    pub fn extract(&mut self, meta: &Meta, take: impl FnOnce(&Dir) -> Result<()>) -> Result<()> {
        self.change(|edit| {
            if let Some((dir, _)) = &edit.dir {
                take(dir)?;
                edit.uncount(meta);
            }
            Ok(())
        })
    }

    /// Unlinks `name`, and says what it was.
    pub fn remove(&mut self, name: &OsStr) -> Result<Option<Meta>> {
        let Some(meta) = self.stat(name)? else { return Ok(None) };
        self.store.expect_freed(meta.disk)?;
        self.extract(&meta, |dir| dir.remove(name))?;
        Ok(Some(meta))
    }

    fn uncount(&self, meta: &Meta) {
        self.tally().bytes.subtract(meta.disk);
        self.tally().entries.subtract(1);
    }

    fn stamp(&self) -> Result<()> {
        let tally = self.tally();
        match &self.dir {
            Some((dir, own_disk)) if tally.entries.get() > 0 => {
                let meta = dir.meta()?;
                tally.bytes.add(meta.disk);
                tally.bytes.subtract(*own_disk);
                tally.stamp.set(meta.changed);
                return Ok(());
            }
            Some(_) => {
                tally.anchored.set(0);
                let (parent, name) = self.parent()?;
                parent.remove_empty_dir(name)?;
            }
            None => {}
        }
        tally.bytes.set(0);
        tally.stamp.set(NO_DIRECTORY);
        Ok(())
    }
}

impl Drop for Edit<'_> {
    fn drop(&mut self) {
        if self.state == State::Changed {
            // If this fails the tally stays stale, and the next edit recounts.
            let _ = self.stamp();
        }
    }
}
