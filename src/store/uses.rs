//! Recording when things were last used, as their files' modification times.

use std::collections::HashMap;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;

use super::areas::Area;
use super::{Meta, Store};
use crate::clock;
use crate::digest::Digest;
use crate::error::Result;

/// An object's first use is written at once. Further ones within this time are written as one.
pub(crate) const USE_WINDOW: Duration = Duration::from_secs(1);
const STRIPES: usize = 8;
const MAX_PER_STRIPE: usize = 4096;

pub(super) type RecentUses = [Mutex<HashMap<Digest, Use>>; STRIPES];

pub(super) struct Use {
    written: SystemTime,
    latest: SystemTime,
}

impl Store {
    pub fn record_use(&self, digest: Digest) {
        let now = clock::now();
        let mut stripe = self.uses[usize::from(digest.shard()) % STRIPES].lock();
        let has_space = stripe.len() < MAX_PER_STRIPE;
        match stripe.get_mut(&digest) {
            Some(recent) if (recent.written..recent.written + USE_WINDOW).contains(&now) => {
                return recent.latest = now;
            }
            Some(recent) => *recent = Use { written: now, latest: now },
            None if has_space => {
                stripe.insert(digest, Use { written: now, latest: now });
            }
            None => {}
        }
        drop(stripe);
        self.write_use(digest, now);
    }

    /// Writes the uses that were put off.
    pub fn flush_uses(&self) {
        self.flush_traffic();
        for stripe in &self.uses {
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
        self.write_uses(&[digest], time);
    }

    /// Looks at each of `digests`, which share a shard, and writes a use unless its last one still `lasts`.
    pub fn use_in_shard(&self, digests: &[Digest], lasts: Duration) -> Result<Vec<Option<Meta>>> {
        let open = |first: &Digest| self.area_dir(Area::Objects(first.shard()));
        let Some(shard) = digests.first().map_or(Ok(None), open)? else {
            return Ok(vec![None; digests.len()]);
        };
        let look = |digest: &Digest| {
            let name = digest.to_string();
            let (meta, now) = (shard.stat(&name)?.filter(Meta::is_file), clock::now());
            if meta.is_some_and(|it| !now.duration_since(it.used).is_ok_and(|age| age < lasts)) {
                let _ = shard.set_used(&name, now);
            }
            Ok(meta)
        };
        digests.iter().map(look).collect()
    }

    /// For `digests` that share a shard.
    pub fn write_uses(&self, digests: &[Digest], time: SystemTime) {
        if let Some(Ok(Some(shard))) =
            digests.first().map(|it| self.area_dir(Area::Objects(it.shard())))
        {
            digests.iter().for_each(|digest| _ = shard.set_used(digest.to_string(), time));
        }
    }
}
