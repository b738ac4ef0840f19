//! Reading through to a remote that behaves.

use std::fs;
use std::time::Duration;

use super::hosts::{begin, key, offer};
use crate::support::{Blob, KIB, MIB, errno, eventually};

#[test]
fn stat_asks_for_the_size_and_the_first_read_fetches() {
    let (host, server) = begin();
    let (mount, blob) = (host.mount(&[]), offer(&server, 1, 300 * KIB));
    assert_eq!(fs::metadata(mount.object(&blob)).unwrap().len(), blob.bytes.len() as u64);
    host.run(&["has", &blob.hex]).ok();
    host.run(&["has", "--local", &blob.hex]).exits(1);
    assert_eq!(server.count("GET", ""), 0);

    assert!(mount.serves(&blob) && host.stores(&blob));
    let requests = server.count("", &blob.hex);
    assert!(mount.serves(&blob));
    host.run(&["push"]).ok();
    assert_eq!(server.count("", &blob.hex), requests, "what was fetched is local, and stays so");
    assert_eq!((server.count("GET", ""), host.events_of("fetched").len()), (1, 1));
}

#[test]
fn exec_and_the_commands_read_through() {
    let (host, server) = begin();
    let script = Blob::of("#!/bin/sh\necho ran\n");
    server.insert(&key(&script.hex), script.bytes.clone());
    let mount = host.mount(&["--read-only"]);
    assert_eq!(
        host.shell(&format!("{}/exec/{}", mount.root.display(), script.hex)).stdout,
        "ran\n"
    );

    let absent = Blob::of("absent");
    let commands = ["get ID", "fetch ID", "pin name ID", "hold ID -- true", "ref set name ID"];
    for (seed, command) in (0..).zip(commands) {
        let blob = offer(&server, seed, KIB);
        host.shell(&format!("digestfs {}", command.replace("ID", &blob.hex))).ok();
        assert!(host.stores(&blob) || command.starts_with("ref"), "{command}");
        host.shell(&format!("digestfs {}", command.replace("ID", &absent.hex))).exits(1);
    }
}

#[test]
fn a_miss_is_remembered_for_five_seconds_but_hides_no_publication() {
    let (host, server) = begin();
    let (steered, failpoints) = host.steered();
    let (mount, blob, local) = (steered.mount(&[]), Blob::seeded(1, KIB), Blob::seeded(2, KIB));
    assert!(!mount.serves(&blob));
    offer(&server, 1, KIB);
    assert!(!mount.serves(&blob));
    assert_eq!(server.count("", &blob.hex), 1);
    host.run(&["has", &blob.hex]).ok();
    failpoints.set_clock_ahead(Duration::from_secs(5));
    assert!(mount.serves(&blob));

    assert!(!mount.serves(&local));
    host.put(&local);
    assert!(mount.serves(&local));
}

#[test]
fn a_removal_is_remembered_for_five_seconds() {
    let (host, server) = begin();
    let (steered, failpoints) = host.steered();
    let (mount, blob) = (steered.mount(&[]), offer(&server, 1, KIB));
    assert!(mount.serves(&blob));
    eventually("the mount lets go", || fs::remove_file(mount.object(&blob)).is_ok());
    assert!(!mount.serves(&blob));
    failpoints.set_clock_ahead(Duration::from_secs(5));
    assert!(mount.serves(&blob));
    host.remove_once_closed(&blob);
    assert_eq!(server.entry(&key(&blob.hex)), Some(blob.bytes));
}

#[test]
fn a_damaged_copy_is_fetched_again_unnoticed() {
    let (host, server) = begin();
    let blobs = [1, 2, 3, 4, 5].map(|seed| offer(&server, seed, 300 * KIB));
    for blob in &blobs {
        host.run(&["fetch", &blob.hex]).ok();
    }
    let [flipped, cut, grown, emptied, by_command] = &blobs;
    host.damage(&flipped.hex);
    host.damage(&by_command.hex);
    for (blob, size) in [(cut, 10), (grown, MIB as u64), (emptied, 0)] {
        let file = fs::File::options().write(true).open(host.object_file(&blob.hex));
        file.unwrap().set_len(size).unwrap();
    }
    assert!(host.run(&["get", &by_command.hex]).ok().bytes == by_command.bytes);
    let mount = host.mount(&[]);
    assert!(blobs.iter().all(|blob| mount.serves(blob)));
    assert_eq!(host.events_of("quarantined").len(), blobs.len());
}

#[test]
fn fetches_obey_the_size_limit() {
    let (host, server) = begin();
    host.configure("max-size", "4M");
    let mount = host.mount(&[]);
    let blobs = Vec::from_iter((0..8).map(|seed| offer(&server, seed, MIB)));
    for blob in &blobs {
        assert!(mount.serves(blob));
        assert!(blobs.iter().filter(|blob| host.stores(blob)).count() <= 4);
    }
    let huge = offer(&server, 9, 5 * MIB);
    assert_eq!(errno(fs::read(mount.object(&huge))), libc::ENOSPC);
    host.run(&["fetch", &huge.hex]).exits(2).says("max-size");
    assert!(host.stores(&blobs[7]), "what can never fit evicts nothing");
}

#[test]
fn an_object_that_expires_between_stat_and_open_is_a_miss() {
    let (host, server) = begin();
    let (mount, blob) = (host.mount(&[]), offer(&server, 1, KIB));
    fs::metadata(mount.object(&blob)).unwrap();
    server.remove(&key(&blob.hex));
    assert!(!mount.serves(&blob));
}

#[test]
fn an_object_that_only_the_remote_has_can_be_published_without_a_fetch() {
    let (host, server) = begin();
    let (mount, blob) = (host.mount(&[]), offer(&server, 1, KIB));
    mount.publish(&blob).unwrap();
    host.run(&["push"]).ok();
    assert!(host.stores(&blob));
    assert_eq!(server.count("GET", "") + server.count("PUT", ""), 0);
}

#[test]
fn a_running_mount_adopts_a_new_remote() {
    let (host, server) = begin();
    host.configure("remote", "none");
    let (mount, blob) = (host.mount(&[]), offer(&server, 1, KIB));
    assert!(!mount.serves(&blob));
    assert!(host.status()["remote"].is_null());
    host.configure("remote", &server.url());
    crate::support::eventually("the mount asks the remote", || mount.serves(&blob));
}
