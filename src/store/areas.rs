//! Areas: the directories whose contents count against the limits, and their counts.
//!
//! Every change to an area goes through an [`Edit`], which has its lock and keeps its count. A count
//! carries its directory's change time, so a crash in mid-edit and a change by hand both show as a
//! stale count, and cost a recount of that one directory.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use super::Store;
use super::dir::{Dir, Meta};
use super::locks::{Domain, Lock, LockKey};
use super::shared::Count;
use crate::error::Result;
use crate::handover::{self, Pass};
use crate::names::{NameKey, NameKind};
use crate::{clock, failpoint};

/// The stamp of an area that has no directory. An empty area has none, and so takes no space.
const NO_DIRECTORY: u64 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Area {
    /// A kind without shards has only shard 0.
    Names(NameKind, u8),
    Objects(u8),
    Quarantine,
    Uploads,
}

impl Area {
    pub const PINS: Self = Self::Names(NameKind::Pin, 0);
    /// How many there are.
    pub(super) const COUNT: usize = 3 * 256 + 10;

    pub fn all() -> impl Iterator<Item = Self> + Clone {
        [Self::Quarantine, Self::Uploads].into_iter().chain((0..=255).flat_map(Self::in_shard))
    }

    /// The names and objects of one shard. Names without shards go with the first.
    pub fn in_shard(shard: u8) -> impl Iterator<Item = Self> + Clone {
        let kinds = NameKind::ALL.into_iter().filter(move |it| it.is_sharded() || shard == 0);
        kinds.map(move |it| Self::Names(it, shard)).chain([Self::Objects(shard)])
    }

    pub fn kind(self) -> Option<NameKind> {
        if let Self::Names(kind, _) = self { Some(kind) } else { None }
    }

    /// The name that the file `name` stands for, if one belongs here.
    pub fn key(self, name: &OsStr) -> Option<NameKey> {
        self.kind()?.filed_as(name).filter(|key| Self::from(key) == self)
    }

    /// The directory, from the store's root.
    pub fn path(self) -> PathBuf {
        match self {
            Self::Names(it, shard) if it.is_sharded() => {
                format!("{}/{shard:02x}", it.directory()).into()
            }
            Self::Names(kind, _) => kind.directory().into(),
            Self::Objects(shard) => format!("cas/{shard:02x}").into(),
            Self::Quarantine => "quarantine".into(),
            Self::Uploads => "uploads".into(),
        }
    }

    fn lock_key(self) -> LockKey {
        LockKey::numbered(Domain::Area, self.index() as u64)
    }

    fn index(self) -> usize {
        match self {
            Self::Objects(shard) => shard.into(),
            Self::Names(NameKind::Action, shard) => 256 + usize::from(shard),
            Self::Names(NameKind::Tool, shard) => 512 + usize::from(shard),
            Self::Quarantine => 768,
            Self::Uploads => 769,
            Self::Names(kind, _) => 770 + kind as usize,
        }
    }
}

impl From<&NameKey> for Area {
    fn from(&NameKey { kind, hash, .. }: &NameKey) -> Self {
        Self::Names(kind, if kind.is_sharded() { hash.shard() } else { 0 })
    }
}

/// The right to change one area. Nothing slow, and no sync, happens while one exists.
pub(super) struct Edit<'a> {
    store: &'a Store,
    area: Area,
    /// The directory, and the disk that it took itself when last counted.
    dir: Option<(Dir, u64)>,
    state: State,
    _lock: Lock,
    _editing: Pass,
}

#[derive(PartialEq)]
enum State {
    Unchanged,
    Changed,
    /// A change failed, or is under way, so the count may not be declared right.
    Uncertain,
}

impl Store {
    fn count_of(&self, area: Area) -> &Count {
        &self.shared.counts[area.index()]
    }

    pub fn entries(&self, area: Area) -> u64 {
        self.count_of(area).entries.get()
    }

    pub fn area_bytes(&self, area: Area) -> u64 {
        self.count_of(area).bytes.get()
    }

    pub fn object_count(&self) -> u64 {
        (0..=255).fold(0, |sum, shard| self.entries(Area::Objects(shard)).saturating_add(sum))
    }

