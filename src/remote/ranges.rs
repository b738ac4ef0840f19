//! The ranges of a download, and receiving them ahead of their reader.

use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::sync::mpsc;

use super::backend::{Attempt, Backend, Chunks, Failure, Key, Span};
use super::runtime;
use crate::route::Route;
use crate::semaphore::Permit;

const CHUNKS_AHEAD: usize = 8;

/// A range of an object that comes as the answer to one request.
#[derive(Default)]
pub(super) struct Section {
    /// `None` until it is asked for, and again after a failure.
    pub chunks: Option<Chunks>,
    /// `None` is the object's end.
    pub end: Option<u64>,
    /// How much of what comes is there already, from a server that takes no ranges.
    pub skip: u64,
    /// Whether it was asked for as a range, and came as one.
    pub is_range: bool,
    pub delivered: u64,
    reads_ahead: bool,
    _memory: Option<Permit>,
}

impl Section {
    pub fn new(chunks: Option<Chunks>, end: Option<u64>) -> Self {
        Self { chunks, end, ..Self::default() }
    }

    /// Asks for `start..end` now, and keeps it in memory until it is read.
    pub fn prefetch(
        backend: Arc<dyn Backend>,
        key: Key<'static>,
        (start, end): (u64, u64),
        (request, memory): (Permit, Permit),
    ) -> Attempt<Self> {
        let download = async move {
            match backend.get(key, Some(Span { start, end: Some(end) }), Route::END).await? {
                Some(download) if download.start == Some(start) => Ok(download.chunks),
                _ => Err(Failure::Transient("the server did not send a range".into())),
            }
        };
        let mut left = end - start;
        let chunks = stream::once(download).try_flatten().take_while(move |chunk| {
            // The pass goes with the connection, and the memory is bounded whatever the server sends.
            let (_request, is_wanted) = (&request, left > 0);
            left = left.saturating_sub(chunk.as_ref().map_or(0, |chunk| chunk.len() as u64));
            async move { is_wanted }
        });
        let chunks = Some(buffered(chunks.boxed(), (end - start) as usize)?);
        let (end, _memory) = (Some(end), Some(memory));
        Ok(Self { chunks, end, is_range: true, reads_ahead: true, _memory, ..Self::default() })
    }

    /// Keeps the connection busy while the reader works on a chunk.
    pub fn read_ahead(&mut self) -> Attempt<()> {
        if !std::mem::replace(&mut self.reads_ahead, true) {
            self.chunks = self.chunks.take().map(|it| buffered(it, CHUNKS_AHEAD)).transpose()?;
        }
        Ok(())
    }
}

/// The same chunks, of which a task receives up to `most` before they are asked for.
fn buffered(source: Chunks, most: usize) -> Attempt<Chunks> {
    let (sender, mut receiver) = mpsc::channel(most);
    runtime::spawn(async move {
        let mut wanted = std::pin::pin!(source.take_until(sender.closed()));
        while let Some(chunk) = wanted.next().await
            && let is_last = chunk.is_err()
            && sender.send(chunk).await.is_ok()
            && !is_last
        {}
    })?;
    Ok(stream::poll_fn(move |context| receiver.poll_recv(context)).boxed())
}
