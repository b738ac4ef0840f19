//! Cutting a save into packs so that most stay the same from one save to the next, and storing those.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;
use zstd::zstd_safe::CParameter;

use super::read_object;
use crate::digest::{Blob, Digest};
use crate::error::{Context, Result};
use crate::parallel;
use crate::store::{BLOCK, Origin};
use crate::transfer::import::import_bytes;
use crate::transfer::sketch::Sketch;
use crate::transfer::{Sink, Source};
use crate::tree::save::{MAX_UNPACKED, Manifest, Messages, Pack, Unpacked};
use crate::tree::{Directory, Outline};

/// A group weighs at least this much, and on average twice as much.
const LIGHTEST: u64 = 1 << 20;
const HEAVIEST: u64 = 4 << 20;
/// A file of this size has packs of its own.
pub(super) const ALONE: u64 = 2 << 20;
/// Messages hardly shrink, and some change with every save, so their packs are smaller by this factor.
const MESSAGE_WEIGHT: u64 = 8;
const LEVEL: i32 = 3;

/// Cuts `items` into groups. `measure` gives a hash of an item's place, and its weight. That alone decides
/// whether a group ends with it, so a change to a few items leaves the other groups as they were.
pub(super) fn divide<T>(items: &[T], measure: impl Fn(&T) -> (u64, u64)) -> Vec<&[T]> {
    let mut filled = 0;
    let goes_on = |item: &T, next: &T| {
        let (place, weight) = measure(item);
        filled = weight.saturating_add(filled);
        let ends = filled >= HEAVIEST
            || filled >= LIGHTEST && place % LIGHTEST < weight
            || weight.max(measure(next).1) >= ALONE;
        filled = if ends { 0 } else { filled };
        !ends
    };
    items.chunk_by(goes_on).collect()
}

fn sample(bytes: &[u8]) -> u32 {
    let edge = bytes.len().min(1024);
    Digest::of([&bytes[..edge], &bytes[bytes.len() - edge..]].concat()).prefix() as u32
}

pub(super) struct Packer<'a> {
    sink: &'a dyn Sink,
    source: &'a dyn Source,
    /// The packs of earlier saves, by their sample and size.
    earlier: HashMap<(u32, u32), Pack>,
    trial: Option<Trial<'a>>,
}

/// Counts new packs in place of storing them.
struct Trial<'a> {
    check_room: &'a (dyn Fn(u64) -> Result<()> + Sync),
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
            (self.check_room)(*size)
        } else {
            Ok(())
        }
    }
}

impl<'a> Packer<'a> {
    /// Of `earlier`, the first is the likeliest to have the same packs.
    pub fn new(sink: &'a dyn Sink, source: &'a dyn Source, earlier: &[Manifest]) -> Self {
        let packs = earlier.iter().rev().flat_map(Manifest::packs);
        let earlier = packs.map(|&it| ((it.sample, it.unpacked), it)).collect();
        Self { sink, source, earlier, trial: None }
    }

    /// A packer that stores nothing, and fails once `check_room` does for what it would have stored.
    pub fn trial(&self, check_room: &'a (dyn Fn(u64) -> Result<()> + Sync)) -> Self {
        let trial = Some(Trial { check_room, counted: Mutex::default() });
        Self { earlier: self.earlier.clone(), trial, ..*self }
    }

    pub fn end_trial(self) -> Result<()> {
        self.trial.map_or(Ok(()), |trial| (trial.check_room)(trial.counted.into_inner().1))
    }

    /// Makes a stored pack part of this save, if the store has a sound copy.
    pub fn keep(&self, pack: Digest) -> Result<bool> {
        let is_kept = self.sink.reuse(pack, Origin::Name)?;
        self.sink.commit().map(|()| is_kept)
    }

    /// Stores `bytes`, of which there are some but no more than a pack may have.
    pub fn pack(&self, bytes: &[u8]) -> Result<Pack> {
        let (sample, unpacked) = (sample(bytes), bytes.len() as u32);
        if let Some(pack) = self.earlier.get(&(sample, unpacked))
            && self.keep(pack.digest)?
            && self.holds(pack, bytes)
        {
            return Ok(*pack);
        }
        let compress = || {
            let mut zstd = zstd::bulk::Compressor::new(LEVEL)?;
            zstd.set_parameter(CParameter::ChecksumFlag(true))?;
            zstd.compress(bytes)
        };
        let Blob { digest, size } = self.store(&compress().cannot(|| "make a pack")?)?;
        Ok(Pack { digest, size, unpacked, sample })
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
        let blob = import_bytes(self.sink, bytes, Origin::Name, None)?;
        self.sink.commit().map(|()| blob)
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

    /// Stores the messages of a tree whose files have been read.
    pub fn pack_messages(&self, sketch: Sketch) -> Result<Messages> {
        let mut directories = HashMap::new();
        let root = sketch.encode(".".as_ref(), &mut |message| {
            let blob = Blob::of(&message);
            directories.insert(blob, Arc::new(Directory::decode(message)?));
            Ok(blob)
        })?;
        let (blob, root) = (Blob::of(&root), Arc::new(Directory::decode(root)?));
        let outline = Outline::of(root, |blob| Ok(directories[&blob].clone()))?;
        let folders = Vec::from_iter(outline.span(Outline::ROOT));
        let message = |folder: &usize| outline.directory(*folder).message();
        let measure = |folder: &usize| {
            let below_top = PathBuf::from_iter(outline.path(Outline::ROOT, *folder).iter().skip(1));
            let place = Digest::of(below_top.as_os_str().as_encoded_bytes());
            (place.prefix(), message(folder).len() as u64 * MESSAGE_WEIGHT)
        };
        let packs = parallel::map(parallel::cores(), divide(&folders, measure), |group| {
            let bytes = Vec::from_iter(group.iter().map(message)).concat();
            bytes.chunks(MAX_UNPACKED).map(|bytes| self.pack(bytes)).collect::<Result<Vec<_>>>()
        })?;
        Ok(Messages { root: blob, packs: packs.concat() })
    }
}
