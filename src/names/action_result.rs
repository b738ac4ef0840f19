//! The `ActionResult` message, which is what remotes keep under a name: what one points to, and how
//! it carries a link.

use std::collections::{BTreeSet, HashMap};
use std::ops::RangeInclusive;

use prost::Message;
use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field};
use serde_json::json;

use super::{NameKind, Purges, ToolKey};
use crate::digest::{Blob, Digest, WireDigest};
use crate::error::{Error, ErrorKind, Result};
use crate::id::Id;

/// For a result, and for each tree that it names. Both are read into memory.
pub(crate) const MAX_RESULT: u64 = 64 << 20;

/// A ref is about a hundred bytes, to which a server may add its own fields.
pub(crate) const MAX_REF: u64 = 64 << 10;
/// It has at least a path and the 64 digits of a digest.
pub(crate) const REF_SIZES: RangeInclusive<u64> = TREE_PATH.len() as u64 + 64..=MAX_REF;

/// The path of a ref's one output file says what kind of target it has.
const OBJECT_PATH: &str = "digestfs-object";
const TREE_PATH: &str = "digestfs-tree";
/// Format 2 named the packs of a tree with the first of these. The second leads to a manifest or an index.
const PACKS_PATH: &str = "digestfs-packs";
const SAVE_PATH: &str = "digestfs-save";
/// It goes on with the tool's key, and with a tab and a note if there is one.
const KEY_PATH: &str = "digestfs-key/";
/// These go on with JSON. No space begins with a dot, so earlier releases take them for a miss.
const REMOVED_PATH: &str = "digestfs-key/.removed\t";
const PURGES_PATH: &str = "digestfs-key/.purges\t";
pub(crate) const MAX_NOTE: usize = 512;
const OWN_PATHS: [&str; 4] = [OBJECT_PATH, TREE_PATH, PACKS_PATH, SAVE_PATH];

/// The numbers of the fields that lead to blobs: in an `ActionResult`,
const OUTPUT_FILES: &[u32] = &[2];
const OUTPUT_DIRECTORIES: &[u32] = &[3];
const STDOUT_AND_STDERR: &[u32] = &[6, 8];
/// in an `OutputFile` or a `FileNode`,
const PATH: &[u32] = &[1];
const DIGEST: &[u32] = &[2];
/// in an `OutputDirectory`,
const TREE_DIGEST: &[u32] = &[3];
const ROOT_DIGEST: &[u32] = &[5];
/// in a `Tree`, which has all the `Directory` messages of an output directory inline,
const ROOT_AND_CHILDREN: &[u32] = &[1, 2];
/// and in a `Directory`.
const FILES: &[u32] = &[1];
const DIRECTORIES: &[u32] = &[2];

/// As much of the message as a ref needs. Decoding skips the rest.
#[derive(Message)]
struct ActionResult {
    #[prost(message, repeated, tag = "2")]
    output_files: Vec<OutputFile>,
}

#[derive(Message)]
struct OutputFile {
    #[prost(string, tag = "1")]
    path: String,
    #[prost(message, optional, tag = "2")]
    digest: Option<WireDigest>,
}

/// The bodies of the fields with these numbers, as far as `message` is well-formed. Nothing is
/// copied: decoded, a long list of empty fields would take thirty times its size.
pub(crate) fn fields<'a>(
    mut message: &'a [u8],
    numbers: &'a [u32],
) -> impl Iterator<Item = &'a [u8]> {
    std::iter::from_fn(move || {
        loop {
            let (number, kind) = decode_key(&mut message).ok()?;
            if kind == WireType::LengthDelimited && numbers.contains(&number) {
                let length = decode_varint(&mut message).ok()?.try_into().ok()?;
                return message.split_off(..length);
            }
            skip_field(kind, number, &mut message, DecodeContext::default()).ok()?;
        }
    })
    .fuse()
}

fn distinct<'a>(digests: impl Iterator<Item = &'a [u8]>) -> BTreeSet<Digest> {
    digests.filter_map(|digest| Some(WireDigest::decode(digest).ok()?.blob()?.digest)).collect()
}

/// What a result names. Other bytes name nothing.
#[derive(Default)]
pub(crate) struct Outputs {
    pub files: BTreeSet<Digest>,
    /// An output directory is a `Tree` message, or its root's `Directory` message, or both.
    pub trees: BTreeSet<Digest>,
    pub roots: BTreeSet<Digest>,
}

/// Each digest in a result, or `None` for one that is malformed.
pub(crate) fn named_blobs(result: &[u8]) -> impl Iterator<Item = Option<Blob>> {
    let files = fields(result, OUTPUT_FILES).flat_map(|file| fields(file, DIGEST));
    let directories = fields(result, OUTPUT_DIRECTORIES)
        .flat_map(|it| fields(it, TREE_DIGEST).chain(fields(it, ROOT_DIGEST)));
    // Some clients send an empty message for a digest that they lack.
    let all = files
        .chain(directories)
        .chain(fields(result, STDOUT_AND_STDERR))
        .filter(|it| !it.is_empty());
    all.map(|digest| WireDigest::decode(digest).ok()?.blob())
}

pub(crate) fn outputs(result: &[u8]) -> Outputs {
    let files = fields(result, OUTPUT_FILES).flat_map(|file| fields(file, DIGEST));
    let [trees, roots] = [TREE_DIGEST, ROOT_DIGEST]
        .map(|field| distinct(fields(result, OUTPUT_DIRECTORIES).flat_map(|it| fields(it, field))));
    Outputs { files: distinct(files.chain(fields(result, STDOUT_AND_STDERR))), trees, roots }
}

