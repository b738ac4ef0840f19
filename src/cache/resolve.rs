//! When a name exists, and what it points at.

use std::sync::Arc;

use derive_new::new;

use super::catalog::is_present;
use super::entries::Entries;
use super::fetch::Fetcher;
use super::loading::Loader;
use super::reader::Readers;
use super::trees::Trees;
use super::upstream::Upstream;
use crate::error::{ErrorKind, Result, err};
use crate::id::{Id, Name};
use crate::namespace::{NameKey, Namespace};
use crate::seam;
use crate::store::{Area, NameVersion, Names, Record, RemoteItem};
use crate::wait::{Asks, Budget, Wait};

#[derive(new)]
#[new(visibility = "pub(super)")]
pub(crate) struct Resolver {
    names: Arc<Names>,
    upstream: Arc<Upstream>,
    fetcher: Arc<Fetcher>,
    trees: Arc<Trees>,
    loader: Arc<Loader>,
    entries: Arc<Entries>,
    readers: Arc<Readers>,
}

impl Resolver {
    /// The name's record, if the name exists: here, or else on the remote.
    pub fn resolve(&self, budget: Budget, key: &NameKey) -> Result<Option<Record>> {
        self.take_relayed(budget, key)?;
        if budget.asks == Asks::Always && self.loader.is_stale(key)? {
            let wait = budget.remote()?;
            // Without an answer, the old value is better than none. A known outage takes no time.
            let wait = if self.upstream.outage().is_some() { wait.briefly() } else { wait };
            match self.loader.load(wait, key) {
                Err(error) if error.kind() == ErrorKind::Unavailable => {
                    log::warn!("the {key} may be out of date: {error}");
                }
                loaded => loaded?,
            }
            return Ok(self.resolve_here(budget, key)?.1);
        }
        let (version, mut record) = self.resolve_here(budget, key)?;
        if record.is_none() && budget.asks != Asks::Never {
            seam::reach("name-missed");
            if self.loader.would_load(key)? {
                self.loader.load(budget.remote()?, key)?;
            }
            // By this load, or by another's that made this one needless.
            if self.names.version(key) != version {
                record = self.resolve_here(budget, key)?.1;
            }
        }
        Ok(record.inspect(|record| self.loader.refresh_if_due(key, record)))
    }

    /// As [`Self::resolve`], but an action is absent unless all its outputs can be had. `reach` is for the name itself.
    pub fn resolve_whole(
        &self,
        budget: Budget,
        reach: Budget,
        key: &NameKey,
    ) -> Result<Option<Record>> {
        // A damaged result is set aside in the first round, and may come from the remote in the second.
        for _ in 0..2 {
            let record = self.resolve(reach, key)?;
            let Some((format, found)) = key.namespace.content().zip(record.as_ref()) else {
                return Ok(record);
            };
            if self.readers.renew_outputs(budget, format, found.target.digest())? {
                return Ok(record);
            }
            if self.is_available(budget.locally(), found.target)? {
                break;
            }
        }
        Ok(None)
    }

    /// Takes in a value for `key` that another host has sent to this one.
    pub(super) fn take_relayed(&self, budget: Budget, key: &NameKey) -> Result<()> {
        self.entries.take_ref(budget, key)
    }

    /// The record, for a listing. That asks no remote and fails for no entry, so it shows a name
    /// unless its target is known to be gone.
    pub fn resolve_listed(&self, wait: Wait, key: &NameKey) -> Option<Record> {
        let stored = self.names.read(key).inspect_err(|error| log::warn!("{error}"));
        let record = stored.ok()?.filter(|record| !record.is_expired())?;
        self.loader.refresh_if_due(key, &record);
        let (target, here) = (record.target.digest(), wait.locally());
        if key.namespace.protects {
            return Some(record);
        }
        if self.may_lead_to_remote(key) {
            let is_gone = !self.upstream.is_worth_asking(RemoteItem::Object(target))
                && matches!(self.fetcher.size(here, target), Ok(None));
            return (!is_gone).then_some(record);
        }
        let found = self.resolve_here(here, key);
        let found = found.inspect_err(|error| log::warn!("cannot check the {key}: {error}"));
        found.map_or(Some(record), |(_, record)| record)
    }

    /// What may be names on this host, in order.
    pub fn stored(&self, _: Wait, namespace: Namespace, shard: u8) -> Result<Vec<Name>> {
        Ok(self
            .names
            .keys(Area::Names(namespace, shard))?
            .into_iter()
            .map(|key| key.name)
            .collect())
    }

    pub fn record_use(&self, key: &NameKey) {
        self.names.record_use(key);
    }

    /// As [`Self::resolve`], without loading. Also gives the version that the answer holds for.
    pub(super) fn resolve_here(
        &self,
        budget: Budget,
        key: &NameKey,
    ) -> Result<(NameVersion, Option<Record>)> {
        loop {
            let (version, record) = self.names.read_versioned(key)?;
            let Some(record) = record.filter(|record| !record.is_expired()) else {
                return Ok((version, None));
            };
            let reach = if key.namespace.content().is_some() { budget.locally() } else { budget };
            if key.namespace.protects || self.is_available(reach, record.target)? {
                return Ok((version, Some(record)));
            }
            if !self.may_lead_to_remote(key) {
                // Seen absent, it must not come back with its target.
                self.names.discard(
                    budget.disk()?,
                    key,
                    version,
                    "its target was gone before its turn",
                )?;
            } else if self.names.read(key)?.is_none_or(|now| now.target == record.target) {
                // A remote may get the target yet, so only then is a link without one kept.
                return Ok((version, None));
            }
        }
    }

    fn may_lead_to_remote(&self, key: &NameKey) -> bool {
        key.namespace.content().is_none() && self.upstream.is_set()
    }

    pub(super) fn is_available(&self, budget: Budget, target: Id) -> Result<bool> {
        let (digest, is_lookup) = (target.digest(), budget.asks == Asks::Sparingly);
        // `ls -l` looks up one ref after another, and must not sit through the retries for each.
        let found = match self.upstream.outage().filter(|_| is_lookup) {
            Some(cause)
                if self.upstream.would_ask(budget, RemoteItem::Object(digest))
                    && self.fetcher.size(budget.locally(), digest)?.is_none() =>
            {
                Err(err!(Unavailable, "{target} is not here, and the remote is down: {cause}"))
            }
            _ if target == Id::Tree(digest) => {
                is_present(self.trees.require(budget, digest).map(drop))
            }
            _ => self.fetcher.size(budget, digest).map(|size| size.is_some()),
        };
        match (found, target) {
            // Whoever follows the link meets the outage in `trees/`. In `by-digest/` it would pass
            // for a miss.
            (Err(error), Id::Tree(_)) if is_lookup && error.kind() == ErrorKind::Unavailable => {
                Ok(true)
            }
            (found, _) => found,
        }
    }
}
