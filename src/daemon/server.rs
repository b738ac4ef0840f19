//! An HTTP server without a mount, from start to end.

use std::path::Path;

use crossbeam_channel::{bounded, never, select};

use super::listeners::{Addresses, serve_tools};
use super::metrics::Metrics;
use super::process::{drop_mounting, leave, raise_descriptor_limit};
use super::{background, notify, reload, signals};
use crate::cache::Cache;
use crate::error::{Context, Result};
use crate::store::IfAbsent;

/// Serves the store until it is removed, or a signal comes. The process must exit afterwards.
pub(crate) fn serve_http(store: &Path, addresses: &Addresses, read_only: bool) -> Result<()> {
    raise_descriptor_limit();
    drop_mounting().cannot(|| "drop CAP_SYS_ADMIN")?;
    let listeners = addresses.bind()?;
    let (cache, signalled) = (Cache::at(store, IfAbsent::Create)?, signals::watch()?);
    let (tell_lost, lost) = bounded(1);
    background::start(&cache, !read_only, None, &tell_lost)?;
    listeners.metrics.map(|it| Metrics::new(it).serve(cache.clone(), None)).transpose()?;
    let options = addresses.options(read_only);
    let (root, pid) = (&cache.store.root, std::process::id());
    listeners.cache.map(|it| serve_tools(it, &cache, options, pid)).transpose()?;
    let reloads = reload::name_of_store(root.path())
        .and_then(|name| reload::listen(&name, Ok(|| false), root.owner().0))
        .inspect_err(|error| log::warn!("`digestfs reload` will not work: {error}"))
        .unwrap_or(never());
    notify::notify("READY=1");
    log::info!("serving {:?}", root.path());
    let outcome = loop {
        select! {
            recv(lost) -> cause => break cause.map_or(Ok(()), |it| Err(it.cure("start the server again"))),
            recv(signalled) -> _ => break Ok(()),
            recv(reloads) -> reload => if let Ok(mut reload) = reload {
                let replaced = cache.replace_credentials(reload.credentials.take());
                replaced.iter().for_each(|()| log::info!("reloaded the credentials"));
                reload.answer(replaced);
            },
        }
    };
    notify::notify("STOPPING=1");
    match outcome {
        Ok(()) => leave(cache),
        Err(_) => cache.store.leave_usable()?,
    }
    outcome
}
