//! The adapter between the kernel and [`crate::mount`], and the only user of `fuser`.
//!
//! A mount's supervisor has the [`Connection`], and each of its workers in turn has a [`Session`] on it.

mod connection;
mod convert;
mod device;
mod dispatch;
mod in_flight;
mod linger;
mod messages;
mod operations;
mod outbox;
mod pool;
mod pruning;
mod queues;
mod replay;
mod replies;
mod session;
mod signals;
mod waiting;

pub(crate) use connection::{Connection, FILESYSTEM_TYPE, Settings, Terms};
pub(crate) use device::Device;
pub(crate) use dispatch::Observer;
pub(crate) use session::Session;
