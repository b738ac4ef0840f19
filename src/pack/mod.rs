//! Packs: how trees and saves travel, and how saves are kept.
//!
//! One run of packs has the tree's messages end to end, and another has its files, both in the order of
//! its [`FlatTree`]. So the tree itself says where each member lies, and the [`Index`] of the packs stays small.

pub(crate) mod format2;
mod manifest;

use std::collections::HashSet;
use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use zstd::zstd_safe::CParameter;

pub(crate) use manifest::{Input, Manifest, SavedPath, Version};

use crate::digest::{Blob, Digest, Hasher};
use crate::error::{Context, Error, Result, err};
use crate::parallel;
use crate::store::Store;
use crate::tree::{Directory, FlatTree};

/// For an index, and for a manifest. It is enough for some 100,000 packs.
pub(crate) const MAX_INDEX: u64 = 16 << 20;
/// Of all messages together, which are in memory at once. That is about two million entries.
pub(crate) const MAX_MESSAGES: u64 = 256 << 20;
pub(crate) const MAX_UNPACKED: usize = 8 << 20;
/// Bytes that do not shrink grow a little.
const MAX_PACKED: u64 = 9 << 20;
/// A file of this size has packs of its own.
pub(crate) const ALONE: u64 = 2 << 20;
/// Messages hardly shrink, and some change with every save, so their packs are smaller by this factor.
const MESSAGE_WEIGHT: u64 = 8;
const LEVEL: i32 = 3;

/// The packs of a tree. A save's manifest has these fields too, so it serves as its tree's index.
#[derive(Serialize, Deserialize)]
pub(crate) struct Index {
    pub tree: Messages,
    pub files: Vec<Pack>,
}

impl Index {
    /// `None` unless it is an index or a manifest, and within the limits.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        serde_json::from_slice(bytes)
            .ok()
            .filter(|it: &Self| is_within_limits([&it.tree], &it.files))
    }

    /// The index `digest`, if a valid copy is in the store.
    pub fn load(store: &Store, digest: Digest) -> Result<Option<Self>> {
        Ok(load(store, digest)?.filter(|it: &Self| is_within_limits([&it.tree], &it.files)))
    }

    /// The objects that it needs beside itself, each once.
    pub fn parts(&self) -> Vec<Blob> {
        distinct(self.tree.packs.iter().chain(&self.files))
    }
}

fn load<T: DeserializeOwned>(store: &Store, digest: Digest) -> Result<Option<T>> {
    let copy = store.open_copy(digest)?.filter(|copy| copy.meta.size <= MAX_INDEX);
    let bytes = copy.map(|copy| copy.read(0, usize::MAX)).transpose()?;
    let bytes = bytes.filter(|bytes| Digest::of(bytes) == digest);
    Ok(bytes.and_then(|bytes| serde_json::from_slice(&bytes).ok()))
}

fn is_within_limits<'a>(trees: impl IntoIterator<Item = &'a Messages>, files: &[Pack]) -> bool {
    let are_small = |packs: &[Pack]| {
        packs.iter().all(|pack| {
            (1..=MAX_UNPACKED).contains(&(pack.unpacked as usize))
                && (1..=MAX_PACKED).contains(&pack.size)
        })
    };
    are_small(files)
        && trees
            .into_iter()
            .all(|it| are_small(&it.packs) && unpacked_size(&it.packs) <= MAX_MESSAGES)
}

fn distinct<'a>(packs: impl Iterator<Item = &'a Pack>) -> Vec<Blob> {
    let mut seen = HashSet::new();
    packs.map(Pack::blob).filter(|&blob| seen.insert(blob)).collect()
}

/// Cuts `items` into groups that weigh at least `grain`, and on average twice as much. `measure` gives a hash of an item's
/// place, and its weight. That alone decides whether a group ends with it, so a change to a few items leaves the other groups
/// as they were.
pub(crate) fn divide<T>(items: &[T], grain: u64, measure: impl Fn(&T) -> (u64, u64)) -> Vec<&[T]> {
    let mut filled = 0;
    let goes_on = |item: &T, next: &T| {
        let (place, weight) = measure(item);
        filled = weight.saturating_add(filled);
        let ends = filled >= (4 * grain).min(MAX_UNPACKED as u64 - ALONE)
            || filled >= grain && place % grain < weight
            || weight.max(measure(next).1) >= ALONE;
        filled = if ends { 0 } else { filled };
        !ends
    };
    items.chunk_by(goes_on).collect()
}

