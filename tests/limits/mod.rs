//! A cache that bounds itself, and spares what builds need: limits, pins, refs, status and events.

mod common;
mod config;
mod damage;
mod events;
mod full_disk;
mod growth;
mod holds;
mod large;
mod max_size;
mod order;
mod pins;
mod races;
mod refs;
mod refusals;
mod status;
