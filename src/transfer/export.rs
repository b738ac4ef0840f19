//! Copying objects and trees out, so that they appear whole or not at all.

use std::collections::HashMap;
use std::collections::hash_map::Entry as MapEntry;
use std::fs::{self, File, Permissions};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::Source;
use super::destination::{is_empty_directory, move_entries, must_stay, open_descriptor, parent_of};
use crate::digest::Digest;
use crate::error::{Context, Result, err};
use crate::progress::Progress;
use crate::tree::{Directory, Kind};
use crate::{parallel, seam};

/// Names the unfinished copy, which lies beside its destination or in it. `mode` is subject to the umask.
fn unfinished(mode: u32) -> tempfile::Builder<'static, 'static> {
    let mut builder = tempfile::Builder::new();
    builder.prefix(".digestfs-").permissions(Permissions::from_mode(mode));
    builder
}

pub(crate) fn export_file(source: &dyn Source, digest: Digest, destination: &Path) -> Result<()> {
    let stream = open_descriptor(destination)?;
    let object = source.open(digest)?;
    let write = || format!("write {destination:?}");
    if let Some(stream) = stream {
        return object.copy_to(&stream).cannot(write);
    }
    match fs::metadata(destination) {
        Ok(meta) if meta.is_dir() && !destination.is_symlink() => {
            Err(err!(Invalid, "{destination:?} is a directory; give the path of the file to write"))
        }
        // A rename would replace /dev/null or a FIFO instead of writing to it.
        Ok(meta) if !meta.is_file() && !meta.is_dir() => {
            let sink = File::options().write(true).open(destination).cannot(write)?;
            object.copy_to(&sink).cannot(write)
        }
        _ => {
            let draft = unfinished(0o666).tempfile_in(parent_of(destination)).cannot(write)?;
            object.copy_to(draft.as_file()).cannot(write)?;
            draft.persist(destination).cannot(write)?;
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
    let mut draft = unfinished(0o777).tempdir_in(home).cannot(write)?;
    fill(source, root, draft.path(), progress)?;
    if in_place {
        return move_entries(draft.path(), destination).cannot(write);
    }
    fs::rename(draft.path(), destination).cannot(write)?;
    draft.disable_cleanup(true);
    Ok(())
}

/// Copies the tree into the new directory `top`.
fn fill(source: &dyn Source, root: Digest, top: &Path, progress: &dyn Progress) -> Result<()> {
    let directories = make_directories(source, root, top)?;
    // Paths are made as they are needed, since a few small messages can name millions of them.
    let entries = || {
        directories
            .iter()
            .flat_map(|(path, directory)| directory.entries().map(move |entry| (path, entry)))
    };
    let files = entries().filter_map(|(directory, entry)| match entry.kind {
        Kind::File { blob, executable } => Some((directory, entry.name, blob, executable)),
        _ => None,
    });
    progress.expect(files.clone().count() as u64);
    parallel::for_each(parallel::cores(), files, |(directory, name, blob, executable)| {
        let (path, object) = (directory.join(&*name), source.open(blob.digest)?);
        let mode = if executable { 0o777 } else { 0o666 };
        let file = File::options().write(true).create_new(true).mode(mode).open(&path);
        file.and_then(|file| object.copy_to(&file)).cannot(|| format!("write {path:?}"))?;
        seam::reach("member-copied");
        progress.advance();
        Ok(())
    })?;
    // Last, so that no write can pass through one, even where names that differ in case collide.
    for (directory, entry) in entries() {
        if let Kind::Symlink(target) = &entry.kind {
            let path = directory.join(&*entry.name);
            symlink(&**target, &path).cannot(|| format!("create {path:?}"))?;
        }
    }
    Ok(())
}

/// Makes all directories of the tree below `top`, and gives each one's path and entries.
fn make_directories(
    source: &dyn Source,
    root: Digest,
    top: &Path,
) -> Result<Vec<(PathBuf, Arc<Directory>)>> {
    let (mut made, mut loaded) = (Vec::new(), HashMap::<Digest, Arc<Directory>>::new());
    let mut unvisited = vec![(top.to_owned(), root)];
    while let Some((parent, digest)) = unvisited.pop() {
        let directory = match loaded.entry(digest) {
            MapEntry::Occupied(known) => known.get().clone(),
            MapEntry::Vacant(new) => new.insert(source.directory(digest)?).clone(),
        };
        for entry in directory.entries() {
            if let Kind::Directory(blob) = entry.kind {
                let path = parent.join(&*entry.name);
                fs::create_dir(&path).cannot(|| format!("create {path:?}"))?;
                unvisited.push((path, blob.digest));
            }
        }
        made.push((parent, directory));
    }
    Ok(made)
}
