//! The remote that the settings name: whether to ask it, how it is doing, and one transfer for all who want it.

use std::collections::HashSet;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::Cache;
use crate::address::Address;
use crate::backoff::Backoff;
use crate::digest::Digest;
use crate::error::{Error, ErrorKind, Result, err};
use crate::names::NameKey;
use crate::os::descriptor_limit;
use crate::policy::{Asks, Policy};
use crate::recent::Recent;
use crate::remote::{BRIEF, Credentials, Remote};
use crate::semaphore::Semaphore;
use crate::store::{Area, Counter, Domain, LockKey, RemoteItem, RemoteView};

const DEFAULT_TRANSFERS: usize = 128;
/// How long a transfer may show no sign of life before a waiter starts its own.
const STALL: Duration = Duration::from_secs(10);
const MAX_PAUSE: Duration = Duration::from_millis(100);

#[derive(Clone, Copy)]
pub(super) enum Direction {
    Down,
    Up,
    /// A download of a pack that stores its members, and not the pack.
    Unpack,
}

pub(super) struct Upstream {
    /// With the address and the `instance-credentials` that it was made for.
    current: Mutex<Option<(Arc<Remote>, Address, bool)>>,
    credentials: Mutex<Option<Credentials>>,
    /// Why the last request for a lookup or an upload failed, if it did.
    faults: Mutex<[Option<String>; 2]>,
    /// A download that has its lock keeps descriptors, so a crowd waits here first.
    downloads: Arc<Semaphore>,
    /// How this process's latest transfers ended. Those who waited for one take its outcome, where
    /// they would otherwise each try in turn, and fail as slowly.
    outcomes: Recent<(Instant, Result<()>), 1024>,
    /// What this process has downloaded, and nobody has read through it yet.
    pub unread: Recent<(), 65_536>,
    /// The actions that Bazel has missed in a mount, and has not stored yet.
    pub missed: Recent<(), 4096>,
    /// Names that were served although they are due to be loaded again.
    pub stale: Mutex<HashSet<NameKey>>,
}

impl Default for Upstream {
    fn default() -> Self {
        // A transfer takes up to five descriptors, and all together get half of those that the process may have.
        let downloads = Semaphore::new((descriptor_limit() / 10).clamp(1, 1024) as usize);
        let (current, credentials, faults, outcomes, unread, stale, missed) = Default::default();
        Self { current, credentials, missed, faults, downloads, outcomes, unread, stale }
    }
}

impl Cache {
    pub(crate) fn has_remote(&self) -> bool {
        self.store.config().remote.is_some()
    }

    /// The remote that the settings name at this moment.
    pub(crate) fn remote(&self) -> Option<Arc<Remote>> {
        let config = self.store.config();
        let (address, instance) = (config.remote.as_ref()?, config.instance_credentials);
        let mut current = self.upstream.current.lock();
        let replaced = current
            .take_if(|(_, made_for, made_with)| made_for != address || *made_with != instance);
        if replaced.is_some() {
            *self.upstream.faults.lock() = Default::default();
        }
        let (remote, ..) = current.get_or_insert_with(|| {
            let credentials = self.upstream.credentials.lock().clone();
            (self.new_remote(address, credentials).into(), address.clone(), instance)
        });
        remote.set_transfers(self.transfers());
        Some(remote.clone())
    }

    fn new_remote(&self, address: &Address, credentials: Option<Credentials>) -> Remote {
        let store = (self.store.root.owner().0, self.store.number);
        Remote::new(address.clone(), self.store.config().instance_credentials, credentials, store)
    }

    /// Requests that are under way end with the old ones. Those stay if they work and the new ones do not.
    pub(crate) fn replace_credentials(&self, credentials: Option<Credentials>) -> Result<()> {
        if let Some(old) = self.remote()
            && let Some(address) = &self.store.config().remote
            && let Err(error) = self.new_remote(address, credentials.clone()).ping()
            && old.probe().is_ok()
        {
            return Err(error.about("the server keeps its credentials, since yours do not work"));
        }
        *self.upstream.credentials.lock() = credentials;
        self.upstream.current.lock().take();
        *self.upstream.faults.lock() = Default::default();
        Ok(())
    }

    /// Fails unless the remote answers within ten seconds, or `is_doubted`, within two.
    pub(crate) fn probe(&self, is_doubted: bool) -> Result<()> {
        let Some(remote) = self.remote() else { return Ok(()) };
        let answer = match is_doubted || remote.outage().is_some() {
            true => remote.probe(),
            false => remote.ping(),
        };
        self.note_request(Direction::Down, answer.as_ref().err());
        answer
    }

    pub(crate) fn remote_view(&self) -> RemoteView {
        let has_asked = self.remote().is_some_and(|remote| remote.has_asked());
        RemoteView { has_asked, error: self.trouble() }
    }

    /// How many requests to the remote may be under way at once.
    pub(crate) fn transfers(&self) -> usize {
        self.store
            .config()
            .transfers
            .unwrap_or(DEFAULT_TRANSFERS)
            .min(self.upstream.downloads.limit())
    }

    /// Whether the remote would be asked about `item` now.
    pub(super) fn would_ask(&self, policy: Policy, item: RemoteItem) -> bool {
        policy.asks != Asks::Never
            && self.has_remote()
            && (policy.asks == Asks::Always || !self.store.is_noted_absent(item))
    }

