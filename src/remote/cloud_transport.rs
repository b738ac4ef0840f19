//! Carrying `object_store`'s requests over our own [`Wire`], which notices stalls, and judging errors
//! before their text, which may quote a secret, is kept.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, Weak};

use async_trait::async_trait;
use base64::prelude::{BASE64_STANDARD, Engine};
use http::request::Parts;
use http_body_util::BodyExt;
use md5::{Digest as _, Md5};
use object_store::aws::{AwsAuthorizer, AwsCredential, AwsCredentialProvider};
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse,
    HttpResponseBody, HttpService,
};
use object_store::{ClientOptions, CredentialProvider};
use reqwest::header::{AUTHORIZATION, HeaderMap, HeaderValue};
use reqwest::{Method, Response, StatusCode};
use url::Url;

use super::backend::{Attempt, Environment, Failure};
use super::upload::Source;
use super::wire::{self, Wire};

/// How one cloud's faults are cured.
#[derive(Debug)]
pub(super) struct Cures {
    pub access: &'static str,
    pub credentials: &'static str,
    pub place: &'static str,
}

#[derive(Clone, Debug)]
pub(super) struct Transport(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    wire: Wire,
    cures: Cures,
    /// Where a container gets its role, and the token for that. The client can only read one from a file.
    role_token: Option<(Url, Option<HeaderValue>)>,
    /// Set once the bucket has asked for them, as one with Object Lock does.
    sends_checksums: AtomicBool,
    /// To sign a request again once it has a checksum.
    credentials: OnceLock<Weak<dyn CredentialProvider<Credential = AwsCredential>>>,
}

impl Transport {
    pub fn new(
        environment: &Environment,
        cures: Cures,
        role_token: Option<(Url, Option<HeaderValue>)>,
    ) -> Self {
        let wire = Wire::new(environment);
        Self(Arc::new(Shared {
            wire,
            cures,
            role_token,
            sends_checksums: false.into(),
            credentials: OnceLock::new(),
        }))
    }

    pub fn wire(&self) -> &Wire {
        &self.0.wire
    }

    async fn send(&self, head: &Parts, payload: &[u8], with_checksum: bool) -> Attempt<Response> {
        let url: Url = head.uri.to_string().parse().map_err(|_| self.unsendable())?;
        let mut headers = head.headers.clone();
        if let Some((_, token)) = self.0.role_token.as_ref().filter(|(place, _)| *place == url) {
            headers.remove(AUTHORIZATION);
            headers.extend(token.clone().map(|token| (AUTHORIZATION, token)));
        }
        if with_checksum && head.method == Method::PUT {
            let checksum = BASE64_STANDARD.encode(Md5::digest(payload));
            headers.insert("content-md5", checksum.try_into().map_err(|_| self.unsendable())?);
            headers = self.sign_again(head, headers, payload).await?;
        }
        let mut request = reqwest::Request::new(head.method.clone(), url);
        *request.headers_mut() = headers;
        self.0.wire.send(request, (!head.method.is_safe()).then_some(Source::Bytes(payload))).await
    }

    pub fn sign_with(&self, credentials: &AwsCredentialProvider) {
        self.0.credentials.get_or_init(|| Arc::downgrade(credentials));
    }

    /// AWS, unlike MinIO, refuses a checksum that the signature does not cover.
    async fn sign_again(
        &self,
        head: &Parts,
        headers: HeaderMap,
        payload: &[u8],
    ) -> Attempt<HeaderMap> {
        // `Credential=KEY/DATE/REGION/s3/aws4_request, ...`
        let scope = wire::header(&head.headers, AUTHORIZATION)
            .and_then(|it| it.split_once("/aws4_request"));
        let mut names = scope.map_or("", |(scope, _)| scope).rsplit('/');
        let provider = self.0.credentials.get().and_then(Weak::upgrade);
        let (Some(service), Some(region), Some(provider)) = (names.next(), names.next(), provider)
        else {
            return Ok(headers);
        };
        let credential = provider.get_credential().await.map_err(failure)?;
        let mut request = HttpRequest::from_parts(head.clone(), payload.to_vec().into());
        *request.headers_mut() = headers;
        AwsAuthorizer::new(&credential, service, region)
            .try_authorize(&mut request, None)
            .map_err(failure)?;
        Ok(request.into_parts().0.headers)
    }

    fn unsendable(&self) -> Failure {
        Failure::Unusable(format!("cannot form a request; {}", self.0.cures.place))
    }