/// A quick hash, by which a later save finds a pack that it may be able to use again.
pub(crate) fn sample(bytes: &[u8]) -> u32 {
    let edge = bytes.len().min(1024);
    Digest::of([&bytes[..edge], &bytes[bytes.len() - edge..]].concat()).prefix() as u32
}

/// The messages of one tree.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Messages {
    pub root: Blob,
    pub packs: Vec<Pack>,
}

/// One zstd frame.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct Pack {
    pub digest: Digest,
    pub size: u64,
    pub unpacked: u32,
    pub sample: u32,
}

impl Pack {
    /// Compresses `bytes`, of which there are some but at most [`MAX_UNPACKED`], and hands the result to `store`.
    pub fn of(bytes: &[u8], store: impl FnOnce(&[u8]) -> Result<Blob>) -> Result<Self> {
        let compress = || {
            let mut zstd = zstd::bulk::Compressor::new(LEVEL)?;
            zstd.set_parameter(CParameter::ChecksumFlag(true))?;
            zstd.compress(bytes)
        };
        let Blob { digest, size } = store(&compress().cannot(|| "make a pack")?)?;
        Ok(Self { digest, size, unpacked: bytes.len() as u32, sample: sample(bytes) })
    }

    pub fn blob(&self) -> Blob {
        Blob { digest: self.digest, size: self.size }
    }
}

/// Gives the bytes of a pack.
pub(crate) type ReadPack<'a> = &'a (dyn Fn(Blob) -> Result<Vec<u8>> + Sync);

/// A tree, and the packs of its files.
#[derive(Clone, Copy)]
pub(crate) struct Packed<'a> {
    pub tree: &'a FlatTree,
    pub files: &'a [Pack],
    pub read: ReadPack<'a>,
}

pub(crate) fn damaged(cause: impl std::fmt::Display) -> Error {
    err!(Mismatch, "it is damaged: {cause}")
}

pub(crate) fn wrong_bytes(member: Blob) -> Error {
    damaged(format_args!("its packs have wrong bytes for {}", member.digest))
}

pub(crate) fn lost(part: Blob) -> Error {
    err!(Mismatch, "it has lost its part {}", part.digest)
}

pub(crate) fn unpacked_size(packs: &[Pack]) -> u64 {
    packs.iter().map(|pack| u64::from(pack.unpacked)).sum()
}

/// Divides a tree's files, in the order of its flattened tree, among their packs, so that threads can unpack
/// them side by side.
pub(crate) fn pack_ranges<T>(
    packs: &[Pack],
    mut members: impl Iterator<Item = (Blob, T)> + Clone + Send,
) -> Result<impl Iterator<Item = PackRange<'_, T>> + Send> {
    let size = members.clone().try_fold(0, |sum, (blob, _)| blob.size.checked_add(sum));
    if size != Some(unpacked_size(packs)) {
        return Err(damaged("its packs and its files differ in size"));
    }
    let mut rest = packs;
    Ok(std::iter::from_fn(move || {
        let (mut files, mut taken, mut wanted, mut covered) = (Vec::new(), 0, 0, 0);
        while (wanted == 0 || wanted < covered)
            && let Some(file) = members.next()
        {
            wanted += file.0.size;
            files.push(file);
            while covered < wanted {
                covered += u64::from(rest.get(taken)?.unpacked);
                taken += 1;
            }
        }
        let packs = rest.split_off(..taken)?;
        (!files.is_empty()).then_some(PackRange { files, packs })
    }))
}

/// Files that begin where a pack does, and end where one does.
pub(crate) struct PackRange<'a, T> {
    pub files: Vec<(Blob, T)>,
    pub packs: &'a [Pack],
}

