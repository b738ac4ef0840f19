//! Build tools and other hosts as clients: the HTTP door, and Go's helper.

mod assumptions;
mod clients;
mod go;
mod hosts;
mod races;
mod refusals;
mod routes;
mod setup;
