//! Holds that outlive the process that took them.
//!
//! A lock belongs to an open file description. A mount's supervisor has the descriptions and lends them to
//! each worker, so a worker finds its predecessor's locks in place, and only has to count them again.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use super::{Hold, LockFile, LockKey, Locks, RANGE, set};
use crate::error::{Result, err};

impl Locks {
    pub fn descriptions(&self) -> Vec<BorrowedFd<'_>> {
        self.files.iter().map(|it| it.file.as_fd()).collect()
    }

    /// Carries this process's holds on the [`Self::descriptions`] of the one in `slot`.
    pub(in crate::store) fn inherit(
        &mut self,
        slot: usize,
        descriptions: Vec<OwnedFd>,
    ) -> Result<()> {
        let inode = |file: &File| file.metadata().map(|meta| (meta.dev(), meta.ino())).ok();
        let files = Vec::from_iter(descriptions.into_iter().map(File::from));
        let are_the_same = files.iter().map(inode).eq(self.files.iter().map(|it| inode(&it.file)));
        if !are_the_same && !self.run.is_read_only() {
            return Err(err!(
                Io,
                "the lock files in {:?} have been replaced; mount it again",
                self.run.path()
            ));
        }
        self.files.iter_mut().zip(files).for_each(|(own, file)| own.file = file);
        (self.slot, self.is_inheriting) = (slot, true.into());
        Ok(())
    }

    /// Counts a hold that the worker before this one had. That takes no system call.
    pub fn resume_hold(self: &Arc<Self>, key: LockKey) -> Hold {
        *self.files[key.file()].holds.lock().entry(key.number).or_default() += 1;
        Hold { locks: self.clone(), key }
    }

    /// Ends the holds of earlier workers that this one has not resumed.
    pub(in crate::store) fn release_strays(&self) -> Result<()> {
        self.is_inheriting.store(false, SeqCst);
        for LockFile { file, holds } in &self.files {
            let mut gap = Some(0);
            while let Some(start) = gap {
                let holds = holds.lock();
                let next = holds.range(start..).next().map(|(&number, _)| number);
                // A length of 0 means all the rest.
                if next != Some(start) {
                    set(
                        file,
                        libc::F_UNLCK,
                        start * RANGE,
                        next.map_or(0, |next| (next - start) * RANGE),
                    )?;
                }
                gap = next.map(|number| number + 1);
                parking_lot::MutexGuard::unlock_fair(holds);
            }
        }
        Ok(())
    }
}