impl Messages {
    /// Has `pack` store the messages of `tree`.
    pub fn of(
        tree: &FlatTree,
        grain: u64,
        pack: impl Fn(&[u8]) -> Result<Pack> + Sync,
    ) -> Result<Self> {
        let folders = Vec::from_iter(tree.span(FlatTree::ROOT));
        let message = |folder: &usize| tree.directory(*folder).message();
        let measure = |folder: &usize| {
            let below_top = PathBuf::from_iter(tree.path(FlatTree::ROOT, *folder).iter().skip(1));
            let place = Digest::of(below_top.as_os_str().as_encoded_bytes());
            (place.prefix(), message(folder).len() as u64 * MESSAGE_WEIGHT)
        };
        let packs = parallel::map(parallel::cores(), divide(&folders, grain, measure), |group| {
            let bytes = Vec::from_iter(group.iter().map(message)).concat();
            bytes.chunks(MAX_UNPACKED).map(&pack).collect::<Result<Vec<_>>>()
        })?;
        Ok(Self { root: tree.blob(FlatTree::ROOT), packs: packs.concat() })
    }

    /// Checks each message against the digest that its parent gives.
    pub fn flat_tree(&self, read: ReadPack<'_>) -> Result<FlatTree> {
        let mut unpacked = Unpacked::new(&self.packs, read);
        let mut load = |blob| Directory::decode(unpacked.read(blob)?).map(Arc::new);
        let flat_tree = load(self.root).and_then(|root| FlatTree::of(root, load));
        flat_tree.map_err(|error| if error.is_absence() { damaged(error) } else { error })
    }
}

/// The bytes of some packs, end to end. One pack at a time is in memory.
pub(crate) struct Unpacked<'a> {
    packs: &'a [Pack],
    read: ReadPack<'a>,
    bytes: Vec<u8>,
    taken: usize,
}

impl<'a> Unpacked<'a> {
    pub fn new(packs: &'a [Pack], read: ReadPack<'a>) -> Self {
        Self { packs, read, bytes: Vec::new(), taken: 0 }
    }

    /// Hands the next `size` bytes to `receive`, in pieces.
    pub fn take(
        &mut self,
        mut size: u64,
        mut receive: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        while size > 0 {
            if self.taken == self.bytes.len() {
                self.unpack_next()?;
            }
            let len = size.min((self.bytes.len() - self.taken) as u64) as usize;
            receive(&self.bytes[self.taken..][..len])?;
            (self.taken, size) = (self.taken + len, size - len as u64);
        }
        Ok(())
    }

    /// As [`Self::take`], but fails in the end unless those were the bytes of `member`.
    pub fn take_checked(
        &mut self,
        member: Blob,
        mut receive: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let mut hasher = Hasher::default();
        self.take(member.size, |bytes| {
            hasher.update(bytes);
            receive(bytes)
        })?;
        match hasher.blob() == member {
            true => Ok(()),
            false => Err(wrong_bytes(member)),
        }
    }

    pub fn take_all(&mut self, size: u64) -> Result<Vec<u8>> {
        let mut all = Vec::new();
        self.take(size, |bytes| all.write_all(bytes).cannot(|| "unpack a member"))?;
        Ok(all)
    }

    /// The next member, checked.
    pub fn read(&mut self, member: Blob) -> Result<Vec<u8>> {
        let bytes = self.take_all(member.size)?;
        if Blob::of(&bytes) == member { Ok(bytes) } else { Err(wrong_bytes(member)) }
    }

    fn unpack_next(&mut self) -> Result<()> {
        let pack = self.packs.split_off_first().ok_or_else(|| damaged("its packs end early"))?;
        let (packed, size) = ((self.read)(pack.blob())?, pack.unpacked as usize);
        self.bytes.clear();
        self.bytes.reserve_exact(size);
        self.taken = 0;
        let unpacked = zstd::bulk::Decompressor::new()
            .and_then(|mut zstd| zstd.decompress_to_buffer(&packed, &mut self.bytes));
        match unpacked {
            Ok(len) if len == size => Ok(()),
            _ => Err(damaged(format_args!("{} is no pack of {size} bytes", pack.digest))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_small_change_leaves_most_groups_as_they_were() {
        let file = |n: u64| (Digest::of(n.to_le_bytes()).prefix(), 1 + n * 7919 % 30_000);
        let (files, mut changed) = (Vec::from_iter((0..10_000).map(file)), Vec::new());
        changed.extend(files[..3000].iter().chain(&[(7, 7)]).chain(&files[3020..]).copied());
        let [before, after] = [&files, &changed].map(|it| divide(it, 1 << 20, |&file| file));
        assert!((50..=110).contains(&before.len()), "{} groups", before.len());
        assert!((1..=2).contains(&after.iter().filter(|group| !before.contains(group)).count()));
    }
}
