//! As much of the EROFS format as an image without file data needs.
//!
//! Inodes are in the extended form, and an inode's number is its offset in units of 32 bytes. The blocks
//! of long directories lie between the inodes.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use crate::tree::Time;

const BLOCK_BITS: u32 = 12;
const BLOCK: usize = 1 << BLOCK_BITS;
const SLOT: usize = 32;
const INODE: usize = 64;
const DIRECTORY_ENTRY: usize = 12;
const SUPERBLOCK: u64 = 1024;
/// The superblock and the table of devices each take 128 bytes. The root's inode follows.
const FIRST_INODE: usize = SUPERBLOCK as usize + 256;
pub(super) const ROOT: u64 = (FIRST_INODE / SLOT) as u64;
/// The largest, so that nearly every file has one.
const CHUNK_BITS: u32 = BLOCK_BITS + 31;

#[derive(Clone, Copy)]
pub(super) enum Kind {
    File = 1,
    Directory = 2,
    Symlink = 7,
}

#[derive(Clone, Copy)]
enum Layout {
    Blocks = 0,
    BlocksAndTail = 2,
    Chunks = 4,
}

#[derive(Clone, Copy)]
pub(super) struct Attributes {
    pub mode: u16,
    pub uid: u32,
    pub gid: u32,
    pub time: Time,
}

pub(super) struct Child<'a> {
    pub name: &'a str,
    pub kind: Kind,
    pub inode: u64,
}

/// The space for an inode and its data, which may be filled in later.
pub(super) struct Place {
    pub inode: u64,
    first_block: u64,
    in_blocks: usize,
}

pub(super) struct Image<'a> {
    file: &'a File,
    /// What follows the bytes that are in the file.
    buffer: Vec<u8>,
    written: u64,
    inodes: u64,
    room: u64,
}

impl<'a> Image<'a> {
    /// The first directory that is placed is the root.
    pub fn new(file: &'a File, room: u64) -> Self {
        Self { file, buffer: vec![0; FIRST_INODE], written: 0, inodes: 0, room }
    }

    /// An inode whose `size` bytes are all a hole, with these attributes in the namespace `trusted`.
    pub fn add_file(
        &mut self,
        attributes: Attributes,
        size: u64,
        trusted: &[(&str, &str)],
    ) -> io::Result<u64> {
        const TRUSTED: u8 = 4;
        let mut rest = vec![0; if trusted.is_empty() { 0 } else { 12 }];
        for (name, value) in trusted {
            rest.extend(
                [name.len() as u8, TRUSTED].into_iter().chain((value.len() as u16).to_le_bytes()),
            );
            rest.extend(name.bytes().chain(value.bytes()));
            rest.resize(rest.len().next_multiple_of(4), 0);
        }
        let xattr_count = if trusted.is_empty() { 0 } else { (rest.len() - 8) / 4 };
        let (layout, format) =
            if size == 0 { (Layout::Blocks, 0) } else { (Layout::Chunks, CHUNK_BITS - BLOCK_BITS) };
        rest.resize(rest.len() + 4 * size.div_ceil(1 << CHUNK_BITS) as usize, 0xff);
        let inode = self.place_inode(rest.len())?;
        let head =
            encode_inode(inode, Kind::File, attributes, size, (layout, format), xattr_count as u16);
        self.put(inode * SLOT as u64, &[head, rest].concat()).map(|()| inode)
    }

    pub fn add_symlink(&mut self, attributes: Attributes, target: &str) -> io::Result<u64> {
        let place = self.place(target.len())?;
        self.fill(&place, Kind::Symlink, attributes, target.as_bytes()).map(|()| place.inode)
    }

