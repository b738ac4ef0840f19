//! The remote that the settings name, whether to ask it, and how it is doing.

use std::sync::Arc;

use derive_new::new;
use parking_lot::Mutex;

use super::transfers::Direction;
use crate::error::{Error, ErrorKind, Result};
use crate::os::descriptor_limit;
use crate::remote::Remote;
use crate::store::{Area, Areas, Counter, Counters, Dir, RemoteItem, RemoteState, Settings};
use crate::wait::{Asks, Budget, Wait};

const DEFAULT_TRANSFERS: usize = 128;

/// A transfer takes up to five descriptors, and all together get half of those that the process may have.
pub(super) fn most_transfers() -> usize {
    let descriptors = descriptor_limit();
    (descriptors / 10).clamp(1, 1024) as usize
}

#[derive(new)]
#[new(visibility = "pub(super)")]
pub(crate) struct Upstream {
    root: Arc<Dir>,
    settings: Arc<Settings>,
    areas: Arc<Areas>,
    counters: Arc<Counters>,
    remote_state: Arc<RemoteState>,
    #[new(value = "most_transfers()")]
    most_transfers: usize,
    /// With the `instance-credentials` that it was made with.
    #[new(default)]
    current: Mutex<Option<(Arc<Remote>, bool)>>,
    /// Why the last request for a lookup or an upload failed, if it did.
    #[new(default)]
    faults: Mutex<[Option<String>; 2]>,
}

impl Upstream {
    pub fn is_set(&self) -> bool {
        self.settings.get().remote.is_some()
    }

    pub fn takes_uploads(&self) -> bool {
        self.settings.get().uploads()
    }

    /// The right to wait for the remote if there is one, and else for the disk.
    pub fn reach(&self, budget: Budget) -> Result<Wait> {
        if self.is_set() { budget.remote() } else { budget.disk() }
    }

    /// The remote that the settings name at this moment.
    pub fn remote(&self) -> Option<Arc<Remote>> {
        let config = self.settings.get();
        let (address, instance) = (config.remote.as_ref()?, config.instance_credentials);
        let mut current = self.current.lock();
        let replaced = current
            .take_if(|(remote, made_with)| remote.address() != address || *made_with != instance);
        if replaced.is_some() {
            *self.faults.lock() = Default::default();
        }
        let make = || {
            Arc::new(Remote::new(
                address.clone(),
                instance,
                self.root.owner().0,
                self.root.number(),
            ))
        };
        let (remote, _) = current.get_or_insert_with(|| (make(), instance));
        remote.set_transfers(self.width());
        Some(remote.clone())
    }

    /// How many requests to the remote may be under way at once.
    pub fn width(&self) -> usize {
        self.settings.get().transfers.unwrap_or(DEFAULT_TRANSFERS).min(self.most_transfers)
    }

    /// Whether the remote would be asked about `item` now.
    pub fn would_ask(&self, budget: Budget, item: RemoteItem) -> bool {
        match budget.asks {
            Asks::Never => false,
            Asks::Sparingly => self.is_worth_asking(item),
            Asks::Always => self.is_set(),
        }
    }

    pub fn is_worth_asking(&self, item: RemoteItem) -> bool {
        self.is_set() && !self.remote_state.is_noted_absent(item)
    }

    /// Spares mounts the question for a few seconds: the remote lacks `item`, or it was removed here.
    pub fn note_absence(&self, item: RemoteItem) {
        if self.is_set() {
            self.remote_state.note_absence(item);
        }
    }

    /// Runs `request`, remembers a miss, and applies the rule on outages.
    pub fn ask<T>(
        &self,
        wait: Wait,
        item: RemoteItem,
        request: impl FnOnce(&Remote) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let Some(remote) = self.remote() else { return Ok(None) };
        let (was_down, answer) = (remote.outage().is_some(), request(&remote));
        let is_fault =
            |error: &&Error| matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::Refused);
        let fault = answer.as_ref().err().filter(is_fault);
        self.note_request(Direction::Down, fault);
        if let Some(fault) = fault.filter(|_| wait.is_brief) {
            let level = if was_down { log::Level::Debug } else { log::Level::Warn };
            log::log!(level, "a lookup counts as a miss: {fault}");
            return Ok(None);
        }
        if matches!(answer, Ok(None)) && (wait.asks == Asks::Sparingly || wait.is_brief) {
            self.note_absence(item);
        }
        answer
    }

    /// Takes note of how a request to the remote has ended.
    pub(super) fn note_request(&self, direction: Direction, fault: Option<&Error>) {
        self.counters.add(Counter::RemoteErrors, fault.is_some().into());
        // An outage is reported as such, and only while it lasts.
        let is_outage = self.outage().is_some();
        self.faults.lock()[direction as usize] =
            fault.filter(|_| !is_outage).map(ToString::to_string);
    }

    pub fn outage(&self) -> Option<String> {
        self.remote()?.outage()
    }

    /// What is wrong with the remote, as far as this process has seen. A refusal of credentials is
    /// no outage, but an operator needs to hear of it all the same.
    pub fn trouble(&self) -> Option<String> {
        let outage = self.remote()?.outage();
        let [down, up] = self.faults.lock().clone();
        // Another process may have sent what this one could not.
        outage.or(down).or(up.filter(|_| self.areas.entries(Area::Uploads) > 0))
    }
}
