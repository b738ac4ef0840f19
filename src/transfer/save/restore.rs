//! Restoring a save straight from its packs. They are unpacked twice: to check every file, and to write it.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::OnceLock;
use std::thread;

use rustix::fs::CWD;

use super::paths::{nested, pair};
use super::sources::Comparison;
use super::{Selection, read_object};
use crate::digest::Blob;
use crate::error::{Context, ErrorKind, Result, err};
use crate::os::real_path;
use crate::progress::Progress;
use crate::transfer::destination::{is_empty_directory, parent_of};
use crate::transfer::site::{OpenDirectory, Site, unlock};
use crate::transfer::{Source, sparse};
use crate::tree::save::{Manifest, Stretch, Unpacked, damaged, lost};
use crate::tree::{Kind, Member, Outline, Time};
use crate::{parallel, seam};

const MOST_DOWNLOADS: usize = 32;
/// Each has a pack in memory.
const MOST_THREADS: usize = 8;
const PATH_MAX: usize = 4095;

fn threads() -> usize {
    parallel::cores().min(MOST_THREADS)
}

/// A save that is here, held, and right in every byte.
pub(crate) struct Checked<'a> {
    source: &'a dyn Source,
    manifest: &'a Manifest,
    outline: Outline,
    sources: Option<Outline>,
}

/// Where the entries of the tree's root go.
#[derive(Default)]
struct Destinations<'a> {
    directories: Vec<(usize, &'a Path)>,
    files: HashMap<&'a str, &'a Path>,
}

impl<'a> Checked<'a> {
    /// `hold` brings a part here and holds it, or says that it is lost. A save that is damaged or has
    /// lost a part is an error of the kind `Mismatch`.
    pub fn new(
        source: &'a dyn Source,
        manifest: &'a Manifest,
        hold: &(dyn Fn(Blob) -> Result<bool> + Sync),
        progress: &dyn Progress,
    ) -> Result<Self> {
        let parts = manifest.parts();
        let outcomes: HashMap<Blob, OnceLock<Result<bool>>> =
            parts.iter().map(|&it| (it, OnceLock::new())).collect();
        let hold = |part: Blob| outcomes[&part].get_or_init(|| hold(part)).clone();
        let read = |part: Blob| match hold(part)? {
            true => read_object(source, part.digest, part.size),
            false => Err(lost(part)),
        };
        progress.expect(parts.len() as u64);
        thread::scope(|scope| {
            // It goes on past a lost part, so that the next save knows of all that it must send again.
            let download = || {
                parallel::for_each(MOST_DOWNLOADS, &parts, |&part| {
                    hold(part).map(|_| progress.advance())
                })
            };
            // Without that thread, each part comes when its turn does.
            let _ = thread::Builder::new().spawn_scoped(scope, download);
            let outline = manifest.tree.outline(&read)?;
            let sources =
                manifest.sources.as_ref().map(|sources| sources.outline(&read)).transpose()?;
            check_shape(&outline)?;
            parallel::for_each(threads(), manifest.stretches(&outline)?, |stretch| {
                let mut unpacked = Unpacked::new(stretch.packs, &read);
                stretch
                    .files
                    .iter()
                    .try_for_each(|file| unpacked.take_checked(file.blob, |_| Ok(())))
            })?;
            Ok(Self { source, manifest, outline, sources })
        })
    }

    /// Says whether any source differs from those of the save.
    pub fn restore(&self, selection: &Selection, progress: &dyn Progress) -> Result<bool> {
        let destinations = self.destinations(selection)?;
        let sources = Comparison::of(selection, self.sources.as_ref())?;
        seam::reach("save-checked");
        sources.date_changed(self.newest_time())?;
        // From here on it is too late for a miss, and for trying another save.
        self.write(&destinations, progress).map_err(|error| match error.kind() {
            ErrorKind::Full => error
                .into_final()
                .cure("the restore is not complete, so make room and run it again"),
            _ => error.into_final().cure("the restore is not complete"),
        })?;
        sources.date_unchanged().map(|()| sources.has_changes())
    }

    fn destinations<'b>(&'b self, selection: &'b Selection) -> Result<Destinations<'b>> {
        let (outline, paths, mut found) =
            (&self.outline, &selection.paths, Destinations::default());
        let entries = pair(paths, &self.manifest.paths);
        if entries.iter().all(Option::is_none) {
            let names = Vec::from_iter(self.manifest.paths.iter().map(|path| &path.name));
            return Err(err!(Missing, "it has none of these paths, but {names:?}"));
        }
        let entries = entries.iter().copied().zip(nested(paths, |index| entries[index].is_some())?);
        for (path, (entry, _)) in paths.iter().zip(entries).filter(|(_, (_, is_nested))| !is_nested)
        {
            let Some(name) = entry else {
                log::warn!("leaving {path:?} alone, since the save does not have it");
                continue;
            };
            match outline.children(Outline::ROOT).find(|&top| outline.name(top) == name) {
                Some(top) => {
                    selection
                        .cache
                        .iter()
                        .try_for_each(|cache| self.check_spares(top, path, cache))?;
                    found.directories.push((top, path));
                }
                None if path.file_name().is_none()
                    || path.is_dir() && !is_empty_directory(path) =>
                {
                    return Err(err!(
                        Invalid,
                        "it has a file for {path:?}, which is a directory; remove it, or give another path"
                    ));
                }
                None => drop(found.files.insert(name, path)),
            }
        }
        Ok(found)
    }

