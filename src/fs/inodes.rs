//! The inodes that the kernel knows of.
//!
//! An inode's number is a hash of what it is: its directory, its name and its content. So it stays
//! the same after the kernel has forgotten it, and one table is enough.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::collections::hash_map::Entry as MapEntry;
use std::hash::{BuildHasher, Hash, RandomState};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use rustix::io::Errno;

use super::attr::Attr;
use super::node::{Node, TreeDir};
use super::place::{FIRST_FREE_INO, Place};
use super::{Answer, Fs};
use crate::digest::Digest;

const STRIPES: usize = 64;
/// overlayfs keeps inode numbers only if their top bits are free.
const INO_BITS: u32 = 47;
/// The kernel forgets inodes only when it is short of memory, so beyond this many it is asked to.
const MOST_IDLE: usize = 32_768;

pub(crate) const FOREVER: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

pub(super) struct Inodes {
    stripes: [Mutex<Stripe>; STRIPES],
    /// Keyed, so that nobody can make two identities collide.
    hashers: [RandomState; 2],
    mounted_tree: Option<Arc<Node>>,
    opens: AtomicU64,
}

#[derive(Default)]
struct Stripe {
    slots: HashMap<u64, Slot>,
    /// How many of them are sheddable.
    sheddable: usize,
}

struct Slot {
    node: Arc<Node>,
    /// The second hash of the identity; 0 once the inode may not be handed out again.
    check: u64,
    lookups: u64,
    /// When it was last opened, counted in opens; 0 for never.
    opened: u64,
}

/// The answer to a lookup, before the kernel has it.
pub(crate) struct Found {
    node: Node,
    identity: [u64; 2],
    name_ttl: Duration,
}

/// The answer to a lookup, as the kernel gets it.
pub(crate) struct Entry {
    pub attr: Attr,
    pub name_ttl: Duration,
}

impl Inodes {
    pub fn new(tree: Option<Digest>) -> Self {
        let root = |root| {
            Arc::new(Node::TreeDir(TreeDir {
                root,
                digest: root,
                parent: Place::Root.ino(),
                depth: 0,
            }))
        };
        Self {
            stripes: std::array::from_fn(|_| Mutex::default()),
            hashers: Default::default(),
            mounted_tree: tree.map(root),
            opens: AtomicU64::new(0),
        }
    }

    fn stripe(&self, ino: u64) -> &Mutex<Stripe> {
        &self.stripes[ino as usize % STRIPES]
    }

    /// `node`, as what `identity` stands for. The kernel may remember its name for `name_ttl`.
    pub fn found(&self, identity: impl Hash, node: Node, name_ttl: Duration) -> Found {
        let [first, second] = self.hashers.each_ref().map(|hasher| hasher.hash_one(&identity));
        let identity = [(first >> (64 - INO_BITS)).max(FIRST_FREE_INO), second | 1];
        Found { node, identity, name_ttl }
    }

    pub fn get(&self, ino: u64) -> Answer<Arc<Node>> {
        self.visit(ino, |_| {})
    }

    /// As [`Self::get`], for an open.
    pub fn get_to_open(&self, ino: u64) -> Answer<Arc<Node>> {
        self.visit(ino, |slot| slot.opened = 1 + self.opens.fetch_add(1, Ordering::Relaxed))
    }

    /// Makes the next lookup get a new inode.
    pub fn retire(&self, ino: u64) {
        let _ = self.visit(ino, |slot| slot.check = 0);
    }

    fn visit(&self, ino: u64, change: impl FnOnce(&mut Slot)) -> Answer<Arc<Node>> {
        if let Some(place) = Place::from_ino(ino) {
            return Ok(self.mounted_tree.clone().unwrap_or_else(|| Arc::new(Node::Place(place))));
        }
        let mut stripe = self.stripe(ino).lock();
        let slot = stripe.slots.get_mut(&ino).ok_or(Errno::STALE)?;
        change(slot);
        Ok(slot.node.clone())
    }

    fn remember(&self, Found { node, identity: [mut ino, check], .. }: Found) -> (u64, Arc<Node>) {
        if let Node::Place(place) = node {
            return (place.ino(), Arc::new(node));
        }
        loop {
            let Stripe { slots, sheddable } = &mut *self.stripe(ino).lock();
            match slots.entry(ino) {
                MapEntry::Occupied(mut slot) if slot.get().check == check => {
                    slot.get_mut().lookups += 1;
                    return (ino, slot.get().node.clone());
                }
                MapEntry::Occupied(_) => ino += 1,
                MapEntry::Vacant(slot) => {
                    *sheddable += usize::from(node.is_sheddable());
                    let slot =
                        slot.insert(Slot { node: Arc::new(node), check, lookups: 1, opened: 0 });
                    return (ino, slot.node.clone());
                }
            }
        }
    }
}

impl Fs {
    /// Counts one lookup of `found`, which the kernel must now be told of.
    pub fn remember(&self, found: Found) -> Entry {
        let name_ttl = found.name_ttl;
        let (ino, node) = self.inodes.remember(found);
        Entry { attr: self.attr_of(ino, &node), name_ttl }
    }

    pub fn forget(&self, ino: u64, lookups: u64) {
        let mut stripe = self.inodes.stripe(ino).lock();
        let Some(slot) = stripe.slots.get_mut(&ino) else { return };
        slot.lookups = slot.lookups.saturating_sub(lookups);
        if slot.lookups == 0 {
            let forgotten = stripe.slots.remove(&ino);
            stripe.sheddable -=
                usize::from(forgotten.as_ref().is_some_and(|slot| slot.node.is_sheddable()));
            if stripe.slots.len() < stripe.slots.capacity() / 4 {
                stripe.slots.shrink_to_fit();
            }
            drop(stripe);
        }
    }

    pub fn inode_count(&self) -> usize {
        self.inodes.stripes.iter().map(|stripe| stripe.lock().slots.len()).sum()
    }

    /// Batches of inodes that the kernel should forget: those that were never opened, then those
    /// opened longest ago. The inodes of trees are left to the kernel.
    pub fn surplus_inodes(&self) -> impl Iterator<Item = Vec<u64>> {
        const KEPT: usize = MOST_IDLE / STRIPES;
        let stripes = self.inodes.stripes.iter().map(Mutex::lock);
        stripes.filter(|stripe| stripe.sheddable > KEPT + KEPT / 4).map(|stripe| {
            let sheddable = stripe.slots.iter().filter(|(_, slot)| slot.node.is_sheddable());
            let mut idle =
                Vec::from_iter(sheddable.map(|(&ino, slot)| (Reverse(slot.opened), ino)));
            idle.select_nth_unstable(KEPT);
            idle[KEPT..].iter().map(|&(_, ino)| ino).collect()
        })
    }
}
