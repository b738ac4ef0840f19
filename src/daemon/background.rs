//! The daemon's own threads. Each has one kind of work, so that none waits behind another's.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use crossbeam_channel::Sender;

use super::log_file;
use crate::cache::{Cache, Upkeep};
use crate::error::{Context, Error, Result};
use crate::failpoint;
use crate::mount::Fs;
use crate::store::MountInfo;

/// `mount` comes with what `status` is to be told about it. `lost` hears if the store is removed.
pub(super) fn start(
    cache: &Cache,
    may_upload: bool,
    mount: Option<(Arc<Fs>, MountInfo)>,
    lost: &Sender<Error>,
) -> Result<()> {
    let every = |name, milliseconds, work| repeat(name, milliseconds, cache, lost.clone(), work);
    every("tidy", 250, Box::new(Upkeep::tidy))?;
    every("trim", 50, Box::new(Upkeep::trim))?;
    every("upload", 200, Box::new(move |upkeep, cache| upkeep.upload(cache, may_upload)))?;
    if may_upload {
        every("renew", 2000, Box::new(Upkeep::renew))?;
    }
    every("refresh", 100, Box::new(|_, cache| cache.refresh_names()))?;
    let Some((fs, info)) = mount else { return Ok(()) };
    let mut described = cache.store.mounts()?.into_iter().find(|other| *other == info);
    if info.log.is_some() {
        follow_log(cache, lost)?;
    }
    every(
        "mount",
        500,
        Box::new(move |_, cache| {
            fs.tidy();
            let current = MountInfo { remote_outage: cache.trouble(), ..info.clone() };
            if described.as_ref() != Some(&current) && cache.store.describe_mount(&current).is_ok()
            {
                described = Some(current);
            }
        }),
    )
}

pub(super) fn follow_log(cache: &Cache, lost: &Sender<Error>) -> Result<()> {
    repeat("log", 500, cache, lost.clone(), Box::new(|_, cache| log_file::reopen_log(&cache.store)))
}

type Work = Box<dyn FnMut(&mut Upkeep, &Cache) + Send>;

fn repeat(
    name: &'static str,
    milliseconds: u64,
    cache: &Cache,
    lost: Sender<Error>,
    mut work: Work,
) -> Result<()> {
    let cache = cache.clone();
    let repeat = move || {
        let mut upkeep = Upkeep::default();
        loop {
            thread::sleep(Duration::from_millis(milliseconds));
            if !failpoint::is_set("no-background") {
                if let Err(cause) = cache.store.check_present() {
                    return drop(lost.try_send(cause));
                }
                // The panic is logged, and the next round may fare better.
                let _ = catch_unwind(AssertUnwindSafe(|| work(&mut upkeep, &cache)));
            }
        }
    };
    thread::Builder::new().name(name.into()).spawn(repeat).map(drop).cannot(|| "start a thread")
}
