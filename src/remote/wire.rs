//! Single HTTP exchanges, for S3 and HTTP caches alike: TLS, proxies and the meaning of statuses.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::error::Error;

use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use reqwest::header::CONTENT_LENGTH;
use reqwest::{Client, Method, Request, Response, StatusCode};
use url::{Host, Url};

use super::backend::{Attempt, Failure};
use super::runtime::{STALL, within};
use super::upload::Source;

/// The most that is read of an answer that is not an object.
const LONGEST_NOTE: usize = 64 << 10;

/// Pools of connections. It follows no redirect and makes no retry of its own.
#[derive(Debug, Default)]
pub(super) struct Wire {
    clients: Mutex<HashMap<Route, Client>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Route {
    /// Without it the system's roots are not loaded, so they need not exist.
    tls: bool,
    /// No proxy can reach this host's loopback or link-local addresses.
    direct: bool,
}

impl Route {
    fn to(url: &Url) -> Self {
        let direct = match url.host() {
            Some(Host::Ipv4(ip)) => ip.is_loopback() || ip.is_link_local(),
            Some(Host::Ipv6(ip)) => ip.is_loopback() || ip.is_unicast_link_local(),
            host => host == Some(Host::Domain("localhost")),
        };
        Self { tls: url.scheme() == "https", direct }
    }

    fn client(self) -> Attempt<Client> {
        // This fails only if the process already has a provider, which serves as well.
        #[allow(deprecated, reason = "ring has no post-quantum key exchange, but is easy to build")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let mut builder = Client::builder()
            .user_agent(concat!("digestfs/", env!("CARGO_PKG_VERSION")))
            .redirect(reqwest::redirect::Policy::none())
            .retry(reqwest::retry::never())
            .connect_timeout(STALL);
        if !self.tls {
            builder = builder.tls_certs_only([]);
        }
        if self.direct {
            builder = builder.no_proxy();
        }
        builder.build().map_err(|error| {
            Failure::Unusable(format!(
                "cannot set up TLS: {}; install CA certificates or set SSL_CERT_FILE",
                root_cause(error)
            ))
        })
    }
}

impl Wire {
    /// Sends `request` with `source` as its body, and waits for the head of the answer.
    pub async fn send(
        &self,
        mut request: Request,
        source: Option<Source<'_>>,
    ) -> Attempt<Response> {
        let client = match self.clients.lock().entry(Route::to(request.url())) {
            Entry::Occupied(entry) => entry.get().clone(),
            Entry::Vacant(entry) => {
                let client = entry.key().client()?;
                entry.insert(client).clone()
            }
        };
        let execute = async |request| client.execute(request).await.map_err(broken);
        let Some(source) = source else { return within(STALL, execute(request)).await };
        request.headers_mut().insert(CONTENT_LENGTH, source.size().into());
        let upload = source.feed(|mut chunks| {
            if source.size() > 0 {
                let chunks = stream::poll_fn(move |context| chunks.poll_recv(context));
                *request.body_mut() = Some(reqwest::Body::wrap_stream(chunks.map(Attempt::Ok)));
            }
            execute(request)
        });
        upload.await
    }
}

/// Reads the start of a body that describes an outcome. Reading it also frees the connection.
pub(super) async fn note(response: &mut Response) -> Attempt<String> {
    let mut note = Vec::new();
    while note.len() < LONGEST_NOTE
        && let Some(chunk) = within(STALL, async { response.chunk().await.map_err(broken) }).await?
    {
        note.extend_from_slice(&chunk);
    }
    Ok(String::from_utf8_lossy(&note).into_owned())
}

/// The start of an error's body, or nothing if it is slow to come: the status says enough.
pub(super) async fn complaint(response: &mut Response) -> String {
    within(STALL / 10, note(response)).await.unwrap_or_default()
}

/// What an unwanted `status` means. `access` is the cure for a lack of rights.
pub(super) fn judge(method: &Method, status: StatusCode, access: &str) -> Failure {
    let answer = format!("the server answered {status}");
    let upload = matches!(*method, Method::PUT | Method::POST);
    match status.as_u16() {
        401 | 403 => Failure::Denied(format!("{answer}; {access}")),
        407 => Failure::Unusable(format!("{answer}; check the proxy's credentials")),
        501 | 507 if upload => Failure::Refused(answer),
        408 | 409 | 423 | 425 | 429 | 500.. => Failure::Transient(answer),
        400 | 405.. if upload => Failure::Refused(answer),
        _ => Failure::Denied(format!("{answer}; check the remote's address")),
    }
}

pub(super) fn broken(error: reqwest::Error) -> Failure {
    let stage = if error.is_connect() { "cannot connect" } else { "the connection failed" };
    Failure::Transient(format!("{stage}: {}", root_cause(error)))
}

fn root_cause(error: reqwest::Error) -> String {
    let error = error.without_url();
    causes(&error).last().map(ToString::to_string).unwrap_or_default()
}

/// `error`, and then each error that led to it.
pub(super) fn causes<'a>(
    error: &'a (dyn Error + 'static),
) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    std::iter::successors(Some(error), |&error| error.source())
}
