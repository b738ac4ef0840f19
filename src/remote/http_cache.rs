//! Bazel's HTTP cache protocol: GET, HEAD and PUT on `cas/<hex>` and `ac/<hex>`.

use async_trait::async_trait;
use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::{StreamExt, TryStreamExt};
use reqwest::header::{AUTHORIZATION, CONTENT_LENGTH, HeaderValue, LOCATION};
use reqwest::{Method, Request, Response, StatusCode};
use url::Url;

use super::backend::{Attempt, Backend, Download, Environment, Failure, Key, TOKEN};
use super::upload::Source;
use super::wire::{self, Wire};
use crate::address::Login;

const ACCESS: &str = "check the user and password in the remote's URL, or DIGESTFS_TOKEN";
const MOST_REDIRECTS: usize = 5;
/// How bazel-remote words the 500 with which it rejects bytes that do not match their key.
const MISMATCHES: [&str; 2] = ["sums don't match", "expected hash"];

pub(super) struct HttpCache {
    wire: Wire,
    base: Url,
    authorization: Option<HeaderValue>,
}

impl HttpCache {
    pub fn new(base: &Url, login: Option<&Login>, environment: &Environment) -> Attempt<Self> {
        let basic = login.map(|Login { user, password }| {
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
        Ok(Self { wire: Wire::default(), base: base.clone(), authorization })
    }

    /// Follows redirects here rather than in the client, which cannot send a streamed body twice
    /// and turns a PUT into a GET after a 303.
    async fn send(
        &self,
        method: Method,
        key: Key,
        source: Option<Source<'_>>,
    ) -> Attempt<Response> {
        let mut url = self.base.clone();
        url.set_path(&format!("{}/{key}", self.base.path().trim_end_matches('/')));
        for _ in 0..=MOST_REDIRECTS {
            let mut request = Request::new(method.clone(), url.clone());
            if let Some(value) = &self.authorization
                && url.origin() == self.base.origin()
            {
                request.headers_mut().insert(AUTHORIZATION, value.clone());
            }
            let response = self.wire.send(request, source).await?;
            match (response.status().as_u16(), source) {
                (307 | 308, _) | (301..=303, None) => url = redirected(&url, &response)?,
                _ => return Ok(response),
            }
        }
        Err(Failure::Unusable("too many redirects; check the remote's address".into()))
    }

    async fn read(&self, method: Method, key: Key) -> Attempt<Option<Response>> {
        let mut response = self.send(method.clone(), key, None).await?;
        match response.status() {
            StatusCode::OK => Ok(Some(response)),
            StatusCode::NOT_FOUND | StatusCode::GONE => {
                wire::complaint(&mut response).await;
                Ok(None)
            }
            status => Err(wire::judge(&method, status, ACCESS)),
        }
    }
}

fn redirected(from: &Url, response: &Response) -> Attempt<Url> {
    let location = response.headers().get(LOCATION).and_then(|value| value.to_str().ok());
    location
        .and_then(|location| from.join(location).ok())
        .filter(|to| to.scheme() == "https" || to.scheme() == from.scheme())
        .ok_or_else(|| {
            Failure::Unusable("a redirect is malformed or leaves TLS; check the server".into())
        })
}

#[async_trait]
impl Backend for HttpCache {
    async fn size(&self, key: Key) -> Attempt<Option<u64>> {
        let Some(response) = self.read(Method::HEAD, key).await? else { return Ok(None) };
        let length = response.headers().get(CONTENT_LENGTH);
        if let Some(size) = length.and_then(|value| value.to_str().ok()?.parse().ok()) {
            return Ok(Some(size));
        }
        // HTTP lets a server leave the length out of its answer to HEAD.
        let Some(Download { announced, chunks }) = self.get(key).await? else { return Ok(None) };
        if announced.is_some() {
            return Ok(announced);
        }
        chunks.try_fold(0, async |size, chunk| Ok(size + chunk.len() as u64)).await.map(Some)
    }

    async fn get(&self, key: Key) -> Attempt<Option<Download>> {
        Ok(self.read(Method::GET, key).await?.map(|response| Download {
            announced: response.content_length(),
            chunks: response.bytes_stream().map_err(wire::broken).boxed(),
        }))
    }

    async fn put(&self, key: Key, source: Source<'_>) -> Attempt<()> {
        let mut response = self.send(Method::PUT, key, Some(source)).await?;
        let complaint = wire::complaint(&mut response).await;
        match response.status().as_u16() {
            200..=202 | 204 => Ok(()),
            500 if MISMATCHES.iter().any(|words| complaint.contains(words)) => {
                Err(Failure::Refused("the server says that the bytes do not match the key".into()))
            }
            _ => Err(wire::judge(&Method::PUT, response.status(), ACCESS)),
        }
    }
}
