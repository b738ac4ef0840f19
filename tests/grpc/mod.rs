//! The Remote Execution API's cache over gRPC, and TLS.

mod calls;
mod holds;
mod refusals;
mod serving;

use prost::Message;
use tonic::{Code, Status};

use crate::support::Blob;
use crate::support::grpc::api;

#[track_caller]
fn code<T: std::fmt::Debug>(outcome: Result<T, Status>) -> Code {
    outcome.map_or_else(|status| status.code(), |_| Code::Ok)
}

fn digests(blobs: &[Blob]) -> Vec<api::Digest> {
    blobs.iter().map(Blob::digest).collect()
}

/// The messages of directories that are nested `depth` deep, the root first. The innermost has `file`.
fn chain(depth: usize, file: &Blob) -> Vec<Blob> {
    let files = vec![api::FileNode {
        name: "file".into(),
        digest: Some(file.digest()),
        ..Default::default()
    }];
    let above = |below: &Blob| {
        let directories =
            vec![api::DirectoryNode { name: "sub".into(), digest: Some(below.digest()) }];
        Some(Blob::of(api::Directory { directories, ..Default::default() }.encode_to_vec()))
    };
    let innermost = Blob::of(api::Directory { files, ..Default::default() }.encode_to_vec());
    Vec::from_iter(std::iter::successors(Some(innermost), above).take(depth + 1))
        .into_iter()
        .rev()
        .collect()
}

fn inline(directories: &[Blob]) -> Blob {
    let mut all = directories.iter().map(|it| api::Directory::decode(&*it.bytes).unwrap());
    Blob::of(api::Tree { root: all.next(), children: all.collect() }.encode_to_vec())
}

fn directory_result(tree: Option<&Blob>, root: Option<&Blob>) -> api::ActionResult {
    let (tree_digest, root_directory_digest) = (tree.map(Blob::digest), root.map(Blob::digest));
    let output = api::OutputDirectory {
        path: "out".into(),
        tree_digest,
        root_directory_digest,
        ..Default::default()
    };
    api::ActionResult { output_directories: vec![output], ..Default::default() }
}
