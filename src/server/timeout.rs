//! Giving up on clients that idle, drip, or stop reading.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http::StatusCode;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use rustix::ioctl::{Getter, Opcode, ioctl};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::{Instant, Sleep, sleep, timeout};

use super::Refusal;

/// For the head of the next request, for the next bytes of a body, and for space to send.
pub(super) const IDLE: Duration = Duration::from_secs(20);
/// A body must bring this much in that time.
const LEAST_PROGRESS: usize = 4 << 10;

/// The body of a request.
pub(super) struct Arriving {
    body: Incoming,
    /// Since the last progress. The time that the server takes does not count.
    bytes: usize,
    waited: Duration,
}

impl Arriving {
    pub fn new(body: Incoming) -> Self {
        Self { body, bytes: 0, waited: Duration::ZERO }
    }

    /// `None` only if all of it has come.
    pub async fn next(&mut self) -> Result<Option<Bytes>, Refusal> {
        let began = Instant::now();
        let frame = timeout(IDLE.saturating_sub(self.waited), self.body.frame()).await;
        let slow = |_| {
            Refusal::new(StatusCode::REQUEST_TIMEOUT, "the body brought under 4 KiB in 20 seconds")
        };
        let cut =
            |_| Refusal::new(StatusCode::BAD_REQUEST, "the body was cut short, or is malformed");
        let Some(frame) = frame.map_err(slow)?.transpose().map_err(cut)? else { return Ok(None) };
        let bytes = frame.into_data().unwrap_or_default();
        (self.bytes, self.waited) = match self.bytes + bytes.len() {
            LEAST_PROGRESS.. => (0, Duration::ZERO),
            little => (little, self.waited + began.elapsed()),
        };
        Ok(Some(bytes))
    }
}

/// A connection whose writes fail once the client has taken nothing for a while.
pub(super) struct Impatient<'a> {
    stream: Pin<&'a mut TcpStream>,
    /// With the bytes that were waiting to be sent when it began.
    stall: Option<(Pin<Box<Sleep>>, u32)>,
}

impl<'a> Impatient<'a> {
    pub fn new(stream: &'a mut TcpStream) -> Self {
        Self { stream: Pin::new(stream), stall: None }
    }
}

fn unsent(stream: &TcpStream) -> u32 {
    // SAFETY: on a socket, this request writes one `int`.
    unsafe { ioctl(stream, Getter::<{ libc::TIOCOUTQ as Opcode }, u32>::new()) }.unwrap_or(0)
}

impl AsyncRead for Impatient<'_> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.stream.as_mut().poll_read(context, buffer)
    }
}

impl AsyncWrite for Impatient<'_> {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        pieces: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        if let written @ Poll::Ready(_) = self.stream.as_mut().poll_write_vectored(context, pieces)
        {
            self.stall = None;
            return written;
        }
        // The kernel calls for more only when a third of its buffer has gone, which takes a slow client minutes.
        loop {
            let unsent = unsent(&self.stream);
            let (stall, before) = self.stall.get_or_insert_with(|| (Box::pin(sleep(IDLE)), unsent));
            ready!(stall.as_mut().poll(context));
            if unsent >= *before {
                return Poll::Ready(Err(io::ErrorKind::TimedOut.into()));
            }
            self.stall = None;
        }
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.stream.as_mut().poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.stream.as_mut().poll_shutdown(context)
    }
}
