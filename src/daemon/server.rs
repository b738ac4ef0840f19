//! An HTTP server without a mount, from start to end.

use std::path::Path;
use std::thread;
use std::time::Duration;

use crossbeam_channel::{bounded, select};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::listeners::{Addresses, serve_tools};
use super::metrics::Metrics;
use super::{background, notify, signals};
use crate::cache::Cache;
use crate::error::Result;
use crate::http;
use crate::store::IfAbsent;

/// How long a daemon may take to clear up. What is left then is swept later.
pub(super) const CLEARING_UP: Duration = Duration::from_secs(6);

/// Serves the store until it is removed, or a signal comes. The process must exit afterwards.
pub(crate) fn serve_http(store: &Path, addresses: &Addresses, read_only: bool) -> Result<()> {
    raise_descriptor_limit();
    let listeners = addresses.bind()?;
    let (cache, signalled) = (Cache::at(store, IfAbsent::Create)?, signals::watch()?);
    let (tell_lost, lost) = bounded(1);
    background::start(&cache, !read_only, None, &tell_lost)?;
    listeners.metrics.map(|it| Metrics::new(it).serve(cache.clone(), None)).transpose()?;
    let options = http::Options { read_only, no_auth: addresses.no_auth };
    listeners.cache.map(|it| serve_tools(it, &cache, options, std::process::id())).transpose()?;
    notify::notify("READY=1");
    log::info!("serving {:?}", cache.store.root.path());
    let outcome = select! {
        recv(lost) -> cause => cause.map_or(Ok(()), |cause| Err(cause.cure("start the server again"))),
        recv(signalled) -> _ => Ok(()),
    };
    notify::notify("STOPPING=1");
    match outcome {
        Ok(()) => leave(cache),
        Err(_) => cache.store.presence.leave_usable()?,
    }
    outcome
}

/// Every large object that is open takes a descriptor, and so does every connection.
pub(super) fn raise_descriptor_limit() {
    let most = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most });
}

pub(super) fn leave(cache: Cache) {
    within(CLEARING_UP, move || {
        cache.store.uses.flush();
        cache.store.session.leave();
    });
}

/// Runs `work` on a thread, because it may meet a stopped process's lock, and waits only so long for it.
pub(super) fn within(patience: Duration, work: impl FnOnce() + Send + 'static) {
    let (_tell, done) = bounded::<()>(0);
    let _ = thread::Builder::new().spawn(move || {
        let _tell = _tell;
        work();
    });
    let _ = done.recv_timeout(patience);
}
