//! Finding what could be evicted, and the order in which it should be.

use std::collections::{BinaryHeap, HashSet};
use std::ffi::OsString;
use std::time::SystemTime;

use super::protection::Protections;
use super::view::ProtectedBy;
use crate::clock;
use crate::digest::Digest;
use crate::error::Result;
use crate::names::{NameKey, NameKind};
use crate::pack::{Index, Manifest};
use crate::store::{Area, Meta, Protector, REMOVAL_KEPT, Record, Store, Upload};

/// Candidates sort in the order of their eviction.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Candidate {
    pub class: Class,
    pub used: SystemTime,
    pub victim: Victim,
    pub disk: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Class {
    /// Names that no operation sees any more.
    Dead,
    Quarantined,
    Ordinary,
    AwaitingUpload,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Victim {
    Object(Digest),
    Name(NameKey),
    Quarantined(OsString),
}

impl Victim {
    pub fn area(&self) -> Area {
        match self {
            Self::Object(digest) => Area::Objects(digest.shard()),
            Self::Name(key) => key.into(),
            Self::Quarantined(_) => Area::Quarantine,
        }
    }
}

/// Goes through areas, and keeps the first so many candidates.
pub(super) struct Scan<'a> {
    store: &'a Store,
    protections: &'a Protections,
    capacity: usize,
    /// Only candidates that sort after this one count.
    pub after: Option<Candidate>,
    first: BinaryHeap<Candidate>,
    /// What goes up with the names that wait for upload. `None` if all is taken to wait.
    queued_contents: Option<HashSet<Digest>>,
    /// How many candidates there were, and how many of them did not wait for upload.
    pub found: usize,
    pub ready: usize,
    pub pinned_bytes: u64,
    pub held_bytes: u64,
    /// What would be left of the areas if all candidates went.
    pub kept_bytes: u64,
}

impl<'a> Scan<'a> {
    pub fn new(store: &'a Store, protections: &'a Protections, capacity: usize) -> Result<Self> {
        let mut contents = HashSet::new();
        let has_contents = |kind| !matches!(kind, NameKind::Pin | NameKind::Ref);
        if Area::all().any(|area| area.kind().is_some_and(has_contents) && store.entries(area) > 0)
        {
            for upload in store.queued_uploads()? {
                if let Upload::Name(kind, hash) = upload?
                    && has_contents(kind)
                    && let Some(record) = store.read_name(&kind.at(hash))?
                {
                    let target = record.target.digest();
                    let parts = match kind {
                        NameKind::Save => Manifest::load(store, target)?.map(|it| it.parts()),
                        NameKind::Index => Index::load(store, target)?.map(|it| it.parts()),
                        _ => None,
                    };
                    contents.extend(parts.iter().flatten().map(|part| part.digest).chain([target]));
                }
            }
        }
        let scan = Self::without_uploads(store, protections, capacity);
        Ok(Self { queued_contents: Some(contents), ..scan })
    }

    /// A scan that does not look at the upload queue, and takes every object to be on it.
    pub fn without_uploads(
        store: &'a Store,
        protections: &'a Protections,
        capacity: usize,
    ) -> Self {
        protections.drop_ended_holds();
        Self {
            store,
            protections,
            capacity,
            after: None,
            first: BinaryHeap::new(),
            queued_contents: None,
            found: 0,
            ready: 0,
            pinned_bytes: 0,
            held_bytes: 0,
            kept_bytes: 0,
        }
    }

    pub fn add(&mut self, area: Area) -> Result<()> {
        let mut entries = Vec::new();
        if area != Area::Uploads {
            self.store.scan_area(area, |name, meta| {
                let victim = match area {
                    Area::Quarantine => Some(Victim::Quarantined(name)),
                    Area::Objects(shard) => Digest::in_shard(shard, &name)
                        .filter(|_| meta.is_file())
                        .map(Victim::Object),
                    _ => area.key(&name).map(Victim::Name),
                };
                entries.extend(victim.map(|victim| (victim, meta)));
                Ok(())
            })?;
        }
        let (mut kept, mut kept_bytes) = (entries.len(), self.store.area_bytes(area));
        if matches!(area, Area::Objects(_)) && !entries.is_empty() {
            self.drop_protected(&mut entries)?;
        }
        for (victim, Meta { used, disk, .. }) in entries {
            let Some(class) = self.classify(&victim)? else {
                self.held_bytes += if matches!(victim, Victim::Object(_)) { disk } else { 0 };
                continue;
            };
            (kept, kept_bytes) = (kept - 1, kept_bytes.saturating_sub(disk));
            let candidate = Candidate { class, used, victim, disk };
            if self.after.as_ref().is_none_or(|after| candidate > *after) {
                self.found += 1;
                self.ready += usize::from(class != Class::AwaitingUpload);
                self.first.push(candidate);
                if self.first.len() > self.capacity {
                    self.first.pop();
                }
            }
        }
        if kept > 0 {
            self.kept_bytes = self.kept_bytes.saturating_add(kept_bytes);
        }
        Ok(())
    }

