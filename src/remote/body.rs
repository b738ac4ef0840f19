//! The bytes of a download, checked against the announced length.

use std::time::Instant;

use bytes::Bytes;
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use tokio::sync::mpsc;

use super::backend::{Attempt, Download, Failure};
use super::runtime::Deadline;
use crate::error::{Result, err};

/// A body that outlasts this many bytes is worth a task that reads ahead.
const LONG: u64 = 1 << 20;
const CHUNKS_AHEAD: usize = 8;

/// A download in progress. Nothing here checks its digest.
pub struct Body {
    download: Download,
    deadline: Deadline,
    chunk: Bytes,
    received: u64,
    reads_ahead: bool,
    /// How the download ended, once it has.
    pub(super) end: Option<Attempt<()>>,
    pub(super) last_progress: Instant,
}

impl Body {
    pub(super) fn new(download: Download, deadline: Deadline) -> Self {
        let last_progress = Instant::now();
        Self {
            download,
            deadline,
            chunk: Bytes::new(),
            received: 0,
            reads_ahead: false,
            end: None,
            last_progress,
        }
    }

    /// The length that the remote claims, if it gave one.
    pub fn announced(&self) -> Option<u64> {
        self.download.announced
    }

    /// The next bytes, or `None` after the last. It fails if the body is cut short, runs past the
    /// announced length or stalls.
    pub fn next_chunk(&mut self) -> Result<Option<&[u8]>> {
        if self.end.is_none() {
            match self.advance() {
                Ok(Some(chunk)) => self.chunk = chunk,
                Ok(None) => self.end = Some(Ok(())),
                Err(failure) => self.end = Some(Err(failure)),
            }
        }
        match &self.end {
            None => Ok(Some(&self.chunk)),
            Some(Ok(())) => Ok(None),
            Some(Err(failure)) => Err(err!(Unavailable, "{failure}")),
        }
    }

    /// The whole body, if it is no longer than `limit`.
    pub fn read_all(&mut self, limit: u64) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        while let Some(chunk) = self.next_chunk()? {
            if (bytes.len() + chunk.len()) as u64 > limit {
                return Err(err!(
                    Unavailable,
                    "the remote's entry is longer than the limit of {limit} bytes"
                ));
            }
            bytes.extend_from_slice(chunk);
        }
        Ok(bytes)
    }

    fn advance(&mut self) -> Attempt<Option<Bytes>> {
        // Letting go of the last chunk first lets the connection reuse its buffer.
        self.chunk = Bytes::new();
        let chunk = self.deadline.wait(async {
            if self.received > LONG && !std::mem::replace(&mut self.reads_ahead, true) {
                read_ahead(&mut self.download.chunks);
            }
            self.download.chunks.try_next().await
        })?;
        self.last_progress = Instant::now();
        self.received += chunk.as_ref().map_or(0, |chunk| chunk.len() as u64);
        match self.announced() {
            Some(announced) if self.received > announced => Err(Failure::Transient(format!(
                "the body is longer than the {announced} bytes announced"
            ))),
            Some(announced) if self.received < announced && chunk.is_none() => {
                Err(Failure::Transient(format!(
                    "the body ended after {} of {announced} bytes",
                    self.received
                )))
            }
            _ => Ok(chunk),
        }
    }
}

/// Keeps the connection busy while the receiver works on a chunk.
fn read_ahead(chunks: &mut BoxStream<'static, Attempt<Bytes>>) {
    let (sender, mut receiver) = mpsc::channel(CHUNKS_AHEAD);
    let buffered = stream::poll_fn(move |context| receiver.poll_recv(context)).boxed();
    let source = std::mem::replace(chunks, buffered);
    tokio::spawn(async move {
        let mut wanted = std::pin::pin!(source.take_until(sender.closed()));
        while let Some(chunk) = wanted.next().await
            && sender.send(chunk).await.is_ok()
        {}
    });
}
