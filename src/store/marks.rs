//! Which copies have been hashed since the machine started, for mounts that have no daemon to remember.

use std::collections::HashSet;
use std::io::Write;

use rustix::fs::OFlags;

use super::Meta;
use super::Store;
use crate::digest::Digest;
use crate::error::{Context, Result};

const FILE: &str = "checked";
/// When the file has grown to this, it starts anew.
const MAX_BYTES: u64 = 4 << 20;

/// Stands for one copy of one object, until power is lost.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Mark([u8; 16]);

impl Store {
    /// Gives the mark of a copy.
    pub fn marker(&self) -> Result<impl Fn(Digest, &Meta) -> Mark + use<>> {
        const BOOT: &str = "/proc/sys/kernel/random/boot_id";
        let boot = std::fs::read(BOOT).cannot(|| format!("read {BOOT}"))?;
        Ok(move |digest: Digest, meta: &Meta| {
            let hash =
                Digest::of([&boot, &digest.as_bytes()[..], &meta.checked_as().to_bytes()].concat());
            Mark(std::array::from_fn(|index| hash.as_bytes()[index]))
        })
    }

    /// Takes those out of `marks` that are on record.
    pub fn strike_known(&self, marks: &mut HashSet<Mark>) -> Result<()> {
        let bytes =
            self.locks.run.read(FILE, MAX_BYTES + 16 * marks.len() as u64)?.unwrap_or_default();
        bytes.as_chunks().0.iter().for_each(|&known| _ = marks.remove(&Mark(known)));
        Ok(())
    }

    pub fn forget_marks(&self) -> Result<()> {
        let run = &self.locks.run;
        run.stat(FILE)?.map_or(Ok(()), |_| run.remove(FILE))
    }

    /// Records `new`. If that takes starting anew, `kept` stay on record.
    pub fn record_marks(&self, new: &[Mark], kept: &[Mark]) -> Result<()> {
        let run = &self.locks.run;
        // A write that failed halfway would put all later marks out of step.
        let is_spent =
            run.stat(FILE)?.is_some_and(|meta| meta.size >= MAX_BYTES || meta.size % 16 != 0);
        let (flags, kept) =
            if is_spent { (OFlags::TRUNC, kept) } else { (OFlags::empty(), &[][..]) };
        let bytes = Vec::from_iter(kept.iter().chain(new).flat_map(|mark| mark.0));
        let mut file = run.open_writable(FILE, flags | OFlags::CREATE | OFlags::APPEND)?;
        file.write_all(&bytes).cannot(|| format!("write {:?}", run.path().join(FILE)))
    }
}
