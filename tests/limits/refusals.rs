//! Nothing is evicted without need.

use std::fs::File;
use std::thread;
use std::time::Duration;

use crate::common::*;
use crate::support::*;

#[test]
fn a_size_that_can_never_fit_evicts_nothing_however_often_it_is_asked_for() {
    let sandbox = Sandbox::begin();
    sandbox.configure("max-size", "10M");
    let old = blobs(0..20, 64 * KIB);
    put_aged(&sandbox, &old);
    let mount = sandbox.mount(&[]);
    let file = File::create(mount.path("staging/huge")).unwrap();
    for _ in 0..5000 {
        assert_eq!(errno(file.set_len(1 << 40)), libc::ENOSPC);
    }
    assert_eq!(stored(&sandbox, &old), [true; 20]);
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
    let (sandbox, seams) = test.steered();
    sandbox.configure("max-size", "10M");
    let (pinned, fresh) = (Blob::seeded(0, 9900 * KIB), Blob::seeded(1, 100 * KIB));
    sandbox.run_with_input(&["put", "--pin", "keep", "-"], &pinned.bytes).ok();
    let mount = sandbox.mount(&[]);
    mount.publish(&fresh).unwrap();
    // Each round of the audit looks at `quarantine/` once, and so does each scan.
    let count = |verb: &str| {
        let log = seams.disk_log();
        log.iter().filter(|line| line.starts_with(verb) && line.ends_with("quarantine\"")).count()
    };
    thread::sleep(Duration::from_millis(500));
    seams.watch_disk();
    eventually("the mount has made three rounds", || count("stat") >= 3);
    assert!(sandbox.stores(&fresh));
    assert!(count("open") <= 1, "{} scans", count("open"));
}
