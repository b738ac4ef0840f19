//! Nothing is evicted without need.

use std::fs::{self, File};
use std::thread;
use std::time::Duration;

use rustix::process::Signal;

use super::common::*;
use crate::support::*;

/// A reservation is checked before it shows.
#[test]
fn nobody_evicts_for_a_size_that_is_about_to_be_refused() {
    let test = Sandbox::begin();
    let (sandbox, failpoints) = test.steered();
    sandbox.configure("max-size", "10M");
    let old = blobs(0..4, 64 * KIB);
    put_aged(&sandbox, &old);
    failpoints.set_background(false);
    let mount = sandbox.mount(&[]);
    let file = File::create(mount.path("staging/huge")).unwrap();
    failpoints.fail_disk(0, 0, &format!("stop measure the filesystem of {:?}", sandbox.store));
    // Started first: a child that closed its copy of `file` would wait for the stopped mount.
    let script = "echo ready; until [ -e go ]; do sleep 0.01; done; digestfs gc";
    let mut gc = test.spawn(test.program("sh").args(["-c", script]));
    eventually("the shell runs", || gc.stdout_so_far().contains("ready"));
    thread::scope(|scope| {
        let refused = scope.spawn(|| errno(file.set_len(1 << 40)));
        let stat = mount.worker().proc("stat");
        eventually("the mount stops", || fs::read_to_string(&stat).unwrap().contains(") T "));
        test.write("go", "");
        let collected = gc.wait();
        failpoints.heal_disk();
        mount.worker().signal(Signal::CONT);
        assert_eq!(refused.join().unwrap(), libc::ENOSPC);
        collected.ok();
    });
    assert_eq!(stored(&sandbox, &old), [true; 4]);
}

#[test]
fn growth_that_pins_and_holds_leave_no_room_for_evicts_nothing() {
    let sandbox = Sandbox::begin();
    sandbox.configure("max-size", "10M");
    let (kept, old) = (blobs(0..2, 3 * MIB), blobs(2..10, 128 * KIB));
    sandbox.run_with_input(&["put", "--pin", "keep", "-"], &kept[0].bytes).ok();
    sandbox.put(&kept[1]);
    let _holder = hold(&sandbox, &kept[1]);
    put_aged(&sandbox, &old);
    let mount = sandbox.mount(&[]);
    let file = File::create(mount.path("staging/growing")).unwrap();
    file.set_len(1500 << 10).unwrap();
    assert_eq!(errno(file.set_len(5 << 20)), libc::ENOSPC);
    assert_eq!(stored(&sandbox, &old), [true; 8]);
    file.set_len(3500 << 10).unwrap();
}

#[test]
fn a_mount_that_is_nearly_all_pinned_keeps_what_fits_and_stays_idle() {
    let test = Sandbox::begin();
    let (sandbox, failpoints) = test.steered();
    sandbox.configure("max-size", "10M");
    let (pinned, fresh) = (Blob::seeded(0, 9900 * KIB), Blob::seeded(1, 100 * KIB));
    sandbox.run_with_input(&["put", "--pin", "keep", "-"], &pinned.bytes).ok();
    let mount = sandbox.mount(&[]);
    mount.publish(&fresh).unwrap();
    // Each round of the audit looks at `quarantine/` once, and so does each scan.
    let count = |verb: &str| {
        let log = failpoints.disk_log();
        log.iter().filter(|line| line.starts_with(verb) && line.ends_with("quarantine\"")).count()
    };
    thread::sleep(Duration::from_millis(500));
    failpoints.watch_disk();
    // After a slow round, the mount rests for up to 50 seconds.
    within(Duration::from_secs(200), "the mount has made three rounds", || count("stat") >= 3);
    assert!(sandbox.stores(&fresh));
    assert!(count("open") <= 1, "{} scans", count("open"));
}

#[test]
fn a_directory_that_cannot_fit_evicts_nothing_and_one_that_repeats_itself_fits() {
    let sandbox = Sandbox::begin();
    sandbox.configure("max-size", "12M");
    let (pinned, old) = (Blob::seeded(0, 4 * MIB), blobs(1..9, 512 * KIB));
    sandbox.run_with_input(&["put", "--pin", "keep", "-"], &pinned.bytes).ok();
    put_aged(&sandbox, &old);
    for (directory, files) in [("over-the-limit", 15), ("beside-the-pin", 10)] {
        for blob in blobs(10..10 + files, 900 * KIB) {
            sandbox.write(format!("{directory}/{}", blob.hex), &blob.bytes);
        }
    }
    for copy in 0..4 {
        sandbox.write(format!("repeats/pinned{copy}"), &pinned.bytes);
        sandbox.write(format!("repeats/new{copy}"), Blob::seeded(99, MIB).bytes);
    }
    let mount = sandbox.mount(&[]);
    for way in [sandbox.clone(), sandbox.with_store(&mount.root)] {
        way.run(&["put", "over-the-limit"]).exits(2).says("over-the-limit");
        way.run(&["put", "beside-the-pin"]).exits(2).says("beside-the-pin");
        way.run(&["put", "repeats"]).ok();
        assert_eq!(stored(&sandbox, &old), [true; 8]);
    }
}
