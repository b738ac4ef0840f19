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
use crate::store::{Counter, MountInfo, RemoteView, Store};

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
    if info.log.is_some() {
        follow_log(cache, lost)?;
    }
    every("mount", 500, Box::new(move |_, _| fs.tidy()))?;
    let is_described = cache.store.mounts()?.contains(&info);
    keep_described(cache, is_described, move |store, remote| {
        store.describe_mount(&MountInfo { remote, ..info.clone() })
    })
}

/// Tells `status` what this process sees of the remote, whenever that changes. It asks the remote for that only if
/// `status` is waiting, and nothing else has asked lately.
pub(super) fn keep_described(
    cache: &Cache,
    is_described: bool,
    describe: impl Fn(&Store, RemoteView) -> Result<()> + Send + 'static,
) -> Result<()> {
    let (mut described, mut probes) =
        (is_described.then(RemoteView::default), cache.store.counter(Counter::ProbesWanted));
    let work = move |_: &mut Upkeep, cache: &Cache| {
        let wanted = cache.store.counter(Counter::ProbesWanted);
        if std::mem::replace(&mut probes, wanted) != wanted && !cache.remote_view().has_asked {
            let _ = cache.probe(true);
        }
        let view = cache.remote_view();
        if described.as_ref() != Some(&view) && describe(&cache.store, view.clone()).is_ok() {
            described = Some(view);
        }
    };
    // The other threads report a store that is lost.
    repeat("describe", 100, cache, crossbeam_channel::bounded(0).0, Box::new(work))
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
