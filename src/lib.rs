//! A verified, bounded, content-addressed cache for build hosts.

mod digest;
mod error;
mod remote;

pub use digest::Digest;
pub use error::{Error, ErrorKind, Result};
