//! A save's manifest: the index of its packs, and all else that a restore needs to know.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::{MAX_INDEX, Messages, Pack, distinct, is_within_limits, load};
use crate::clock;
use crate::digest::{Blob, Digest};
use crate::error::{Context, Result, err};
use crate::names::SaveKey;
use crate::store::Store;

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
    /// For each file that is a hard link to an earlier one: its number in the flattened tree, and that one's.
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

impl Manifest {
    pub fn encode(&self) -> Result<Vec<u8>> {
        let bytes = serde_json::to_vec(self).cannot(|| "write the save's manifest")?;
        if bytes.len() as u64 > MAX_INDEX || !self.is_within_limits() {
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

    /// The manifest `digest`, if a valid copy is in the store.
    pub fn load(store: &Store, digest: Digest) -> Result<Option<Self>> {
        Ok(load(store, digest)?.filter(Self::is_within_limits))
    }

    fn is_within_limits(&self) -> bool {
        is_within_limits(self.sources.iter().chain([&self.tree]), &self.files)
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
        distinct(self.packs())
    }

    pub fn stored_size(&self) -> u64 {
        self.parts().iter().map(|part| part.size).sum()
    }
}
