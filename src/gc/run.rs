//! A whole collection, in exact order at any size: the `gc` command, and the sweep for `max-age`.

use std::collections::BTreeMap;
use std::time::{Duration, Instant, SystemTime};

use super::candidates::{Candidate, Class, Scan, Victim};
use super::collector::{Collector, HOLD_TIMEOUT, cause_of};
use super::evict::{Outcome, evict};
use crate::clock;
use crate::digest::Digest;
use crate::error::Result;
use crate::names::NameKind;
use crate::progress::Progress;
use crate::store::{Area, Cause, Space, USE_WINDOW};

/// How many candidates one pass over the store keeps in memory.
const PASS: usize = 100_000;
const SWEPT_KEYS: u64 = 16_384;

/// What a collection aims for. Limits that are not given here come from the store's settings.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct GcOptions {
    /// Evict until the cache uses no more bytes of disk than this.
    pub max_size: Option<u64>,
    /// Evict what has not been used for this long.
    pub max_age: Option<Duration>,
    /// Only report what would be evicted.
    pub dry_run: bool,
}

/// What a collection did, or in a dry run would do. Sizes are bytes of disk.
#[derive(Clone, Debug, Default, serde::Serialize)]
#[non_exhaustive]
pub struct GcReport {
    /// Objects that were evicted.
    pub removed_objects: u64,
    /// Names, quarantined copies and files of dead writers that were cleared.
    pub removed_other: u64,
    /// What those two came to.
    pub freed_bytes: u64,
    /// The usage afterwards.
    pub usage_bytes: u64,
    /// By how much the limits are still exceeded, for the reasons below.
    pub shortfall_bytes: u64,
    /// Objects that pins protect.
    pub pinned_bytes: u64,
    /// Objects that were open or held when their turn came.
    pub held_bytes: u64,
    /// Files that live writers have staged.
    pub staged_bytes: u64,
    /// For each pin that damage may keep from protecting all that it should, the cause and cure.
    pub broken_pins: Vec<String>,
}

struct Run<'a> {
    collector: &'a Collector,
    options: GcOptions,
    on_object: &'a dyn Fn(Digest, u64),
    report: GcReport,
    /// In a dry run, the entries and bytes that each area would have lost.
    pretended: BTreeMap<Area, (u64, u64)>,
    pretended_bytes: u64,
    /// One wait serves for all holds: any that was ending when it began has ended by then.
    holds_end_by: Option<Instant>,
    began: SystemTime,
}

impl Collector {
    /// Calls `on_object` with the digest and disk use of each object that it evicts.
    pub fn collect(
        &self,
        options: &GcOptions,
        on_object: &dyn Fn(Digest, u64),
        progress: &dyn Progress,
    ) -> Result<GcReport> {
        let store = &self.store;
        if !options.dry_run {
            store.sweep_mount_roots()?;
            if let left @ 1.. = store.sweep_volumes()? {
                log::warn!(
                    "the changes of {left} volumes that have ended stay; run `digestfs gc` as root"
                );
            }
        }
        let (removed_other, freed_bytes) = store.sweep_leftovers(options.dry_run)?;
        Area::all().try_for_each(|area| store.recount(area))?;
        if !options.dry_run {
            store.trim_events();
        }
        let mut run = Run::new(self, options, on_object);
        run.report = GcReport { removed_other, freed_bytes, ..GcReport::default() };
        let dead_writers = store.reserved_by_the_dead()?;
        run.pretended_bytes = dead_writers;
        run.passes(Area::all(), progress)?;
        if !options.dry_run {
            // Links whose targets have just gone.
            let kept = (run.report.pinned_bytes, run.report.held_bytes);
            run.passes(Area::all().filter(|&area| has_links(area) && area != Area::PINS), &())?;
            (run.report.pinned_bytes, run.report.held_bytes) = kept;
        }
        let space = run.space()?;
        Ok(GcReport {
            usage_bytes: space.usage,
            shortfall_bytes: space.shortfall(0),
            staged_bytes: store.staged_bytes().saturating_sub(dead_writers),
            broken_pins: self.broken_pins()?,
            ..run.report
        })
    }

    /// Clears dead names, and evicts what is past `max-age`.
    pub fn sweep(&self) -> Result<()> {
        let has_max_age = self.store.config().max_age.is_some();
        // Of a great many keys, each sweep takes the shards that follow a random one.
        let (first, mut names) = (fastrand::u8(..), 0);
        let shards = (0..=u8::MAX).flat_map(|step| Area::in_shard(first.wrapping_add(step)));
        let links = Vec::from_iter(shards.filter(|&area| has_links(area)).filter(|&area| {
            let is_sharded = area.kind().is_some_and(NameKind::is_sharded);
            let is_in_reach = !is_sharded || names < SWEPT_KEYS;
            names += if is_sharded { self.store.entries(area) } else { 0 };
            is_in_reach && self.store.entries(area) > 0
        }));
        let areas = Area::all().filter(|area| has_max_age || links.contains(area));
        let mut run = Run::new(
            self,
            &GcOptions { max_size: Some(u64::MAX), ..Default::default() },
            &|_, _| {},
        );
        run.holds_end_by = Some(Instant::now());
        run.passes(areas, &())
    }
}

