//! Trees travel as packs too, and nothing depends on those.

use std::collections::BTreeSet;
use std::fs;

use super::hosts::{begin, join, key};
use crate::servers::{Fault, HttpCache};
use crate::support::{Blob, KIB, MIB, Sandbox, Test};

const FILES: u64 = 400;

fn file(number: u64) -> (String, Blob) {
    (
        format!("d{:02}/e{}/f{number:03}", number / 20, number / 5 % 4),
        Blob::seeded(number, 30 * KIB),
    )
}

/// A host that has uploaded the directory `tree`, and the tree's ID.
fn publish() -> (Test, HttpCache, String) {
    let (host, server) = begin();
    host.configure("sync", "false");
    for (name, blob) in (0..FILES).map(file) {
        host.write(format!("tree/{name}"), blob.bytes);
    }
    let tree = host.put_tree("tree");
    host.run(&["push"]).ok();
    (host, server, tree)
}

fn cold(host: &Sandbox, server: &HttpCache) -> Sandbox {
    let cold = join(host, &server.url());
    cold.configure("sync", "false");
    cold
}

fn local_keys(host: &Sandbox) -> BTreeSet<String> {
    host.run(&["ls"]).ok().stdout.lines().map(|line| key(&line[..64])).collect()
}

/// The paths of the packs, and of their index.
fn packs_and_index(host: &Sandbox, server: &HttpCache) -> (Vec<String>, String) {
    let members = local_keys(host);
    let others =
        server.paths().into_iter().filter(|it| it.starts_with("/cas") && !members.contains(it));
    let (mut index, packs): (Vec<_>, _) =
        others.partition(|path| server.entry(path).unwrap().starts_with(b"digestfs packs"));
    (packs, index.pop().unwrap())
}

fn requests_of(server: &HttpCache, work: impl FnOnce()) -> usize {
    let before = server.count("", "");
    work();
    server.count("", "") - before
}

#[track_caller]
fn assert_gets(host: &Sandbox, tree: &str) {
    let copy = host.fresh_path("copy");
    host.shell(&format!("digestfs get {tree} {copy:?}; diff -r tree {copy:?}; digestfs verify"))
        .ok();
}

#[test]
fn a_cold_tree_takes_few_requests_and_leaves_only_its_members() {
    let (host, server, tree) = publish();
    for command in [&["fetch"][..], &["pin", "name"]] {
        let other = cold(&host, &server);
        let requests = requests_of(&server, || drop(other.run(&[command, &[&tree]].concat()).ok()));
        assert!(requests <= 15, "{requests} requests");
        assert_eq!(local_keys(&other), local_keys(&host));
        assert_eq!(other.status()["upload_queue"], 0);
        assert_gets(&other, &tree);
    }
}

#[test]
fn a_lazy_reader_takes_the_pack_of_its_file() {
    let (host, server, tree) = publish();
    for own_mount in [false, true] {
        let other = cold(&host, &server);
        let mount = if own_mount { other.mount(&["--tree", &tree]) } else { other.mount(&[]) };
        let root = mount.path(if own_mount { "" } else { &tree });
        let read = |(name, blob): (String, Blob)| {
            assert!(fs::read(root.join(name)).unwrap() == blob.bytes)
        };
        assert!(requests_of(&server, || (0..10).map(file).for_each(read)) <= 5);
        assert!(!other.stores(&file(FILES - 1).1));
        let status = other.status();
        assert_eq!((&status["downloaded_hits"], &status["local_hits"]), (&10.into(), &0.into()));
        assert!(requests_of(&server, || (0..FILES).map(file).for_each(read)) <= 10);
    }
}

#[test]
fn a_crowd_of_lazy_readers_takes_each_pack_once() {
    let (host, server, tree) = publish();
    let mount = cold(&host, &server).mount(&[]);
    let script = format!("find {:?} -type f | xargs -P 50 -n 4 cat | wc -c", mount.path(&tree));
    let requests = requests_of(&server, || {
        assert_eq!(host.shell(&script).ok().stdout.trim(), (FILES as usize * 30 * KIB).to_string());
    });
    assert!(requests <= 15, "{requests} requests");
}

#[test]
fn a_small_change_sends_and_fetches_little() {
    let (host, server, old) = publish();
    let (other, before) = (cold(&host, &server), server.count("PUT", ""));
    other.run(&["fetch", &old]).ok();
    host.write(format!("tree/{}", file(200).0), "changed");
    let tree = host.put_tree("tree");
    host.run(&["push"]).ok();
    // The file, three messages, the pack of messages, up to two of files, the index and its entry.
    assert!(server.count("PUT", "") - before <= 9, "{} uploads", server.count("PUT", "") - before);
    assert!(requests_of(&server, || assert_gets(&other, &tree)) <= 4);
}