    /// Only to keep the list useful: each removal checks again, under the digest's lock.
    fn drop_protected(&mut self, entries: &mut Vec<(Victim, Meta)>) -> Result<()> {
        let view = self.protections.current(self.store)?;
        entries.retain(|(victim, meta)| {
            let Victim::Object(digest) = victim else { return true };
            match view.protected_by(*digest) {
                None => return true,
                Some(ProtectedBy::Other(Protector::Pin(_))) => self.pinned_bytes += meta.disk,
                Some(_) => self.held_bytes += meta.disk,
            }
            false
        });
        Ok(())
    }

    /// `None` if it is not to be evicted at all.
    fn classify(&self, victim: &Victim) -> Result<Option<Class>> {
        let waiting = match victim {
            Victim::Quarantined(name) => {
                // A damaged message is all that tells what its directory holds.
                let is_needed = match Digest::from_stem(name) {
                    Some(digest) if !self.store.has_object(digest)? => {
                        self.protections.current(self.store)?.needs_directory(digest)
                    }
                    _ => false,
                };
                return Ok((!is_needed).then_some(Class::Quarantined));
            }
            Victim::Object(digest) if self.store.is_kept_for_upload(*digest)? => return Ok(None),
            Victim::Object(digest) => {
                self.queued_contents.as_ref().is_none_or(|contents| contents.contains(digest))
                    || self.store.awaits_upload(*digest)?
            }
            Victim::Name(key) => {
                match standing(self.store, key)? {
                    Standing::Needed => return Ok(None),
                    Standing::Dead => return Ok(Some(Class::Dead)),
                    Standing::Dispensable => {}
                }
                self.store.entries(Area::Uploads) > 0 && self.store.is_queued(key.into())?
            }
        };
        Ok(Some(if waiting { Class::AwaitingUpload } else { Class::Ordinary }))
    }

    /// The candidates that were found since the last call, in no order.
    pub fn take(&mut self) -> Vec<Candidate> {
        std::mem::take(&mut self.first).into_vec()
    }

    /// The candidates, the first to go first.
    pub fn finish(self) -> Vec<Candidate> {
        self.first.into_sorted_vec()
    }
}

#[derive(PartialEq)]
pub(super) enum Standing {
    Needed,
    Dispensable,
    Dead,
}

/// Whether a name may be evicted. Those of build tools go by their last use, as objects do. The others stay as long as
/// their targets do, and a pin until it expires.
pub(super) fn standing(store: &Store, key: &NameKey) -> Result<Standing> {
    let live = if key.kind.is_sharded() { Standing::Dispensable } else { Standing::Needed };
    // A record that cannot be read is left for `verify` to report.
    let Some(record) = store.read_name(key)? else { return Ok(live) };
    if record.is_removed {
        let is_spent =
            clock::since(record.written) > REMOVAL_KEPT && !store.is_queued(key.into())?;
        return Ok(match () {
            () if is_spent => Standing::Dead,
            () if record.synced.is_some() => Standing::Dispensable,
            () => Standing::Needed,
        });
    }
    if store.is_purged(key.kind, &record)? && !store.is_queued(key.into())? {
        return Ok(Standing::Dead);
    }
    if key.kind == NameKind::Action {
        return Ok(live);
    }
    let has_target = |record: &Record| store.has_object(record.target.digest());
    if !record.is_expired() && (key.kind == NameKind::Pin || has_target(&record)?) {
        return Ok(live);
    }
    for &(_, save) in &record.saves {
        if store.live_name(&NameKind::Save.at(save))?.map_or(Ok(false), |it| has_target(&it))? {
            return Ok(live);
        }
    }
    // With a remote, the target may be there; and an expired ref keeps its value from coming back.
    let may_matter = match key.kind {
        NameKind::Ref | NameKind::Save => store.config().remote.is_some() && !record.is_private,
        NameKind::Tool | NameKind::Index => store.is_queued(key.into())?,
        _ => record.is_full(),
    };
    Ok(if may_matter { Standing::Dispensable } else { Standing::Dead })
}
