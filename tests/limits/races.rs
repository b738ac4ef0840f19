//! Races, each held open at a failpoint. A test's comment names the guard that it depends on.

use std::fs;
use std::thread;
use std::time::{Duration, Instant};

use super::common::*;
use crate::support::*;

/// Starts a command, and returns once it stands at `point`.
fn paused_at(sandbox: &Sandbox, point: &str, arguments: &[&str]) -> (Process, Pause) {
    let (steered, failpoints) = sandbox.steered();
    let pause = failpoints.pause(point);
    let process = steered.start(arguments);
    pause.wait_until_reached();
    (process, pause)
}

fn finish((mut process, pause): (Process, Pause)) -> Outcome {
    pause.resume();
    process.wait()
}

const EVICT_ALL: &[&str] = &["gc", "--max-size", "0"];

/// An edit recounts a stale tally before it stamps it as right.
#[test]
fn a_write_takes_in_what_a_dead_sibling_left_uncounted() {
    let sandbox = Sandbox::begin();
    let same_shard: Vec<_> =
        blobs(0..4000, 100).into_iter().filter(|b| b.hex.starts_with("00")).collect();
    sandbox.put(&same_shard[0]);
    let files = as_files(&sandbox, &same_shard[1..3]);
    let writer = paused_at(&sandbox, "publish-prepared", &["put", &files[0]]);
    let (sibling, _pause) = paused_at(&sandbox, "entry-made", &["put", &files[1]]);
    drop(sibling);
    finish(writer).ok();
    assert_eq!(figure(&sandbox, "objects"), 3);
}

/// A remover's view of the pins carries the version that was read with them.
#[test]
fn a_pin_made_while_a_remover_reads_the_pins_is_seen() {
    let sandbox = Sandbox::begin();
    let blob = Blob::of("wanted");
    sandbox.put(&blob);
    let remover = paused_at(&sandbox, "pins-read", &["rm", &blob.hex]);
    sandbox.run(&["pin", "late", &blob.hex]).ok();
    finish(remover).exits(1).says("late");
    assert!(sandbox.stores(&blob));
}

/// Each eviction looks at the protections again, under the digest's lock.
#[test]
fn a_pin_made_after_gc_chose_its_victims_holds_and_spares_no_other() {
    let sandbox = Sandbox::begin();
    let old = blobs(0..3, KIB);
    put_aged(&sandbox, &old);
    let used = last_use(&sandbox, &old[0]);
    let gc = paused_at(&sandbox, "victim-chosen", EVICT_ALL);
    sandbox.run(&["pin", "late", &old[0].hex]).ok();
    // Pinning is a use too, which alone would save the object.
    set_last_use(&sandbox, &old[0], used);
    finish(gc).ok();
    assert_eq!(stored(&sandbox, &old), [true, false, false]);
}

/// Each eviction compares the time of last use with the one that it chose by.
#[test]
fn an_object_that_is_read_or_stored_anew_after_gc_chose_it_stays() {
    let sandbox = Sandbox::begin();
    let old = blobs(0..3, KIB);
    put_aged(&sandbox, &old);
    let gc = paused_at(&sandbox, "victim-chosen", EVICT_ALL);
    sandbox.run(&["get", &old[0].hex]).ok();
    sandbox.run(&["rm", &old[1].hex]).ok();
    sandbox.put(&old[1]);
    finish(gc).ok();
    assert_eq!(stored(&sandbox, &old), [true, true, false]);
}

/// A mount writes a repeated use up to a second late, with the time at which it happened.
#[test]
fn a_use_from_before_gc_that_is_written_late_spares_no_object() {
    let sandbox = Sandbox::begin();
    let old = blobs(0..2, KIB);
    put_aged(&sandbox, &old);
    let gc = paused_at(&sandbox, "victim-chosen", EVICT_ALL);
    set_last_use(&sandbox, &old[0], last_use(&sandbox, &old[0]) + Duration::from_millis(900));
    finish(gc).ok();
    assert_eq!(stored(&sandbox, &old), [false, false]);
}

/// A remover gives a hold a moment to end, since a mount hears of a close after it has returned.
#[test]
fn rm_outwaits_a_hold_that_is_ending() {
    let (sandbox, blob) = (Sandbox::begin(), Blob::of("just closed"));
    sandbox.put(&blob);
    let mount = sandbox.mount(&[]);
    let open = fs::File::open(mount.object(&blob)).unwrap();
    let remover = paused_at(&sandbox, "hold-awaited", &["rm", &blob.hex]);
    drop(open);
    eventually("the mount lets go", || figure(&sandbox, "held_bytes") == 0);
    finish(remover).ok();
    assert!(!sandbox.stores(&blob));
}

/// A pin takes a hold first, which waits for the remover's lock.
#[test]
fn a_pin_that_comes_after_gc_has_decided_fails() {
    let sandbox = Sandbox::begin();
    let blob = Blob::of("doomed");
    sandbox.put(&blob);
    let gc = paused_at(&sandbox, "remove-checked", EVICT_ALL);
    let mut pin = sandbox.start(&["pin", "late", &blob.hex]);
    // Time for a pin that does not wait to show itself. One that waits passes at any speed.
    thread::sleep(Duration::from_millis(500));
    finish(gc).ok();
    pin.wait().exits(1);
    assert!(!sandbox.stores(&blob));
    assert_eq!(sandbox.status()["pins"], serde_json::json!([]));
}

