//! Reading a job's paths into packs. Each file is read once, unless it changes meanwhile.

use std::fs::{File, Metadata};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::packer::{ALONE, Packer, divide};
use super::paths::{Exclusions, Inodes, last_component, nested};
use super::steady::read_steady;
use super::{Selection, sources};
use crate::digest::{Blob, Digest, Hasher};
use crate::error::{Context, Result, err};
use crate::namespace::SaveKey;
use crate::progress::Progress;
use crate::transfer::scan::Scan;
use crate::transfer::sketch::{Sketch, Unread};
use crate::transfer::{Sink, Source};
use crate::tree::Properties;
use crate::tree::save::{MAX_UNPACKED, Manifest, Pack, SavedPath, Version};
use crate::{clock, parallel};

/// Each has up to two packs in memory.
const MOST_THREADS: usize = 8;
/// What a file weighs beyond its bytes.
const FILE_WEIGHT: u64 = 512;

/// A save that is stored, and has no key yet.
pub(crate) struct Captured {
    pub digest: Digest,
    pub manifest: Manifest,
}

/// `earlier` are saves whose packs this one may share, the likeliest first.
pub(crate) fn capture(
    (sink, source): (&dyn Sink, &dyn Source),
    (key, ttl): (&SaveKey, Option<Duration>),
    selection: &Selection,
    exclusions: &Exclusions,
    earlier: &[Manifest],
    progress: &dyn Progress,
) -> Result<Captured> {
    let (sketch, paths) = scan(selection, exclusions)?;
    let packer = Packer::new(sink, source, earlier);
    let files = sketch.unread();
    progress.expect(files.len() as u64);
    let groups = divide(&files, |(place, file)| (*place, file.size.saturating_add(FILE_WEIGHT)));
    // More than the cores, since each also waits for the disk.
    let packs = parallel::map(MOST_THREADS.min(2 * parallel::cores()), groups, |group| {
        let mut filling = Filling { packer: &packer, packs: Vec::new(), bytes: Vec::new() };
        for (_, file) in group {
            filling.add(file)?;
            progress.advance();
        }
        filling.flush().map(|()| filling.packs)
    })?;
    // After the files, so that no output is from a later source than the one that is recorded.
    let sources =
        sources::record(selection)?.map(|sketch| packer.pack_messages(sketch)).transpose()?;
    let (tree, saved) = (packer.pack_messages(sketch)?, clock::now());
    let (key, expires, files) = (key.clone(), ttl.map(|ttl| saved + ttl), packs.concat());
    let manifest =
        Manifest { format: Version::First, key, saved, expires, paths, tree, files, sources };
    Ok(Captured { digest: packer.store(&manifest.encode()?)?.digest, manifest })
}

/// The root of the tree has an entry for each path that exists, called as the path is if that is free.
fn scan(selection: &Selection, exclusions: &Exclusions) -> Result<(Sketch, Vec<SavedPath>)> {
    let cache = Inodes::of(&selection.cache);
    let leaves_out = |path: &Path, meta: &Metadata| cache.has(meta) || exclusions.has(path);
    let mut scan = Scan::leaving_out(&leaves_out);
    let (mut root, mut saved) =
        (Sketch { properties: Properties::OF_SAVE, ..Sketch::default() }, Vec::new());
    for (path, is_nested) in selection.paths.iter().zip(nested(&selection.paths, |_| true)?) {
        let node = match locate(path)? {
            Some((path, meta)) if !is_nested => scan.node(&path, &meta, 1)?,
            _ => None,
        };
        let name = last_component(path);
        let entry = node.map(|node| {
            let entry = free_name(&root, &name);
            root.entries.insert(entry.as_str().into(), node);
            entry
        });
        saved.push(SavedPath { name, entry });
    }
    if root.entries.is_empty() {
        return Err(err!(
            Invalid,
            "there is nothing to save; check the paths and the working directory"
        ));
    }
    Ok((root, saved))
}

/// What a path of the command line leads to. There, unlike below it, a symlink is followed.
fn locate(path: &Path) -> Result<Option<(PathBuf, Metadata)>> {
    let meta = match path.metadata() {
        Err(cause)
            if matches!(cause.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) =>
        {
            log::warn!("skipping {path:?}, which is missing");
            return Ok(None);
        }
        meta => meta.cannot(|| format!("stat {path:?}"))?,
    };
    let found = if meta.is_file() { path.canonicalize() } else { Ok(path.components().collect()) };
    Ok(Some((found.cannot(|| format!("find {path:?}"))?, meta)))
}

fn free_name(root: &Sketch, name: &str) -> String {
    let stem = if name == "." { "_" } else { &name[..name.floor_char_boundary(240)] };
    let mut names =
        std::iter::once(stem.to_owned()).chain((2..).map(|number| format!("{stem}.{number}")));
    names.find(|name| !root.entries.contains_key(&**name)).unwrap_or_default()
}

/// The packs of one group of files.
struct Filling<'a> {
    packer: &'a Packer<'a>,
    packs: Vec<Pack>,
    /// Whole files that are in no pack yet.
    bytes: Vec<u8>,
}

impl Filling<'_> {
    fn add(&mut self, member: &Unread) -> Result<()> {
        if self.bytes.len() + ALONE as usize > MAX_UNPACKED {
            self.flush()?;
        }
        let start = self.bytes.len();
        let read = read_steady(&member.path, |file, size| {
            self.bytes.truncate(start);
            if size >= ALONE {
                return self.pack_alone(file, size);
            }
            self.bytes.reserve(size as usize);
            file.take(size).read_to_end(&mut self.bytes).cannot(|| "read it")?;
            Ok((Blob::of(&self.bytes[start..]), Vec::new()))
        })?;
        let Some(((blob, own_packs), meta)) = read else {
            self.bytes.truncate(start);
            return Ok(());
        };
        if !own_packs.is_empty() {
            self.flush()?;
            self.packs.extend(own_packs);
        }
        member.record(blob, &meta, true);
        Ok(())
    }

    fn pack_alone(&self, file: &File, size: u64) -> Result<(Blob, Vec<Pack>)> {
        let (mut hasher, mut packs, mut rest) = (Hasher::default(), Vec::new(), file.take(size));
        let mut piece = Vec::with_capacity(size.min(MAX_UNPACKED as u64) as usize);
        while rest
            .by_ref()
            .take(MAX_UNPACKED as u64)
            .read_to_end(&mut piece)
            .cannot(|| "read it")?
            > 0
        {
            hasher.update(&piece);
            packs.push(self.packer.pack(&piece)?);
            piece.clear();
        }
        Ok((hasher.blob(), packs))
    }

    fn flush(&mut self) -> Result<()> {
        if !self.bytes.is_empty() {
            self.packs.push(self.packer.pack(&self.bytes)?);
            self.bytes.clear();
        }
        Ok(())
    }
}
