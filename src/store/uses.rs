//! Recording when things were last used, as their files' modification times.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use derive_new::new;
use parking_lot::Mutex;

use super::areas::Area;
use super::{Areas, Objects};
use crate::clock;
use crate::digest::Digest;

/// An object's first use is written at once. Further ones within this time are written as one.
pub(super) const USE_WINDOW: Duration = Duration::from_secs(1);
const STRIPES: usize = 8;
const MOST_PER_STRIPE: usize = 4096;

struct Use {
    written: SystemTime,
    latest: SystemTime,
}

#[derive(new)]
#[new(visibility = "pub(super)")]
pub(crate) struct Uses {
    areas: Arc<Areas>,
    objects: Arc<Objects>,
    #[new(default)]
    recent: [Mutex<HashMap<Digest, Use>>; STRIPES],
}

impl Uses {
    pub fn record(&self, digest: Digest) {
        let now = clock::now();
        let mut stripe = self.recent[usize::from(digest.shard()) % STRIPES].lock();
        let has_room = stripe.len() < MOST_PER_STRIPE;
        match stripe.get_mut(&digest) {
            Some(recent) if (recent.written..recent.written + USE_WINDOW).contains(&now) => {
                return recent.latest = now;
            }
            Some(recent) => *recent = Use { written: now, latest: now },
            None if has_room => {
                stripe.insert(digest, Use { written: now, latest: now });
            }
            None => {}
        }
        drop(stripe);
        self.write(digest, now);
    }

    /// Writes the uses that were put off.
    pub fn flush(&self) {
        for stripe in &self.recent {
            let recent = std::mem::take(&mut *stripe.lock());
            for (digest, Use { written, latest }) in recent {
                // Another process may have written a later time.
                let is_news = || {
                    let stored = self.objects.stat(digest).ok().flatten();
                    stored.is_some_and(|meta| !(latest..=clock::now()).contains(&meta.used))
                };
                if latest > written && is_news() {
                    self.write(digest, latest);
                }
            }
        }
    }

    pub fn write(&self, digest: Digest, time: SystemTime) {
        self.write_in_shard(&[digest], time);
    }

    /// For `digests` that share a shard.
    pub fn write_in_shard(&self, digests: &[Digest], time: SystemTime) {
        if let Some(Ok(Some(shard))) =
            digests.first().map(|it| self.areas.dir(Area::Objects(it.shard())))
        {
            digests.iter().for_each(|digest| _ = shard.set_used(digest.to_string(), time));
        }
    }
}

impl Drop for Uses {
    fn drop(&mut self) {
        self.flush();
    }
}
