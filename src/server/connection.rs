//! One connection: with or without TLS, in HTTP/1.1 or HTTP/2.

use std::convert::Infallible;
use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use http::header::CONNECTION;
use http::{HeaderValue, Request, StatusCode};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use super::timeout::{IDLE, Impatient};
use super::{Reply, line};

/// It also bounds a request's head.
const BUFFER: usize = 128 << 10;
/// Closing with unread bytes resets the connection, and the client would lose a refusal that it has yet to read.
const LINGER: Duration = Duration::from_secs(2);
const STREAMS_PER_CONNECTION: u32 = 256;
/// At 20 ms these let one stream bring 100 MB/s, and one connection 400.
const STREAM_WINDOW: u32 = 2 << 20;
const CONNECTION_WINDOW: u32 = 8 << 20;
/// An HTTP/2 connection is closed after so long without a call, or so long after a reload.
const IDLE_SECONDS: u32 = 60;
const RETIRED_SECONDS: u32 = 300;
const NEEDS_TLS: &[u8] = b"HTTP/1.1 426 Upgrade Required\r\nConnection: close\r\n\r\nthis server takes only TLS; use https://\n";

pub(super) trait Answer:
    Fn(Request<Incoming>) -> Self::Future + Send + Sync + 'static
{
    type Future: Future<Output = Reply> + Send + 'static;
}

impl<
    F: Future<Output = Reply> + Send + 'static,
    A: Fn(Request<Incoming>) -> F + Send + Sync + 'static,
> Answer for A
{
    type Future = F;
}

/// A stream's, in its request's extensions.
pub(super) type Place = Arc<OwnedSemaphorePermit>;

/// What all connections of a listener share.
pub(super) struct Site<A> {
    pub answer: A,
    pub tls: Option<TlsAcceptor>,
    pub is_retiring: watch::Receiver<bool>,
    /// For those of HTTP/2. Further ones are refused: waiting, they would use up the window of those that have a place.
    pub streams: Arc<Semaphore>,
}

pub(super) async fn close(mut stream: TcpStream, linger: Duration) {
    let _ = stream.shutdown().await;
    let _ = timeout(linger, tokio::io::copy(&mut stream, &mut tokio::io::sink())).await;
}

impl<A: Answer> Site<A> {
    pub async fn converse(self: &Arc<Self>, mut stream: TcpStream) {
        let _ = stream.set_nodelay(true);
        if let Err(error) = self.negotiate(&mut stream).await {
            log::debug!("a connection has ended: {error}");
        }
        close(stream, LINGER).await;
    }

    /// Tools on this host need no TLS, so they need no certificate for its loopback address either.
    async fn negotiate(self: &Arc<Self>, stream: &mut TcpStream) -> io::Result<()> {
        let mut start = [0; 3];
        timeout(IDLE, stream.peek(&mut start)).await??;
        match (&self.tls, &start) {
            (Some(tls), [0x16, ..]) => {
                let stream = timeout(IDLE, tls.accept(Impatient::new(stream))).await??;
                let is_http2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
                self.speak(stream, is_http2).await
            }
            (Some(_), _) if !stream.peer_addr()?.ip().to_canonical().is_loopback() => {
                stream.write_all(NEEDS_TLS).await
            }
            _ => self.speak(Impatient::new(stream), &start == b"PRI").await,
        }
    }

    async fn speak(
        self: &Arc<Self>,
        stream: impl AsyncRead + AsyncWrite + Unpin,
        is_http2: bool,
    ) -> io::Result<()> {
        let stream = TokioIo::new(stream);
        if is_http2 { self.http2(stream).await } else { self.http1(stream).await }
            .map_err(io::Error::other)
    }

    async fn http1(
        &self,
        stream: TokioIo<impl AsyncRead + AsyncWrite + Unpin>,
    ) -> hyper::Result<()> {
        let service = service_fn(|request| {
            let reply = (self.answer)(request);
            async {
                let mut reply = reply.await;
                if *self.is_retiring.borrow() {
                    reply.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
                }
                Ok::<_, Infallible>(reply)
            }
        });
        http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(IDLE)
            .max_buf_size(BUFFER)
            // A request keeps its place until its work is done, even if its client has left.
            .half_close(true)
            // Only the kernel then reads a mapped file, so one that has shrunk is an error and no signal.
            .writev(true)
            .serve_connection(stream, service)
            .await
    }

    async fn http2(
        self: &Arc<Self>,
        stream: TokioIo<impl AsyncRead + AsyncWrite + Unpin>,
    ) -> hyper::Result<()> {
        // Each call and each piece of a reply sends once. A call keeps a receiver until its reply has gone.
        let ((calls, mut seen), replies) = (watch::channel(()), Arc::new(()));
        let service = service_fn(|mut request: Request<Incoming>| {
            let (site, call, calls, replies) =
                (self.clone(), calls.subscribe(), calls.clone(), Arc::downgrade(&replies));
            calls.send_replace(());
            async move {
                let place = site.streams.clone().try_acquire_owned().ok().map(Place::new);
                let reply = match place.clone().map(|place| request.extensions_mut().insert(place))
                {
                    Some(_) => (site.answer)(request).await,
                    None => line(
                        StatusCode::SERVICE_UNAVAILABLE,
                        "the server is at its limit of streams; try again",
                    ),
                };
                let kept = (call, place, replies.upgrade());
                let note = move |frame| (frame, calls.send_replace(()), &kept).0;
                Ok::<_, Infallible>(reply.map(|body| body.map_frame(note)))
            }
        });
        let connection = http2::Builder::new(TokioExecutor::new())
            .timer(TokioTimer::new())
            .keep_alive_interval(IDLE)
            .keep_alive_timeout(3 * IDLE)
            .max_concurrent_streams(STREAMS_PER_CONNECTION)
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_frame_size(BUFFER as u32)
            .max_send_buf_size(BUFFER)
            .serve_connection(stream, service);
        let (mut connection, mut idle, mut stalled, mut retired) = (pin!(connection), 0, 0, 0);
        loop {
            if let Ok(ended) = timeout(Duration::from_secs(1), connection.as_mut()).await {
                return ended;
            }
            let is_quiet = !seen.borrow_and_update().has_changed();
            let is_idle = is_quiet && calls.receiver_count() == 1;
            // A client that takes nothing of its replies would keep their memory.
            stalled = if is_quiet && Arc::strong_count(&replies) > 1 { stalled + 1 } else { 0 };
            idle = if is_idle { idle + 1 } else { 0 };
            retired += u32::from(*self.is_retiring.borrow());
            if idle.max(stalled) > 2 * IDLE_SECONDS {
                return Ok(());
            }
            // After this notice a client sends new calls on a new connection. Some fail a call that crosses it, so it
            // waits for a pause.
            if idle >= IDLE_SECONDS || (retired > 0 && is_idle) || retired >= RETIRED_SECONDS {
                connection.as_mut().graceful_shutdown();
            }
        }
    }
}
