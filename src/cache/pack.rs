//! Making the packs of a tree whose members are all here.

use super::Cache;
use super::upload::nowhere;
use crate::digest::{Blob, Digest};
use crate::error::Result;
use crate::pack::{Index, MAX_INDEX, MAX_MESSAGES, MAX_UNPACKED, Messages, Pack, divide};
use crate::parallel;
use crate::store::{MAPPABLE_SIZE, Verify};
use crate::tree::{self, FlatTree, Member};

/// Trees change seldom, and each pack costs up to three requests. So theirs are twice as large as those of saves.
const GRAIN: u64 = 2 << 20;
/// What a file weighs beyond its bytes. A lazy reader waits until its whole pack is stored, and that takes longer for
/// many files than for many bytes.
const FILE_WEIGHT: u64 = 1 << 10;
const MAX_ENTRIES: u64 = 2_000_000;
/// Each has a pack in memory while it sends that.
const THREADS: usize = 8;

impl Cache {
    /// Hands each pack to `send`, and gives their index. `None` for a tree that is better off without.
    pub(super) fn pack_tree(
        &self,
        root: Digest,
        send: impl Fn(&[u8]) -> Result<Blob> + Sync,
    ) -> Result<Option<Vec<u8>>> {
        let members = tree::walk(root, |digest| tree::load(&self.store, digest))?;
        if members.entries > MAX_ENTRIES {
            return Ok(None);
        }
        let _permit = self.trees.layouts.packers.enter(false);
        let tree = match FlatTree::load(&self.store, root, MAX_MESSAGES) {
            Err(error) if error.is_absence() => return Ok(None),
            loaded => loaded?,
        };
        let place =
            |file: &Member| Digest::of([tree.name(file.folder), &file.name].join("/")).prefix();
        let files = Vec::from_iter(
            tree.files().filter(|it| it.blob.size > 0).map(|it| (place(&it), it.blob)),
        );
        // A file is packed in each of its places, and a few small messages can give it millions.
        let size = |sum: u64, blob: &Blob| sum.saturating_add(blob.size);
        if files.iter().map(|it| &it.1).fold(0, size) / 4
            > members.files.iter().fold(64 << 20, size)
        {
            return Ok(None);
        }

        let groups = divide(&files, GRAIN, |&(place, blob)| (place, blob.size + FILE_WEIGHT));
        // Only a group of one large file needs more than one pack.
        let pieces = groups.into_iter().flat_map(|group| {
            (0..group[0].1.size).step_by(MAX_UNPACKED).map(move |offset| (group, offset))
        });
        let files = parallel::map(THREADS, pieces, |(group, offset)| {
            let bytes = group.iter().map(|&(_, file)| self.piece_of(file, offset));
            Pack::of(&bytes.collect::<Result<Vec<_>>>()?.concat(), &send)
        })?;
        let tree = Messages::of(&tree, 4 * GRAIN, |bytes| Pack::of(bytes, &send))?;
        Ok(serde_json::to_vec(&Index { tree, files })
            .ok()
            .filter(|it| it.len() as u64 <= MAX_INDEX))
    }

    /// It is verified in any case, so that damage on this host stays on this host.
    fn piece_of(&self, file: Blob, offset: u64) -> Result<Vec<u8>> {
        if file.size < MAPPABLE_SIZE
            && let Some(bytes) = self.store.read_valid(file, Verify::Always)?
        {
            return Ok(bytes);
        }
        let copy =
            self.store.open_valid(file.digest, Verify::Always)?.filter(|copy| copy.blob() == file);
        copy.ok_or_else(|| nowhere(file.digest))?.read(offset, MAX_UNPACKED)
    }
}
