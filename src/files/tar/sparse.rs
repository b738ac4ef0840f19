//! A sparse file of an archive, which has only the pieces between its holes.

use std::collections::VecDeque;
use std::io::{self, Read};
use std::ops::Range;

/// The whole file, with zeros for its holes.
pub(super) struct Filled<R> {
    stored: R,
    pieces: VecDeque<Range<u64>>,
    position: u64,
    size: u64,
}

impl<R: Read> Filled<R> {
    /// `None` unless the pieces, each an offset and a length, are in order and within `size`.
    pub fn new(stored: R, pieces: &[[u64; 2]], size: u64) -> Option<Self> {
        let pieces = pieces.iter().map(|&[offset, len]| Some(offset..offset.checked_add(len)?));
        let mut pieces = pieces.collect::<Option<VecDeque<_>>>()?;
        pieces.retain(|piece| !piece.is_empty());
        let bounds = pieces.iter().flat_map(|piece| [piece.start, piece.end]).chain([size]);
        bounds.is_sorted().then_some(Self { stored, pieces, position: 0, size })
    }
}

impl<R: Read> Read for Filled<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.pieces.pop_front_if(|piece| piece.end == self.position);
        let piece = self.pieces.front().cloned().unwrap_or(self.size..self.size);
        let is_hole = self.position < piece.start;
        let left = if is_hole { piece.start } else { piece.end } - self.position;
        let len = left.min(buffer.len() as u64) as usize;
        match is_hole {
            true => buffer[..len].fill(0),
            false => self.stored.read_exact(&mut buffer[..len])?,
        }
        self.position += len as u64;
        Ok(len)
    }
}
