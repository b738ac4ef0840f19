//! Listing directories, a page at a time, with attributes.

use std::ffi::OsString;

use rustix::io::Errno;

use super::attr::Attr;
use super::handles::{Caching, Cursor, Handle, OpenDirectory, Opened};
use super::layout::MountDir;
use super::node::{Node, TreeDir};
use super::{Answer, Found, Fs, Op};
use crate::digest::Digest;
use crate::policy::Policy;
use crate::tree::Kind;
use crate::wait;

/// `.` and `..` have the offsets 1 and 2.
const DOTS: u64 = 2;
/// An object's offset is this plus the top of its digest, and a name's is the top of its hash. So a
/// listing resumes at the right place, whatever has come or gone since its last page, and whichever
/// worker has served that. 32-bit programs take 31 bits.
const FIRST_OBJECT: u64 = 1 << 30;
const BITS_IN_SHARD: u32 = 22;

pub(crate) struct Listed {
    pub name: OsString,
    /// Where the listing goes on after this entry.
    pub offset: u64,
    pub found: Found,
}

/// Of entries that want the same offset, the later get the next free ones.
fn with_offsets<T: Ord>(entries: Vec<T>, wanted: fn(&T) -> u64) -> Vec<(u64, T)> {
    let mut entries = Vec::from_iter(entries.into_iter().map(|entry| (wanted(&entry), entry)));
    entries.sort_unstable();
    let mut last = DOTS;
    for (offset, _) in &mut entries {
        last = (*offset).max(last + 1);
        *offset = last;
    }
    entries
}

fn object_offset(digest: &Digest) -> u64 {
    FIRST_OBJECT | digest.prefix() >> (56 - BITS_IN_SHARD)
}

fn name_offset(name: &OsString) -> u64 {
    Digest::of(name.as_encoded_bytes()).prefix() % (FIRST_OBJECT / 2)
}

impl Fs {
    pub fn open_directory(&self, op: &Op, ino: u64) -> Answer<Opened> {
        let (tree, caching) = match &*self.inodes.get(ino)? {
            Node::TreeDir(dir) => (Some(self.enter_tree(op, dir.root, false)?), Caching::Keep),
            _ => (None, Caching::Bypass),
        };
        Ok(Opened::new(op, Handle::Directory(OpenDirectory::new(tree, op.thread)), caching))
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
        Ok(dots.map(|(name, offset, ino)| (name, offset, self.inodes.attr(ino, &node))).collect())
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
        let _blocking = wait::disk()?;
        let handle = self.handles.get(handle)?;
        let Handle::Directory(open) = &*handle else { return Err(Errno::NOTDIR.into()) };
        let mut cursor = open.cursor.lock();
        if offset == 0 || cursor.share.is_none() {
            *cursor = Cursor { share: self.quotas.listing(op.uid), ..Cursor::default() };
        }
        let page = (self.list_names(op, dir, &mut cursor, offset, most)).and_then(|page| {
            match self.caller(op).is_trusted {
                true => self.list_objects(dir, &mut cursor, offset, most, page),
                // Whoever knows a digest may read its object.
                false => Ok(page),
            }
        });
        if cursor.share.is_none() {
            *cursor = Cursor::default();
        }
        page
    }

    /// What is in `dir` apart from objects.
    fn list_names(
        &self,
        op: &Op,
        dir: MountDir,
        cursor: &mut Cursor,
        offset: u64,
        most: usize,
    ) -> Answer<Vec<Listed>> {
        let caller = self.caller(op);
        let names = match (&mut cursor.names, dir.names()) {
            _ if offset >= FIRST_OBJECT => return Ok(Vec::new()),
            (Some(names), _) => names,
            (none, Some((kind, shard))) => {
                let names = self.cache.stored_names(kind, shard)?;
                none.insert(with_offsets(names.iter().map(|key| key.name()).collect(), name_offset))
            }
            (none, None) => {
                let children = dir.children(self.options.bazel).into_iter().map(|it| it.0.into());
                let names = children.chain(self.scratch_names.names(caller.uid, dir));
                none.insert(with_offsets(names.collect(), name_offset))
            }
        };
        let names = &names[names.partition_point(|listed| listed.0 <= offset)..];
        let listed = names.iter().filter_map(|&(offset, ref name)| {
            let found = self.listed_entry(op, caller, dir, name)?;
            Some(Listed { name: name.clone(), offset, found })
        });
        Ok(listed.take(most).collect())
    }

    fn list_objects(
        &self,
        dir: MountDir,
        cursor: &mut Cursor,
        after: u64,
        most: usize,
        mut page: Vec<Listed>,
    ) -> Answer<Vec<Listed>> {
        let shards = match dir {
            _ if page.len() == most => return Ok(page),
            MountDir::ByDigest => 0..=u8::MAX,
            MountDir::CasShard(shard) => shard..=shard,
            _ => return Ok(page),
        };
        let first_shard = (after.saturating_sub(FIRST_OBJECT) >> BITS_IN_SHARD) as u8;
        for shard in shards.filter(|&shard| shard >= first_shard) {
            let (_, digests) = match &mut cursor.shard {
                Some(read) if read.0 == shard => read,
                other => other.insert((
                    shard,
                    with_offsets(self.cache.store.list_shard(shard)?, object_offset),
                )),
            };
            for &(offset, digest) in &digests[digests.partition_point(|listed| listed.0 <= after)..]
            {
                // The size is read now, since the kernel keeps it as it would a lookup's.
                if let Some(blob) = self.cache.find(Policy::LOCAL, digest)? {
                    let found = Found::object(dir, blob);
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
        let directory = self.entries_of(op, dir, true)?;
        let skipped = offset.saturating_sub(DOTS);
        let page = directory.entries_from(skipped as usize).take(most);
        // The time of each subdirectory is in a message of its own.
        if directory.has_properties
            && page.filter(|it| matches!(it.kind, Kind::Directory(_))).count() > 1
        {
            drop(wait::disk()?);
        }
        let entries = directory.entries_from(skipped as usize);
        let listed = entries.zip(DOTS + skipped + 1..).take(most).map(|(entry, offset)| {
            if let (Kind::File { blob, .. }, Some(_)) = (&entry.kind, self.options.tree) {
                self.cache.note_listed(*blob);
            }
            let found = self.member(op, (ino, dir, &directory), &entry, true)?;
            Ok(Listed { name: (*entry.name).into(), offset, found })
        });
        listed.collect()
    }
}
