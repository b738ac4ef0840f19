//! One fetch for all readers, whatever happens to any of them.

use std::fs;
use std::time::Duration;

use rustix::process::Signal;

use super::hosts::{assert_reads, await_waiters, begin, cat, key, offer};
use crate::servers::{Fault, Gate, HttpCache};
use crate::support::{Blob, Failpoints, KIB, MIB, errno, eventually};

/// Holds the next download of `blob` halfway.
fn hold_halfway(server: &HttpCache, blob: &Blob) -> Gate {
    let gate = Gate::default();
    server.fail_times(1, "GET", &blob.hex, Fault::HoldAfter(blob.bytes.len() / 2, gate.clone()));
    gate
}

/// Each try for a lock opens a lock file.
fn lock_attempts(failpoints: &Failpoints) -> usize {
    failpoints.disk_log().iter().filter(|line| line.contains("/run/locks.")).count()
}

#[test]
fn a_hundred_cold_readers_on_two_mounts_cause_one_get() {
    let (host, server) = begin();
    let (mounts, blob) = ([host.mount(&[]), host.mount(&[])], offer(&server, 1, 300 * KIB));
    let gate = hold_halfway(&server, &blob);
    let mut readers = Vec::from_iter((0..100).map(|n| cat(&host, mounts[n % 2].object(&blob))));
    mounts.iter().for_each(|mount| await_waiters(mount, 50));
    assert!(readers.iter().all(|reader| reader.stdout_so_far().is_empty()) && !host.stores(&blob));
    gate.open();
    readers.iter_mut().for_each(|reader| assert_reads(reader, &blob));
    assert_eq!((server.count("GET", ""), host.events_of("fetched").len()), (1, 1));
}

#[test]
fn the_reader_that_began_a_fetch_can_be_killed_without_harm() {
    for signal in [Signal::KILL, Signal::TERM] {
        let (host, server) = begin();
        let (mount, blob) = (host.mount(&[]), offer(&server, 1, MIB));
        let gate = hold_halfway(&server, &blob);
        let mut first = cat(&host, mount.object(&blob));
        gate.await_arrivals(1);
        let mut second = cat(&host, mount.object(&blob));
        first.signal(signal);
        eventually("the reader dies while the fetch is held", || !first.is_running());
        gate.open();
        assert_reads(&mut second, &blob);
        assert_eq!(server.count("GET", ""), 1);
    }
}

#[test]
fn a_reader_that_handles_an_interrupt_gets_control_back() {
    let (host, server) = begin();
    let (mount, blob) = (host.mount(&[]), offer(&server, 1, MIB));
    let gate = hold_halfway(&server, &blob);
    let script = format!("trap 'exit 7' TERM; true < {}", mount.object(&blob).display());
    let mut shell = host.spawn(host.program("sh").args(["-c", &script]));
    gate.await_arrivals(1);
    shell.signal(Signal::TERM);
    shell.wait().exits(7);
    assert_eq!(server.count("GET", ""), 1);
}

#[test]
fn a_reader_that_is_suspended_and_continued_sees_no_error_and_can_still_be_killed() {
    let (host, server) = begin();
    let (mount, local) = (host.mount(&[]), Blob::of("local"));
    host.put(&local);
    let [kept, killed] = [1, 2].map(|seed| offer(&server, seed, KIB));
    let gate = server.hold("GET", "");
    let mut readers = [&kept, &killed].map(|blob| cat(&host, mount.object(blob)));
    gate.await_arrivals(2);
    for signal in [Signal::STOP, Signal::CONT] {
        readers.iter().for_each(|reader| reader.signal(signal));
        // The kernel hands over interrupts before later requests.
        assert_reads(&mut cat(&host, mount.object(&local)), &local);
    }
    readers[1].signal(Signal::KILL);
    readers[1].wait().exits(-libc::SIGKILL);
    gate.open();
    assert_reads(&mut readers[0], &kept);
    assert_eq!(server.count("GET", ""), 2);
}

