//! Saving a job's directories as packs, and restoring them. All of it runs in the job's own process.

mod capture;
mod commit;
mod empty;
mod extract;
mod git;
mod index;
mod inputs;
mod lock;
mod packer;
mod paths;
mod pattern;
mod plan;
mod programs;
mod record;
mod restore;
mod sources;
mod stage;
mod times;
mod upper;
mod volume;
mod workspace;

use std::io::Read;
use std::path::PathBuf;

pub(crate) use capture::{Capture, Captured};
pub(crate) use index::Index;
pub(crate) use inputs::{Inputs, Tracked, changed_setting};
pub(crate) use pattern::{Exclusions, Pattern};
pub(crate) use restore::{Parts, Policy, Restore, Restored};
pub(crate) use volume::{Layers, View, Volumes};
pub(crate) use workspace::Workspace;

use super::Source;
use crate::digest::Digest;
use crate::error::{Context, Result};
use crate::pack::{MAX_INDEX, Manifest, damaged};

/// What a job saves or restores.
pub(crate) struct Selection {
    pub workspace: Workspace,
    pub paths: Vec<Pattern>,
    pub sources: Vec<PathBuf>,
    /// The real paths of the store and its mount, which a job may keep in its own directory.
    pub cache: Vec<PathBuf>,
}

/// The first `limit` bytes of an object.
fn read_object(source: &dyn Source, digest: Digest, limit: u64) -> Result<Vec<u8>> {
    let (object, mut bytes) = (source.open(digest)?, Vec::new());
    if let Some(file) = object.file() {
        bytes.reserve(file.metadata().map_or(0, |meta| meta.len().min(limit)) as usize);
        file.take(limit).read_to_end(&mut bytes).cannot(|| format!("read {digest}"))?;
    }
    Ok(bytes)
}

pub(crate) fn read_manifest(source: &dyn Source, digest: Digest) -> Result<Manifest> {
    let bytes = read_object(source, digest, MAX_INDEX)?;
    let manifest = Manifest::decode(&bytes).filter(|_| Digest::of(&bytes) == digest);
    manifest.ok_or_else(|| damaged(format_args!("{digest} is no manifest")))
}