    /// For each shard, a change time that its directory has had, or a number that none has.
    pub fn shard_stamps(&self) -> Vec<u64> {
        (0..=u8::MAX).map(|shard| self.count_of(Area::Objects(shard)).stamp.get()).collect()
    }

    /// The change time of the area's directory, or the stamp of one that has none.
    pub fn area_changed(&self, area: Area) -> Result<u64> {
        let dir = self.root.stat(area.path())?.filter(|meta| meta.kind.is_dir());
        Ok(dir.map_or(NO_DIRECTORY, |meta| meta.changed))
    }

    /// A number that moves before any process changes `area`.
    pub fn edits(&self, area: Area) -> u64 {
        self.count_of(area).edits.get()
    }

    /// As [`Self::edits`], unless one is under way, whose change may or may not show yet.
    pub fn settled_edits(&self, area: Area) -> Option<u64> {
        let (edits, count) = (self.edits(area), self.count_of(area));
        (count.stamp.get() != 0 || edits == 0).then_some(edits)
    }

    pub fn area_dir(&self, area: Area) -> Result<Option<Dir>> {
        self.root.dir(area.path())
    }

    /// The names in `area`, in no order.
    pub fn list_area(&self, area: Area) -> Result<impl Iterator<Item = Result<OsString>> + use<>> {
        Ok(self.area_dir(area)?.map(|dir| dir.names()).transpose()?.into_iter().flatten())
    }

    /// Visits each entry of `area`. One whose last use is still to come is marked as used now.
    pub fn scan_area(
        &self,
        area: Area,
        mut visit: impl FnMut(OsString, Meta) -> Result<()>,
    ) -> Result<()> {
        let (Some(dir), began) = (self.area_dir(area)?, clock::now()) else { return Ok(()) };
        dir.scan(|name, meta| {
            let used = if meta.used > began { use_by_now(&dir, &name, &meta) } else { meta.used };
            visit(name, Meta { used, ..meta })
        })
    }

    pub(super) fn edit(&self, area: Area) -> Result<Edit<'_>> {
        self.edit_under(area, self.locks.lock(area.lock_key())?)
    }

    /// As [`Self::edit`], unless another keeps the lock for longer than `timeout`.
    pub(super) fn edit_within(&self, area: Area, timeout: Duration) -> Result<Option<Edit<'_>>> {
        let lock = self.locks.lock_within(area.lock_key(), timeout)?;
        lock.map(|lock| self.edit_under(area, lock)).transpose()
    }

    fn edit_under(&self, area: Area, lock: Lock) -> Result<Edit<'_>> {
        let (_editing, dir) = (handover::editing(), self.area_dir(area)?);
        let meta = dir.as_ref().map(Dir::meta).transpose()?;
        let dir = dir.zip(meta.map(|meta| meta.disk));
        let mut edit =
            Edit { store: self, area, dir, state: State::Unchanged, _lock: lock, _editing };
        // The edit ends by stamping the count as right. So it must first take in what it has not
        // seen, or that would stay uncounted for good.
        if self.count_of(area).stamp.get() != meta.map_or(NO_DIRECTORY, |meta| meta.changed) {
            edit.recount()?;
        }
        Ok(edit)
    }

    /// Whether `area` has changed behind its count, or is being changed.
    pub fn is_stale(&self, area: Area) -> Result<bool> {
        Ok(self.area_changed(area)? != self.count_of(area).stamp.get())
    }

    /// Recounts `area` if its directory has changed behind its count. One `stat` if not.
    pub fn audit(&self, area: Area) -> Result<()> {
        if self.is_stale(area)? {
            self.edit(area)?;
        }
        Ok(())
    }

    /// Audits every area, but leaves one that stays locked to its editor, who recounts it anyway.
    /// So a process that is stopped in mid-edit holds up neither `status` nor all eviction.
    pub fn audit_all(&self) -> Result<()> {
        const TIMEOUT: Duration = Duration::from_millis(250);
        self.mend_state();
        for area in Area::all() {
            if self.is_stale(area)? {
                self.edit_within(area, TIMEOUT)?;
            }
        }
        Ok(())
    }

    /// Recounts `area` in any case, which also finds files that were changed in place.
    pub fn recount(&self, area: Area) -> Result<()> {
        self.edit(area)?.recount()
    }

    /// A lost use only makes eviction less exact, and must not fail a read.
    pub(super) fn set_used(&self, area: Area, name: &OsStr, time: SystemTime) {
        if let Ok(Some(dir)) = self.area_dir(area) {
            let _ = dir.set_used(name, time);
        }
    }

    /// Makes the changes so far survive power loss, if the settings ask for that.
    pub(super) fn sync_areas(&self, areas: &BTreeSet<Area>) -> Result<()> {
        if areas.is_empty() || !self.config().sync {
            return Ok(());
        }
        self.syncs.sync(|| areas.iter().try_for_each(|&area| self.sync_area(area)))
    }

    fn sync_area(&self, area: Area) -> Result<()> {
        let dir = self.area_dir(area)?;
        dir.as_ref().map_or(Ok(()), Dir::sync)?;
        // Whoever made the directory may not have got as far as syncing its parent.
        let count = self.count_of(area);
        let edits = count.edits.get();
        if count.is_entry_synced.get() != 1 {
            let path = area.path();
            if let Some(parent) = path.parent().filter(|parent| !parent.as_os_str().is_empty()) {
                self.root.require_dir(parent)?.sync()?;
            }
            self.root.sync()?;
            if dir.is_some() && count.edits.get() == edits {
                count.is_entry_synced.set(1);
            }
        }
        Ok(())
    }
}

