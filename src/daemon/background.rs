//! The daemon's own threads. Each has one kind of work, so that none waits behind another's.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use super::detach;
use crate::cache::{Cache, Upkeep};
use crate::error::{Context, Result};
use crate::fs::Fs;
use crate::seam;
use crate::store::MountNote;

/// `note` is what `status` has been told about this mount.
pub(super) fn start(cache: &Cache, fs: Arc<Fs>, mut note: MountNote) -> Result<()> {
    let may_upload = !fs.options().read_only;
    every("tidy", 250, cache, Upkeep::tidy)?;
    every("trim", 50, cache, Upkeep::trim)?;
    every("upload", 200, cache, move |upkeep, cache| upkeep.upload(cache, may_upload))?;
    every("refresh", 100, cache, |_, cache| cache.refresh_names())?;
    every("mount", 500, cache, move |_, cache| {
        fs.tidy();
        if note.log.is_some() {
            detach::reopen_log(cache.store());
        }
        let current = MountNote { remote_outage: cache.remote_trouble(), ..note.clone() };
        if current != note && cache.store().describe_mount(&current).is_ok() {
            note = current;
        }
    })
}

fn every(
    name: &'static str,
    milliseconds: u64,
    cache: &Cache,
    mut work: impl FnMut(&mut Upkeep, &Cache) + Send + 'static,
) -> Result<()> {
    let cache = cache.clone();
    let repeat = move || {
        let mut upkeep = Upkeep::default();
        loop {
            thread::sleep(Duration::from_millis(milliseconds));
            if !seam::is_set("no-background") {
                // The panic is logged, and the next round may fare better.
                let _ = catch_unwind(AssertUnwindSafe(|| work(&mut upkeep, &cache)));
            }
        }
    };
    thread::Builder::new().name(name.into()).spawn(repeat).map(drop).cannot(|| "start a thread")
}
