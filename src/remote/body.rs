//! The bytes of a download, in order: resumed after a fault, and in parallel ranges if there are many.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::{Buf, Bytes};
use futures_util::TryStreamExt;

use super::backend::{Attempt, Backend, Download, Failure, Key, Span};
use super::pace::Pace;
use super::ranges::Section;
use super::retry::Attempts;
use super::runtime::STALL;
use crate::error::{Result, err};

/// A body that outlasts this many bytes is worth a task that reads ahead.
const LONG: u64 = 1 << 20;
/// A body is given up if it brings less than this in the time of a stall.
const LEAST_PROGRESS: u64 = 1 << 10;
/// An object of over four times this size comes in ranges of it.
const RANGE: u64 = 8 << 20;
const RANGES_AHEAD: usize = 6;

/// A download in progress. Nothing here checks its digest.
pub struct Body<'a> {
    backend: &'a Arc<dyn Backend>,
    pace: &'a Pace,
    attempts: &'a mut Attempts,
    key: Key<'a>,
    size: Option<u64>,
    takes_ranges: bool,
    has_restarted: bool,
    current: Section,
    ahead: VecDeque<Section>,
    received: u64,
    /// The bytes and the time of waiting since the last progress.
    trickle: (u64, Duration),
    chunk: Bytes,
    /// How the download ended, once it has.
    pub(super) end: Option<Attempt<()>>,
}

impl<'a> Body<'a> {
    pub(super) fn new(
        (backend, pace, key): (&'a Arc<dyn Backend>, &'a Pace, Key<'a>),
        attempts: &'a mut Attempts,
        Download { size, takes_ranges, chunks, .. }: Download,
    ) -> Self {
        Self {
            backend,
            pace,
            attempts,
            key,
            size,
            takes_ranges: takes_ranges && matches!(key, Key::Object(_)),
            has_restarted: false,
            current: Section::new(Some(chunks), None),
            ahead: VecDeque::new(),
            received: 0,
            trickle: Default::default(),
            chunk: Bytes::new(),
            end: None,
        }
    }

    /// The length that the remote claims, if it gave one.
    pub fn announced(&self) -> Option<u64> {
        self.size
    }

    /// The next bytes, or `None` after the last. It fails if the body runs past the announced length,
    /// or keeps being cut short or stalling.
    pub fn next_chunk(&mut self) -> Result<Option<&[u8]>> {
        // Letting go of the last chunk first lets the connection reuse its buffer.
        self.chunk = Bytes::new();
        while self.end.is_none() && self.chunk.is_empty() {
            match self.advance() {
                Ok(Some(chunk)) => self.chunk = chunk,
                Ok(None) => self.end = Some(Ok(())),
                Err(failure) if self.may_resume(&failure) => {}
                Err(Failure::Transient(cause)) if self.has_restarted => {
                    let cause =
                        format!("{cause}; the server takes no ranges, so it cannot be resumed");
                    self.end = Some(Err(Failure::Transient(cause)));
                }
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

    /// A name's value may change in between, so only an object is pieced together.
    fn may_resume(&mut self, failure: &Failure) -> bool {
        let (broken, end) = (std::mem::take(&mut self.current), self.size);
        self.current = Section::new(None, broken.end.or(end));
        self.trickle = Default::default();
        if broken.is_range && broken.delivered >= LEAST_PROGRESS {
            self.attempts.renew();
        }
        matches!(self.key, Key::Object(_)) && self.attempts.back_off(failure, self.pace)
    }

    fn advance(&mut self) -> Attempt<Option<Bytes>> {
        if self.current.end == Some(self.received) {
            match self.ahead.pop_front() {
                Some(next) => self.current = next,
                None if self.size == Some(self.received) => return Ok(None),
                None => self.current = Section::new(None, self.size),
            }
        }
        if self.current.chunks.is_none() {
            self.ask_for_current()?;
        }
        self.ask_ahead()?;
        let Some(mut chunk) = self.receive()? else {
            return match self.size.filter(|&size| self.received < size) {
                Some(size) => {
                    let received = self.received;
                    Err(Failure::Transient(format!(
                        "the body ended after {received} of {size} bytes"
                    )))
                }
                None => Ok(None),
            };
        };
        let skipped = self.current.skip.min(chunk.len() as u64);
        self.current.skip -= skipped;
        chunk.advance(skipped as usize);
        self.current.end.inspect(|end| chunk.truncate((end - self.received) as usize));
        self.received += chunk.len() as u64;
        self.current.delivered += chunk.len() as u64;
        match self.size.filter(|&size| self.received > size) {
            Some(size) => {
                Err(Failure::Denied(format!("the body is longer than the {size} bytes announced")))
            }
            None => Ok(Some(chunk)),
        }
    }

    fn receive(&mut self) -> Attempt<Option<Bytes>> {
        if self.current.delivered > LONG {
            self.current.read_ahead()?;
        }
        let Some(chunks) = &mut self.current.chunks else { return Ok(None) };
        let ((bytes, waited), began) = (&mut self.trickle, Instant::now());
        let timeout = STALL.saturating_sub(*waited);
        let chunk = self.attempts.deadline.wait_at_most(timeout, chunks.try_next());
        *waited += began.elapsed();
        let chunk = chunk.map_err(|failure| match *bytes > 0 && *waited >= STALL {
            true => Failure::Transient(format!("{failure}, which sent under 1 KiB in 10 seconds")),
            false => failure,
        })?;
        *bytes += chunk.as_ref().map_or(0, |chunk| chunk.len() as u64);
        if *bytes >= LEAST_PROGRESS {
            self.trickle = Default::default();
            self.attempts.progressed();
        }
        Ok(chunk)
    }

    /// Asks for what is left of the current range.
    fn ask_for_current(&mut self) -> Attempt<()> {
        let (start, deadline) = (self.received, self.attempts.deadline);
        self.pace.sit_out_pause(deadline)?;
        let span = Some(Span { start, end: self.current.end }).filter(|_| start > 0);
        let download = deadline.wait(self.backend.get(self.key, span, self.attempts.route))?;
        let download = download.filter(|download| download.start <= Some(start));
        let download = download
            .ok_or_else(|| Failure::Transient("the server does not send the rest of it".into()))?;
        self.current.chunks = Some(download.chunks);
        self.current.skip = start - download.start.unwrap_or(0);
        self.current.is_range = download.start.is_some();
        if span.is_some() && !self.current.is_range {
            (self.takes_ranges, self.has_restarted, self.current.end) = (false, true, self.size);
            self.ahead.clear();
        }
        Ok(())
    }

    fn ask_ahead(&mut self) -> Attempt<()> {
        let Some(size) = self.size.filter(|&size| self.takes_ranges && size > 4 * RANGE) else {
            return Ok(());
        };
        while self.ahead.len() < RANGES_AHEAD {
            let own_end =
                self.current.end.filter(|&end| end < size).unwrap_or(self.received + RANGE);
            let start = self.ahead.back().and_then(|last| last.end).unwrap_or(own_end);
            let Some(passes) = (start < size).then(|| self.pace.spare_range()).flatten() else {
                break;
            };
            let range = (start, size.min(start + RANGE));
            self.ahead.push_back(Section::prefetch(
                self.backend.clone(),
                self.key.flat(),
                range,
                passes,
            )?);
            self.current.end = Some(own_end);
        }
        Ok(())
    }
}

impl io::Read for Body<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.chunk.is_empty() {
            self.next_chunk().map_err(io::Error::other)?;
        }
        let len = buffer.len().min(self.chunk.len());
        self.chunk.copy_to_slice(&mut buffer[..len]);
        Ok(len)
    }
}
