//! Copying objects and trees out, so that they appear whole or not at all.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use super::Source;
use super::destination::{is_empty_directory, move_entries, must_stay, open_descriptor, parent_of};
use super::extractor::Extractor;
use crate::digest::Digest;
use crate::error::{Context, Result, err};
use crate::progress::Progress;
use crate::tree::FlatTree;
use crate::{failpoint, parallel};

/// Names the unfinished copy, which lies beside its destination or in it. `mode` is subject to the umask.
fn unfinished(mode: u32) -> tempfile::Builder<'static, 'static> {
    let mut builder = tempfile::Builder::new();
    builder.prefix(".digestfs-").permissions(Permissions::from_mode(mode));
    builder
}

pub(crate) fn export_file(source: &dyn Source, digest: Digest, destination: &Path) -> Result<()> {
    let stream = open_descriptor(destination)?;
    let object = source.open(digest)?;
    let copy = |to: &File| object.copy_to(to).cannot(|| format!("write {destination:?}"));
    stream.map_or_else(|| write_whole(destination, copy), |stream| copy(&stream))
}

/// Has `fill` write a file that then takes the place of `destination`, or else write to a device or FIFO there.
pub(crate) fn write_whole(
    destination: &Path,
    fill: impl FnOnce(&File) -> Result<()>,
) -> Result<()> {
    let write = || format!("write {destination:?}");
    match fs::metadata(destination) {
        Ok(meta) if meta.is_dir() && !destination.is_symlink() => {
            Err(err!(Invalid, "{destination:?} is a directory; give the path of the file to write"))
        }
        // A rename would replace /dev/null or a FIFO instead of writing to it.
        Ok(meta) if !meta.is_file() && !meta.is_dir() => {
            fill(&File::options().write(true).open(destination).cannot(write)?)
        }
        _ => {
            let temporary = unfinished(0o666).tempfile_in(parent_of(destination)).cannot(write)?;
            fill(temporary.as_file())?;
            temporary.persist(destination).cannot(write)?;
            Ok(())
        }
    }
}

/// The caller holds the tree, which is also what has checked it against the limits.
pub(crate) fn export_tree(
    source: &dyn Source,
    root: Digest,
    destination: &Path,
    progress: &dyn Progress,
) -> Result<()> {
    let exists = fs::symlink_metadata(destination.components().as_path()).is_ok();
    if exists && !is_empty_directory(destination) {
        return Err(err!(
            Invalid,
            "{destination:?} already exists; remove it, or choose another destination"
        ));
    }
    let write = || format!("write {destination:?}");
    let in_place = exists && must_stay(destination);
    let home = if in_place { destination } else { parent_of(destination) };
    let flat_tree = flat_tree_of(source, root)?;
    let mode =
        flat_tree.directory(FlatTree::ROOT).properties.mode().map_or(0o777, |mode| mode | 0o700);
    let mut temporary = unfinished(mode).tempdir_in(home).cannot(write)?;
    let extractor = Extractor::open(&flat_tree, FlatTree::ROOT, temporary.path())?;
    fill(source, &flat_tree, &extractor, progress)?;
    if in_place {
        // A directory that is read-only could not be moved, and removing the temporary one sets a time.
        move_entries(temporary.path(), destination)
            .and_then(|()| temporary.close())
            .cannot(write)?;
        return Extractor::open(&flat_tree, FlatTree::ROOT, destination)?.finish();
    }
    extractor.finish()?;
    fs::rename(temporary.path(), destination).cannot(write)?;
    temporary.disable_cleanup(true);
    Ok(())
}

pub(super) fn flat_tree_of(source: &dyn Source, root: Digest) -> Result<FlatTree> {
    let mut loaded = HashMap::new();
    FlatTree::of(source.directory(root)?, |blob| match loaded.entry(blob.digest) {
        Entry::Occupied(known) => Ok(std::sync::Arc::clone(known.get())),
        Entry::Vacant(new) => Ok(new.insert(source.directory(blob.digest)?).clone()),
    })
}

fn fill(
    source: &dyn Source,
    flat_tree: &FlatTree,
    extractor: &Extractor<'_>,
    progress: &dyn Progress,
) -> Result<()> {
    extractor.make_directories()?;
    progress.expect(flat_tree.files().count() as u64);
    parallel::for_each(parallel::cores(), flat_tree.files(), |member| {
        let object = source.open(member.blob.digest)?;
        let copy = |file: &File| object.copy_to(file).cannot(|| "write it");
        extractor.enter(member.folder)?.make_file((*member.name).as_ref(), &member, copy)?;
        failpoint::reach("member-copied");
        progress.advance();
        Ok(())
    })?;
    extractor.make_symlinks()
}
