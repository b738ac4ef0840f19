//! The black-box tests. They are one program, so that they link once and run side by side.

mod bazel;
mod faults;
mod fleet;
mod format;
mod grpc;
mod handover;
mod histories;
mod host;
mod interactions;
mod limits;
mod mount;
mod saves;
mod servers;
mod soak;
mod support;
mod tools;
mod trees;
mod trust;
mod volumes;
