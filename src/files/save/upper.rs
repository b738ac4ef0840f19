//! Reading a volume from its layers: the job's changes from the overlay's upper directory, and all else from the tree.
//!
//! The kernel alone writes that directory, and no symlink in it is followed. So nothing that a job leaves in a volume, or
//! mounts in it, leads outside.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{self as sys, FileType, OFlags};
use rustix::io::Errno;

use super::volume::Layers;
use crate::error::{Context, Result, err};
use crate::files::disk::{self, Found, Stat};
use crate::files::scan::{self, LeavesOut, Scan};
use crate::files::tree_builder::{Node, TreeBuilder, Unread, file_kind};
use crate::tree::{Entry, FlatTree, Kind, MAX_DEPTH, Properties};

const METACOPY: &str = "trusted.overlay.metacopy";

/// A lower file that is renamed onto an upper one leaves only zeros there.
pub(super) fn check_has_bytes(file: &File) -> Result<()> {
    match sys::fgetxattr(file, METACOPY, &mut [0u8; 0]) {
        Err(Errno::NODATA) => Ok(()),
        _ => Err(err!(Io, "it was replaced while it was read; try again")),
    }
}

/// What overlayfs notes on an entry of its upper layer.
struct Notes {
    /// A directory that hides the lower one of its name.
    is_opaque: bool,
    /// A file whose bytes are still those of the lower one.
    is_metacopy: bool,
    /// Where it lies in the lower layer if it was renamed: a name beside its own, or a path from the root.
    redirect: Option<Vec<u8>>,
}

impl Notes {
    fn of(path: &Path) -> Result<Self> {
        let read = || {
            let fd = disk::open(path, OFlags::RDONLY | OFlags::NONBLOCK)?;
            let get = |name: &str| {
                let mut value = [0; 4096];
                match sys::fgetxattr(&fd, name, &mut value) {
                    Err(Errno::NODATA) => Ok(None),
                    length => length.map(|length| Some(value[..length].to_vec())),
                }
            };
            Ok::<_, Errno>(Self {
                is_opaque: get("trusted.overlay.opaque")?.is_some_and(|value| value == b"y"),
                is_metacopy: get(METACOPY)?.is_some(),
                redirect: get("trusted.overlay.redirect")?,
            })
        };
        read().cannot(|| format!("read the attributes of {path:?}"))
    }
}

struct Reader<'a> {
    layers: &'a Layers,
    leaves_out: LeavesOut<'a>,
    scan: &'a Scan,
}

impl Layers {
    /// What a scan of the volume at `path` would give, with the digests of all files whose bytes are the tree's. One that
    /// has always been empty stands for a directory that the job has not made.
    pub(super) fn scan(
        &self,
        path: &Path,
        scan: &Scan,
        leaves_out: LeavesOut<'_>,
    ) -> Result<Option<Node>> {
        let stat = Stat::of(&self.upper)?
            .ok_or_else(|| err!(Io, "{path:?} was unmounted while it was read"))?;
        let reader = Reader { layers: self, leaves_out, scan };
        let top = reader.directory(path, Some((&self.upper, stat)), Some(FlatTree::ROOT), 1)?;
        Ok((self.view.has_save || !top.entries.is_empty()).then_some(Node::Directory(top)))
    }
}

