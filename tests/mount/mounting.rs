//! `mount` and `unmount`.

use std::fs::{self, File};

use rustix::process::Signal;

use super::helpers::{names, text};
use crate::support::{Blob, MIB, Sandbox, errno};

#[test]
fn a_read_only_mount_serves_and_refuses_every_change() {
    let sandbox = Sandbox::begin();
    let (mount, [old, new]) = (sandbox.mount(&["--read-only"]), ["old", "new"].map(Blob::of));
    sandbox.put(&old);
    assert_eq!(errno(mount.publish(&new)), libc::EROFS);
    assert_eq!(errno(mount.publish(&old)), libc::EROFS);
    assert_eq!(errno(File::create(mount.path("staging/a"))), libc::EROFS);
    assert_eq!(errno(fs::remove_file(mount.object(&old))), libc::EROFS);
    sandbox.with_store(&mount.root).run_with_input(&["put", "-"], &new.bytes).exits(2);
    assert!(mount.serves(&old) && !sandbox.stores(&new));
    let _reader = File::open(mount.object(&old)).unwrap();
    sandbox.run(&["rm", &old.hex]).exits(1).says("busy");
}

#[test]
fn mount_returns_once_it_serves_and_unmount_once_it_has_left() {
    let (sandbox, blob) = (Sandbox::begin(), Blob::of("served"));
    sandbox.put(&blob);
    sandbox.run(&["mount", "made/for it"]).ok();
    sandbox.adopt(sandbox.status()["mounts"][0]["pid"].as_u64().unwrap() as u32);
    let object = sandbox.path("made/for it/by-digest").join(&blob.hex);
    assert_eq!(fs::read(&object).unwrap(), blob.bytes);
    sandbox.run(&["mount", "-f", "made/for it"]).exits(2).says("made/for it");
    sandbox.run(&["unmount", "made/for it"]).ok();
    assert!(names(sandbox.path("made/for it")).is_empty());
    assert_eq!(sandbox.status()["mounts"], serde_json::json!([]));
    sandbox.run(&["unmount", "made/for it"]).exits(2).says("made/for it");
}

#[test]
fn sigterm_unmounts_and_objects_outlast_the_mount() {
    let sandbox = Sandbox::begin();
    let (mut mount, blob) = (sandbox.mount(&[]), Blob::of("lasting"));
    mount.publish(&blob).unwrap();
    mount.daemon.signal(Signal::TERM);
    mount.daemon.wait().ok();
    assert!(names(&mount.root).is_empty());
    assert!(sandbox.mount(&[]).serves(&blob));
}

#[test]
fn a_bad_mount_point_is_refused() {
    let sandbox = Sandbox::begin();
    sandbox.put(&Blob::of("kept"));
    sandbox.write("file", "no directory");
    sandbox.run(&["mount", "-f", "file"]).exits(2).says("file");
    sandbox.run(&["mount", "-f", "store/inside"]).exits(2).says("inside");
    sandbox.with_store("outer/store").run(&["mount", "-f", "outer"]).exits(2).says("inside");
    sandbox.run(&["unmount", text(&sandbox.store)]).exits(2);
    sandbox.run(&["verify"]).ok();
}

/// Whether a large object, once open, can be read without the daemon's help.
fn is_passed_through(sandbox: &Sandbox, arguments: &[&str]) -> bool {
    let ((steered, failpoints), blob) = (sandbox.steered(), Blob::seeded(1, MIB));
    let mount = steered.mount(arguments);
    sandbox.put(&blob);
    failpoints.panic_at("read");
    let mut file = File::open(mount.object(&blob)).unwrap();
    let _ = std::io::copy(&mut file, &mut std::io::sink());
    !mount.log().contains("panic")
}

#[test]
#[ignore = "needs root and Linux 6.9"]
fn large_objects_are_passed_through_unless_that_is_turned_off() {
    let sandbox = Sandbox::begin();
    assert!(is_passed_through(&sandbox, &[]));
    assert!(!is_passed_through(&sandbox, &["--no-passthrough"]));
}

#[test]
fn the_page_cache_is_kept_between_opens() {
    let sandbox = Sandbox::begin();
    let ((steered, failpoints), blob) = (sandbox.steered(), Blob::of("cached"));
    let mount = steered.mount(&[]);
    sandbox.put(&blob);
    assert!(mount.serves(&blob));
    failpoints.panic_at("read");
    assert!(mount.serves(&blob) && !mount.log().contains("panic"));
}

#[test]
fn under_nohup_a_hang_up_stays_ignored() {
    let sandbox = Sandbox::begin();
    let daemon = sandbox.spawn(sandbox.program("nohup").args(["digestfs", "mount", "-f", "mnt"]));
    crate::support::eventually("it serves", || daemon.stderr_so_far().contains("serving"));
    let status = fs::read_to_string(format!("/proc/{}/status", daemon.pid())).unwrap();
    let ignored = status.lines().find_map(|line| line.strip_prefix("SigIgn:")).unwrap();
    assert_eq!(u64::from_str_radix(ignored.trim(), 16).unwrap() >> (libc::SIGHUP - 1) & 1, 1);
}
