//! What the filesystem asks of the kernel, and the backing files that the kernel keeps for it.

use std::fs::File;
use std::sync::Arc;

use super::Fs;
use super::recovery::ledger::Row;
use super::recovery::records::Record;

pub(crate) trait Kernel: Send + Sync {
    /// Lets the kernel read `file` by itself, where that is allowed.
    fn open_backing(&self, file: &File) -> Option<u32>;

    fn close_backing(&self, id: u32);

    /// Those of `inodes` that certainly are not open, mapped or running anywhere.
    fn unused(&self, inodes: &[u64]) -> Vec<u64>;

    /// The mount's `st_dev`.
    fn device_number(&self) -> Option<u64>;
}

/// The kernel keeps the file open until this is dropped, whatever becomes of the worker.
pub(super) struct Backing {
    kernel: Arc<dyn Kernel>,
    pub id: u32,
    _row: Row,
}

impl Fs {
    pub(super) fn open_backing(&self, file: &File) -> Option<Backing> {
        let id = self.kernel.open_backing(file)?;
        Some(self.resume_backing(id, self.ledger.add(&Record::Backing(id))))
    }

    pub(super) fn resume_backing(&self, id: u32, _row: Row) -> Backing {
        Backing { kernel: self.kernel.clone(), id, _row }
    }

    /// Closes those that a worker has opened just before it crashed. The kernel counts its ids up, so
    /// they lie just below a new one.
    pub(super) fn close_unrecorded_backings(&self, is_recorded: impl Fn(u32) -> bool) {
        const MAX_OPENED_MEANWHILE: u32 = 1024;
        let any_file = rustix::fs::memfd_create("probe", rustix::fs::MemfdFlags::CLOEXEC);
        let Some(new) = any_file.ok().and_then(|file| self.kernel.open_backing(&file.into()))
        else {
            return;
        };
        let recent = new.saturating_sub(MAX_OPENED_MEANWHILE).max(1)..=new;
        recent.filter(|&id| !is_recorded(id)).for_each(|id| self.kernel.close_backing(id));
    }
}

impl Drop for Backing {
    fn drop(&mut self) {
        self.kernel.close_backing(self.id);
    }
}
