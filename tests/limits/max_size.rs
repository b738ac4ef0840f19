//! `max-size`, with several processes writing.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::sync::RwLock;
use std::thread;
use std::time::Duration;

use super::common::*;
use crate::support::*;

#[test]
fn ten_times_the_limit_through_two_mounts_and_put_spares_what_is_needed() {
    const LIMIT: usize = 16 * MIB;
    const WRITERS: usize = 3;
    let sandbox = Sandbox::begin();
    sandbox.configure("max-size", "16M");
    let needed = blobs(0..6, 200 * KIB);
    put_aged(&sandbox, &needed);
    let [pinned, leased, open, held, hot, idle] = &needed[..] else { unreachable!() };
    sandbox.run(&["pin", "release", &pinned.hex]).ok();
    sandbox.run(&["pin", "job", &leased.hex, "--ttl", "1h"]).ok();
    let mounts = [sandbox.mount(&[]), sandbox.mount(&[])];
    let mut reader = File::open(mounts[0].object(open)).unwrap();
    let _holder = hold(&sandbox, held);

    // A walk is no snapshot, so the store is measured between writes.
    let between_writes = RwLock::new(());
    let sandbox: &Sandbox = &sandbox;
    let write_share = |writer: usize| {
        let mut written = 0;
        for round in 0.. {
            let blob =
                Blob::seeded((1000 * (writer + 1) + round) as u64, (1 + round % 7) * 150 * KIB);
            let writing = between_writes.read().unwrap();
            // The store learns of repeated reads by one mount a second late, and of `get` at once.
            assert!(sandbox.run(&["get", &hot.hex]).ok().bytes == hot.bytes);
            match mounts.get(writer) {
                Some(mount) => mount.publish(&blob).unwrap(),
                None => sandbox.put(&blob),
            }
            drop(writing);
            if round % 4 == 0 {
                let _still = between_writes.write().unwrap();
                let used = du(&sandbox.store);
                assert!(used <= LIMIT + MIB, "{used} bytes in use");
            }
            written += blob.bytes.len();
            if written * WRITERS > 10 * LIMIT {
                break;
            }
        }
    };
    thread::scope(|scope| {
        let writers = [0, 1, 2].map(|writer| scope.spawn(move || write_share(writer)));
        while !writers.iter().all(|writer| writer.is_finished()) {
            // A walk that overlaps writes counts both victims and their successors, unless it is
            // brief: so the least of a few is taken.
            let used = (0..5).map(|_| du(&sandbox.store)).min().unwrap();
            assert!(used <= LIMIT + WRITERS * MIB, "{used} bytes in use during writes");
            thread::sleep(Duration::from_millis(100));
        }
    });

    assert!([pinned, leased, open, held, hot].iter().all(|blob| mounts[1].serves(blob)));
    assert!(!sandbox.stores(idle));
    let mut bytes = Vec::new();
    reader.read_to_end(&mut bytes).unwrap();
    assert!(bytes == open.bytes);
    assert!(figure(sandbox, "usage_bytes") > LIMIT / 2, "far more was evicted than had to be");
    sandbox.run(&["verify"]).ok();
}

#[test]
fn staged_files_count_for_every_process_at_their_apparent_size() {
    let sandbox = Sandbox::begin();
    sandbox.configure("max-size", "4M");
    let mut mount = sandbox.mount(&[]);
    let sparse = File::create(mount.path("staging/sparse")).unwrap();
    sparse.set_len(3 * MIB as u64).unwrap();
    drop(sparse);
    let blob = Blob::seeded(0, 2 * MIB);
    sandbox.run_with_input(&["put", "-"], &blob.bytes).exits(2).says("max-size");
    assert_eq!(errno(sandbox.mount(&[]).publish(&blob)), libc::ENOSPC);
    // The reservation goes with its process.
    mount.kill();
    sandbox.put(&blob);
}

