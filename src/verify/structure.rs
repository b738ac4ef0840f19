//! Checking that each entry of the store has a name and a kind that belong where it is.

use std::ffi::OsStr;
use std::path::Path;

use super::finding::{Fault, Findings};
use crate::digest::Digest;
use crate::error::Result;
use crate::store::{Bin, Dir, FIXED_DIRS, Meta, NameKey, Store, Upload};

pub(super) fn check(store: &Store, findings: &Findings<'_>) -> Result<()> {
    let root = store.root();
    let report = |dir: &Dir, name: &OsStr, meta: &Meta, fault: Fault| {
        findings.add(&dir.path().join(name), &fault, || store.set_aside(dir, name, meta));
    };

    // Quarantine first, since the other repairs need it.
    let bins = [Bin::Quarantine, Bin::Pins, Bin::Refs, Bin::Uploads].map(Bin::path);
    for name in bins.iter().map(|path| path.as_path()).chain(FIXED_DIRS.map(Path::new)) {
        match root.stat(name)? {
            Some(meta) if meta.kind.is_dir() => {}
            Some(_) if name == Bin::Quarantine.path() => {
                findings.add(name, &Fault::NotADirectory, || root.remove(name));
            }
            Some(meta) => report(root, name.as_os_str(), &meta, Fault::NotADirectory),
            None => {}
        }
    }

    for sharded in ["cas", "ac"] {
        let Some(dir) = root.dir(sharded)? else { continue };
        dir.scan(|name, meta| {
            let is_digit = |byte: &u8| matches!(byte, b'0'..=b'9' | b'a'..=b'f');
            if name.len() != 2 || !name.as_encoded_bytes().iter().all(is_digit) {
                report(&dir, &name, &meta, Fault::Stray);
            } else if !meta.kind.is_dir() {
                report(&dir, &name, &meta, Fault::NotADirectory);
            }
            Ok(())
        })?;
    }

    for bin in Bin::all().filter(|&bin| bin != Bin::Quarantine) {
        let Some(dir) = store.bin_dir(bin)? else { continue };
        dir.scan(|name, meta| {
            let belongs = match bin {
                Bin::Objects(shard) => Digest::in_shard(shard, &name).is_some(),
                Bin::Uploads => Upload::from_file_name(&name).is_some(),
                _ => NameKey::from_entry(bin, &name).is_some(),
            };
            if !belongs {
                report(&dir, &name, &meta, Fault::Stray);
            } else if !meta.is_file() {
                report(&dir, &name, &meta, Fault::NotAFile);
            }
            Ok(())
        })?;
    }
    Ok(())
}
