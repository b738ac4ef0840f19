//! Keeping a view of the protections up to date, and removing objects under a last look at it.
//!
//! Walking a tree and reading the pins are slow, or wait for other processes. So they happen under
//! neither the view's mutex nor a digest's lock: a last look that needs one gives up, and is
//! repeated afterwards.

use std::time::{Duration, SystemTime};

use parking_lot::{Mutex, MutexGuard};

use super::closure::{Closure, Pin};
use super::view::{Lack, View};
use crate::digest::Digest;
use crate::error::Result;
use crate::failpoint;
use crate::store::{Area, Cause, Look, PinReader, Protector, Removal, Store};

/// How long a last look waits for the view.
const GLANCE: Duration = Duration::from_millis(10);
/// An object counts as busy if the protections change under this many last looks in a row.
const MAX_LOOKS: usize = 1000;

#[derive(Default)]
pub(super) struct Protections {
    view: Mutex<View>,
    /// Locked through all slow work, so that threads share it.
    reader: Mutex<PinReader>,
}

impl Protections {
    /// Every protection that began before this call and has not ended, and perhaps holds on trees
    /// that have.
    pub fn current(&self, store: &Store) -> Result<MutexGuard<'_, View>> {
        loop {
            // Each thread waits for a stopped editor by itself, so that the waits do not add up.
            store.audit(Area::PINS)?;
            let mut reader = self.reader.lock();
            let mut view = self.view.lock();
            let Some(lack) = view.refresh(store)? else { return Ok(view) };
            drop(view);
            match lack {
                Lack::Pins => self.read_pins(store, &mut reader)?,
                Lack::Uploads => {
                    let (version, roots) = (store.kept_trees_version(), store.kept_trees()?);
                    self.view.lock().adopt_uploads(version, roots);
                }
                Lack::Trees(roots) => {
                    for root in roots {
                        let closure = Closure::of(store, root)?;
                        self.view.lock().adopt_tree(root, closure);
                    }
                }
            }
        }
    }

    fn read_pins(&self, store: &Store, reader: &mut PinReader) -> Result<()> {
        let (version, changes) = reader.changes(store)?;
        failpoint::reach("pins-read");
        let pins = changes.iter().map(|(name, bytes)| {
            let pin = bytes.as_ref().map(|bytes| Pin::from_record(store, bytes));
            Ok((name.clone(), pin.transpose()?))
        });
        let pins = pins.collect::<Result<_>>().inspect_err(|_| reader.take_back(changes))?;
        self.view.lock().adopt_pins(version, pins);
        Ok(())
    }

    /// Makes the view forget the holds that have ended.
    pub fn drop_ended_holds(&self) {
        self.view.lock().relist_holds();
    }

    /// As the store's remover does, with a look at what temporary roots, held trees and pins protect.
    pub fn remove(
        &self,
        store: &Store,
        digest: Digest,
        cause: Cause,
        last_used: Option<SystemTime>,
        timeout: Duration,
    ) -> Result<Removal> {
        let look = || match self.view.try_lock_for(GLANCE) {
            Some(mut view) => view.last_look(store, digest, cause),
            None => Ok(Look::Unsure),
        };
        for _ in 0..MAX_LOOKS {
            match store.remove_object(digest, cause, last_used, timeout, look)? {
                Some(removal) => return Ok(removal),
                None => drop(self.current(store)?),
            }
        }
        Ok(Removal::Protected(Protector::Hold(None)))
    }

    /// Gives back the memory of trees that have not been protected for a while.
    pub fn forget_idle(&self, store: &Store) -> Result<()> {
        self.view.lock().forget_idle(store)
    }
}