impl Edit<'_> {
    fn count(&self) -> &Count {
        self.store.count_of(self.area)
    }

    pub fn stat(&self, name: &OsStr) -> Result<Option<Meta>> {
        self.dir.as_ref().map_or(Ok(None), |(dir, _)| dir.stat(name))
    }

    /// Runs one change, so that the count is left stale unless it succeeds.
    fn change(&mut self, change: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let before = std::mem::replace(&mut self.state, State::Uncertain);
        self.count().stamp.set(0);
        self.count().edits.add(1);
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
            edit.count().bytes.set(bytes);
            edit.count().entries.set(entries);
            Ok(())
        })
    }

    /// The directory above the area's, and the area's name in it.
    fn parent(&self) -> Result<(Dir, OsString)> {
        let path = self.area.path();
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
                    edit.count().is_entry_synced.set(0);
                    let (parent, name) = edit.parent()?;
                    edit.dir.insert((parent.require_dir(name)?, 0))
                }
            };
            let new = make(dir)?;
            failpoint::reach("entry-made");
            edit.count().bytes.add(new.disk);
            edit.count().entries.add(1);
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
        self.store.note_freeing(meta.disk)?;
        self.extract(&meta, |dir| dir.remove(name))?;
        Ok(Some(meta))
    }

    fn uncount(&self, meta: &Meta) {
        self.count().bytes.subtract(meta.disk);
        self.count().entries.subtract(1);
    }

    fn stamp(&self) -> Result<()> {
        let count = self.count();
        match &self.dir {
            Some((dir, own_disk)) if count.entries.get() > 0 => {
                let meta = dir.meta()?;
                count.bytes.add(meta.disk);
                count.bytes.subtract(*own_disk);
                count.stamp.set(meta.changed);
                return Ok(());
            }
            Some(_) => {
                count.is_entry_synced.set(0);
                let (parent, name) = self.parent()?;
                parent.remove_empty_dir(name)?;
            }
            None => {}
        }
        count.bytes.set(0);
        count.stamp.set(NO_DIRECTORY);
        Ok(())
    }
}

impl Drop for Edit<'_> {
    fn drop(&mut self) {
        if self.state == State::Changed {
            // If this fails the count stays stale, and the next edit recounts.
            let _ = self.stamp();
        }
    }
}

/// The entry's last use. One that a wrong clock has put ahead becomes now, on disk too, so that it
/// ages from here on.
fn use_by_now(dir: &Dir, name: &OsStr, meta: &Meta) -> SystemTime {
    let now = clock::now();
    if meta.used > now {
        let _ = dir.set_used(name, now);
    }
    meta.used.min(now)
}
