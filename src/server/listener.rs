//! Accepting connections, within bounds on their number and on how long they may idle.

use std::net::{SocketAddr, TcpListener};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::pin::pin;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use crossbeam_channel::{Receiver, bounded};
use futures_util::future::{Either, select};
use http::Request;
use hyper::body::Incoming;
use tokio::io::AsyncWriteExt;
use tokio::sync::{Semaphore, watch};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;

use super::Reply;
use super::connection::{Answer, Site, close};
use super::timeout::IDLE;
use crate::error::{Context, Result, err};
use crate::os::descriptor_limit;
use crate::parallel;

pub(super) const MAX_CONNECTIONS: usize = 1024;
const TICK: Duration = Duration::from_secs(1);
const BUSY: &[u8] =
    b"HTTP/1.1 503 Service Unavailable\r\nRetry-After: 1\r\nConnection: close\r\n\r\n\
    the server is at its limit of connections; try again\n";

pub(crate) struct Listener {
    socket: TcpListener,
    pub address: SocketAddr,
}

/// A listener whose connections are being answered. That goes on if this is dropped.
pub(crate) struct Serving {
    is_retiring: watch::Sender<bool>,
    drained: Receiver<()>,
}

impl Serving {
    /// Leaves new connections to the other processes that have the socket, and ends each of its own with
    /// the next reply: closing an idle one would fail a request that is on its way. The channel tells when
    /// all have ended.
    pub fn retire(self) -> Receiver<()> {
        self.is_retiring.send_replace(true);
        self.drained
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Listener {
    /// The socket that another process has bound.
    pub fn inherit(socket: OwnedFd) -> Result<Self> {
        let socket = TcpListener::from(socket);
        Ok(Self { address: socket.local_addr().cannot(|| "use the listening socket")?, socket })
    }

    /// `flag` is where the user has typed `address`.
    pub fn bind(address: &str, flag: &str) -> Result<Self> {
        let bind = || {
            let socket = TcpListener::bind(address.trim())?;
            rustix::net::listen(&socket, MAX_CONNECTIONS as i32)?;
            socket.set_nonblocking(true)?;
            std::io::Result::Ok(Self { address: socket.local_addr()?, socket })
        };
        bind().map_err(|cause| {
            err!(Invalid, "cannot listen on {address:?}: {cause}; give {flag} a free address, like 127.0.0.1:7380")
        })
    }

    /// Has `answer` reply to each request, on threads of its own. `tick` is called each second, and a retired listener has
    /// not ended until that gives false.
    pub fn serve<F: Future<Output = Reply> + Send + 'static>(
        self,
        max_connections: usize,
        tls: Option<TlsAcceptor>,
        tick: impl Fn() -> bool + Send + 'static,
        answer: impl Fn(Request<Incoming>) -> F + Send + Sync + 'static,
    ) -> Result<Serving> {
        // Each may have a file open too, and the rest of the process needs its share.
        let descriptors = descriptor_limit();
        let max_connections = (max_connections as u64).min(descriptors / 4) as usize;
        let ((is_retiring, retirement), (tell_drained, drained)) =
            (watch::channel(false), bounded(1));
        let start = || {
            let runtime = tokio::runtime::Builder::new_multi_thread()
                .worker_threads(parallel::cores().min(max_connections.div_ceil(64)).max(1))
                .max_blocking_threads(2 * max_connections.max(1))
                .thread_name("http")
                .enable_all()
                .build()?;
            let socket =
                runtime.block_on(async { tokio::net::TcpListener::from_std(self.socket) })?;
            let streams = Arc::new(Semaphore::new(max_connections));
            let site = Arc::new(Site { answer, tls, is_retiring: retirement, streams });
            let accept = move || {
                let mut accepting = runtime.spawn(accept(socket, max_connections, site));
                while runtime.block_on(async { timeout(TICK, &mut accepting).await }).is_err() {
                    tick();
                }
                while tick() {
                    thread::sleep(TICK);
                }
                tell_drained.send(())
            };
            thread::Builder::new().name("accept".into()).spawn(accept)
        };
        start()
            .map(|_| Serving { is_retiring, drained })
            .cannot(|| format!("serve {}", self.address))
    }
}

/// Returns when it is retired, and its last connection has ended.
async fn accept(
    socket: tokio::net::TcpListener,
    max_connections: usize,
    site: Arc<Site<impl Answer>>,
) {
    let [places, refusals] = [(); 2].map(|()| Arc::new(Semaphore::new(max_connections)));
    let mut retirement = site.is_retiring.clone();
    let mut retired = pin!(async {
        // Nobody can retire a listener whose sender is gone.
        if retirement.wait_for(|&it| it).await.is_err() {
            std::future::pending().await
        }
    });
    while let Either::Right((accepted, _)) = select(&mut retired, pin!(socket.accept())).await {
        let Ok((mut stream, _)) = accepted else {
            // Descriptors may have run out for a while.
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        let Ok(place) = places.clone().try_acquire_owned() else {
            let place = refusals.clone().try_acquire_owned();
            tokio::spawn(async move {
                // It stays open for the request that is on its way, or the answer would be lost in a reset.
                if stream.write_all(BUSY).await.is_ok() && place.is_ok() {
                    close(stream, IDLE).await;
                }
            });
            continue;
        };
        let site = site.clone();
        tokio::spawn(async move {
            site.converse(stream).await;
            drop(place);
        });
    }
    let _all = places.acquire_many(max_connections as u32).await;
}
