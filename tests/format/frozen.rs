//! `v1/` is a store of format 1. It is never changed or made again: a new format gets a new fixture.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use serde_json::json;

use crate::support::{Blob, Sandbox, Test};

const TREE: &str = "trees/9c19934145c88713a9a29d2fc256fb11cb50aa0d357ccc405851a26e8611b8a8";

fn copy_of_fixture() -> Test {
    let sandbox = Sandbox::begin();
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/format/v1");
    sandbox.spawn(sandbox.program("cp").arg("-R").arg(fixture).arg(&sandbox.store)).wait().ok();
    sandbox
}

#[test]
fn its_settings_objects_and_events_are_read() {
    let sandbox = copy_of_fixture();
    let report = sandbox.run(&["verify", "--json"]).ok().json();
    assert_eq!((&report["objects"], &report["findings"]), (&json!(8), &json!([])));
    let settings = sandbox.run(&["config", "--json"]).ok().json();
    assert_eq!(settings["max-size"], 10u64 << 30);
    assert_eq!(settings["min-free"], 1_000_000);
    assert_eq!(settings["remote"], "file:///nonexistent/remote");
    assert_eq!(sandbox.status()["objects"], 8);
    assert_eq!(sandbox.events_of("published").len(), 8);
    assert_eq!(sandbox.run(&["get", &Blob::of("hello\n").hex]).ok().stdout, "hello\n");
}

#[test]
fn its_tree_names_and_action_entry_are_served() {
    let sandbox = copy_of_fixture();
    sandbox.configure("remote", "none");
    let mount = sandbox.mount(&["--bazel"]);
    let read = |path: &str| fs::read_to_string(mount.path(path)).unwrap();
    assert_eq!(read("refs/greeting"), "hello\n");
    assert_eq!(read("pins/lease"), "leased\n");
    assert_eq!(fs::read_link(mount.path("pins/tools")).unwrap(), Path::new("..").join(TREE));
    assert_eq!(read("pins/tools/link"), "notes\n");
    assert_eq!(read("pins/tools/bin/run"), "#!/bin/sh\n");
    let mode = fs::metadata(mount.path("pins/tools/bin/run")).unwrap().permissions().mode();
    assert_eq!(mode & 0o111, 0o111);
    assert_eq!(fs::read_dir(mount.path("pins/tools/empty")).unwrap().count(), 0);
    let key = Blob::of("action").hex;
    assert_eq!(read(&format!("bazel/ac/{}/{key}", &key[..2])), "result\n");
    assert!(!mount.path("refs/expired").is_symlink());
}

#[test]
fn its_pins_protect() {
    let sandbox = copy_of_fixture();
    sandbox.run(&["gc", "--max-size", "1"]).ok();
    sandbox.run(&["has", "--local", TREE, &Blob::of("leased\n").hex]).ok();
    assert!(!sandbox.stores(&Blob::of("hello\n")));
}

#[test]
fn its_queued_uploads_go_up() {
    let sandbox = copy_of_fixture();
    assert_eq!(sandbox.status()["upload_queue"], 2);
    fs::create_dir(sandbox.path("remote")).unwrap();
    let remote = format!("file://{}", sandbox.path("remote").display());
    sandbox.configure("remote", &remote);
    sandbox.run(&["push"]).ok();
    let other = sandbox.with_store("other");
    other.configure("remote", &remote);
    let id = other.run(&["ref", "get", "queued"]).ok().stdout;
    assert_eq!(other.run(&["get", id.trim()]).ok().stdout, "queued\n");
}

#[test]
fn a_newer_format_is_refused_untouched() {
    let sandbox = copy_of_fixture();
    fs::write(sandbox.store.join("format"), "2\n").unwrap();
    sandbox.run(&["status"]).exits(2).says("newer");
    assert!(!sandbox.store.join("run").exists());
}
