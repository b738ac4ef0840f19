//! Eviction: what is protected, what goes first, and how much has to go.

mod candidates;
mod closure;
mod collector;
mod evict;
mod protection;
mod queue;
mod run;
mod view;

pub(crate) use closure::{Closure, Pin};
pub(crate) use collector::Collector;
pub use run::{GcOptions, GcReport};
