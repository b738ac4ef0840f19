//! Whole directories by digest: storing, copying, serving and keeping them.

mod large;
mod model;
pub mod wire;

mod archives;
mod commands;
mod get;
mod holding;
mod hostile;
mod kernel;
mod namespace;
mod oracle;
mod preserved;
mod put;
mod races;
mod round_trip;
mod shipped;
mod toolchains;
mod tree_mount;
