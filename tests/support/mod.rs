//! What the black-box tests share: a sandbox with a store, the real binary, and real mounts.

#![allow(dead_code, unused_imports, reason = "each test crate uses a part")]

mod failpoints;
pub mod grpc;
mod mount;
mod process;
mod sandbox;
mod server;

use std::io;
use std::time::{Duration, Instant};

pub use failpoints::{Failpoints, Pause};
pub use mount::{Crashes, Mount};
pub use process::{Outcome, Process, Relative};
pub use sandbox::{Sandbox, Test};
pub use server::{Answer, Client, Server};

pub const BINARY: &str = env!("CARGO_BIN_EXE_digestfs");
pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;

/// Some bytes and their digest.
#[derive(Clone)]
pub struct Blob {
    pub bytes: Vec<u8>,
    pub hex: String,
}

impl Blob {
    pub fn of(bytes: impl Into<Vec<u8>>) -> Self {
        use sha2::Digest;
        let bytes = bytes.into();
        Self { hex: hex::encode(sha2::Sha256::digest(&bytes)), bytes }
    }

    /// The same bytes for the same seed and size.
    pub fn seeded(seed: u64, size: usize) -> Self {
        let mut bytes = vec![0; size];
        fastrand::Rng::with_seed(seed).fill(&mut bytes);
        Self::of(bytes)
    }
}

/// Polls until `holds`, and fails the test after 30 seconds.
#[track_caller]
pub fn eventually(what: &str, holds: impl FnMut() -> bool) {
    within(Duration::from_secs(30), what, holds);
}

#[track_caller]
pub fn within(time: Duration, what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + time;
    while !holds() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// Closes `file` and reports the verdict, which dropping it would not.
pub fn close(file: std::fs::File) -> io::Result<()> {
    use std::os::fd::IntoRawFd;
    // SAFETY: the descriptor was the file's own, and is not used again.
    match unsafe { libc::close(file.into_raw_fd()) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// The error number of a call that should have failed.
#[track_caller]
pub fn errno<T>(result: io::Result<T>) -> i32 {
    result.err().expect("the call succeeded").raw_os_error().expect("no error number")
}

/// A number from the environment, for the long form of a test.
pub fn variable(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().expect(name))
}
