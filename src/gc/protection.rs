//! What claims, held trees and pins protect. Holds on single objects are the store's affair.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};

use crate::digest::Digest;
use crate::error::{ErrorKind, Result};
use crate::id::{Id, Name};
use crate::store::{Bin, ClaimReader, Domain, Process, Protector, Record, Store};
use crate::{seam, tree};

/// How long a tree's members are remembered after it was last protected.
const LINGER: Duration = Duration::from_secs(60);

/// A copy of the protections, which is cheap to bring up to date.
#[derive(Default)]
pub(super) struct Protections(Mutex<View>);

#[derive(Default)]
pub(super) struct View {
    claims: ClaimReader,
    held_trees: Vec<(Digest, Process)>,
    /// What [`Store::edits`] said of the pins when they were read.
    pins_version: Option<u64>,
    object_pins: HashMap<Digest, Vec<(Name, Record)>>,
    tree_pins: Vec<(Name, Record)>,
    /// The roots that a held key stands for.
    roots: HashMap<u64, Vec<Digest>>,
    closures: HashMap<Digest, Closure>,
}

struct Closure {
    sorted_prefixes: Vec<u64>,
    /// Directories that were not here, each with its shard's count of edits at the last look.
    unread: Vec<(Digest, Option<u64>)>,
    needed: Instant,
}

impl Protections {
    /// Every protection that began before this call and has not ended.
    pub fn current(&self, store: &Store) -> Result<MutexGuard<'_, View>> {
        let mut fresh_pins = None;
        loop {
            store.audit(Bin::Pins)?;
            let mut view = self.0.lock();
            if let Some((version, pins)) = fresh_pins.take() {
                view.adopt_pins(version, pins);
            }
            // A protection is handed on from claim to hold to pin. Looking in that same order
            // cannot miss it in between.
            view.claims.refresh(store)?;
            view.refresh_held_trees(store)?;
            if view.pins_version == Some(store.edits(Bin::Pins)) {
                view.refresh_closures(store)?;
                return Ok(view);
            }
            // Reading the pins may wait for another process, so not under the mutex.
            drop(view);
            fresh_pins = Some(store.read_pins()?);
            seam::reach("pins-read");
        }
    }

    /// Gives back the memory of trees that have not been protected for a while.
    pub fn forget_idle(&self) {
        let mut view = self.0.lock();
        view.closures.retain(|_, closure| closure.needed.elapsed() < LINGER);
        view.roots.clear();
    }
}

impl View {
    pub fn protector(&self, digest: Digest) -> Option<Protector> {
        let covers = |root: Digest| {
            let closure = self.closures.get(&root);
            closure.is_some_and(|c| c.sorted_prefixes.binary_search(&digest.prefix()).is_ok())
        };
        let tree_pins = self.tree_pins.iter().filter(|(_, pin)| covers(pin.target.digest()));
        let mut pins = self.object_pins.get(&digest).into_iter().flatten().chain(tree_pins);
        let pin =
            pins.find(|(_, pin)| !pin.is_expired()).map(|(name, _)| Protector::Pin(name.clone()));
        pin.or_else(|| {
            let held = self.held_trees.iter().find(|(root, _)| covers(*root));
            held.map(|&(root, process)| Protector::Tree(root, process))
        })
        .or_else(|| self.claims.claimant(digest).map(Protector::Claim))
    }

    /// The pins and their version go in together, so the view never passes for newer than it is.
    fn adopt_pins(&mut self, version: u64, pins: Vec<(Name, Record)>) {
        self.pins_version = Some(version);
        self.object_pins.clear();
        self.tree_pins.clear();
        for pin in pins {
            match pin.1.target {
                Id::Object(digest) => self.object_pins.entry(digest).or_default().push(pin),
                Id::Tree(_) => self.tree_pins.push(pin),
            }
        }
    }

    fn refresh_held_trees(&mut self, store: &Store) -> Result<()> {
        self.held_trees.clear();
        for (key, process) in store.holders(Domain::Tree)? {
            let roots = self.roots.entry(key.number()).or_default();
            if roots.is_empty() {
                *roots = store.digests_of(key)?;
            }
            self.held_trees.extend(roots.iter().map(|&root| (root, process)));
        }
        Ok(())
    }

    fn refresh_closures(&mut self, store: &Store) -> Result<()> {
        let pins = self.tree_pins.iter().filter(|(_, pin)| !pin.is_expired());
        let held = self.held_trees.iter().map(|(root, _)| *root);
        let now = Instant::now();
        for root in pins.map(|(_, pin)| pin.target.digest()).chain(held) {
            if let Some(closure) = self.closures.get_mut(&root)
                && !closure.has_grown(store)?
            {
                closure.needed = now;
            } else {
                self.closures.insert(root, Closure::of(store, root)?);
            }
        }
        Ok(())
    }
}

impl Closure {
    fn of(store: &Store, root: Digest) -> Result<Self> {
        let members = match tree::walk(root, |digest| tree::load(store, digest)) {
            Err(error) if error.kind() == ErrorKind::NotATree => {
                tree::Members { directories: vec![root], ..Default::default() }
            }
            walked => walked?,
        };
        Ok(Self {
            sorted_prefixes: members.sorted_digests().iter().map(Digest::prefix).collect(),
            unread: members.unread.into_iter().map(|digest| (digest, None)).collect(),
            needed: Instant::now(),
        })
    }

    /// Whether a directory has arrived that names further members.
    fn has_grown(&mut self, store: &Store) -> Result<bool> {
        for (digest, seen) in &mut self.unread {
            let edits = store.settled_edits(Bin::Objects(digest.shard()));
            if (edits.is_none() || edits != *seen) && store.stat_object(*digest)?.is_some() {
                return Ok(true);
            }
            *seen = edits;
        }
        Ok(false)
    }
}
