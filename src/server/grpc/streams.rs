//! `ByteStream`: one blob of any size, plain or with zstd.

use std::io::{self, Write};

use bazel_remote_apis::google::bytestream as api;
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use prost::encoding::{WireType, encode_key, encode_varint};
use tonic::Status;
use zstd::stream::raw::{self, Operation};

use super::wire::{self, Inbox, MAX_MESSAGE, MAX_NAME, Messages, one};
use super::{blob_of, missing};
use crate::cache::{Caller, Writer};
use crate::digest::Blob;
use crate::error::{Result, err};
use crate::files::Sink;
use crate::server::target::{BAZEL, Item};
use crate::server::{Visit, memory};
use crate::store::{Origin, Traffic};
use crate::units::count;

/// The fields of a `WriteRequest`. A `ReadResponse` has only the last.
const NAME: u64 = 1;
const OFFSET: u64 = 2;
const FINISH: u64 = 3;
const DATA: u64 = 10;
/// So much of an upload is collected for each write to the disk.
const PENDING: usize = 128 << 10;
/// Of zstd.
const MAX_BLOCK: usize = 128 << 10;
/// The window of zstd's level 19.
const MAX_WINDOW_LOG: u32 = 23;
/// What a stream of zstd takes at the usual levels.
const ZSTD_MEMORY: u64 = 2 << 20;

/// The blob of `[INSTANCE/][uploads/UUID/]blobs/HASH/SIZE[/…]`, and whether `compressed-blobs/zstd` stands for `blobs`.
fn parse_name(name: &str) -> Result<(Blob, bool), Status> {
    let parts = Vec::from_iter(
        name.split('/').skip_while(|it| !matches!(*it, "blobs" | "compressed-blobs")).take(4),
    );
    let (["blobs", hash, size, ..] | ["compressed-blobs", "zstd", hash, size]) = parts[..] else {
        return Err(Status::invalid_argument(
            "a resource's name has blobs/HASH/SIZE or compressed-blobs/zstd/HASH/SIZE",
        ));
    };
    let digest =
        size.parse().ok().map(|size_bytes| super::api::Digest { hash: hash.into(), size_bytes });
    Ok((blob_of(digest.as_ref())?, parts[0] != "blobs"))
}

fn broken(cause: io::Error) -> Status {
    Status::unavailable(cause.to_string())
}

/// A frame of zstd that compresses nothing, and so takes no memory.
fn stored(pieces: Messages) -> Messages {
    const START: &[u8] = b"\x28\xb5\x2f\xfd\x00\x38";
    const END: &[u8] = b"\x01\x00\x00";
    let block = |bytes: &[u8]| [&(bytes.len() << 3).to_le_bytes()[..3], bytes].concat();
    let blocks = pieces
        .map_ok(move |piece| Vec::from_iter(piece.chunks(MAX_BLOCK).map(block)).concat().into());
    stream::iter([Ok(START.into())]).chain(blocks).chain(stream::iter([Ok(END.into())])).boxed()
}

/// Makes one frame of all `pieces`, since not every client reads on past the first.
fn compressed(pieces: Messages, size: u64) -> Result<Messages, Status> {
    let Some(memory) = memory::try_reserve((4 * size).min(ZSTD_MEMORY) as usize) else {
        return Ok(stored(pieces));
    };
    let mut zstd = zstd::Encoder::new(Vec::new(), 1).map_err(broken)?;
    zstd.set_pledged_src_size(Some(size)).map_err(broken)?;
    let next = |state: Option<(Messages, zstd::Encoder<'static, Vec<u8>>, _)>| async {
        let Some((mut pieces, mut zstd, memory)) = state else { return Ok(None) };
        let Some(piece) = pieces.try_next().await? else {
            return Ok(Some((zstd.finish().map_err(broken)?.into(), None)));
        };
        let packed =
            tokio::task::spawn_blocking(move || zstd.write_all(&piece).map(|()| zstd)).await;
        let mut zstd = packed.map_err(io::Error::from).flatten().map_err(broken)?;
        Ok(Some((std::mem::take(zstd.get_mut()).into(), Some((pieces, zstd, memory)))))
    };
    Ok(stream::try_unfold(Some((pieces, zstd, memory)), next).boxed())
}

