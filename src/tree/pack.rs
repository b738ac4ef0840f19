//! Packs: a tree's members, compressed together, and the index that says which lies where.
//!
//! A pack is one zstd frame of its members' bytes, end to end. docs/format.md has the index's layout.

use std::io::{self, Read};

use crate::digest::{Blob, Digest};

/// A smaller tree takes hardly more requests without packs.
pub(crate) const FEWEST_MEMBERS: usize = 32;
/// The index of a larger one could exceed its limit.
pub(crate) const MOST_MEMBERS: usize = 800_000;
pub(crate) const MAX_INDEX: u64 = 32 << 20;
/// A larger file travels alone, in parallel ranges.
const MAX_MEMBER: u64 = 32 << 20;
/// Unpacked, a pack has at least this size, and on average the next one more.
const SHORTEST: u64 = 1 << 20;
const SPREAD: u64 = 2 << 20;
const LONGEST: u64 = 8 << 20;
/// What a member counts as beyond its bytes. A lazy reader waits until its whole pack is stored, and
/// that takes longer for many files than for many bytes.
const MEMBER_COST: u64 = 1 << 10;
const LEVEL: i32 = 3;
/// Bounds the memory for unpacking, at 8 MiB.
const WINDOW_LOG: u32 = 23;
const MAGIC: &[u8] = b"digestfs packs 1\n";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Contents {
    /// Each after one that names it.
    Directories,
    Files,
}

#[derive(Debug, PartialEq)]
pub(crate) struct Pack {
    pub blob: Blob,
    pub contents: Contents,
    pub members: Vec<Blob>,
}

pub(crate) fn unpacked_size(members: &[Blob]) -> u64 {
    members.iter().map(|member| member.size).sum()
}

/// Cuts `members` into packs. Each member's own digest decides whether a pack ends with it, so a change
/// to a few of them leaves the other packs as they were.
pub(crate) fn divide(members: impl IntoIterator<Item = Blob>) -> Vec<Vec<Blob>> {
    let (mut packs, mut open, mut filled) = (Vec::new(), Vec::new(), 0);
    for member in members.into_iter().filter(|member| (1..=MAX_MEMBER).contains(&member.size)) {
        if member.size >= SPREAD {
            packs.push(vec![member]);
            continue;
        }
        let weight = member.size + MEMBER_COST;
        open.push(member);
        filled += weight;
        if filled >= LONGEST || filled >= SHORTEST && member.digest.prefix() % SPREAD < weight {
            packs.push(std::mem::take(&mut open));
            filled = 0;
        }
    }
    packs.extend(Some(open).filter(|open| !open.is_empty()));
    packs
}

pub(crate) fn compressor() -> io::Result<zstd::Encoder<'static, Vec<u8>>> {
    zstd::Encoder::new(Vec::new(), LEVEL)
}

/// The members' bytes, of which the caller must take only as many as the index gives.
pub(crate) fn decompressor(pack: &Pack, bytes: impl Read) -> io::Result<impl Read> {
    let mut decoder = zstd::Decoder::new(bytes.take(pack.blob.size))?;
    decoder.window_log_max(WINDOW_LOG)?;
    Ok(decoder)
}

/// The key of the remote's entry that names the index of the tree at `root`.
pub(crate) fn key_of(root: Digest) -> Digest {
    Digest::of(format!("digestfs packs\0{root}"))
}

pub(crate) fn encode_index(packs: &[Pack]) -> Vec<u8> {
    let mut bytes = MAGIC.to_vec();
    for Pack { blob, contents, members } in packs {
        bytes.push(*contents as u8);
        bytes.extend((members.len() as u32).to_le_bytes());
        for Blob { digest, size } in std::iter::once(blob).chain(members) {
            bytes.extend(digest.as_bytes());
            bytes.extend((*size as u32).to_le_bytes());
        }
    }
    bytes
}

/// `None` unless it is an index, and within the limits.
pub(crate) fn decode_index(bytes: &[u8]) -> Option<Vec<Pack>> {
    fn take<const N: usize>(rest: &mut &[u8]) -> Option<[u8; N]> {
        rest.split_off(..N)?.try_into().ok()
    }
    let blob = |rest: &mut &[u8]| {
        Some(Blob { digest: take(rest)?.into(), size: u32::from_le_bytes(take(rest)?).into() })
    };
    let (mut rest, mut packs) = (bytes.strip_prefix(MAGIC)?, Vec::new());
    while let Some([kind]) = take(&mut rest) {
        let contents = *[Contents::Directories, Contents::Files].get(usize::from(kind))?;
        let (count, own) = (u32::from_le_bytes(take(&mut rest)?), blob(&mut rest)?);
        let members = (0..count).map(|_| blob(&mut rest)).collect::<Option<Vec<_>>>()?;
        if count == 0 || unpacked_size(&members) > MAX_MEMBER || own.size > 2 * MAX_MEMBER {
            return None;
        }
        packs.push(Pack { blob: own, contents, members });
    }
    Some(packs)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn members(count: u64) -> Vec<Blob> {
        let member =
            |n: u64| Blob { digest: Digest::of(n.to_le_bytes()), size: 1 + n * 7919 % 30_000 };
        (0..count).map(member).collect()
    }

    #[test]
    fn a_small_change_leaves_most_packs_as_they_were() {
        let mut changed = members(10_000);
        changed.splice(3000..3020, [Blob::of(b"one in place of twenty")]);
        let (before, after) = (divide(members(10_000)), divide(changed));
        assert!((50..=110).contains(&before.len()), "{} packs", before.len());
        assert!((1..=2).contains(&after.iter().filter(|pack| !before.contains(pack)).count()));
    }

    #[test]
    fn an_index_that_is_cut_or_beyond_the_limits_is_none() {
        let pack = |members| Pack { blob: Blob::of(b"pack"), contents: Contents::Files, members };
        let bytes = encode_index(&[pack(members(3))]);
        assert_eq!(decode_index(&bytes), Some(vec![pack(members(3))]));
        assert!((MAGIC.len() + 1..bytes.len()).all(|len| decode_index(&bytes[..len]).is_none()));
        assert_eq!(decode_index(&encode_index(&[pack(members(3000))])), None);
    }
}
