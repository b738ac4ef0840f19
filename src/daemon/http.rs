//! Just enough HTTP for a scraper: one request a connection, and no body.
//!
//! The listener shares its process with the mount, so a client's time, bytes and threads are bounded.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use http::StatusCode;

const CONNECTIONS: usize = 8;
const LONGEST_HEAD: usize = 16 << 10;
const PATIENCE: Duration = Duration::from_secs(5);

pub(super) struct Page {
    pub status: StatusCode,
    pub content_type: &'static str,
    pub body: String,
}

impl Page {
    pub fn line(status: StatusCode, line: impl std::fmt::Display) -> Self {
        Self { status, content_type: "text/plain; charset=utf-8", body: format!("{line}\n") }
    }
}

/// Answers each request with the page for its path, until the process ends.
pub(super) fn serve(
    listener: TcpListener,
    page_at: impl Fn(&str) -> Page + Send + Sync + 'static,
) -> io::Result<()> {
    let shared = Arc::new((listener, page_at));
    (0..CONNECTIONS).try_for_each(|_| {
        let shared = shared.clone();
        let accept = move || {
            let (listener, page_at) = &*shared;
            for stream in listener.incoming() {
                match stream {
                    // A client that has hung up needs no answer.
                    Ok(stream) => drop(answer(stream, page_at)),
                    // Descriptors may have run out for a while.
                    Err(_) => thread::sleep(Duration::from_millis(100)),
                }
            }
        };
        thread::Builder::new().name("metrics".into()).spawn(accept).map(drop)
    })
}

fn answer(mut stream: TcpStream, page_at: impl Fn(&str) -> Page) -> io::Result<()> {
    let head = read_head(&mut stream)?;
    let mut words = head.split_whitespace();
    let (method, target) = (words.next(), words.next().unwrap_or_default());
    let Page { status, content_type, body } = match method {
        Some("GET" | "HEAD") => page_at(target.split('?').next().unwrap_or_default()),
        _ => Page::line(StatusCode::NOT_IMPLEMENTED, "use GET"),
    };
    let (length, body) = (body.len(), if method == Some("HEAD") { "" } else { &body });
    let response = format!(
        "HTTP/1.1 {status}\r\nContent-Type: {content_type}\r\nContent-Length: {length}\r\n\
         Connection: close\r\n\r\n{body}"
    );
    stream.set_write_timeout(Some(PATIENCE))?;
    stream.write_all(response.as_bytes())
}

/// Reads up to the first empty line.
fn read_head(stream: &mut TcpStream) -> io::Result<String> {
    let deadline = Instant::now() + PATIENCE;
    let (mut head, mut chunk) = (String::new(), [0; 1024]);
    while !head.contains("\n\r\n") && !head.contains("\n\n") {
        // Once the time is up this fails, because a timeout of zero is refused.
        stream.set_read_timeout(Some(deadline.saturating_duration_since(Instant::now())))?;
        let length = stream.read(&mut chunk)?;
        if length == 0 || head.len() > LONGEST_HEAD {
            return Err(io::ErrorKind::InvalidData.into());
        }
        head += &String::from_utf8_lossy(&chunk[..length]);
    }
    Ok(head)
}
