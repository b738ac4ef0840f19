//! A save: a tree that is kept as packs alone, and the manifest that lists those.
//!
//! One run of packs has the tree's messages end to end, and another has its files, both in the order of
//! its [`Outline`]. So the tree itself says where each member lies, and the manifest stays small.

use std::sync::Arc;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::{Directory, Outline};
use crate::clock;
use crate::digest::{Blob, Digest, Hasher};
use crate::error::{Context, Error, Result, err};
use crate::namespace::SaveKey;
use crate::store::Objects;

/// Enough for some 100,000 packs.
pub(crate) const MAX_MANIFEST: u64 = 16 << 20;
/// Of all messages together, which are in memory at once. That is about two million entries.
pub(crate) const MAX_MESSAGES: u64 = 256 << 20;
pub(crate) const MAX_UNPACKED: usize = 8 << 20;
/// Bytes that do not shrink grow a little.
const MAX_PACKED: u64 = 9 << 20;

#[derive(Serialize, Deserialize)]
pub(crate) struct Manifest {
    pub format: Version,
    pub key: SaveKey,
    pub saved: SystemTime,
    pub expires: Option<SystemTime>,
    pub paths: Vec<SavedPath>,
    pub tree: Messages,
    pub files: Vec<Pack>,
    /// A tree that has a directory for each `--sources`, named by its number. Its files are not kept.
    pub sources: Option<Messages>,
    /// Where each of those directories lay.
    #[serde(default)]
    pub source_places: Vec<String>,
    /// What git ignored among the sources, and the files may have been built from.
    #[serde(default)]
    pub ignored: Vec<Input>,
    /// The patterns of `--exclude`. A restore deletes nothing that they match.
    #[serde(default)]
    pub exclude: Vec<String>,
    /// For each file that is a hard link to an earlier one: its number in the outline, and that one's.
    #[serde(default)]
    pub links: Vec<(usize, usize)>,
    /// The absolute paths of the checkout or the home directory that its files contain.
    #[serde(default)]
    pub bound: Vec<String>,
    /// What `cached` made its key from.
    #[serde(default)]
    pub inputs: Vec<Input>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Input {
    pub name: String,
    pub hash: Digest,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Version {
    #[serde(rename = "digestfs save 1")]
    First,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct SavedPath {
    /// Its last component.
    pub name: String,
    /// What it is called in the tree's root, unless it was missing.
    pub entry: Option<String>,
    /// Where it lay: `./out`, `~/.npm` or `/opt/sdk`. Format 2 has none.
    pub place: Option<String>,
    /// What the exclusions were matched against, if there are any.
    pub typed: Option<String>,
    /// Whether it has no entry because it lay within another path.
    #[serde(default)]
    pub is_nested: bool,
}

/// The messages of one tree.
#[derive(Serialize, Deserialize)]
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
    /// A quick hash of its bytes, by which a later save finds a pack that it may be able to use again.
    pub sample: u32,
}

impl Pack {
    pub fn blob(&self) -> Blob {
        Blob { digest: self.digest, size: self.size }
    }
}

/// Gives the bytes of a pack.
pub(crate) type ReadPack<'a> = &'a (dyn Fn(Blob) -> Result<Vec<u8>> + Sync);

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

impl Manifest {
    pub fn encode(&self) -> Result<Vec<u8>> {
        let bytes = serde_json::to_vec(self).cannot(|| "write the save's manifest")?;
        if bytes.len() as u64 > MAX_MANIFEST || !self.is_within_limits() {
            return Err(err!(
                Invalid,
                "it is past a save's limits of 100,000 packs and two million files; save it in parts"
            ));
        }
        Ok(bytes)
    }

    /// `None` unless it is a manifest, and within the limits.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        serde_json::from_slice(bytes).ok().filter(Self::is_within_limits)
    }

    /// The manifest `digest`, if a sound copy is in the store.
    pub fn load(objects: &Objects, digest: Digest) -> Result<Option<Self>> {
        let copy = objects.open(digest)?.filter(|copy| copy.meta.size <= MAX_MANIFEST);
        let bytes = copy.map(|copy| copy.read(0, usize::MAX)).transpose()?;
        Ok(bytes.filter(|bytes| Digest::of(bytes) == digest).and_then(|bytes| Self::decode(&bytes)))
    }

    fn is_within_limits(&self) -> bool {
        let mut trees = self.sources.iter().chain([&self.tree]);
        trees.all(|tree| unpacked_size(&tree.packs) <= MAX_MESSAGES)
            && self.packs().all(|pack| {
                (1..=MAX_UNPACKED).contains(&(pack.unpacked as usize))
                    && (1..=MAX_PACKED).contains(&pack.size)
            })
    }

    pub fn is_expired(&self) -> bool {
        clock::has_passed(self.expires)
    }

    /// In the order in which a restore needs them. One may come more than once.
    pub fn packs(&self) -> impl Iterator<Item = &Pack> + Clone {
        let sources = self.sources.iter().flat_map(|sources| &sources.packs);
        self.tree.packs.iter().chain(sources).chain(&self.files)
    }

    /// The objects that it needs beside itself, each once.
    pub fn parts(&self) -> Vec<Blob> {
        let mut seen = std::collections::HashSet::new();
        self.packs().map(Pack::blob).filter(|&blob| seen.insert(blob)).collect()
    }

    pub fn stored_size(&self) -> u64 {
        self.parts().iter().map(|part| part.size).sum()
    }

    /// Divides the save's files, in the order of its outline, among the packs, so that threads can unpack
    /// them side by side.
    pub fn stretches<T>(
        &self,
        mut members: impl Iterator<Item = (Blob, T)> + Clone + Send,
    ) -> Result<impl Iterator<Item = Stretch<'_, T>> + Send> {
        let size = members.clone().try_fold(0, |sum, (blob, _)| blob.size.checked_add(sum));
        if size != Some(unpacked_size(&self.files)) {
            return Err(damaged("its packs and its files differ in size"));
        }
        let mut rest = &self.files[..];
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
            (!files.is_empty()).then_some(Stretch { files, packs })
        }))
    }
}

/// Files that begin where a pack does, and end where one does.
pub(crate) struct Stretch<'a, T> {
    pub files: Vec<(Blob, T)>,
    pub packs: &'a [Pack],
}

impl Messages {
    /// Checks each message against the digest that its parent gives.
    pub fn outline(&self, read: ReadPack<'_>) -> Result<Outline> {
        let mut unpacked = Unpacked::new(&self.packs, read);
        let mut load = |blob: Blob| {
            let mut message = Vec::new();
            unpacked.take_checked(blob, |bytes| {
                message.extend_from_slice(bytes);
                Ok(())
            })?;
            Directory::decode(message).map(Arc::new)
        };
        let outline = load(self.root).and_then(|root| Outline::of(root, load));
        outline.map_err(|error| if error.is_absence() { damaged(error) } else { error })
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