fn digests_in<'a>(directory: &'a [u8], nodes: &'a [u32]) -> impl Iterator<Item = &'a [u8]> {
    fields(directory, nodes).flat_map(|node| fields(node, DIGEST))
}

/// The files and the subdirectories of a `Directory` message.
pub(crate) fn entries(directory: &[u8]) -> (BTreeSet<Digest>, BTreeSet<Digest>) {
    (distinct(digests_in(directory, FILES)), distinct(digests_in(directory, DIRECTORIES)))
}

pub(crate) fn files_of_inline_tree(tree: &[u8]) -> BTreeSet<Digest> {
    distinct(fields(tree, ROOT_AND_CHILDREN).flat_map(|directory| digests_in(directory, FILES)))
}

/// Whether a `Tree` has over `limit` levels below its root.
pub(crate) fn is_deeper(tree: &[u8], limit: usize) -> bool {
    let parents =
        fields(tree, ROOT_AND_CHILDREN).filter(|it| fields(it, DIRECTORIES).next().is_some());
    let parents = HashMap::<_, _>::from_iter(
        parents.map(|it| (Digest::of(it), distinct(digests_in(it, DIRECTORIES)))),
    );
    let below = |level: &BTreeSet<Digest>| {
        let below =
            BTreeSet::from_iter(level.iter().filter_map(|it| parents.get(it)).flatten().copied());
        (!below.is_empty()).then_some(below)
    };
    parents.len() > limit
        && std::iter::successors(Some(fields(tree, &[1]).map(Digest::of).collect()), below)
            .nth(limit + 1)
            .is_some()
}

/// Whether some host could take `result` for a ref. That is more than [`Link::decode`] accepts, since
/// a server may rewrite a result and drop what it does not know.
pub(crate) fn resembles_ref(result: &[u8]) -> bool {
    let mut paths = fields(result, OUTPUT_FILES).flat_map(|file| fields(file, PATH));
    paths.any(|path| {
        path.starts_with(KEY_PATH.as_bytes()) || OWN_PATHS.iter().any(|own| path == own.as_bytes())
    })
}

/// Refs and actions share their keys on a remote, so only the value tells them apart.
pub(crate) fn check_is_no_ref(result: &[u8], kind: ErrorKind) -> Result<()> {
    if resembles_ref(result) {
        let why = format!(
            "an output named one of {OWN_PATHS:?}, or below {KEY_PATH:?}, marks a ref; rename it"
        );
        return Err(Error::new(kind, why));
    }
    Ok(())
}

/// What a name points at, as a remote keeps it: a result with one output file, whose path says what that is.
#[derive(Clone, PartialEq)]
pub(crate) enum Link {
    /// With the size of the object, or of the tree's root message.
    Ref(Id, u64),
    Manifest(Blob),
    Format2Index(Blob),
    /// With what the tool wants given back beside the body.
    Tool(ToolKey, String, Blob),
    /// With the text of a save's or a tool's key.
    Removed(NameKind, String),
    Purges(Purges),
}

impl Link {
    pub fn encode(&self) -> Vec<u8> {
        let (path, blob) = match *self {
            Self::Ref(Id::Object(digest), size) => (OBJECT_PATH.into(), Blob { digest, size }),
            Self::Ref(Id::Tree(digest), size) => (TREE_PATH.into(), Blob { digest, size }),
            Self::Manifest(blob) => (SAVE_PATH.into(), blob),
            Self::Removed(kind, ref text) => {
                (format!("{REMOVED_PATH}{}", json!((kind, text))), Blob::of(&[]))
            }
            Self::Purges(ref purges) => (format!("{PURGES_PATH}{}", json!(purges)), Blob::of(&[])),
            Self::Format2Index(blob) => (PACKS_PATH.into(), blob),
            Self::Tool(ref key, ref note, blob) if note.is_empty() => {
                (format!("{KEY_PATH}{key}"), blob)
            }
            Self::Tool(ref key, ref note, blob) => (format!("{KEY_PATH}{key}\t{note}"), blob),
        };
        let output_files = vec![OutputFile { path, digest: Some(blob.into()) }];
        ActionResult { output_files }.encode_to_vec()
    }

    pub fn decode(result: &[u8]) -> Option<Self> {
        let [file] = ActionResult::decode(result).ok()?.output_files.try_into().ok()?;
        Self::at(&file.path, file.digest?.blob()?)
    }

    pub fn at(path: &str, blob: Blob) -> Option<Self> {
        Some(match path {
            OBJECT_PATH => Self::Ref(Id::Object(blob.digest), blob.size),
            TREE_PATH => Self::Ref(Id::Tree(blob.digest), blob.size),
            PACKS_PATH => Self::Format2Index(blob),
            SAVE_PATH => Self::Manifest(blob),
            _ if let Some(rest) = path.strip_prefix(REMOVED_PATH) => {
                serde_json::from_str(rest).map(|(kind, text)| Self::Removed(kind, text)).ok()?
            }
            _ if let Some(rest) = path.strip_prefix(PURGES_PATH) => {
                Self::Purges(serde_json::from_str(rest).ok()?)
            }
            path => {
                let rest = path.strip_prefix(KEY_PATH)?;
                let (key, note) = rest.split_once('\t').unwrap_or((rest, ""));
                let is_plain = note.len() <= MAX_NOTE && !note.contains(char::is_control);
                Self::Tool(key.to_owned().try_into().ok().filter(|_| is_plain)?, note.into(), blob)
            }
        })
    }
}
