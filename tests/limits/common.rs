//! What the tests of this crate share.

use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, SystemTime};

use crate::support::{Blob, Process, Sandbox, eventually};

pub const HOUR: Duration = Duration::from_secs(3600);

pub fn blobs(seeds: Range<u64>, size: usize) -> Vec<Blob> {
    seeds.map(|seed| Blob::seeded(seed, size)).collect()
}

/// Writes `blobs` to files, and gives their paths.
pub fn as_files(sandbox: &Sandbox, blobs: &[Blob]) -> Vec<String> {
    let write = |blob: &Blob| sandbox.write(format!("files/{}", blob.hex), &blob.bytes);
    blobs.iter().map(|blob| write(blob).to_str().unwrap().to_owned()).collect()
}

/// Stores `blobs` with one command, as if last used a second apart, in order, an hour ago.
pub fn put_aged(sandbox: &Sandbox, blobs: &[Blob]) {
    sandbox
        .spawn(sandbox.command(&["put", "--no-wait"]).args(as_files(sandbox, blobs)))
        .wait()
        .ok();
    let start = SystemTime::now() - HOUR;
    for (index, blob) in blobs.iter().enumerate() {
        set_last_use(sandbox, blob, start + Duration::from_secs(index as u64));
    }
}

pub fn last_use(sandbox: &Sandbox, blob: &Blob) -> SystemTime {
    fs::metadata(sandbox.object_file(&blob.hex)).unwrap().modified().unwrap()
}

pub fn set_last_use(sandbox: &Sandbox, blob: &Blob, time: SystemTime) {
    File::open(sandbox.object_file(&blob.hex)).unwrap().set_modified(time).unwrap();
}

pub fn stored(sandbox: &Sandbox, blobs: &[Blob]) -> Vec<bool> {
    blobs.iter().map(|blob| sandbox.stores(blob)).collect()
}

/// One number from `status`.
pub fn figure(sandbox: &Sandbox, name: &str) -> usize {
    sandbox.status()[name].as_u64().unwrap() as usize
}

/// The disk below `path`, as `du` counts it. What vanishes meanwhile counts as nothing.
pub fn du(path: &Path) -> usize {
    let own = fs::symlink_metadata(path).map_or(0, |meta| meta.blocks() as usize * 512);
    let entries = fs::read_dir(path).into_iter().flatten().flatten();
    own + entries.map(|entry| du(&entry.path())).sum::<usize>()
}

/// Holds `blob` until the process is dropped.
pub fn hold(sandbox: &Sandbox, blob: &Blob) -> Process {
    let mut command =
        sandbox.command(&["hold", &blob.hex, "--", "sh", "-c", "echo held; exec cat"]);
    let holder = sandbox.spawn(command.stdin(std::process::Stdio::piped()));
    eventually("the hold begins", || holder.stdout_so_far().contains("held"));
    holder
}

/// What a link in `refs/` or `pins/` points at.
pub fn link_to(blob: &Blob) -> String {
    format!("../by-digest/{}", blob.hex)
}

pub fn names_in(directory: &Path) -> Vec<String> {
    let entries = fs::read_dir(directory).unwrap();
    let mut names: Vec<_> =
        entries.map(|e| e.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}
