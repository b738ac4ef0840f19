//! The `ActionResult` message: what one points to, and how it carries a ref.

use prost::Message;

use crate::digest::{Blob, Digest};
use crate::id::Id;
use crate::tree::WireDigest;

/// The longest result that is read into memory.
pub(super) const MAX_RESULT: u64 = 64 << 20;

/// The path of a ref's one output file says what kind of target it has.
const OBJECT_PATH: &str = "digestfs-object";
const TREE_PATH: &str = "digestfs-tree";

/// The fields that name blobs. Decoding skips the others.
#[derive(Message)]
struct ActionResult {
    #[prost(message, repeated, tag = "2")]
    output_files: Vec<NamedDigest>,
    #[prost(message, repeated, tag = "3")]
    output_directories: Vec<OutputDirectory>,
    #[prost(message, optional, tag = "6")]
    stdout_digest: Option<WireDigest>,
    #[prost(message, optional, tag = "8")]
    stderr_digest: Option<WireDigest>,
}

/// An `OutputFile` or a `FileNode`, which start alike.
#[derive(Message)]
struct NamedDigest {
    #[prost(string, tag = "1")]
    path: String,
    #[prost(message, optional, tag = "2")]
    digest: Option<WireDigest>,
}

#[derive(Message)]
struct OutputDirectory {
    #[prost(message, optional, tag = "3")]
    tree_digest: Option<WireDigest>,
}

/// A `Tree`: an output directory with all its `Directory` messages inline.
#[derive(Message)]
struct InlineTree {
    #[prost(message, optional, tag = "1")]
    root: Option<InlineDirectory>,
    #[prost(message, repeated, tag = "2")]
    children: Vec<InlineDirectory>,
}

#[derive(Message)]
struct InlineDirectory {
    #[prost(message, repeated, tag = "1")]
    files: Vec<NamedDigest>,
}

fn digests(wire: impl Iterator<Item = Option<WireDigest>>) -> Vec<Digest> {
    wire.filter_map(|digest| Some(digest?.blob()?.digest)).collect()
}

/// The plain blobs and the inline trees that a result names. Other bytes name none.
pub(super) fn outputs(result: &[u8]) -> (Vec<Digest>, Vec<Digest>) {
    let result = ActionResult::decode(result).unwrap_or_default();
    let files = result.output_files.into_iter().map(|file| file.digest);
    let trees = result.output_directories.into_iter().map(|directory| directory.tree_digest);
    (digests(files.chain([result.stdout_digest, result.stderr_digest])), digests(trees))
}

pub(super) fn files_of_inline_tree(tree: &[u8]) -> Vec<Digest> {
    let tree = InlineTree::decode(tree).unwrap_or_default();
    let directories = tree.root.into_iter().chain(tree.children);
    digests(directories.flat_map(|directory| directory.files).map(|file| file.digest))
}

/// `size` is that of the object, or of the tree's root message.
pub(super) fn encode_ref(target: Id, size: u64) -> Vec<u8> {
    let path = match target {
        Id::Object(_) => OBJECT_PATH,
        Id::Tree(_) => TREE_PATH,
    };
    let digest = Some(Blob { digest: target.digest(), size }.into());
    let output_files = vec![NamedDigest { path: path.to_owned(), digest }];
    ActionResult { output_files, ..Default::default() }.encode_to_vec()
}

pub(super) fn decode_ref(result: &[u8]) -> Option<Id> {
    let [file] = &ActionResult::decode(result).ok()?.output_files[..] else { return None };
    let digest = file.digest.as_ref()?.blob()?.digest;
    match file.path.as_str() {
        OBJECT_PATH => Some(Id::Object(digest)),
        TREE_PATH => Some(Id::Tree(digest)),
        _ => None,
    }
}