fn has_links(area: Area) -> bool {
    area.kind().is_some_and(|kind| kind != NameKind::Action)
}

impl<'a> Run<'a> {
    fn new(
        collector: &'a Collector,
        options: &GcOptions,
        on_object: &'a dyn Fn(Digest, u64),
    ) -> Self {
        let max_age = options.max_age.or(collector.store.config().max_age);
        let options = GcOptions { max_age, ..options.clone() };
        let (report, pretended) = Default::default();
        Self {
            collector,
            options,
            on_object,
            report,
            pretended,
            pretended_bytes: 0,
            holds_end_by: None,
            began: clock::now(),
        }
    }

    fn space(&self) -> Result<Space> {
        let space = self.collector.store.space()?;
        Ok(Space {
            max_size: self.options.max_size.or(space.max_size),
            // The log is sized for the setting, and no eviction makes it smaller.
            log: if self.options.max_size.is_some() { 0 } else { space.log },
            usage: space.usage.saturating_sub(self.pretended_bytes),
            free: space.free.saturating_add(self.pretended_bytes),
            ..space
        })
    }

    fn passes(
        &mut self,
        areas: impl Iterator<Item = Area> + Clone,
        progress: &dyn Progress,
    ) -> Result<()> {
        let Collector { store, protections, .. } = self.collector;
        store.flush_uses();
        let (mut after, mut found_held) = (None, 0);
        loop {
            let mut scan = Scan::new(store, protections, PASS)?;
            scan.after = after;
            areas.clone().try_for_each(|area| scan.add(area))?;
            self.report.pinned_bytes = scan.pinned_bytes;
            self.report.held_bytes = scan.held_bytes + found_held;
            let candidates = scan.finish();
            for candidate in &candidates {
                let Some(cause) = self.cause(candidate)? else {
                    match candidate.class {
                        Class::Quarantined => continue,
                        _ => return Ok(()),
                    }
                };
                match self.evict(candidate, cause)? {
                    Outcome::Evicted => self.count(candidate),
                    Outcome::Protected => {
                        found_held += candidate.disk;
                        self.report.held_bytes += candidate.disk;
                    }
                    Outcome::Gone | Outcome::Spared => {}
                }
                progress.advance();
            }
            if candidates.len() < PASS {
                return Ok(());
            }
            after = candidates.last().cloned();
        }
    }

    /// Why `candidate` has to go, if it does.
    fn cause(&self, candidate: &Candidate) -> Result<Option<Cause>> {
        let is_old = self.options.max_age.is_some_and(|age| clock::since(candidate.used) >= age);
        if candidate.class == Class::Dead || is_old && candidate.class != Class::AwaitingUpload {
            return Ok(Some(Cause::MaxAge));
        }
        let mut space = self.space()?;
        if space.shortfall(0) > space.over_max_size(0) && self.collector.store.show_freed()? {
            space = self.space()?;
        }
        let is_spare = self.options.max_size.is_none() && candidate.class != Class::AwaitingUpload;
        let is_beyond_half = is_spare && self.collector.store.beyond_half(&space) > 0;
        Ok((space.shortfall(0) > 0)
            .then(|| cause_of(&space, 0))
            .or(is_beyond_half.then_some(Cause::MaxSize)))
    }

    fn evict(&mut self, candidate: &Candidate, cause: Cause) -> Result<Outcome> {
        let Collector { store, protections, .. } = self.collector;
        let deadline = *self.holds_end_by.get_or_insert_with(|| Instant::now() + HOLD_TIMEOUT);
        if !self.options.dry_run {
            let mut candidate = candidate.clone();
            // A daemon writes an object's repeated uses late. Those from before this run do not spare it.
            if let Victim::Object(_) = candidate.victim {
                candidate.used = self.began.clamp(candidate.used, candidate.used + USE_WINDOW);
            }
            let timeout = deadline.saturating_duration_since(Instant::now());
            return evict(store, protections, &candidate, cause, timeout);
        }
        if self.collector.is_in_use(&candidate.victim)? {
            return Ok(Outcome::Protected);
        }
        let area = candidate.victim.area();
        let (entries, bytes) = self.pretended.entry(area).or_default();
        *entries += 1;
        // An area's directory goes with its last entry.
        let is_last = *entries == store.entries(area);
        let freed =
            if is_last { store.area_bytes(area).saturating_sub(*bytes) } else { candidate.disk };
        *bytes += freed;
        self.pretended_bytes += freed;
        Ok(Outcome::Evicted)
    }

    fn count(&mut self, candidate: &Candidate) {
        self.report.freed_bytes += candidate.disk;
        match candidate.victim {
            Victim::Object(digest) => {
                self.report.removed_objects += 1;
                (self.on_object)(digest, candidate.disk);
            }
            _ => self.report.removed_other += 1,
        }
    }
}