#[test]
fn a_waiter_takes_over_from_a_killed_mount() {
    let (host, server) = begin();
    let (mut doomed, other, blob) = (host.mount(&[]), host.mount(&[]), offer(&server, 1, MIB));
    let gate = hold_halfway(&server, &blob);
    let mut first = cat(&host, doomed.object(&blob));
    gate.await_arrivals(1);
    let mut readers = Vec::from_iter((0..10).map(|_| cat(&host, other.object(&blob))));
    await_waiters(&other, 10);
    doomed.kill();
    assert!(first.wait().exits(1).bytes.is_empty());
    readers.iter_mut().for_each(|reader| assert_reads(reader, &blob));
    assert_eq!(server.count("GET", ""), 2);
    eventually("the dead fetch's file is cleared", || host.staged_files().is_empty());
}

#[test]
#[ignore = "waits 10 seconds for the takeover"]
fn a_waiter_takes_over_from_a_stopped_fetcher_while_other_fetches_get_on() {
    let (host, server) = begin();
    let (mount, blob) = (host.mount(&[]), offer(&server, 1, MIB));
    // These digits choose the word in which a transfer shows its signs of life.
    let seed = (0..).find(|&seed| Blob::seeded(seed, 40 * KIB).hex[14..16] == blob.hex[14..16]);
    let neighbour = offer(&server, seed.unwrap(), 40 * KIB);
    server.fail("GET", &neighbour.hex, Fault::Pieces(200, Duration::from_millis(500)));
    let _slow = host.start(&["fetch", &neighbour.hex]);

    let gate = hold_halfway(&server, &blob);
    let mut fetcher = host.start(&["get", &blob.hex]);
    gate.await_arrivals(1);
    fetcher.signal(Signal::STOP);
    let mut readers = Vec::from_iter((0..10).map(|_| cat(&host, mount.object(&blob))));
    readers.iter_mut().for_each(|reader| assert_reads(reader, &blob));
    assert_eq!(server.count("GET", &blob.hex), 2);

    gate.open();
    fetcher.signal(Signal::CONT);
    assert_reads(&mut fetcher, &blob);
    assert_eq!(host.events_of("fetched").len(), 1);
}

#[test]
#[ignore = "a download of 13 seconds"]
fn a_slow_fetch_that_gets_on_is_not_taken_over() {
    let (host, server) = begin();
    let (mount, blob) = (host.mount(&[]), offer(&server, 1, 26 * 200));
    server.fail("GET", "", Fault::Pieces(200, Duration::from_millis(500)));
    let mut readers = [host.start(&["get", &blob.hex]), cat(&host, mount.object(&blob))];
    readers.iter_mut().for_each(|reader| assert_reads(reader, &blob));
    assert_eq!(server.count("GET", ""), 1);
}

#[test]
fn waiters_share_a_failure_and_later_readers_do_not() {
    let (host, server) = begin();
    let (mount, blob) = (host.mount(&[]), Blob::seeded(1, KIB));
    server.insert(&key(&blob.hex), vec![0; KIB]);
    let gate = server.hold("GET", "");
    let readers = Vec::from_iter((0..30).map(|_| cat(&host, mount.object(&blob))));
    await_waiters(&mount, 30);
    gate.open();
    for mut reader in readers {
        assert!(reader.wait().exits(1).says("Input/output error").bytes.is_empty());
    }
    // A few may have come too late to wait.
    assert!(server.count("GET", "") < 10, "{} tried in turn", server.count("GET", ""));
    assert!(mount.serves(&offer(&server, 1, KIB)));
}

#[test]
fn what_is_too_long_for_a_tree_still_reaches_a_waiter_that_wants_a_file() {
    let (host, server) = begin();
    let (steered, failpoints) = host.steered();
    failpoints.set_background(false);
    let (mount, blob) = (steered.mount(&[]), Blob::of(vec![0; 64 * MIB + 1]));
    server.insert(&key(&blob.hex), blob.bytes.clone());
    let gate = server.hold("GET", "");
    let mut as_tree = host.spawn(host.program("stat").arg(mount.path("trees").join(&blob.hex)));
    gate.await_arrivals(1);
    failpoints.watch_disk();
    let mut as_file = cat(&host, mount.object(&blob));
    eventually("the reader waits for that fetch", || lock_attempts(&failpoints) >= 20);
    failpoints.heal_disk();
    gate.open();
    as_tree.wait().exits(1).says("No such file");
    assert_reads(&mut as_file, &blob);
    assert_eq!(server.count("GET", ""), 2);
}

