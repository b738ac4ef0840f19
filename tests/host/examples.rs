//! The scripts in examples/, and those in the README.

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

/// `.ci/packages` runs the first block, which installs. A directory stands in for the bucket.
#[test]
#[ignore = "needs root, npm, cargo, Go and gcc"]
fn the_readme_works_as_it_stands_for_two_jobs_on_new_hosts() {
    let test = Sandbox::begin();
    let blocks = include_str!("../../README.md").split("```sh\n").skip(2);
    let script = String::from_iter(blocks.map(|block| block.split_once("```").unwrap().0));
    let bucket = format!("file://{}", test.path("bucket").display());
    test.write(
        "job",
        script.replace("s3://bucket/ci", &bucket)
            + "digestfs push; digestfs status --json > ~/status",
    );
    for (name, text) in [
        (".gitignore", "node_modules\n/target\n/a.out\n/example\n"),
        ("package.json", r#"{"dependencies":{"local":"file:local"}}"#),
        ("local/package.json", r#"{"name":"local","version":"1.0.0"}"#),
        ("Cargo.toml", "[package]\nname = 'example'\nedition = '2021'\n"),
        ("src/main.rs", "fn main() {}"),
        ("go.mod", "module example\n"),
        ("main.go", "package main\nfunc main() {}"),
        ("hello.c", "//go:build ignore\n\nint main(void) { return 42; }"),
        ("gcc/bin/gcc", "#!/bin/sh\nexec /usr/bin/gcc \"$@\""),
    ] {
        test.write(format!("origin/{name}"), text);
    }
    let rustup = std::env::var("RUSTUP_HOME")
        .unwrap_or(format!("{}/.rustup", std::env::var("HOME").unwrap()));
    let tools = std::env::var("DIGESTFS_TOOLS").unwrap_or("/opt/digestfs-tools".into());
    let jobs = r#"export PATH=$PATH:$TOOLS/clients/bin GOTOOLCHAIN=local CGO_ENABLED=0 npm_config_offline=true
        unset DIGESTFS_STORE; ip link set lo up; top=$PWD; mkdir bucket; cd origin
        chmod +x gcc/bin/gcc; tar -cJf gcc.tar.xz -C gcc .; npm install --package-lock-only; cargo generate-lockfile
        git init -q; git add .; git -c user.name=a -c user.email=a@example.invalid commit -qm a
        for host in first second; do
            export HOME=$top/$host; mkdir ~; go telemetry off; cd $top; rm -rf work; git clone -q origin work; cd work
            unshare --pid --kill-child --mount-proc bash -e ../job
            test -e node_modules/local/package.json; target/debug/example; ./a.out || test $? = 42
        done"#;
    let mut command = test.program("unshare");
    command.args(["--net", "sh", "-ec", jobs]).env("RUSTUP_HOME", rustup).env("TOOLS", tools);
    assert_eq!(test.spawn(&mut command).wait().ok().stderr.matches("Compiling example").count(), 1);
    let status: serde_json::Value =
        serde_json::from_slice(&fs::read(test.path("second/status")).unwrap()).unwrap();
    assert_eq!(status["spaces"]["saves"]["hits"], 2);
    assert_ne!(status["spaces"]["go"]["hits"], 0);
}
