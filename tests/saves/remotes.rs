//! Saves between hosts.

use std::fs;
use std::time::Duration;

use super::{join, lay_out, objects, restore_mark, save_marked, uploads};
use crate::servers::{Azurite, Fault, HttpCache, Minio, Nginx};
use crate::support::{Blob, KIB, Sandbox};

/// Also shows that a part is sent again once the remote has had it for days, and no sooner. A cloud copies it instead.
fn share(sandbox: &Sandbox, remote: &str) {
    lay_out(sandbox);
    let first = join(sandbox, remote);
    let saved = first.run(&["save", "npm/main/1", "work"]).ok().stdout;
    assert_eq!(first.status()["upload_queue"], 0);
    let (second, failpoints) = join(sandbox, remote).steered();
    assert_eq!(
        second.run(&["restore", "npm/x", "copy", "--fallback", "npm/main/"]).exits(1).stdout,
        saved
    );
    assert_eq!(sandbox.describe("copy"), sandbox.describe("work"));

    let sent = |host: &Sandbox| host.status()["uploaded"].as_u64().unwrap();
    second.run(&["save", "npm/main/2", "work"]).ok();
    assert_eq!(sent(&second), 2, "more than the manifest and the key went up");
    failpoints.set_clock_ahead(Duration::from_secs(3 * 24 * 3600));
    second.run(&["save", "npm/main/3", "work"]).ok();
    let is_cloud = remote.starts_with("s3:") || remote.starts_with("az:");
    assert_eq!(sent(&second), 2 + if is_cloud { 2 } else { sent(&first) });
}

#[test]
fn hosts_share_saves_through_a_directory() {
    let test = Sandbox::begin();
    fs::create_dir(test.path("share")).unwrap();
    share(&test, &format!("file://{}", test.path("share").display()));
}

#[test]
#[ignore = "needs nginx"]
fn hosts_share_saves_through_nginx() {
    let (test, nginx) = (Sandbox::begin(), Nginx::start());
    share(&test, &nginx.url());
}

#[test]
#[ignore = "needs MinIO"]
fn hosts_share_saves_through_a_bucket() {
    let (mut test, minio) = (Sandbox::begin(), Minio::start());
    test.environment.extend(minio.environment().map(|(name, value)| (name.into(), value)));
    share(&test, &format!("s3://{}/ci", Minio::BUCKET));
}

#[test]
#[ignore = "needs Azurite"]
fn hosts_share_saves_through_a_container() {
    let (test, azurite) = (Sandbox::begin(), Azurite::start());
    let sandbox =
        test.with_variable("AZURE_STORAGE_CONNECTION_STRING", azurite.connection_string());
    share(&sandbox, &format!("az://{}/ci", Azurite::CONTAINER));
}

#[test]
fn only_packs_travel_and_after_a_change_only_the_changed_ones() {
    let (test, server) = (Sandbox::begin(), HttpCache::start());
    for number in 0..400 {
        test.write(format!("work/{}/{number}", number / 10), Blob::seeded(number, 50 * KIB).bytes);
    }
    let first = join(&test, &server.url());
    first.shell("digestfs save a-1 work; digestfs push --all").ok();
    let whole = uploads(&server);
    assert!((10..25).contains(&whole), "{whole} objects went up");

    let fresh = join(&test, &server.url());
    fresh.shell("digestfs restore a-1 renamed; rm -r renamed/17; echo new > renamed/17; digestfs save a-2 renamed").ok();
    assert!(uploads(&server) - whole <= 5, "{} more went up", uploads(&server) - whole);
    join(&test, &server.url()).run(&["restore", "a-2", "copy"]).ok();
    assert_eq!(test.describe("copy"), test.describe("renamed"));
}

#[test]
fn a_part_that_the_remote_has_lost_or_spoilt_is_a_miss_until_the_next_save() {
    let (test, server) = (Sandbox::begin(), HttpCache::start());
    lay_out(&test);
    let first = join(&test, &server.url());
    first.run(&["save", "key", "work"]).ok();
    let path = format!("/cas/{}", objects(&first)[0]);
    let spoilt = vec![0; server.entry(&path).unwrap().len()];
    for harm in [&(|| server.remove(&path)) as &dyn Fn(), &|| server.insert(&path, spoilt.clone())]
    {
        harm();
        let (host, copy) = (join(&test, &server.url()), test.fresh_path("copy"));
        let mount = host.mount(&[]);
        let (job, restore) =
            (host.with_store(&mount.root), ["restore", "key", copy.to_str().unwrap()]);
        job.run(&restore).exits(1).says("lost its part");
        assert!(!copy.exists());
        job.run(&["save", "key", "work", "--if-absent"]).ok();
        join(&test, &server.url()).run(&restore).ok();
    }
}

