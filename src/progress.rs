//! How long work tells whoever waits for it how far it has come.

/// Receives the progress of a long operation, from any of its threads. `()` ignores it.
pub(crate) trait Progress: Sync {
    /// This many more items are known to lie ahead.
    fn expect(&self, _items: u64) {}

    /// One more item is done.
    fn advance(&self) {}
}

impl Progress for () {}
