//! The life of a mount's process: starting, readiness, background work and stopping.

mod background;
mod detach;
mod http;
mod metrics;
mod mount_point;
mod mount_table;
mod notify;
mod serve;
mod signals;

pub(crate) use detach::{is_detached, leave_parent, spawn_detached};
pub(crate) use mount_point::unmount;
pub(crate) use mount_table::{TableEntry, mount_at};
pub(crate) use serve::{MountOptions, serve};
pub(crate) use signals::is_ignored;
