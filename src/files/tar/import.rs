//! Making a tree of a tar archive.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::Path;

use tar::EntryType;

use super::decompress::Stream;
use super::reader::{Member, Reader};
use crate::digest::{Blob, CHUNK, Digest};
use crate::error::{Context, Error, ErrorKind, Result, err};
use crate::files::Sink;
use crate::files::import::{SMALL, import_bytes, import_messages};
use crate::files::tree_builder::{Node, TreeBuilder, file_kind};
use crate::id::component_fault;
use crate::progress::Progress;
use crate::store::Origin;
use crate::tree::{Kind, MAX_DEPTH, MAX_ENTRIES, Properties, Time};

/// A directory in an incremental archive of GNU tar.
const LISTED_DIRECTORY: u8 = b'D';

/// Directories that the archive has no entries for. Each takes far more memory than its name takes there.
const MAX_IMPLIED: u64 = 250_000;
const MAX_SYMLINKS: usize = 40;
const BLOCK_END: u64 = 4 << 20;

/// What the archive's own bytes and its tree must hash to, and how far it may expand.
pub(crate) struct Expected {
    pub archive: Option<Digest>,
    pub tree: Option<Digest>,
    pub limit: u64,
}

/// Stores the archive as a tree with times and modes, as it would be once unpacked.
pub(crate) fn import(
    sink: &dyn Sink,
    archive: File,
    expected: &Expected,
    is_loose: bool,
    progress: &dyn Progress,
) -> Result<Digest> {
    let Stream { bytes, is_compressed, writer } =
        Stream::open(archive, expected.archive, expected.limit)?;
    let mut reader = Reader::new(BufReader::with_capacity(CHUNK, &bytes), is_compressed);
    let mut tree =
        Growing { root: implied_directory(), entries: 0, implied: 0, skipped: HashSet::new() };
    let mut read = || {
        while let Some(member) = reader.next_member()? {
            let name = String::from_utf8_lossy(&member.path);
            tree.add(sink, &mut reader, &member)
                .map_err(|error| error.about(format_args!("{name:?}")))?;
            progress.advance();
        }
        Ok(())
    };
    let read = read();
    // A fault of the compression or of the hash is the cause of whatever the tar stream then looked like.
    // bzip2 finds one only at the end of its block.
    let ends_soon =
        || io::copy(&mut (&bytes).take(BLOCK_END), &mut io::sink()).ok() < Some(BLOCK_END);
    let is_malformed = read.as_ref().is_err_and(|error: &Error| error.kind() == ErrorKind::Invalid);
    if read.is_ok()
        || reader.has_ended
        || is_malformed && (expected.archive.is_some() || is_compressed && ends_soon())
    {
        drop(bytes);
        writer.finish()?;
    }
    read.and_then(|()| import_messages(sink, tree.root, Path::new("."), is_loose, expected.tree))
}

/// One that the archive has no entry for. Its time is fixed, so that the tree's digest is.
fn implied_directory() -> TreeBuilder {
    TreeBuilder { properties: Properties::new(Time::THE_DAY, 0o755), ..TreeBuilder::default() }
}

struct Growing {
    root: TreeBuilder,
    entries: u64,
    implied: u64,
    /// Devices and FIFOs, whose hard links are skipped with them.
    skipped: HashSet<Vec<u8>>,
}

impl Growing {
    fn add(
        &mut self,
        sink: &dyn Sink,
        reader: &mut Reader<impl BufRead>,
        member: &Member,
    ) -> Result<()> {
        let path = self.resolve(components(&member.path)?)?;
        let path = Vec::from_iter(path.iter().map(String::as_str));
        let properties = match member.is_undated {
            true => Properties::OF_SAVE,
            false => Properties::new(member.modified, member.mode),
        };
        // As POSIX asks, a type that is not known is that of a file.
        let is_file = !b"123456DAEIMN".contains(&member.kind.as_byte());
        let node = match member.kind {
            // Before POSIX, a slash at the end made a directory.
            kind if kind.is_dir()
                || kind.as_byte() == LISTED_DIRECTORY
                || is_file && member.path.ends_with(b"/") =>
            {
                self.directory(&path, true)?.properties = properties;
                return Ok(());
            }
            _ if is_file => {
                let stored =
                    reader.content(member).and_then(|content| store(sink, content, member.size));
                let blob = stored.map_err(|error| reader.explain(error))?;
                Node::Known(file_kind(blob, member.mode), properties)
            }
            EntryType::Symlink => {
                Node::Known(Kind::Symlink(text(&member.link)?.into()), properties.without_mode())
            }
            EntryType::Link if !self.skipped.contains(&member.link) => {
                self.copy_of(&member.link)?
            }
            _ => {
                self.skipped.insert(member.path.clone());
                log::warn!("skipping {:?}, which is no file, directory or link", path.join("/"));
                return Ok(());
            }
        };
        let (name, parents) =
            path.split_last().ok_or_else(|| err!(Invalid, "only a directory can be the root"))?;
        // Of a name that is given twice, the last counts.
        self.directory(parents, false)?.entries.insert((*name).into(), node);
        Ok(())
    }

