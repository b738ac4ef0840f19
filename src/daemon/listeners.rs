//! The addresses that a daemon listens on. They are bound first, so that a taken one stops it before it serves.

use std::sync::Arc;

use super::metrics::Metrics;
use crate::cache::{Cache, Role};
use crate::error::{Result, err};
use crate::fs::Fs;
use crate::http::{self, Listener};
use crate::store::ServerInfo;
use crate::wait::Wait;

pub(crate) struct Addresses {
    pub cache: Option<String>,
    pub no_auth: bool,
    pub metrics: Option<String>,
}

pub(super) struct Listeners {
    cache: Option<Listener>,
    no_auth: bool,
    pub metrics: Option<Metrics>,
}

impl Addresses {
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
        let metrics = self.metrics.as_deref().map(Metrics::listen).transpose()?;
        Ok(Listeners { cache, no_auth: self.no_auth, metrics })
    }
}

impl Listeners {
    pub fn serve(self, cache: &Cache, fs: Option<Arc<Fs>>, read_only: bool) -> Result<()> {
        self.metrics.map_or(Ok(()), |metrics| metrics.serve(cache.clone(), fs))?;
        let Some(listener) = self.cache else { return Ok(()) };
        let (address, no_auth) = (listener.address, self.no_auth);
        let info = ServerInfo { address, pid: std::process::id(), read_only, no_auth };
        http::serve(listener, cache.parts.clone(), http::Options { read_only, no_auth })?;
        let token = cache.store.tokens.get(Wait::COMMAND, Role::Reader, false);
        if let Err(error) = token.and_then(|_| cache.store.session.describe_server(&info)) {
            log::warn!("`digestfs env` will not find this server: {error}");
        }
        log::info!("listening at http://{}", info.address);
        Ok(())
    }
}
