//! Holding what a build has been promised, for as long as that build goes on.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;

use super::Cache;
use crate::clock;
use crate::digest::Digest;
use crate::names::Scope;
use crate::store::TempRoot;

const QUIET_FOR: Duration = Duration::from_secs(600);
/// Past either of these, the invocations that have been quiet longest end within a second. Until then there is room for
/// half as much again. Each invocation has a file open.
const MAX_INVOCATIONS: usize = 256;
const MAX_HELD: usize = 3_000_000;

/// One run of a build tool, as its client names it.
#[derive(Default)]
pub(crate) struct Invocation {
    /// The same in every process, so that a new worker finds the holds of the old.
    family: u64,
    held: Mutex<(Option<TempRoot>, HashSet<u64>)>,
    count: AtomicUsize,
    /// What all invocations hold.
    total: Arc<AtomicUsize>,
}

/// Each with its last call.
#[derive(Default)]
pub(crate) struct Invocations {
    all: Mutex<HashMap<Digest, (Arc<Invocation>, SystemTime)>>,
    total: Arc<AtomicUsize>,
}

impl Invocations {
    /// With whether it is new here. `None` if there are too many.
    pub fn enter(&self, scope: &Scope, id: &[u8]) -> Option<(Arc<Invocation>, bool)> {
        let key = Digest::of([scope.to_string().as_bytes(), b"\0", id].concat());
        let mut all = self.all.lock();
        let is_new = !all.contains_key(&key);
        if is_new && all.len() >= MAX_INVOCATIONS * 3 / 2 {
            return None;
        }
        let (invocation, last) = all.entry(key).or_insert_with(|| {
            let (held, count, total) = (Mutex::default(), 0.into(), self.total.clone());
            (Arc::new(Invocation { family: key.prefix(), held, count, total }), clock::now())
        });
        *last = clock::now();
        Some((invocation.clone(), is_new))
    }

    /// Ends those that have been quiet for long, or must make space, and says whether any is left.
    pub fn expire(&self) -> bool {
        let mut all = self.all.lock();
        all.values_mut()
            .filter(|(it, _)| Arc::strong_count(it) > 1)
            .for_each(|(_, last)| *last = clock::now());
        let quiet = all.extract_if(|_, (_, last)| clock::since(*last) > QUIET_FOR);
        let mut ended = Vec::from_iter(quiet.map(|(_, (invocation, _))| invocation));
        let mut held: usize = all.values().map(|(it, _)| it.count.load(Relaxed)).sum();
        while (all.len() > MAX_INVOCATIONS || held > MAX_HELD && all.len() > 1)
            && let Some((&key, _)) =
                all.iter().min_by_key(|(_, (it, last))| (it.count.load(Relaxed) > 0, *last))
            && let Some((invocation, last)) = all.remove(&key)
        {
            if let count @ 1.. = invocation.count.load(Relaxed) {
                let quiet = clock::since(last).as_secs();
                log::warn!(
                    "too much is held, so a build that has been quiet for {quiet} s loses its holds"
                );
                held = held.saturating_sub(count);
            }
            ended.push(invocation);
        }
        let has_any = !all.is_empty();
        // Ending one removes its file, which no call must wait for.
        drop((all, ended));
        has_any
    }
}

impl Drop for Invocation {
    fn drop(&mut self) {
        self.total.fetch_sub(*self.count.get_mut(), Relaxed);
    }
}

impl Cache {
    /// Takes over what other processes hold for the invocation, since its calls now come here.
    pub(crate) fn inherit_holds(&self, invocation: &Invocation) {
        match self.store.prefixes_of_family(invocation.family) {
            Ok(prefixes) => _ = self.hold_prefixes(invocation, prefixes.into_iter()),
            Err(error) => log::warn!("cannot take over a build's holds: {error}"),
        }
    }

    /// Protects whichever of `digests` are here or come here. A removal that is under way may still end.
    /// False if it cannot.
    pub(crate) fn hold_for(
        &self,
        invocation: Option<&Invocation>,
        digests: impl Iterator<Item = Digest>,
    ) -> bool {
        let prefixes = digests.filter(|it| *it != Digest::EMPTY).map(|it| it.prefix());
        invocation.is_some_and(|invocation| self.hold_prefixes(invocation, prefixes))
    }

    fn hold_prefixes(&self, invocation: &Invocation, wanted: impl Iterator<Item = u64>) -> bool {
        let Invocation { family, held, count, total } = invocation;
        let (temp_root, prefixes) = &mut *held.lock();
        let new = Vec::from_iter(wanted.filter(|it| !prefixes.contains(it)));
        if new.is_empty() {
            return true;
        }
        if total.load(Relaxed) + new.len() > MAX_HELD * 3 / 2 {
            log::warn!("too much is held, so more of a build's outputs only count as used");
            return false;
        }
        let extend = || match temp_root {
            Some(temp_root) => temp_root.add_prefixes(new.iter().copied()),
            None => temp_root
                .insert(self.store.begin_temp_root_in(*family)?)
                .add_prefixes(new.iter().copied()),
        };
        let held = self.with_space(0, extend);
        match &held {
            Ok(()) => {
                let added = new.iter().filter(|&&it| prefixes.insert(it)).count();
                [count, total].iter().for_each(|sum| _ = sum.fetch_add(added, Relaxed));
            }
            Err(error) => log::warn!("cannot hold a build's outputs: {error}"),
        }
        held.is_ok()
    }
}
