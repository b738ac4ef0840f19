//! Telling a service manager how the daemon is doing.

use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

/// Sends `state`, such as `READY=1`, if there is a `NOTIFY_SOCKET`: a path, or `@` and an abstract name.
pub(super) fn notify(state: &str) {
    if let Err(error) = send(state) {
        log::warn!("cannot report to systemd through NOTIFY_SOCKET: {error}");
    }
}

fn send(state: &str) -> io::Result<()> {
    let Some(socket) = std::env::var_os("NOTIFY_SOCKET") else { return Ok(()) };
    let address = match socket.as_encoded_bytes().strip_prefix(b"@") {
        Some(name) => SocketAddr::from_abstract_name(name)?,
        None => SocketAddr::from_pathname(&socket)?,
    };
    UnixDatagram::unbound()?.send_to_addr(format!("{state}\n").as_bytes(), &address).map(drop)
}
