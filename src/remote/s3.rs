//! S3 and its compatibles, in bazel-remote's uncompressed layout.
//!
//! `object_store` builds, signs and parses the requests. They travel over our own [`Wire`], which
//! notices stalls, and which judges errors before their text, that may quote a secret, is kept.

use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use futures_util::{StreamExt, TryStreamExt, stream};
use http_body_util::BodyExt;
use object_store::aws::{AmazonS3, AmazonS3Builder};
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse,
    HttpResponseBody, HttpService,
};
use object_store::multipart::MultipartStore;
use object_store::path::Path;
use object_store::{ClientOptions, MultipartId, ObjectStoreExt, RetryConfig};
use parking_lot::Mutex;
use reqwest::{Method, StatusCode};

use super::backend::{Attempt, Backend, Download, Failure, Key};
use super::runtime::within;
use super::upload::Source;
use super::wire::{self, Wire};

/// Larger objects go up in parts of this size.
const PART: u64 = 8 << 20;
const MOST_PARTS: u64 = 10_000;
const PARTS_IN_FLIGHT: usize = 3;
const ABORT_WITHIN: Duration = Duration::from_secs(3);
/// How long a bucket is taken to exist after it was last seen.
const BUCKET_TRUSTED: Duration = Duration::from_secs(5);

const ACCESS: &str = "check the credentials and this machine's clock, and allow s3:GetObject, \
    s3:PutObject and s3:ListBucket (without the last, S3 answers 403 for a missing key)";
const REGION: &str = "check AWS_REGION and AWS_ENDPOINT_URL";

pub(super) struct S3 {
    store: AmazonS3,
    prefix: String,
    bucket_seen: Mutex<Option<Instant>>,
}

impl S3 {
    pub fn new(settings: AmazonS3Builder, bucket: &str, prefix: &str) -> Attempt<Self> {
        let store = settings
            .with_bucket_name(bucket)
            .with_http_connector(Transport::default())
            .with_retry(RetryConfig { max_retries: 0, ..RetryConfig::default() })
            .build()
            .map_err(|_| Failure::Unusable("an AWS_* variable is malformed; check them".into()))?;
        Ok(Self { store, prefix: prefix.to_owned(), bucket_seen: Mutex::default() })
    }

    /// The path of `key`, once credentials are at hand: a 404 on the way to them is not a miss.
    async fn prepare(&self, key: Key) -> Attempt<Path> {
        self.store.credentials().get_credential().await.map_err(|error| {
            let cause = failure(error);
            Failure::Transient(format!(
                "cannot obtain credentials for this machine's role: {cause}"
            ))
        })?;
        Path::parse(format!("{}/{}", self.prefix, key.sharded()))
            .map_err(|_| Failure::Unusable("the prefix is malformed; check the address".into()))
    }

    async fn put_parts(&self, path: &Path, id: &MultipartId, source: Source<'_>) -> Attempt<()> {
        let pieces = source.pieces(PART.max(source.size().div_ceil(MOST_PARTS))).enumerate();
        let uploads = pieces.map(|(index, piece)| async move {
            self.store.put_part(path, id, index, piece?.into()).await.map_err(failure)
        });
        let parts = stream::iter(uploads).buffered(PARTS_IN_FLIGHT).boxed().try_collect().await?;
        self.store.complete_multipart(path, id, parts).await.map(drop).map_err(failure)
    }
}

#[async_trait]
impl Backend for S3 {
    async fn size(&self, key: Key) -> Attempt<Option<u64>> {
        let found = found(self.store.head(&self.prepare(key).await?).await)?;
        let trusted = self.bucket_seen.lock().is_some_and(|at| at.elapsed() < BUCKET_TRUSTED);
        if found.is_some() || trusted {
            return Ok(found.map(|meta| meta.size));
        }
        // Only the body of a 404 tells a missing key from a missing bucket, and HEAD has none.
        Ok(self.get(key).await?.and_then(|download| download.announced))
    }

    async fn get(&self, key: Key) -> Attempt<Option<Download>> {
        let found = found(self.store.get(&self.prepare(key).await?).await);
        *self.bucket_seen.lock() = found.is_ok().then(Instant::now);
        Ok(found?.map(|result| Download {
            announced: Some(result.meta.size),
            chunks: result.into_stream().map_err(failure).boxed(),
        }))
    }

