//! One directory of a tree, and its one canonical encoding.

use prost::Message;

use crate::digest::{Blob, Digest};
use crate::error::{Result, err};
use crate::id::component_fault;

pub(crate) const MAX_MESSAGE: u64 = 64 << 20;
/// The longest symlink target that Linux takes.
const MAX_TARGET: usize = 4095;
/// No entry within the limits on names and targets is longer.
const MAX_ENTRY: usize = 8192;

/// The keys of `Directory`'s three repeated fields, which a canonical message has in this order.
const FILES: u8 = 1 << 3 | 2;
const DIRECTORIES: u8 = 2 << 3 | 2;
const SYMLINKS: u8 = 3 << 3 | 2;

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Directory {
    /// Sorted by name.
    entries: Vec<Entry>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Entry {
    pub name: Box<str>,
    pub kind: Kind,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Kind {
    File { blob: Blob, executable: bool },
    Directory(Blob),
    Symlink(Box<str>),
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct WireDigest {
    #[prost(string, tag = "1")]
    hash: String,
    #[prost(int64, tag = "2")]
    size_bytes: i64,
}

/// A `FileNode`, and without its last field a `DirectoryNode`.
#[derive(Clone, PartialEq, Message)]
struct WireNode {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(message, optional, tag = "2")]
    digest: Option<WireDigest>,
    #[prost(bool, tag = "4")]
    is_executable: bool,
}

#[derive(Clone, PartialEq, Message)]
struct WireSymlink {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(string, tag = "2")]
    target: String,
}

impl WireDigest {
    pub fn blob(&self) -> Option<Blob> {
        let (digest, size) = (Digest::from_hex(&self.hash)?, self.size_bytes.try_into().ok()?);
        // The kernel reads nothing of a file of size 0, so that claim could never be checked.
        ((size == 0) == (digest == Digest::EMPTY)).then_some(Blob { digest, size })
    }
}

impl From<Blob> for WireDigest {
    fn from(blob: Blob) -> Self {
        Self { hash: blob.digest.to_string(), size_bytes: blob.size as i64 }
    }
}

impl Entry {
    fn field(&self) -> u8 {
        match self.kind {
            Kind::File { .. } => FILES,
            Kind::Directory(_) => DIRECTORIES,
            Kind::Symlink(_) => SYMLINKS,
        }
    }

    /// The entry as a field of its directory's message.
    fn encode(&self) -> Vec<u8> {
        let name = self.name.to_string();
        let body = match &self.kind {
            &Kind::File { blob, executable: is_executable } => {
                WireNode { name, digest: Some(blob.into()), is_executable }
                    .encode_length_delimited_to_vec()
            }
            &Kind::Directory(blob) => {
                WireNode { name, digest: Some(blob.into()), is_executable: false }
                    .encode_length_delimited_to_vec()
            }
            Kind::Symlink(target) => {
                WireSymlink { name, target: target.to_string() }.encode_length_delimited_to_vec()
            }
        };
        [&[self.field()], &body[..]].concat()
    }

    /// Reads the field at the start of `bytes`, however it is spelt.
    fn decode(bytes: &[u8]) -> Option<Self> {
        let (&field, body) = bytes[..bytes.len().min(MAX_ENTRY)].split_first()?;
        let (name, kind) = match field {
            FILES | DIRECTORIES => {
                let node = WireNode::decode_length_delimited(body).ok()?;
                let blob = node.digest?.blob()?;
                match field {
                    FILES => (node.name, Kind::File { blob, executable: node.is_executable }),
                    _ => (node.name, Kind::Directory(blob)),
                }
            }
            SYMLINKS => {
                let link = WireSymlink::decode_length_delimited(body).ok()?;
                (link.name, Kind::Symlink(link.target.into()))
            }
            _ => return None,
        };
        Some(Self { name: name.into(), kind })
    }

    fn check(&self) -> Result<()> {
        let fault = component_fault(self.name.as_bytes()).or(match &self.kind {
            Kind::Symlink(target) if target.is_empty() || target.contains('\0') => {
                Some("its target is empty or contains a NUL")
            }
            Kind::Symlink(target) if target.len() > MAX_TARGET => Some("its target is too long"),
            _ => None,
        });
        fault
            .map_or(Ok(()), |fault| Err(err!(NotATree, "it has an entry {:?}: {fault}", self.name)))
    }
}

impl Directory {
    pub fn new(mut entries: Vec<Entry>) -> Result<Self> {
        entries.iter().try_for_each(Entry::check)?;
        entries.sort_by(|a, b| a.name.cmp(&b.name));
        match entries.windows(2).find(|pair| pair[0].name == pair[1].name) {
            Some(pair) => Err(err!(NotATree, "it has the name {:?} twice", pair[0].name)),
            None => Ok(Self { entries }),
        }
    }

    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }

    pub fn find(&self, name: &[u8]) -> Option<&Entry> {
        let index = self.entries.binary_search_by(|entry| entry.name.as_bytes().cmp(name)).ok()?;
        self.entries.get(index)
    }

    pub fn encode(&self) -> Result<Vec<u8>> {
        let in_field = |field| self.entries.iter().filter(move |entry| entry.field() == field);
        let entries = [FILES, DIRECTORIES, SYMLINKS].into_iter().flat_map(in_field);
        let bytes: Vec<u8> = entries.flat_map(Entry::encode).collect();
        check_size(bytes.len() as u64).map(|()| bytes)
    }

    /// Takes only what [`Self::encode`] gives. It goes entry by entry, so that memory is spent only
    /// on entries that have passed.
    pub fn decode(mut bytes: &[u8]) -> Result<Self> {
        check_size(bytes.len() as u64)?;
        let mut entries: Vec<Entry> = Vec::new();
        while !bytes.is_empty() {
            let entry =
                Entry::decode(bytes).ok_or_else(|| err!(NotATree, "it is no Directory message"))?;
            entry.check()?;
            bytes = bytes.strip_prefix(&entry.encode()[..]).ok_or_else(|| {
                err!(
                    NotATree,
                    "its entry {:?} has properties, or is not encoded canonically",
                    entry.name
                )
            })?;
            if entries
                .last()
                .is_some_and(|last| (last.field(), &last.name) >= (entry.field(), &entry.name))
            {
                return Err(err!(
                    NotATree,
                    "its entry {:?} is out of order, or there twice",
                    entry.name
                ));
            }
            entries.push(entry);
        }
        Self::new(entries)
    }
}

pub(super) fn check_size(size: u64) -> Result<()> {
    match size {
        ..=MAX_MESSAGE => Ok(()),
        _ => Err(err!(NotATree, "its message is longer than the limit of 64 MiB")),
    }
}
