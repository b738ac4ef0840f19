//! The life of a mount's or a server's processes: starting, readiness, background work and stopping.
//!
//! A mount is a supervisor and its workers. The supervisor is the process that was started. It owns all that must
//! outlast an upgrade or a crash, and answers no request. One worker serves the kernel, and with
//! `--listen` another serves HTTP.

mod background;
mod channel;
mod detach;
mod kernel_tree;
mod launch;
mod listeners;
mod log_file;
mod metrics;
mod mount_point;
mod mount_table;
mod notify;
mod process;
mod protocol;
mod reload;
mod restarts;
mod server;
mod signals;
mod state;
mod supervisor;
mod worker;

pub(crate) use detach::detach;
pub(crate) use kernel_tree::{mount_in_kernel, without_kernel};
pub(crate) use listeners::Addresses;
pub(crate) use mount_point::unmount;
pub(crate) use mount_table::{TableEntry, mount_at, require_mount, volumes_below};
pub(crate) use reload::reload;
pub(crate) use server::serve_http;
pub(crate) use signals::is_ignored;
pub(crate) use state::MountOptions;
pub(crate) use supervisor::keep;
pub(crate) use worker::work;
