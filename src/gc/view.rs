//! What temporary roots, held or mounted trees, pins and the upload queue protect. Holds on single objects are the store's affair.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::time::{Duration, Instant};

use super::closure::{Closure, Pin, index_of};
use crate::digest::Digest;
use crate::error::Result;
use crate::id::{Id, Name};
use crate::names::NameKind;
use crate::store::{
    Area, Cause, Domain, FileId, HoldCursor, LockKey, Look, Protector, Store, TempRootReader,
};

/// How long a tree's members are remembered after it was last protected.
const LINGER: Duration = Duration::from_secs(60);

/// A copy of the protections. Bringing it up to date costs as much as has changed.
#[derive(Default)]
pub(super) struct View {
    temp_roots: TempRootReader,
    hold_cursor: Option<HoldCursor>,
    /// The roots that each held key stands for. A hold that has ended stays until that is noticed.
    held: HashMap<u64, Vec<Digest>>,
    /// Held keys that stand for no local object, each with its shard's edits at the last look.
    rootless: HashMap<u64, (LockKey, Option<u64>)>,
    /// What [`Store::edits`] said of the pins when they were read.
    pins_version: Option<u64>,
    pins: HashMap<Name, Pin>,
    pins_of: HashMap<Id, BTreeSet<Name>>,
    /// The trees that wait for upload, with [`Store::kept_trees_version`] from before they were listed.
    queued: (Option<u64>, HashSet<Digest>),
    /// The edits of the indexes when those of the held trees were last read.
    index_edits: Option<u64>,
    /// Protected trees that have yet to be walked, or to be walked again.
    unwalked: HashSet<Digest>,
    trees: HashMap<Digest, Tree>,
    /// The members of all those trees, by prefix, each with the number of its tree.
    members: BTreeSet<(u64, u64)>,
    roots: HashMap<u64, Digest>,
    /// The directories of each tree that could not be read.
    gaps: HashMap<Digest, Vec<Gap>>,
    trees_seen: u64,
}

struct Tree {
    number: u64,
    directories: Vec<Digest>,
    index: Option<Digest>,
    needed: Instant,
}

struct Gap {
    digest: Digest,
    damaged_copy: Option<FileId>,
    /// Its shard's count of edits at the last look.
    edits: Option<u64>,
}

/// The slow work that the view needs before it is up to date.
pub(super) enum Lack {
    Pins,
    Uploads,
    Trees(Vec<Digest>),
}

/// What protects an object.
pub(super) enum ProtectedBy {
    Held(Digest),
    Other(Protector),
}

impl View {
    /// Takes in all that is quick to find out.
    pub fn refresh(&mut self, store: &Store) -> Result<Option<Lack>> {
        // A protection is handed on from temporary root to hold to pin or queue. Looking in that same order cannot
        // miss it in between.
        self.temp_roots.refresh(store)?;
        self.refresh_holds(store)?;
        if store.is_stale(Area::PINS)? || self.pins_version != Some(store.edits(Area::PINS)) {
            return Ok(Some(Lack::Pins));
        }
        if self.queued.0 != Some(store.kept_trees_version()) {
            return Ok(Some(Lack::Uploads));
        }
        self.refresh_indexes(store)?;
        for (&root, gaps) in &mut self.gaps {
            for gap in gaps {
                if gap.is_filled(store)? {
                    self.unwalked.insert(root);
                }
            }
        }
        Ok((!self.unwalked.is_empty()).then(|| Lack::Trees(Vec::from_iter(self.unwalked.clone()))))
    }

    /// What waits for upload may be removed on request.
    pub fn last_look(&mut self, store: &Store, digest: Digest, cause: Cause) -> Result<Look> {
        while self.refresh(store)?.is_none() {
            let root = match self.protected_by(digest) {
                None | Some(ProtectedBy::Other(Protector::Upload)) if cause == Cause::Request => {
                    return Ok(Look::Clear);
                }
                None if store.is_kept_for_upload(digest)? => {
                    return Ok(Look::Protected(Protector::Upload));
                }
                None => return Ok(Look::Clear),
                Some(ProtectedBy::Other(protector)) => return Ok(Look::Protected(protector)),
                Some(ProtectedBy::Held(root)) => root,
            };
            let key = LockKey::of(Domain::Tree, root);
            if let Some(process) = store.locks.holder(key)? {
                return Ok(Look::Protected(Protector::Tree(root, process)));
            }
            if let Some(mount) = store.kernel_mounts_with(key)?.pop() {
                return Ok(Look::Protected(Protector::Mount(mount)));
            }
            // It may have been handed on to a pin, so look again.
            self.held.remove(&key.number());
        }
        Ok(Look::Unsure)
    }

