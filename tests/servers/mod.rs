//! Servers for tests, all on loopback. Each stops when it is dropped.

#![allow(dead_code, unused_imports, reason = "each test program uses only some of this")]

mod distance;
mod http_cache;
mod isolation;
mod message;
mod real;

pub use distance::Distance;
pub use http_cache::{Fault, Gate, HttpCache};
pub use isolation::isolate;
pub use message::Request;
pub use real::{Azurite, Minio, Nginx};

/// How long a test waits for something that should happen at once.
const DEADLINE: std::time::Duration = std::time::Duration::from_secs(60);
