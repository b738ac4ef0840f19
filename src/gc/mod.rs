//! Eviction: what is protected, what goes first, and how much has to go.

mod candidates;
mod collector;
mod cover;
mod evict;
mod protection;
mod queue;
mod run;
mod view;

pub(crate) use collector::Collector;
pub(crate) use cover::{Cover, Pin};
pub use run::{GcOptions, GcReport};
