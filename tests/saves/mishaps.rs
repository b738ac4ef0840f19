//! Writers and collectors in the middle of a save or a restore.

use std::fs;

use super::lay_out;
use crate::support::{Blob, MIB, Sandbox, eventually};

#[test]
fn a_file_that_changes_is_read_again() {
    let test = Sandbox::begin();
    let (host, failpoints) = test.steered();
    // The last keeps its size and its time, and the others cross the size for packs of their own.
    for (before, after) in [(10, 3 * MIB), (3 * MIB, 10), (10, 10)] {
        test.write("work/file", Blob::seeded(1, before).bytes);
        test.shell("touch -d 2020-01-01 work/file").ok();
        let opened = failpoints.pause("member-opened");
        let mut save = host.start(&["save", "key", "work"]);
        opened.wait_until_reached();
        test.write("work/file", Blob::seeded(2, after).bytes);
        test.shell(&format!(
            "test {before} != {after} || touch -d 2020-01-01 work/file; chmod {:o} work/file",
            0o600 + after % 64
        ))
        .ok();
        opened.resume();
        save.wait().ok();
        test.shell("rm -rf copy; digestfs restore key copy").ok();
        assert_eq!(test.describe("copy"), test.describe("work"));
    }
}

#[test]
fn a_file_that_never_stops_changing_fails_the_save() {
    let test = Sandbox::begin();
    let (host, failpoints) = test.steered();
    test.write("work/log", "");
    let mut opened = failpoints.pause("member-opened");
    let mut save = host.start(&["save", "key", "work"]);
    for number in 0.. {
        eventually("it reads or gives up", || opened.is_reached() || !save.is_running());
        if !opened.is_reached() {
            break;
        }
        test.write("work/log", number.to_string());
        opened = opened.resume_until_next();
    }
    save.wait().exits(2).says("keeps changing");
    assert_eq!(test.run(&["key", "ls"]).ok().stdout, "");
}

#[test]
fn a_file_that_vanishes_is_skipped() {
    let test = Sandbox::begin();
    let (host, failpoints) = test.steered();
    test.shell("mkdir work; echo a > work/a; echo b > work/b; echo c > work/c").ok();
    let opened = failpoints.pause("member-opened");
    let mut save = host.start(&["save", "key", "work"]);
    opened.wait_until_reached();
    fs::remove_file(test.path("work/b")).unwrap();
    opened.resume();
    save.wait().ok().says("has vanished");
    test.shell("digestfs restore key copy; diff -r work copy").ok();
}

#[test]
fn no_collector_takes_a_part_of_a_save_or_restore_in_progress() {
    let test = Sandbox::begin();
    lay_out(&test);
    let (host, failpoints) = test.steered();
    let mount = host.mount(&[]);
    for host in [&host, &host.with_store(&mount.root)] {
        for (point, command) in [
            ("name-checked", ["save", "key", "work"]),
            ("save-checked", ["restore", "key", "copy"]),
        ] {
            let pause = failpoints.pause(point);
            let mut job = host.start(&command);
            pause.wait_until_reached();
            let report = test.run(&["gc", "--max-size", "1", "--json"]).ok().json();
            assert!(report["usage_bytes"].as_u64() > Some(13 << 20));
            pause.resume();
            job.wait().ok();
        }
        assert_eq!(test.describe("copy"), test.describe("work"));
    }
}

#[test]
fn what_changes_its_kind_during_a_save_is_skipped_and_no_symlink_is_followed() {
    let test = Sandbox::begin();
    let (host, failpoints) = test.steered();
    test.shell("mkdir -p work/dir outside; echo in | tee work/dir/file work/file > work/kept; echo out > outside/file").ok();
    let scanned = failpoints.pause("paths-scanned");
    let mut save = host.start(&["save", "key", "work"]);
    scanned.wait_until_reached();
    test.shell("rm -r work/dir work/file; ln -s ../outside work/dir; mkdir work/file").ok();
    scanned.resume();
    save.wait().ok().says("has vanished");
    assert_eq!(
        test.shell("digestfs restore key copy >&2; grep -R . copy").ok().stdout,
        "copy/kept:in\n"
    );
}

#[test]
fn a_store_that_is_just_being_made_is_a_miss() {
    let test = Sandbox::begin();
    test.write("store/.format.1f", "1\n");
    test.run(&["restore", "key", "copy"]).exits(1).says("there is no save");
}