    async fn put(&self, key: Key, source: Source<'_>) -> Attempt<()> {
        let path = self.prepare(key).await?;
        if source.size() <= PART {
            let bytes = source.read(0, source.size() as usize)?;
            return self.store.put(&path, bytes.into()).await.map(drop).map_err(failure);
        }
        let id = self.store.create_multipart(&path).await.map_err(failure)?;
        let outcome = self.put_parts(&path, &id, source).await;
        if outcome.is_err() {
            let abort = async { self.store.abort_multipart(&path, &id).await.map_err(failure) };
            if let Err(cause) = within(ABORT_WITHIN, abort).await {
                log::warn!("the parts of a failed upload of {key} stay in the bucket: {cause}");
            }
        }
        outcome
    }
}

fn found<T>(outcome: object_store::Result<T>) -> Attempt<Option<T>> {
    match outcome {
        Err(object_store::Error::NotFound { .. }) => Ok(None),
        outcome => outcome.map(Some).map_err(failure),
    }
}

/// Recovers the verdict of [`Transport`] from the client's error.
fn failure(error: object_store::Error) -> Failure {
    let verdict = wire::causes(&error).find_map(|cause| cause.downcast_ref::<Failure>());
    verdict.cloned().unwrap_or_else(|| Failure::Transient("no valid answer".into()))
}

/// Judges an error answer, or returns `None` for a miss. S3 answers 400 to much that is no fault
/// of the upload, so the code in the body comes first.
fn judge(method: &Method, status: StatusCode, body: &str) -> Option<Failure> {
    let code = body.split_once("<Code>").and_then(|(_, rest)| rest.split_once("</Code>"));
    let code = code.map_or("", |(code, _)| code);
    let answer = format!("the server answered {status} ({code})");
    Some(match code {
        "NoSuchBucket" | "InvalidBucketName" => {
            Failure::Unusable("the bucket does not exist; create it or check the address".into())
        }
        "ExpiredToken"
        | "InvalidToken"
        | "InvalidTokenId"
        | "TokenRefreshRequired"
        | "InvalidAccessKeyId"
        | "SignatureDoesNotMatch" => {
            Failure::Denied(format!("{answer}; correct or renew the AWS_* credentials"))
        }
        "AuthorizationHeaderMalformed" | "IllegalLocationConstraintException" | "InvalidRegion" => {
            Failure::Unusable(format!("{answer}; {REGION}"))
        }
        "RequestTimeout"
        | "IncompleteBody"
        | "BadDigest"
        | "XAmzContentSHA256Mismatch"
        | "NoSuchUpload"
        | "InvalidPart" => Failure::Transient(answer),
        _ if status.is_redirection() => {
            Failure::Unusable(format!("the server answered {status}; {REGION}"))
        }
        _ if status == StatusCode::NOT_FOUND && method.is_safe() => return None,
        _ if status == StatusCode::BAD_REQUEST && method.is_safe() => Failure::Denied(format!(
            "the server answered {status}; {REGION}, and that the credentials have not expired"
        )),
        _ => wire::judge(method, status, ACCESS),
    })
}

#[derive(Clone, Debug, Default)]
struct Transport(Arc<Wire>);

impl Transport {
    async fn exchange(&self, request: HttpRequest) -> Attempt<HttpResponse> {
        let unsendable = || Failure::Unusable(format!("cannot form a request; {REGION}"));
        let (head, payload) = request.into_parts();
        let payload = payload.collect().await.map_err(|_| unsendable())?.to_bytes();
        let url = head.uri.to_string().parse().map_err(|_| unsendable())?;
        let mut request = reqwest::Request::new(head.method.clone(), url);
        *request.headers_mut() = head.headers;
        let source = (!head.method.is_safe()).then_some(Source::Bytes(&payload));

        let mut response = self.0.send(request, source).await?;
        let (status, headers) = (response.status(), std::mem::take(response.headers_mut()));
        let body = if !status.is_success() {
            match judge(&head.method, status, &wire::complaint(&mut response).await) {
                Some(failure) => return Err(failure),
                None => String::new().into(),
            }
        } else if head.method == Method::GET {
            let body = reqwest::Body::from(response);
            HttpResponseBody::new(body.map_err(|error| carry(wire::broken(error))))
        } else {
            wire::note(&mut response).await?.into()
        };
        let mut response = HttpResponse::new(body);
        (*response.status_mut(), *response.headers_mut()) = (status, headers);
        Ok(response)
    }
}

fn carry(failure: Failure) -> HttpError {
    HttpError::new(HttpErrorKind::Unknown, failure)
}

#[async_trait]
impl HttpService for Transport {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        self.exchange(request).await.map_err(carry)
    }
}

impl HttpConnector for Transport {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(self.clone()))
    }
}
