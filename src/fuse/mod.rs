//! The adapter between the kernel and [`crate::fs`], and the only user of `fuser`.

mod convert;
mod dispatch;
mod lines;
mod linger;
mod operations;
mod pool;
mod prune;
mod replies;
mod session;
mod signals;
mod waiting;

pub(crate) use dispatch::Observer;
pub(crate) use session::{FILESYSTEM_TYPE, Mounted, Settings};
