//! `--metrics-listen`: Prometheus metrics at `/metrics`, and a health check at `/health`.

use std::fmt;
use std::sync::Arc;

use http::{Method, StatusCode};
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric, text};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use crate::cache::Cache;
use crate::error::Result;
use crate::fuse::Observer;
use crate::mount::Fs;
use crate::server::{Listener, Reply, Serving, line, reply};
use crate::store::{Area, Cause, Counter, Domain, SpaceCounts};

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// Each counts for all processes of the store.
const COUNTERS: [(&str, &str, Counter); 14] = [
    ("hits", "Opens of objects", Counter::Hits),
    ("downloaded_hits", "Those of the opens that took a download", Counter::DownloadedHits),
    ("misses", "Lookups that found no object", Counter::Misses),
    ("hit_bytes", "Size of the objects that were opened", Counter::HitBytes),
    ("published", "Objects published", Counter::Published),
    ("published_bytes", "Size of the objects published", Counter::PublishedBytes),
    ("rejections", "Writes and downloads that did not match their digest", Counter::Rejected),
    ("fetched", "Objects fetched from the remote", Counter::Fetched),
    ("fetched_bytes", "Size of the objects fetched", Counter::FetchedBytes),
    ("uploads", "Objects and names uploaded", Counter::Uploaded),
    ("upload_failures", "Uploads that were given up", Counter::UploadsFailed),
    ("quarantines", "Damaged copies set aside", Counter::Quarantined),
    ("remote_errors", "Requests to the remote that failed", Counter::RemoteErrors),
    ("worker_crashes", "Workers of mounts that have died", Counter::WorkerCrashes),
];

type Reading = fn(&SpaceCounts) -> u64;

/// Each is labelled with its space of keys.
const SPACE_COUNTERS: [(&str, &str, Reading); 5] = [
    ("space_hits", "Keys that were found", |counts| counts.hits),
    ("space_misses", "Keys that were not found", |counts| counts.misses),
    ("space_hit_bytes", "Size of what was found", |counts| counts.hit_bytes),
    ("space_writes", "Keys that were written", |counts| counts.writes),
    ("space_written_bytes", "Size of what was written", |counts| counts.written_bytes),
];

const CONNECTIONS: usize = 64;

type Latencies = Family<[(&'static str, &'static str); 1], Histogram, fn() -> Histogram>;

pub(super) struct Metrics {
    listener: Listener,
    latencies: Latencies,
}

impl Metrics {
    pub fn new(listener: Listener) -> Self {
        // From 10 microseconds to 42 seconds.
        let latencies =
            Latencies::new_with_constructor(|| Histogram::new(exponential_buckets(1e-5, 4.0, 12)));
        Self { listener, latencies }
    }

    pub fn observer(&self) -> Observer {
        let latencies = self.latencies.clone();
        Box::new(move |operation, took| {
            latencies.get_or_create(&[("operation", operation)]).observe(took.as_secs_f64());
        })
    }

    pub fn serve(self, cache: Cache, fs: Option<Arc<Fs>>) -> Result<Serving> {
        let mut registry = Registry::with_prefix("digestfs");
        registry.register("request_duration_seconds", "Time to answer the kernel", self.latencies);
        registry.register_collector(Box::new(Readings { cache: cache.clone(), fs }));
        let page_at = Arc::new(move |method: &Method, path: &str| match path {
            _ if !method.is_safe() => line(StatusCode::NOT_IMPLEMENTED, "use GET"),
            "/metrics" => metrics(&registry),
            "/health" | "/healthz" => health(&cache),
            _ => line(StatusCode::NOT_FOUND, "see /metrics or /health"),
        });
        self.listener.serve(
            CONNECTIONS,
            None,
            || false,
            move |request| {
                let (page_at, (head, _)) = (page_at.clone(), request.into_parts());
                let page =
                    tokio::task::spawn_blocking(move || page_at(&head.method, head.uri.path()));
                async {
                    page.await
                        .unwrap_or_else(|cause| line(StatusCode::INTERNAL_SERVER_ERROR, cause))
                }
            },
        )
    }
}

