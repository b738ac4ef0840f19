//! The members of a tar stream, with their extended headers applied.
//!
//! The `tar` crate reads the fields of a header. Its own loop over them knows no sparse files of pax, takes
//! a stream that was cut for a whole one, and reads headers of any length into memory.

use std::io::{self, BufRead, Read, Take};
use std::rc::Rc;

use tar::{EntryType, GnuExtSparseHeader, GnuSparseHeader, Header};

use super::pax::{self, Records};
use super::{BLOCK, sparse::Filled};
use crate::error::{Context, Error, Result, err};
use crate::tree::Time;

/// For an extended header, and for the map of a sparse file.
const MAX_HEADER: u64 = 16 << 20;

/// GNU tar leaves all its numbers empty.
const VOLUME_LABEL: u8 = b'V';

/// Solaris had extended headers before POSIX gave them a letter.
const SOLARIS_HEADER: u8 = b'X';
/// No name or number in a header for all members is longer.
const MAX_GLOBAL: usize = 4096;

/// How a stream starts that is something else, and the command that makes a tar stream of it.
const OTHER_FORMATS: [(&[u8], &str, &str); 2] =
    [(b"\x04\x22\x4d\x18", "lz4", "lz4 -dc"), (b"PK\x03\x04", "zip", "bsdtar -cf - @-")];

pub(super) struct Member {
    pub kind: EntryType,
    pub path: Vec<u8>,
    pub link: Vec<u8>,
    pub mode: u32,
    pub modified: Time,
    pub is_undated: bool,
    /// With its holes.
    pub size: u64,
    /// The offset and length of each piece that the stream has.
    pieces: Vec<[u64; 2]>,
}

pub(super) struct Reader<R> {
    /// Limited to what is left of the current member.
    stream: Take<R>,
    padding: u64,
    global: Rc<Records>,
    has_begun: bool,
    /// Whether the stream would have failed if it had been cut, so that it needs no mark at its end.
    is_checked: bool,
    /// Whether the stream has been read to its end.
    pub has_ended: bool,
}

fn damaged(what: &str) -> Error {
    err!(Invalid, "the archive is damaged: it has {what}; download or make it again")
}

fn cut_short() -> Error {
    err!(Invalid, "the archive is cut short; check the command that writes it")
}

impl<R: BufRead> Reader<R> {
    pub fn new(stream: R, is_checked: bool) -> Self {
        Self {
            stream: stream.take(0),
            padding: 0,
            global: Rc::default(),
            has_begun: false,
            is_checked,
            has_ended: false,
        }
    }

    pub fn next_member(&mut self) -> Result<Option<Member>> {
        let mut records = Records::new();
        while let Some(header) = self.next_header()? {
            if header.entry_type().as_byte() == VOLUME_LABEL {
                continue;
            }
            let (kind, stored) =
                (header.entry_type(), header.entry_size().map_err(|_| damaged("a bad size"))?);
            let long_name = match kind {
                EntryType::GNULongName => &b"path"[..],
                EntryType::GNULongLink => b"linkpath",
                EntryType::XHeader | EntryType::XGlobalHeader => b"",
                _ if kind.as_byte() == SOLARIS_HEADER => b"",
                _ => return self.member(&header, stored, &records).map(Some),
            };
            if stored > MAX_HEADER {
                return Err(damaged("a header beyond the limit of 16 MiB"));
            }
            self.begin(stored);
            let mut body = self.bytes(stored)?;
            if !long_name.is_empty() {
                body.truncate(body.iter().position(|&byte| byte == 0).unwrap_or(body.len()));
                records.entry(long_name.into()).or_insert(body);
                continue;
            }
            let parsed = pax::parse(&body).ok_or_else(|| damaged("a bad pax header"))?;
            match kind {
                EntryType::XGlobalHeader => Rc::make_mut(&mut self.global)
                    .extend(parsed.into_iter().filter(|(_, it)| it.len() <= MAX_GLOBAL)),
                _ => records.extend(parsed),
            }
        }
        // Whoever writes the rest must not get a broken pipe.
        io::copy(self.stream.get_mut(), &mut io::sink()).cannot(|| "read it").map(|_| None)
    }

