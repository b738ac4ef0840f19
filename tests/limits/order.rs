//! What goes first, what counts as a use, and `max-age`.

use std::fs::{self, File};

use super::common::*;
use crate::support::*;

#[test]
fn writers_evict_the_least_recently_used_in_exact_order() {
    let sandbox = Sandbox::begin();
    let mut old = blobs(0..60, 40 * KIB);
    put_aged(&sandbox, &old);
    sandbox.configure("max-size", "3M");
    let (steered, failpoints) = sandbox.steered();
    failpoints.set_background(false);
    let mount = steered.mount(&[]);
    assert!(mount.serves(&old[0]));
    eventually("the mount lets go", || sandbox.status()["held_bytes"] == 0);
    sandbox.run(&["get", &old[1].hex]).ok();
    sandbox.shell(&format!("touch {:?}", mount.object(&old[2]))).ok();
    sandbox.put(&old[3]);
    old.rotate_left(4);
    blobs(100..175, 40 * KIB).iter().for_each(|blob| mount.publish(blob).unwrap());
    let removed = sandbox.events_of("removed");
    assert!(removed.iter().all(|event| event["cause"] == "max-size"));
    let removed: Vec<_> = removed.iter().map(|event| event["digest"].as_str().unwrap()).collect();
    assert_eq!(removed[..60], Vec::from_iter(old.iter().map(|blob| &*blob.hex)));
}

#[test]
fn gc_takes_quarantine_first_and_does_what_its_dry_run_said() {
    let sandbox = Sandbox::begin();
    let old = blobs(0..6, 100 * KIB);
    put_aged(&sandbox, &old);
    sandbox.damage(&old[5].hex);
    sandbox.run(&["verify", "--repair"]).exits(1);
    let plan = sandbox.run(&["gc", "--json", "--max-size", "350K", "--dry-run"]).ok().json();
    assert_eq!(plan["would_remove"], serde_json::json!([old[0].hex, old[1].hex]));
    assert_eq!(stored(&sandbox, &old[..5]), [true; 5]);
    let done = sandbox.run(&["gc", "--json", "--max-size", "350K"]).ok().json();
    assert_eq!(stored(&sandbox, &old[..5]), [false, false, true, true, true]);
    assert_eq!(figure(&sandbox, "quarantine_bytes"), 0);
    for name in ["removed_objects", "removed_other", "freed_bytes", "usage_bytes"] {
        assert_eq!(plan[name], done[name], "{name}");
    }
}

#[test]
fn what_waits_for_upload_goes_last() {
    let sandbox = Sandbox::begin();
    let old = blobs(0..2, 100 * KIB);
    sandbox.put(&old[1]);
    fs::create_dir(sandbox.path("remote")).unwrap();
    sandbox.configure("remote", &format!("file://{}", sandbox.path("remote").display()));
    put_aged(&sandbox, &old[..1]);
    sandbox.let_uploads_be_evicted();
    sandbox.run(&["gc", "--max-size", "150K"]).ok();
    assert_eq!(stored(&sandbox, &old), [true, false]);
}

#[test]
fn verify_and_listings_are_not_uses() {
    let sandbox = Sandbox::begin();
    let old = blobs(0..1, KIB);
    sandbox.run_with_input(&["put", "--ref", "r", "--pin", "p", "-"], &old[0].bytes).ok();
    put_aged(&sandbox, &old);
    let before = last_use(&sandbox, &old[0]);
    let mount = sandbox.mount(&[]);
    sandbox.shell("for c in verify ls status 'ref ls' 'gc --dry-run'; do digestfs $c; done").ok();
    sandbox.shell(&format!("ls -lR {:?}", mount.root)).ok();
    mount.unmount();
    assert_eq!(last_use(&sandbox, &old[0]), before);
}

#[test]
fn many_reads_share_a_disk_write_and_the_last_is_not_lost() {
    let sandbox = Sandbox::begin();
    let old = blobs(0..1, KIB);
    put_aged(&sandbox, &old);
    let mount = sandbox.mount(&[]);
    let (mut times, mut before_last) = (Vec::new(), std::time::SystemTime::now());
    for _ in 0..300 {
        before_last = std::time::SystemTime::now();
        assert!(mount.serves(&old[0]));
        times.push(last_use(&sandbox, &old[0]));
    }
    times.dedup();
    assert!(times.len() < 100, "{} writes for 300 reads", times.len());
    eventually("the last read is recorded", || last_use(&sandbox, &old[0]) >= before_last);
}

#[test]
fn a_mount_evicts_what_is_past_max_age_unless_it_is_protected() {
    let sandbox = Sandbox::begin();
    let old = blobs(0..5, KIB);
    put_aged(&sandbox, &old);
    sandbox.configure("max-age", "1d");
    sandbox.run(&["pin", "keep", &old[0].hex]).ok();
    let (steered, failpoints) = sandbox.steered();
    failpoints.set_background(false);
    let mount = steered.mount(&[]);
    let _open = File::open(mount.object(&old[1])).unwrap();
    failpoints.set_clock_ahead(20 * HOUR);
    assert!(mount.serves(&old[2]));
    failpoints.set_clock_ahead(25 * HOUR);
    failpoints.set_background(true);
    eventually("the sweep ends", || sandbox.events_of("removed").len() == 2);
    steered.run(&["gc"]).ok();
    assert_eq!(stored(&sandbox, &old), [true, true, true, false, false]);
    assert_eq!(sandbox.status()["removed"]["max-age"], 2);
}

#[test]
fn gc_takes_an_age_of_its_own() {
    let sandbox = Sandbox::begin();
    let both = blobs(0..2, KIB);
    put_aged(&sandbox, &both[..1]);
    sandbox.put(&both[1]);
    sandbox.run(&["gc"]).ok();
    sandbox.run(&["gc", "--max-age", "2h"]).ok();
    assert_eq!(stored(&sandbox, &both), [true, true]);
    sandbox.run(&["gc", "--max-age", "30m"]).ok();
    assert_eq!(stored(&sandbox, &both), [false, true]);
}
