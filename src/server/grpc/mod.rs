//! The cache services of the Remote Execution API. Each call is one or two methods of the cache, as over HTTP.

mod batches;
mod streams;
mod wire;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use bazel_remote_apis::build::bazel::remote::execution::v2 as api;
use bazel_remote_apis::build::bazel::semver::SemVer;
use bytes::Bytes;
use http::request::Parts as Head;
use hyper::body::Incoming;
use prost::Message;
use tonic::Status;

use self::wire::{Inbox, Messages, decode, one};
use super::access::{self, header};
use super::body::Content;
use super::target::Item;
use super::{Reply, Server, Visit};
use crate::cache::Principal;
use crate::digest::{Blob, WireDigest};
use crate::error::{Error, ErrorKind, err};
use crate::names::action_result::{fields, named_blobs};

const PACKAGE: &str = "/build.bazel.remote.execution.v2.";
const METADATA: &str = "build.bazel.remote.execution.v2.requestmetadata-bin";
const SHA256: i32 = api::digest_function::Value::Sha256 as i32;
const ZSTD: i32 = api::compressor::Value::Zstd as i32;
/// Clients refuse a message over 4 MiB, and a batch needs space for its digests too.
const ADVERTISED_BATCH: i64 = 3 << 20;

pub(super) fn is_call(head: &Head) -> bool {
    header(&head.headers, "content-type").is_some_and(|it| it.starts_with("application/grpc"))
}

pub(super) async fn answer(server: &Server, head: Head, body: Incoming) -> Reply {
    let (log, answered) = (server.begin_log(&head), call(server, head, Inbox::new(body)).await);
    let code = answered.as_ref().err().map_or(tonic::Code::Ok, Status::code);
    log.into_iter().for_each(|log| log(&code));
    wire::reply(answered)
}

async fn call(server: &Server, head: Head, mut inbox: Inbox) -> Result<Messages, Status> {
    // buildbox-casd sends no header without TLS.
    let token = match access::token(&head) {
        None => inbox.peek_name().await?.split('/').next().map(Into::into),
        token => token,
    };
    let rights = access::rights(server, token).map_err(|it| Status::unauthenticated(it.cause))?;
    let metadata = header(&head.headers, METADATA)
        .and_then(|it| STANDARD_NO_PAD.decode(it.trim_end_matches('=')).ok());
    let invocation = metadata.and_then(|bytes| {
        let id = fields(&bytes, &[3]).last().filter(|id| !id.is_empty())?;
        server.invocations.enter(&rights.scope, id)
    });
    let (invocation, is_new) = invocation.unzip();
    let principal = Principal::holding(rights.clone(), rights.scope)?;
    let visit = Visit { invocation, ..Visit::new(server, principal, &head) };
    if let Some(invocation) = visit.invocation.clone().filter(|_| is_new == Some(true)) {
        visit
            .block(move |visit| {
                visit.cache.inherit_holds(&invocation);
                Ok(())
            })
            .await?;
    }
    let (may_write, path) = (
        server.check_may_write(&visit.principal).map_err(|it| Status::permission_denied(it.cause)),
        head.uri.path(),
    );
    match path.strip_prefix(PACKAGE).unwrap_or(path) {
        "Capabilities/GetCapabilities" => inbox
            .small::<api::GetCapabilitiesRequest>()
            .await
            .map(|_| one(capabilities(may_write.is_ok()))),
        "ActionCache/GetActionResult" => visit.get_action_result(inbox.small().await?).await,
        "ActionCache/UpdateActionResult" => {
            may_write.map(|()| visit.update_action_result(inbox))?.await
        }
        "ContentAddressableStorage/FindMissingBlobs" => visit.find_missing(inbox).await,
        "ContentAddressableStorage/BatchReadBlobs" => visit.read_batch(inbox).await,
        "ContentAddressableStorage/BatchUpdateBlobs" => {
            may_write.map(|()| visit.update_batch(inbox))?.await
        }
        "ContentAddressableStorage/GetTree" => visit.get_tree(inbox.small().await?).await,
        "/google.bytestream.ByteStream/Read" => visit.read_stream(inbox.small().await?).await,
        "/google.bytestream.ByteStream/Write" => {
            may_write.map(|()| visit.write_stream(inbox))?.await
        }
        "/google.bytestream.ByteStream/QueryWriteStatus" => {
            visit.query_write(inbox.small().await?).await
        }
        _ => Err(Status::unimplemented(
            "this server is only a cache: it executes nothing, fetches no asset, and splits no blob",
        )),
    }
}

