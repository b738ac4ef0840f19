//! The adapter between the kernel and [`crate::fs`], and the only user of `fuser`.
//!
//! A mount's keeper has the [`Connection`], and each of its workers in turn has a [`Session`] on it.

mod bookmarks;
mod connection;
mod convert;
mod device;
mod dispatch;
mod lines;
mod linger;
mod messages;
mod operations;
mod outbox;
mod pool;
mod pruning;
mod replay;
mod replies;
mod session;
mod signals;
mod waiting;

pub(crate) use connection::{Connection, FILESYSTEM_TYPE, Settings, Terms};
pub(crate) use device::Device;
pub(crate) use dispatch::Observer;
pub(crate) use session::Session;
