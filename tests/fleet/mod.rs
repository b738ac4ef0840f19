//! Hosts that share a remote, through the real binary and real mounts.

mod backends;
mod crowds;
mod defaults;
mod doubts;
mod faults;
pub mod hosts;
mod neighbours;
mod outages;
mod packs;
mod profiles;
mod reading;
mod secrets;
mod sharing;
mod signals;
mod trees;
mod uploads;
mod variables;
