//! Reading an archive as it ships: plain, or compressed.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Chain, Cursor, PipeReader, Read, Write};
use std::thread::{self, JoinHandle};

use super::BLOCK;
use super::reader::parse_header;
use crate::digest::{CHUNK, Digest, Hasher};
use crate::error::{Context, ErrorKind, Result, err};
use crate::units::size;

#[derive(Clone, Copy)]
enum Compression {
    Gzip,
    Xz,
    Zstd,
    Bzip2,
}

impl Compression {
    fn of(start: &[u8]) -> Option<Self> {
        match start {
            // A member's name may start with anything.
            _ if parse_header(start).is_some() => None,
            [0x1f, 0x8b, ..] => Some(Self::Gzip),
            [0xfd, b'7', b'z', b'X', b'Z', ..] => Some(Self::Xz),
            // pzstd starts with a frame that is to be skipped.
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Some(Self::Zstd),
            [b'B', b'Z', b'h', ..] => Some(Self::Bzip2),
            _ => None,
        }
    }

    /// It fails unless the stream is whole, and its checksum right.
    fn decoder<'a>(self, raw: &'a mut impl BufRead) -> io::Result<Box<dyn Read + 'a>> {
        Ok(match self {
            Self::Gzip => Box::new(flate2::bufread::GzDecoder::new(raw)),
            Self::Bzip2 => Box::new(bzip2::bufread::BzDecoder::new(raw)),
            Self::Xz => Box::new(liblzma::bufread::XzDecoder::new_multi_decoder(raw)),
            Self::Zstd => {
                let mut decoder = zstd::Decoder::with_buffer(raw)?;
                // As far as `zstd --long` goes.
                decoder.window_log_max(if usize::BITS > 32 { 31 } else { 30 })?;
                Box::new(decoder)
            }
        })
    }
}

/// The archive's own bytes, which are hashed as they pass if somebody wants to know.
struct Raw(Chain<Cursor<Vec<u8>>, File>, Option<Hasher>);

impl Read for Raw {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.0.read(buffer)?;
        self.1.iter_mut().for_each(|hasher| hasher.update(&buffer[..len]));
        Ok(len)
    }
}

/// The tar stream in an archive. Another thread decompresses it, while this one hashes and stores the members.
pub(super) struct Stream {
    pub bytes: PipeReader,
    /// Whether the stream has an end of its own, so that a cut cannot pass for the end of the archive.
    pub is_compressed: bool,
    pub writer: Writer,
}

pub(super) struct Writer(JoinHandle<Result<()>>);

impl Stream {
    /// The archive must hash to `expected`, and may expand to `limit` bytes.
    pub fn open(archive: File, expected: Option<Digest>, limit: u64) -> Result<Self> {
        let mut start = Vec::new();
        (&archive).take(BLOCK as u64).read_to_end(&mut start).cannot(|| "read it")?;
        let compression = Compression::of(&start);
        let raw = Raw(Cursor::new(start).chain(archive), expected.map(|_| Hasher::default()));
        let (bytes, mut pipe) = io::pipe().cannot(|| "make a pipe")?;
        let _ = rustix::pipe::fcntl_setpipe_size(&pipe, 1 << 20);
        let write = move || {
            let mut raw = BufReader::with_capacity(CHUNK, raw);
            let copied = match compression {
                Some(compression) => expand(compression, &mut raw, &mut pipe, limit),
                None => io::copy(&mut raw, &mut pipe).map(drop).cannot(|| "read it"),
            };
            drop(pipe);
            if copied.as_ref().is_err_and(|error| error.kind() == ErrorKind::Full) {
                return copied;
            }
            // A wrong hash is the better explanation of any other fault.
            if expected.is_some() {
                io::copy(&mut raw, &mut io::sink()).cannot(|| "read it")?;
            }
            match expected.zip(raw.get_ref().1.as_ref().map(|hasher| hasher.blob().digest)) {
                Some((expected, found)) if expected != found => Err(err!(
                    Mismatch,
                    "the archive hashes to {found}, and not to {expected}; download it again"
                )),
                _ => copied,
            }
        };
        let writer = thread::Builder::new().spawn(write).cannot(|| "start a thread")?;
        Ok(Self { bytes, is_compressed: compression.is_some(), writer: Writer(writer) })
    }
}

impl Writer {
    /// Fails unless the archive was whole and right. The pipe must have been read to its end, or closed.
    pub fn finish(self) -> Result<()> {
        match self.0.join().map_err(|_| err!(Io, "decompressing it has failed"))? {
            Err(error) if error.errno() == Some(libc::EPIPE) => Ok(()),
            written => written,
        }
    }
}

fn expand(
    compression: Compression,
    raw: &mut impl BufRead,
    out: &mut impl Write,
    limit: u64,
) -> Result<()> {
    let (mut buffer, mut total) = (vec![0; CHUNK], 0);
    let damaged = |cause| {
        err!(Invalid, "the archive is damaged or cut short: {cause}; download or make it again")
    };
    // pigz and pbzip2 write several streams, one after the other, and a tape pads them with zeros.
    while let rest @ [_, ..] = raw.fill_buf().cannot(|| "read it")? {
        if let zeros @ 1.. = rest.iter().take_while(|&&byte| byte == 0).count() {
            raw.consume(zeros);
            continue;
        }
        let mut decoder = compression.decoder(raw).map_err(damaged)?;
        while let len @ 1.. = decoder.read(&mut buffer).map_err(damaged)? {
            total += len as u64;
            if total > limit {
                return Err(err!(
                    Full,
                    "no space: it expands past the {} that the cache can hold; raise max-size",
                    size(limit)
                ));
            }
            out.write_all(&buffer[..len]).cannot(|| "pass it on")?;
        }
    }
    Ok(())
}
