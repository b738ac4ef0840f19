//! A mount from start to end.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use crossbeam_channel::{bounded, select};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::listeners::Addresses;
use super::metrics::Metrics;
use super::{background, detach, mount_point, notify, signals};
use crate::cache::Cache;
use crate::error::{Context, Result};
use crate::fs::{self, Fs};
use crate::fuse::{Mounted, Settings};
use crate::id::Id;
use crate::seam;
use crate::store::{IfAbsent, MountInfo};
use crate::wait::Wait;

/// After a signal: how long open files get to be closed, and then how long clearing up may take.
const GRACE: Duration = Duration::from_secs(2);
const CLEARING_UP: Duration = Duration::from_secs(6);
/// After the store was removed: how long the remover and the requests in flight get to finish.
const SETTLING: Duration = Duration::from_millis(300);

pub(crate) struct MountOptions {
    pub mount_point: PathBuf,
    pub fs: fs::Options,
    pub allow_other: bool,
    pub no_exec: bool,
    pub labels: Vec<String>,
    pub passthrough: bool,
    pub addresses: Addresses,
}

/// Serves the store until it is unmounted or removed, or a signal comes. The process must exit
/// afterwards.
pub(crate) fn serve(store: &Path, options: MountOptions) -> Result<()> {
    let is_detached = detach::is_detached();
    raise_descriptor_limit();
    let path = mount_point::check(&options.mount_point, store)?;
    seam::reach("mount-point-checked");
    let cache = Cache::at(
        store,
        if options.fs.tree.is_some() { IfAbsent::Fail } else { IfAbsent::Create },
    )?;
    let fs = Arc::new(Fs::new(Wait::COMMAND, &cache.parts, options.fs)?);
    let listeners = options.addresses.bind()?;
    let signalled = signals::watch()?;

    let store = &cache.store;
    let settings = Settings {
        source: store.root.path().to_string_lossy().into_owned(),
        allow_other: options.allow_other,
        no_exec: options.no_exec,
        labels: options.labels,
        passthrough: options.passthrough,
        observer: listeners.metrics.as_ref().map(Metrics::observer),
    };
    let mut mounted = mount_point::occupy(&path, || Mounted::start(fs.clone(), &path, settings))?;
    let own_mount = mount_point::occupant(&path);
    // In the background, a socket in the environment belongs to the service that ran the command.
    let notify = |state| {
        if !is_detached {
            notify::notify(state);
        }
    };
    let (tell_lost, lost) = bounded(1);
    let announce = || {
        let log = is_detached.then(|| store.session.open_log().ok()).flatten();
        let info = MountInfo {
            path: path.to_string_lossy().into_owned(),
            pid: std::process::id(),
            read_only: options.fs.read_only,
            tree: options.fs.tree.map(Id::Tree),
            log: log.map(|(_, path)| path.to_string_lossy().into_owned()),
            remote_outage: None,
        };
        if let Err(error) = store.session.describe_mount(&info) {
            log::warn!("`digestfs status` will not show this mount: {error}");
        }
        background::start(&cache, !options.fs.read_only, Some((fs.clone(), info)), &tell_lost)?;
        listeners.serve(&cache, Some(fs.clone()), options.fs.read_only)?;
        // The working directory would keep its filesystem busy.
        let _ = std::env::set_current_dir("/");
        if is_detached {
            detach::report_ready(store)?;
        }
        notify("READY=1");
        Ok(())
    };
    let outcome = announce().and_then(|()| {
        log::info!("serving {:?} at {path:?}", store.root.path());
        select! {
            recv(mounted.ended) -> ended => ended.unwrap_or(Ok(())).cannot(|| format!("serve {path:?}")),
            recv(lost) -> cause => cause.map_or(Ok(()), |cause| {
                Err(cause.cure(format_args!("{path:?} is unmounted, so mount it again")))
            }),
            recv(signalled) -> _ => Ok(()),
        }
    });

    notify("STOPPING=1");
    // Unmounting goes by path, and after a lazy unmount the path may be another daemon's.
    if mount_point::occupant(&path) == own_mount
        && let Err(error) = mounted.detach()
    {
        log::error!("cannot unmount {path:?}: {error}");
    }
    if store.presence.check_present().is_ok() {
        let _ = mounted.ended.recv_timeout(GRACE);
        clear_up(Some(fs), cache.clone());
    } else {
        // Open files get no time, since no collector sees their holds.
        thread::sleep(SETTLING);
        if let Err(error) = store.presence.leave_usable() {
            log::error!("{error}");
        }
    }
    log::info!("left {path:?}");
    outcome
}

/// Every large object that is open takes a descriptor, and so does every connection.
pub(super) fn raise_descriptor_limit() {
    let most = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most });
}

/// On a thread, because it may meet a stopped process's lock. What is left then is swept later.
pub(super) fn clear_up(fs: Option<Arc<Fs>>, cache: Cache) {
    let (tell, done) = bounded(1);
    let _ = thread::Builder::new().spawn(move || {
        fs.inspect(|fs| fs.shut_down(Wait::BACKGROUND));
        cache.store.uses.flush();
        cache.store.session.leave();
        tell.send(())
    });
    let _ = done.recv_timeout(CLEARING_UP);
}
