//! Storing files and directories.

use std::collections::HashSet;
use std::fs::{File, Metadata};
use std::io::{Read, Seek};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;

use super::Sink;
use super::scan::Shape;
use crate::digest::{Blob, Digest, Hasher};
use crate::error::{Context, Result, err};
use crate::id::Id;
use crate::progress::Progress;
use crate::store::{BLOCK, Origin};
use crate::tree::{Directory, Entry, Kind};
use crate::{parallel, seam};

/// Files up to this size are read once, into memory.
const SMALL: u64 = 1 << 20;

/// Stores the file at `path`, or the directory as a tree.
pub(crate) fn import_path(
    sink: &dyn Sink,
    path: &Path,
    expected: Option<Digest>,
    progress: &dyn Progress,
) -> Result<Id> {
    if path.is_dir() {
        return import_directory(sink, path, expected, progress).map(Id::Tree);
    }
    let file = File::open(path).cannot(|| format!("open {path:?}"))?;
    let blob = import_file(sink, &file, expected)
        .map_err(|error| error.about(format_args!("{path:?}")))?;
    Ok(Id::Object(blob.digest))
}

/// Stores the rest of `file`, which may be a pipe.
pub(crate) fn import_file(sink: &dyn Sink, file: &File, expected: Option<Digest>) -> Result<Blob> {
    let before = file.metadata().cannot(|| "stat it")?;
    // Hashing first reads a large file twice, and pays if that saves an eviction.
    import(sink, file, &before, expected, |size| !sink.has_room(size))
}

fn import(
    sink: &dyn Sink,
    mut file: &File,
    before: &Metadata,
    expected: Option<Digest>,
    hash_first: impl FnOnce(u64) -> bool,
) -> Result<Blob> {
    // Files in /proc claim to be empty, and standard input may have been read from already.
    let size = before.len();
    if !before.is_file() || size == 0 || file.stream_position().cannot(|| "read it")? != 0 {
        return sink.add(&mut file, None, Origin::File, expected);
    }
    let blob = if size <= SMALL {
        let mut bytes = Vec::with_capacity(size as usize + 1);
        file.take(2 * SMALL).read_to_end(&mut bytes).cannot(|| "read it")?;
        check_unchanged(file, before)?;
        return import_bytes(sink, &bytes, Origin::File, expected);
    } else if hash_first(size)
        && let Some(blob) = reuse_large(sink, file, size, expected)?
    {
        blob
    } else {
        sink.add(&mut file, Some(size), Origin::File, expected)?
    };
    check_unchanged(file, before).map(|()| blob)
}

fn reuse_large(
    sink: &dyn Sink,
    file: &File,
    size: u64,
    expected: Option<Digest>,
) -> Result<Option<Blob>> {
    let mut hasher = Hasher::default();
    hasher.catch_up(file, size).cannot(|| "read it")?;
    let blob = hasher.blob();
    seam::reach("file-hashed");
    let as_expected = expected.is_none_or(|digest| digest == blob.digest);
    Ok((as_expected && sink.reuse(blob.digest, Origin::File)?).then_some(blob))
}

fn import_bytes(
    sink: &dyn Sink,
    mut bytes: &[u8],
    origin: Origin,
    expected: Option<Digest>,
) -> Result<Blob> {
    let blob = Blob::of(bytes);
    if expected.is_none_or(|digest| digest == blob.digest) && sink.reuse(blob.digest, origin)? {
        return Ok(blob);
    }
    sink.add(&mut bytes, Some(blob.size), origin, expected)
}

/// The digest is of the bytes that were read in any case, but they may be a mix of two versions.
fn check_unchanged(file: &File, before: &Metadata) -> Result<()> {
    let after = file.metadata().cannot(|| "stat it")?;
    let version = |meta: &Metadata| (meta.len(), meta.mtime(), meta.mtime_nsec());
    if version(&after) != version(before) {
        return Err(err!(Io, "it changed while it was read; try again once its writer is done"));
    }
    Ok(())
}

