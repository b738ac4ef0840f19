//! `digestfs serve`, and a client that sends exactly the bytes that it is given.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;

use rustix::process::Signal;

use super::{Process, Sandbox, eventually};

pub struct Server {
    pub process: Process,
    client: Client,
}

#[derive(Clone)]
pub struct Client {
    pub address: String,
    /// Whole lines, which go with every request.
    pub headers: String,
}

pub struct Answer {
    pub status: u16,
    head: String,
    pub body: Vec<u8>,
}

impl Sandbox {
    /// Serves this store on a free port.
    pub fn serve(&self, arguments: &[&str]) -> Server {
        let mut process = self.start(&[&["serve", "--listen", "127.0.0.1:0"], arguments].concat());
        eventually("the server serves", || {
            assert!(process.is_running(), "cannot serve: {}", process.stderr_so_far());
            process.stderr_so_far().contains("serving")
        });
        Server { client: Client::of(&process.stderr_so_far(), &self.token(&[])), process }
    }

    pub fn token(&self, arguments: &[&str]) -> String {
        self.run(&[&["token"], arguments].concat()).ok().stdout.trim().into()
    }

    /// The same sandbox, whose store has `server` as its remote.
    pub fn with_remote(&self, server: &Client, token: &str) -> Self {
        self.configure("remote", &server.url());
        self.with_variable("DIGESTFS_TOKEN", token)
    }
}

impl Server {
    /// Gives its log.
    pub fn stop(mut self) -> String {
        self.process.signal(Signal::TERM);
        self.process.wait().ok().stderr
    }
}

impl std::ops::Deref for Server {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

impl Client {
    /// A client of the daemon that has written `log`.
    pub fn of(log: &str, token: &str) -> Self {
        let address = log
            .split_once("listening at ")
            .unwrap()
            .1
            .split_once("://")
            .unwrap()
            .1
            .lines()
            .next()
            .unwrap();
        Self { address: address.into(), headers: String::new() }.with_token(token)
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    pub fn with_token(&self, token: &str) -> Self {
        self.anonymous().with_header(&format!("Authorization: Bearer {token}"))
    }

    pub fn anonymous(&self) -> Self {
        Self { address: self.address.clone(), headers: String::new() }
    }

    pub fn with_header(&self, line: &str) -> Self {
        Self { address: self.address.clone(), headers: format!("{}{line}\r\n", self.headers) }
    }

    /// Sends the head of a request, and leaves the rest to the caller.
    pub fn begin(&self, method: &str, path: &str) -> TcpStream {
        let mut stream = TcpStream::connect(&self.address).unwrap();
        let headers = &self.headers;
        let head =
            format!("{method} {path} HTTP/1.1\r\nHost: x\r\nConnection: close\r\n{headers}\r\n");
        stream.write_all(head.as_bytes()).unwrap();
        stream
    }

    pub fn begin_put(&self, path: &str, length: usize) -> TcpStream {
        self.with_header(&format!("Content-Length: {length}")).begin("PUT", path)
    }

    pub fn ask(&self, method: &str, path: &str) -> Answer {
        Answer::read(self.begin(method, path))
    }

    pub fn put(&self, path: &str, body: impl AsRef<[u8]>) -> Answer {
        let mut stream = self.begin_put(path, body.as_ref().len());
        // A refusal may come before all is sent.
        let _ = stream.write_all(body.as_ref());
        Answer::read(stream)
    }

    /// `None` for a miss.
    #[track_caller]
    pub fn get(&self, path: &str) -> Option<Vec<u8>> {
        let answer = self.ask("GET", path);
        (answer.status != 404).then_some(answer).map(|answer| answer.is(200).body)
    }
}

impl Answer {
    pub fn read(stream: impl Read) -> Self {
        let (mut stream, mut head, mut body) = (BufReader::new(stream), String::new(), Vec::new());
        while !head.ends_with("\r\n\r\n") {
            assert!(stream.read_line(&mut head).unwrap() > 0, "the answer ends after {head:?}");
        }
        stream.read_to_end(&mut body).unwrap();
        Self { status: head[9..12].parse().unwrap(), head, body }
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into_owned()
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.head.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "))
    }

    #[track_caller]
    pub fn is(self, status: u16) -> Self {
        assert_eq!(self.status, status, "{:.300}", self.text());
        self
    }

    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        assert!(self.text().contains(text), "no {text:?} in {:.300}", self.text());
        self
    }
}
