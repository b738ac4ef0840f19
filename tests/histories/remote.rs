//! A slow, read-only HTTP cache that tells when it is being asked for bytes.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use super::history::{Time, now};

const DELAY: Duration = Duration::from_millis(15);

#[derive(Default)]
struct State {
    entries: HashMap<String, Vec<u8>>,
    downloads: std::sync::Mutex<Vec<(String, Time, Time)>>,
    is_stopped: AtomicBool,
}

pub struct SlowRemote(SocketAddr, Arc<State>);

impl SlowRemote {
    pub fn serving(entries: impl IntoIterator<Item = (String, Vec<u8>)>) -> Self {
        crate::servers::isolate();
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let state = Arc::new(State { entries: entries.into_iter().collect(), ..State::default() });
        let remote = Self(listener.local_addr().unwrap(), state.clone());
        thread::spawn(move || {
            for client in
                listener.incoming().flatten().take_while(|_| !state.is_stopped.load(SeqCst))
            {
                let state = state.clone();
                thread::spawn(move || answer(client, &state));
            }
        });
        remote
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.0)
    }

    /// For each download of `path`, two times between which its client was waiting for it.
    pub fn downloads(&self, path: &str) -> Vec<(Time, Time)> {
        let all = self.1.downloads.lock().unwrap();
        all.iter().filter(|(asked, ..)| asked == path).map(|&(_, from, to)| (from, to)).collect()
    }
}

impl Drop for SlowRemote {
    fn drop(&mut self) {
        self.1.is_stopped.store(true, SeqCst);
        let _wakes_the_listener = TcpStream::connect(self.0);
    }
}

fn answer(mut client: TcpStream, state: &State) -> io::Result<()> {
    let lines = BufReader::new(&client).lines().map_while(Result::ok);
    let head = Vec::from_iter(lines.take_while(|line| !line.is_empty())).join(" ");
    let [method, path, ..] = head.split(' ').collect::<Vec<_>>()[..] else { return Ok(()) };
    let (entry, asked) = (state.entries.get(path), now());
    thread::sleep(DELAY);
    let (status, body) = entry.map_or((404, &[][..]), |bytes| (200, bytes));
    if method == "GET" && entry.is_some() {
        state.downloads.lock().unwrap().push((path.to_owned(), asked, now()));
    }
    let length = body.len();
    let head =
        format!("HTTP/1.1 {status} -\r\nContent-Length: {length}\r\nConnection: close\r\n\r\n");
    client.write_all(head.as_bytes())?;
    client.write_all(if method == "GET" { body } else { &[] })
}
