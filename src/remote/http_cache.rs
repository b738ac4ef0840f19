//! Bazel's HTTP cache protocol: GET, HEAD and PUT on `cas/<hex>` and `ac/<hex>`.

use std::sync::atomic::{AtomicBool, Ordering};

use async_trait::async_trait;
use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::{StreamExt, TryStreamExt};
use reqwest::header::{
    ACCEPT_RANGES, AUTHORIZATION, CONTENT_LENGTH, CONTENT_RANGE, HeaderValue, LAST_MODIFIED,
    LOCATION, RANGE,
};
use reqwest::{Method, Request, Response, StatusCode};
use url::Url;

use super::backend::{Attempt, Backend, Download, Failure, Head, Key, Receipt, Span, Stat, TOKEN};
use super::connect::Connector;
use super::upload::Source;
use super::wire::{self, Wire};
use crate::address::Login;
use crate::names::NameKey;
use crate::route::Route;

const ACCESS: &str = "check the user and password in the remote's URL, or DIGESTFS_TOKEN";
const RIGHT_TO_WRITE: &str = "give a user in the remote's URL, or a DIGESTFS_TOKEN, that may write there; \
    a digestfs takes refs and saves only with its owner's token";
const MAX_REDIRECTS: usize = 5;
/// How bazel-remote words the 500 with which it rejects bytes that do not match their key.
const MISMATCHES: [&str; 2] = ["sums don't match", "expected hash"];
const CURABLE: [&str; 4] =
    ["RequestExpired", "RequestTimeout", "RequestTimeTooSkewed", "ExpiredToken"];

pub(super) struct HttpCache {
    wire: Wire,
    base: Url,
    authorization: Option<HeaderValue>,
    skips_head: AtomicBool,
}

