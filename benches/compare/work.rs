//! The files that are worked on, the ways of reading them, and the peers' mounts.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use crate::support::{Blob, KIB, MIB, Process, Sandbox, eventually};
use crate::timing::timed;

pub const GIB: u64 = 1 << 30;

/// `count` distinct files of 4 KiB, fifty to a directory. Gives their paths from `root`, and them.
pub fn small_files(root: &Path, count: u64) -> Vec<(PathBuf, Blob)> {
    let make = |number: u64| {
        let (path, blob) =
            (PathBuf::from(format!("d{}/f{number}", number / 50)), Blob::seeded(number, 4 * KIB));
        fs::create_dir_all(root.join(&path).parent().unwrap()).unwrap();
        fs::write(root.join(&path), &blob.bytes).unwrap();
        (path, blob)
    };
    (0..count).map(make).collect()
}

/// Writes a file of random bytes, and gives its digest.
pub fn large_file(path: &Path, seed: u64, size: u64) -> String {
    use sha2::Digest;
    let (mut file, mut hash) = (File::create(path).unwrap(), sha2::Sha256::new());
    let (mut random, mut chunk) = (fastrand::Rng::with_seed(seed), vec![0; MIB]);
    for _ in 0..size / MIB as u64 {
        random.fill(&mut chunk);
        hash.update(&chunk);
        file.write_all(&chunk).unwrap();
    }
    file.sync_all().unwrap();
    hex::encode(hash.finalize())
}

/// Opens, stats, reads in pieces of `buffer`'s size, and closes.
fn read_file(path: &Path, buffer: &mut [u8]) {
    let mut file = File::open(path).unwrap();
    let mut left = file.metadata().unwrap().len();
    while let read @ 1.. = file.read(buffer).unwrap() {
        left -= read as u64;
    }
    assert_eq!(left, 0, "{path:?} was cut short");
}

pub fn read_all(paths: &[PathBuf]) -> Duration {
    let mut buffer = vec![0; 128 * KIB];
    timed(|| paths.iter().for_each(|path| read_file(path, &mut buffer)))
}

/// Lists `root` and reads all below it. Gives the number of files.
pub fn walk_and_read(root: &Path, buffer: &mut [u8]) -> usize {
    let entries: Vec<_> = fs::read_dir(root).unwrap().map(Result::unwrap).collect();
    let visit = |entry: &fs::DirEntry| {
        if entry.file_type().unwrap().is_dir() {
            return walk_and_read(&entry.path(), buffer);
        }
        read_file(&entry.path(), buffer);
        1
    };
    entries.iter().map(visit).sum()
}

/// Lets the disk finish what an earlier round left it.
pub fn quiesce() {
    rustix::fs::sync();
}

/// Another FUSE filesystem, served by a child.
pub struct PeerMount {
    pub root: PathBuf,
    _daemon: Process,
}

impl PeerMount {
    /// `command` stays in the foreground, and takes the mount point as its last argument.
    pub fn start(sandbox: &Sandbox, command: &mut Command) -> Self {
        let root = sandbox.fresh_path("peer");
        fs::create_dir(&root).unwrap();
        let device = || fs::metadata(&root).unwrap().dev();
        let (below, mut daemon) = (device(), sandbox.spawn(command.arg(&root)));
        eventually("the peer has mounted", || {
            assert!(daemon.is_running(), "{}", daemon.stderr_so_far());
            device() != below
        });
        Self { root, _daemon: daemon }
    }
}

impl Drop for PeerMount {
    fn drop(&mut self) {
        let _ = Command::new("fusermount3").arg("-uz").arg(&self.root).status();
    }
}