    /// Fails if restoring `top` at `path` would write in `cache`, or replace the way to it.
    fn check_spares(&self, top: usize, path: &Path, cache: &Path) -> Result<()> {
        let (outline, mut folder, real_cache) = (&self.outline, top, real_path(cache));
        let Ok(way) = real_cache.strip_prefix(real_path(path)) else { return Ok(()) };
        for name in way {
            match outline.children(folder).find(|&child| outline.name(child) == name) {
                Some(child) => folder = child,
                None if outline.directory(folder).find(name.as_encoded_bytes()).is_some() => break,
                None => return Ok(()),
            }
        }
        Err(err!(
            Invalid,
            "it would overwrite the cache at {cache:?}; move that, or save with --exclude"
        ))
    }

    fn newest_time(&self) -> Option<Time> {
        let directories =
            self.outline.span(Outline::ROOT).map(|folder| self.outline.directory(folder));
        let properties = directories
            .flat_map(|it| it.entries().map(|entry| entry.properties).chain([it.properties]));
        properties.filter_map(|properties| properties.modified).max()
    }

    fn write(&self, destinations: &Destinations<'_>, progress: &dyn Progress) -> Result<()> {
        let open = |&(top, path): &(usize, &Path)| {
            make_top(path)?;
            Site::open(&self.outline, top, path)
        };
        let sites = destinations.directories.iter().map(open).collect::<Result<Vec<_>>>()?;
        sites.iter().try_for_each(Site::make_directories)?;
        progress.expect(
            self.outline
                .span(Outline::ROOT)
                .map(|it| self.outline.files_in(it).count() as u64)
                .sum(),
        );
        parallel::for_each(threads(), self.manifest.stretches(&self.outline)?, |stretch| {
            self.write_stretch(&stretch, &sites, destinations, progress)
        })?;
        sites.iter().try_for_each(Site::make_symlinks)?;
        sites.iter().try_for_each(Site::finish)
    }

    fn write_stretch(
        &self,
        stretch: &Stretch<'_>,
        sites: &[Site<'_>],
        destinations: &Destinations<'_>,
        progress: &dyn Progress,
    ) -> Result<()> {
        let read = |part: Blob| read_object(self.source, part.digest, part.size);
        let mut unpacked = Unpacked::new(stretch.packs, &read);
        for files in stretch.files.chunk_by(|one, other| one.folder == other.folder) {
            let site = sites.iter().find(|site| site.has(files[0].folder));
            let directory = site.map(|site| site.enter(files[0].folder)).transpose()?;
            for member in files {
                let own_path = destinations
                    .files
                    .get(&*member.name)
                    .filter(|_| member.folder == Outline::ROOT);
                let fill = |file: &File| fill(file, member, &mut unpacked);
                match (&directory, own_path) {
                    (Some(directory), _) => {
                        directory.make_file((*member.name).as_ref(), member, fill)?
                    }
                    (None, Some(path)) => {
                        let (parent, name) =
                            (parent_of(path), path.file_name().unwrap_or_default());
                        fs::create_dir_all(parent).cannot(|| format!("create {parent:?}"))?;
                        OpenDirectory::at(parent)?.make_file(name, member, fill)?;
                    }
                    (None, None) => unpacked.take(member.blob.size, |_| Ok(()))?,
                }
                seam::reach("member-copied");
                progress.advance();
            }
        }
        Ok(())
    }
}

/// Refuses what `save` never makes, and what could not be written whole.
fn check_shape(outline: &Outline) -> Result<()> {
    // A later restore would follow it, as it does a symlink that the user has put there.
    if outline
        .directory(Outline::ROOT)
        .entries()
        .any(|entry| matches!(entry.kind, Kind::Symlink(_)))
    {
        return Err(damaged("one of its paths is a symlink"));
    }
    let is_too_long =
        |top| outline.span(top).any(|it| outline.path(top, it).as_os_str().len() > PATH_MAX);
    match outline.children(Outline::ROOT).any(is_too_long) {
        true => Err(damaged("it has a path of over 4,095 bytes")),
        false => Ok(()),
    }
}

/// Makes `path` a directory that can be written in, or leaves it a symlink to one.
fn make_top(path: &Path) -> Result<()> {
    if let Some(meta) = path.metadata().ok().filter(fs::Metadata::is_dir) {
        unlock(CWD, path, meta.mode());
        return Ok(());
    }
    // Without a trailing slash, which would hide a file.
    let path = path.components().as_path();
    if path.symlink_metadata().is_ok() {
        fs::remove_file(path).cannot(|| format!("replace {path:?}"))?;
    }
    fs::create_dir_all(path).cannot(|| format!("create {path:?}"))
}

fn fill(mut file: &File, member: &Member, unpacked: &mut Unpacked<'_>) -> Result<()> {
    let (size, writing) = (member.blob.size, || "write it");
    if size < sparse::SMALL {
        return unpacked.take(size, |bytes| file.write_all(bytes).cannot(writing));
    }
    unpacked.take(size, |bytes| sparse::write_around_zeros(bytes, file).cannot(writing))?;
    file.set_len(size).cannot(writing)
}
