//! A verified, bounded, content-addressed cache for build hosts.
//!
//! Objects are stored under the SHA-256 of their bytes, and whole directories as trees. A [`Cache`]
//! works on the same store as the `digestfs` command and its FUSE mounts, at the same time, and
//! obeys the same limits and holds.
//!
//! ```
//! use std::io::Read;
//!
//! use digestfs::{Cache, Digest, ErrorKind};
//!
//! # let directory = tempfile::tempdir()?;
//! # let path = directory.path();
//! let cache = Cache::open_or_create(path)?;
//! let digest = Digest::of("hello\n");
//! let hold = cache.put(&b"hello\n"[..], Some(digest))?;
//!
//! let mut text = String::new();
//! cache.read(digest)?.read_to_string(&mut text)?;
//! assert_eq!(text, "hello\n");
//!
//! assert_eq!(cache.remove(digest).unwrap_err().kind(), ErrorKind::Busy);
//! drop(hold);
//! cache.remove(digest)?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! The features `cli` and `network` are on by default. Without them, the crate builds no command line,
//! FUSE or TLS, and its only kind of remote is `file://`.

#![cfg_attr(not(all(feature = "cli", feature = "network")), allow(dead_code, unused_imports))]

// A module imports only from the groups below its own.
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;

#[cfg(feature = "cli")]
mod daemon;

#[cfg(feature = "cli")]
mod fuse;

#[cfg(feature = "cli")]
mod erofs;
#[cfg(feature = "cli")]
mod go;
#[cfg(feature = "cli")]
mod mount;
#[cfg(feature = "cli")]
mod server;

mod cache;

mod verify;

mod files;
mod gc;
mod remote;

mod pack;

mod tree;

mod store;

mod address;
mod backoff;
mod clock;
mod config;
mod digest;
mod error;
mod failpoint;
mod handover;
mod id;
mod names;
mod os;
mod parallel;
mod policy;
mod progress;
mod recent;
mod route;
mod semaphore;
mod single_flight;
mod units;
mod wait;

pub use cache::{Cache, Hold, Object};
pub use digest::Digest;
pub use error::{Error, ErrorKind, Result};
pub use gc::{GcOptions, GcReport};
pub use id::{Id, Name};
pub use verify::{Finding, VerifyReport};