    /// The bytes of the member that was last returned.
    pub fn content(&mut self, member: &Member) -> Result<impl Read> {
        Filled::new(&mut self.stream, &member.pieces, member.size)
            .ok_or_else(|| damaged("a bad sparse map"))
    }

    /// Puts the cause in place of an error that reading a member's content has given.
    pub fn explain(&mut self, error: Error) -> Error {
        let has_ended =
            self.stream.limit() > 0 && self.stream.fill_buf().is_ok_and(<[u8]>::is_empty);
        self.has_ended |= has_ended;
        if has_ended { cut_short() } else { error }
    }

    fn begin(&mut self, size: u64) {
        self.stream.set_limit(size);
        self.padding = size.wrapping_neg() % BLOCK as u64;
    }

    fn bytes(&mut self, len: u64) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.stream.by_ref().take(len).read_to_end(&mut bytes).cannot(|| "read it")?;
        self.has_ended |= (bytes.len() as u64) < len;
        if (bytes.len() as u64) < len { Err(cut_short()) } else { Ok(bytes) }
    }

    /// `None` at the mark that ends the archive.
    fn next_header(&mut self) -> Result<Option<Header>> {
        self.stream.set_limit(self.stream.limit().saturating_add(self.padding));
        io::copy(&mut self.stream, &mut io::sink()).cannot(|| "read it")?;
        let is_member_whole = self.stream.limit() <= self.padding;
        self.begin(BLOCK as u64);
        let mut block = Vec::new();
        self.stream.read_to_end(&mut block).cannot(|| "read it")?;
        let is_first = !std::mem::replace(&mut self.has_begun, true);
        self.has_ended |= block.len() < BLOCK;
        let may_end = self.is_checked && is_member_whole && !is_first;
        if block == [0; BLOCK] || may_end && block.iter().all(|&byte| byte == 0) {
            return Ok(None);
        }
        if let Some(header) = parse_header(&block) {
            return Ok(Some(header));
        }
        Err(match OTHER_FORMATS.iter().find(|(start, ..)| block.starts_with(start)) {
            _ if !is_first && block.len() < BLOCK => cut_short(),
            _ if !is_first => damaged("a bad header"),
            Some((_, name, command)) => {
                err!(
                    Invalid,
                    "it is compressed with {name}; pipe it through `{command}` into `digestfs put --tar -`"
                )
            }
            None if block.is_empty() => {
                err!(Invalid, "it is empty; check the command that writes it")
            }
            None => {
                err!(
                    Invalid,
                    "it is not a tar archive; if it is compressed, it must be with gzip, xz, zstd or bzip2"
                )
            }
        })
    }

    fn member(&mut self, header: &Header, stored: u64, records: &Records) -> Result<Member> {
        let global = self.global.clone();
        let record = |key: &str| {
            records.get(key.as_bytes()).or(global.get(key.as_bytes())).filter(|it| !it.is_empty())
        };
        let number =
            |key| record(key).map(|it| pax::number(it).ok_or_else(|| damaged("a bad size")));
        let stored = number("size").unwrap_or(Ok(stored))?;
        let modified = match record("mtime") {
            Some(text) => pax::parse_time(text),
            // GNU tar writes a time before 1970 in two's complement.
            None => header.mtime().ok().map(|seconds| Time::new(seconds as i64, 0)),
        };
        let path = record("GNU.sparse.name").or(record("path")).cloned();
        let link = record("linkpath").cloned().or_else(|| Some(header.link_name_bytes()?.into()));
        let mut member = Member {
            kind: header.entry_type(),
            path: path.unwrap_or_else(|| header.path_bytes().into()),
            link: link.unwrap_or_default(),
            mode: header.mode().map_err(|_| damaged("a bad mode"))?,
            modified: modified.ok_or_else(|| damaged("a bad time"))?,
            is_undated: header.entry_type().is_dir()
                && record("comment").is_some_and(|it| it == super::UNDATED),
            size: stored,
            pieces: vec![[0, stored]],
        };
        if member.kind == EntryType::GNUSparse {
            (member.size, member.pieces) = self.gnu_map(header)?;
        }
        // A link, a device, a directory or a FIFO has no content, whatever its size says.
        self.begin(if (b'1'..=b'6').contains(&member.kind.as_byte()) { 0 } else { stored });
        if let Some(size) = number("GNU.sparse.realsize") {
            (member.size, member.pieces) = (size?, self.pax_map()?);
        } else if let Some(size) = number("GNU.sparse.size") {
            let map =
                record(pax::SPARSE_MAP).into_iter().flat_map(|map| map.split(|&byte| byte == b','));
            let numbers: Option<Vec<u64>> =
                map.filter(|text| !text.is_empty()).map(pax::number).collect();
            (member.size, member.pieces) =
                (size?, numbers.ok_or_else(|| damaged("a bad sparse map"))?.as_chunks().0.into());
        }
        Ok(member)
    }

    /// The map is in the header, and in as many further blocks as it needs.
    fn gnu_map(&mut self, header: &Header) -> Result<(u64, Vec<[u64; 2]>)> {
        let bad = || damaged("a bad sparse map");
        let parse = |entries: &[GnuSparseHeader]| {
            let used = entries.iter().filter(|entry| !entry.is_empty());
            let pieces = used.map(|entry| Some([entry.offset().ok()?, entry.length().ok()?]));
            pieces.collect::<Option<Vec<_>>>().ok_or_else(bad)
        };
        let header = header.as_gnu().ok_or_else(bad)?;
        let (mut pieces, mut goes_on) = (parse(&header.sparse)?, header.is_extended());
        self.begin(MAX_HEADER);
        while goes_on {
            let mut block = GnuExtSparseHeader::new();
            block.as_mut_bytes().copy_from_slice(&self.bytes(BLOCK as u64)?);
            pieces.extend(parse(block.sparse())?);
            goes_on = block.is_extended();
        }
        Ok((header.real_size().map_err(|_| bad())?, pieces))
    }

    /// The map fills the first blocks of the content: a count, and then two numbers a piece, one a line.
    fn pax_map(&mut self) -> Result<Vec<[u64; 2]>> {
        let mut map = self.stream.by_ref().take(MAX_HEADER);
        let mut number = || {
            let mut line = Vec::new();
            map.read_until(b'\n', &mut line).ok()?;
            pax::number(line.strip_suffix(b"\n")?)
        };
        let pieces =
            number().and_then(|count| (0..count).map(|_| Some([number()?, number()?])).collect());
        let padding = map.limit() % BLOCK as u64;
        self.bytes(padding)?;
        pieces.ok_or_else(|| damaged("a bad sparse map"))
    }
}

/// `None` unless `block` has the checksum of a header.
pub(super) fn parse_header(block: &[u8]) -> Option<Header> {
    let mut header = Header::from_byte_slice(<&[u8; BLOCK]>::try_from(block).ok()?).clone();
    let stated = header.cksum().ok()?;
    let fields = header.as_old_mut();
    fields.cksum.fill(b' ');
    // Some old programs summed signed bytes.
    let sums = header
        .as_bytes()
        .iter()
        .fold([0, 0], |[plain, signed], &it| [plain + i64::from(it), signed + i64::from(it as i8)]);
    // Nx, for one, leaves numbers blank.
    let fields = header.as_old_mut();
    for field in [&mut fields.mode[..], &mut fields.size, &mut fields.mtime] {
        if field.iter().all(|byte| matches!(byte, 0 | b' ')) {
            field[0] = b'0';
        }
    }
    // Other readers take the prefix of a name whatever the version says.
    if let [b'u', b's', b't', b'a', b'r', 0, version @ ..] = &mut header.as_mut_bytes()[257..265] {
        version.copy_from_slice(b"00");
    }
    sums.contains(&stated.into()).then_some(header)
}
