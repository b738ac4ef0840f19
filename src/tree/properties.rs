//! What a tree may record of an entry beside its content: a time and permission bits.

use std::ops::RangeInclusive;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use prost::Message;
use serde::{Deserialize, Serialize};

use crate::digest::Digest;

/// The years 1 to 9999, which are all that a protobuf `Timestamp` may have.
const SECONDS: RangeInclusive<i64> = -62_135_596_800..=253_402_300_799;
/// The permission bits and the sticky bit. Set-id bits are never kept.
const KEPT_BITS: u32 = 0o1777;

/// Seconds and nanoseconds since 1970.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Message, Serialize, Deserialize)]
pub(crate) struct Time {
    #[prost(int64, tag = "1")]
    pub seconds: i64,
    #[prost(uint32, tag = "2")]
    pub nanos: u32,
}

impl Time {
    /// The first of January 2000. Some tools take 0 for "no time", and zip has none before 1980.
    pub const THE_DAY: Self = Self { seconds: 946_684_800, nanos: 0 };

    /// The nearest time that a tree can record.
    pub fn new(seconds: i64, nanos: u32) -> Self {
        let seconds = seconds.clamp(*SECONDS.start(), *SECONDS.end());
        Self { seconds, nanos: nanos.min(999_999_999) }
    }

    pub fn after_epoch(time: Duration) -> Self {
        Self::new(time.as_secs().try_into().unwrap_or(i64::MAX), time.subsec_nanos())
    }

    /// A time of [`Self::THE_DAY`] for what records none: rsync and ccache take a file of the same size
    /// and time for the same file.
    pub fn drawn_from(digest: Digest) -> Self {
        const NANOS_A_DAY: u64 = 24 * 3600 * 1_000_000_000;
        let day = Duration::from_secs(Self::THE_DAY.seconds as u64);
        Self::after_epoch(day + Duration::from_nanos(digest.prefix() % NANOS_A_DAY))
    }
}

impl From<SystemTime> for Time {
    fn from(time: SystemTime) -> Self {
        let earliest = SystemTime::from(Self::new(i64::MIN, 0));
        let since = time.duration_since(earliest).unwrap_or_default();
        Self::new(SECONDS.start().saturating_add_unsigned(since.as_secs()), since.subsec_nanos())
    }
}

impl From<Time> for SystemTime {
    fn from(Time { seconds, nanos }: Time) -> Self {
        let whole = Duration::from_secs(seconds.unsigned_abs());
        let second = if seconds < 0 { UNIX_EPOCH - whole } else { UNIX_EPOCH + whole };
        second + Duration::from_nanos(nanos.into())
    }
}

/// A `NodeProperties` message, without its free-form part. The default records nothing.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Message, Serialize, Deserialize)]
pub(crate) struct Properties {
    #[prost(message, optional, tag = "2")]
    pub modified: Option<Time>,
    #[prost(message, optional, tag = "3")]
    unix_mode: Option<u32>,
}

impl Properties {
    /// Those of a save's root, which stands for no directory on disk. No other tree that is made here
    /// has a mode without a time.
    pub const OF_SAVE: Self = Self { modified: None, unix_mode: Some(0o755) };

    pub fn new(modified: Time, mode: u32) -> Self {
        Self { modified: Some(modified), unix_mode: Some(mode & KEPT_BITS) }
    }

    pub fn without_mode(self) -> Self {
        Self { unix_mode: None, ..self }
    }

    pub fn mode(self) -> Option<u32> {
        self.unix_mode.map(|mode| mode & KEPT_BITS)
    }

    /// As the field of a message, which is left out if it is empty.
    pub fn recorded(self) -> Option<Self> {
        (self != Self::default()).then_some(self)
    }

    pub fn is_valid(self) -> bool {
        self.modified.is_none_or(|time| time == Time::new(time.seconds, time.nanos))
    }
}