    async fn exchange(&self, request: HttpRequest) -> Attempt<HttpResponse> {
        let (head, payload) = request.into_parts();
        let payload = payload.collect().await.map_err(|_| self.unsendable())?.to_bytes();
        let mut with_checksum = self.0.sends_checksums.load(Ordering::Relaxed);
        let mut response = loop {
            let mut response = self.send(&head, &payload, with_checksum).await?;
            if response.status().is_success() {
                self.0.sends_checksums.fetch_or(with_checksum, Ordering::Relaxed);
                break response;
            }
            let body = wire::complaint(&mut response).await;
            match code_of(&response, &body) {
                "InvalidRequest" | "MissingContentMD5"
                    if head.method == Method::PUT && !with_checksum =>
                {
                    with_checksum = true;
                }
                code => match self.judge(&head.method, &response, code) {
                    Some(failure) => return Err(failure),
                    None => break response,
                },
            }
        };
        let (status, headers) = (response.status(), std::mem::take(response.headers_mut()));
        let body = if !status.is_success() {
            String::new().into()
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

    /// Judges an error answer, or returns `None` for a miss. S3 answers 400 to much that is no fault
    /// of the upload, so the code comes first.
    fn judge(&self, method: &Method, response: &Response, code: &str) -> Option<Failure> {
        let (Cures { access, credentials, place }, status) = (&self.0.cures, response.status());
        let answer = match code {
            "" => format!("the server answered {status}"),
            _ => format!("the server answered {status} ({code})"),
        };
        Some(match code {
            "ContainerNotFound" | "InvalidResourceName" => Failure::Unusable(format!(
                "{answer}: the container does not exist; create it or check the address"
            )),
            "NoSuchBucket" | "InvalidBucketName" => Failure::Unusable(format!(
                "{answer}: the bucket does not exist; create it or check the address"
            )),
            "ExpiredToken"
            | "InvalidToken"
            | "InvalidTokenId"
            | "TokenRefreshRequired"
            | "InvalidAccessKeyId"
            | "SignatureDoesNotMatch"
            | "AuthenticationFailed" => Failure::Denied(format!("{answer}; {credentials}")),
            "RequestExpired" | "RequestTimeTooSkewed" => {
                Failure::Denied(format!("{answer}; set this machine's clock, or {credentials}"))
            }
            "AuthorizationHeaderMalformed"
            | "IllegalLocationConstraintException"
            | "InvalidRegion" => Failure::Unusable(format!("{answer}; {place}")),
            "RequestTimeout"
            | "IncompleteBody"
            | "BadDigest"
            | "XAmzContentSHA256Mismatch"
            | "NoSuchUpload"
            | "InvalidBlockList"
            | "InvalidPart" => Failure::Transient(answer),
            "SlowDown" | "SlowDownRead" | "SlowDownWrite" | "ServerBusy" => {
                Failure::Throttled(answer, wire::retry_after(response.headers()))
            }
            "EntityTooLarge" | "KeyTooLongError" => Failure::Refused(answer),
            _ if status.is_redirection() => Failure::Unusable(format!("{answer}; {place}")),
            _ if status == StatusCode::NOT_FOUND && method.is_safe() => return None,
            _ if status == StatusCode::BAD_REQUEST => {
                Failure::Denied(format!("{answer}; {place}, or {credentials}"))
            }
            _ => wire::judge(method, response, answer, access),
        })
    }
}

/// The cloud's name for an error, or nothing. Only what is spelt like one is ever shown.
fn code_of<'a>(response: &'a Response, body: &'a str) -> &'a str {
    let in_body = || Some(body.split_once("<Code>")?.1.split_once("</Code>")?.0);
    let is_name = |code: &&str| {
        code.len() <= 64
            && code.starts_with(|first: char| first.is_ascii_uppercase())
            && code.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '.')
    };
    let code = wire::header(response.headers(), "x-ms-error-code").or_else(in_body);
    code.filter(is_name).unwrap_or_default()
}

fn carry(failure: Failure) -> HttpError {
    HttpError::new(HttpErrorKind::Unknown, failure)
}

/// The failure as [`Transport`] has classified it, if that is where the client's error comes from.
pub(super) fn classified(error: &object_store::Error) -> Option<&Failure> {
    wire::causes(error).find_map(|cause| cause.downcast_ref())
}

pub(super) fn failure(error: object_store::Error) -> Failure {
    let unclear =
        || Failure::Transient("no valid answer; is a sign-in page or a proxy in the way?".into());
    classified(&error).cloned().unwrap_or_else(unclear)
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

/// Whether the client, which panics otherwise, can put `value` in a header.
pub(super) fn fits_header(value: &str) -> bool {
    !value.is_empty() && value.bytes().all(|byte| byte.is_ascii_graphic())
}

/// As the client reads a flag.
pub(super) fn is_on(value: Option<String>) -> bool {
    value.is_some_and(|value| {
        ["1", "true", "on", "yes", "y"].contains(&&*value.to_ascii_lowercase())
    })
}

pub(super) fn is_endpoint(value: &str) -> bool {
    value.parse::<http::Uri>().is_ok_and(|uri| uri.scheme().is_some())
        && !value.contains(['@', '?', '#'])
        && Url::parse(value).is_ok_and(|url| matches!(url.scheme(), "http" | "https"))
}

pub(super) fn malformed(variable: &str) -> Failure {
    Failure::Unusable(format!("{variable} is malformed; set it again"))
}