impl HttpCache {
    pub fn new(base: &Url, Connector { address, environment, .. }: &Connector) -> Attempt<Self> {
        let basic = address.login.as_ref().map(|Login { user, password }| {
            format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}")))
        });
        let bearer = environment.get(TOKEN).map(|token| format!("Bearer {}", token.trim()));
        let mut authorization =
            basic.or(bearer).map(HeaderValue::try_from).transpose().map_err(|_| {
                Failure::Unusable(format!("{TOKEN} has a control character; set it again"))
            })?;
        if let Some(value) = &mut authorization {
            value.set_sensitive(true);
        }
        Ok(Self {
            wire: Wire::new(environment),
            base: base.clone(),
            authorization,
            skips_head: false.into(),
        })
    }

    async fn send(
        &self,
        method: Method,
        (key, route): (Key<'_>, Route),
        span: Option<Span>,
        source: Option<Source<'_>>,
    ) -> Attempt<Response> {
        self.send_to(self.url_of(key), method, (key, route), span, source).await
    }

    fn url_of(&self, key: Key<'_>) -> Url {
        let mut url = self.base.clone();
        url.set_path(&format!("{}/{key}", self.base.path().trim_end_matches('/')));
        url
    }

    /// A strict WebDAV server takes no PUT until MKCOL has made each directory above it. One that is there
    /// already is refused, so only the next PUT tells.
    async fn make_parents(&self, key: Key<'_>, route: Route) -> Attempt<()> {
        let (url, mkcol) = (self.url_of(key), Method::from_bytes(b"MKCOL").unwrap_or_default());
        for (end, _) in url.path().match_indices('/').skip(1) {
            let mut parent = url.clone();
            parent.set_path(&url.path()[..=end]);
            wire::complaint(
                &mut self.send_to(parent, mkcol.clone(), (key, route), None, None).await?,
            )
            .await;
        }
        Ok(())
    }

    /// Follows redirects here rather than in the client, which cannot send a streamed body twice
    /// and turns a PUT into a GET after a 303.
    async fn send_to(
        &self,
        mut url: Url,
        method: Method,
        (key, route): (Key<'_>, Route),
        span: Option<Span>,
        source: Option<Source<'_>>,
    ) -> Attempt<Response> {
        for _ in 0..=MAX_REDIRECTS {
            let mut request = Request::new(method.clone(), url.clone());
            if let Some(value) = &self.authorization
                && url.origin() == self.base.origin()
            {
                request.headers_mut().insert(AUTHORIZATION, value.clone());
            }
            request.headers_mut().extend(span.and_then(range_header).map(|range| (RANGE, range)));
            if let Ok(route) = route.to_string().try_into() {
                request.headers_mut().insert(Route::HEADER, route);
            }
            if let Key::Scoped(name) = key
                && let Ok(name) = name.to_header().try_into()
            {
                request.headers_mut().insert(NameKey::HEADER, name);
            }
            let response = self.wire.send(request, source).await?;
            match (response.status().as_u16(), source) {
                (307 | 308, _) | (301..=303, None) => url = redirected(&url, &response)?,
                _ => return Ok(response),
            }
        }
        Err(Failure::Unusable("too many redirects; check the remote's address".into()))
    }
}

fn range_header(Span { start, end }: Span) -> Option<HeaderValue> {
    let last = end.map_or(String::new(), |end| (end - 1).to_string());
    format!("bytes={start}-{last}").try_into().ok()
}

/// The first byte and the whole size, from `bytes FIRST-LAST/SIZE`.
fn content_range(response: &Response) -> Option<(u64, Option<u64>)> {
    let range = wire::header(response.headers(), CONTENT_RANGE)?.strip_prefix("bytes ")?;
    Some((range.split_once('-')?.0.parse().ok()?, range.split_once('/')?.1.parse().ok()))
}

fn judge(method: &Method, response: &Response) -> Failure {
    let may_only_read = method == Method::PUT && response.status() == StatusCode::FORBIDDEN;
    let cure = if may_only_read { RIGHT_TO_WRITE } else { ACCESS };
    wire::judge(method, response, format!("the server answered {}", response.status()), cure)
}

fn redirected(from: &Url, response: &Response) -> Attempt<Url> {
    let location = response.headers().get(LOCATION).and_then(|value| value.to_str().ok());
    location
        .and_then(|location| from.join(location).ok())
        .filter(|to| to.scheme() == "https" || to.scheme() == from.scheme())
        // That is where clouds keep their metadata services.
        .filter(|to| to.host() == from.host() || !wire::is_link_local(to))
        .ok_or_else(|| {
            Failure::Unusable("a redirect is malformed, leaves TLS or leads to a link-local address; check the server".into())
        })
}

#[async_trait]
impl Backend for HttpCache {
    async fn head(&self, key: Key<'_>, route: Route) -> Attempt<Head> {
        if self.skips_head.load(Ordering::Relaxed) {
            return Ok(Head::Unsure);
        }
        let response = self.send(Method::HEAD, (key, route), None, None).await?;
        let size = wire::header(response.headers(), CONTENT_LENGTH).and_then(|it| it.parse().ok());
        let modified = wire::header(response.headers(), LAST_MODIFIED);
        let modified = modified.and_then(|text| httpdate::parse_http_date(text).ok());
        let found = |size| Head::Found(Stat { size, modified });
        match response.status().as_u16() {
            // HTTP lets a server leave the length out, and some put 0.
            200 => Ok(size.filter(|&size| size > 0).map_or(Head::Unsure, found)),
            204 | 404 | 410 => Ok(Head::Absent),
            // A redirect to a signed URL, for one, is good for GET alone.
            400 | 403 => Ok(Head::Unsure),
            405 | 501 => {
                self.distrust_head();
                Ok(Head::Unsure)
            }
            _ => Err(judge(&Method::HEAD, &response)),
        }
    }

    async fn get(
        &self,
        key: Key<'_>,
        span: Option<Span>,
        route: Route,
    ) -> Attempt<Option<Download>> {
        let mut response = self.send(Method::GET, (key, route), span, None).await?;
        let (start, size) = match response.status().as_u16() {
            200 => (None, response.content_length()),
            206 if let (Some(_), Some((start, size))) = (span, content_range(&response)) => {
                (Some(start), size)
            }
            416 if span.is_some() => return self.get(key, None, route).await,
            204 | 404 | 410 => {
                wire::complaint(&mut response).await;
                return Ok(None);
            }
            _ => return Err(judge(&Method::GET, &response)),
        };
        let takes_ranges = wire::header(response.headers(), ACCEPT_RANGES) == Some("bytes");
        let chunks = response.bytes_stream().map_err(wire::broken).boxed();
        Ok(Some(Download { size, start, takes_ranges, chunks }))
    }

    async fn put(
        &self,
        key: Key<'_>,
        source: Source<'_>,
        _: usize,
        route: Route,
    ) -> Attempt<Receipt> {
        let mut response = self.send(Method::PUT, (key, route), None, Some(source)).await?;
        if response.status() == StatusCode::CONFLICT
            && wire::retry_after(response.headers()).is_none()
        {
            self.make_parents(key, route).await?;
            response = self.send(Method::PUT, (key, route), None, Some(source)).await?;
        }
        let complaint = wire::complaint(&mut response).await;
        match response.status().as_u16() {
            // A look afterwards would take a name's old value for its new one.
            200 if wire::is_page(&response)
                && complaint.contains('<')
                && !matches!(key, Key::Object(_)) =>
            {
                Err(Failure::Denied(format!("a sign-in page or a proxy answered; {ACCESS}")))
            }
            200 if response.headers().contains_key(Route::STORED) => Ok(Receipt::Stored),
            200..=202 | 204 => Ok(Receipt::Unproven),
            500 if MISMATCHES.iter().any(|words| complaint.contains(words)) => {
                Err(Failure::Refused("the server says that the bytes do not match the key".into()))
            }
            // S3, behind a redirect to a signed URL.
            400 if let Some(code) = CURABLE.iter().find(|code| complaint.contains(**code)) => {
                Err(Failure::Transient(format!("the server answered 400 ({code})")))
            }
            _ => Err(judge(&Method::PUT, &response)),
        }
    }

    fn has_seen_page(&self) -> bool {
        self.wire.has_seen_page()
    }

    fn distrust_head(&self) {
        self.skips_head.store(true, Ordering::Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_redirect_leads_to_a_link_local_address() {
        let follows = |location| {
            let response = http::Response::builder().header(LOCATION, location).body("").unwrap();
            redirected(&"http://cache.example/".parse().unwrap(), &response.into()).is_ok()
        };
        let places = ["http://169.254.0.1/", "http://[fe80::1]/", "http://[::ffff:169.254.0.1]/"];
        assert!(follows("http://other.example/") && !places.into_iter().any(follows));
    }
}
