//! Storing files and directories.

use std::collections::HashSet;
use std::fs::File;
use std::io::{Read, Seek};
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;

use super::Sink;
use super::disk::{Stat, open_file};
use super::scan::Scan;
use super::tree_builder::{TreeBuilder, Unread};
use crate::digest::{Blob, Digest, Hasher};
use crate::error::{Context, Result, err};
use crate::id::Id;
use crate::progress::Progress;
use crate::store::{BLOCK, Origin};
use crate::{failpoint, parallel};

/// Files up to this size are read once, into memory.
pub(super) const SMALL: u64 = 1 << 20;

/// How a directory is stored.
#[derive(Clone, Copy, Default)]
pub(crate) struct TreeOptions {
    /// Whether the tree records times and modes.
    pub preserve: bool,
    /// Whether its members go to the remote under their own keys too.
    pub is_loose: bool,
}

/// Stores the file at `path`, or the directory as a tree.
pub(crate) fn import_path(
    sink: &dyn Sink,
    path: &Path,
    options: TreeOptions,
    expected: Option<Digest>,
    progress: &dyn Progress,
) -> Result<Id> {
    if path.is_dir() {
        return import_directory(sink, path, options, expected, progress).map(Id::Tree);
    }
    let file = File::open(path).cannot(|| format!("open {path:?}"))?;
    let blob = import_file(sink, &file, expected)
        .map_err(|error| error.about(format_args!("{path:?}")))?;
    Ok(Id::Object(blob.digest))
}

/// Stores the rest of `file`, which may be a pipe.
pub(crate) fn import_file(sink: &dyn Sink, file: &File, expected: Option<Digest>) -> Result<Blob> {
    let before = Stat::of_open(file)?;
    // Hashing first reads a large file twice, and pays if that saves an eviction.
    import(sink, file, &before, (Origin::File, expected), |size| !sink.has_space(size))
}

fn import(
    sink: &dyn Sink,
    mut file: &File,
    before: &Stat,
    (origin, expected): (Origin, Option<Digest>),
    hash_first: impl FnOnce(u64) -> bool,
) -> Result<Blob> {
    // Files in /proc claim to be empty, and standard input may have been read from already.
    let size = before.version.size;
    if !before.kind().is_file() || size == 0 || file.stream_position().cannot(|| "read it")? != 0 {
        return sink.add(&mut file, None, origin, expected);
    }
    let blob = if size <= SMALL {
        let mut bytes = Vec::with_capacity(size as usize + 1);
        file.take(2 * SMALL).read_to_end(&mut bytes).cannot(|| "read it")?;
        check_unchanged(file, before)?;
        return import_bytes(sink, &bytes, origin, expected);
    } else if hash_first(size)
        && let Some(blob) = reuse_large(sink, file, size, origin, expected)?
    {
        blob
    } else {
        sink.add(&mut file, Some(size), origin, expected)?
    };
    check_unchanged(file, before).map(|()| blob)
}

fn reuse_large(
    sink: &dyn Sink,
    file: &File,
    size: u64,
    origin: Origin,
    expected: Option<Digest>,
) -> Result<Option<Blob>> {
    let mut hasher = Hasher::default();
    hasher.catch_up(file, size).cannot(|| "read it")?;
    let blob = hasher.blob();
    failpoint::reach("file-hashed");
    let as_expected = expected.is_none_or(|digest| digest == blob.digest);
    Ok((as_expected && sink.reuse(blob.digest, origin)?).then_some(blob))
}