#[test]
fn in_an_outage_saves_stay_queued_and_local_ones_are_restored() {
    let (test, server) = (Sandbox::begin(), HttpCache::start());
    let host = join(&test, &server.url());
    server.fail("", "", Fault::Status(401));
    for key in ["a/1", "a/2", "a/3"] {
        save_marked(&host, key, &[]).ok().says("stays queued");
    }
    assert_eq!(restore_mark(&host, "a/1", &[]), (0, "a/1".into()));
    assert_eq!(restore_mark(&host, "a/4", &["a/"]), (1, "a/3".into()));
    assert_eq!(restore_mark(&host, "b", &["b/"]), (2, "".into()));
    server.heal();
    let before = server.count("PUT", "/ac/");
    host.run(&["push"]).ok();
    assert_eq!(server.count("PUT", "/ac/") - before, 3 + 3 + 1, "an older save took the prefix");
    assert_eq!(restore_mark(&join(&test, &server.url()), "b", &["a/"]), (1, "a/3".into()));
}

#[test]
fn no_key_goes_up_before_all_of_its_parts() {
    let (test, server) = (Sandbox::begin(), HttpCache::start());
    lay_out(&test);
    let host = join(&test, &server.url());
    host.run(&["save", "a/1", "work", "--no-wait"]).ok();
    assert_eq!(server.requests().len(), 0);
    server.fail("PUT", &objects(&host)[0], Fault::Status(413));
    host.run(&["save", "a/1", "work"]).exits(2).says("cannot be uploaded");
    assert_eq!(server.count("PUT", "/ac/"), 0);
}

#[test]
fn the_parts_of_a_queued_save_are_evicted_last() {
    let (test, server) = (Sandbox::begin(), HttpCache::start());
    lay_out(&test);
    let (host, later) = (join(&test, &server.url()), Blob::seeded(1000, 2 << 20));
    host.run(&["save", "key", "work", "--no-wait"]).ok();
    server.insert(&format!("/cas/{}", later.hex), later.bytes.clone());
    host.run(&["fetch", &later.hex]).ok();
    host.run(&["gc", "--max-size", "15M"]).ok();
    assert!(!host.stores(&later));
    host.run(&["push"]).ok();
}

#[test]
fn another_hosts_newer_save_shows_at_once_by_prefix_and_within_a_minute_by_key() {
    let (test, server) = (Sandbox::begin(), HttpCache::start());
    let ((one, failpoints), other) =
        (join(&test, &server.url()).steered(), join(&test, &server.url()));
    save_marked(&one, "a/1", &[]).ok();
    save_marked(&other, "a/2", &["--ttl", "1h"]).ok();
    assert_eq!(restore_mark(&one, "none", &["a/"]), (1, "a/2".into()));
    test.write("again/file", "again");
    other.run(&["save", "a/1", "again"]).ok();
    failpoints.set_clock_ahead(Duration::from_secs(7200));
    one.shell("digestfs restore a/1 copy; diff -r again copy").ok();
    assert_eq!(restore_mark(&one, "a/2", &[]), (1, "".into()));
}

#[test]
fn a_load_from_the_remote_never_undoes_a_local_save() {
    let (test, server) = (Sandbox::begin(), HttpCache::start());
    test.write("theirs/mark", "theirs");
    join(&test, &server.url()).run(&["save", "key", "theirs"]).ok();
    let host = join(&test, &server.url());
    let (steered, failpoints) = host.steered();
    let loaded = failpoints.pause("name-loaded");
    let mut restore = steered.start(&["restore", "key", "copy"]);
    loaded.wait_until_reached();
    save_marked(&host, "key", &["--no-wait"]).ok();
    loaded.resume();
    restore.wait().ok();
    assert_eq!(restore_mark(&host, "key", &[]), (0, "key".into()));
}

#[test]
fn a_queued_save_that_is_lost_fails_the_next_push() {
    let (test, server) = (Sandbox::begin(), HttpCache::start());
    save_marked(&join(&test, &server.url()), "key", &[]).ok();
    let host = join(&test, &server.url());
    save_marked(&host, "key", &["--no-wait"]).ok();
    host.run(&["rm", &objects(&host)[0]]).ok();
    assert_eq!(restore_mark(&host, "key", &[]).0, 0);
    host.run(&["push"]).exits(2);
}

#[test]
fn a_save_that_cannot_fit_here_gives_way_to_a_fallback() {
    let (test, server) = (Sandbox::begin(), HttpCache::start());
    lay_out(&test);
    join(&test, &server.url()).run(&["save", "large", "work"]).ok();
    let host = join(&test, &server.url());
    host.configure("max-size", "5M");
    save_marked(&host, "small", &[]).ok();
    assert_eq!(restore_mark(&host, "large", &["small"]), (1, "small".into()));
    host.run(&["restore", "large", "copy"]).exits(2).says("raise max-size");
}

#[test]
fn packs_go_up_while_a_save_is_made_and_each_only_once() {
    let (test, server) = crate::fleet::hosts::begin();
    super::lay_out(&test);
    let (host, failpoints) = test.steered();
    let pause = failpoints.pause("name-checked");
    let mut save = host.start(&["save", "key", "work"]);
    pause.wait_until_reached();
    crate::support::eventually("a pack goes up", || !server.paths().is_empty());
    let sent_ahead = server.paths();
    assert_eq!(server.count("PUT", "/ac/"), 0);
    pause.resume();
    save.wait().ok();
    let parts = super::objects(&test).len();
    assert_eq!(server.count("PUT", "/cas/"), parts);
    // One asks whether it is there, and one whether it has stayed.
    assert_eq!(sent_ahead.iter().map(|path| server.count("HEAD", path)).max(), Some(2));
}
