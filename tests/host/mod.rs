//! digestfs on a build host: daemons, systemd, many users, containers, metrics and packaging.

mod containers;
mod daemon;
mod destinations;
mod examples;
mod helper;
mod holding;
mod ids;
mod manuals;
mod metrics;
mod mishaps;
mod reasons;
mod rootless;
mod saves;
pub mod shared;
mod story;
mod systemd;
mod through_mount;
mod tools;
mod unit;
mod users;

use std::path::{Path, PathBuf};

use crate::support::Sandbox;

fn project_file(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// How many digestfs mounts are stacked at `path`, in this thread's mount namespace.
fn mounts_at(path: impl AsRef<Path>) -> usize {
    let table = std::fs::read("/proc/thread-self/mounts").unwrap();
    let wanted = format!(" {} fuse.digestfs ", path.as_ref().display());
    String::from_utf8_lossy(&table).matches(&wanted).count()
}

/// Has the store's daemons in the background killed at the end of the test.
fn adopt_daemons(sandbox: &Sandbox) -> Vec<u32> {
    let status = sandbox.status();
    let mounts = status["mounts"].as_array().unwrap();
    let pids = Vec::from_iter(mounts.iter().map(|mount| mount["pid"].as_u64().unwrap() as u32));
    pids.iter().for_each(|&pid| sandbox.adopt(pid));
    pids
}
