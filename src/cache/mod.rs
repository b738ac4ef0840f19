//! The cache as its users see it: the store first, then the remote, within the limits.
//!
//! `api` is the library's face. The other files each add one concern to [`Cache`], for the mount and
//! the commands.

mod api;
mod control;
mod directories;
mod fetch;
mod import;
mod loading;
mod names;
mod reading;
mod recent;
mod sharing;
mod status;
mod trees;
mod upkeep;
mod upload;
mod writing;

use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;

pub use api::{Hold, Object};
pub(crate) use control::{Request, Response};
pub(crate) use fetch::Asker;
pub(crate) use import::Import;
pub(crate) use names::{Condition, NameWrite};
pub(crate) use reading::missing;
pub(crate) use status::Status;
pub(crate) use trees::is_present;
pub(crate) use upkeep::Upkeep;

use crate::error::Result;
use crate::gc::Collector;
use crate::remote::Remote;
use crate::store::{Area, Counter, IfAbsent, Store};

/// A handle on a store, which it shares with any number of mounts and other processes.
///
/// Clones are cheap, and all methods may be called from any thread.
#[derive(Clone)]
pub struct Cache {
    store: Arc<Store>,
    inner: Arc<Inner>,
}

struct Inner {
    collector: Collector,
    checked: reading::Checked,
    trees: trees::Known,
    directories: directories::Decoded,
    outcomes: sharing::Outcomes,
    refreshes: loading::Refreshes,
    delivered: upload::Delivered,
    setbacks: upload::Setbacks,
    /// With the `instance-credentials` that it was made with.
    remote: Mutex<Option<(Arc<Remote>, bool)>>,
    /// Why the last request for a lookup or an upload failed, if it did.
    remote_faults: Mutex<[Option<String>; 2]>,
}

impl Cache {
    pub(crate) fn at(path: &Path, if_absent: IfAbsent) -> Result<Self> {
        let store = Arc::new(Store::open(path, if_absent)?);
        store.settings.load()?;
        let inner = Inner {
            collector: Collector::new(store.clone()),
            checked: Default::default(),
            trees: Default::default(),
            directories: Default::default(),
            outcomes: Default::default(),
            refreshes: Default::default(),
            delivered: Default::default(),
            setbacks: Default::default(),
            remote: Mutex::default(),
            remote_faults: Mutex::default(),
        };
        Ok(Self { store, inner: Arc::new(inner) })
    }

    pub(crate) fn store(&self) -> &Arc<Store> {
        &self.store
    }

    pub(crate) fn collector(&self) -> &Collector {
        &self.inner.collector
    }

    pub(crate) fn has_remote(&self) -> bool {
        self.store.settings.get().remote.is_some()
    }

    /// The remote that the settings name at this moment.
    pub(crate) fn remote(&self) -> Option<Arc<Remote>> {
        let config = self.store.settings.get();
        let (address, instance) = (config.remote.as_ref()?, config.instance_credentials);
        let mut current = self.inner.remote.lock();
        let replaced = current
            .take_if(|(remote, made_with)| remote.address() != address || *made_with != instance);
        if replaced.is_some() {
            *self.inner.remote_faults.lock() = Default::default();
        }
        let owner = self.store.root.owner().0;
        let make = || (Arc::new(Remote::new(address.clone(), instance, owner)), instance);
        Some(current.get_or_insert_with(make).0.clone())
    }

    /// What is wrong with the remote, as far as this process has seen. A refusal of credentials is
    /// no outage, but an operator needs to hear of it all the same.
    pub(crate) fn remote_trouble(&self) -> Option<String> {
        let outage = self.remote()?.outage();
        let [down, up] = self.inner.remote_faults.lock().clone();
        // Another process may have sent what this one could not.
        outage.or(down).or(up.filter(|_| self.store.areas.entries(Area::Uploads) > 0))
    }

    /// Takes note of how a request to the remote has ended.
    fn note_request(&self, direction: sharing::Direction, fault: Option<&crate::Error>) {
        self.store.counters.add(Counter::RemoteErrors, fault.is_some().into());
        // An outage is reported as such, and only while it lasts.
        let is_outage = self.remote().is_some_and(|remote| remote.outage().is_some());
        self.inner.remote_faults.lock()[direction as usize] =
            fault.filter(|_| !is_outage).map(ToString::to_string);
    }
}

impl std::fmt::Debug for Cache {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Cache").field(&self.store.root.path()).finish()
    }
}
