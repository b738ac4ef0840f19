//! Trees from tar streams and to them, with nothing unpacked to disk.

mod export;
mod import;
mod pax;
mod reader;
mod sparse;

pub(crate) use export::export;
pub(crate) use import::import;

const BLOCK: usize = 512;
