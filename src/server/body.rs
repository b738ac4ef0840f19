//! Sending the bytes of an object, or the range of them that was asked for.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use http::header::{ACCEPT_RANGES, CONTENT_LENGTH, CONTENT_RANGE};
use http::{HeaderValue, StatusCode};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use memmap2::{Mmap, MmapOptions};

use super::{Reply, memory, reply};
use crate::cache::Reader;
use crate::error::Result;

/// A large object is mapped this much at a time, which saves a copy.
const WINDOW: u64 = 2 << 20;
/// Otherwise so much is read at a time. That leaves space for the head of a message of 1 MiB.
const PIECE: usize = (1 << 20) - 4096;

pub(super) enum Content {
    Bytes(Bytes),
    /// It has its file open.
    Large(Arc<Reader>),
    /// Only the size, for HEAD.
    Unread(u64),
}

impl Content {
    pub fn of(reader: Reader) -> Result<Self> {
        if reader.is_mappable() && reader.file().is_some() {
            return Ok(Self::Large(reader.into()));
        }
        reader.read_all().map(|bytes| Self::Bytes(bytes.into()))
    }

    pub fn size(&self) -> u64 {
        match self {
            Self::Bytes(bytes) => bytes.len() as u64,
            Self::Large(reader) => reader.blob.size,
            Self::Unread(size) => *size,
        }
    }

    /// Each is read on a thread that may block, while the one before it is sent. They are small when memory is short.
    pub fn pieces(self, span: Range<u64>) -> BoxStream<'static, io::Result<Bytes>> {
        let reader = match self {
            Self::Large(reader) => reader,
            Self::Bytes(bytes) => {
                return stream::iter([Ok(bytes.slice(span.start as usize..span.end as usize))])
                    .boxed();
            }
            Self::Unread(_) => return stream::empty().boxed(),
        };
        let mut start = span.start;
        let next = move || {
            let (reader, memory) =
                (reader.clone(), (start < span.end).then(|| memory::try_reserve(PIECE))?);
            let length =
                (span.end - start).min(if memory.is_some() { PIECE } else { memory::FREE } as u64);
            let offset = start;
            start += length;
            let read = tokio::task::spawn_blocking(move || {
                reader.read(offset, length as usize).map_err(io::Error::other)
            });
            Some(async move {
                read.await?.map(|bytes| {
                    if let Some(memory) = memory { memory.carrying(bytes) } else { bytes.into() }
                })
            })
        };
        stream::iter(std::iter::from_fn(next)).buffered(2).boxed()
    }

    /// `range` is the request's header of that name.
    pub fn into_reply(self, range: Option<&str>, may_map: bool) -> Reply {
        let size = self.size();
        let (status, span, described) = match range.and_then(|range| parse_range(range, size)) {
            None => (StatusCode::OK, 0..size, None),
            Some(span) if span.is_empty() => {
                (StatusCode::RANGE_NOT_SATISFIABLE, 0..0, Some("*".into()))
            }
            Some(Range { start, end }) => {
                (StatusCode::PARTIAL_CONTENT, start..end, Some(format!("{start}-{}", end - 1)))
            }
        };
        let with = |bytes| reply(status, "application/octet-stream", bytes);
        let mut reply = match self {
            Self::Bytes(bytes) => with(bytes.slice(span.start as usize..span.end as usize)),
            Self::Unread(_) => with(Bytes::new()),
            Self::Large(reader) if may_map => {
                with(Bytes::new()).map(|_| windows(reader, span.clone()))
            }
            large => with(Bytes::new()).map(|_| {
                StreamBody::new(large.pieces(span.clone()).map_ok(Frame::data)).boxed_unsync()
            }),
        };
        let described =
            described.and_then(|span| HeaderValue::try_from(format!("bytes {span}/{size}")).ok());
        let headers = reply.headers_mut();
        headers.insert(CONTENT_LENGTH, (span.end - span.start).into());
        headers.insert(ACCEPT_RANGES, HeaderValue::from_static("bytes"));
        headers.extend(described.map(|value| (CONTENT_RANGE, value)));
        reply
    }
}

/// The one range in `header`, which is empty if it lies beyond `size`. Any other request gets the whole.
fn parse_range(header: &str, size: u64) -> Option<Range<u64>> {
    match header.strip_prefix("bytes=")?.trim().split_once('-')? {
        ("", last) => Some(size.saturating_sub(last.parse().ok()?)..size),
        (first, "") => Some(first.parse().ok()?..size),
        (first, last) => {
            let (first, last): (u64, u64) = (first.parse().ok()?, last.parse().ok()?);
            (first <= last).then(|| first..last.saturating_add(1).min(size))
        }
    }
}

/// A mapped part of an object. It keeps the object held until it is sent.
struct Window {
    map: Mmap,
    _reader: Arc<Reader>,
}

impl AsRef<[u8]> for Window {
    fn as_ref(&self) -> &[u8] {
        &self.map
    }
}

/// Each is read from the disk on a thread that may block, while the one before it is sent.
fn windows(reader: Arc<Reader>, span: Range<u64>) -> super::reply::Body {
    let end = span.end;
    let load = move |start: u64| {
        let _reader = reader.clone();
        let map = move || {
            let file = _reader.file().ok_or(io::ErrorKind::NotFound)?;
            let mut options = MmapOptions::new();
            options.offset(start).len(WINDOW.min(end - start) as usize).populate();
            // SAFETY: nothing in this process reads the mapping: the connection hands it to the kernel, which
            // reports an error if the file has been cut short.
            let map = unsafe { options.map(file) }?;
            Ok(Frame::data(Bytes::from_owner(Window { map, _reader })))
        };
        async { tokio::task::spawn_blocking(map).await? }
    };
    StreamBody::new(stream::iter(span.step_by(WINDOW as usize)).map(load).buffered(2))
        .boxed_unsync()
}
