//! Recording when things were last used, as their files' modification times.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;

use super::Store;
use super::areas::Area;
use super::dir::{Dir, Meta};
use crate::clock;
use crate::digest::Digest;
use crate::namespace::NameKey;

/// An object's first use is written at once. Further ones within this time are written as one.
const WINDOW: Duration = Duration::from_secs(1);
const STRIPES: usize = 8;
const MOST_PER_STRIPE: usize = 4096;

#[derive(Default)]
pub(super) struct RecentUses([Mutex<HashMap<Digest, Use>>; STRIPES]);

struct Use {
    written: SystemTime,
    latest: SystemTime,
}

/// The entry's last use. One that a wrong clock has put ahead becomes now, on disk too, so that it
/// ages from here on.
pub(super) fn use_by_now(dir: &Dir, name: &OsStr, meta: &Meta) -> SystemTime {
    let now = clock::now();
    if meta.used > now {
        let _ = dir.set_used(name, now);
    }
    meta.used.min(now)
}

impl Store {
    pub fn record_use(&self, digest: Digest) {
        let now = clock::now();
        let mut stripe = self.uses.0[usize::from(digest.shard()) % STRIPES].lock();
        let has_room = stripe.len() < MOST_PER_STRIPE;
        match stripe.get_mut(&digest) {
            Some(recent) if (recent.written..recent.written + WINDOW).contains(&now) => {
                return recent.latest = now;
            }
            Some(recent) => *recent = Use { written: now, latest: now },
            None if has_room => {
                stripe.insert(digest, Use { written: now, latest: now });
            }
            None => {}
        }
        drop(stripe);
        self.write_use(digest, now);
    }

    /// Writes the uses that were put off.
    pub fn flush_uses(&self) {
        for stripe in &self.uses.0 {
            let recent = std::mem::take(&mut *stripe.lock());
            for (digest, Use { written, latest }) in recent {
                // Another process may have written a later time.
                let is_news = || {
                    let stored = self.stat_object(digest).ok().flatten();
                    stored.is_some_and(|meta| !(latest..=clock::now()).contains(&meta.used))
                };
                if latest > written && is_news() {
                    self.write_use(digest, latest);
                }
            }
        }
    }

    pub fn write_use(&self, digest: Digest, time: SystemTime) {
        self.set_used(Area::Objects(digest.shard()), digest.to_string().as_ref(), time);
    }

    pub fn record_name_use(&self, key: &NameKey) {
        let is_recent = |used| clock::now().duration_since(used).is_ok_and(|age| age <= WINDOW);
        if matches!(self.name_used(key), Ok(Some(used)) if !is_recent(used)) {
            self.set_used(key.into(), key.name.as_os_str(), clock::now());
        }
    }

    fn set_used(&self, area: Area, name: &OsStr, time: SystemTime) {
        // A lost use only makes eviction less exact, and must not fail a read.
        if let Ok(Some(dir)) = self.area_dir(area) {
            let _ = dir.set_used(name, time);
        }
    }
}
