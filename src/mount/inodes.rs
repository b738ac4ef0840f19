//! The inodes that the kernel knows of.
//!
//! Numbers fit 32 bits, which is too few for a hash, so they are counted out. An inode's identity is
//! its directory, its name and its content. The same identity gets the same number for as long as
//! the kernel knows it, and for a while after.

use std::cmp::Reverse;
use std::collections::{HashMap, VecDeque};
use std::ffi::OsStr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use rustix::io::Errno;

use super::Answer;
use super::attr::Attr;
use super::layout::{FIRST_FREE_INO, MountDir};
use super::node::{Node, TreeDir, View};
use super::recovery::ledger::{Ledger, Row};
use super::recovery::records::{Identity, InodeRecord, Record};
use super::staged::StagedInode;
use crate::digest::{Blob, Digest};
use crate::id::Id;
use crate::names::NameKind;
use crate::tree::{Owner, Properties};

const STRIPES: usize = 64;
/// The kernel forgets inodes only when it is short of memory, so beyond this many it is asked to:
/// of trees and names, and of the rest.
const MAX_IDLE: [usize; 2] = [524_288, 32_768];
/// How many numbers are kept for inodes that the kernel has forgotten. `cp` refuses a file whose
/// number changes between its `stat` and its `open`.
const MAX_FORGOTTEN: usize = 65_536;

pub(crate) const FOREVER: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

/// How long `stat` may trail a removal, with room to spare within the second that is promised.
pub(super) const NAME_TTL: Duration = Duration::from_millis(900);

pub(crate) struct Inodes {
    stripes: [Mutex<Stripe>; STRIPES],
    ledger: Arc<Ledger>,
    owner: Owner,
    mounted_tree: Option<Arc<Node>>,
    opens: AtomicU64,
}

/// What an inode stands for. Every program of one format must make the same [`Identity`] of it, or a reload
/// would give a working directory a second inode.
#[derive(serde::Serialize)]
pub(super) enum Subject<'a> {
    MountDir(MountDir),
    /// The size counts: the kernel trusts it, and would cut reads short by it.
    Object(MountDir, Blob),
    StagedInode(u64),
    Name {
        kind: NameKind,
        hash: Digest,
        target: Id,
        owner: Option<u32>,
        size: u64,
    },
    Tree(Digest),
    /// The parent's inode counts: the kernel allows a directory only one path.
    Member {
        root: Digest,
        directory: Digest,
        parent: u64,
        name: &'a OsStr,
    },
}

impl Subject<'_> {
    pub fn identity(&self) -> Identity {
        let digest = Digest::of(postcard::to_allocvec(self).unwrap_or_default());
        std::array::from_fn(|index| digest.as_bytes()[index])
    }
}

/// The inodes whose numbers leave the same remainder.
#[derive(Default)]
struct Stripe {
    slots: HashMap<u64, Slot>,
    numbers: HashMap<Identity, u32>,
    /// Oldest first.
    forgotten: VecDeque<Identity>,
    last_issued: u32,
    /// How many slots there are, by [`Node::is_fleeting`].
    counts: [usize; 2],
}

struct Slot {
    row: Row,
    node: Arc<Node>,
    identity: Identity,
    is_retired: bool,
    lookups: u64,
    /// When it was last opened, counted in opens; 0 for never.
    opened: u64,
}

impl Slot {
    fn save(&mut self, ino: u64) {
        let &mut Self { identity, is_retired, lookups, .. } = self;
        let node = self.node.record();
        self.row.write(&Record::Inode(InodeRecord { ino, identity, is_retired, lookups, node }));
    }
}

/// The answer to a lookup, before the kernel has it.
pub(crate) struct Found {
    node: Node,
    identity: Identity,
    name_ttl: Duration,
}

/// The answer to a lookup, as the kernel gets it.
pub(crate) struct Entry {
    pub attr: Attr,
    pub name_ttl: Duration,
}

impl Found {
    /// The kernel may remember its name for `name_ttl`.
    pub(super) fn new(subject: Subject, node: Node, name_ttl: Duration) -> Self {
        Self { node, identity: subject.identity(), name_ttl }
    }

    pub(super) fn object(dir: MountDir, blob: Blob) -> Self {
        Self::new(Subject::Object(dir, blob), Node::object(blob, View::Named(dir)), NAME_TTL)
    }

    /// A staged inode's name is never cached: it means something else to every other process.
    pub(super) fn staged(staged: Arc<StagedInode>) -> Self {
        Self::new(Subject::StagedInode(staged.serial), Node::StagedInode(staged), Duration::ZERO)
    }
}

impl Inodes {
    /// With `tree`, that is the mount's root.
    pub(super) fn new(
        ledger: Arc<Ledger>,
        tree: Option<(Digest, Properties)>,
        owner: Owner,
    ) -> Self {
        let root = |(root, properties)| {
            Arc::new(Node::TreeDir(TreeDir::top(root, MountDir::Root, properties)))
        };
        Self {
            stripes: std::array::from_fn(|_| Mutex::default()),
            ledger,
            owner,
            mounted_tree: tree.map(root),
            opens: AtomicU64::new(0),
        }
    }

    fn stripe(&self, ino: u64) -> &Mutex<Stripe> {
        &self.stripes[ino as usize % STRIPES]
    }

    pub(super) fn attr(&self, ino: u64, node: &Node) -> Attr {
        Attr::of(ino, node, self.owner)
    }

    pub(super) fn get(&self, ino: u64) -> Answer<Arc<Node>> {
        self.visit(ino, |_| {})
    }

    /// As [`Self::get`], for an open.
    pub(super) fn get_to_open(&self, ino: u64) -> Answer<Arc<Node>> {
        self.visit(ino, |slot| slot.opened = 1 + self.opens.fetch_add(1, Ordering::Relaxed))
    }

