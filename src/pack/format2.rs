//! Reading the index that format 2 left on a remote beside a tree. It lists each member of each pack.

use super::Pack;
use crate::digest::{Blob, Digest};

pub(crate) const MAX_INDEX: u64 = 32 << 20;
const MAX_UNPACKED: u64 = 32 << 20;
const MAGIC: &[u8] = b"digestfs packs 1\n";

/// The hash of the remote's entry that names the index of the tree at `root`.
pub(crate) fn key_of(root: Digest) -> Digest {
    Digest::of(format!("digestfs packs\0{root}"))
}

/// Each pack with its members.
type Packs = Vec<(Pack, Vec<Blob>)>;

/// First those that have messages, and then those that have files.
pub(crate) fn decode(bytes: &[u8]) -> Option<[Packs; 2]> {
    fn take<const N: usize>(rest: &mut &[u8]) -> Option<[u8; N]> {
        rest.split_off(..N)?.try_into().ok()
    }
    let blob = |rest: &mut &[u8]| {
        Some(Blob { digest: take(rest)?.into(), size: u32::from_le_bytes(take(rest)?).into() })
    };
    let (mut rest, mut packs) = (bytes.strip_prefix(MAGIC)?, [Vec::new(), Vec::new()]);
    while let Some([kind]) = take(&mut rest) {
        let (count, Blob { digest, size }) =
            (u32::from_le_bytes(take(&mut rest)?), blob(&mut rest)?);
        let members = (0..count).map(|_| blob(&mut rest)).collect::<Option<Vec<_>>>()?;
        let unpacked = members.iter().map(|member| member.size).sum::<u64>();
        if !(1..=MAX_UNPACKED).contains(&unpacked) || size > 2 * MAX_UNPACKED {
            return None;
        }
        let pack = Pack { digest, size, unpacked: unpacked as u32, sample: 0 };
        packs.get_mut(usize::from(kind))?.push((pack, members));
    }
    Some(packs)
}
