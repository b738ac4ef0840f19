//! Taking a store to the newest format, once something is written that the first cannot hold or protect.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use derive_new::new;

use super::locks::{Domain, Lock, LockKey};
use super::{Dir, Locks, Session, format};
use crate::error::Result;
use crate::seam;
use crate::wait::{Budget, Wait};

#[derive(new)]
#[new(visibility = "pub(super)")]
pub(crate) struct Upgrade {
    root: Arc<Dir>,
    locks: Arc<Locks>,
    session: Arc<Session>,
    #[new(default)]
    is_done: AtomicBool,
}

impl Upgrade {
    /// Keeps others from changing the format or the settings.
    pub(super) fn lock(&self, wait: Wait) -> Result<Lock> {
        self.locks.lock(wait, LockKey::numbered(Domain::Task, 0))
    }

    /// Fails, and names the process, if the step is still to be made and an older release is in its way.
    pub fn require(&self, budget: Budget) -> Result<()> {
        if !self.is_done.load(Ordering::Relaxed) {
            let wait = budget.disk()?;
            self.step(wait, &self.lock(wait)?, || Ok(()), || Ok(()))?;
            self.is_done.store(true, Ordering::Relaxed);
        }
        Ok(())
    }

    /// Makes `change` in a store of the newest format.
    pub(super) fn step(
        &self,
        wait: Wait,
        _: &Lock,
        change: impl FnOnce() -> Result<()>,
        undo: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        if format::version(&self.root)? != Some(format::FIRST) {
            return change();
        }
        self.session.check_no_first_release(wait)?;
        seam::reach("peers-checked");
        format::set_version(&self.root, format::NEWEST)?;
        change()?;
        // One may have started since the first look.
        self.session.check_no_first_release(wait).or_else(|error| {
            undo()?;
            format::set_version(&self.root, format::FIRST).and(Err(error))
        })?;
        log::info!("the store has format 2 from now on, which the first release cannot open");
        Ok(())
    }
}
