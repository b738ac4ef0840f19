//! Many at once: they wait their turn, and not behind a directory's lock.

use std::fs::{self, File};
use std::thread;

use rustix::process::{Pid, Resource, Rlimit, prlimit};

use super::hosts::{await_waiters, begin, cat, offer};
use crate::support::{Blob, KIB, eventually};

#[test]
fn a_crowd_of_cold_readers_is_served_within_1024_descriptors() {
    let (host, server) = begin();
    host.configure("sync", "false");
    let limited =
        host.write("limited", format!("#!/bin/sh\nulimit -n 1024; exec {:?} \"$@\"", host.binary));
    host.shell("chmod +x limited").ok();
    let mut small = host.clone();
    small.binary = limited;
    let (mount, gate) = (small.mount(&[]), server.hold("GET", ""));
    let most = rustix::process::getrlimit(Resource::Nofile).maximum;
    prlimit(None::<Pid>, Resource::Nofile, Rlimit { current: most, maximum: most }).unwrap();
    let blobs = Vec::from_iter((0..1500).map(|seed| offer(&server, seed, KIB)));
    thread::scope(|scope| {
        for blob in &blobs {
            // In `by-digest/` a lookup has two seconds, which so many threads can take from the server.
            let path = mount.path("exec").join(&blob.hex);
            scope.spawn(|| assert!(fs::read(path).unwrap() == blob.bytes));
        }
        gate.await_arrivals(100);
        await_waiters(&mount, 1024);
        mount.publish(&Blob::of("passes the crowd")).unwrap();
        gate.open();
    });
}

#[test]
fn transfers_limits_the_requests_at_once() {
    let (host, server) = begin();
    host.configure("transfers", "3");
    let blobs = Vec::from_iter((0..20).map(|seed| offer(&server, seed, KIB)));
    let (mount, gate) = (host.mount(&[]), server.hold("GET", ""));
    let readers =
        Vec::from_iter(blobs.iter().map(|blob| cat(&host, mount.path("exec").join(&blob.hex))));
    gate.await_arrivals(3);
    await_waiters(&mount, 20);
    assert_eq!(server.count("GET", ""), 3);
    // A lookup that publishing needs does not wait for those.
    let other = mount.object(&offer(&server, 99, KIB));
    eventually("the lookup is answered", || other.exists());
    host.configure("transfers", "20");
    gate.await_arrivals(20);
    gate.open();
    readers.into_iter().for_each(|mut reader| drop(reader.wait().ok()));
    for bad in ["0", "1025", "many", "none"] {
        host.run(&["config", "transfers", bad]).exits(2).says("from 1 to 1024");
    }
    assert_eq!(host.run(&["config", "transfers"]).ok().stdout, "20\n");
}

#[test]
fn status_tells_local_hits_from_downloads() {
    let (host, server) = begin();
    let (mount, far, near) = (host.mount(&[]), offer(&server, 1, KIB), Blob::of("near"));
    host.put(&near);
    assert!([&far, &far, &near].iter().all(|blob| mount.serves(blob)));
    let status = host.status();
    assert_eq!(["hits", "local_hits", "downloaded_hits"].map(|it| &status[it]), [3, 2, 1]);
    assert!(host.run(&["status"]).ok().stdout.contains("2 local, 1 downloaded"));
}

#[test]
#[ignore = "needs root, to see its callers' system calls"]
fn creating_an_object_asks_no_remote_under_the_directorys_lock() {
    let (host, server) = begin();
    host.configure("upload", "false");
    let (mount, far) = (host.mount(&[]), offer(&server, 1, KIB));
    (2..34).for_each(|seed| mount.publish(&Blob::seeded(seed, KIB)).unwrap());
    assert_eq!(server.count("", ""), 0);

    // These opens depend on what is there.
    let mut options = File::options();
    assert!(options.clone().write(true).create_new(true).open(mount.object(&far)).is_err());
    let far = offer(&server, 99, KIB);
    let file = options.read(true).write(true).create(true).open(mount.object(&far)).unwrap();
    assert_eq!(file.metadata().unwrap().len(), KIB as u64);
}

#[test]
fn renames_ask_no_remote_under_the_directorys_lock() {
    for sees_calls in [true, false] {
        let (host, server) = begin();
        host.configure("upload", "false");
        let (steered, failpoints) = host.steered();
        if !sees_calls {
            failpoints.hide_system_calls();
        }
        let (mount, blobs) =
            (steered.mount(&["--bazel"]), [1, 2, 3, 4].map(|it| Blob::seeded(it, KIB)));
        let sharded = |space, hex: &str| mount.path(format!("bazel/{space}/{}/{hex}", &hex[..2]));
        let moves = [
            ("staging/x", mount.object(&blobs[0])),
            ("bazel/tmp/x", sharded("cas", &blobs[1].hex)),
            ("bazel/tmp/x", sharded("ac", &Blob::of("key").hex)),
        ];
        for ((scratch, target), blob) in moves.iter().zip(&blobs) {
            fs::write(mount.path(scratch), &blob.bytes).unwrap();
            fs::rename(mount.path(scratch), target).unwrap();
        }
        fs::write(mount.path("staging/x"), &blobs[3].bytes).unwrap();
        fs::hard_link(mount.path("staging/x"), mount.object(&blobs[3])).unwrap();
        assert_eq!(server.count("", ""), 0);
        eventually("other lookups still ask", || mount.serves(&offer(&server, 9, KIB)));
    }
}