    /// Makes the next lookup get a new inode.
    pub(super) fn retire(&self, ino: u64) {
        let Stripe { slots, numbers, .. } = &mut *self.stripe(ino).lock();
        if let Some(slot) = slots.get_mut(&ino)
            && !std::mem::replace(&mut slot.is_retired, true)
        {
            numbers.remove(&slot.identity);
            slot.save(ino);
        }
    }

    fn visit(&self, ino: u64, change: impl FnOnce(&mut Slot)) -> Answer<Arc<Node>> {
        if let Some(dir) = MountDir::from_ino(ino) {
            return Ok(self.mounted_tree.clone().unwrap_or_else(|| Arc::new(Node::MountDir(dir))));
        }
        let mut stripe = self.stripe(ino).lock();
        let slot = stripe.slots.get_mut(&ino).ok_or(Errno::STALE)?;
        change(slot);
        Ok(slot.node.clone())
    }

    /// Counts one lookup of `found`, which the kernel must now be told of.
    pub fn remember(&self, Found { node, identity, name_ttl }: Found) -> Entry {
        if let Node::MountDir(dir) = node {
            return Entry { attr: self.attr(dir.ino(), &node), name_ttl };
        }
        let index = identity[0] as usize % STRIPES;
        let stripe = &mut *self.stripes[index].lock();
        let ino = stripe.number_for(identity, index as u32).into();
        let slot = stripe.slots.entry(ino).or_insert_with(|| {
            stripe.counts[usize::from(node.is_fleeting())] += 1;
            let (row, node) = (self.ledger.blank_row(), Arc::new(node));
            Slot { row, node, identity, is_retired: false, lookups: 0, opened: 0 }
        });
        slot.lookups += 1;
        slot.save(ino);
        Entry { attr: self.attr(ino, &slot.node), name_ttl }
    }

    pub(super) fn resume(&self, row: Row, record: &InodeRecord, node: Node) {
        let &InodeRecord { ino, identity, is_retired, lookups, .. } = record;
        let stripe = &mut *self.stripe(ino).lock();
        stripe.counts[usize::from(node.is_fleeting())] += 1;
        stripe.last_issued = stripe.last_issued.max(ino as u32);
        stripe.numbers.extend((!is_retired).then_some((identity, ino as u32)));
        let node = Arc::new(node);
        stripe.slots.insert(ino, Slot { row, node, identity, is_retired, lookups, opened: 0 });
    }

    pub fn forget(&self, ino: u64, lookups: u64) {
        let mut stripe = self.stripe(ino).lock();
        let Some(slot) = stripe.slots.get_mut(&ino) else { return };
        slot.lookups = slot.lookups.saturating_sub(lookups);
        if slot.lookups > 0 {
            slot.save(ino);
        } else if let Some(Slot { row, node, .. }) = stripe.forget(ino) {
            // In this order: the number is free with the lock, and dropping a staged inode may remove its file.
            drop((row, stripe, node));
        }
    }

    pub fn count(&self) -> usize {
        self.stripes.iter().map(|stripe| stripe.lock().slots.len()).sum()
    }

    /// Batches of inodes that the kernel should forget.
    pub fn surplus(&self) -> impl Iterator<Item = Vec<u64>> {
        let stripes = self.stripes.iter();
        stripes.flat_map(|stripe| [true, false].map(|kind| stripe.lock().surplus(kind))).flatten()
    }
}

impl Stripe {
    fn number_for(&mut self, identity: Identity, remainder: u32) -> u32 {
        let holder = |ino: u32| self.slots.get(&ino.into()).map(|slot| slot.identity);
        if let Some(&ino) = self.numbers.get(&identity)
            && holder(ino).is_none_or(|holder| holder == identity)
        {
            return ino;
        }
        // After four billion inodes the numbers go round, past those that are in use.
        let mut ino = self.last_issued;
        loop {
            ino = ino.wrapping_add(STRIPES as u32) / STRIPES as u32 * STRIPES as u32 + remainder;
            if u64::from(ino) >= FIRST_FREE_INO && holder(ino).is_none() {
                break;
            }
        }
        self.last_issued = ino;
        self.numbers.insert(identity, ino);
        ino
    }

    fn forget(&mut self, ino: u64) -> Option<Slot> {
        let slot = self.slots.remove(&ino)?;
        self.counts[usize::from(slot.node.is_fleeting())] -= 1;
        self.forgotten.push_back(slot.identity);
        if self.forgotten.len() >= MAX_FORGOTTEN / STRIPES
            && let Some(oldest) = self.forgotten.pop_front()
            && self.numbers.get(&oldest).is_some_and(|&ino| !self.slots.contains_key(&ino.into()))
        {
            self.numbers.remove(&oldest);
        }
        if self.slots.len() < self.slots.capacity() / 4 {
            self.slots.shrink_to_fit();
            self.numbers.shrink_to_fit();
        }
        Some(slot)
    }

    /// The inodes beyond this stripe's share of the idle: those that were never opened, then those
    /// opened longest ago.
    fn surplus(&self, is_fleeting: bool) -> Option<Vec<u64>> {
        let kept = MAX_IDLE[usize::from(is_fleeting)] / STRIPES;
        (self.counts[usize::from(is_fleeting)] > kept + kept / 4).then(|| {
            let slots =
                self.slots.iter().filter(|(_, slot)| slot.node.is_fleeting() == is_fleeting);
            let mut idle = Vec::from_iter(slots.map(|(&ino, slot)| (Reverse(slot.opened), ino)));
            idle.select_nth_unstable(kept);
            idle[kept..].iter().map(|&(_, ino)| ino).collect()
        })
    }
}