    /// Runs `request` if the policy allows it, remembers a miss, and applies the rule on outages.
    pub(super) fn ask<T>(
        &self,
        policy: Policy,
        item: RemoteItem,
        request: impl FnOnce(&Remote) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let Some(remote) = self.would_ask(policy, item).then(|| self.remote()).flatten() else {
            return Ok(None);
        };
        let _blocking = crate::wait::remote(policy)?;
        let (was_down, answer) = (remote.outage().is_some(), request(&remote));
        let is_fault =
            |error: &&Error| matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::Refused);
        let fault = answer.as_ref().err().filter(is_fault);
        self.note_request(Direction::Down, fault);
        if let Some(fault) = fault.filter(|_| policy.is_brief) {
            let level = if was_down { log::Level::Debug } else { log::Level::Warn };
            log::log!(level, "going on without the remote: {fault}");
            return Ok(None);
        }
        if matches!(answer, Ok(None)) && (policy.asks == Asks::Sparingly || policy.is_brief) {
            self.store.note_absence(item);
        }
        answer
    }

    /// Takes note of how a request to the remote has ended.
    pub(super) fn note_request(&self, direction: Direction, fault: Option<&Error>) {
        self.store.count(Counter::RemoteErrors, fault.is_some().into());
        // An outage is reported as such, and only while it lasts.
        let is_outage = self.outage().is_some();
        self.upstream.faults.lock()[direction as usize] =
            fault.filter(|_| !is_outage).map(ToString::to_string);
    }

    /// Why the remote is down, if this process knows that it is.
    pub(crate) fn outage(&self) -> Option<String> {
        self.remote()?.outage()
    }

    /// What is wrong with the remote, as far as this process has seen. A refusal of credentials is
    /// no outage, but an operator needs to hear of it all the same.
    pub(crate) fn trouble(&self) -> Option<String> {
        let outage = self.remote()?.outage();
        let [down, up] = self.upstream.faults.lock().clone();
        // Another process may have sent what this one could not.
        outage.or(down).or(up.filter(|_| self.store.entries(Area::Uploads) > 0))
    }

    /// Runs `transfer`, unless `is_done` or that of another thread or process makes it needless. Waits for others
    /// as long as they get on, or briefly if the policy says so.
    pub(super) fn transfer_once(
        &self,
        policy: Policy,
        (direction, item): (Direction, RemoteItem),
        is_done: impl Fn() -> Result<bool>,
        transfer: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let (store, Upstream { downloads, outcomes, .. }) = (&self.store, &*self.upstream);
        let key = |turn: u64| {
            let words = [direction as u64, item.hash(), turn].map(u64::to_le_bytes);
            Digest::of(words.as_flattened())
        };
        let (id, began) = (key(0), Instant::now());
        let mut backoff = Backoff::new(if policy.is_brief {
            BRIEF
        } else {
            Duration::from_secs(u32::MAX.into())
        });
        // A stopped process keeps its lock, so taking over means moving on to the next turn's.
        let (mut turn, mut last_heartbeat) = (0, (store.last_heartbeat(item), began));
        let _rights = loop {
            let permit = match direction {
                Direction::Up => None,
                // Loading a save downloads its manifest, which takes a permit.
                _ if matches!(item, RemoteItem::Name(_)) => None,
                _ if let Some(permit) = downloads.try_enter() => Some(permit),
                _ if is_done()? => return Ok(()),
                _ => Some(downloads.enter(policy.is_brief)),
            };
            let lock = store.locks.try_lock(LockKey::of(Domain::Task, key(turn)))?;
            if is_done()? {
                return Ok(());
            }
            if let (Direction::Down | Direction::Unpack, Some((ended, outcome))) =
                (direction, outcomes.get(id))
                && ended > began
            {
                return outcome;
            }
            if let Some(lock) = lock {
                break (Some(lock), permit);
            }
            // Jobs would otherwise meet a silent remote one after the other, and a name is cheap to load twice.
            if policy.gives_up_soon
                && matches!(item, RemoteItem::Name(_))
                && began.elapsed() > STALL / 10
            {
                break (None, permit);
            }
            drop(permit);
            if let Some(cause) = self.remote().and_then(|remote| remote.silence(policy)) {
                return Err(err!(Unavailable, "the remote is down: {cause}"));
            }
            let heartbeat = store.last_heartbeat(item);
            if heartbeat.is_some() && heartbeat != last_heartbeat.0 {
                last_heartbeat = (heartbeat, Instant::now());
            } else if last_heartbeat.1.elapsed() > STALL {
                (turn, last_heartbeat.1) = (turn + 1, Instant::now());
            }
            if !backoff.wait() {
                return Err(err!(Unavailable, "the remote is slow to answer"));
            }
            // Hundreds may wait for one long download, and must leave it the processor.
            thread::sleep((began.elapsed() / 32).min(MAX_PAUSE));
        };
        store.heartbeat(item);
        let result = transfer();
        // What is too long for a tree may still do for a waiter that wants it as a file.
        if !result.as_ref().is_err_and(|error| error.kind() == ErrorKind::NotATree) {
            outcomes.put(id, (Instant::now(), result.clone()), 1);
        }
        result
    }
}
