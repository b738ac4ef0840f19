//! Trees from tar streams and to them, with nothing unpacked to disk.

mod decompress;
mod export;
mod import;
mod pax;
mod reader;
mod sparse;

pub(crate) use export::export;
pub(crate) use import::{Expected, import};

const BLOCK: usize = 512;
/// The pax `comment` of a directory that has no time of its own, as a save's root has none.
const UNDATED: &[u8] = b"digestfs: undated";
