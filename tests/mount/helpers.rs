//! What the tests of this crate share.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use memmap2::{Mmap, MmapMut};

use crate::support::{KIB, MIB, Sandbox};

/// Mount arguments for both ways of reading. They differ only for root.
pub const READ_PATHS: [&[&str]; 2] = [&[], &["--no-passthrough"]];
/// One size on each side of that from which an object may be passed through.
pub const SIZES: [usize; 2] = [20 * KIB, MIB + 1];

pub fn map(file: &File) -> Mmap {
    // SAFETY: whether these bytes can change is what the tests are there to find out.
    unsafe { Mmap::map(file) }.unwrap()
}

pub fn map_mut(file: &File) -> MmapMut {
    // SAFETY: only the test that made the file writes to it.
    unsafe { MmapMut::map_mut(file) }.unwrap()
}

pub fn create_readable(path: impl AsRef<Path>) -> File {
    File::options().read(true).write(true).create(true).truncate(true).open(path).unwrap()
}

/// The names in a directory, sorted.
pub fn names(directory: impl AsRef<Path>) -> Vec<String> {
    let entries = fs::read_dir(directory).unwrap();
    let mut names: Vec<_> =
        entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

pub fn xattr(path: &Path, name: &str) -> io::Result<Vec<u8>> {
    let mut value = [0; 128];
    let len = rustix::fs::getxattr(path, name, &mut value[..])?;
    Ok(value[..len].to_vec())
}

pub fn text(path: &Path) -> &str {
    path.to_str().unwrap()
}

/// The digests that `ls` prints.
pub fn listed(sandbox: &Sandbox) -> Vec<String> {
    sandbox.run(&["ls"]).ok().stdout.lines().map(|line| line[..64].to_owned()).collect()
}

/// The code and path of each finding of a `verify` that exits with `code`.
#[track_caller]
pub fn findings(sandbox: &Sandbox, code: i32) -> Vec<(String, String)> {
    let report = sandbox.run(&["verify", "--json"]).exits(code).json();
    let describe = |finding: &serde_json::Value| {
        assert!(finding["cure"].as_str().unwrap().contains("digestfs verify --repair"));
        let [code, path] = ["code", "path"].map(|key| finding[key].as_str().unwrap().to_owned());
        (code, path)
    };
    report["findings"].as_array().unwrap().iter().map(describe).collect()
}

/// Puts bytes into the store by hand, under any digest.
pub fn plant(sandbox: &Sandbox, hex: &str, bytes: &[u8]) {
    sandbox.write(sandbox.object_file(hex), bytes);
}

pub fn evict_all(sandbox: &Sandbox) {
    sandbox.run(&["gc", "--max-size", "1"]).ok();
}