    pub fn protected_by(&self, digest: Digest) -> Option<ProtectedBy> {
        let entries = self.members.range((digest.prefix(), 0)..=(digest.prefix(), u64::MAX));
        let roots = entries.filter_map(|(_, number)| self.roots.get(number).copied());
        let mut ids = [Id::Object(digest)].into_iter().chain(roots.clone().map(Id::Tree));
        let pin = ids.find_map(|id| self.pin_of(id)).cloned().map(Protector::Pin);
        (pin.map(ProtectedBy::Other))
            .or_else(|| roots.clone().find(|&root| self.is_held(root)).map(ProtectedBy::Held))
            .or_else(|| {
                self.temp_roots
                    .protector_of(digest)
                    .map(|it| ProtectedBy::Other(Protector::Hold(Some(it))))
            })
            .or_else(|| {
                let is_queued = roots.clone().any(|root| self.queued.1.contains(&root));
                is_queued.then_some(ProtectedBy::Other(Protector::Upload))
            })
    }

    fn pin_of(&self, id: Id) -> Option<&Name> {
        let mut names = self.pins_of.get(&id)?.iter();
        names.find(|&name| self.pins.get(name).is_some_and(|pin| !pin.is_expired()))
    }

    fn is_held(&self, root: Digest) -> bool {
        let roots = self.held.get(&LockKey::of(Domain::Tree, root).number());
        roots.is_some_and(|roots| roots.contains(&root))
    }

    fn is_protected(&self, root: Digest) -> bool {
        self.is_held(root) || self.queued.1.contains(&root) || self.pin_of(Id::Tree(root)).is_some()
    }

    /// Whether `digest` is a directory of a protected tree.
    pub fn needs_directory(&self, digest: Digest) -> bool {
        let mut trees = self.trees.iter();
        trees.any(|(&root, tree)| tree.directories.contains(&digest) && self.is_protected(root))
    }

    /// A sentence for each pin of which it is not known for sure what it covers.
    pub fn broken_pins(&self, store: &Store) -> Result<Vec<String>> {
        let mut broken = Vec::new();
        for (name, pin) in self.pins.iter().filter(|(_, pin)| !pin.is_expired()) {
            let problem = match pin.target {
                None => "its record is damaged; pin it again".to_owned(),
                Some(id) if !store.has_object(id.digest())? => {
                    format!("its target {id} is missing; put it and pin it again")
                }
                Some(id @ Id::Tree(root)) if self.gaps.contains_key(&root) => {
                    format!("a directory of {id} is damaged or missing; put the tree again")
                }
                Some(_) => continue,
            };
            broken.push(format!(
                "the pin \"{name}\" is broken, and keeps only what can still be traced: \
                 {problem}, or unpin it"
            ));
        }
        broken.sort();
        Ok(broken)
    }

    /// The pins and their version go in together, so the view never passes for newer than it is.
    pub fn adopt_pins(&mut self, version: u64, changes: Vec<(Name, Option<Pin>)>) {
        self.pins_version = Some(version);
        for (name, mut pin) in changes {
            let old = self.pins.remove(&name).map(|old| old.covers).unwrap_or_default();
            for id in &old {
                if self.pins_of.get_mut(id).is_some_and(|all| all.remove(&name) && all.is_empty()) {
                    self.pins_of.remove(id);
                }
            }
            if let Some(damaged) = pin.as_mut().filter(|pin| pin.covers.is_empty()) {
                damaged.covers = old;
            }
            let Some(pin) = pin else { continue };
            for &id in &pin.covers {
                self.pins_of.entry(id).or_default().insert(name.clone());
                if matches!(id, Id::Tree(_)) && !pin.is_expired() {
                    self.need(id.digest());
                }
            }
            self.pins.insert(name, pin);
        }
    }

    pub fn adopt_uploads(&mut self, version: u64, roots: Vec<Digest>) {
        roots.iter().for_each(|&root| self.need(root));
        (self.queued, self.index_edits) = ((Some(version), HashSet::from_iter(roots)), None);
    }

