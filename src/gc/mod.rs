//! Eviction: what is protected, what goes first, and how much has to go.

mod candidates;
mod collector;
mod evict;
mod protection;
mod queue;
mod run;

pub(crate) use collector::Collector;
pub use run::{GcOptions, GcReport};
