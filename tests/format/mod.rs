//! What must keep its meaning from one version to the next: the store's format, and what people type.

mod frozen;
mod migration;
mod parsers;
