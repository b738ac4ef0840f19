//! Checking that each entry of the store has a name and a kind that belong where it is.

use std::ffi::OsStr;

use super::finding::{Fault, Findings};
use crate::digest::Digest;
use crate::error::Result;
use crate::store::{Area, Dir, MOUNTS, Meta, Store, Upload, VOLUMES, fixed_dirs, sharded_dirs};

pub(super) fn check(store: &Store, findings: &Findings<'_>) -> Result<()> {
    let root = &store.root;
    let report = |dir: &Dir, name: &OsStr, meta: &Meta, fault: Fault| {
        findings.add(&dir.path().join(name), &fault, || store.set_aside(dir, name, meta));
    };

    // Quarantine first, since the other repairs need it.
    let areas = Area::all().map(Area::path).filter(|path| path.components().count() == 1);
    for name in areas.chain(fixed_dirs().chain([MOUNTS, VOLUMES]).map(Into::into)) {
        let name = name.as_path();
        match root.stat(name)? {
            Some(meta) if meta.kind.is_dir() => {}
            Some(_) if name == Area::Quarantine.path() => {
                findings.add(name, &Fault::NotADirectory, || root.remove(name));
            }
            Some(meta) => report(root, name.as_os_str(), &meta, Fault::NotADirectory),
            None => {}
        }
    }

    for sharded in sharded_dirs() {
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

    for area in Area::all().filter(|&area| area != Area::Quarantine) {
        let Some(dir) = store.area_dir(area)? else { continue };
        dir.scan(|name, meta| {
            let belongs = match area {
                Area::Objects(shard) => Digest::in_shard(shard, &name).is_some(),
                Area::Uploads => Upload::from_file_name(&name).is_some(),
                _ => area.key(&name).is_some(),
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
