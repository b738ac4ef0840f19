//! `ContentAddressableStorage`: many blobs in one call.

use bazel_remote_apis::google::rpc;
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use prost::Message;
use prost::encoding;
use tonic::Status;

use super::wire::{self, Inbox, MAX_MESSAGE, Messages, decode, one};
use super::{ZSTD, api, blob_of, check_function, fields, missing};
use crate::cache::Caller;
use crate::digest::Blob;
use crate::error::{ErrorKind, Result, err};
use crate::files::Sink;
use crate::parallel;
use crate::server::target::BAZEL;
use crate::server::{Visit, memory};
use crate::store::{Origin, Traffic};

const MAX_ENTRIES: usize = 100_000;
/// The memory that an entry and its answer take beside the blob.
const PER_ENTRY: usize = 512;
const MAX_PAGE: u64 = 1 << 20;

/// The request, and what keeps its memory reserved. Work that outlasts a cancelled call must keep that too.
async fn receive<M: Message + Default>(mut inbox: Inbox) -> Result<(M, Bytes), Status> {
    let bytes = inbox.large().await?;
    if fields(&bytes, &[2]).nth(MAX_ENTRIES).is_some() {
        return Err(Status::invalid_argument("the batch is over the limit of 100,000 blobs"));
    }
    Ok((decode(bytes.clone())?, bytes))
}

fn total<'a>(digests: impl Iterator<Item = &'a api::Digest>) -> Result<usize, Status> {
    let total = digests.fold(0, |sum: u64, it| sum.saturating_add(it.size_bytes.max(0) as u64));
    let total = usize::try_from(total).ok().filter(|&it| it <= MAX_MESSAGE);
    total.ok_or_else(|| {
        Status::invalid_argument("the batch is over the limit of 16 MiB; use ByteStream")
    })
}

fn status_of<T>(outcome: &Result<T, Status>) -> Option<rpc::Status> {
    let failed = |it: &Status| rpc::Status {
        code: it.code().into(),
        message: it.message().into(),
        details: Vec::new(),
    };
    Some(outcome.as_ref().err().map(failed).unwrap_or_default())
}

impl Visit {
    pub(super) async fn find_missing(&self, inbox: Inbox) -> Result<Messages, Status> {
        let (request, memory) = receive::<api::FindMissingBlobsRequest>(inbox).await?;
        check_function(request.digest_function)?;
        let mut missing_blob_digests = request.blob_digests;
        let blobs = missing_blob_digests
            .iter()
            .map(|it| blob_of(Some(it)))
            .collect::<Result<Vec<_>, _>>()?;
        let mut found =
            self.block(move |visit| (visit.find_all(&blobs), memory).0).await?.into_iter();
        missing_blob_digests.retain(|_| found.next() != Some(true));
        Ok(one(api::FindMissingBlobsResponse { missing_blob_digests }))
    }

    /// Whether each is here or on the remote. Those that are count as used.
    pub(super) fn find_all(&self, blobs: &[Blob]) -> Result<Vec<bool>> {
        let digests = Vec::from_iter(blobs.iter().map(|it| it.digest));
        let sizes = self.cache.renew(
            self.policy().briefly(),
            &digests,
            self.invocation.as_deref(),
            false,
        )?;
        Ok(blobs.iter().zip(sizes).map(|(blob, size)| size == Some(blob.size)).collect())
    }

    pub(super) async fn read_batch(&self, inbox: Inbox) -> Result<Messages, Status> {
        let (request, _) = receive::<api::BatchReadBlobsRequest>(inbox).await?;
        check_function(request.digest_function)?;
        let memory =
            wire::reserve(2 * total(request.digests.iter())? + PER_ENTRY * request.digests.len())
                .await?;
        let compressor = if request.acceptable_compressors.contains(&ZSTD) { ZSTD } else { 0 };
        let read = move |visit: &Self| {
            let blobs = Vec::from_iter(request.digests.iter().map(|it| blob_of(Some(it))));
            let mut found = visit
                .cache
                .read_many(
                    visit.policy().briefly(),
                    &Vec::from_iter(blobs.iter().flatten().copied()),
                )?
                .into_iter();
            let mut zstd =
                (compressor == ZSTD).then(|| zstd::bulk::Compressor::new(1).ok()).flatten();
            let answer = |(digest, blob): (api::Digest, Result<Blob, Status>)| {
                let read = blob.and_then(|blob| {
                    let bytes = found.next().flatten().ok_or_else(missing)?;
                    visit.cache.store.count_traffic(BAZEL, Traffic::Read(blob.size));
                    Ok(bytes)
                });
                let (status, plain) = (status_of(&read), read.unwrap_or_default());
                let packed = zstd
                    .as_mut()
                    .and_then(|it| it.compress(&plain).ok())
                    .filter(|it| it.len() < plain.len());
                let (compressor, data) = packed.map_or((0, plain), |packed| (ZSTD, packed));
                api::batch_read_blobs_response::Response {
                    digest: Some(digest),
                    data,
                    compressor,
                    status,
                }
            };
            let responses = request.digests.into_iter().zip(blobs).map(answer).collect();
            Ok(memory.carrying(wire::encode(&api::BatchReadBlobsResponse { responses })))
        };
        Ok(stream::iter([Ok(self.block(read).await?)]).boxed())
    }

