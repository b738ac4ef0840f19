//! `config` and `config.toml`.

use std::fs;

use serde_json::json;

use super::common::*;
use crate::support::*;

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let sandbox = Sandbox::begin();
    sandbox.configure("sync", "true");
    let plain = "max-size = \"10G\"\nmin-free = \"1GB\"\nmax-age = \"2h\"\nsync = false\nverify-reads = false\n";
    let expected = json!({
        "max-size": 10u64 << 30, "min-free": 1_000_000_000, "max-age": "2h", "sync": false,
        "verify-reads": false, "remote": null, "upload": true, "instance-credentials": false,
        "transfers": "default",
    });
    for text in [
        plain.to_owned(),
        plain.replace('\n', "\r\n"),
        format!("\u{feff}{plain}"),
        format!("# limits\n\n{}", plain.replace('\n', "  # why\n\t")),
        plain.replace('"', "'").replace(" = ", "=").trim_end().to_owned(),
        plain.replace("10G", " 10 gib").replace("1GB", "1000 mb").replace("2h", "120M"),
        plain.replace("\"10G\"", "10_737_418_240").replace("false", "\"No\""),
    ] {
        sandbox.write("store/config.toml", &text);
        assert_eq!(sandbox.run(&["config", "--json"]).ok().json(), expected, "{text:?}");
    }
}

#[test]
fn sizes_are_read_as_people_type_them_and_shown_so_that_they_read_back() {
    let sandbox = Sandbox::begin();
    let value = || sandbox.run(&["config", "--json", "max-size"]).ok().json();
    for (typed, bytes) in [
        ("10G", 10u64 << 30),
        ("10GiB", 10 << 30),
        ("10 gb", 10_000_000_000),
        ("1.5T", 3 << 39),
        ("4097", 4097),
    ] {
        sandbox.configure("max-size", typed);
        assert_eq!(value(), bytes, "{typed}");
        sandbox.configure("max-size", &sandbox.run(&["config", "max-size"]).ok().stdout);
        assert_eq!(value(), bytes, "{typed}, shown and set again");
    }
    sandbox.configure("max-size", "none");
    assert!(value().is_null());
}

#[test]
fn a_bad_value_names_its_key_and_line() {
    let sandbox = Sandbox::begin();
    sandbox.configure("sync", "true");
    for (line, key) in [
        ("max-size = \"lots\"", "max-size"),
        ("max-size = 10G", "max-size"),
        ("max-size = \"1,5G\"", "max-size"),
        ("max-size = -1", "max-size"),
        ("max-size = \"99999999P\"", "max-size"),
        ("min-free = 1.5", "min-free"),
        ("max-age = 30", "max-age"),
        ("verify-reads = \"maybe\"", "verify-reads"),
        ("max_size = \"1G\"", "max_size"),
        ("sync = false", "sync"),
    ] {
        sandbox.write("store/config.toml", format!("# limits\r\nsync = true\r\n{line}\r\n"));
        sandbox.run(&["status"]).exits(2).says("config.toml").says("line 3").says(key);
    }
}

#[test]
fn setting_keeps_comments_mends_a_bad_value_and_refuses_one() {
    let sandbox = Sandbox::begin();
    sandbox.run(&["config", "max-size", "lots"]).exits(2).says("max-size");
    sandbox.run(&["config", "max-sise", "1G"]).exits(2).says("max-sise");
    assert!(!sandbox.store.exists());
    sandbox.configure("sync", "true");
    let file = sandbox.write("store/config.toml", "# ours\nmax-size = \"lots\" # half the disk\n");
    sandbox.configure("max-size", "2G");
    assert_eq!(fs::read_to_string(file).unwrap(), "# ours\nmax-size = \"2G\" # half the disk\n");
}

#[test]
fn a_running_mount_adopts_a_new_limit_and_outlives_a_faulty_file() {
    let sandbox = Sandbox::begin();
    put_aged(&sandbox, &blobs(0..16, 256 * KIB));
    let mount = sandbox.mount(&[]);
    sandbox.configure("max-size", "2M");
    eventually("the mount evicts", || du(&sandbox.store.join("cas")) <= 2 * MIB);
    sandbox.write("store/faulty", "max-size = \"lots\"\n");
    fs::rename(sandbox.path("store/faulty"), sandbox.path("store/config.toml")).unwrap();
    eventually("the mount complains", || mount.log().contains("line 1: max-size"));
    assert_eq!(errno(mount.publish(&Blob::seeded(99, 3 * MIB))), libc::ENOSPC);
}

#[test]
fn sync_false_skips_every_sync() {
    let sandbox = Sandbox::begin();
    let (steered, failpoints) = sandbox.steered();
    for (seed, sync) in [(0, true), (1, false)] {
        sandbox.configure("sync", &sync.to_string());
        failpoints.watch_disk();
        steered.put(&Blob::seeded(seed, KIB));
        assert_eq!(failpoints.disk_log().iter().any(|line| line.starts_with("sync")), sync);
    }
}

#[test]
fn verify_reads_false_leaves_damage_to_verify() {
    let sandbox = Sandbox::begin();
    let blob = Blob::seeded(0, KIB);
    sandbox.put(&blob);
    sandbox.damage(&blob.hex);
    sandbox.configure("verify-reads", "false");
    let trusting = sandbox.mount(&[]);
    assert_ne!(fs::read(trusting.object(&blob)).unwrap(), blob.bytes);
    sandbox.run(&["verify"]).exits(4);
    sandbox.configure("verify-reads", "true");
    assert!(!sandbox.mount(&[]).serves(&blob));
}

#[test]
fn a_remote_with_a_huge_address_is_refused_briefly() {
    let sandbox = Sandbox::begin();
    sandbox.put(&Blob::of("any"));
    let setting = format!("remote = \"file:///{}\"\n", "x".repeat(900_000));
    sandbox.write(sandbox.store.join("config.toml"), setting);
    for command in ["status", "config"] {
        let refused = sandbox.run(&[command]).exits(2).says("longer than");
        assert!(refused.stdout.len() + refused.stderr.len() < 2000);
    }
}
