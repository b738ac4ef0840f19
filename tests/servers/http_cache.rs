//! An HTTP cache in memory that logs its requests and misbehaves on demand.
//!
//! It stores any bytes under any path, so it also stands in for S3 where objects are small.

use std::collections::HashMap;
use std::io::{self, BufReader, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::{DEADLINE, Request};

/// What to do with a request instead of answering it properly.
#[derive(Clone)]
pub enum Fault {
    /// Answers with this status and no body.
    Status(u16),
    /// Answers with this status and this body.
    Reply(u16, String),
    /// Answers with this status and this `Location`.
    Redirect(u16, String),
    /// Closes the connection without an answer.
    Hangup,
    /// Serves other bytes of the right length.
    WrongBytes,
    /// Announces this length, sends the whole body, and closes the connection.
    WrongSize(u64),
    /// Announces no length, and ends the body by closing the connection.
    NoLength,
    /// Closes the connection after this many bytes of the body.
    CutAfter(usize),
    /// Sends the body a byte at a time, with this pause before each.
    Trickle(Duration),
    /// Sends the body in pieces of this size, with this pause before each.
    Pieces(usize, Duration),
    /// As [`Self::NoLength`], and pauses before each half of the body.
    SlowWithoutLength(Duration),
    /// Answers with 200 and a sign-in page.
    Page,
    /// Answers with this status and this `Retry-After`.
    RetryAfter(u16, String),
    /// Encodes the body unless the client asks for `identity`.
    Compress,
    /// Refuses a body without a checksum, as S3 does under Object Lock.
    WantChecksum,
    /// Decides on the answer, then holds it until the gate opens. A PUT is stored only then.
    Hold(Gate),
    /// Sends this many bytes of the body, and the rest when the gate opens.
    HoldAfter(usize, Gate),
}

/// Holds responses until the test opens it. One that stays shut is a stall.
#[derive(Clone, Default)]
pub struct Gate(Arc<(Mutex<GateState>, Condvar)>);

#[derive(Default)]
struct GateState {
    open: bool,
    arrivals: usize,
}

impl Gate {
    pub fn open(&self) {
        self.0.0.lock().unwrap().open = true;
        self.0.1.notify_all();
    }

    /// Waits until `count` responses have reached the gate.
    pub fn await_arrivals(&self, count: usize) {
        let (state, changed) = &*self.0;
        let too_few = |state: &mut GateState| state.arrivals < count;
        let wait = changed.wait_timeout_while(state.lock().unwrap(), DEADLINE, too_few).unwrap().1;
        assert!(!wait.timed_out(), "fewer than {count} requests reached the gate");
    }

    fn pass(&self) {
        let (state, changed) = &*self.0;
        let mut state = state.lock().unwrap();
        state.arrivals += 1;
        changed.notify_all();
        drop(changed.wait_while(state, |state| !state.open));
    }
}

struct Rule {
    method: String,
    target: String,
    times: usize,
    fault: Fault,
}

#[derive(Default)]
struct State {
    entries: HashMap<String, Vec<u8>>,
    log: Vec<Request>,
    rules: Vec<Rule>,
    gates: Vec<Gate>,
    connections: HashMap<usize, TcpStream>,
    takes_ranges: bool,
    stopped: bool,
}

pub struct HttpCache {
    address: SocketAddr,
    state: Arc<Mutex<State>>,
    acceptor: Option<JoinHandle<()>>,
}

impl HttpCache {
    pub fn start() -> Self {
        super::isolate();
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (address, state) = (listener.local_addr().unwrap(), Arc::default());
        let shared = Arc::clone(&state);
        Self { address, state, acceptor: Some(thread::spawn(move || accept(&listener, &shared))) }
    }

    /// `http://127.0.0.1:PORT`
    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    /// Stores `bytes` under a path such as `/cas/<hex>`.
    pub fn insert(&self, path: &str, bytes: impl Into<Vec<u8>>) {
        self.state().entries.insert(path.into(), bytes.into());
    }

    /// From now on, answers a `Range` with those bytes alone.
    pub fn take_ranges(&self) {
        self.state().takes_ranges = true;
    }

    pub fn paths(&self) -> Vec<String> {
        self.state().entries.keys().cloned().collect()
    }

    pub fn remove(&self, path: &str) {
        self.state().entries.remove(path);
    }

    pub fn entry(&self, path: &str) -> Option<Vec<u8>> {
        self.state().entries.get(path).cloned()
    }

    /// Every request so far, oldest first.
    /// An entry under `/ac/`, without the stamp that says when and where it was written.
    pub fn value(&self, path: &str) -> Option<Vec<u8>> {
        let mut entry = self.entry(path)?;
        if let Some((_, &length)) =
            entry.strip_suffix(b"digestfs stamp").and_then(<[u8]>::split_last_chunk)
        {
            entry.truncate(entry.len() - 20 - usize::from(u16::from_le_bytes(length)));
        }
        Some(entry)
    }

    pub fn requests(&self) -> Vec<Request> {
        self.state().log.clone()
    }

    /// How many requests so far match, as for [`Self::fail`].
    pub fn count(&self, method: &str, target: &str) -> usize {
        self.state().log.iter().filter(|request| matches(request, method, target)).count()
    }

    /// Applies `fault` to every request with this method whose target contains `target`.
    /// An empty string matches anything. The oldest matching rule wins.
    pub fn fail(&self, method: &str, target: &str, fault: Fault) {
        self.fail_times(usize::MAX, method, target, fault);
    }

    /// Like [`Self::fail`], for the next `times` matching requests only.
    pub fn fail_times(&self, times: usize, method: &str, target: &str, fault: Fault) {
        let mut state = self.state();
        if let Fault::Hold(gate) | Fault::HoldAfter(_, gate) = &fault {
            state.gates.push(gate.clone());
        }
        state.rules.push(Rule { method: method.into(), target: target.into(), times, fault });
    }

    /// Holds the answer to every matching request until the returned gate opens.
    pub fn hold(&self, method: &str, target: &str) -> Gate {
        let gate = Gate::default();
        self.fail(method, target, Fault::Hold(gate.clone()));
        gate
    }

    /// Forgets every fault. Answers that are already held stay held.
    /// Hangs up on the next request of each connection that is open now, as a restarted proxy does.
    pub fn forget_connections(&self) {
        self.state().connections.clear();
    }

    pub fn heal(&self) {
        self.state().rules.clear();
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }
}

impl Drop for HttpCache {
    fn drop(&mut self) {
        let mut state = self.state();
        state.stopped = true;
        for connection in state.connections.values() {
            let _ = connection.shutdown(Shutdown::Both);
        }
        state.gates.iter().for_each(Gate::open);
        drop(state);
        // A last connection wakes the acceptor.
        if TcpStream::connect(self.address).is_ok() {
            let _ = self.acceptor.take().map(JoinHandle::join);
        }
    }
}

fn matches(request: &Request, method: &str, target: &str) -> bool {
    (method.is_empty() || request.method == method) && request.target.contains(target)
}

fn accept(listener: &TcpListener, state: &Arc<Mutex<State>>) {
    for (id, connection) in listener.incoming().flatten().enumerate() {
        let mut locked = state.lock().unwrap();
        if locked.stopped {
            return;
        }
        locked.connections.insert(id, connection.try_clone().unwrap());
        let state = Arc::clone(state);
        thread::spawn(move || {
            let _ = connection.set_nodelay(true);
            let mut client = BufReader::new(connection);
            while let Ok(true) = serve(&mut client, id, &state) {}
            state.lock().unwrap().connections.remove(&id);
        });
    }
}

/// Answers one request, and says whether the connection can take another.
fn serve(client: &mut BufReader<TcpStream>, id: usize, state: &Mutex<State>) -> io::Result<bool> {
    let request = Request::read(client)?;
    let upload = request.read_body(client)?;
    let (fault, entry, takes_ranges) = {
        let mut state = state.lock().unwrap();
        if !state.connections.contains_key(&id) {
            return Ok(false);
        }
        state.log.push(request.clone());
        let mut rules = state.rules.iter_mut().filter(|rule| rule.times > 0);
        let fault = rules.find(|rule| matches(&request, &rule.method, &rule.target)).map(|rule| {
            rule.times -= 1;
            rule.fault.clone()
        });
        (fault, state.entries.get(request.path()).cloned(), state.takes_ranges)
    };
    if let Some(Fault::Hold(gate)) = &fault {
        gate.pass();
    }
    let (mut status, mut body) = match (&fault, request.method.as_str()) {
        (Some(Fault::Hangup), _) => return Ok(false),
        (
            Some(Fault::Status(status) | Fault::Redirect(status, _) | Fault::RetryAfter(status, _)),
            _,
        ) => (*status, Vec::new()),
        (Some(Fault::Reply(status, text)), _) => (*status, text.clone().into()),
        (Some(Fault::Page), _) => (200, b"<html><form>Sign in</form></html>".into()),
        (Some(Fault::WantChecksum), _) if request.header("content-md5").is_none() => {
            (400, b"<Error><Code>InvalidRequest</Code></Error>".into())
        }
        (_, "GET" | "HEAD") => entry.map_or((404, Vec::new()), |bytes| (200, bytes)),
        (_, "PUT") if request.header("content-length").is_none() => (411, Vec::new()),
        (_, "PUT") => {
            state.lock().unwrap().entries.insert(request.path().into(), upload);
            (200, Vec::new())
        }
        _ => (405, Vec::new()),
    };

    let mut more = String::new();
    if takes_ranges && status == 200 && request.method == "GET" {
        more += "Accept-Ranges: bytes\r\n";
        if let Some((first, last)) = request.range() {
            let last = last.unwrap_or(usize::MAX).min(body.len() - 1);
            more += &format!("Content-Range: bytes {first}-{last}/{}\r\n", body.len());
            (status, body) = (206, body[first..=last].to_vec());
        }
    }
    if matches!(fault, Some(Fault::Compress))
        && request.header("accept-encoding") != Some("identity")
    {
        more += "Content-Encoding: gzip\r\n";
        body.truncate(body.len() / 2);
    }

    let client = client.get_mut();
    client.write_all(head(status, body.len(), fault.as_ref(), &more).as_bytes())?;
    if request.method == "HEAD" {
        return Ok(true);
    }
    send_body(client, &body, fault.as_ref())?;
    Ok(!matches!(
        fault,
        Some(
            Fault::CutAfter(_)
                | Fault::WrongSize(_)
                | Fault::NoLength
                | Fault::SlowWithoutLength(_)
        )
    ))
}

fn head(status: u16, length: usize, fault: Option<&Fault>, more: &str) -> String {
    let headers = match fault {
        Some(Fault::NoLength | Fault::SlowWithoutLength(_)) => "Connection: close".into(),
        Some(Fault::Page) => format!("Content-Length: {length}\r\nContent-Type: text/html"),
        Some(Fault::RetryAfter(_, time)) => format!("Content-Length: 0\r\nRetry-After: {time}"),
        Some(Fault::WrongSize(size)) => format!("Content-Length: {size}\r\nConnection: close"),
        Some(Fault::Redirect(_, location)) => format!("Content-Length: 0\r\nLocation: {location}"),
        _ => format!("Content-Length: {length}"),
    };
    format!("HTTP/1.1 {status} Test\r\nETag: \"test\"\r\n{more}{headers}\r\n\r\n")
}

fn send_body(client: &mut TcpStream, body: &[u8], fault: Option<&Fault>) -> io::Result<()> {
    match fault {
        Some(Fault::WrongBytes) => client.write_all(&Vec::from_iter(body.iter().map(|byte| !byte))),
        Some(Fault::CutAfter(length)) => client.write_all(&body[..body.len().min(*length)]),
        Some(Fault::Trickle(pause)) => send_slowly(client, body, 1, *pause),
        Some(Fault::Pieces(size, pause)) => send_slowly(client, body, *size, *pause),
        Some(Fault::SlowWithoutLength(pause)) => {
            send_slowly(client, body, body.len() / 2 + 1, *pause)
        }
        Some(Fault::HoldAfter(length, gate)) => {
            let (first, rest) = body.split_at(body.len().min(*length));
            client.write_all(first)?;
            gate.pass();
            client.write_all(rest)
        }
        _ => client.write_all(body),
    }
}

fn send_slowly(
    client: &mut TcpStream,
    body: &[u8],
    size: usize,
    pause: Duration,
) -> io::Result<()> {
    body.chunks(size).try_for_each(|piece| {
        thread::sleep(pause);
        client.write_all(piece)
    })
}
