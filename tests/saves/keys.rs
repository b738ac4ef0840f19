//! Keys, fallbacks and expiry on one host.

use std::time::Duration;

use serde_json::json;

use super::{restore_mark, save_marked};
use crate::support::Sandbox;

#[test]
fn the_key_comes_first_and_then_the_newest_under_each_fallback() {
    let test = Sandbox::begin();
    assert_eq!(restore_mark(&test, "npm/main/1", &["npm/"]), (1, "".into()));
    assert!(!test.store.exists());
    for key in ["npm/main/2", "npm/main/1", "npm/topic-9", "npm/topics"] {
        save_marked(&test, key, &[]).ok();
    }
    let restore = |key, fallbacks| restore_mark(&test, key, fallbacks);
    assert_eq!(restore("npm/main/2", &["npm/"]), (0, "npm/main/2".into()));
    assert_eq!(restore("none", &["npm/other/", "npm/main/", "npm/"]), (1, "npm/main/1".into()));
    assert_eq!(restore("none", &["npm/topic-"]), (1, "npm/topic-9".into()));
    assert_eq!(restore("none", &["npm/topic", "npm/main/2"]), (1, "npm/main/2".into()));
    assert_eq!(restore("npm/", &[]), (1, "".into()));
    test.run(&["key", "rm", "npm/main/1"]).ok();
    test.run(&["key", "rm", "npm/main/1"]).exits(1);
    assert_eq!(restore("npm/main/1", &["npm/main/"]), (1, "npm/main/2".into()));
}

#[test]
fn check_answers_as_a_restore_would_and_writes_nothing() {
    let test = Sandbox::begin();
    let saved = save_marked(&test, "a-1", &["--json"]).ok().json();
    let check = |key| test.run(&["restore", key, "out", "--fallback", "a-", "--check", "--json"]);
    assert_eq!(check("a-1").ok().json(), json!({"id": saved["id"], "key": "a-1", "exact": true}));
    assert_eq!(check("a-2").exits(1).json()["exact"], false);
    assert!(!test.path("out").exists());
}

#[test]
fn keys_are_listed_until_they_expire_or_lose_their_save() {
    let test = Sandbox::begin();
    let (host, failpoints) = test.steered();
    for (key, ttl) in [("b \"ü\"", "30d"), ("a/brief", "1h"), ("a/long", "30d")] {
        save_marked(&host, key, &["--ttl", ttl]).ok();
    }
    failpoints.set_clock_ahead(Duration::from_secs(7200));
    assert_eq!(restore_mark(&host, "a/brief", &["a/"]), (1, "a/long".into()));
    let listed = host.run(&["key", "ls", "--json"]).ok().json();
    let [used, idle] = &listed.as_array().unwrap()[..] else { panic!("{listed}") };
    assert_eq!(
        (&used["key"], &used["size"], &idle["key"]),
        (&json!("a/long"), &json!(6), &json!("b \"ü\""))
    );
    assert!(
        used["age_seconds"].as_u64() >= Some(7200)
            && used["last_used"].as_str() > idle["last_used"].as_str()
    );
    let line = host.run(&["key", "ls", "a/"]).ok().stdout;
    assert!(
        line.contains("2h old") && line.ends_with("  a/long\n") && line.lines().count() == 1,
        "{line}"
    );
    host.run(&["gc", "--max-size", "1"]).ok();
    assert_eq!(host.run(&["key", "ls"]).ok().stdout, "");
    assert_eq!(host.status()["usage_bytes"], 0);
}

#[test]
fn of_two_saves_if_absent_only_one_counts() {
    let test = Sandbox::begin();
    let (host, failpoints) = test.steered();
    test.write("slow/mark", "slow");
    let checked = failpoints.pause("name-checked");
    let mut slow = host.start(&["save", "key", "slow", "--if-absent"]);
    checked.wait_until_reached();
    save_marked(&test, "key", &["--if-absent"]).ok();
    checked.resume();
    slow.wait().exits(1).says("has a save already");
    test.run(&["save", "key", "slow", "--if-absent"]).exits(1);
    assert_eq!(restore_mark(&test, "key", &[]), (0, "key".into()));
}

#[test]
fn key_from_goes_by_contents_and_not_by_names() {
    let test = Sandbox::begin();
    test.shell("mkdir work; echo a > lock; echo a > same; echo b > other").ok();
    let saved = test.run(&["save", "npm-", "work", "--key-from", "lock", "--json"]).ok().json();
    assert_eq!(saved["key"].as_str().unwrap().len(), "npm-".len() + 32);
    test.shell("cat same | digestfs restore npm- work --key-from /dev/stdin").ok();
    assert_eq!(test.run(&["restore", "npm-", "work", "--key-from", "other"]).exits(1).stdout, "");
    test.run(&["restore", "npm-", "work", "--key-from", "absent"]).exits(2).says("--key-from");
}

#[test]
fn a_key_is_any_text_within_its_limits() {
    let test = Sandbox::begin();
    for key in ["../../x", "ü".repeat(256).as_str(), &"a/".repeat(100), "%2F $(x) \\"] {
        save_marked(&test, key, &[]).ok();
        assert_eq!(restore_mark(&test, key, &[]), (0, key.into()));
    }
    for (key, cause) in
        [("", "empty"), ("main\r", "control character"), (&"a".repeat(513), "512 bytes")]
    {
        save_marked(&test, key, &[]).exits(2).says(cause);
    }
}

#[test]
fn a_save_a_restore_by_prefix_and_a_push_read_no_more_records_among_many_keys() {
    let (test, server) = (Sandbox::begin(), crate::servers::HttpCache::start());
    let (host, failpoints) = super::join(&test, &server.url()).steered();
    host.configure("sync", "false");
    host.write("out/file", "built");
    let reads_among = |keys: std::ops::Range<u32>| {
        keys.clone()
            .for_each(|number| drop(host.run(&["save", &format!("k/{number}"), "out"]).ok()));
        failpoints.watch_disk();
        let script = "digestfs restore none out --fallback k/ --allow-miss; digestfs push";
        host.shell(&format!("digestfs save --no-wait k/last{} out; {script}", keys.end)).ok();
        failpoints.heal_disk();
        failpoints.disk_log().iter().filter(|line| line.contains("/saves/")).count()
    };
    let (few, many) = (reads_among(0..20), reads_among(20..60));
    assert!(few > 0 && many <= few, "{few}, and then {many}");
}

#[test]
fn a_fallback_finds_an_old_save_once_all_newer_ones_have_gone() {
    let test = Sandbox::begin();
    let script = "mkdir out; for n in $(seq 20); do echo $n >out/file; digestfs save p/$n out; done
        for n in $(seq 4 20); do digestfs key rm p/$n; done; digestfs gc; rm -r out
        digestfs restore none out --fallback p/ --allow-miss; test $(cat out/file) = 3";
    test.shell(script).ok();
}
