//! The addresses that a daemon listens on. They are bound first, so that a taken one stops it before it serves.

use super::background;
use crate::cache::Cache;
use crate::clock;
use crate::error::{Result, err};
use crate::names::Scope;
use crate::server::{self, Listener, Serving, Tls};
use crate::store::{Role, ServerInfo, Store};

pub(crate) struct Addresses {
    pub cache: Option<String>,
    pub no_auth: bool,
    pub logs_requests: bool,
    pub scope: Scope,
    pub tls: Option<Tls>,
    pub metrics: Option<String>,
}

pub(super) struct Listeners {
    pub cache: Option<Listener>,
    pub metrics: Option<Listener>,
}

impl Addresses {
    pub(super) fn options(&self, read_only: bool) -> server::Options {
        server::Options {
            read_only,
            no_auth: self.no_auth,
            logs_requests: self.logs_requests,
            tls: self.tls.clone(),
            scope: self.scope.clone(),
        }
    }

    pub(super) fn bind(&self) -> Result<Listeners> {
        let cache =
            self.cache.as_deref().map(|address| Listener::bind(address, "--listen")).transpose()?;
        if let Some(Listener { address, .. }) = &cache
            && self.no_auth
            && !address.ip().to_canonical().is_loopback()
        {
            return Err(err!(
                Invalid,
                "--no-auth would let anyone who reaches {address} poison builds; drop it, or listen on loopback"
            ));
        }
        self.tls.iter().try_for_each(|tls| tls.load().map(drop))?;
        if let Some(Listener { address, .. }) = &cache
            && self.tls.is_none()
            && !address.ip().to_canonical().is_loopback()
        {
            log::warn!(
                "tokens and builds cross the network in clear to {address}; give --tls-cert and --tls-key"
            );
        }
        let metrics =
            self.metrics.as_deref().map(|it| Listener::bind(it, "--metrics-listen")).transpose()?;
        metrics.iter().for_each(|it| log::info!("metrics are at http://{}/metrics", it.address));
        Ok(Listeners { cache, metrics })
    }
}

/// Serves build tools and other hosts. `status` and `env` know the server as the process `pid`.
pub(super) fn serve_tools(
    listener: Listener,
    cache: &Cache,
    options: server::Options,
    pid: u32,
) -> Result<Serving> {
    let (server::Options { read_only, no_auth, .. }, tls) =
        (options.clone(), options.tls.is_some());
    let (address, serving) = (listener.address, server::serve(listener, cache.clone(), options)?);
    let started = clock::format(clock::now());
    let describe = move |store: &Store, remote| {
        let started = started.clone();
        store.token(&Role::Reader.into(), false)?;
        store.describe_server(&ServerInfo {
            address,
            pid,
            read_only,
            no_auth,
            tls,
            started,
            remote,
        })
    };
    let described = describe(&cache.store, Default::default()).inspect_err(|error| {
        log::warn!("`digestfs env` will not find this server until that is cured: {error}")
    });
    background::keep_described(cache, described.is_ok(), describe)?;
    log::info!("listening at {}://{address}", if tls { "https" } else { "http" });
    Ok(serving)
}