    /// A tree that was walked before may have got other packs since.
    fn refresh_indexes(&mut self, store: &Store) -> Result<()> {
        let edits = store.settled_edits(Area::Names(NameKind::Index, 0));
        if edits.is_none() || edits != self.index_edits {
            for &root in self.held.values().flatten().chain(&self.queued.1) {
                if let Some(tree) = self.trees.get(&root)
                    && tree.index != index_of(store, root)?
                {
                    self.unwalked.insert(root);
                }
            }
            self.index_edits = edits;
        }
        Ok(())
    }

    /// Adds to what was known of the tree, so that later damage takes nothing away.
    pub fn adopt_tree(&mut self, root: Digest, closure: Closure) {
        self.trees_seen += 1;
        let new = Tree {
            number: self.trees_seen,
            directories: Vec::new(),
            index: None,
            needed: Instant::now(),
        };
        let tree = self.trees.entry(root).or_insert(new);
        (tree.directories, tree.index) = (closure.directories, closure.index);
        self.roots.insert(tree.number, root);
        self.members.extend(closure.members.iter().map(|digest| (digest.prefix(), tree.number)));
        let gap = |(digest, damaged_copy)| Gap { digest, damaged_copy, edits: None };
        match closure.unread.is_empty() {
            true => self.gaps.remove(&root),
            false => self.gaps.insert(root, closure.unread.into_iter().map(gap).collect()),
        };
        self.unwalked.remove(&root);
    }

    fn need(&mut self, root: Digest) {
        match self.trees.get_mut(&root) {
            Some(tree) => tree.needed = Instant::now(),
            None => drop(self.unwalked.insert(root)),
        }
    }

    pub fn relist_holds(&mut self) {
        self.hold_cursor = None;
    }

    fn refresh_holds(&mut self, store: &Store) -> Result<()> {
        let keys = match self.hold_cursor.as_mut().and_then(|at| store.locks.trees_held_since(at)) {
            Some(keys) => keys,
            None => {
                let (cursor, holds) = store.locks.held_trees()?;
                // A mount begins under a hold, so it is announced like one, and comes second here.
                let mounted =
                    store.kernel_mounts()?.into_iter().map(|it| LockKey::of(Domain::Tree, it.root));
                let keys = Vec::from_iter(holds.into_iter().map(|(key, _)| key).chain(mounted));
                let numbers: HashSet<u64> = keys.iter().map(|key| key.number()).collect();
                self.held.retain(|number, _| numbers.contains(number));
                self.rootless.retain(|number, _| numbers.contains(number));
                self.hold_cursor = Some(cursor);
                keys
            }
        };
        for key in keys.into_iter().filter(|key| !self.held.contains_key(&key.number())) {
            self.rootless.entry(key.number()).or_insert((key, None));
        }
        for (key, seen) in Vec::from_iter(self.rootless.values().copied()) {
            let edits = store.settled_edits(Area::Objects(key.shard()));
            if edits.is_some() && edits == seen {
                continue;
            }
            // A mount goes on without its root's message, which may be in quarantine.
            let mut roots = store.objects_with_key(key)?;
            roots.extend(store.kernel_mounts_with(key)?.iter().map(|mount| mount.root));
            if roots.is_empty() {
                self.rootless.insert(key.number(), (key, edits));
            } else {
                roots.iter().for_each(|&root| self.need(root));
                self.rootless.remove(&key.number());
                self.held.insert(key.number(), roots);
                self.index_edits = None;
            }
        }
        Ok(())
    }

    pub fn forget_idle(&mut self, store: &Store) -> Result<()> {
        if self.trees.is_empty() {
            return Ok(());
        }
        self.relist_holds();
        self.refresh_holds(store)?;
        let known = self.trees.len();
        for root in Vec::from_iter(self.trees.keys().copied()) {
            if self.is_protected(root) {
                self.need(root);
            } else if self.trees[&root].needed.elapsed() > LINGER {
                self.trees.remove(&root).and_then(|tree| self.roots.remove(&tree.number));
                self.gaps.remove(&root);
            }
        }
        if self.trees.len() < known {
            self.members.retain(|(_, number)| self.roots.contains_key(number));
        }
        Ok(())
    }
}

impl Gap {
    /// Whether a copy has arrived, which may name further members.
    fn is_filled(&mut self, store: &Store) -> Result<bool> {
        let edits = store.settled_edits(Area::Objects(self.digest.shard()));
        if edits.is_some() && edits == self.edits {
            return Ok(false);
        }
        let copy = store.stat_object(self.digest)?.map(|meta| meta.id);
        self.edits = edits;
        Ok(copy.is_some() && copy != self.damaged_copy)
    }
}
