//! Failing disks, killed and stopped processes, and power loss.
//!
//! The sweeps try a sample of the faults, and `DIGESTFS_SEED` shifts which.
//! `DIGESTFS_ALL_FAULTS=1 cargo test faults:: -- --nocapture` tries every kind at every point.

mod power_loss;
mod scenarios;
mod stopped;
mod sweep;
mod syncing;
