//! Build tools and other hosts as clients: the HTTP door, and Go's helper.

#[path = "../servers/mod.rs"]
mod servers;
#[path = "../support/mod.rs"]
mod support;

mod assumptions;
mod clients;
mod go;
mod hosts;
mod races;
mod refusals;
mod routes;
mod setup;