    pub(super) async fn update_batch(&self, inbox: Inbox) -> Result<Messages, Status> {
        let (api::BatchUpdateBlobsRequest { requests, digest_function, .. }, memory) =
            receive(inbox).await?;
        check_function(digest_function)?;
        total(requests.iter().filter_map(|it| it.digest.as_ref()))?;
        let write = move |visit: &Self| {
            let _memory = memory;
            let (cache, blobs) = (
                &visit.cache,
                Vec::from_iter(requests.iter().map(|it| blob_of(it.digest.as_ref()))),
            );
            cache.hold_for(visit.invocation.as_deref(), blobs.iter().flatten().map(|it| it.digest));
            let import = cache.import(Some(Caller::own()), false)?;
            let add = |request: &api::batch_update_blobs_request::Request, blob: Blob| {
                let unpacked = match request.compressor {
                    0 => None,
                    ZSTD => Some(
                        zstd::bulk::decompress(&request.data, blob.size as usize)
                            .map_err(|it| err!(Mismatch, "it is not zstd of that size: {it}"))?,
                    ),
                    _ => return Err(err!(Invalid, "the only compressor is zstd")),
                };
                let mut bytes = &unpacked.as_ref().unwrap_or(&request.data)[..];
                if bytes.len() as u64 != blob.size {
                    return Err(err!(
                        Mismatch,
                        "it has {} bytes, and its digest says {}",
                        bytes.len(),
                        blob.size
                    ));
                }
                match import.add(&mut bytes, Some(blob.size), Origin::Tool, Some(blob.digest)) {
                    // What is here already needs no space.
                    Err(error)
                        if error.kind() == ErrorKind::Full
                            && cache.store.object_size(blob.digest)? == Some(blob.size)
                            && import.reuse(blob.digest, Origin::Tool)? =>
                    {
                        Ok(blob)
                    }
                    added => added,
                }
            };
            let added = parallel::map(
                parallel::cores().min(1 + blobs.len() / 32),
                requests.iter().zip(blobs),
                |(request, blob)| Ok(blob.and_then(|blob| Ok(add(request, blob)?))),
            )?;
            let committed = import.commit().map_err(Status::from);
            let answer = |(request, added): (
                api::batch_update_blobs_request::Request,
                Result<Blob, Status>,
            )| {
                let stored = added.and_then(|blob| {
                    committed
                        .clone()
                        .map(|()| cache.store.count_traffic(BAZEL, Traffic::Write(blob.size)))
                });
                api::batch_update_blobs_response::Response {
                    digest: request.digest,
                    status: status_of(&stored),
                }
            };
            Ok(requests.into_iter().zip(added).map(answer).collect())
        };
        Ok(one(api::BatchUpdateBlobsResponse { responses: self.block(write).await? }))
    }

    /// A page's token is the hash of its first directory, since earlier ones may be evicted meanwhile. Each passes through as its bytes.
    pub(super) async fn get_tree(&self, request: api::GetTreeRequest) -> Result<Messages, Status> {
        check_function(request.digest_function)?;
        let root = blob_of(request.root_digest.as_ref())?;
        let turn = memory::take_turn().await;
        let walk = move |visit: &Self| {
            let _turn = turn;
            Ok(visit.cache.walk_directories(visit.policy().briefly(), root.digest)?.directories)
        };
        let found = self.block(walk).await?;
        if found.first() != Some(&root) {
            return Err(missing());
        }
        let token = request.page_token;
        let start = found.iter().position(|it| token.is_empty() || it.digest.to_string() == token);
        let mut end = start.ok_or_else(|| {
            Status::invalid_argument("the page token is not this tree's; start again")
        })?;
        let (most, mut pages) = (
            usize::try_from(request.page_size).ok().filter(|&it| it > 0).unwrap_or(usize::MAX),
            Vec::new(),
        );
        while end < found.len() {
            let mut size = 0;
            let fits = |it: &&Blob| {
                size += it.size + 8;
                size == it.size + 8 || size <= MAX_PAGE
            };
            let page = Vec::from_iter(found[end..].iter().take(most).take_while(fits).copied());
            end += page.len();
            pages.push((page, found.get(end).map(|it| it.digest.to_string()).unwrap_or_default()));
        }
        let visit = self.clone();
        let send = move |(page, token): (Vec<Blob>, String)| {
            let (visit, size) =
                (visit.clone(), page.iter().map(|it| it.size as usize).sum::<usize>());
            async move {
                let (memory, mut message) = (wire::reserve(2 * size).await?, Vec::new());
                for directory in visit
                    .block(move |visit| visit.cache.read_many(visit.policy().briefly(), &page))
                    .await?
                    .iter()
                    .flatten()
                {
                    <()>::decode(&directory[..]).map_err(|_| {
                        Status::invalid_argument("the tree has a blob that is no directory")
                    })?;
                    encoding::bytes::encode(1, directory, &mut message);
                }
                encoding::string::encode(2, &token, &mut message);
                Ok(memory.carrying([wire::head(message.len()), message].concat()))
            }
        };
        Ok(stream::iter(pages).then(send).boxed())
    }
}
