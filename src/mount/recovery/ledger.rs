//! The file in memory from which a worker learns what its predecessors have told the kernel.
//!
//! A worker may be killed at any instruction, so each change takes effect with one write within one
//! page, which the kernel finishes or never starts. The first page is the header. The others have cells:
//! a role, a length, two spare bytes, the number of the next cell, and a piece of a record.

use std::collections::BTreeSet;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use rustix::fs::{FallocateFlags, fallocate};

use super::records::Record;
use crate::error::{Context, Result, err};

const MAGIC: &[u8; 16] = b"digestfs ledger\0";
/// The byte after the magic.
const IS_INCOMPLETE: usize = MAGIC.len();

const PAGE: usize = 4096;
const CELL: usize = 160;
const CELLS_A_PAGE: u32 = (PAGE / CELL) as u32;
const PIECE: usize = CELL - 8;

const FREE: u8 = 0;
const HEAD: u8 = 1;
/// Counts only while a head leads to it.
const TAIL: u8 = 2;

pub(crate) struct Ledger {
    file: File,
    pages: Mutex<Pages>,
    next_number: AtomicU64,
}

#[derive(Default)]
struct Pages {
    /// For each page, a bit for each cell that is taken.
    taken: Vec<u32>,
    with_space: BTreeSet<u32>,
    /// Those that have been empty since their memory was last given back.
    emptied: BTreeSet<u32>,
}

/// One record's place. Dropping it erases the record.
pub(in crate::mount) struct Row {
    ledger: Arc<Ledger>,
    /// The head first. There are none before the first write.
    cells: Box<[u32]>,
}

pub(in crate::mount) type Rows = Vec<(Row, Record)>;

impl Ledger {
    /// Fails unless a worker can go on with `file`. An empty one is a new mount's.
    pub fn check(file: &File) -> Result<()> {
        let mut is_incomplete = [0];
        file.read_at(&mut is_incomplete, IS_INCOMPLETE as u64)
            .cannot(|| "read the mount's state")?;
        match is_incomplete {
            [0] => Ok(()),
            _ => Err(err!(
                Io,
                "the mount's state is incomplete, because memory ran out; unmount, and mount again"
            )),
        }
    }

    /// Reads all records. No earlier worker has used a number from `first_number` on.
    pub(in crate::mount) fn open(file: File, first_number: u64) -> Result<(Arc<Self>, Rows)> {
        Self::check(&file)?;
        let read = || {
            if file.metadata()?.len() == 0 {
                file.write_all_at(&[&MAGIC[..], &[0]].concat(), 0)?;
            }
            let mut bytes = vec![0; file.metadata()?.len() as usize];
            file.read_exact_at(&mut bytes, 0).map(|()| bytes)
        };
        let bytes = read().cannot(|| "read the mount's state")?;
        let records = decode(&bytes)
            .filter(|_| bytes.starts_with(MAGIC))
            .ok_or_else(|| err!(Io, "the mount's state is damaged; unmount, and mount again"))?;

        let mut pages = Pages::default();
        (PAGE..bytes.len()).step_by(PAGE).for_each(|_| _ = pages.add_page());
        records.iter().flat_map(|(cells, _)| cells).for_each(|&cell| pages.take(cell));
        pages.emptied = pages.with_space.clone();
        let ledger = Arc::new(Self { file, pages: pages.into(), next_number: first_number.into() });
        let row = |cells| Row { ledger: ledger.clone(), cells };
        let rows = records.into_iter().map(|(cells, record)| (row(cells), record)).collect();
        Ok((ledger, rows))
    }

    /// A number for a handle or a staged inode, which no worker of this mount uses again.
    pub(in crate::mount) fn new_number(&self) -> u64 {
        self.next_number.fetch_add(1, Ordering::Relaxed)
    }

    pub(in crate::mount) fn blank_row(self: &Arc<Self>) -> Row {
        Row { ledger: self.clone(), cells: Box::default() }
    }

    pub(in crate::mount) fn add(self: &Arc<Self>, record: &Record) -> Row {
        let mut row = self.blank_row();
        row.write(record);
        row
    }

