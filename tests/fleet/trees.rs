//! Trees that the remote has only loose: lazily in a mount, whole for `fetch` and `pin`.

use std::fs;

use super::hosts::{
    assert_reads, begin, cat, key, offer, offer_loose_tree, sample_files, sample_tree,
};
use crate::servers::Fault;
use crate::support::{Blob, KIB, errno};

#[test]
fn a_tree_loads_directory_by_directory() {
    for own_mount in [false, true] {
        let (host, server) = begin();
        let tree = offer_loose_tree(&host, &server, &sample_tree(&host));
        let mount = if own_mount { host.mount(&["--tree", &tree]) } else { host.mount(&[]) };
        let root = mount.path(if own_mount { "" } else { &tree });
        assert_eq!(fs::read_dir(&root).unwrap().count(), 6);
        assert_eq!(fs::metadata(root.join("top")).unwrap().len(), 4);
        assert_eq!(server.count("GET", "/cas/"), 1);
        assert_eq!(fs::read(root.join("a/inner")).unwrap(), b"inner\n");
        assert_eq!(server.count("GET", "/cas/"), 3);
        assert_eq!(errno(fs::metadata(root.join("a/absent"))), libc::ENOENT);
        assert_eq!(fs::read(root.join("nothing")).unwrap(), b"");
        assert_eq!(server.count("GET", "/cas/"), 3);
        host.run(&["has", "--local", &tree]).exits(1);
        host.run(&["has", &tree]).ok();
        assert!(!host.stores(&sample_files()[0]));
    }
}

#[test]
fn fetch_and_pin_bring_a_whole_tree_in_parallel() {
    for command in [&["fetch"][..], &["pin", "name"]] {
        let (host, server) = begin();
        let tree = offer_loose_tree(&host, &server, &sample_tree(&host));
        let gates = sample_files().map(|blob| server.hold("GET", &blob.hex));
        let mut running = host.start(&[command, &[&tree]].concat());
        gates.iter().for_each(|gate| gate.await_arrivals(1));
        gates.iter().for_each(|gate| gate.open());
        running.wait().ok();
        host.run(&["has", "--local", &tree]).ok();
        assert_eq!((server.count("GET", "/cas/"), &host.status()["upload_queue"]), (8, &0.into()));
    }
}

#[test]
fn a_member_that_the_remote_has_lost_is_an_error_and_not_a_miss() {
    let (host, server) = begin();
    let directory = sample_tree(&host);
    let tree = offer_loose_tree(&host, &server, &directory);
    let (subtree, [top, ..]) =
        (offer_loose_tree(&host, &server, &directory.join("b")), sample_files());
    server.remove(&key(&top.hex));
    server.remove(&key(&subtree));
    let (mount, own) = (host.mount(&[]), host.mount(&["--tree", &tree]));
    for root in [mount.path(&tree), own.root.clone()] {
        assert_eq!(errno(fs::read(root.join("top"))), libc::EIO);
        assert_eq!(errno(fs::read(root.join("b/other"))), libc::EIO);
        assert_eq!(fs::read(root.join("a/inner")).unwrap(), b"inner\n");
    }
    host.run(&["has", &tree]).exits(1);
    host.run(&["pin", "name", &tree]).exits(1).says("is missing");
    assert_eq!(host.status()["pins"], serde_json::json!([]));

    offer_loose_tree(&host, &server, &directory);
    for root in [mount.path(&tree), own.root.clone()] {
        host.shell(&format!("diff -r {} {}", directory.display(), root.display())).ok();
    }
}

#[test]
fn wrong_bytes_in_a_tree_are_never_served() {
    let (host, server) = begin();
    let (tree, [top, ..]) = (offer_loose_tree(&host, &server, &sample_tree(&host)), sample_files());
    let mount = host.mount(&[]);
    server.fail_times(1, "GET", "", Fault::WrongBytes);
    assert_eq!(errno(fs::metadata(mount.path(&tree))), libc::EIO);
    let own = host.mount(&["--tree", &tree]);
    server.fail("GET", &top.hex, Fault::WrongBytes);
    assert_eq!(errno(fs::read(mount.path(&tree).join("top"))), libc::EIO);
    assert_eq!(errno(fs::read(own.path("top"))), libc::EIO);
    host.run(&["get", &tree, "copy"]).exits(2).says("wrong bytes");
    assert!(!host.path("copy").exists());

    let no_tree = offer(&server, 1, KIB);
    assert_eq!(errno(fs::metadata(mount.path("trees").join(no_tree.hex))), libc::ENOENT);
}

#[test]
fn local_reads_pass_slow_fetches_in_a_trees_own_mount() {
    let (host, server) = begin();
    let blobs = Vec::from_iter((0..41).map(|seed| Blob::seeded(seed, 200 * KIB)));
    for blob in &blobs {
        host.write(format!("wide/{}", blob.hex), &blob.bytes);
    }
    let tree = offer_loose_tree(&host, &server, &host.path("wide"));
    let (local, others) = blobs.split_first().unwrap();
    host.put(local);
    let mount = host.mount(&["--tree", &tree]);
    let gate = server.hold("GET", "");
    let mut readers = Vec::from_iter(others.iter().map(|blob| cat(&host, mount.path(&blob.hex))));
    gate.await_arrivals(others.len());
    assert_reads(&mut cat(&host, mount.path(&local.hex)), local);
    readers[0].child.kill().unwrap();
    readers[0].wait();
    assert!(readers[1..].iter_mut().all(|reader| reader.is_running()));
    gate.open();
    readers.iter_mut().zip(others).skip(1).for_each(|(reader, blob)| assert_reads(reader, blob));
}
