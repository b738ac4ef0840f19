//! One directory of a tree, and its one canonical encoding.

use prost::Message;

use super::properties::Properties;
use crate::digest::{Blob, WireDigest};
use crate::error::{Error, Result, err};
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
/// The key of its own properties, which come last.
const PROPERTIES: u8 = 5 << 3 | 2;

/// A canonical message. It stays encoded, since decoded entries take up to ten times the space.
#[derive(Debug, Default)]
pub(crate) struct Directory {
    message: Vec<u8>,
    /// Where each entry starts, in the order of their names.
    starts: Vec<u32>,
    pub properties: Properties,
    /// Whether it or any of its entries has some.
    pub has_properties: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Entry {
    pub name: Box<str>,
    pub kind: Kind,
    /// A directory has none here, but in its own message.
    pub properties: Properties,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Kind {
    File { blob: Blob, executable: bool },
    Directory(Blob),
    Symlink(Box<str>),
}

/// A `FileNode`, and without its last two fields a `DirectoryNode`.
#[derive(Clone, PartialEq, Message)]
struct WireNode {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(message, optional, tag = "2")]
    digest: Option<WireDigest>,
    #[prost(bool, tag = "4")]
    is_executable: bool,
    #[prost(message, optional, tag = "6")]
    properties: Option<Properties>,
}

#[derive(Clone, PartialEq, Message)]
struct WireSymlink {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(string, tag = "2")]
    target: String,
    #[prost(message, optional, tag = "4")]
    properties: Option<Properties>,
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
        let (name, properties) = (self.name.to_string(), self.properties.recorded());
        let body = match &self.kind {
            &Kind::File { blob, executable: is_executable } => {
                WireNode { name, digest: Some(blob.into()), is_executable, properties }
                    .encode_length_delimited_to_vec()
            }
            &Kind::Directory(blob) => {
                WireNode { name, digest: Some(blob.into()), is_executable: false, properties: None }
                    .encode_length_delimited_to_vec()
            }
            Kind::Symlink(target) => WireSymlink { name, target: target.to_string(), properties }
                .encode_length_delimited_to_vec(),
        };
        [&[self.field()], &body[..]].concat()
    }

    /// Reads the field at the start of `bytes`, however it is spelt.
    fn decode(bytes: &[u8]) -> Option<Self> {
        let (&field, body) = bytes[..bytes.len().min(MAX_ENTRY)].split_first()?;
        let (name, kind, properties) = match field {
            FILES | DIRECTORIES => {
                let node = WireNode::decode_length_delimited(body).ok()?;
                let blob = node.digest?.blob()?;
                let kind = match field {
                    FILES => Kind::File { blob, executable: node.is_executable },
                    _ => Kind::Directory(blob),
                };
                (node.name, kind, node.properties)
            }
            SYMLINKS => {
                let link = WireSymlink::decode_length_delimited(body).ok()?;
                (link.name, Kind::Symlink(link.target.into()), link.properties)
            }
            _ => return None,
        };
        Some(Self { name: name.into(), kind, properties: properties.unwrap_or_default() })
    }

    fn check(&self) -> Result<()> {
        let fault = component_fault(self.name.as_bytes()).or(match &self.kind {
            Kind::Symlink(target) if target.is_empty() || target.contains('\0') => {
                Some("its target is empty or contains a NUL")
            }
            Kind::Symlink(target) if target.len() > MAX_TARGET => Some("its target is too long"),
            _ if !self.properties.is_valid() => Some("its time is out of range"),
            _ => None,
        });
        fault
            .map_or(Ok(()), |fault| Err(err!(NotATree, "it has an entry {:?}: {fault}", self.name)))
    }
}

impl Directory {
    /// The canonical message of a directory with these entries, and these properties of its own.
    pub fn encode(mut entries: Vec<Entry>, properties: Properties) -> Result<Vec<u8>> {
        entries.iter().try_for_each(Entry::check)?;
        entries.sort_by(|a, b| a.name.cmp(&b.name));
        if let Some(pair) = entries.windows(2).find(|pair| pair[0].name == pair[1].name) {
            return Err(named_twice(&pair[0].name));
        }
        entries.sort_by_key(Entry::field);
        let mut message: Vec<u8> = entries.iter().flat_map(Entry::encode).collect();
        message.extend(encode_own(properties));
        check_size(message.len() as u64).map(|()| message)
    }

