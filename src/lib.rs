//! A verified, bounded, content-addressed cache for build hosts.

mod clock;
mod config;
mod digest;
mod error;
mod id;
mod parallel;
mod progress;
mod remote;
mod seam;
mod store;
mod units;
mod gc;
mod transfer;
mod tree;
mod verify;

pub use digest::Digest;
pub use error::{Error, ErrorKind, Result};
pub use id::{Id, Name};
