//! The work of eviction grows no faster than the job. These tests count it.

use std::fs;
use std::time::Duration;

use super::common::*;
use crate::support::*;

/// Puts an object in the store by hand, which is quick.
fn place(sandbox: &Sandbox, blob: &Blob) {
    sandbox.write(sandbox.object_file(&blob.hex), &blob.bytes);
}

fn place_pin(sandbox: &Sandbox, name: &str, target: &str) {
    let record = format!(r#"{{"target":"{target}","owner":0,"expires":null,"synced":null}}"#);
    sandbox.write(sandbox.store.join("pins").join(name), record);
}

/// Places a directory of small files, and gives its ID.
fn place_tree(sandbox: &Sandbox, tree: usize, files: usize) -> String {
    let mut message = Vec::new();
    for file in 0..files {
        let blob = Blob::of(format!("{tree:04} {file:04}"));
        place(sandbox, &blob);
        message.extend(format!("\n\x4c\n\x04{file:04}\x12\x44\n\x40{}\x10\x09", blob.hex).bytes());
    }
    let root = Blob::of(message);
    place(sandbox, &root);
    format!("trees/{}", root.hex)
}

fn place_small(sandbox: &Sandbox, count: u64) -> Vec<Blob> {
    let all = blobs(0..count, 100);
    all.iter().for_each(|blob| place(sandbox, blob));
    all
}

fn fill_to_the_limit(sandbox: &Sandbox) {
    sandbox.configure("max-size", &figure(sandbox, "usage_bytes").to_string());
}

fn lines_with(failpoints: &Failpoints, text: &str) -> usize {
    failpoints.disk_log().iter().filter(|line| line.contains(text)).count()
}

#[test]
#[ignore = "slow: stores 55,000 objects"]
fn a_put_beside_many_pinned_trees_scans_the_store_once() {
    let sandbox = Sandbox::begin_with_deadline(Duration::from_secs(600));
    sandbox.configure("sync", "false");
    for tree in 0..110 {
        place_pin(&sandbox, &tree.to_string(), &place_tree(&sandbox, tree, 500));
    }
    place_small(&sandbox, 500);
    fill_to_the_limit(&sandbox);
    sandbox.put(&Blob::seeded(1 << 20, 900 * KIB));
    // The disk log would be too long, but the shared state counts the shards that were scanned.
    let state = fs::read(sandbox.store.join("run/state")).unwrap();
    let shards = u64::from_ne_bytes(state[96..104].try_into().unwrap());
    assert!((1..=2 * 256).contains(&shards), "{shards} shards");
    assert!(figure(&sandbox, "objects") > 110 * 501);
}

#[test]
fn a_put_into_a_cache_full_of_queued_uploads_costs_the_same_at_any_length() {
    let test = Sandbox::begin();
    let [few, many] = [600, 6000].map(|queued| {
        let (sandbox, failpoints) = test.with_store(format!("store{queued}")).steered();
        sandbox.configure("remote", &format!("file://{}", test.write("no-dir", "").display()));
        for blob in place_small(&sandbox, queued) {
            sandbox.write(sandbox.store.join(format!("uploads/object-{}", blob.hex)), "");
        }
        sandbox.let_uploads_be_evicted();
        fill_to_the_limit(&sandbox);
        failpoints.watch_disk();
        sandbox.put(&Blob::of("new"));
        lines_with(&failpoints, "")
    });
    assert!(many < 2 * few, "{few} operations, and then {many}");
}

#[test]
fn a_renewed_lease_makes_gc_read_that_pin_again_and_hardly_any_other() {
    let test = Sandbox::begin();
    let (sandbox, failpoints) = test.steered();
    test.configure("sync", "false");
    let all = place_small(&test, 4);
    (0..200).for_each(|pin| place_pin(&test, &format!("old{pin}"), &all[0].hex));
    let pause = failpoints.pause("victim-chosen");
    let mut gc = sandbox.start(&["gc", "--max-size", "0"]);
    pause.wait_until_reached();
    test.run(&["pin", "old7", &all[0].hex, "--ttl", "1h"]).ok();
    let used = last_use(&test, &all[3]);
    test.run(&["pin", "new", &all[3].hex]).ok();
    set_last_use(&test, &all[3], used);
    failpoints.watch_disk();
    pause.resume();
    gc.wait().ok();
    assert_eq!(stored(&test, &all), [true, false, false, true]);
    assert!(
        lines_with(&failpoints, "pins/old") < 10,
        "{} reads",
        lines_with(&failpoints, "pins/old")
    );
}

#[test]
fn the_holds_on_trees_are_not_listed_for_each_eviction() {
    let test = Sandbox::begin();
    test.configure("sync", "false");
    let trees: Vec<_> = (0..10).map(|tree| place_tree(&test, tree, 1)).collect();
    let mut command = test.command(&["hold"]);
    command.args(&trees).args(["--", "sh", "-c", "echo held; exec cat"]);
    let holder = test.spawn(command.stdin(std::process::Stdio::piped()));
    eventually("the hold begins", || holder.stdout_so_far().contains("held"));
    let [few, many] = [5, 50].map(|victims| {
        let (sandbox, failpoints) = test.steered();
        place_small(&test, victims);
        failpoints.watch_disk();
        sandbox.run(&["gc", "--max-size", "0"]).ok();
        assert_eq!(figure(&test, "objects"), 20);
        lines_with(&failpoints, "run/locks.8\"")
    });
    assert_eq!(few, many);
}

/// The pins' lock is waited for with the digest's let go.
#[test]
fn a_remover_that_waits_for_a_stopped_process_keeps_no_reader_waiting() {
    let test = Sandbox::begin();
    let ((collecting, gc_seams), (pinning, pin_seams)) = (test.steered(), test.steered());
    let blob = Blob::of("read");
    test.put(&blob);
    let (chosen, stopped) = (gc_seams.pause("victim-chosen"), pin_seams.pause("entry-made"));
    let gc = collecting.start(&["gc", "--max-size", "0"]);
    chosen.wait_until_reached();
    let _pin = pinning.start(&["pin", "p", &Blob::of("").hex]);
    stopped.wait_until_reached();
    gc_seams.watch_disk();
    chosen.resume();
    eventually("gc waits for the pins", || lines_with(&gc_seams, "run/locks.11\"") > 1);
    assert_eq!(test.run(&["get", &blob.hex]).ok().bytes, blob.bytes);
    assert!(test.stores(&blob) && !gc.stderr_so_far().contains("does not let go"));
}
