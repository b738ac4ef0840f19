//! Lists of IDs, from the arguments and from standard input.

use std::io::{self, BufRead, Read};

use anyhow::{Context, Result, bail};

use super::args::Ids;
use crate::id::Id;

/// Room for a digest and the longest path, escaped.
const LONGEST_LINE: u64 = 16 << 10;

impl Ids {
    /// Reads them all first, so that a bad one stops the command before it has done anything.
    pub fn read(&self) -> Result<Vec<Id>> {
        let mut ids = Vec::new();
        for argument in &self.ids {
            if argument == "-" {
                read_lines(io::stdin().lock(), &mut ids)?;
            } else {
                ids.push(argument.to_string_lossy().parse()?);
            }
        }
        Ok(ids)
    }
}

fn read_lines(mut input: impl BufRead, ids: &mut Vec<Id>) -> Result<()> {
    for number in 1.. {
        let mut line = Vec::new();
        match (&mut input)
            .take(LONGEST_LINE)
            .read_until(b'\n', &mut line)
            .context("cannot read standard input")?
        {
            0 => break,
            read if read as u64 == LONGEST_LINE => {
                bail!(
                    "standard input, line {number}: longer than the limit of 16 KiB; give one ID a line"
                )
            }
            _ => {}
        }
        // Only the file name on a line of sha256sum may fail to be UTF-8, and that is not needed.
        let line = String::from_utf8_lossy(&line);
        // Some programs end lines with a bare carriage return, which sha256sum would have escaped.
        for text in line.trim_start_matches('\u{feff}').split('\r').map(str::trim) {
            if text.contains('\0') {
                bail!(
                    "standard input, line {number}: it has NUL bytes; save the list as UTF-8, one ID a line"
                );
            }
            if !text.is_empty() && !text.starts_with('#') {
                ids.push(text.parse().with_context(|| format!("standard input, line {number}"))?);
            }
        }
    }
    Ok(())
}
