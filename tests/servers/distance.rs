//! A proxy that puts a server at a distance.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

/// Delays whatever a client sends by a whole round trip. Connecting is free, and so is bandwidth.
pub struct Distance {
    address: SocketAddr,
    state: Arc<State>,
}

#[derive(Default)]
struct State {
    stopped: AtomicBool,
    requests: AtomicUsize,
    bytes_sent: AtomicUsize,
}

impl Distance {
    /// `server` is `http://127.0.0.1:PORT`.
    pub fn to(server: &str, round_trip: Duration) -> Self {
        super::isolate();
        let server: SocketAddr = server.trim_start_matches("http://").parse().unwrap();
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (address, state) = (listener.local_addr().unwrap(), Arc::<State>::default());
        let shared = state.clone();
        thread::spawn(move || {
            let clients = listener.incoming().flatten();
            for client in clients.take_while(|_| !shared.stopped.load(Ordering::SeqCst)) {
                let state = shared.clone();
                thread::spawn(move || {
                    relay(&client, &TcpStream::connect(server)?, round_trip, &state)
                });
            }
        });
        Self { address, state }
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    /// How many requests have passed since the last call.
    pub fn take_requests(&self) -> usize {
        self.state.requests.swap(0, Ordering::SeqCst)
    }

    /// How many bytes clients have sent since the last call.
    pub fn take_bytes_sent(&self) -> usize {
        self.state.bytes_sent.swap(0, Ordering::SeqCst)
    }
}

impl Drop for Distance {
    fn drop(&mut self) {
        self.state.stopped.store(true, Ordering::SeqCst);
        let _ = TcpStream::connect(self.address);
    }
}

fn relay(client: &TcpStream, server: &TcpStream, delay: Duration, state: &State) -> io::Result<()> {
    client.set_nodelay(true).and(server.set_nodelay(true))?;
    let (sender, on_the_way) = mpsc::sync_channel::<(Instant, Vec<u8>)>(256);
    thread::scope(|scope| {
        scope.spawn(move || {
            for (due, bytes) in on_the_way {
                thread::sleep(due.saturating_duration_since(Instant::now()));
                if (&*server).write_all(&bytes).is_err() {
                    break;
                }
            }
            server.shutdown(Shutdown::Both)
        });
        scope.spawn(|| {
            let _ = io::copy(&mut io::BufReader::with_capacity(256 << 10, server), &mut &*client);
            client.shutdown(Shutdown::Both)
        });
        let (sender, mut buffer) = (sender, vec![0; 256 << 10]);
        while let Ok(len @ 1..) = (&*client).read(&mut buffer) {
            let mut lines = buffer[..len].split(|&byte| byte == b'\r');
            let is_request = lines.next().is_some_and(|line| line.ends_with(b" HTTP/1.1"));
            state.requests.fetch_add(is_request.into(), Ordering::SeqCst);
            state.bytes_sent.fetch_add(len, Ordering::SeqCst);
            if sender.send((Instant::now() + delay, buffer[..len].to_vec())).is_err() {
                break;
            }
        }
    });
    Ok(())
}
