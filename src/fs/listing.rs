//! Listing directories, a page at a time, with attributes.

use std::ffi::OsString;
use std::ops::RangeInclusive;

use rustix::io::Errno;

use super::attr::Attr;
use super::handles::{Caching, Cursor, Handle, OpenDirectory, Opened};
use super::inodes::Found;
use super::layout::MountDir;
use super::node::{Node, TreeDir};
use super::{Answer, Fail, Fs, Op, Pace};
use crate::digest::{Blob, Digest};
use crate::id::Id;
use crate::store::Area;

/// `.` and `..` have the offsets 1 and 2.
const DOTS: u64 = 2;
/// An object's offset is this plus the top of its digest, so a listing resumes at the right place
/// whatever has been published or removed since its last page. 32-bit programs take 31 bits.
const FIRST_OBJECT: u64 = 1 << 30;
const BITS_IN_SHARD: u32 = 22;

pub(crate) struct Listed {
    pub name: OsString,
    /// Where the listing goes on after this entry.
    pub offset: u64,
    pub found: Found,
}

/// Of digests that agree in their top bits, the later get the next free offsets.
fn with_offsets(sorted: Vec<Digest>) -> Vec<(u64, Digest)> {
    let mut last = 0;
    let dir = |digest: Digest| {
        last = (FIRST_OBJECT | digest.prefix() >> (56 - BITS_IN_SHARD)).max(last + 1);
        (last, digest)
    };
    sorted.into_iter().map(dir).collect()
}

impl Fs {
    pub fn open_directory(&self, op: &Op, ino: u64) -> Answer<Opened> {
        let (mut open, mut caching) = (OpenDirectory::default(), Caching::Bypass);
        if let Node::TreeDir(dir) = &*self.inodes.get(ino)? {
            open.holds.get_mut().insert(Id::Tree(dir.root), self.enter_tree(op, dir.root, false)?);
            caching = Caching::Keep;
        }
        Ok(Opened { handle: Handle::Directory(Box::new(open)), caching })
    }

    /// Those of `.` and `..` that come after `offset`, with their own offsets.
    pub fn dots(&self, ino: u64, offset: u64) -> Answer<Vec<(&'static str, u64, Attr)>> {
        let node = self.inodes.get(ino)?;
        let parent = match &*node {
            Node::MountDir(dir) => dir.parent().ino(),
            Node::TreeDir(dir) => dir.parent,
            _ => return Err(Errno::NOTDIR.into()),
        };
        let dots = [(".", 1, ino), ("..", DOTS, parent)].into_iter().filter(|dot| dot.1 > offset);
        Ok(dots.map(|(name, offset, ino)| (name, offset, self.attr_of(ino, &node))).collect())
    }

    /// Up to `most` of the other entries after `offset`.
    pub fn list(
        &self,
        op: &Op,
        ino: u64,
        handle: u64,
        offset: u64,
        most: usize,
    ) -> Answer<Vec<Listed>> {
        let dir = match &*self.inodes.get(ino)? {
            Node::TreeDir(dir) => return self.list_tree(op, ino, dir, offset, most),
            &Node::MountDir(dir) => dir,
            _ => return Err(Errno::NOTDIR.into()),
        };
        op.needs(Pace::Disk)?;
        let handle = self.handles.get(handle)?;
        let Handle::Directory(open) = &*handle else { return Err(Errno::NOTDIR.into()) };
        let mut cursor = open.cursor.lock();
        if offset == 0 || cursor.share.is_none() {
            *cursor = Cursor { share: self.quotas.listing(op.uid), ..Cursor::default() };
        }
        let page = self.list_dir(op, dir, &mut cursor, offset, most);
        if cursor.share.is_none() {
            *cursor = Cursor::default();
        }
        page
    }

    fn list_dir(
        &self,
        op: &Op,
        dir: MountDir,
        cursor: &mut Cursor,
        offset: u64,
        most: usize,
    ) -> Answer<Vec<Listed>> {
        let mut page = Vec::new();
        if offset < FIRST_OBJECT {
            let names = match &mut cursor.names {
                Some(names) => names,
                none => none.insert(self.names_in(op, dir)?),
            };
            for (name, offset) in
                names.iter().zip(DOTS + 1..).skip(offset.saturating_sub(DOTS) as usize)
            {
                match self.lookup_in(op, dir, name, true) {
                    Err(Fail::Errno(Errno::NOENT)) => {}
                    found => page.push(Listed { name: name.clone(), offset, found: found? }),
                }
                if page.len() == most {
                    return Ok(page);
                }
            }
        }
        match dir {
            MountDir::ByDigest => self.list_objects(dir, 0..=u8::MAX, cursor, offset, most, page),
            MountDir::CasShard(shard) => {
                self.list_objects(dir, shard..=shard, cursor, offset, most, page)
            }
            _ => Ok(page),
        }
    }

    /// All that is in `dir` apart from objects.
    fn names_in(&self, op: &Op, dir: MountDir) -> Answer<Vec<OsString>> {
        let Some((namespace, shard)) = dir.names() else {
            let children =
                dir.children(self.options.bazel).into_iter().map(|(name, _)| name.into());
            return Ok(children.chain(self.scratch.names(op.uid, dir)).collect());
        };
        let keys = self.cache.store().names.keys(Area::Names(namespace, shard))?;
        Ok(keys.iter().map(|key| key.name.as_os_str().to_owned()).collect())
    }

    fn list_objects(
        &self,
        dir: MountDir,
        shards: RangeInclusive<u8>,
        cursor: &mut Cursor,
        after: u64,
        most: usize,
        mut page: Vec<Listed>,
    ) -> Answer<Vec<Listed>> {
        let store = self.cache.store();
        let first_shard = (after.saturating_sub(FIRST_OBJECT) >> BITS_IN_SHARD) as u8;
        for shard in shards.filter(|&shard| shard >= first_shard) {
            let (_, digests) = match &mut cursor.shard {
                Some(read) if read.0 == shard => read,
                other => other.insert((shard, with_offsets(store.objects.in_shard(shard)?))),
            };
            for &(offset, digest) in &digests[digests.partition_point(|listed| listed.0 <= after)..]
            {
                // The size is read now, since the kernel keeps it as it would a lookup's.
                if let Some(size) = store.objects.size(digest)? {
                    let found = self.found_object(dir, Blob { digest, size });
                    page.push(Listed { name: digest.to_string().into(), offset, found });
                }
                if page.len() == most {
                    return Ok(page);
                }
            }
        }
        Ok(page)
    }

    fn list_tree(
        &self,
        op: &Op,
        ino: u64,
        dir: &TreeDir,
        offset: u64,
        most: usize,
    ) -> Answer<Vec<Listed>> {
        let directory = self.entries_of(op, dir)?;
        let skipped = offset.saturating_sub(DOTS);
        let entries = directory.entries_from(skipped as usize);
        let listed = entries.zip(DOTS + skipped + 1..).take(most).map(|(entry, offset)| {
            Ok(Listed {
                name: (*entry.name).into(),
                offset,
                found: self.found_member(ino, dir, &entry)?,
            })
        });
        listed.collect()
    }
}
