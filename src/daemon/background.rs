//! The daemon's own threads. Each has one kind of work, so that none waits behind another's.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use crossbeam_channel::Sender;

use super::log_file;
use crate::cache::{Cache, Upkeep};
use crate::error::{Context, Error, Result};
use crate::fs::Fs;
use crate::seam;
use crate::store::MountInfo;
use crate::wait::Wait;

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
    every(
        "upload",
        200,
        Box::new(move |upkeep, wait, cache| upkeep.upload(wait, cache, may_upload)),
    )?;
    every("refresh", 100, Box::new(Upkeep::refresh))?;
    let Some((fs, info)) = mount else { return Ok(()) };
    let mut described = cache.store.session.mounts()?.into_iter().find(|other| *other == info);
    if info.log.is_some() {
        follow_log(cache, lost)?;
    }
    every(
        "mount",
        500,
        Box::new(move |_, wait, cache| {
            fs.tidy(wait);
            let current = MountInfo { remote_outage: cache.upstream.trouble(), ..info.clone() };
            if described.as_ref() != Some(&current)
                && cache.store.session.describe_mount(&current).is_ok()
            {
                described = Some(current);
            }
        }),
    )
}

pub(super) fn follow_log(cache: &Cache, lost: &Sender<Error>) -> Result<()> {
    repeat(
        "log",
        500,
        cache,
        lost.clone(),
        Box::new(|_, _, cache| log_file::reopen_log(&cache.store)),
    )
}

type Work = Box<dyn FnMut(&mut Upkeep, Wait, &Cache) + Send>;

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
            if !seam::is_set("no-background") {
                if let Err(cause) = cache.store.presence.check_present() {
                    return drop(lost.try_send(cause));
                }
                // The panic is logged, and the next round may fare better.
                let _ =
                    catch_unwind(AssertUnwindSafe(|| work(&mut upkeep, Wait::BACKGROUND, &cache)));
            }
        }
    };
    thread::Builder::new().name(name.into()).spawn(repeat).map(drop).cannot(|| "start a thread")
}
