//! Single HTTP exchanges, for clouds and HTTP caches alike: TLS, proxies and the meaning of statuses.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::error::Error;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant, SystemTime};

use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use reqwest::header::{
    ACCEPT_ENCODING, AsHeaderName, CONTENT_LENGTH, CONTENT_TYPE, HeaderMap, HeaderValue,
    RETRY_AFTER,
};
use reqwest::{Certificate, Client, Method, Request, Response, StatusCode};
use url::{Host, Url};

use super::backend::{Attempt, Environment, Failure};
use super::runtime::{STALL, within};
use super::upload::Source;

/// The most that is read of an answer that is not an object.
const MAX_NOTE: usize = 64 << 10;

const CA_BUNDLE: &str = "AWS_CA_BUNDLE";

/// Pools of connections. It follows no redirect and makes no retry of its own.
#[derive(Debug)]
pub(super) struct Wire {
    /// A file of further roots for TLS.
    ca_bundle: Option<String>,
    has_seen_page: AtomicBool,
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
            Some(Host::Ipv4(ip)) => ip.is_loopback(),
            Some(Host::Ipv6(ip)) => ip.is_loopback(),
            host => host == Some(Host::Domain("localhost")),
        };
        Self { tls: url.scheme() == "https", direct: direct || is_link_local(url) }
    }

    fn client(self, ca_bundle: Option<&str>) -> Attempt<Client> {
        // This fails only if the process already has a provider, which serves as well.
        #[allow(deprecated, reason = "ring has no post-quantum key exchange, but is easy to build")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let more =
            ca_bundle.filter(|_| self.tls).map(read_certificates).transpose()?.unwrap_or_default();
        let builder = || {
            let builder = Client::builder()
                .user_agent(concat!("digestfs/", env!("CARGO_PKG_VERSION")))
                .redirect(reqwest::redirect::Policy::none())
                .retry(reqwest::retry::never())
                // Transfers side by side would share one connection's window, and an upload ends by its length alone.
                .http1_only()
                .connect_timeout(STALL);
            if self.direct { builder.no_proxy() } else { builder }
        };
        // A job's image may have no roots at all. Whoever names some wants no others.
        let built_in = |error| {
            let roots = webpki_root_certs::TLS_SERVER_ROOT_CERTS.iter();
            match ["SSL_CERT_FILE", "SSL_CERT_DIR"].map(std::env::var_os) {
                [None, None] => {
                    builder().tls_certs_only(roots.flat_map(|it| Certificate::from_der(it))).build()
                }
                _ => Err(error),
            }
        };
        let built = match self.tls {
            true => builder().tls_certs_merge(more).build().or_else(built_in),
            false => builder().tls_certs_only([]).build(),
        };
        built.map_err(|error| {
            Failure::Unusable(format!(
                "cannot set up TLS: {}; check SSL_CERT_FILE and SSL_CERT_DIR",
                root_cause(error)
            ))
        })
    }
}

pub(super) fn is_link_local(url: &Url) -> bool {
    match url.host() {
        Some(Host::Ipv4(ip)) => ip.is_link_local(),
        Some(Host::Ipv6(ip)) => {
            ip.is_unicast_link_local() || ip.to_ipv4_mapped().is_some_and(|ip| ip.is_link_local())
        }
        _ => false,
    }
}

fn read_certificates(path: &str) -> Attempt<Vec<Certificate>> {
    let unusable =
        |cause| Failure::Unusable(format!("{CA_BUNDLE} {cause}; name a file in PEM format"));
    let bundle =
        std::fs::read(path).map_err(|cause| unusable(format!("cannot be read: {cause}")))?;
    let certificates = Certificate::from_pem_bundle(&bundle).ok().filter(|all| !all.is_empty());
    certificates.ok_or_else(|| unusable("holds no certificate".into()))
}

impl Wire {
    pub fn new(environment: &Environment) -> Self {
        let ca_bundle = environment.get(CA_BUNDLE).cloned();
        Self { ca_bundle, has_seen_page: false.into(), clients: Mutex::default() }
    }

    /// Whether any request was answered with a web page since the last call.
    pub fn has_seen_page(&self) -> bool {
        self.has_seen_page.swap(false, Ordering::Relaxed)
    }

    /// Sends `request` with `source` as its body, and waits for the head of the answer.
    pub async fn send(
        &self,
        mut request: Request,
        source: Option<Source<'_>>,
    ) -> Attempt<Response> {
        let route = Route::to(request.url());
        let client = match self.clients.lock().entry(route) {
            Entry::Occupied(entry) => entry.get().clone(),
            Entry::Vacant(entry) => {
                let client = entry.key().client(self.ca_bundle.as_deref())?;
                entry.insert(client).clone()
            }
        };
        // Without this, a server is free to compress.
        request.headers_mut().insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        let execute = async |request| {
            let response = client.execute(request).await.map_err(|error| {
                // A server that has dropped one idle connection has mostly dropped all, and each would cost a try.
                if !error.is_connect() {
                    self.clients.lock().remove(&route);
                }
                broken(error)
            })?;
            self.has_seen_page.fetch_or(is_page(&response), Ordering::Relaxed);
            Ok(response)
        };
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
    // S3 sends spaces for as long as it takes to put a large object together.
    let (mut note, end) = (Vec::new(), Instant::now() + 12 * STALL);
    while note.len() < MAX_NOTE
        && Instant::now() < end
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

pub(super) fn header(headers: &HeaderMap, name: impl AsHeaderName) -> Option<&str> {
    headers.get(name)?.to_str().ok().map(str::trim)
}

pub(super) fn is_page(response: &Response) -> bool {
    response.status() == StatusCode::OK
        && header(response.headers(), CONTENT_TYPE).is_some_and(|it| it.starts_with("text/html"))
}

pub(super) fn retry_after(headers: &HeaderMap) -> Option<Duration> {
    let value = header(headers, RETRY_AFTER)?;
    value.parse().map(Duration::from_secs).ok().or_else(|| {
        let time = httpdate::parse_http_date(value).ok()?;
        Some(time.duration_since(SystemTime::now()).unwrap_or_default())
    })
}

/// What an unwanted `response` means. `answer` says what came, and `access` is the cure for a lack of
/// rights.
pub(super) fn judge(method: &Method, response: &Response, answer: String, access: &str) -> Failure {
    let (upload, pause) = (!method.is_safe(), retry_after(response.headers()));
    match response.status().as_u16() {
        401 | 403 => Failure::Denied(format!("{answer}; {access}")),
        407 => Failure::Unusable(format!("{answer}; check the proxy's credentials")),
        424 => Failure::Denied(format!("{answer}: its own remote is failing; see its log")),
        507 => Failure::Denied(format!("{answer}; make room on it")),
        405 | 501 if upload => Failure::Denied(format!("{answer}; let it take uploads")),
        408 | 409 | 423 | 425 | 429 | 500.. if let Some(time) = pause => Failure::Throttled(
            format!(
                "{answer}, and asks for a pause of {} seconds; try again later",
                time.as_secs()
            ),
            pause,
        ),
        429 => Failure::Throttled(format!("{answer}; try again later, or lower `transfers`"), None),
        408 | 409 | 423 | 425 | 500.. => Failure::Transient(answer),
        400 | 413 | 415 | 422 if upload => Failure::Refused(answer),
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
