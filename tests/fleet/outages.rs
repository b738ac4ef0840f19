//! An outage stops no build, and is an error wherever a miss would mislead.

use std::fs;

use super::hosts::{begin, has, join, offer};
use crate::servers::{Fault, HttpCache};
use crate::support::{Blob, KIB, Sandbox, errno, eventually};

fn trouble(host: &Sandbox) -> Option<String> {
    let remote = &host.status()["remote"];
    assert_eq!(remote["reachable"], remote["error"].is_null());
    remote["error"].as_str().map(Into::into)
}

#[test]
fn a_silent_remote_delays_one_lookup_and_is_then_skipped_until_it_answers() {
    let (host, server) = begin();
    let (steered, failpoints) = host.steered();
    failpoints.set_background(false);
    let (mount, remote_only) = (steered.mount(&[]), offer(&server, 100, KIB));
    let gate = server.hold("", "");
    let blobs = Vec::from_iter((0..10).map(|seed| Blob::seeded(seed, KIB)));
    for blob in &blobs {
        mount.publish(blob).unwrap();
        assert!(mount.serves(blob));
    }
    assert!(!mount.serves(&remote_only));
    host.put(&Blob::of("put never asks"));
    assert_eq!(server.count("", ""), 1);
    assert_eq!(mount.log().matches("going on without the remote").count(), 1);

    failpoints.set_background(true);
    eventually("status shows the outage", || trouble(&host).is_some());
    gate.open();
    eventually("the remote is asked again", || mount.serves(&remote_only));
    eventually("the uploads arrive", || blobs.iter().all(|blob| has(&server, blob)));
    eventually("status shows the recovery", || trouble(&host).is_none());
}

#[test]
fn elsewhere_an_outage_is_an_error() {
    let (host, server) = begin();
    let (mount, Blob { hex, .. }) = (host.mount(&[]), offer(&server, 1, KIB));
    server.fail("", "", Fault::Status(503));
    let commands =
        ["has ID", "get ID", "fetch ID", "pin name ID", "hold ID -- true", "has trees/ID"];
    let running = (0..).zip(commands).map(|(seed, command)| {
        let command = command.replace("ID", &Blob::seeded(seed, 8).hex);
        host.start(&Vec::from_iter(command.split(' ')))
    });
    let running = Vec::from_iter(running);
    for place in ["exec", "trees"] {
        assert_eq!(errno(fs::metadata(mount.path(place).join(&hex))), libc::EIO);
    }
    assert_eq!(errno(fs::metadata(mount.path("by-digest").join(&hex))), libc::ENOENT);
    for mut command in running {
        command.wait().exits(2).says("503").says(&server.url());
    }
    host.run(&["has", "--local", &hex]).exits(1);
}

#[test]
fn every_upload_arrives_after_an_outage_and_a_kill() {
    let (host, server) = begin();
    server.fail("", "", Fault::Hangup);
    let mut mount = host.mount(&[]);
    let blobs = Vec::from_iter((0..30).map(|seed| Blob::seeded(seed, 10 * KIB)));
    blobs.iter().for_each(|blob| mount.publish(blob).unwrap());
    host.run(&["push"]).exits(2);
    assert_eq!(host.status()["upload_queue"], 30);
    mount.kill();

    // The second daemon dies with uploads under way, which the server then drops.
    server.heal();
    server.fail("PUT", "", Fault::Hangup);
    let mut mount = host.mount(&[]);
    eventually("uploads are under way", || server.count("PUT", "") > 0);
    mount.kill();

    server.heal();
    let _mount = host.mount(&[]);
    eventually("the queue is empty", || host.status()["upload_queue"] == 0);
    assert!(blobs.iter().all(|blob| has(&server, blob)));
    host.run(&["push"]).ok();
}

#[test]
fn a_missing_directory_is_an_outage_and_is_not_made() {
    let sandbox = Sandbox::begin();
    let (root, blob) = (sandbox.path("share"), Blob::of("bytes"));
    let host = join(&sandbox, &format!("file://{}", root.display()));
    host.run(&["has", &blob.hex]).exits(2).says("create or mount it");
    host.put(&blob);
    host.run(&["push"]).exits(2);
    assert!(trouble(&host).is_some() && !root.exists());
    fs::create_dir(root).unwrap();
    host.run(&["push"]).ok();
    assert_eq!(trouble(&host), None);
}

#[test]
fn failing_uploads_do_not_turn_reads_into_misses() {
    let (host, server) = begin();
    let mount = host.mount(&[]);
    server.fail("PUT", "", Fault::Status(500));
    host.put(&Blob::of("never taken"));
    for attempt in 1..=4 {
        eventually("the upload is tried", || server.count("PUT", "") >= attempt);
        for seed in 0..5 {
            assert!(mount.serves(&offer(&server, 10 * attempt as u64 + seed, KIB)));
        }
    }
    eventually("status tells", || trouble(&host).is_some_and(|error| error.contains("500")));
}

#[test]
fn an_outage_ends_while_a_long_upload_is_under_way() {
    let (host, server) = begin();
    let (mount, blob) = (host.mount(&[]), offer(&server, 1, KIB));
    let gate = server.hold("PUT", "");
    host.put(&Blob::of("slow"));
    gate.await_arrivals(1);
    server.fail("HEAD", "", Fault::Status(503));
    assert!(!mount.serves(&blob));
    server.heal();
    eventually("the remote is asked again", || mount.serves(&blob));
    assert_eq!(server.count("PUT", ""), 1, "the first attempt is still under way");
}

#[test]
fn status_forgets_a_refusal_once_another_process_has_drained_the_queue() {
    let (host, server) = begin();
    let (steered, failpoints) = host.steered();
    let _mount = steered.mount(&[]);
    server.fail("PUT", "", Fault::Status(403));
    let blob = Blob::of("needs other credentials");
    host.put(&blob);
    eventually("status tells", || trouble(&host).is_some_and(|error| error.contains("403")));
    failpoints.set_background(false);
    server.heal();
    host.run(&["push"]).ok();
    failpoints.set_background(true);
    eventually("status recovers", || trouble(&host).is_none());
}

#[test]
fn status_notices_an_outage_that_an_idle_mount_has_not() {
    let (sandbox, server) = (Sandbox::begin(), HttpCache::start());
    let host = join(&sandbox, &server.url());
    let _mount = host.mount(&[]);
    eventually("the mount has asked", || host.status()["mounts"][0]["remote"]["has_asked"] == true);
    // The mount may have credentials that `status` lacks.
    server.fail("", "", Fault::Status(401));
    assert_eq!(trouble(&host), None);
    server.heal();
    server.fail("", "", Fault::Status(503));
    assert!(trouble(&host).is_some_and(|error| error.contains("503")));
}

#[test]
fn status_does_not_blame_a_new_remote_for_the_last_one() {
    let ((host, first), second) = (begin(), HttpCache::start());
    let mount = host.mount(&[]);
    first.fail("", "", Fault::Status(403));
    assert!(!mount.serves(&Blob::of("refused")));
    eventually("status tells", || trouble(&host).is_some());
    host.configure("remote", &second.url());
    eventually("status recovers", || trouble(&host).is_none());
}