#[test]
fn whatever_is_wrong_with_packs_costs_only_time_and_put_mends_it() {
    let (host, server, tree) = publish();
    let (packs, index) = packs_and_index(&host, &server);
    let entry = server.paths().into_iter().find(|path| path.starts_with("/ac/")).unwrap();
    let bomb = zstd::encode_all(&vec![0; 256 * MIB][..], 1).unwrap();
    let flipped = |path: &str| {
        let mut bytes = server.entry(path).unwrap();
        let middle = bytes.len() / 2;
        bytes[middle] ^= 1;
        bytes
    };
    let harms: [&dyn Fn(); 7] = [
        &|| packs.iter().for_each(|pack| server.remove(pack)),
        &|| packs.iter().for_each(|pack| server.insert(pack, flipped(pack))),
        &|| packs.iter().for_each(|pack| server.insert(pack, bomb.clone())),
        &|| server.remove(&index),
        &|| server.insert(&index, flipped(&index)),
        &|| server.remove(&entry),
        &|| server.insert(&entry, "no entry"),
    ];
    harms[2]();
    cold(&host, &server).run(&["fetch", &tree]).ok().says("`put` of the directory");
    for harm in harms {
        harm();
        let other = cold(&host, &server);
        assert_gets(&other, &tree);
        assert_eq!(local_keys(&other), local_keys(&host));
        other.put_tree("tree");
        other.run(&["push"]).ok();
        let fresh = cold(&host, &server);
        assert!(requests_of(&server, || drop(fresh.run(&["fetch", &tree]).ok())) <= 15);
    }
}

#[test]
fn the_index_of_another_tree_brings_nothing_foreign() {
    let (host, server, first) = publish();
    let entries = || Vec::from_iter(server.paths().into_iter().filter(|it| it.starts_with("/ac/")));
    let (expected, first_entry) = (local_keys(&host), entries().remove(0));
    (0..FILES).for_each(|n| drop(host.write(format!("tree/{}.more", file(n).0), n.to_string())));
    host.put_tree("tree");
    host.run(&["push"]).ok();
    let second_entry = entries().into_iter().find(|entry| *entry != first_entry).unwrap();
    server.insert(&first_entry, server.entry(&second_entry).unwrap());
    let (lazy, whole) = (cold(&host, &server), cold(&host, &server));
    let (name, blob) = file(7);
    assert!(fs::read(lazy.mount(&[]).path(&first).join(name)).unwrap() == blob.bytes);
    whole.run(&["fetch", &first]).ok();
    assert!(local_keys(&lazy).is_subset(&expected) && local_keys(&whole) == expected);
}

#[test]
fn a_server_that_takes_no_entries_gets_the_tree_all_the_same() {
    let (host, _, tree) = publish();
    let server = HttpCache::start();
    server.fail("", "/ac/", Fault::Status(403));
    host.configure("remote", &server.url());
    host.run(&["push", "--all"]).ok().says("without packs");
    assert_gets(&cold(&host, &server), &tree);
}

#[test]
fn a_ref_to_a_tree_that_was_just_uploaded_costs_a_few_requests_and_put_still_mends() {
    let (host, server, tree) = publish();
    let script = format!("digestfs ref set name {tree}; digestfs push");
    assert!(requests_of(&server, || drop(host.shell(&script).ok())) <= 5);

    let (expired, puts) = (key(&file(123).1.hex), server.count("PUT", ""));
    server.remove(&expired);
    host.put_tree("tree");
    host.run(&["push"]).ok();
    assert!(server.entry(&expired).is_some() && server.count("PUT", "") == puts + 1);
}

#[test]
fn a_ref_to_a_tree_that_was_never_queued_sends_it_in_parallel_and_with_packs() {
    let ((host, _, tree), server) = (publish(), HttpCache::start());
    host.configure("remote", &server.url());
    host.run(&["ref", "set", "--no-wait", "name", &tree]).ok();
    let gate = crate::servers::Gate::default();
    (0..FILES).for_each(|number| server.fail("", &file(number).1.hex, Fault::Hold(gate.clone())));
    let mut push = host.start(&["push"]);
    gate.await_arrivals(64);
    gate.open();
    push.wait().ok();
    let other = cold(&host, &server);
    assert!(requests_of(&server, || drop(other.run(&["fetch", "refs/name"]).ok())) <= 20);
}
