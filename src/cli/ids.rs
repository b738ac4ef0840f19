//! Lists of IDs, from the arguments and from standard input.

use std::ffi::OsStr;
use std::io::{self, BufRead, Read};
use std::os::unix::ffi::OsStrExt;

use anyhow::{Context, Result, bail};

use super::args::Ids;
use super::locator::Locator;

/// Space for a digest and the longest path, escaped.
const MAX_LINE: u64 = 16 << 10;

impl Ids {
    /// Reads them all first, so that a bad one stops the command before it has done anything.
    pub fn read(&self) -> Result<Vec<Locator>> {
        let mut ids = Vec::new();
        for argument in &self.ids {
            if argument == "-" {
                read_lines(io::stdin().lock(), &mut ids)?;
            } else {
                ids.push(Locator::parse(argument)?);
            }
        }
        Ok(ids)
    }
}

fn read_lines(mut input: impl BufRead, ids: &mut Vec<Locator>) -> Result<()> {
    for number in 1.. {
        let mut line = Vec::new();
        match (&mut input)
            .take(MAX_LINE)
            .read_until(b'\n', &mut line)
            .context("cannot read standard input")?
        {
            0 => break,
            read if read as u64 == MAX_LINE => {
                bail!(
                    "standard input, line {number}: longer than the limit of 16 KiB; give one ID a line"
                )
            }
            _ => {}
        }
        let line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&line);
        // Some programs end lines with a bare carriage return, which sha256sum would have escaped.
        for text in line.split(|&byte| byte == b'\r').map(trim) {
            if text.contains(&0) {
                bail!(
                    "standard input, line {number}: it has NUL bytes; save the list as UTF-8, one ID a line"
                );
            }
            if !text.is_empty() && !text.starts_with(b"#") {
                let id = Locator::parse(OsStr::from_bytes(text));
                ids.push(id.with_context(|| format!("standard input, line {number}"))?);
            }
        }
    }
    Ok(())
}

/// A name, or the file name on a line of sha256sum, need not be UTF-8.
fn trim(bytes: &[u8]) -> &[u8] {
    str::from_utf8(bytes).map_or(bytes.trim_ascii(), |text| text.trim().as_bytes())
}
