//! gRPC's framing. tonic would keep each stream's whole message in memory, and here a blob's bytes pass through in pieces.

use std::time::Duration;

use bytes::{Buf, Bytes};
use futures_util::stream::{self, BoxStream, StreamExt};
use http::{HeaderMap, StatusCode};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Frame, Incoming};
use prost::Message;
use prost::encoding::decode_varint;
use tonic::Status;

use crate::server::Reply;
use crate::server::memory::{self, Reserved};
use crate::server::timeout::Arriving;

pub(super) const MAX_MESSAGE: usize = 16 << 20;
/// For a message that has no list of digests and no result. Decoded, it may take twelve times as much.
const MAX_SMALL: usize = 1 << 20;
pub(super) const MAX_NAME: usize = 4096;
const HEAD: usize = 5;
/// While a call waits for memory, its unread bytes may hold up others on its connection.
const MEMORY_TIMEOUT: Duration = Duration::from_secs(5);

/// The bytes of a reply's messages, each after its head.
pub(super) type Messages = BoxStream<'static, Result<Bytes, Status>>;

pub(super) fn head(length: usize) -> Vec<u8> {
    [&[0][..], &(length as u32).to_be_bytes()].concat()
}

pub(super) fn encode(message: &impl Message) -> Bytes {
    let mut bytes = head(message.encoded_len());
    bytes.reserve_exact(message.encoded_len());
    let _ = message.encode(&mut bytes);
    bytes.into()
}

pub(super) fn one(message: impl Message) -> Messages {
    stream::iter([Ok(encode(&message))]).boxed()
}

pub(super) fn one_encoded(message: Bytes) -> Messages {
    stream::iter([Ok(head(message.len()).into()), Ok(message)]).boxed()
}

pub(super) fn decode<M: Message + Default>(bytes: Bytes) -> Result<M, Status> {
    M::decode(bytes).map_err(|error| Status::invalid_argument(error.to_string()))
}

pub(super) fn reply(messages: Result<Messages, Status>) -> Reply {
    let with = |status: Status, mut headers: HeaderMap| {
        let _ = status.add_header(&mut headers);
        headers
    };
    let mut reply = crate::server::reply(StatusCode::OK, "application/grpc", "");
    match messages {
        Err(status) => *reply.headers_mut() = with(status, reply.headers().clone()),
        Ok(messages) => {
            let frames = stream::unfold(Some(messages), move |messages| async move {
                let mut messages = messages?;
                Some(match messages.next().await.unwrap_or(Err(Status::ok(""))) {
                    Ok(bytes) => (Ok(Frame::data(bytes)), Some(messages)),
                    Err(status) => (Ok(Frame::trailers(with(status, HeaderMap::new()))), None),
                })
            });
            *reply.body_mut() = BodyExt::boxed_unsync(StreamBody::new(frames));
        }
    }
    reply
}

pub(super) async fn reserve(bytes: usize) -> Result<Reserved, Status> {
    let reserved = tokio::time::timeout(MEMORY_TIMEOUT, memory::reserve(bytes)).await;
    reserved.map_err(|_| Status::unavailable("too many large messages are under way; try again"))
}

/// The messages of a request.
pub(super) struct Inbox {
    body: Arriving,
    unread: Bytes,
    /// What is left of the current message.
    pub left: usize,
}

fn cut_short() -> Status {
    Status::invalid_argument("a message is malformed, or cut short")
}

impl Inbox {
    pub fn new(body: Incoming) -> Self {
        Self { body: Arriving::new(body), unread: Bytes::new(), left: 0 }
    }

    /// False if the request ends before so many bytes have come.
    async fn fill(&mut self, length: usize) -> Result<bool, Status> {
        while self.unread.len() < length {
            let next = self.body.next().await.map_err(|refusal| match refusal.status {
                StatusCode::REQUEST_TIMEOUT => Status::deadline_exceeded(refusal.cause),
                _ => cut_short(),
            });
            let Some(more) = next? else { return Ok(false) };
            self.unread = if self.unread.is_empty() {
                more
            } else {
                [&self.unread[..], &more].concat().into()
            };
        }
        Ok(true)
    }

    /// The first field of the first message, which in every request is or begins with the instance's name.
    pub async fn peek_name(&mut self) -> Result<String, Status> {
        self.fill(HEAD).await?;
        let length = self
            .unread
            .get(1..HEAD)
            .map_or(0, |mut bytes| bytes.get_u32() as usize)
            .min(2 * MAX_NAME);
        self.fill(HEAD + length).await?;
        let name =
            super::fields(self.unread.get(HEAD..HEAD + length).unwrap_or_default(), &[1]).next();
        Ok(String::from_utf8_lossy(name.unwrap_or_default()).into())
    }

    /// Begins the next message, or says that there is none.
    pub async fn begin(&mut self, limit: usize) -> Result<bool, Status> {
        if !self.fill(HEAD).await? {
            return if self.unread.is_empty() { Ok(false) } else { Err(cut_short()) };
        }
        match (self.unread.get_u8(), self.unread.get_u32() as usize) {
            (1.., _) => Err(Status::unimplemented(
                "messages cannot be compressed; compress the blobs with zstd",
            )),
            (_, length) if length > limit => Err(Status::resource_exhausted(format!(
                "the message is over the limit of {} MiB",
                limit >> 20
            ))),
            (_, length) => {
                self.left = length;
                Ok(true)
            }
        }
    }

    /// Some of the next `most` bytes of the message.
    pub async fn piece(&mut self, most: usize) -> Result<Bytes, Status> {
        if most > self.left || !self.fill(1).await? {
            return Err(cut_short());
        }
        let piece = self.unread.split_to(most.min(self.unread.len()));
        self.left -= piece.len();
        Ok(piece)
    }

    pub async fn take(&mut self, length: usize) -> Result<Vec<u8>, Status> {
        let mut bytes = Vec::with_capacity(length.min(self.left));
        while bytes.len() < length {
            bytes.extend_from_slice(&self.piece(length - bytes.len()).await?);
        }
        Ok(bytes)
    }

    pub async fn varint(&mut self) -> Result<u64, Status> {
        let length = self.left.min(10);
        self.fill(length).await?.then_some(()).ok_or_else(cut_short)?;
        let mut bytes = &self.unread[..length];
        let (value, used) =
            (decode_varint(&mut bytes).map_err(|_| cut_short())?, length - bytes.len());
        self.piece(used).await.map(|_| value)
    }

    /// Reads the request to its end, or for as long as that is quick. Some clients take a reply before that for a fault.
    pub async fn drain(&mut self) {
        let mut skipped = 0;
        while skipped < MAX_SMALL
            && let Ok(Some(bytes)) = self.body.next().await
        {
            skipped += bytes.len();
        }
    }

    async fn only(&mut self, limit: usize) -> Result<Bytes, Status> {
        self.begin(limit).await?.then_some(()).ok_or_else(cut_short)?;
        // It is copied once more as it is decoded.
        let memory = reserve(2 * self.left).await?;
        let bytes = self.take(self.left).await?;
        self.drain().await;
        Ok(memory.carrying(bytes))
    }

    pub async fn small<M: Message + Default>(&mut self) -> Result<M, Status> {
        decode(self.only(MAX_SMALL).await?)
    }

    /// Its memory stays reserved for as long as the bytes last.
    pub async fn large(&mut self) -> Result<Bytes, Status> {
        self.only(MAX_MESSAGE).await
    }
}
