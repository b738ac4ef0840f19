//! The stores that a request has come through, so that servers which name each other do not loop.

use std::fmt;

use serde::{Deserialize, Serialize};

const MAX_LEN: usize = 4;

/// Each store is a number other than 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Route([u32; MAX_LEN]);

impl Route {
    /// The HTTP header that carries one.
    pub const HEADER: &str = "digestfs-route";
    /// The header with which a server says that what was put is published.
    pub const STORED: &str = "digestfs-stored";
    pub const NONE: Self = Self([0; MAX_LEN]);
    /// For a question about the server's own store.
    pub const END: Self = Self([1; MAX_LEN]);

    /// On a route that is full, `store` takes the last place.
    pub fn through(mut self, store: u32) -> Self {
        self.0[self.0.iter().position(|&place| place == 0).unwrap_or(MAX_LEN - 1)] = store;
        self
    }

    pub fn has(self, store: u32) -> bool {
        self.0.contains(&store)
    }

    /// Whether a server should answer from its own store alone.
    pub fn has_ended(self) -> bool {
        !self.has(0)
    }

    pub fn parse(text: &str) -> Self {
        let stores = text.split(',').filter_map(|store| u32::from_str_radix(store.trim(), 16).ok());
        stores.fold(Self::NONE, Self::through)
    }
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let stores = self.0.iter().filter(|&&store| store != 0).map(|store| format!("{store:x}"));
        f.write_str(&Vec::from_iter(stores).join(","))
    }
}