/// Unpacks what `spool` and then `rest` have, up to one piece beyond `size`.
fn unpack(visit: &Visit, mut spool: Writer, rest: &[u8], size: u64) -> Result<Writer> {
    let malformed = |cause| err!(Mismatch, "it is not zstd with a window of up to 8 MiB: {cause}");
    let mut decoder = raw::Decoder::new().map_err(malformed)?;
    decoder.set_parameter(raw::DParameter::WindowLogMax(MAX_WINDOW_LOG)).map_err(malformed)?;
    let (mut writer, mut output, mut is_whole) = (visit.writer(), vec![0; MAX_BLOCK], false);
    let spooled = (0..spool.size()).step_by(PENDING).map(|offset| spool.read(offset, PENDING));
    for input in spooled.chain([Ok(rest.into())]) {
        let (input, mut taken, mut is_full) = (input?, 0, false);
        while (taken < input.len() || is_full) && writer.size() <= size {
            let step = decoder.run_on_buffers(&input[taken..], &mut output).map_err(malformed)?;
            is_whole = step.remaining == 0;
            (taken, is_full) =
                (taken + step.bytes_read, step.bytes_written == MAX_BLOCK && !is_whole);
            writer.append(&output[..step.bytes_written])?;
        }
    }
    match is_whole || writer.size() > size {
        true => Ok(writer),
        false => Err(malformed(io::ErrorKind::UnexpectedEof.into())),
    }
}

/// The bytes in a stream of `WriteRequest`s.
#[derive(Default)]
struct Chunks {
    name: Vec<u8>,
    received: u64,
    /// Of the current message: where it says that it starts, where it does, and how much of its data is unread.
    offset: u64,
    start: u64,
    unread: usize,
    is_last: bool,
}

impl Chunks {
    /// `None` after the last.
    async fn next(&mut self, inbox: &mut Inbox) -> Result<Option<Bytes>, Status> {
        while self.unread == 0 {
            if inbox.left > 0 {
                self.read_field(inbox).await?;
            } else if self.offset != self.start {
                return Err(Status::invalid_argument(format!(
                    "the offset is {}, and {} bytes have come",
                    self.offset as i64, self.start
                )));
            } else if self.is_last {
                return Ok(None);
            } else if inbox.begin(MAX_MESSAGE).await? {
                (self.offset, self.start) = (0, self.received);
            } else {
                return Err(Status::invalid_argument(
                    "the stream has ended without finish_write, and no upload is resumed",
                ));
            }
        }
        let piece = inbox.piece(self.unread).await?;
        (self.unread, self.received) =
            (self.unread - piece.len(), self.received + piece.len() as u64);
        Ok(Some(piece))
    }

    async fn read_field(&mut self, inbox: &mut Inbox) -> Result<(), Status> {
        let (key, value) = (inbox.varint().await?, inbox.varint().await?);
        match (key >> 3, WireType::try_from(key & 7)) {
            (OFFSET, Ok(WireType::Varint)) => self.offset = value,
            (FINISH, Ok(WireType::Varint)) => self.is_last = value != 0,
            (_, Ok(WireType::Varint)) => {}
            (DATA, Ok(WireType::LengthDelimited)) => {
                self.unread = value.min(MAX_MESSAGE as u64 + 1) as usize
            }
            (number, Ok(WireType::LengthDelimited)) if value <= MAX_NAME as u64 => {
                match inbox.take(value as usize).await? {
                    name if number != NAME || name.is_empty() || name == self.name => {}
                    name if self.name.is_empty() => self.name = name,
                    _ => {
                        return Err(Status::invalid_argument(
                            "the resource's name changes within the stream",
                        ));
                    }
                }
            }
            _ => {
                return Err(Status::invalid_argument(
                    "a message is malformed, or its name is over 4,096 bytes",
                ));
            }
        }
        Ok(())
    }
}

