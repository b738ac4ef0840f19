//! Bazel's view of the mount, and names that travel between hosts.

#[path = "../servers/mod.rs"]
mod servers;
#[path = "../support/mod.rs"]
mod support;

mod builds;
mod entries;
mod hosts;
mod layout;
mod loading;
mod local_races;
mod races;
