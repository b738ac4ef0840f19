//! Copying a file's bytes without filling its holes.

use std::fs::File;
use std::io::{self, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;

use rustix::fs::{OFlags, fcntl_getfl, ioctl_ficlone};

const BLOCK: usize = 4096;
/// Fits the processor's cache, which makes the look for zeros nearly free.
const CHUNK: usize = 256 << 10;
/// Less than this is not worth a look for holes.
pub(super) const SMALL: u64 = 64 << 10;

/// Writes all of `from` where `to` stands. Shares the blocks where the filesystem can, and
/// otherwise leaves a hole for each block of zeros.
pub(super) fn copy(mut from: &File, mut to: &File) -> io::Result<()> {
    let size = from.metadata()?.len();
    if size < SMALL || !can_skip(to)? {
        return io::copy(&mut from, &mut to).map(drop);
    }
    if to.stream_position()? == 0 && ioctl_ficlone(to, from).is_ok() {
        return to.seek(SeekFrom::Start(size)).map(drop);
    }
    let (mut buffer, mut offset) = (vec![0; CHUNK], 0);
    // The last byte is always written, since that gives the copy its length.
    let last = size - 1;
    while offset < last {
        let chunk = &mut buffer[..(last - offset).min(CHUNK as u64) as usize];
        from.read_exact_at(chunk, offset)?;
        write_around_zeros(chunk, to)?;
        offset += chunk.len() as u64;
    }
    from.read_exact_at(&mut buffer[..1], last)?;
    to.write_all(&buffer[..1])
}

/// Whether what a seek passes over in `file` will read as zeros.
fn can_skip(mut file: &File) -> io::Result<bool> {
    let meta = file.metadata()?;
    Ok(meta.is_file()
        && !fcntl_getfl(file)?.contains(OFlags::APPEND)
        && file.stream_position()? >= meta.len())
}

/// Zeros at the end leave the file short, until more is written or its length is set.
pub(super) fn write_around_zeros(mut bytes: &[u8], mut to: &File) -> io::Result<()> {
    let is_zero = |block: &[u8]| block == &[0; BLOCK][..block.len()];
    while let Some(is_hole) = bytes.chunks(BLOCK).next().map(is_zero) {
        let alike = bytes.chunks(BLOCK).take_while(|block| is_zero(block) == is_hole);
        let (run, rest) = bytes.split_at(alike.map(<[u8]>::len).sum());
        match is_hole {
            true => to.seek_relative(run.len() as i64)?,
            false => to.write_all(run)?,
        }
        bytes = rest;
    }
    Ok(())
}
