//! The event log.

use std::collections::HashMap;
use std::fs;

use serde_json::Value;

use super::common::*;
use crate::support::*;

#[test]
fn a_write_whose_close_the_shell_ignored_is_found_with_both_digests() {
    let sandbox = Sandbox::begin();
    let mount = sandbox.mount(&[]);
    let (expected, actual) = (Blob::of("right\n"), Blob::of("wrong\n"));
    sandbox.shell(&format!("echo wrong > {:?} || true", mount.object(&expected)));
    eventually("the write is logged", || !sandbox.events().is_empty());
    let [event] = &sandbox.events()[..] else { panic!("more than one event") };
    assert_eq!(
        [&event["event"], &event["expected"], &event["actual"]],
        ["rejected", &expected.hex, &actual.hex]
    );
    let text = sandbox.run(&["events"]).ok().stdout;
    assert!(text.contains(&expected.hex) && text.contains(&actual.hex), "{text}");
    assert_eq!(figure(&sandbox, "rejected"), 1);
}

#[test]
fn the_life_of_an_object_is_told_once_and_in_order_across_processes() {
    let sandbox = Sandbox::begin();
    let (mount, blob) = (sandbox.mount(&[]), Blob::seeded(0, KIB));
    mount.publish(&blob).unwrap();
    sandbox.put(&blob);
    sandbox.remove_once_closed(&blob);
    sandbox.put(&blob);
    sandbox.damage(&blob.hex);
    sandbox.run(&["verify", "--repair"]).exits(1);
    sandbox.put(&blob);
    sandbox.run(&["gc", "--max-size", "0"]).ok();
    let events = sandbox.events();
    let told = events.iter().map(|event| event.get("cause").unwrap_or(&event["event"]));
    assert_eq!(
        Vec::from_iter(told),
        ["published", "request", "published", "quarantined", "published", "max-size"]
    );
    assert_eq!(events[0]["pid"], mount.daemon.pid());
}

#[test]
fn following_misses_nothing_across_segments_while_the_log_stays_bounded() {
    let sandbox = Sandbox::begin();
    sandbox.configure("max-size", "16M");
    sandbox.configure("sync", "false");
    let follower = sandbox.start(&["events", "--json", "--follow"]);
    let files = as_files(&sandbox, &blobs(0..200, 10));
    let mut total = 0;
    for _ in 0..6 {
        // Two writers and a remover, all on the same digests.
        let put = || sandbox.spawn(sandbox.command(&["put"]).args(&files));
        for mut process in [put(), put(), sandbox.start(&["gc", "--max-size", "0"])] {
            process.wait().ok();
        }
        sandbox.run(&["gc", "--max-size", "0"]).ok();
        total = 2 * figure(&sandbox, "published");
        eventually("the follower catches up", || {
            follower.stdout_so_far().matches('\n').count() >= total
        });
    }
    let followed = follower.stdout_so_far();
    assert_eq!(followed.lines().count(), total);
    let mut is_stored = HashMap::new();
    for event in followed.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()) {
        let is_published = event["event"] == "published";
        let before = is_stored.insert(event["digest"].to_string(), is_published);
        assert_ne!(before.unwrap_or(false), is_published, "out of order: {event}");
    }
    let kept = sandbox.run(&["events", "--json"]).ok().stdout;
    assert!(kept.len() < followed.len() && followed.ends_with(&kept));
    assert!(du(&sandbox.store.join("events")) <= 320 * KIB);
}

/// Gives a store without events the log that it would have after long use.
fn write_long_log(sandbox: &Sandbox, segment_size: usize) {
    let line = format!(
        "{{\"time\":\"2020-01-01T00:00:00.000Z\",\"pid\":1,\"event\":\"published\",\"digest\":\"{}\",\"size\":0}}\n",
        Blob::of("").hex
    );
    for number in 0..4 {
        let segment = sandbox.store.join(format!("events/{number}"));
        fs::write(segment, line.repeat(segment_size / line.len() - 10)).unwrap();
    }
    sandbox.put(&Blob::of("the latest event"));
}

#[test]
fn lowering_max_size_shortens_the_log_under_a_follower() {
    let sandbox = Sandbox::begin();
    sandbox.configure("max-size", "1G");
    write_long_log(&sandbox, MIB);
    let follower = sandbox.start(&["events", "--follow"]);
    eventually("the follower catches up", || follower.stdout_so_far().contains("16 bytes"));
    sandbox.configure("max-size", "2M");
    assert!(du(&sandbox.store) <= MIB);
    let blob = Blob::seeded(0, MIB + MIB / 2);
    sandbox.put(&blob);
    eventually("the follower goes on", || follower.stdout_so_far().contains(&blob.hex));
}

#[test]
fn a_mount_shortens_the_log_when_max_size_is_lowered_by_hand() {
    let sandbox = Sandbox::begin();
    let _mount = sandbox.mount(&[]);
    write_long_log(&sandbox, MIB);
    sandbox.write("store/config.toml", "max-size = \"2M\"\n");
    eventually("the log is short", || du(&sandbox.store) <= MIB);
}

#[test]
fn a_long_log_takes_its_share_of_max_size() {
    const LIMIT: usize = 512 * MIB;
    let sandbox = Sandbox::begin();
    sandbox.configure("max-size", "512M");
    write_long_log(&sandbox, MIB);
    let mount = sandbox.mount(&[]);
    // A sparse file stands in for the objects.
    let file = fs::File::create(mount.path("staging/all")).unwrap();
    assert_eq!(errno(file.set_len((LIMIT - 2 * MIB) as u64)), libc::ENOSPC);
    file.set_len((LIMIT - 4 * MIB) as u64).unwrap();
    assert!(sandbox.events().len() > 20_000);
}

#[test]
fn a_mount_starts_the_log_again_when_it_has_been_removed() {
    let sandbox = Sandbox::begin();
    let mount = sandbox.mount(&[]);
    mount.publish(&Blob::of("before")).unwrap();
    std::fs::remove_dir_all(sandbox.store.join("events")).unwrap();
    let after = Blob::of("after");
    mount.publish(&after).unwrap();
    assert_eq!(sandbox.events_of("published").last().unwrap()["digest"], after.hex);
}
