//! Evicting whenever a write finds no room.

use std::sync::Arc;
use std::time::Instant;

use derive_new::new;

use crate::error::{ErrorKind, Result};
use crate::gc::Collector;
use crate::namespace::NameKey;
use crate::store::{BLOCK, LOCK_PATIENCE, NameVersion, Names, Record};
use crate::units::size;
use crate::wait::{Budget, Wait};

#[derive(new)]
pub(super) struct Room {
    collector: Arc<Collector>,
    names: Arc<Names>,
}

impl Room {
    /// Runs `write`, which needs about `bytes` of space, and evicts until it succeeds or nothing
    /// more can go.
    pub fn with<T>(
        &self,
        budget: Budget,
        bytes: u64,
        mut write: impl FnMut() -> Result<T>,
    ) -> Result<T> {
        /// A disk that is still full after this many evictions is not going to be helped by more.
        const MOST_DISK_ERRORS: u32 = 12;
        let wanted = bytes.max(2 * BLOCK);
        let (mut disk_errors, mut first_retry) = (0, None);
        loop {
            let error = match write() {
                Err(error) if error.kind() == ErrorKind::Full => error,
                outcome => return outcome,
            };
            let wait = budget.disk()?;
            let may_retry = if error.errno().is_some() {
                // The limits saw room, so something else has filled the disk.
                disk_errors += 1;
                disk_errors <= MOST_DISK_ERRORS
                    && self.collector.free_disk(wait, wanted << (disk_errors - 1))?
            } else {
                self.collector.make_room(wait, wanted)?
            };
            if !may_retry || first_retry.get_or_insert_with(Instant::now).elapsed() > LOCK_PATIENCE
            {
                let cause = match bytes > 1 << 20 {
                    true => format!("too little can be evicted for {} more", size(bytes)),
                    false => "nothing more can be evicted".to_owned(),
                };
                return Err(error.cure(format_args!(
                    "{cause}: `digestfs status` shows what is pinned, held, staged or waiting for upload; unpin \
                     something, or raise max-size"
                )));
            }
        }
    }

    /// Gives a name `record`, unless it has changed since `version`. `user` waits for its upload.
    pub fn swap_name(
        &self,
        wait: Wait,
        name: &NameKey,
        version: NameVersion,
        record: &Record,
        user: Option<u32>,
    ) -> Result<bool> {
        let mut prepared = self.with(*wait, 0, || self.names.prepare(wait, record, user))?;
        self.with(*wait, 0, || self.names.swap(wait, name, version, Some(&mut prepared), || true))
    }
}