    /// Gives the memory of empty pages back.
    pub(in crate::mount) fn shrink(&self) {
        let emptied = std::mem::take(&mut self.pages.lock().emptied);
        for page in emptied {
            let pages = self.pages.lock();
            if pages.taken[page as usize] == 0 {
                let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
                let _ =
                    fallocate(&self.file, hole, offset(page * CELLS_A_PAGE) as u64, PAGE as u64);
            }
        }
    }

    /// A failure does not stop this worker, but no other may take over from it.
    fn write(&self, cell: u32, bytes: &[u8]) {
        if let Err(cause) = self.file.write_all_at(bytes, offset(cell) as u64)
            && Self::check(&self.file).is_ok()
        {
            log::error!("cannot record the mount's state, so it will not survive a crash: {cause}");
            let _ = self.file.write_all_at(&[1], IS_INCOMPLETE as u64);
        }
    }

    fn free(&self, cells: &[u32]) {
        cells.iter().for_each(|&cell| self.pages.lock().free(cell));
    }
}

impl Row {
    /// Replaces the record, all at once.
    pub fn write(&mut self, record: &Record) {
        let Self { ledger, cells: old } = self;
        let bytes = postcard::to_allocvec(record).unwrap_or_default();
        let fresh = std::iter::repeat_with(|| ledger.pages.lock().take_lowest());
        let cells = old.first().copied().into_iter().chain(fresh);
        let cells: Box<[u32]> = cells.take(bytes.len().div_ceil(PIECE)).collect();
        let mut next = 0u32;
        for (index, piece) in bytes.chunks(PIECE).enumerate().rev() {
            let start = [if index == 0 { HEAD } else { TAIL }, piece.len() as u8, 0, 0];
            ledger.write(cells[index], &[&start, &next.to_le_bytes(), piece].concat());
            next = cells[index] + 1;
        }
        ledger.free(std::mem::replace(old, cells).get(1..).unwrap_or_default());
    }
}

impl Drop for Row {
    fn drop(&mut self) {
        self.cells.first().inspect(|&&head| self.ledger.write(head, &[FREE]));
        self.ledger.free(&self.cells);
    }
}

impl Pages {
    fn add_page(&mut self) -> u32 {
        let page = self.taken.len() as u32;
        self.taken.push(0);
        self.with_space.insert(page);
        page
    }

    fn take_lowest(&mut self) -> u32 {
        let page = self.with_space.first().copied().unwrap_or_else(|| self.add_page());
        let cell = page * CELLS_A_PAGE + self.taken[page as usize].trailing_ones();
        self.take(cell);
        cell
    }

    fn take(&mut self, cell: u32) {
        let page = cell / CELLS_A_PAGE;
        self.taken[page as usize] |= 1 << (cell % CELLS_A_PAGE);
        if self.taken[page as usize].count_ones() == CELLS_A_PAGE {
            self.with_space.remove(&page);
        }
    }

    fn free(&mut self, cell: u32) {
        let page = cell / CELLS_A_PAGE;
        self.taken[page as usize] &= !(1 << (cell % CELLS_A_PAGE));
        self.with_space.insert(page);
        if self.taken[page as usize] == 0 {
            self.emptied.insert(page);
        }
    }
}

fn offset(cell: u32) -> usize {
    PAGE + (cell / CELLS_A_PAGE) as usize * PAGE + (cell % CELLS_A_PAGE) as usize * CELL
}

/// Every record, with its cells.
fn decode(bytes: &[u8]) -> Option<Vec<(Box<[u32]>, Record)>> {
    let all = (0..).take_while(|&cell| offset(cell) < bytes.len());
    let record_at = |head: u32| {
        let (mut cells, mut encoded, mut next) = (Vec::new(), Vec::new(), Some(head));
        while let Some(cell) = next.filter(|_| cells.len() <= bytes.len() / CELL) {
            let (&[_, len, _, _, ref link @ ..], rest) =
                bytes.get(offset(cell)..)?.split_first_chunk::<8>()?;
            cells.push(cell);
            encoded.extend(rest.get(..len.into())?);
            next = u32::from_le_bytes(*link).checked_sub(1);
        }
        Some((cells.into(), postcard::from_bytes(&encoded).ok()?))
    };
    all.filter(|&cell| bytes[offset(cell)] == HEAD).map(record_at).collect()
}

#[cfg(test)]
mod tests;
