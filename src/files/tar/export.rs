//! Writing a tree as a pax archive.

use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use tar::{Builder, EntryType, Header};

use super::pax;
use crate::digest::{CHUNK, Digest};
use crate::error::{Context, Result};
use crate::files::Source;
use crate::files::export::flat_tree_of;
use crate::progress::Progress;
use crate::tree::{FlatTree, Kind, Properties, Time};

/// The most that the octal fields of a header can say.
const LARGEST_NUMBER: u64 = (1 << 33) - 1;

/// The caller holds the tree.
pub(crate) fn export(
    source: &dyn Source,
    root: Digest,
    out: &File,
    progress: &dyn Progress,
) -> Result<()> {
    let flat_tree = flat_tree_of(source, root)?;
    progress.expect(flat_tree.files().count() as u64);
    let mut archive =
        Archive { out: BufWriter::with_capacity(CHUNK, out), undated: Time::drawn_from(root) };
    let writing = || "write the archive";
    for folder in flat_tree.span(FlatTree::ROOT) {
        let (path, directory) = (
            Path::new(".").join(flat_tree.path(FlatTree::ROOT, folder)),
            flat_tree.directory(folder),
        );
        archive.begin(&path.join(""), None, directory.properties).cannot(writing)?;
        for entry in directory.entries().filter(|entry| !matches!(entry.kind, Kind::Directory(_))) {
            archive
                .begin(&path.join(&*entry.name), Some(&entry.kind), entry.properties)
                .cannot(writing)?;
            if let Kind::File { blob, .. } = entry.kind {
                let object = source.open(blob.digest)?;
                object
                    .file()
                    .map_or(Ok(()), |file| archive.content(file, blob.size))
                    .cannot(writing)?;
                progress.advance();
            }
        }
    }
    archive.end().cannot(writing)
}

/// A `Builder` would write the mark of the end also after a failure, and so pass half a tree for all.
struct Archive<W> {
    out: W,
    /// The time of what records none, as a mount shows it.
    undated: Time,
}

impl<W: Write> Archive<W> {
    /// Writes the headers of an entry. One without a kind is a directory.
    fn begin(
        &mut self,
        path: &Path,
        kind: Option<&Kind>,
        properties: Properties,
    ) -> io::Result<()> {
        let (kind, mode, size, link) = match kind {
            Some(Kind::File { blob, executable }) => {
                (EntryType::Regular, if *executable { 0o755 } else { 0o644 }, blob.size, "")
            }
            Some(Kind::Symlink(target)) => (EntryType::Symlink, 0o777, 0, &**target),
            _ => (EntryType::Directory, 0o755, 0, ""),
        };
        let time = properties.modified.unwrap_or(self.undated);
        let mut header = Header::new_ustar();
        header.set_entry_type(kind);
        header.set_mode(properties.mode().unwrap_or(mode));
        header.set_uid(0);
        header.set_gid(0);
        header.set_size(size);
        header.set_mtime(time.seconds.clamp(0, LARGEST_NUMBER as i64) as u64);

        let (exact_time, exact_size) = (pax::format_time(time), size.to_string());
        let mut records = vec![("mtime", exact_time.as_bytes())];
        records.extend((size > LARGEST_NUMBER).then_some(("size", exact_size.as_bytes())));
        let fields = header.as_old_mut();
        let texts = [
            ("path", path.as_os_str().as_bytes(), &mut fields.name),
            ("linkpath", link.as_bytes(), &mut fields.linkname),
        ];
        for (key, text, field) in texts {
            let fitting = text.len().min(field.len());
            field[..fitting].copy_from_slice(&text[..fitting]);
            records.extend((fitting < text.len()).then_some((key, text)));
        }
        header.set_cksum();
        records.extend((properties == Properties::OF_SAVE).then_some(("comment", super::UNDATED)));
        let mut extended = Builder::new(Vec::new());
        extended.append_pax_extensions(records)?;
        // The crate leaves this header without a name, which BusyBox and Node take for a fault.
        let (first, body) = extended.get_ref().split_at(super::BLOCK);
        let mut named = Header::from_byte_slice(first).clone();
        named.set_path("PaxHeader")?;
        named.set_mode(0o644);
        named.set_uid(0);
        named.set_gid(0);
        named.set_mtime(0);
        named.set_cksum();
        self.out.write_all(&[named.as_bytes(), body].concat())?;
        self.out.write_all(header.as_bytes())
    }

    fn content(&mut self, file: &File, size: u64) -> io::Result<()> {
        if io::copy(&mut file.take(size), &mut self.out)? < size {
            return Err(io::Error::other("a file of the tree is shorter than the tree says"));
        }
        self.zeros(size.wrapping_neg() as usize % super::BLOCK)
    }

    fn zeros(&mut self, len: usize) -> io::Result<()> {
        self.out.write_all(&[0; 2 * super::BLOCK][..len])
    }

    fn end(mut self) -> io::Result<()> {
        self.zeros(2 * super::BLOCK).and_then(|()| self.out.flush())
    }
}
