//! The indexes in which jobs remember what their files hold. They are hints that last for one boot, so
//! nothing here is synced, and their reader refuses one that is cut short.

use std::cmp::Reverse;
use std::io::Write;
use std::path::Path;

use rustix::fs::OFlags;

use super::{Dir, RUN};
use crate::digest::Digest;
use crate::error::{Context, Result};

const DIRECTORY: &str = "indexes";
const MAX_COUNT: usize = 256;
/// Of all together. That is some three million files.
const MAX_BYTES: u64 = 256 << 20;

fn run_directory(store: &Path) -> Result<Dir> {
    Dir::open_root(store).cannot(|| format!("open the store {store:?}"))?.require_dir(RUN)
}

pub(crate) fn read(store: &Path, slot: Digest) -> Result<Option<Vec<u8>>> {
    run_directory(store)?.read(format!("{DIRECTORY}/{slot}"), MAX_BYTES)
}

/// Drops the oldest, so that all take at most a 32nd of the cache's `capacity`.
pub(crate) fn write(store: &Path, slot: Digest, bytes: &[u8], capacity: u64) -> Result<()> {
    let (run, name) = (run_directory(store)?, slot.to_string());
    run.make_dir(DIRECTORY)?;
    let (indexes, mut others) = (run.require_dir(DIRECTORY)?, Vec::new());
    indexes.remove(&name)?;
    let Some(mut room) = MAX_BYTES.min(capacity / 32).checked_sub(bytes.len() as u64) else {
        return Ok(());
    };
    indexes.scan(|name, meta| {
        others.push((name, meta));
        Ok(())
    })?;
    others.sort_by_key(|(_, meta)| Reverse(meta.used));
    for (count, (other, meta)) in (1..).zip(others) {
        match room.checked_sub(meta.disk).filter(|_| count < MAX_COUNT) {
            Some(left) => room = left,
            None => indexes.remove(other)?,
        }
    }
    let written = indexes.open_writable(&name, OFlags::CREATE | OFlags::EXCL)?.write_all(bytes);
    written
        .inspect_err(|_| drop(indexes.remove(&name)))
        .cannot(|| format!("write the index {slot}"))
}
