//! Replies and refusals. Errors become status codes here.

use std::io;

use bytes::Bytes;
use http::header::{CONTENT_TYPE, WWW_AUTHENTICATE};
use http::{HeaderValue, Response, StatusCode};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full};

use crate::error::{Error, ErrorKind};

pub(crate) type Body = UnsyncBoxBody<Bytes, io::Error>;
pub(crate) type Reply = Response<Body>;

pub(crate) fn reply(
    status: StatusCode,
    content_type: &'static str,
    body: impl Into<Bytes>,
) -> Reply {
    let mut reply =
        Response::new(Full::new(body.into()).map_err(|never| match never {}).boxed_unsync());
    *reply.status_mut() = status;
    reply.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    reply
}

pub(super) fn empty(status: StatusCode) -> Reply {
    reply(status, "text/plain", "")
}

pub(super) fn json(text: &'static str) -> Reply {
    reply(StatusCode::OK, "application/json", text)
}

pub(super) struct Refusal {
    pub status: StatusCode,
    pub cause: String,
}

impl Refusal {
    pub fn new(status: StatusCode, cause: impl ToString) -> Self {
        Self { status, cause: cause.to_string() }
    }

    pub fn missing() -> Self {
        Self::new(StatusCode::NOT_FOUND, "not in the cache")
    }

    pub fn into_reply(self) -> Reply {
        let mut reply = line(self.status, self.cause);
        if self.status == StatusCode::UNAUTHORIZED {
            // Nx shows the cause only under exactly this type.
            reply.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("text/plain"));
            // Gradle and others send their password only when they are asked for it.
            reply
                .headers_mut()
                .insert(WWW_AUTHENTICATE, HeaderValue::from_static("Basic realm=\"digestfs\""));
        }
        reply
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        let status = match error.kind() {
            ErrorKind::Mismatch | ErrorKind::Missing | ErrorKind::NotATree => {
                StatusCode::BAD_REQUEST
            }
            ErrorKind::Conflict => StatusCode::CONFLICT,
            ErrorKind::Denied => StatusCode::FORBIDDEN,
            ErrorKind::Full => StatusCode::INSUFFICIENT_STORAGE,
            // No 5xx, which another host would retry, and then take for an outage of this one.
            ErrorKind::Unavailable | ErrorKind::Refused => StatusCode::FAILED_DEPENDENCY,
            _ => StatusCode::SERVICE_UNAVAILABLE,
        };
        if status.is_server_error() {
            log::warn!("a request has failed: {error}");
        }
        Self::new(status, error)
    }
}

/// A reply of one line of text.
pub(crate) fn line(status: StatusCode, text: impl std::fmt::Display) -> Reply {
    reply(status, "text/plain; charset=utf-8", format!("{text}\n"))
}
