//! Setting up hosts and remotes, and watching them.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use crate::servers::HttpCache;
use crate::support::{Blob, Mount, Process, Sandbox, Test, eventually};

/// A test whose store has a fresh HTTP cache as its remote.
pub fn begin() -> (Test, HttpCache) {
    let (host, server) = (Sandbox::begin(), HttpCache::start());
    host.configure("remote", &server.url());
    (host, server)
}

/// Another store, with this remote.
pub fn join(sandbox: &Sandbox, remote: &str) -> Sandbox {
    let host = sandbox.with_store(sandbox.fresh_path("host"));
    host.configure("remote", remote);
    host
}

pub fn key(hex: &str) -> String {
    format!("/cas/{}", hex.trim_start_matches("trees/"))
}

/// Makes a blob that only the remote has.
pub fn offer(server: &HttpCache, seed: u64, size: usize) -> Blob {
    let blob = Blob::seeded(seed, size);
    server.insert(&key(&blob.hex), blob.bytes.clone());
    blob
}

pub fn has(server: &HttpCache, blob: &Blob) -> bool {
    server.entry(&key(&blob.hex)).is_some_and(|bytes| bytes == blob.bytes)
}

pub fn cat(host: &Sandbox, path: impl AsRef<Path>) -> Process {
    host.spawn(host.program("cat").arg(path.as_ref()))
}

#[track_caller]
pub fn assert_reads(reader: &mut Process, blob: &Blob) {
    eventually("the reader ends", || !reader.is_running());
    assert!(reader.wait().ok().bytes == blob.bytes, "wrong bytes");
}

/// Waits until the daemon has a thread for each of `count` requests that need the remote.
pub fn await_waiters(mount: &Mount, count: usize) {
    eventually("the readers wait", || {
        let threads = fs::read_dir(mount.worker().proc("task")).unwrap();
        let names = threads.flatten().flat_map(|task| fs::read(task.path().join("comm")));
        names.filter(|name| name == b"remote\n").count() >= count
    });
}

/// The files of [`sample_tree`]: `top`, `a/inner`, `a/deep/run` and `b/other`.
pub fn sample_files() -> [Blob; 4] {
    ["top\n", "inner\n", "#!/bin/sh\necho ran\n", "other\n"].map(Blob::of)
}

pub fn sample_tree(host: &Sandbox) -> PathBuf {
    let root = host.fresh_path("tree");
    for (name, blob) in ["top", "a/inner", "a/deep/run", "b/other"].iter().zip(sample_files()) {
        host.write(root.join(name), blob.bytes);
    }
    fs::set_permissions(root.join("a/deep/run"), fs::Permissions::from_mode(0o755)).unwrap();
    fs::write(root.join("nothing"), "").unwrap();
    fs::create_dir(root.join("empty")).unwrap();
    symlink("top", root.join("link")).unwrap();
    root
}

/// Uploads a directory from another host, as format 1 and other tools do: each member under its own key, and no packs.
pub fn offer_loose_tree(sandbox: &Sandbox, server: &HttpCache, directory: &Path) -> String {
    let (publisher, before) = (join(sandbox, &server.url()), server.paths());
    let tree = publisher.put_loose_tree(directory);
    publisher.run(&["push"]).ok();
    let is_index = |path: &&String| path.starts_with("/ac/") && !before.contains(path);
    server.paths().iter().filter(is_index).for_each(|path| server.remove(path));
    tree
}
