//! `Directory` messages spelt out byte by byte, so that they owe nothing to the program's encoder.

use crate::support::Blob;

fn varint(mut value: u64) -> Vec<u8> {
    let mut bytes = Vec::new();
    while value >= 0x80 {
        bytes.push(value as u8 | 0x80);
        value >>= 7;
    }
    bytes.push(value as u8);
    bytes
}

/// A length-delimited field.
pub fn field(number: u8, body: impl AsRef<[u8]>) -> Vec<u8> {
    [&[number << 3 | 2], &varint(body.as_ref().len() as u64)[..], body.as_ref()].concat()
}

/// The name and digest with which a `FileNode` and a `DirectoryNode` both begin.
pub fn node(name: impl AsRef<[u8]>, hex: &str, size: u64) -> Vec<u8> {
    let size = if size == 0 { Vec::new() } else { [vec![2 << 3], varint(size)].concat() };
    [field(1, name), field(2, [field(1, hex), size].concat())].concat()
}

pub fn node_of(name: impl AsRef<[u8]>, blob: &Blob) -> Vec<u8> {
    node(name, &blob.hex, blob.bytes.len() as u64)
}

pub fn file(name: impl AsRef<[u8]>, blob: &Blob) -> Vec<u8> {
    field(1, node_of(name, blob))
}

pub fn executable(name: &str, blob: &Blob) -> Vec<u8> {
    field(1, [node_of(name, blob), vec![4 << 3, 1]].concat())
}

pub fn directory(name: impl AsRef<[u8]>, message: &Blob) -> Vec<u8> {
    field(2, node_of(name, message))
}

pub fn symlink(name: impl AsRef<[u8]>, target: impl AsRef<[u8]>) -> Vec<u8> {
    field(3, [field(1, name), field(2, target)].concat())
}

pub fn message(entries: impl IntoIterator<Item = Vec<u8>>) -> Blob {
    Blob::of(entries.into_iter().flatten().collect::<Vec<_>>())
}

/// `levels` messages, each with `width` entries for the one before. The root is last.
pub fn tower(levels: usize, width: usize) -> Vec<Blob> {
    let above = |below: &Blob| {
        Some(message((0..width).map(|index| directory(format!("{index:04}"), below))))
    };
    std::iter::successors(Some(Blob::of("")), above).skip(1).take(levels).collect()
}

pub fn tree_id(root: &Blob) -> String {
    format!("trees/{}", root.hex)
}
