//! `v1/` and `v2/` are stores of those formats. Once released, one is never changed or made again.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use serde_json::json;

use crate::support::{Blob, Sandbox, Test};

const TREE: &str = "trees/9c19934145c88713a9a29d2fc256fb11cb50aa0d357ccc405851a26e8611b8a8";
const PACKED_TREE: &str = "trees/842f3131f1e9aee46b4244818d65510d1dd2bacffd5b33a5cdd544a8d6162bdc";
const TIMED_LISTING: &str = ". 755 1500000000.1234567890 \n./link 777 1500000000.1234567890 sub/file\n\
    ./sub 750 1500000000.1234567890 \n./sub/file 640 1500000000.1234567890 \nbuilt\n";

fn copy_of_fixture() -> Test {
    copy_of("v1")
}

pub fn copy_of(version: &str) -> Test {
    let sandbox = Sandbox::begin();
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/format").join(version);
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
    fs::write(sandbox.store.join("format"), "4\n").unwrap();
    sandbox.run(&["status"]).exits(2).says("newer");
    assert!(!sandbox.store.join("run").exists());
}

#[test]
fn a_store_of_format_2_is_read_and_so_are_packs() {
    let sandbox = copy_of("v2/store");
    let settings = sandbox.run(&["config", "--json"]).ok().json();
    assert_eq!((&settings["remote"], &settings["transfers"]), (&json!("az://cache/ci"), &json!(4)));
    sandbox.run(&["verify"]).ok();
    assert_eq!(sandbox.run(&["get", "pins/greeting"]).ok().stdout, "hello\n");

    // That remote has the tree's packs, and none of its plain keys.
    let remote = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/format/v2/remote");
    sandbox.configure("remote", &format!("file://{}", remote.display()));
    sandbox.run(&["get", PACKED_TREE, "copy"]).ok();
    assert_eq!(fs::read_to_string(sandbox.path("copy/sub/40")).unwrap(), "40\n");
}

#[test]
fn its_saves_and_its_tree_with_times_are_read() {
    let sandbox = copy_of("v2/store");
    sandbox.configure("remote", "none");
    let listing = |path: &str| {
        let script = format!("cd {path}; find . -printf '%p %m %T@ %l\\n' | sort; cat sub/file");
        assert_eq!(sandbox.shell(&script).ok().stdout, TIMED_LISTING, "{path}");
    };
    sandbox.write("sources/main.c", "int main;\n");
    let restore = ["restore", "none", "local", "--fallback", "cargo/", "--sources", "sources"];
    let taken = sandbox.run(&restore).exits(1).stdout;
    assert!(taken.ends_with("  cargo/main/1\n"), "{taken}");
    assert_eq!(sandbox.shell("stat -c %Y sources/main.c").ok().stdout, "1400000000\n");
    listing("local");
    sandbox.run(&["get", &format!("{}/target", &taken[..70]), "as-tree"]).ok();
    listing("as-tree");
    sandbox.run(&["gc", "--max-size", "1"]).ok();
    sandbox.run(&["get", "pins/timed", "pinned"]).ok();
    listing("pinned");

    let remote = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/format/v2/remote");
    for (number, command) in
        ["restore cargo/main/1", "restore --fallback cargo/ none", "get"].iter().enumerate()
    {
        let host = sandbox.with_store(sandbox.fresh_path("host"));
        host.configure("remote", &format!("file://{}", remote.display()));
        let tree =
            if *command == "get" { format!("{}/target", &taken[..70]) } else { String::new() };
        host.shell(&format!("digestfs {command} {tree} far{number}")).exits_within(0..=1);
        listing(&format!("far{number}"));
    }
}

#[test]
fn its_token_and_the_key_of_a_tool_are_read() {
    let sandbox = copy_of("v2/store");
    sandbox.configure("remote", "none");
    assert_eq!(sandbox.token(&["--read-only"]), "1".repeat(64));
    let far = sandbox.with_store("far");
    let remote = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/format/v2/remote");
    far.configure("remote", &format!("file://{}", remote.display()));
    for host in [&*sandbox, &far] {
        let found = host.serve(&[]).ask("GET", "/v8/artifacts/0f1e").is(200).says("artifact");
        assert_eq!(found.header("x-artifact-tag"), Some("signed="));
    }
}
