//! Holding what a build has been promised, for as long as that build goes on.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;

use super::Cache;
use crate::clock;
use crate::digest::Digest;
use crate::names::Scope;
use crate::store::TempRoot;

const QUIET_FOR: Duration = Duration::from_secs(600);
/// Each has a file open. Past this many, the one that has been quiet longest ends.
const MAX_INVOCATIONS: usize = 256;
/// For all of them together. Further blobs only count as used.
const MAX_HELD: usize = 4_000_000;

/// One run of a build tool, as its client names it.
#[derive(Default)]
pub(crate) struct Invocation {
    held: Mutex<(Option<TempRoot>, HashSet<u64>)>,
    /// It lasts as long as all of them, and counts what they hold.
    total: Arc<Mutex<usize>>,
}

/// Each with its last call.
#[derive(Default)]
pub(crate) struct Invocations {
    all: Mutex<HashMap<Digest, (Arc<Invocation>, SystemTime)>>,
    total: Arc<Mutex<usize>>,
}

impl Invocations {
    pub fn enter(&self, scope: &Scope, id: &[u8]) -> Arc<Invocation> {
        let (key, mut all) =
            (Digest::of([scope.to_string().as_bytes(), b"\0", id].concat()), self.all.lock());
        if all.len() >= MAX_INVOCATIONS && !all.contains_key(&key) {
            let oldest = all.iter().min_by_key(|(_, (_, last))| *last).map(|(&key, _)| key);
            oldest.map(|key| all.remove(&key));
        }
        let new = || {
            (
                Arc::new(Invocation { held: Mutex::default(), total: self.total.clone() }),
                clock::now(),
            )
        };
        let (invocation, last) = all.entry(key).or_insert_with(new);
        *last = clock::now();
        invocation.clone()
    }

    /// Ends those that have been quiet for long, and says whether any is left.
    pub fn expire(&self) -> bool {
        let mut all = self.all.lock();
        all.values_mut()
            .filter(|(it, _)| Arc::strong_count(it) > 1)
            .for_each(|(_, last)| *last = clock::now());
        let ended = Vec::from_iter(all.extract_if(|_, (_, last)| clock::since(*last) > QUIET_FOR));
        let has_any = !all.is_empty();
        drop((all, ended));
        has_any
    }
}

impl Drop for Invocation {
    fn drop(&mut self) {
        *self.total.lock() -= self.held.get_mut().1.len();
    }
}

impl Cache {
    /// Protects whichever of `digests` are here or come here. A removal that is under way may still end.
    pub(crate) fn hold_for(
        &self,
        invocation: Option<&Invocation>,
        digests: impl Iterator<Item = Digest>,
    ) {
        let Some(Invocation { held, total }) = invocation else { return };
        let (temp_root, prefixes) = &mut *held.lock();
        let new = Vec::from_iter(
            digests.filter(|it| *it != Digest::EMPTY && !prefixes.contains(&it.prefix())),
        );
        if new.is_empty() || *total.lock() + new.len() > MAX_HELD {
            return;
        }
        let extend = || match temp_root {
            Some(temp_root) => temp_root.extend(new.iter().copied()),
            None => temp_root.insert(self.store.begin_temp_root()?).extend(new.iter().copied()),
        };
        match self.with_space(0, extend) {
            Ok(()) => *total.lock() += new.iter().filter(|it| prefixes.insert(it.prefix())).count(),
            Err(error) => log::warn!("cannot hold a build's outputs: {error}"),
        }
    }
}