pub(super) fn import_bytes(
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
fn check_unchanged(file: &File, before: &Stat) -> Result<()> {
    let version = |stat: &Stat| (stat.version.size, stat.version.modified);
    if version(&Stat::of_open(file)?) != version(before) {
        return Err(err!(Io, "it changed while it was read; try again once its writer is done"));
    }
    Ok(())
}

/// Stores the directory at `root` as a tree: first the files, then the messages.
fn import_directory(
    sink: &dyn Sink,
    root: &Path,
    TreeOptions { preserve, is_loose }: TreeOptions,
    expected: Option<Digest>,
    progress: &dyn Progress,
) -> Result<Digest> {
    let real = root.canonicalize().cannot(|| format!("find {root:?}"))?;
    let stat = Stat::of_open(File::open(&real).cannot(|| format!("list {root:?}"))?)?;
    let tree_builder = Scan::strict(preserve).directory((&real, &stat), 0, &|_| false)?;
    let files =
        Vec::from_iter(tree_builder.files().into_iter().filter_map(|(_, file)| file.unread()));
    // About what they take in a store, if no two are the same.
    let blocks = files.iter().map(|file| file.stat.version.size.next_multiple_of(BLOCK));
    let disk = blocks.fold(0, u64::saturating_add);
    progress.expect(files.len() as u64);
    let import_all = |files: Vec<&Unread>| {
        parallel::for_each(2 * parallel::cores(), files, |file| {
            import_member(sink, file, preserve)
                .map_err(|error| error.about(format_args!("{:?}", file.path)))?;
            progress.advance();
            Ok(())
        })
    };
    if disk <= SMALL || sink.has_space(disk) && sink.make_space(disk).is_ok() {
        import_all(files)?;
    } else {
        let (distinct, repeats) = make_space_for_new(sink, files)
            .map_err(|error| error.about(format_args!("{root:?}")))?;
        import_all(distinct)?;
        // There is space for one copy of each, so repeats must find theirs published.
        sink.commit()?;
        import_all(repeats)?;
    }
    failpoint::reach("files-imported");
    import_messages(sink, tree_builder, root, is_loose, expected)
}

/// Stores the messages of a tree whose files are stored, the root's last. `path` is for errors.
pub(super) fn import_messages(
    sink: &dyn Sink,
    tree_builder: TreeBuilder,
    path: &Path,
    is_loose: bool,
    expected: Option<Digest>,
) -> Result<Digest> {
    let root = tree_builder
        .encode(path, &mut |message| import_bytes(sink, &message, Origin::Part, None))?;
    Ok(import_bytes(sink, &root, Origin::Tree { is_loose }, expected)?.digest)
}

/// Keeps the members that are stored already, and makes space for the rest together. Otherwise a tree
/// that cannot fit would empty the cache before it was refused. Returns the distinct files, and those that
/// repeat one of them.
fn make_space_for_new<'a>(
    sink: &dyn Sink,
    files: Vec<&'a Unread>,
) -> Result<(Vec<&'a Unread>, Vec<&'a Unread>)> {
    let (seen, needed) = (Mutex::new(HashSet::new()), AtomicU64::new(0));
    let are_distinct = parallel::map(2 * parallel::cores(), &files, |file| {
        // The import meets any error again, and names the file.
        let Ok((file, stat)) = open_file(&file.path) else { return Ok(true) };
        let mut hasher = Hasher::default();
        if hasher.catch_up(&file, stat.version.size).is_err() {
            return Ok(true);
        }
        let Blob { digest, size } = hasher.blob();
        let is_distinct = seen.lock().insert(digest);
        if is_distinct && !sink.reuse(digest, Origin::Part)? {
            needed.fetch_add(size.next_multiple_of(BLOCK), Ordering::Relaxed);
        }
        Ok(is_distinct)
    })?;
    sink.make_space(needed.into_inner())?;
    let mut are_distinct = are_distinct.into_iter();
    Ok(files.into_iter().partition(|_| are_distinct.next() == Some(true)))
}

fn import_member(sink: &dyn Sink, member: &Unread, preserve: bool) -> Result<()> {
    let (file, stat) = open_file(&member.path)?;
    failpoint::reach("member-opened");
    member.record(import(sink, &file, &stat, (Origin::Part, None), |_| true)?, &stat, preserve);
    Ok(())
}