impl Reader<'_> {
    /// The directory at `path` in the volume, which is in either layer or in both.
    fn directory(
        &self,
        path: &Path,
        upper: Option<(&Path, Stat)>,
        lower: Option<usize>,
        depth: usize,
    ) -> Result<TreeBuilder> {
        if depth > MAX_DEPTH {
            return Err(err!(Invalid, "{path:?} lies deeper than a tree's limit of 256 levels"));
        }
        let (tree, changes) = (
            &self.layers.lower,
            upper.map(|(path, _)| disk::list(path)).transpose()?.unwrap_or_default(),
        );
        let (mut built, mut entries) = (TreeBuilder::default(), Vec::new());
        if let Some(folder) = lower {
            let (directory, mut children) = (tree.directory(folder), tree.children(folder));
            built.properties = self.shown(directory.properties);
            for Entry { name, kind, properties } in directory.entries() {
                let (child, path) = (
                    matches!(kind, Kind::Directory(_)).then(|| children.next()).flatten(),
                    path.join(&*name),
                );
                if changes.binary_search_by(|it| it.name.as_bytes().cmp(name.as_bytes())).is_err()
                    && !(self.leaves_out)(&path)
                {
                    let below =
                        child.map(|_| self.directory(&path, None, child, depth + 1)).transpose()?;
                    entries.push((
                        name,
                        below.map_or_else(
                            || Node::Known(kind, self.shown(properties)),
                            Node::Directory,
                        ),
                    ));
                }
            }
        }
        if let Some((upper, stat)) = upper {
            built.properties = stat.properties();
            for found in changes {
                let path = path.join(&found.name);
                // A device stands for a removal.
                if found.stat.kind() != FileType::CharacterDevice && !(self.leaves_out)(&path) {
                    let name = scan::text(found.name.clone(), "name", &path)?;
                    let node = self.change(&path, (&upper.join(&found.name), found), lower, depth);
                    entries.extend(
                        scan::skip_if_gone(&path, node)?.flatten().map(|node| (name, node)),
                    );
                }
            }
        }
        Ok(TreeBuilder { entries: entries.into_iter().collect(), ..built })
    }

    /// An entry of the upper layer, whose directory has the folder `parent` below it.
    fn change(
        &self,
        path: &Path,
        (upper, found): (&Path, Found),
        parent: Option<usize>,
        depth: usize,
    ) -> Result<Option<Node>> {
        let (Found { name, stat, target }, tree) = (found, &self.layers.lower);
        if let Some(target) = target {
            return Ok(Some(Node::Known(
                Kind::Symlink(scan::text(target, "target", path)?),
                stat.properties(),
            )));
        }
        if !stat.is_dir() && !stat.kind().is_file() {
            return self.scan.node((path, &stat), depth, self.leaves_out);
        }
        let notes = Notes::of(upper)?;
        let origin = self
            .origin(parent, notes.redirect.as_deref().map_or(&*name, OsStr::from_bytes).as_ref());
        if stat.is_dir() {
            let lower = origin
                .filter(|_| !notes.is_opaque)
                .and_then(|(folder, name)| tree.child(folder, name));
            return Ok(Some(Node::Directory(self.directory(
                path,
                Some((upper, stat)),
                lower,
                depth + 1,
            )?)));
        }
        if !notes.is_metacopy {
            return Ok(Some(Node::Unread(
                Unread { is_upper: true, ..*Unread::new(upper, stat) }.into(),
            )));
        }
        // So that its hard links are saved as such.
        if stat.links > 1 {
            return self.scan.node((path, &stat), depth, self.leaves_out);
        }
        match origin.and_then(|(folder, name)| tree.directory(folder).find(name.as_bytes())) {
            Some(Entry { kind: Kind::File { blob, .. }, .. }) => {
                Ok(Some(Node::Known(file_kind(blob, stat.mode), stat.properties())))
            }
            _ => Err(err!(Io, "{path:?} was moved while it was read; try again")),
        }
    }

    /// The folder that `place` lies in, and its name there.
    fn origin<'p>(&self, parent: Option<usize>, place: &'p Path) -> Option<(usize, &'p str)> {
        let (start, way) =
            place.strip_prefix("/").map_or((parent, place), |way| (Some(FlatTree::ROOT), way));
        let folder = way
            .parent()?
            .iter()
            .try_fold(start?, |folder, name| self.layers.lower.child(folder, name.to_str()?))?;
        Some((folder, way.file_name()?.to_str()?))
    }

    fn shown(&self, mut saved: Properties) -> Properties {
        saved.modified = saved.modified.map(|time| self.layers.view.time(time));
        saved
    }
}
