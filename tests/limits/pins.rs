//! Pins and leases, by command and through the mount.

use std::fs;
use std::os::unix::fs::symlink;

use super::common::*;
use crate::support::*;

#[test]
fn a_cache_full_of_pins_refuses_clearly_and_accepts_again_after_unpin() {
    let sandbox = Sandbox::begin();
    sandbox.configure("max-size", "2M");
    let (pinned, new) = (blobs(0..3, 600 * KIB), blobs(3..5, 600 * KIB));
    for (name, blob) in ["a", "b", "c"].iter().zip(&pinned) {
        sandbox.run_with_input(&["put", "--pin", name, "-"], &blob.bytes).ok();
    }
    let mount = sandbox.mount(&[]);
    assert_eq!(errno(mount.publish(&new[0])), libc::ENOSPC);
    sandbox.run_with_input(&["put", "-"], &new[0].bytes).exits(2).says("max-size").says("unpin");
    assert!(pinned.iter().all(|blob| mount.serves(blob)));
    sandbox.run(&["unpin", "b"]).ok();
    mount.publish(&new[0]).unwrap();
    sandbox.put(&new[1]);
    assert_eq!(stored(&sandbox, &pinned), [true, false, true]);
}

#[test]
fn links_in_pins_protect_until_the_last_is_gone() {
    let sandbox = Sandbox::begin();
    let both = blobs(0..2, KIB);
    put_aged(&sandbox, &both);
    let mount = sandbox.mount(&[]);
    let collect = || {
        sandbox.run(&["gc", "--max-size", "0"]).ok();
        stored(&sandbox, &both)
    };
    let absent = Blob::of("absent");
    assert_eq!(errno(symlink(link_to(&absent), mount.path("pins/a"))), libc::ENOENT);
    sandbox.run(&["pin", "a", &absent.hex]).exits(1);
    symlink(link_to(&both[0]), mount.path("pins/a")).unwrap();
    sandbox.with_store(&mount.root).run(&["pin", "b", &both[0].hex]).ok();
    sandbox.run(&["pin", "c", &both[1].hex]).ok();
    assert_eq!(names_in(&mount.path("pins")), ["a", "b", "c"]);
    assert_eq!(fs::read(mount.path("pins/c")).unwrap(), both[1].bytes);
    assert_eq!(errno(fs::remove_file(mount.object(&both[0]))), libc::EBUSY);
    sandbox.run(&["rm", &both[1].hex]).exits(1).says("\"c\"");
    assert_eq!(collect(), [true, true]);

    sandbox.shell(&format!("ln -sfn {} {:?}", link_to(&both[0]), mount.path("pins/c"))).ok();
    fs::remove_file(mount.path("pins/a")).unwrap();
    sandbox.with_store(&mount.root).run(&["unpin", "b"]).ok();
    assert_eq!(collect(), [true, false]);
    sandbox.run(&["unpin", "c"]).ok();
    sandbox.run(&["unpin", "c"]).exits(1);
    assert_eq!(collect(), [false, false]);
}

#[test]
fn a_pinned_tree_keeps_its_members() {
    let sandbox = Sandbox::begin();
    let (member, other) = (Blob::of("member"), Blob::of("other"));
    sandbox.write("tree/deep/file", &member.bytes);
    sandbox.run(&["put", "--pin", "tools", "tree"]).ok();
    sandbox.put(&other);
    sandbox.run(&["gc", "--max-size", "0"]).ok();
    assert_eq!(stored(&sandbox, &[member, other]), [true, false]);
    assert_eq!(figure(&sandbox, "objects"), 3);
}

#[test]
fn an_expired_lease_is_absent_for_every_operation_before_any_sweep() {
    let test = Sandbox::begin();
    let (sandbox, failpoints) = test.steered();
    failpoints.set_background(false);
    let blob = Blob::of("leased");
    sandbox.put(&blob);
    let mount = sandbox.mount(&[]);
    let through_mount = sandbox.with_store(&mount.root);
    sandbox.run(&["pin", "a", &blob.hex, "--ttl", "1h"]).ok();
    through_mount.run(&["pin", "b", &blob.hex, "--ttl", "1h"]).ok();
    failpoints.set_clock_ahead(HOUR / 2);
    through_mount.run(&["pin", "b", &blob.hex, "--ttl", "1h"]).ok();
    failpoints.set_clock_ahead(HOUR);
    assert_eq!(names_in(&mount.path("pins")), ["b"]);
    assert_eq!(errno(fs::remove_file(mount.object(&blob))), libc::EBUSY);

    failpoints.set_clock_ahead(2 * HOUR);
    assert!(names_in(&mount.path("pins")).is_empty());
    assert_eq!(errno(fs::read_link(mount.path("pins/b"))), libc::ENOENT);
    assert_eq!(errno(fs::read(mount.path("pins/b"))), libc::ENOENT);
    assert_eq!(errno(fs::remove_file(mount.path("pins/b"))), libc::ENOENT);
    sandbox.run(&["unpin", "a"]).exits(1);
    through_mount.run(&["unpin", "a"]).exits(1);
    assert_eq!(sandbox.status()["pins"], serde_json::json!([]));
    assert_eq!(figure(&sandbox, "pinned_bytes"), 0);
    fs::remove_file(mount.object(&blob)).unwrap();
    sandbox.run(&["verify"]).ok();
    assert_eq!(names_in(&sandbox.store.join("pins")), ["a", "b"], "something swept");
    sandbox.run(&["gc"]).ok();
    assert_eq!(figure(&sandbox, "usage_bytes"), 0);
}

#[test]
fn verify_checks_the_names() {
    let sandbox = Sandbox::begin();
    let blob = Blob::of("pinned");
    sandbox.run_with_input(&["put", "--pin", "lost", "--ref", "torn", "-"], &blob.bytes).ok();
    sandbox.run(&["verify"]).ok();
    sandbox.write("store/refs/torn", "{");
    fs::remove_file(sandbox.object_file(&blob.hex)).unwrap();
    let report = sandbox.run(&["verify"]).exits(4).stdout;
    assert!(report.contains("pins/lost") && report.contains("refs/torn"), "{report}");
    sandbox.put(&blob);
    sandbox.run(&["verify", "--repair"]).exits(1);
    sandbox.run(&["verify"]).ok();
}
