//! The life of a mount's or a server's process: starting, readiness, background work and stopping.

mod background;
mod detach;
mod listeners;
mod metrics;
mod mount_point;
mod mount_table;
mod notify;
mod serve;
mod server;
mod signals;

pub(crate) use detach::{is_detached, leave_parent, spawn_detached};
pub(crate) use listeners::Addresses;
pub(crate) use mount_point::unmount;
pub(crate) use mount_table::{TableEntry, mount_at};
pub(crate) use serve::{MountOptions, serve};
pub(crate) use server::serve_http;
pub(crate) use signals::is_ignored;