/// A newcomer's attempts are the measure, so the speed of the machine does not count.
#[test]
fn a_waiter_tries_less_often_the_longer_it_has_waited() {
    let (host, server) = begin();
    let blob = offer(&server, 1, 100 * KIB);
    server.fail("GET", "", Fault::Pieces(100, Duration::from_millis(100)));
    let _fetcher = host.start(&["fetch", &blob.hex]);
    eventually("the download begins", || server.count("GET", "") == 1);
    let await_attempts = |failpoints: &Failpoints, count| {
        eventually("the waiter has tried enough", || lock_attempts(failpoints) >= count);
    };
    let start_waiter = |attempts| {
        let (steered, failpoints) = host.steered();
        failpoints.watch_disk();
        let waiter = steered.start(&["fetch", &blob.hex]);
        await_attempts(&failpoints, attempts);
        (waiter, failpoints)
    };
    let (_early, early) = start_waiter(110);
    // A newcomer that the machine has held up is new no longer, so another takes its place.
    eventually("a newcomer tries over twice as often", || {
        let (_late, late) = start_waiter(35);
        let before = [&early, &late].map(lock_attempts);
        await_attempts(&late, before[1] + 30);
        let (early, late) = (lock_attempts(&early) - before[0], lock_attempts(&late) - before[1]);
        early > 0 && 2 * early < late
    });
    assert_eq!(server.count("GET", ""), 1);
}

#[test]
fn rm_is_busy_from_the_start_of_a_fetch_to_its_publication() {
    let (host, server) = begin();
    let (steered, failpoints) = host.steered();
    let mount = steered.mount(&[]);
    for by_command in [false, true] {
        let blob = offer(&server, by_command.into(), MIB);
        let assert_busy = || {
            host.run(&["rm", &blob.hex]).exits(1).says("busy");
            assert_eq!(errno(fs::remove_file(mount.object(&blob))), libc::EBUSY);
        };
        let (gate, fetched) = (hold_halfway(&server, &blob), failpoints.pause("object-fetched"));
        let mut reader = match by_command {
            true => steered.start(&["fetch", &blob.hex]),
            false => cat(&host, mount.object(&blob)),
        };
        gate.await_arrivals(1);
        assert_busy();
        gate.open();
        fetched.wait_until_reached();
        assert_busy();
        fetched.resume();
        reader.wait().ok();
        host.remove_once_closed(&blob);
        assert!(!host.stores(&blob));
    }
}

#[test]
fn local_work_passes_slow_fetches() {
    let (host, server) = begin();
    let (mount, local) = (host.mount(&[]), Blob::seeded(100, MIB));
    host.put(&local);
    let blobs = Vec::from_iter((0..40).map(|seed| offer(&server, seed, KIB)));
    let gate = server.hold("GET", "");
    let mut readers = Vec::from_iter(blobs.iter().map(|blob| cat(&host, mount.object(blob))));
    gate.await_arrivals(blobs.len());
    assert!(mount.serves(&local));
    mount.publish(&Blob::of("new")).unwrap();
    // Also of something that is being fetched.
    host.put(&blobs[0]);
    assert!(readers[1..].iter_mut().all(|reader| reader.is_running()));
    gate.open();
    readers.iter_mut().zip(&blobs).for_each(|(reader, blob)| assert_reads(reader, blob));
}

#[test]
fn a_mount_ends_on_sigterm_during_a_fetch() {
    let (host, server) = begin();
    let (mut mount, blob) = (host.mount(&[]), offer(&server, 1, MIB));
    let gate = server.hold("GET", "");
    let mut reader = cat(&host, mount.object(&blob));
    gate.await_arrivals(1);
    mount.daemon.signal(Signal::TERM);
    mount.daemon.wait().ok();
    assert!(reader.wait().exits(1).bytes.is_empty());
    host.run(&["verify"]).ok();
}