/// The target is held from its check, or its publication, until the name is written.
#[test]
fn gc_finds_no_moment_before_a_name_is_written() {
    let sandbox = Sandbox::begin();
    let all = blobs(0..3, KIB);
    let files = as_files(&sandbox, &all);
    sandbox.put(&all[0]);
    for (blob, command) in all.iter().zip([
        &["pin", "a", &all[0].hex][..],
        &["put", "--pin", "b", &files[1]],
        &["put", "--ref", "c", &files[2]],
    ]) {
        let naming = paused_at(&sandbox, "name-checked", command);
        sandbox.run(EVICT_ALL).ok();
        finish(naming).ok();
        assert!(sandbox.stores(blob), "{command:?}");
    }
}

/// The eviction of a name looks at the name again.
#[test]
fn a_lease_that_is_renewed_after_gc_found_it_expired_stays() {
    let test = Sandbox::begin();
    let blob = Blob::of("leased");
    test.run_with_input(&["put", "--pin", "job", "--ttl", "1h", "-"], &blob.bytes).ok();
    let (later, failpoints) = test.steered();
    failpoints.set_clock_ahead(2 * HOUR);
    let pause = failpoints.pause("victim-chosen");
    let gc = later.start(EVICT_ALL);
    pause.wait_until_reached();
    later.run(&["pin", "job", &blob.hex, "--ttl", "1h"]).ok();
    finish((gc, pause)).ok();
    assert_eq!(later.status()["pins"][0]["name"], "job");
    assert!(test.stores(&blob));
}

/// A name is swapped only at the version that its condition was checked against.
#[test]
fn a_conditional_write_does_not_undo_a_removal_and_ignores_other_names() {
    let sandbox = Sandbox::begin();
    let blob = Blob::of("target");
    sandbox.run_with_input(&["put", "--ref", "main", "-"], &blob.bytes).ok();
    let swap = ["ref", "set", "main", &blob.hex, "--if", &blob.hex];
    let writer = paused_at(&sandbox, "name-checked", &swap);
    sandbox.run(&["ref", "set", "other", &blob.hex]).ok();
    finish(writer).ok();
    let writer = paused_at(&sandbox, "name-checked", &swap);
    sandbox.run(&["ref", "rm", "main"]).ok();
    finish(writer).exits(1);
    sandbox.run(&["ref", "get", "main"]).exits(1);
}

/// The mark that an object was hashed names the copy, not only the digest.
#[test]
fn a_late_verified_mark_does_not_vouch_for_the_next_copy() {
    let sandbox = Sandbox::begin();
    let blob = Blob::seeded(0, KIB);
    sandbox.put(&blob);
    let (steered, failpoints) = sandbox.steered();
    let mount = steered.mount(&[]);
    let pause = failpoints.pause("copy-checked");
    let mut reader = sandbox.spawn(sandbox.program("cat").arg(mount.object(&blob)));
    pause.wait_until_reached();
    let wrong = sandbox.write("wrong", Blob::seeded(1, KIB).bytes);
    fs::rename(wrong, sandbox.object_file(&blob.hex)).unwrap();
    pause.resume();
    let read = reader.wait();
    assert!(read.code > 0 || read.code == 0 && read.bytes == blob.bytes);
    // The other view has a page cache of its own, so its read reaches the daemon.
    eventually("the new copy is found to be damaged", || {
        let read = fs::read(mount.path("exec").join(&blob.hex));
        assert!(read.is_err() || read.unwrap() == blob.bytes, "wrong bytes were served");
        !sandbox.stores(&blob)
    });
}

/// An audit leaves a bin that stays locked to its editor.
#[test]
fn a_writer_that_is_stopped_in_one_shard_holds_up_neither_status_nor_eviction() {
    let sandbox = Sandbox::begin();
    sandbox.configure("max-size", "1M");
    sandbox.put(&Blob::seeded(0, 700 * KIB));
    let file = &as_files(&sandbox, &[Blob::of("stopped")])[0];
    let stopped = paused_at(&sandbox, "entry-made", &["put", file]);
    sandbox.run(&["status"]).ok();
    sandbox.put(&Blob::seeded(1, 700 * KIB));
    finish(stopped).ok();
}

/// Writers that line up behind a scan share its failure.
#[test]
#[ignore = "slow: waits 20 seconds for a stopped process"]
fn writers_wait_for_a_stopped_process_together_and_not_in_turn() {
    let sandbox = Sandbox::begin();
    sandbox.configure("max-size", "1M");
    let old = Blob::seeded(0, 900 * KIB);
    sandbox.put(&old);
    let (steered, failpoints) = sandbox.steered();
    failpoints.set_background(false);
    let mount = steered.mount(&[]);
    let stopped = paused_at(&sandbox, "entry-made", &["pin", "p", &Blob::of("").hex]);
    let (new, started) = (blobs(1..4, 200 * KIB), Instant::now());
    thread::scope(|scope| {
        for blob in &new {
            scope.spawn(|| mount.publish(blob).unwrap_err());
        }
    });
    assert!(started.elapsed() < Duration::from_secs(30), "{:?}", started.elapsed());
    assert!(mount.log().contains(&format!("process {}", stopped.0.pid())), "{}", mount.log());
    finish(stopped).ok();
    mount.publish(&new[0]).unwrap();
}
