//! Making a tree of a tar stream.

use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use tar::EntryType;

use super::reader::{Member, Reader};
use crate::digest::{Blob, CHUNK, Digest};
use crate::error::{Context, Result, err};
use crate::id::component_fault;
use crate::progress::Progress;
use crate::store::Origin;
use crate::transfer::Sink;
use crate::transfer::import::{SMALL, import_bytes, import_messages};
use crate::transfer::sketch::{Node, Sketch, file_kind};
use crate::tree::{Kind, MAX_DEPTH, MAX_ENTRIES, Properties, Time};

/// A directory in an incremental archive of GNU tar.
const LISTED_DIRECTORY: u8 = b'D';

/// Stores the archive as a tree with times and modes, as it would be once unpacked.
pub(crate) fn import(
    sink: &dyn Sink,
    stream: impl Read,
    expected: Option<Digest>,
    progress: &dyn Progress,
) -> Result<Digest> {
    let mut reader = Reader::new(BufReader::with_capacity(CHUNK, stream));
    let mut tree = Growing { root: implied_directory(), entries: 0 };
    while let Some(member) = reader.next_member()? {
        let name = String::from_utf8_lossy(&member.path);
        tree.add(sink, &mut reader, &member)
            .map_err(|error| error.about(format_args!("{name:?}")))?;
        progress.advance();
    }
    import_messages(sink, tree.root, Path::new("."), expected)
}

/// One that the archive has no entry for. Its time is fixed, so that the tree's digest is.
fn implied_directory() -> Sketch {
    Sketch { properties: Properties::new(Time::THE_DAY, 0o755), ..Sketch::default() }
}

struct Growing {
    root: Sketch,
    entries: u64,
}

impl Growing {
    fn add(
        &mut self,
        sink: &dyn Sink,
        reader: &mut Reader<impl BufRead>,
        member: &Member,
    ) -> Result<()> {
        let (path, properties) =
            (components(&member.path)?, Properties::new(member.modified, member.mode));
        let is_file = matches!(
            member.kind,
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse
        );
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
            EntryType::Link => self.copy_of(&member.link)?,
            _ => {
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

    /// The directory at `path`, made if need be. With `replaces`, in place of anything else there.
    fn directory(&mut self, path: &[&str], replaces: bool) -> Result<&mut Sketch> {
        if path.len() > MAX_DEPTH {
            return Err(err!(Invalid, "it lies deeper than a tree's limit of 256 levels"));
        }
        self.entries += u64::from(!replaces);
        let mut here = &mut self.root;
        for (depth, &name) in (1..).zip(path) {
            let node = here.entries.entry(name.into()).or_insert_with(|| {
                self.entries += 1;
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
        if self.entries > MAX_ENTRIES {
            return Err(err!(Invalid, "it takes the tree past its limit of 10 million entries"));
        }
        Ok(here)
    }

    /// What a hard link to `target` stands for.
    fn copy_of(&self, target: &[u8]) -> Result<Node> {
        let path = components(target).map_err(|error| error.about("its target"))?;
        let find = || {
            let (name, parents) = path.split_last()?;
            let parent = parents.iter().try_fold(&self.root, |here, &name| {
                match here.entries.get(name)? {
                    Node::Directory(below) => Some(below),
                    _ => None,
                }
            })?;
            match parent.entries.get(*name)? {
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
        return sink.add(&mut content, Some(size), Origin::File, None);
    }
    let mut bytes = vec![0; size as usize];
    content.read_exact(&mut bytes).cannot(|| "read it")?;
    import_bytes(sink, &bytes, Origin::File, None)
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
