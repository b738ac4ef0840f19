//! The bytes of a download, checked against the announced length.

use std::time::Instant;

use bytes::Bytes;
use futures_util::TryStreamExt;

use super::backend::{Attempt, Download, Failure};
use super::runtime::Deadline;
use crate::error::{Result, err};

/// A download in progress. Nothing here checks its digest.
pub struct Body {
    download: Download,
    deadline: Deadline,
    chunk: Bytes,
    received: u64,
    /// How the download ended, once it has.
    pub(super) end: Option<Attempt<()>>,
    pub(super) last_progress: Instant,
}

impl Body {
    pub(super) fn new(download: Download, deadline: Deadline) -> Self {
        let last_progress = Instant::now();
        Self { download, deadline, chunk: Bytes::new(), received: 0, end: None, last_progress }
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

    fn advance(&mut self) -> Attempt<Option<Bytes>> {
        // Letting go of the last chunk first lets the connection reuse its buffer.
        self.chunk = Bytes::new();
        let chunk = self.deadline.wait(self.download.chunks.try_next())?;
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