    /// Where `path` leads through the symlinks that the archive has had so far. Its last name is not followed.
    fn resolve(&self, path: Vec<&str>) -> Result<Vec<String>> {
        let (mut pending, mut links) = (Vec::from_iter(path.into_iter().rev()), 0..MAX_SYMLINKS);
        // Each name, with its directory if the tree has that yet.
        let mut way = Vec::<(&str, Option<&TreeBuilder>)>::new();
        let outside = || {
            err!(
                Invalid,
                "it lies behind a symlink that loops or leads out of the tree; make the archive again"
            )
        };
        while let Some(name) = pending.pop() {
            let here = way.last().map_or(Some(&self.root), |&(_, directory)| directory);
            match here.and_then(|here| here.entries.get(name)) {
                _ if name == ".." => drop(way.pop().ok_or_else(outside)?),
                Some(Node::Known(Kind::Symlink(target), _)) if !pending.is_empty() => {
                    links.next().filter(|_| !target.starts_with('/')).ok_or_else(outside)?;
                    pending.extend(target.rsplit('/').filter(|name| !matches!(*name, "" | ".")));
                }
                Some(Node::Directory(below)) => way.push((name, Some(below))),
                _ => way.push((name, None)),
            }
        }
        Ok(way.into_iter().map(|(name, _)| name.into()).collect())
    }

    /// The directory at `path`, made if need be. With `replaces`, in place of anything else there.
    fn directory(&mut self, path: &[&str], replaces: bool) -> Result<&mut TreeBuilder> {
        if path.len() > MAX_DEPTH {
            return Err(err!(Invalid, "it lies deeper than a tree's limit of 256 levels"));
        }
        self.entries += u64::from(!replaces);
        let mut here = &mut self.root;
        for (depth, &name) in (1..).zip(path) {
            let node = here.entries.entry(name.into()).or_insert_with(|| {
                self.entries += 1;
                self.implied += u64::from(!replaces || depth < path.len());
                Node::Directory(implied_directory())
            });
            if replaces && depth == path.len() && !matches!(node, Node::Directory(_)) {
                *node = Node::Directory(implied_directory());
            }
            let Node::Directory(below) = node else {
                return Err(err!(
                    Invalid,
                    "it lies below {name:?}, which is no directory; unpack the archive, and use `put --preserve`"
                ));
            };
            here = below;
        }
        if self.implied > MAX_IMPLIED {
            return Err(err!(
                Invalid,
                "the archive is past the limit of 250,000 directories that it has no entries for"
            ));
        }
        if self.entries > MAX_ENTRIES {
            return Err(err!(Invalid, "it takes the tree past its limit of 10 million entries"));
        }
        Ok(here)
    }

    /// What a hard link to `target` stands for.
    fn copy_of(&self, target: &[u8]) -> Result<Node> {
        let path = components(target)
            .and_then(|it| self.resolve(it))
            .map_err(|error| error.about("its target"))?;
        let find = || {
            let (name, parents) = path.split_last()?;
            let parent = parents.iter().try_fold(&self.root, |here, name| {
                match here.entries.get(&**name)? {
                    Node::Directory(below) => Some(below),
                    _ => None,
                }
            })?;
            match parent.entries.get(&**name)? {
                Node::Known(kind, properties) => Some(Node::Known(kind.clone(), *properties)),
                _ => None,
            }
        };
        find().ok_or_else(|| {
            err!(
                Invalid,
                "it is a hard link to {:?}, which is no earlier file; make the archive again",
                path.join("/")
            )
        })
    }
}

fn store(sink: &dyn Sink, mut content: impl Read, size: u64) -> Result<Blob> {
    if size > SMALL {
        return sink.add(&mut content, Some(size), Origin::Part, None);
    }
    let mut bytes = vec![0; size as usize];
    content.read_exact(&mut bytes).cannot(|| "read it")?;
    import_bytes(sink, &bytes, Origin::Part, None)
}

fn text(bytes: &[u8]) -> Result<&str> {
    str::from_utf8(bytes).map_err(|_| {
        err!(
            Invalid,
            "its name or target is not UTF-8, which a tree requires; make the archive without it"
        )
    })
}

/// As tar does, it takes an absolute name for a relative one.
fn components(path: &[u8]) -> Result<Vec<&str>> {
    let names = text(path)?.split('/').filter(|name| !matches!(*name, "" | "."));
    let check = |name| match component_fault(str::as_bytes(name)) {
        _ if name == ".." => Err(err!(
            Invalid,
            "\"..\" in a name could lead out of the tree; make the archive again with `tar -C DIR`, without it"
        )),
        Some(fault) => Err(err!(Invalid, "{name:?} cannot be a name: {fault}")),
        None => Ok(name),
    };
    names.map(check).collect()
}
