//! Cutting a save into packs so that most stay the same from one save to the next, and storing those.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use parking_lot::Mutex;

use super::read_object;
use crate::digest::{Blob, Digest};
use crate::error::Result;
use crate::files::import::import_bytes;
use crate::files::tree_builder::TreeBuilder;
use crate::files::{Sink, Source};
use crate::pack::{Manifest, Messages, Pack, Unpacked, sample};
use crate::store::{BLOCK, Origin};
use crate::tree::{Directory, FlatTree};

/// A save changes often and in many places, so its packs are small.
pub(super) const GRAIN: u64 = 1 << 20;

pub(super) struct Packer<'a> {
    sink: &'a dyn Sink,
    source: &'a dyn Source,
    /// The packs of earlier saves, by their sample and size.
    earlier: HashMap<(u32, u32), Pack>,
    on_stored: &'a (dyn Fn(Blob) + Sync),
    trial: Option<Trial<'a>>,
}

/// Counts new packs in place of storing them.
struct Trial<'a> {
    check_space: &'a (dyn Fn(u64) -> Result<()> + Sync),
    /// The packs so far, and the disk that they would take.
    counted: Mutex<(HashSet<Digest>, u64)>,
}

impl Trial<'_> {
    fn count(&self, blob: Blob) -> Result<()> {
        let (seen, size) = &mut *self.counted.lock();
        let before = *size;
        // Each may need a block for its directory too.
        *size +=
            if seen.insert(blob.digest) { blob.size.next_multiple_of(BLOCK) + BLOCK } else { 0 };
        // Asking at each doubling refuses soon what is far too large.
        if size.leading_zeros() < before.leading_zeros() {
            (self.check_space)(*size)
        } else {
            Ok(())
        }
    }
}

impl<'a> Packer<'a> {
    /// Of `earlier`, the first is the likeliest to have the same packs.
    pub fn new(
        sink: &'a dyn Sink,
        source: &'a dyn Source,
        earlier: &[Manifest],
        on_stored: &'a (dyn Fn(Blob) + Sync),
    ) -> Self {
        let packs = earlier.iter().rev().flat_map(Manifest::packs);
        let earlier = packs.map(|&it| ((it.sample, it.unpacked), it)).collect();
        Self { sink, source, earlier, on_stored, trial: None }
    }

    /// A packer that stores nothing, and fails once `check_space` does for what it would have stored.
    pub fn trial(&self, check_space: &'a (dyn Fn(u64) -> Result<()> + Sync)) -> Self {
        let trial = Some(Trial { check_space, counted: Mutex::default() });
        Self { earlier: self.earlier.clone(), trial, ..*self }
    }

    pub fn end_trial(self) -> Result<()> {
        self.trial.map_or(Ok(()), |trial| (trial.check_space)(trial.counted.into_inner().1))
    }

    /// Makes a stored pack part of this save, if the store has a valid copy.
    pub fn keep(&self, pack: Digest) -> Result<bool> {
        let is_kept = self.sink.reuse(pack, Origin::Part)?;
        self.sink.commit().map(|()| is_kept)
    }

    /// Stores `bytes`, of which there are some but no more than a pack may have.
    pub fn pack(&self, bytes: &[u8]) -> Result<Pack> {
        if let Some(pack) = self.earlier.get(&(sample(bytes), bytes.len() as u32))
            && self.keep(pack.digest)?
            && self.holds(pack, bytes)
        {
            return Ok(*pack);
        }
        Pack::of(bytes, |packed| self.store(packed))
    }

    /// Each is committed by itself. A batch would sync the whole filesystem, and so wait for all that the
    /// build has just written.
    pub fn store(&self, bytes: &[u8]) -> Result<Blob> {
        if let Some(trial) = &self.trial {
            let blob = Blob::of(bytes);
            return if self.keep(blob.digest)? {
                Ok(blob)
            } else {
                trial.count(blob).map(|()| blob)
            };
        }
        let blob = import_bytes(self.sink, bytes, Origin::Part, None)?;
        self.sink.commit()?;
        (self.on_stored)(blob);
        Ok(blob)
    }

    /// Unpacking is several times as fast as packing, and leaves nothing to be taken on trust.
    fn holds(&self, pack: &Pack, bytes: &[u8]) -> bool {
        let (read, mut is_same) = (|it: Blob| read_object(self.source, it.digest, it.size), false);
        let compare = |unpacked: &[u8]| {
            is_same = unpacked == bytes;
            Ok(())
        };
        Unpacked::new(&[*pack], &read).take(pack.unpacked.into(), compare).is_ok() && is_same
    }

    pub fn pack_messages(&self, tree: &FlatTree) -> Result<Messages> {
        Messages::of(tree, GRAIN, |bytes| self.pack(bytes))
    }
}

/// For a tree whose files have been read.
pub(super) fn flatten(tree_builder: TreeBuilder) -> Result<FlatTree> {
    let mut directories = HashMap::new();
    let root = tree_builder.encode(".".as_ref(), &mut |message| {
        let blob = Blob::of(&message);
        directories.insert(blob, Arc::new(Directory::decode(message)?));
        Ok(blob)
    })?;
    FlatTree::of(Arc::new(Directory::decode(root)?), |blob| Ok(directories[&blob].clone()))
}
