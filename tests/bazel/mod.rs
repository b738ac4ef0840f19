//! Bazel's view of the mount, and names that travel between hosts.

mod builds;
pub mod entries;
mod hosts;
mod layout;
mod loading;
mod local_races;
mod races;
