//! The scripts in examples/.

use std::fs;

use crate::host::{ALICE, BOB, Host};
use crate::project_file;
use crate::servers::HttpCache;
use crate::support::{Blob, Outcome, Sandbox};

/// Its arguments for `cached-directory.sh` build `deps` from `lock`, and count that in `builds`.
const BUILD: &str = "lock deps sh -c 'echo >> builds; mkdir deps; cp lock deps/file'";

fn example(sandbox: &Sandbox, name: &str, arguments: &str) -> Outcome {
    sandbox.shell(&format!("exec {:?} {arguments}", project_file("examples").join(name)))
}

#[test]
fn a_directory_is_built_once_for_each_lockfile() {
    let test = Sandbox::begin();
    let job = |lock: &str| {
        test.write("lock", lock);
        let said = example(&test, "cached-directory.sh", BUILD).ok().stdout;
        assert_eq!(test.shell("cat deps/file; rm -r deps").ok().stdout, lock);
        assert_eq!(test.status()["pins"], serde_json::json!([]));
        said.split(' ').next().unwrap().to_owned()
    };
    assert_eq!(["a", "a", "b", "a"].map(job), ["built", "restored", "built", "restored"]);
    test.run(&["rm", &Blob::of("a").hex]).ok();
    assert_eq!(["a", "a"].map(job), ["built", "restored"]);
    assert_eq!(fs::read(test.path("builds")).unwrap().len(), 3);
}

#[test]
fn a_build_that_fails_is_not_cached() {
    let test = Sandbox::begin();
    test.put(&Blob::of("makes the store"));
    test.write("lock", "");
    example(&test, "cached-directory.sh", "lock deps sh -c 'mkdir deps; exit 7'").exits(7);
    assert_eq!(test.run(&["ref", "ls"]).ok().stdout, "");
    example(&test, "cached-directory.sh", BUILD).exits(2).says("remove it first");
}

#[test]
#[ignore = "needs root"]
fn one_user_restores_what_another_built() {
    let host = Host::begin();
    let _mount = host.mount_at("mnt", &["--allow-other"]);
    fs::copy(project_file("examples/cached-directory.sh"), host.path("example")).unwrap();
    let job =
        format!("echo a > lock; DIGESTFS_STORE=../../mnt sh ../../example {BUILD}; cat deps/file");
    let built = host.shell_as(ALICE, &job).ok().stdout;
    assert!(built.starts_with("built trees/"), "{built}");
    assert_eq!(host.shell_as(BOB, &job).ok().stdout, built.replace("built", "restored"));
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
