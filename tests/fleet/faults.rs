//! A remote that lies or breaks: no wrong or partial byte is served or kept.

use std::fs;

use super::hosts::{assert_reads, begin, cat, has, key, offer};
use crate::servers::{Fault, Gate};
use crate::support::{Blob, KIB, MIB, errno, eventually};

const SIZE: usize = 300 * KIB;

/// Reads in the mount and by command while every GET has this fault, and again once it is over.
fn fails_cleanly(fault: Fault, complaint: &str) {
    let (host, server) = begin();
    let (mount, blob) = (host.mount(&[]), offer(&server, 1, SIZE));
    server.fail("GET", "", fault);
    let mut command = host.with_store("store").start(&["get", &blob.hex, "copy"]);
    assert_eq!(errno(fs::read(mount.object(&blob))), libc::EIO);
    command.wait().exits(2).says(complaint).says(&blob.hex);
    assert!(mount.log().contains(complaint), "{}", mount.log());
    assert!(!host.stores(&blob) && !host.path("copy").exists());
    assert_eq!(host.staged_files().len(), 0);
    assert!(server.count("GET", "") <= 8, "the retries are bounded");

    server.heal();
    eventually("the object can be read", || mount.serves(&blob));
    host.run(&["verify"]).ok();
}

#[test]
fn wrong_bytes_of_the_right_length() {
    fails_cleanly(Fault::WrongBytes, "wrong bytes");
}

#[test]
fn a_length_that_is_too_small() {
    fails_cleanly(Fault::WrongSize(100), "wrong bytes");
}

#[test]
fn a_length_that_is_too_large() {
    fails_cleanly(Fault::WrongSize(MIB as u64), "the connection failed");
}

#[test]
fn a_cut_body() {
    fails_cleanly(Fault::CutAfter(SIZE / 2), "cannot be resumed");
}

#[test]
#[ignore = "waits out two stalls of 10 seconds in each of two processes"]
fn a_stalled_body() {
    fails_cleanly(Fault::HoldAfter(SIZE / 2, Gate::default()), "timed out");
}

#[test]
fn forbidden() {
    fails_cleanly(Fault::Status(403), "403");
}

#[test]
fn a_server_error() {
    fails_cleanly(Fault::Status(500), "500");
}

#[test]
fn an_unavailable_server() {
    fails_cleanly(Fault::Status(503), "503");
}

#[test]
fn passing_faults_are_retried_also_without_ranges() {
    let (host, server) = begin();
    let (mount, blob) = (host.mount(&[]), offer(&server, 1, SIZE));
    for fault in [Fault::Status(503), Fault::CutAfter(SIZE / 2), Fault::Hangup] {
        server.fail_times(1, "GET", "", fault);
    }
    assert!(mount.serves(&blob));
    assert_eq!(server.count("GET", ""), 4);
}

#[test]
fn a_wrong_size_at_stat_neither_cuts_nor_pads_a_read() {
    let (host, server) = begin();
    let mount = host.mount(&[]);
    for claimed in [1, 10 * MIB as u64, i64::MAX as u64] {
        let blob = offer(&server, claimed, SIZE);
        server.fail("HEAD", &blob.hex, Fault::WrongSize(claimed));
        assert_reads(&mut cat(&host, mount.object(&blob)), &blob);
    }
    let blob = offer(&server, 0, SIZE);
    server.fail("HEAD", &blob.hex, Fault::WrongSize(0));
    assert!(mount.serves(&blob));
}

#[test]
fn a_body_without_a_length_is_cut_off_at_the_size_or_the_limit() {
    let (host, server) = begin();
    host.configure("max-size", "2M");
    let (mount, blob) = (host.mount(&[]), Blob::seeded(1, KIB));
    server.insert(&key(&blob.hex), vec![7; 8 * MIB]);
    server.fail("HEAD", &blob.hex, Fault::WrongSize(KIB as u64));
    server.fail("GET", "", Fault::NoLength);
    assert_eq!(errno(fs::read(mount.object(&blob))), libc::EIO);
    assert!(mount.log().contains("more than the 1024 bytes"), "{}", mount.log());
    host.run(&["fetch", &blob.hex]).exits(2).says("max-size");
    assert_eq!(host.staged_files().len(), 0);
    assert!(mount.serves(&offer(&server, 2, SIZE)));
}

#[test]
fn publishing_the_right_bytes_mends_the_remote() {
    let (host, server) = begin();
    let (seen, cut) = (Blob::seeded(1, KIB), Blob::seeded(2, KIB));
    server.insert(&key(&seen.hex), vec![0; KIB]);
    server.insert(&key(&cut.hex), &cut.bytes[..10]);
    assert!(host.run(&["get", &seen.hex]).exits(2).bytes.is_empty());
    assert_eq!(host.events_of("rejected")[0]["expected"], *seen.hex);
    host.put(&seen);
    host.put(&cut);
    host.run(&["push"]).ok();
    assert!(has(&server, &seen) && has(&server, &cut));
}