#[test]
fn an_object_of_known_size_that_cannot_fit_evicts_nothing() {
    let sandbox = Sandbox::begin();
    sandbox.configure("max-size", "4M");
    let (old, pinned) = (blobs(0..4, 256 * KIB), Blob::seeded(9, 2 * MIB));
    put_aged(&sandbox, &old);
    sandbox.run_with_input(&["put", "--pin", "big", "-"], &pinned.bytes).ok();
    let mount = sandbox.mount(&[]);
    // Beyond the limit itself, and beyond what the pin leaves of it.
    for size in [5 * MIB, 3 * MIB] {
        let path = &as_files(&sandbox, &[Blob::seeded(10, size)])[0];
        sandbox.run(&["put", path]).exits(2).says("max-size");
        let file = File::create(mount.path("staging/large")).unwrap();
        assert_eq!(errno(file.set_len(size as u64)), libc::ENOSPC);
        let flags = rustix::fs::FallocateFlags::empty();
        assert_eq!(
            rustix::fs::fallocate(&file, flags, 0, size as u64),
            Err(rustix::io::Errno::NOSPC)
        );
        assert_eq!(stored(&sandbox, &old), [true; 4]);
    }
}

#[test]
fn a_refused_writer_of_unknown_size_leaves_nothing_once_it_is_done() {
    let sandbox = Sandbox::begin();
    sandbox.configure("max-size", "2M");
    let (pinned, large) = (Blob::seeded(0, 100 * KIB), Blob::seeded(1, 3 * MIB));
    sandbox.run_with_input(&["put", "--pin", "keep", "-"], &pinned.bytes).ok();
    let mount = sandbox.mount(&[]);
    let is_clear = || figure(&sandbox, "staged_bytes") == 0 && sandbox.staged_files().is_empty();
    let overfill = |path| {
        let mut file = File::create(path).unwrap();
        let written = large.bytes.chunks(64 * KIB).try_for_each(|chunk| file.write_all(chunk));
        assert_eq!(errno(written), libc::ENOSPC);
        assert!(du(&sandbox.store) <= 3 * MIB);
        assert!(figure(&sandbox, "staged_bytes") > MIB);
        assert!(mount.serves(&pinned));
        file
    };

    assert_eq!(errno(close(overfill(mount.object(&large)))), libc::ENOSPC);
    eventually("the draft is gone", is_clear);

    // A scratch file stays, as on any filesystem, until it is removed.
    drop(overfill(mount.path("staging/large")));
    assert!(!is_clear());
    fs::remove_file(mount.path("staging/large")).unwrap();
    eventually("the scratch file is gone", is_clear);

    sandbox.write("large", &large.bytes);
    sandbox.shell("cat large | digestfs put -").exits(2).says("max-size");
    assert!(is_clear() && !sandbox.stores(&large));
    mount.publish(&Blob::seeded(2, MIB + MIB / 2)).unwrap();
}

#[test]
fn a_mount_evicts_ahead_of_need_and_readers_do_not_wait_for_it() {
    let sandbox = Sandbox::begin();
    let old = blobs(0..40, 100 * KIB);
    put_aged(&sandbox, &old);
    let limit = figure(&sandbox, "usage_bytes") + 16 * KIB;
    sandbox.configure("max-size", &limit.to_string());
    let (steered, failpoints) = sandbox.steered();
    let evicting = failpoints.pause("remove-checked");
    let mount = steered.mount(&[]);
    evicting.wait_until_reached();
    assert!(old[1..].iter().all(|blob| mount.serves(blob)));
    evicting.resume();
    eventually("there is headroom", || figure(&sandbox, "usage_bytes") <= limit - limit / 20);
    assert!(figure(&sandbox, "objects") >= 35);
}

#[test]
fn a_mount_serves_after_a_crash_without_looking_at_the_objects() {
    let sandbox = Sandbox::begin();
    sandbox.configure("max-size", "1G");
    let old = blobs(0..20, KIB);
    put_aged(&sandbox, &old);
    sandbox.mount(&[]).kill();
    fs::remove_file(sandbox.store.join("run/state")).unwrap();
    let (steered, failpoints) = sandbox.steered();
    failpoints.set_background(false);
    failpoints.watch_disk();
    let mount = steered.mount(&[]);
    let log = failpoints.disk_log();
    assert!(!log.is_empty() && !log.iter().any(|line| line.contains("/cas/")), "{log:?}");
    assert!(mount.serves(&old[0]));
    failpoints.heal_disk();
    failpoints.set_background(true);
    eventually("the count is right again", || {
        let disk = rustix::fs::statvfs(&mount.root).unwrap();
        ((disk.f_blocks - disk.f_bfree) * disk.f_frsize) as usize >= 20 * 4 * KIB
    });
}