fn capabilities(update_enabled: bool) -> api::ServerCapabilities {
    let version = |minor| Some(SemVer { major: 2, minor, ..SemVer::default() });
    let cache = api::CacheCapabilities {
        digest_functions: vec![SHA256],
        action_cache_update_capabilities: Some(api::ActionCacheUpdateCapabilities {
            update_enabled,
        }),
        max_batch_total_size_bytes: ADVERTISED_BATCH,
        symlink_absolute_path_strategy: api::symlink_absolute_path_strategy::Value::Allowed.into(),
        supported_compressors: vec![ZSTD],
        supported_batch_update_compressors: vec![ZSTD],
        ..Default::default()
    };
    api::ServerCapabilities {
        cache_capabilities: Some(cache),
        low_api_version: version(0),
        high_api_version: version(12),
        ..Default::default()
    }
}

fn check_function(function: i32) -> Result<(), Status> {
    matches!(function, 0 | SHA256)
        .then_some(())
        .ok_or_else(|| Status::invalid_argument("the only digest function is SHA-256"))
}

fn blob_of(digest: Option<&api::Digest>) -> Result<Blob, Status> {
    let blob = digest
        .and_then(|it| WireDigest { hash: it.hash.clone(), size_bytes: it.size_bytes }.blob());
    blob.ok_or_else(|| {
        Status::invalid_argument(
            "a digest is 64 lower-case hex digits and a size, which is 0 only for the empty blob",
        )
    })
}

fn missing() -> Status {
    Status::not_found("not in the cache")
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        let code = match error.kind() {
            ErrorKind::Mismatch | ErrorKind::NotATree | ErrorKind::Invalid => {
                tonic::Code::InvalidArgument
            }
            ErrorKind::Missing => tonic::Code::FailedPrecondition,
            ErrorKind::Denied => tonic::Code::PermissionDenied,
            ErrorKind::Full => tonic::Code::ResourceExhausted,
            _ => {
                log::warn!("a call has failed: {error}");
                tonic::Code::Unavailable
            }
        };
        Self::new(code, error.to_string())
    }
}

/// A result passes through as its bytes, so that no field is lost which this build does not know.
impl Visit {
    async fn get_action_result(
        &self,
        request: api::GetActionResultRequest,
    ) -> Result<Messages, Status> {
        check_function(request.digest_function)?;
        let item = Item::Action(blob_of(request.action_digest.as_ref())?.digest);
        let bytes = match self.look_up(item, true).await?.ok_or_else(missing)?.0 {
            Content::Bytes(bytes) => bytes,
            Content::Large(reader) => {
                let memory = wire::reserve(reader.blob.size as usize).await?;
                self.block(move |_| reader.read_all().map(|bytes| memory.carrying(bytes))).await?
            }
            Content::Unread(_) => Bytes::new(),
        };
        // HTTP takes any bytes for a result.
        decode::<()>(bytes.clone()).map_err(|_| missing())?;
        Ok(wire::one_encoded(bytes))
    }

    async fn update_action_result(&self, mut inbox: Inbox) -> Result<Messages, Status> {
        #[derive(Message)]
        struct Request {
            #[prost(message, optional, tag = "2")]
            action: Option<api::Digest>,
            #[prost(bytes = "bytes", optional, tag = "3")]
            result: Option<Bytes>,
            #[prost(int32, tag = "5")]
            function: i32,
        }
        let Request { action, result, function } = decode(inbox.large().await?)?;
        check_function(function)?;
        let item = Item::Action(blob_of(action.as_ref())?.digest);
        let result = result.ok_or_else(|| Status::invalid_argument("the request has no result"))?;
        decode::<()>(result.clone())?;
        let bytes = result.clone();
        let publish = move |visit: &Self| {
            for blob in named_blobs(&bytes) {
                let blob =
                    blob.ok_or_else(|| err!(Mismatch, "the result has a malformed digest"))?;
                if let Some(size) =
                    visit.cache.store.object_size(blob.digest)?.filter(|&it| it != blob.size)
                {
                    return Err(err!(
                        Mismatch,
                        "the size of {} is {size}, not {}",
                        blob.digest,
                        blob.size
                    ));
                }
            }
            visit.publish(&item, "", visit.writer(), &bytes)
        };
        self.block(publish).await?;
        Ok(wire::one_encoded(result))
    }
}
