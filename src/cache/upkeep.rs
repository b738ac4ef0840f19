//! The work that nobody waits for: correcting the counts, evicting ahead of need, and uploading.

use std::time::{Duration, Instant};

use super::Cache;
use crate::error::Result;
use crate::store::Area;

/// Work that comes round again: after its period, and never for more than a fiftieth of the time.
#[derive(Default)]
struct PeriodicTask {
    last: Option<(Instant, Duration)>,
}

impl PeriodicTask {
    fn is_due(&self, period: Duration) -> bool {
        self.last.is_none_or(|(ended, took)| ended.elapsed() >= period.max(took * 50))
    }

    fn run_if_due(&mut self, period: Duration, what: &str, work: impl FnOnce() -> Result<()>) {
        if self.is_due(period) {
            let started = Instant::now();
            if let Err(error) = work() {
                log::warn!("while {what}: {error}");
            }
            self.last = Some((Instant::now(), started.elapsed().min(period)));
        }
    }
}

/// What a mount's background threads remember between their rounds.
#[derive(Default)]
pub(crate) struct Upkeep {
    uses: PeriodicTask,
    audit: PeriodicTask,
    recount: PeriodicTask,
    sweep: PeriodicTask,
    share: PeriodicTask,
    memory: PeriodicTask,
    volumes: PeriodicTask,
    areas_recounted: usize,
    /// Set while trimming or uploading fails, to pace the next try.
    retry_at: Option<Instant>,
    failures: u32,
    /// How the store stood when trimming last fell short, and until when that is left alone.
    stalled: Option<([u64; 4], Instant)>,
}

const SECOND: Duration = Duration::from_secs(1);

impl Upkeep {
    /// One round of looking after the counts and the names.
    pub fn tidy(&mut self, cache: &Cache) {
        let (store, collector) = (&cache.store, &cache.collector);
        self.uses.run_if_due(SECOND, "recording uses", || {
            store.flush_uses();
            Ok(())
        });
        self.audit.run_if_due(SECOND, "checking the counts", || {
            store.trim_events();
            store.sweep_leftovers(false)?;
            store.audit_all()
        });
        // Only this finds a file that has changed in place.
        self.recount.run_if_due(SECOND, "recounting", || {
            self.areas_recounted += 1;
            let used: Vec<Area> = Area::all().filter(|&area| store.area_bytes(area) > 0).collect();
            used.get(self.areas_recounted % used.len().max(1))
                .map_or(Ok(()), |&area| store.recount(area))
        });
        // A sweep for max-age looks at every object, so a large store gets fewer.
        let period = match store.config().max_age {
            Some(age) => (age / 20)
                .clamp(SECOND, 3600 * SECOND)
                .max(SECOND * (store.object_count() / 5000).min(3600) as u32),
            None => 60 * SECOND,
        };
        self.sweep.run_if_due(period, "sweeping", || collector.sweep());
        self.share.run_if_due(SECOND / 4, "evicting", || collector.leave_half(SECOND));
        self.volumes.run_if_due(5 * SECOND, "clearing volumes", || store.sweep_volumes().map(drop));
        self.memory.run_if_due(10 * SECOND, "freeing memory", || collector.forget_idle());
    }

    /// One round of eviction ahead of need.
    pub fn trim(&mut self, cache: &Cache) {
        let store = &cache.store;
        let standing = || {
            let max_size = store.config().max_size.unwrap_or(u64::MAX);
            [store.usage(), max_size, store.edits(Area::PINS), store.edits(Area::Uploads)]
        };
        // Only the end of a hold or a lease could help, and looking for one costs a scan.
        if self.stalled.is_some_and(|(stood, until)| Instant::now() < until && stood == standing())
        {
            return;
        }
        let mut stalled = None;
        self.paced("evicting", || {
            let (stood, started) = (standing(), Instant::now());
            let is_done = cache.collector.trim()?;
            let rest = (started.elapsed() * 100).min(300 * SECOND);
            stalled = (!is_done).then(|| (stood, started + rest));
            Ok(is_done)
        });
        self.stalled = stalled;
    }

    /// One round of uploads, or of asking a remote that is down whether it is back.
    pub fn upload(&mut self, cache: &Cache, may_upload: bool) {
        let Some(remote) = cache.remote() else { return };
        self.paced("uploading", || {
            if remote.outage().is_some() && remote.probe().is_err() {
                return Ok(false);
            }
            if may_upload && cache.store.config().upload && cache.store.entries(Area::Uploads) > 0 {
                cache.upload_round(None, &())?;
            }
            Ok(true)
        });
    }

    /// One look at whether what is pinned is due to be renewed on the remote.
    pub fn renew(&mut self, cache: &Cache) {
        if self.retry_at.is_none_or(|at| at <= Instant::now())
            && cache.outage().is_none()
            && let Err(error) = cache.renew_pinned()
        {
            log::warn!("cannot renew what is pinned on the remote: {error}");
            self.retry_at = Some(Instant::now() + 3600 * SECOND);
        }
    }

    /// Runs `work`, less often while it fails: each failure may have cost a scan or a timeout.
    fn paced(&mut self, what: &str, work: impl FnOnce() -> Result<bool>) {
        let started = Instant::now();
        if self.retry_at.is_some_and(|at| started < at) {
            return;
        }
        let outcome = work();
        if let Ok(true) = outcome {
            (self.retry_at, self.failures) = (None, 0);
            return;
        }
        self.failures += 1;
        if let Err(error) = outcome
            && self.failures.is_power_of_two()
        {
            log::warn!("while {what}: {error}");
        }
        self.retry_at = Some(Instant::now() + (started.elapsed() * 10).clamp(SECOND, 5 * SECOND));
    }
}

impl Cache {
    /// The upkeep of a command that is about to exit, since no mount may be running.
    pub(crate) fn settle(&self) -> Result<()> {
        self.refresh_names();
        self.store.sweep_volumes()?;
        if self.store.config().max_size.is_some() {
            self.store.trim_events();
            self.store.audit_all()?;
        }
        // A process that had to evict has paid for a scan, and spares the next few that cost.
        if self.collector.has_evicted() || self.store.space()?.shortfall(0) > 0 {
            self.collector.trim()?;
        }
        self.collector.leave_half(Duration::from_secs(600))
    }
}
