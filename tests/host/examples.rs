//! The scripts in examples/.

use std::fs;

use super::project_file;
use crate::servers::HttpCache;
use crate::support::{Blob, Outcome, Sandbox};

fn example(sandbox: &Sandbox, name: &str, arguments: &str) -> Outcome {
    sandbox.shell(&format!("exec {:?} {arguments}", project_file("examples").join(name)))
}

#[test]
#[ignore = "needs curl"]
fn a_download_is_checked_and_made_once() {
    let test = Sandbox::begin();
    let (mount, server) = (test.mount_at("mnt", &[]), HttpCache::start());
    let blob = Blob::seeded(1, 300_000);
    let path = format!("/cas/{}", blob.hex);
    let download = |mount: &str, digest: &str| {
        example(&test, "verified-download.sh", &format!("{mount} {digest} {}{path}", server.url()))
    };
    download("mnt", &blob.hex).exits(22);
    server.insert(&path, "something else");
    download("mnt", &blob.hex).exits(1).says("Bad message");
    download(".", &blob.hex).exits(2).says("not a digestfs mount");
    download("mnt", ".").exits(2).says("not a SHA-256");
    assert!(!mount.serves(&blob));
    assert_eq!(fs::read_dir(mount.path("staging")).unwrap().count(), 0);

    server.insert(&path, blob.bytes.clone());
    for _ in 0..2 {
        let printed = download("mnt", &blob.hex).ok().stdout;
        assert!(fs::read(test.path(printed.trim_end())).unwrap() == blob.bytes);
    }
    assert_eq!(server.count("GET", &path), 3);
}

#[test]
fn a_toolchain_runs_from_a_tree_mount_and_outlasts_a_collection() {
    let test = Sandbox::begin();
    test.write("toolchain/bin/compile", "#!/bin/sh\ncat \"$TOOLCHAIN/share/version\"; exit 3\n");
    test.write("toolchain/share/version", "14");
    test.shell("chmod +x toolchain/bin/compile; mkdir tmp").ok();
    let tree = test.put_tree("toolchain");
    let sandbox = test.with_variable("TMPDIR", test.path("tmp").display());
    let job = format!("{tree} sh -c 'digestfs gc --max-size 1K >&2; compile'");
    assert_eq!(example(&sandbox, "with-toolchain.sh", &job).exits(3).stdout, "14");
    example(&sandbox, "with-toolchain.sh", &format!("{} true", Blob::of("absent").hex)).exits(1);
    assert_eq!(fs::read_dir(test.path("tmp")).unwrap().count(), 0);
    assert_eq!(test.status()["mounts"], serde_json::json!([]));
}
