//! S3 and Azure Blob Storage, in bazel-remote's uncompressed layout.
//!
//! `object_store` builds, signs and parses the requests, and [`Transport`] carries them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use futures_util::{StreamExt, TryStreamExt, stream};
use object_store::multipart::MultipartStore;
use object_store::path::Path;
use object_store::{
    CredentialProvider, GetOptions, GetRange, MultipartId, ObjectStore, ObjectStoreExt, PutPayload,
    RetryConfig,
};
use parking_lot::Mutex;

use super::aws_profile;
use super::backend::{Attempt, Backend, Download, Failure, Head, Key, Receipt, Span, Stat};
use super::cloud_transport::{Transport, classified, failure};
use super::pace::MAX_PAUSE;
use super::retry::Effort;
use super::runtime::within;
use super::upload::{PART, Source};
use crate::route::Route;

const MAX_PARTS: u64 = 10_000;
const ABORT_WITHIN: Duration = Duration::from_secs(3);
/// How long a bucket is taken to exist after it was last seen.
const BUCKET_TRUSTED: Duration = Duration::from_secs(5);

pub(super) struct Cloud<S, C> {
    store: S,
    /// The same, set up to copy an object onto itself.
    copier: S,
    credentials: Arc<dyn CredentialProvider<Credential = C>>,
    transport: Transport,
    prefix: String,
    bucket_seen: Mutex<Option<Instant>>,
}

/// Retries are ours to make.
pub(super) fn no_retries() -> RetryConfig {
    RetryConfig { max_retries: 0, ..RetryConfig::default() }
}

impl<S: ObjectStore + MultipartStore, C> Cloud<S, C> {
    pub fn new(
        credentials: Arc<dyn CredentialProvider<Credential = C>>,
        [store, copier]: [S; 2],
        transport: Transport,
        prefix: &str,
    ) -> Self {
        Self {
            store,
            copier,
            credentials,
            transport,
            prefix: prefix.into(),
            bucket_seen: Mutex::default(),
        }
    }

    /// The path of `key`, once credentials are at hand: a 404 on the way to them is not a miss.
    async fn prepare(&self, key: Key<'_>) -> Attempt<Path> {
        self.credentials.get_credential().await.map_err(|error| match error {
            object_store::Error::Generic { store: aws_profile::ORIGIN, .. } => failure(error),
            _ => Failure::Transient(format!(
                "cannot obtain credentials for this machine's role: {}",
                failure(error)
            )),
        })?;
        Path::parse(format!("{}/{}", self.prefix, key.sharded()))
            .map_err(|_| Failure::Unusable("the prefix is malformed; check the address".into()))
    }

    async fn put_parts(
        &self,
        path: &Path,
        id: &MultipartId,
        source: Source<'_>,
        width: usize,
    ) -> Attempt<()> {
        let pieces = source.pieces(PART.max(source.size().div_ceil(MAX_PARTS))).enumerate();
        let uploads = pieces.map(|(index, piece)| async move {
            let piece = PutPayload::from(piece?);
            persist(|| self.store.put_part(path, id, index, piece.clone())).await
        });
        let parts: Vec<_> = stream::iter(uploads).buffered(width).boxed().try_collect().await?;
        persist(|| self.store.complete_multipart(path, id, parts.clone())).await.map(drop)
    }
}

/// Tries one step of a multipart upload again, so that its fault does not cost the other steps.
async fn persist<T, F: Future<Output = object_store::Result<T>>>(
    step: impl Fn() -> F,
) -> Attempt<T> {
    for &pause in Effort::Full.pauses() {
        let asked = match step().await.map_err(failure) {
            Err(Failure::Transient(_)) => None,
            Err(Failure::Throttled(_, asked)) => asked,
            outcome => return outcome,
        };
        tokio::time::sleep(asked.unwrap_or(Duration::from_millis(pause)).min(MAX_PAUSE)).await;
    }
    step().await.map_err(failure)
}