    /// Takes only what [`Self::encode`] gives.
    pub fn decode(message: Vec<u8>) -> Result<Self> {
        check_size(message.len() as u64)?;
        let (mut starts, mut rest, mut last) = (Vec::new(), &message[..], None::<Entry>);
        let mut has_properties = false;
        while rest.first().is_some_and(|&field| field != PROPERTIES) {
            starts.push((message.len() - rest.len()) as u32);
            let entry =
                Entry::decode(rest).ok_or_else(|| err!(NotATree, "it is no Directory message"))?;
            entry.check()?;
            let name = &entry.name;
            rest = rest.strip_prefix(&entry.encode()[..]).ok_or_else(|| {
                err!(
                    NotATree,
                    "its entry {name:?} has unknown fields, or is not encoded canonically"
                )
            })?;
            if last.is_some_and(|last| (last.field(), &last.name) >= (entry.field(), name)) {
                return Err(err!(NotATree, "its entry {name:?} is out of order, or there twice"));
            }
            has_properties |= entry.properties.recorded().is_some();
            last = Some(entry);
        }
        let properties = decode_own(rest).ok_or_else(|| {
            err!(
                NotATree,
                "it is no Directory message, or has other properties than a time and a mode"
            )
        })?;
        has_properties |= !rest.is_empty();
        let name = |start: &u32| name_at(&message, *start);
        starts.sort_by_key(name);
        if let Some(pair) = starts.windows(2).find(|pair| name(&pair[0]) == name(&pair[1])) {
            return Err(named_twice(&String::from_utf8_lossy(name(&pair[0]).unwrap_or_default())));
        }
        starts.shrink_to_fit();
        Ok(Self { message, starts, properties, has_properties })
    }

    pub fn message(&self) -> &[u8] {
        &self.message
    }

    pub fn len(&self) -> usize {
        self.starts.len()
    }

    /// The memory that it takes, in bytes.
    pub fn weight(&self) -> usize {
        size_of::<Self>() + self.message.capacity() + size_of_val(&self.starts[..])
    }

    /// The entries, in the order of their names.
    pub fn entries(&self) -> impl Iterator<Item = Entry> + Clone {
        self.entries_from(0)
    }

    pub fn entries_from(&self, index: usize) -> impl Iterator<Item = Entry> + Clone {
        let starts = self.starts.get(index..).unwrap_or_default().iter();
        starts.filter_map(|&start| Entry::decode(&self.message[start as usize..]))
    }

    pub fn find(&self, name: &[u8]) -> Option<Entry> {
        self.entries_from(self.position(name)?).next()
    }

    pub fn has(&self, name: &[u8]) -> bool {
        self.position(name).is_some()
    }

    fn position(&self, name: &[u8]) -> Option<usize> {
        self.starts.binary_search_by_key(&Some(name), |start| name_at(&self.message, *start)).ok()
    }
}

/// A directory's own properties, as the end of its message.
fn encode_own(properties: Properties) -> Vec<u8> {
    let field =
        |body: Properties| [vec![PROPERTIES], body.encode_length_delimited_to_vec()].concat();
    properties.recorded().map(field).unwrap_or_default()
}

fn decode_own(end: &[u8]) -> Option<Properties> {
    let body = end.get(1..).map(Properties::decode_length_delimited);
    let properties = body.transpose().ok()?.unwrap_or_default();
    (properties.is_valid() && encode_own(properties) == end).then_some(properties)
}

/// The name of the canonical entry at `start`, which is its first field.
fn name_at(message: &[u8], start: u32) -> Option<&[u8]> {
    fn body_of(field: &[u8]) -> Option<&[u8]> {
        let mut rest = field.get(1..)?;
        let len = prost::decode_length_delimiter(&mut rest).ok()?;
        rest.get(..len)
    }
    body_of(body_of(message.get(start as usize..)?)?)
}

fn named_twice(name: &str) -> Error {
    err!(NotATree, "it has the name {name:?} twice")
}

/// Whether `start` begins as a message does: with an entry, or with its own properties.
pub(crate) fn may_start_message(start: &[u8]) -> bool {
    matches!(start, [FILES | DIRECTORIES | SYMLINKS | PROPERTIES, ..])
}

pub(super) fn check_size(size: u64) -> Result<()> {
    match size {
        ..=MAX_MESSAGE => Ok(()),
        _ => Err(err!(NotATree, "its message is longer than the limit of 64 MiB")),
    }
}