    /// Space for a directory with these names.
    pub fn place_directory<'n>(
        &mut self,
        names: impl Iterator<Item = &'n str>,
    ) -> io::Result<Place> {
        let children = names.map(|name| Child { name, kind: Kind::File, inode: 0 });
        self.place(encode_directory(0, 0, children.collect()).len())
    }

    pub fn fill_directory(
        &mut self,
        place: &Place,
        attributes: Attributes,
        parent: u64,
        children: Vec<Child>,
    ) -> io::Result<()> {
        self.fill(
            place,
            Kind::Directory,
            attributes,
            &encode_directory(place.inode, parent, children),
        )
    }

    /// The image names one further device, of which it uses nothing.
    pub fn finish(mut self) -> io::Result<()> {
        const MAGIC: u32 = 0xe0f5_e1e2;
        const HAS_MTIME: u32 = 2;
        const HAS_CHUNKS_AND_DEVICES: u32 = 4 | 8;
        self.pad_to(BLOCK);
        let superblock = [
            &MAGIC.to_le_bytes()[..],
            &[0; 4],
            &HAS_MTIME.to_le_bytes(),
            &[BLOCK_BITS as u8, 0],
            &(ROOT as u16).to_le_bytes(),
            &self.inodes.to_le_bytes(),
            &[0; 12],
            &((self.end() >> BLOCK_BITS) as u32).to_le_bytes(),
            &[0; 40],
            &HAS_CHUNKS_AND_DEVICES.to_le_bytes(),
            &[0; 2],
            &1u16.to_le_bytes(),
            &(SUPERBLOCK as u16 / 128 + 1).to_le_bytes(),
        ];
        self.put(SUPERBLOCK, &superblock.concat())?;
        self.flush()
    }

    /// The end of the data follows the inode, if the two fit into one block.
    fn place(&mut self, size: usize) -> io::Result<Place> {
        let tail = Some(size % BLOCK).filter(|tail| INODE + tail <= BLOCK).unwrap_or(0);
        let (inode, in_blocks) = (self.place_inode(tail)?, size - tail);
        if in_blocks == 0 {
            return Ok(Place { inode, first_block: 0, in_blocks });
        }
        self.pad_to(BLOCK);
        let first_block = self.end() >> BLOCK_BITS;
        self.buffer.resize(self.buffer.len() + in_blocks.next_multiple_of(BLOCK), 0);
        Ok(Place { inode, first_block, in_blocks })
    }

    fn fill(
        &mut self,
        place: &Place,
        kind: Kind,
        attributes: Attributes,
        data: &[u8],
    ) -> io::Result<()> {
        let (blocks, tail) = data.split_at(place.in_blocks);
        let layout = if tail.is_empty() { Layout::Blocks } else { Layout::BlocksAndTail };
        let head = encode_inode(
            place.inode,
            kind,
            attributes,
            data.len() as u64,
            (layout, place.first_block as u32),
            0,
        );
        self.put(place.inode * SLOT as u64, &[&head, tail].concat())?;
        self.put(place.first_block << BLOCK_BITS, blocks)
    }

    /// Space for an inode and `rest` bytes after it, within one block.
    fn place_inode(&mut self, rest: usize) -> io::Result<u64> {
        self.pad_to(SLOT);
        if self.end() as usize % BLOCK + INODE + rest > BLOCK {
            self.pad_to(BLOCK);
        }
        if self.buffer.len() >= 1 << 20 {
            self.flush()?;
        }
        let inode = self.end() / SLOT as u64;
        self.buffer.resize(self.buffer.len() + INODE + rest, 0);
        self.inodes += 1;
        Ok(inode)
    }

    fn end(&self) -> u64 {
        self.written + self.buffer.len() as u64
    }

    fn pad_to(&mut self, unit: usize) {
        self.buffer.resize((self.end().next_multiple_of(unit as u64) - self.written) as usize, 0);
    }

    /// Fills a place, which lies either all in the file or all in the buffer.
    fn put(&mut self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let Some(start) = offset.checked_sub(self.written) else {
            return self.file.write_all_at(bytes, offset);
        };
        self.buffer[start as usize..][..bytes.len()].copy_from_slice(bytes);
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        if self.end() > self.room {
            return Err(io::Error::new(
                io::ErrorKind::StorageFull,
                "the disk has too little room; free some",
            ));
        }
        self.file.write_all_at(&self.buffer, self.written)?;
        self.written = self.end();
        self.buffer.clear();
        Ok(())
    }
}

/// With chunks, `data` is their format. Otherwise it is the first block.
fn encode_inode(
    inode: u64,
    kind: Kind,
    attributes: Attributes,
    size: u64,
    (layout, data): (Layout, u32),
    xattr_count: u16,
) -> Vec<u8> {
    const IS_EXTENDED: u16 = 1;
    let Attributes { mode, uid, gid, time } = attributes;
    let file_type = match kind {
        Kind::File => libc::S_IFREG,
        Kind::Directory => libc::S_IFDIR,
        Kind::Symlink => libc::S_IFLNK,
    };
    let fields = [
        &(IS_EXTENDED | (layout as u16) << 1).to_le_bytes()[..],
        &xattr_count.to_le_bytes(),
        &(file_type as u16 | mode).to_le_bytes(),
        &[0; 2],
        &size.to_le_bytes(),
        &data.to_le_bytes(),
        &(inode as u32).to_le_bytes(),
        &uid.to_le_bytes(),
        &gid.to_le_bytes(),
        &time.seconds.to_le_bytes(),
        &time.nanos.to_le_bytes(),
        // For a directory, one link tells `find` that the count says nothing about subdirectories.
        &1u32.to_le_bytes(),
        &[0; 16],
    ];
    fields.concat()
}

/// Each block has its entries, and then their names. The kernel searches them by halves.
fn encode_directory(own: u64, parent: u64, mut children: Vec<Child>) -> Vec<u8> {
    children.extend([(".", own), ("..", parent)].map(|(name, inode)| Child {
        name,
        kind: Kind::Directory,
        inode,
    }));
    children.sort_by_key(|child| child.name);
    let (mut bytes, mut rest) = (Vec::new(), &children[..]);
    while !rest.is_empty() {
        bytes.resize(bytes.len().next_multiple_of(BLOCK), 0);
        let mut used = 0;
        let fits = |child: &&Child| {
            used += DIRECTORY_ENTRY + child.name.len();
            used <= BLOCK
        };
        let (block, later) = rest.split_at(rest.iter().take_while(fits).count());
        let mut name_at = block.len() * DIRECTORY_ENTRY;
        for child in block {
            bytes.extend(child.inode.to_le_bytes());
            bytes.extend((name_at as u16).to_le_bytes().into_iter().chain([child.kind as u8, 0]));
            name_at += child.name.len();
        }
        bytes.extend(block.iter().flat_map(|child| child.name.bytes()));
        rest = later;
    }
    bytes
}