fn metrics(registry: &Registry) -> Reply {
    let mut body = String::new();
    match text::encode(&mut body, registry) {
        Ok(()) => reply(StatusCode::OK, OPEN_METRICS, body),
        Err(_) => line(StatusCode::INTERNAL_SERVER_ERROR, "cannot read the store"),
    }
}

/// A remote that is down does not stop builds, so it is mentioned but is no failure.
fn health(cache: &Cache) -> Reply {
    match (cache.store.check_alive(), cache.trouble()) {
        (Err(error), _) => line(StatusCode::SERVICE_UNAVAILABLE, error),
        (Ok(()), Some(_)) => line(StatusCode::OK, "ok, but the remote is failing"),
        (Ok(()), None) => line(StatusCode::OK, "ok"),
    }
}

/// Reads the store's counts at each scrape.
struct Readings {
    cache: Cache,
    fs: Option<Arc<Fs>>,
}

impl fmt::Debug for Readings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.cache.fmt(f)
    }
}

impl Collector for Readings {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let store = &self.cache.store;
        for (name, help, counter) in COUNTERS {
            let encoder = encoder.encode_descriptor(name, help, None, MetricType::Counter)?;
            ConstCounter::new(store.counter(counter)).encode(encoder)?;
        }
        let mut evictions =
            encoder.encode_descriptor("evictions", "Objects removed", None, MetricType::Counter)?;
        for cause in Cause::ALL {
            let count = ConstCounter::new(store.counter(Counter::Removed(cause)));
            count.encode(evictions.encode_family(&[("cause", cause.name())])?)?;
        }

        let spaces = store.space_counts();
        for (name, help, read) in SPACE_COUNTERS {
            let mut family = encoder.encode_descriptor(name, help, None, MetricType::Counter)?;
            for (space, counts) in &spaces {
                ConstCounter::new(read(counts))
                    .encode(family.encode_family(&[("space", space.as_str())])?)?;
            }
        }

        let space = store.space().map_err(|_| fmt::Error)?;
        let holds = |domain| {
            store.locks.holders(domain).map(|holders| holders.len() as u64).map_err(|_| fmt::Error)
        };
        let kernel_mounts = store.kernel_mounts().map_err(|_| fmt::Error)?.len() as u64;
        let remote_up = self.cache.has_remote().then(|| self.cache.trouble().is_none().into());
        let gauges = [
            ("usage_bytes", "Disk used", Some(space.usage)),
            ("max_size_bytes", "The limit on disk used", space.max_size),
            ("free_bytes", "Free space on the store's filesystem", Some(space.free)),
            ("staged_bytes", "Space reserved by writers", Some(store.staged_bytes())),
            ("objects", "Local objects", Some(store.object_count())),
            (
                "holds",
                "Holds on objects and trees",
                Some(holds(Domain::Object)? + holds(Domain::Tree)? + kernel_mounts),
            ),
            ("pins", "Pins and leases", Some(store.entries(Area::PINS))),
            ("upload_queue_depth", "Uploads that wait", Some(store.entries(Area::Uploads))),
            ("remote_up", "Whether this mount's requests to the remote succeed", remote_up),
            (
                "inodes",
                "Inodes of this mount that the kernel knows",
                self.fs.as_ref().map(|fs| fs.inodes.count() as u64),
            ),
            (
                "open_handles",
                "Open files and directories of this mount",
                self.fs.as_ref().map(|fs| fs.handles.count() as u64),
            ),
        ];
        for (name, help, value) in gauges {
            if let Some(value) = value {
                let encoder = encoder.encode_descriptor(name, help, None, MetricType::Gauge)?;
                ConstGauge::new(i64::try_from(value).unwrap_or(i64::MAX)).encode(encoder)?;
            }
        }
        Ok(())
    }
}
