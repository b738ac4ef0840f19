//! What must keep its meaning from one version to the next: the store's format, and what people type.

#[path = "../support/mod.rs"]
mod support;

mod frozen;
mod parsers;