#[async_trait]
impl<S: ObjectStore + MultipartStore, C> Backend for Cloud<S, C> {
    /// The cause of a refusal is in its body, and HEAD has none. So is the difference between a
    /// missing key and a missing bucket.
    async fn head(&self, key: Key<'_>, _: Route) -> Attempt<Head> {
        let found = found(self.store.head(&self.prepare(key).await?).await);
        let has_bucket = self.bucket_seen.lock().is_some_and(|at| at.elapsed() < BUCKET_TRUSTED);
        match found {
            Ok(Some(meta)) if meta.size > 0 => {
                Ok(Head::Found(Stat { size: meta.size, modified: Some(meta.last_modified.into()) }))
            }
            Ok(None) if has_bucket => Ok(Head::Absent),
            Ok(_) | Err(Failure::Denied(_) | Failure::Unusable(_)) => Ok(Head::Unsure),
            Err(failure) => Err(failure),
        }
    }

    async fn get(
        &self,
        key: Key<'_>,
        span: Option<Span>,
        route: Route,
    ) -> Attempt<Option<Download>> {
        let range = span.map(|Span { start, end }| {
            end.map_or(GetRange::Offset(start), |end| GetRange::Bounded(start..end))
        });
        let options = GetOptions { range, ..GetOptions::default() };
        let got = self.store.get_opts(&self.prepare(key).await?, options).await;
        // The client takes the whole object, in place of a range, for an error.
        if span.is_some() && got.as_ref().is_err_and(|error| classified(error).is_none()) {
            return self.get(key, None, route).await;
        }
        let found = found(got);
        *self.bucket_seen.lock() = found.is_ok().then(Instant::now);
        Ok(found?.map(|result| Download {
            size: Some(result.meta.size),
            start: span.map(|_| result.range.start),
            takes_ranges: true,
            chunks: result.into_stream().map_err(failure).boxed(),
        }))
    }

    /// The client insists on an `ETag` in the answer, which is the receipt.
    async fn put(
        &self,
        key: Key<'_>,
        source: Source<'_>,
        width: usize,
        _: Route,
    ) -> Attempt<Receipt> {
        let path = self.prepare(key).await?;
        if source.size() <= PART {
            let bytes = source.read(0, source.size() as usize)?;
            return self
                .store
                .put(&path, bytes.into())
                .await
                .map(|_| Receipt::Stored)
                .map_err(failure);
        }
        let id = self.store.create_multipart(&path).await.map_err(failure)?;
        let outcome = self.put_parts(&path, &id, source, width).await;
        // On Azure, another host's commit of the same object discards this one's blocks.
        if outcome.as_ref().is_err_and(|failure| failure.to_string().contains("InvalidBlockList"))
            && matches!(key, Key::Object(_))
            && let Ok(found) = self.store.head(&path).await
            && found.size == source.size()
        {
            return Ok(Receipt::Stored);
        }
        if outcome.is_err() {
            let abort = async { self.store.abort_multipart(&path, &id).await.map_err(failure) };
            if let Err(cause) = within(ABORT_WITHIN, abort).await {
                log::warn!("the parts of a failed upload of {key} stay in the bucket: {cause}");
            }
        }
        outcome.map(|()| Receipt::Stored)
    }

    async fn renew(&self, key: Key<'_>) -> bool {
        let Ok(path) = self.prepare(key).await else { return false };
        self.copier
            .copy(&path, &path)
            .await
            .map_err(|error| log::debug!("cannot copy {key}: {}", failure(error)))
            .is_ok()
    }

    fn has_seen_page(&self) -> bool {
        self.transport.wire().has_seen_page()
    }
}

fn found<T>(outcome: object_store::Result<T>) -> Attempt<Option<T>> {
    match outcome {
        Err(object_store::Error::NotFound { .. }) => Ok(None),
        outcome => outcome.map(Some).map_err(failure),
    }
}
