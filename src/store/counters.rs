//! The counters that all processes add to.

use super::Store;
use super::events::Cause;

/// Totals over all processes, since the store was made.
#[derive(Clone, Copy)]
pub(crate) enum Counter {
    Hits,
    /// Those of the hits for which the object had to be downloaded.
    DownloadedHits,
    Misses,
    HitBytes,
    Published,
    PublishedBytes,
    Rejected,
    Fetched,
    FetchedBytes,
    Uploaded,
    UploadsFailed,
    Quarantined,
    RemoteErrors,
    WorkerCrashes,
    Removed(Cause),
    /// Restores that took a fallback.
    Fallbacks,
    /// Files of mounted trees that were read, and those that had to be fetched for that.
    TreeReads,
    TreeFetches,
    /// Moves when `status` wants each daemon to have asked the remote.
    ProbesWanted,
    TempRoots,
    /// Shards that eviction has sampled, which tells whose turn is next.
    SampledShards,
    /// Bytes in the log: added to by each event, and measured anew when segments are dropped.
    LogBytes,
}

impl Counter {
    fn index(self) -> usize {
        match self {
            Self::Hits => 0,
            Self::Misses => 1,
            Self::HitBytes => 2,
            Self::Published => 3,
            Self::PublishedBytes => 4,
            Self::Rejected => 5,
            Self::Fetched => 6,
            Self::FetchedBytes => 7,
            Self::Uploaded => 8,
            Self::UploadsFailed => 9,
            Self::Quarantined => 10,
            Self::RemoteErrors => 11,
            Self::SampledShards => 12,
            Self::LogBytes => 13,
            Self::DownloadedHits => 14,
            Self::WorkerCrashes => 15,
            Self::Removed(cause) => 16 + cause as usize,
            Self::Fallbacks => 20,
            Self::TreeReads => 21,
            Self::TreeFetches => 22,
            Self::ProbesWanted => 23,
            Self::TempRoots => 24,
        }
    }
}

impl Store {
    pub fn count(&self, counter: Counter, amount: u64) {
        self.shared.counters[counter.index()].add(amount);
    }

    pub(super) fn next_number(&self, counter: Counter) -> u64 {
        self.shared.counters[counter.index()].add(1)
    }

    pub fn counter(&self, counter: Counter) -> u64 {
        self.shared.counters[counter.index()].get()
    }

    pub(super) fn set_counter(&self, counter: Counter, value: u64) {
        self.shared.counters[counter.index()].set(value);
    }
}
