//! Accepting connections, within bounds on their number and their patience.

use std::convert::Infallible;
use std::io::Write;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use http::Request;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use rustix::process::{Resource, getrlimit};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

use super::Reply;
use super::patience::{IDLE, Impatient};
use crate::error::{Context, Result, err};
use crate::parallel;

pub(super) const MOST_CONNECTIONS: usize = 1024;
/// It also bounds a request's head.
const BUFFER: usize = 128 << 10;
/// Closing with unread bytes resets the connection, and the client would lose a refusal that it has yet to read.
const LINGER: Duration = Duration::from_secs(2);
const BUSY: &[u8] =
    b"HTTP/1.1 503 Service Unavailable\r\nRetry-After: 1\r\nConnection: close\r\n\r\n\
    the server is at its limit of connections; try again\n";

pub(crate) struct Listener {
    socket: TcpListener,
    pub address: SocketAddr,
}

impl Listener {
    /// `flag` is where the user has typed `address`.
    pub fn bind(address: &str, flag: &str) -> Result<Self> {
        let bind = || {
            let socket = TcpListener::bind(address.trim())?;
            rustix::net::listen(&socket, MOST_CONNECTIONS as i32)?;
            socket.set_nonblocking(true)?;
            std::io::Result::Ok(Self { address: socket.local_addr()?, socket })
        };
        bind().map_err(|cause| {
            err!(Invalid, "cannot listen on {address:?}: {cause}; give {flag} a free address, like 127.0.0.1:7380")
        })
    }

    /// Has `answer` reply to each request, on threads of its own, until the process ends.
    pub fn serve<F: Future<Output = Reply> + Send + 'static>(
        self,
        most_connections: usize,
        answer: impl Fn(Request<Incoming>) -> F + Send + Sync + 'static,
    ) -> Result<()> {
        // Each may have a file open too, and the rest of the process needs its share.
        let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let most_connections = (most_connections as u64).min(descriptors / 4) as usize;
        let start = || {
            let runtime = tokio::runtime::Builder::new_multi_thread()
                .worker_threads(parallel::cores().min(most_connections.div_ceil(64)).max(1))
                .max_blocking_threads(2 * most_connections.max(1))
                .thread_name("http")
                .enable_all()
                .build()?;
            let socket =
                runtime.block_on(async { tokio::net::TcpListener::from_std(self.socket) })?;
            let accept =
                move || runtime.block_on(accept(socket, most_connections, Arc::new(answer)));
            thread::Builder::new().name("accept".into()).spawn(accept)
        };
        start().map(drop).cannot(|| format!("serve {}", self.address))
    }
}

async fn accept<F: Future<Output = Reply> + Send + 'static>(
    socket: tokio::net::TcpListener,
    most_connections: usize,
    answer: Arc<impl Fn(Request<Incoming>) -> F + Send + Sync + 'static>,
) {
    let places = Arc::new(Semaphore::new(most_connections));
    loop {
        let Ok((stream, _)) = socket.accept().await else {
            // Descriptors may have run out for a while.
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        let Ok(place) = places.clone().try_acquire_owned() else {
            let _ = stream.into_std().and_then(|mut stream| stream.write_all(BUSY));
            continue;
        };
        let answer = answer.clone();
        tokio::spawn(async move {
            converse(stream, &*answer).await;
            drop(place);
        });
    }
}

async fn converse<F: Future<Output = Reply>>(
    mut stream: TcpStream,
    answer: impl Fn(Request<Incoming>) -> F,
) {
    let _ = stream.set_nodelay(true);
    let service = service_fn(|request| {
        let reply = answer(request);
        async { Ok::<_, Infallible>(reply.await) }
    });
    let served = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(IDLE)
        .max_buf_size(BUFFER)
        // A request keeps its place until its work is done, even if its client has left.
        .half_close(true)
        // Only the kernel then reads a mapped file, so one that has shrunk is an error and no signal.
        .writev(true)
        .serve_connection(TokioIo::new(Impatient::new(&mut stream)), service)
        .await;
    if let Err(error) = served {
        log::debug!("a connection has ended: {error}");
    }
    let _ = stream.shutdown().await;
    let _ = timeout(LINGER, tokio::io::copy(&mut stream, &mut tokio::io::sink())).await;
}