impl Visit {
    pub(super) async fn read_stream(
        &self,
        api::ReadRequest { resource_name, read_offset, read_limit }: api::ReadRequest,
    ) -> Result<Messages, Status> {
        let (blob, is_zstd) = parse_name(&resource_name)?;
        let start = u64::try_from(read_offset).ok().filter(|&it| it <= blob.size);
        let start =
            start.ok_or_else(|| Status::out_of_range("the offset lies outside the blob"))?;
        let end = match u64::try_from(read_limit) {
            Ok(0) => blob.size,
            Ok(limit) if !is_zstd => blob.size.min(start + limit),
            _ => {
                return Err(Status::invalid_argument(
                    "the limit is negative, or is given with zstd",
                ));
            }
        };
        let found = self.look_up(Item::Object(blob.digest), true).await?;
        let (content, _) =
            found.filter(|(content, _)| content.size() == blob.size).ok_or_else(missing)?;
        let pieces = content.pieces(start..end).map_err(broken).boxed();
        let pieces = if is_zstd { compressed(pieces, end - start)? } else { pieces };
        let invocation = self.invocation.clone();
        let frame = move |data: Bytes| {
            let (_stays_active, mut field) = (&invocation, Vec::new());
            encode_key(DATA as u32, WireType::LengthDelimited, &mut field);
            encode_varint(data.len() as u64, &mut field);
            stream::iter([
                Ok([wire::head(field.len() + data.len()), field].concat().into()),
                Ok(data),
            ])
        };
        Ok(pieces
            .try_filter(|data| std::future::ready(!data.is_empty()))
            .map_ok(frame)
            .try_flatten()
            .boxed())
    }

    pub(super) async fn write_stream(&self, mut inbox: Inbox) -> Result<Messages, Status> {
        let mut chunks = Chunks::default();
        let mut next = chunks.next(&mut inbox).await?;
        let (blob, is_zstd) = parse_name(&String::from_utf8_lossy(&chunks.name))?;
        let is_here = move |Self { cache, invocation, .. }: &Self| {
            // It sets no space aside for the size, which would let a false one empty the cache.
            cache.store.check_fits(blob.size)?;
            cache.hold_for(invocation.as_deref(), [blob.digest].into_iter());
            cache.await_removals([blob.digest].into_iter())?;
            if cache.store.object_size(blob.digest)? != Some(blob.size) {
                return Ok(false);
            }
            // That hashes the copy, since this may be the upload that mends it.
            let import = cache.import(Some(Caller::own()), false)?;
            Ok(import.reuse(blob.digest, Origin::Tool)? && import.commit().is_ok())
        };
        if self.block(is_here).await? {
            inbox.drain().await;
            return Ok(one(api::WriteResponse {
                committed_size: if is_zstd { -1 } else { blob.size as i64 },
            }));
        }
        // zstd is unpacked once all has come. A stream that waited for memory would hold up others on its connection.
        let most = if is_zstd { blob.size + blob.size / 16 + 1024 } else { blob.size };
        let too_long = move || {
            err!(Mismatch, "it has more than the {} that its name says", count(blob.size, "byte"))
        };
        let (mut writer, mut pending) = (self.writer(), Vec::new());
        while let Some(piece) = next {
            if chunks.received > most {
                return Err(too_long().into());
            }
            pending.extend_from_slice(&piece);
            drop(piece);
            if pending.len() >= PENDING {
                let bytes = std::mem::take(&mut pending);
                writer = self.block(move |_| writer.append(&bytes).map(|()| writer)).await?;
            }
            next = chunks.next(&mut inbox).await?;
        }
        if is_zstd {
            let (turn, rest) = (memory::take_turn().await, std::mem::take(&mut pending));
            writer =
                self.block(move |visit| (unpack(visit, writer, &rest, blob.size), turn).0).await?;
        }
        let publish = move |visit: &Self| {
            writer.append(&pending)?;
            match writer.size() {
                size if size > blob.size => return Err(too_long()),
                size if size < blob.size => {
                    return Err(err!(
                        Mismatch,
                        "it has {}, and its name says {}",
                        count(size, "byte"),
                        blob.size
                    ));
                }
                _ => {}
            }
            writer
                .publish(Some(blob.digest), Origin::Tool)
                .map(|_| visit.cache.store.count_traffic(BAZEL, Traffic::Write(blob.size)))
        };
        self.block(publish).await?;
        Ok(one(api::WriteResponse { committed_size: chunks.received as i64 }))
    }

    /// An upload is whole or not begun.
    pub(super) async fn query_write(
        &self,
        request: api::QueryWriteStatusRequest,
    ) -> Result<Messages, Status> {
        let (blob, is_zstd) = parse_name(&request.resource_name)?;
        let complete = self.block(move |visit| visit.find_all(&[blob])).await? == [true];
        let size = if is_zstd { -1 } else { blob.size as i64 };
        Ok(one(api::QueryWriteStatusResponse {
            committed_size: if complete { size } else { 0 },
            complete,
        }))
    }
}