/// Stores the directory at `root` as a tree: first the files, then the messages, the root's last.
fn import_directory(
    sink: &dyn Sink,
    root: &Path,
    expected: Option<Digest>,
    progress: &dyn Progress,
) -> Result<Digest> {
    let shape = Shape::of(root)?;
    if shape.disk > SMALL && !(sink.has_room(shape.disk) && sink.make_room(shape.disk).is_ok()) {
        make_room_for_new(sink, &shape).map_err(|error| error.about(format_args!("{root:?}")))?;
    }
    progress.expect(shape.files.len() as u64);
    let stored: Vec<OnceLock<Kind>> = shape.files.iter().map(|_| OnceLock::new()).collect();
    let work = shape.files.iter().zip(&stored);
    parallel::for_each(2 * parallel::cores(), work, |(file, stored)| {
        let path = shape.path_of(file);
        let kind =
            import_member(sink, &path).map_err(|error| error.about(format_args!("{path:?}")))?;
        stored.get_or_init(|| kind);
        progress.advance();
        Ok(())
    })?;
    seam::reach("files-imported");

    let mut messages: Vec<Blob> = Vec::new();
    for listing in &shape.directories {
        let entry = |name: &str, kind| Entry { name: name.into(), kind };
        let files = listing
            .files
            .clone()
            .filter_map(|index| Some(entry(&shape.files[index].1, stored[index].get()?.clone())));
        let below = listing
            .subdirectories
            .iter()
            .map(|(name, index)| entry(name, Kind::Directory(messages[*index])));
        let links = listing
            .symlinks
            .iter()
            .map(|(name, target)| entry(name, Kind::Symlink(target.clone())));
        let bytes = Directory::encode(files.chain(below).chain(links).collect())
            .map_err(|error| error.about(format_args!("{:?} cannot be a tree", listing.path)))?;
        let is_root = messages.len() + 1 == shape.directories.len();
        messages.push(import_bytes(sink, &bytes, Origin::Directory, expected.filter(|_| is_root))?);
    }
    Ok(messages.last().map_or(Digest::EMPTY, |root| root.digest))
}

/// Keeps the members that are stored already, and makes room for the rest together. Otherwise a tree
/// that cannot fit would empty the cache before it was refused.
fn make_room_for_new(sink: &dyn Sink, shape: &Shape) -> Result<()> {
    let (seen, needed) = (Mutex::new(HashSet::new()), AtomicU64::new(0));
    parallel::for_each(2 * parallel::cores(), &shape.files, |file| {
        // The import meets any error again, and names the file.
        let Ok((file, meta)) = open_member(&shape.path_of(file)) else { return Ok(()) };
        let mut hasher = Hasher::default();
        if hasher.catch_up(&file, meta.len()).is_ok()
            && let Blob { digest, size } = hasher.blob()
            && { seen.lock().insert(digest) }
            && !sink.reuse(digest, Origin::File)?
        {
            needed.fetch_add(size.next_multiple_of(BLOCK), Ordering::Relaxed);
        }
        Ok(())
    })?;
    sink.make_room(needed.into_inner())
}

fn open_member(path: &Path) -> Result<(File, Metadata)> {
    // It was a regular file when listed. These flags and the check are for if it is one no longer.
    let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
    let file = File::options().read(true).custom_flags(flags).open(path).cannot(|| "open it")?;
    let meta = file.metadata().cannot(|| "stat it")?;
    if !meta.is_file() {
        return Err(err!(Io, "it was replaced while the directory was read; try again"));
    }
    Ok((file, meta))
}

fn import_member(sink: &dyn Sink, path: &Path) -> Result<Kind> {
    let (file, meta) = open_member(path)?;
    seam::reach("member-opened");
    let blob = import(sink, &file, &meta, None, |_| true)?;
    Ok(Kind::File { blob, executable: meta.mode() & 0o100 != 0 })
}
