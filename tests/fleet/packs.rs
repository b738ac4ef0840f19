//! Trees travel as packs, and with `--loose` under their members' keys too.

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
        others.partition(|path| server.entry(path).unwrap().starts_with(b"{\"tree\""));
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
    // The root, the pack of messages, up to two of files, the index and its entry.
    assert!(server.count("PUT", "") - before <= 6, "{} uploads", server.count("PUT", "") - before);
    // The entry, the index, and those packs.
    assert!(requests_of(&server, || assert_gets(&other, &tree)) <= 6);
}

#[test]
fn whatever_is_wrong_with_the_packs_of_a_loose_tree_costs_only_time_and_put_mends_it() {
    let (host, server, tree) = publish();
    host.run(&["put", "--loose", "tree"]).ok();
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
    host.run(&["put", "--loose", "tree"]).ok();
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

    let (expired, puts) = (packs_and_index(&host, &server).0.remove(0), server.count("PUT", ""));
    server.remove(&expired);
    host.put_tree("tree");
    host.run(&["push"]).ok();
    // That pack, and the entry of the index.
    assert!(server.entry(&expired).is_some() && server.count("PUT", "") == puts + 2);
}

#[test]
fn a_ref_to_a_tree_that_was_never_queued_sends_it_in_parallel_and_with_packs() {
    let ((host, _, tree), server) = (publish(), HttpCache::start());
    host.configure("remote", &server.url());
    host.run(&["ref", "set", "--no-wait", "name", &tree]).ok();
    let gate = crate::servers::Gate::default();
    server.fail("PUT", "/cas/", Fault::Hold(gate.clone()));
    let mut push = host.start(&["push"]);
    gate.await_arrivals(2);
    gate.open();
    push.wait().ok();
    let other = cold(&host, &server);
    assert!(requests_of(&server, || drop(other.run(&["fetch", "refs/name"]).ok())) <= 20);
}

#[test]
fn a_tree_goes_up_in_a_few_requests_and_its_members_only_if_it_is_loose() {
    let (host, server, tree) = publish();
    assert!(server.count("", "") <= 30, "{} requests", server.count("", ""));
    let (name, blob) = file(123);
    let (path, directory) = (format!("{tree}/{name}"), format!("{tree}/d06"));
    cold(&host, &server).run(&["has", &blob.hex]).exits(1);
    cold(&host, &server).run(&["has", &path, &directory]).ok();
    assert!(cold(&host, &server).run(&["get", &path]).ok().bytes == blob.bytes);
    cold(&host, &server)
        .shell(&format!("digestfs get {directory} part; diff -r tree/d06 part"))
        .ok();
    assert!(
        fs::read(cold(&host, &server).mount(&["--tree", &directory]).path(&name[4..])).unwrap()
            == blob.bytes
    );

    host.run(&["put", "--loose", "tree"]).ok();
    assert!(local_keys(&host).iter().all(|key| server.entry(key).is_some()));
}

#[test]
fn a_tree_that_has_lost_a_pack_is_a_miss_until_it_is_put_again() {
    let (host, server, tree) = publish();
    for pack in packs_and_index(&host, &server).0 {
        server.remove(&pack);
        let other = cold(&host, &server);
        other.run(&["has", &tree]).exits(1);
        other.run(&["get", &tree, "lost"]).exits(1);
        assert!(!host.path("lost").exists());
        host.run(&["put", "tree"]).ok();
        assert_gets(&other, &tree);
    }
}

#[test]
fn a_listing_of_a_save_unpacks_no_file_and_a_ref_to_it_sends_no_second_copy() {
    let (host, server) = begin();
    (0..FILES)
        .map(file)
        .for_each(|(name, blob)| drop(host.write(format!("tree/{name}"), blob.bytes)));
    let tree = host.run(&["save", "key", "tree"]).ok().stdout[..70].to_owned();
    let stored =
        || server.paths().iter().map(|path| server.entry(path).unwrap().len()).sum::<usize>();
    let before = stored();
    host.run(&["ref", "set", "name", &tree]).ok();
    assert!(stored() - before < KIB, "{} more bytes", stored() - before);

    let other = cold(&host, &server);
    let mount = other.mount(&[]);
    let listing = || {
        host.shell(&format!("ls -lR {:?}/ | grep -c ' f[0-9]'", mount.path("refs/name")))
            .ok()
            .stdout
    };
    assert!(requests_of(&server, || assert_eq!(listing().trim(), FILES.to_string())) <= 8);
    assert!(other.status()["usage_bytes"].as_u64().unwrap() < 2 * MIB as u64);
}

#[test]
fn wrong_bytes_in_a_pack_are_never_served() {
    let (host, server, tree) = publish();
    for pack in packs_and_index(&host, &server).0 {
        server.fail("GET", &pack, Fault::WrongBytes);
        let other = cold(&host, &server);
        other.run(&["get", &tree, "copy"]).exits_within(1..=2).says("wrong bytes");
        let mount = other.mount(&[]);
        let read = |(name, blob): (String, Blob)| match fs::read(mount.path(&tree).join(name)) {
            Ok(bytes) => assert!(bytes == blob.bytes),
            Err(error) => assert_eq!(error.raw_os_error(), Some(libc::EIO)),
        };
        (0..FILES).step_by(40).map(file).for_each(read);
        server.heal();
    }
}

#[test]
fn get_fetches_a_damaged_member_again_from_its_pack() {
    let ((host, server, tree), (name, blob)) = (publish(), file(123));
    let other = cold(&host, &server);
    other.run(&["fetch", &tree]).ok();
    let gets = [
        format!("digestfs get {tree} copy; cat copy/{name}; rm -r copy"),
        format!("digestfs get --tar {tree} - > copy; tar -xOf copy ./{name}; rm copy"),
        format!("digestfs get {tree}/{name} copy; cat copy; rm copy"),
        format!("digestfs get {tree}/{name}"),
    ];
    for (script, is_mounted) in gets.iter().flat_map(|it| [(it, false), (it, true)]) {
        other.damage(&blob.hex);
        let mount = is_mounted.then(|| other.mount(&[]));
        let way = mount.as_ref().map_or(other.clone(), |it| other.with_store(&it.root));
        way.shell(&format!("({script}) > got; cmp got tree/{name}")).ok();
        mount.into_iter().for_each(|mount| mount.unmount());
    }
}

#[test]
fn a_pinned_part_of_a_tree_is_mended_from_the_packs_of_the_whole() {
    let ((host, server, tree), (name, blob)) = (publish(), file(123));
    for part in [&name[..3], &name] {
        let (other, path) = (cold(&host, &server), format!("{tree}/{part}"));
        assert_eq!(other.run(&["why", "--json", &path]).ok().json()["remote"], true);
        other.run(&["pin", "part", &path]).ok();
        other.damage(&blob.hex);
        other.run(&["verify", "--repair"]).exits(1);
        assert!(other.stores(&blob));
    }
}

#[test]
fn a_restore_beside_a_reader_of_the_same_pack_gets_that_pack() {
    let (host, server) = begin();
    host.write("out/file", Blob::seeded(1, 100 * KIB).bytes);
    let tree = host.run(&["save", "key", "out"]).ok().stdout[..70].to_owned();
    let pack =
        server.paths().into_iter().max_by_key(|path| server.entry(path).unwrap().len()).unwrap();
    let other = cold(&host, &server);
    let (mount, gate) = (other.mount(&[]), server.hold("GET", &pack));
    let mut reader = super::hosts::cat(&other, mount.path(&tree).join("out/file"));
    gate.await_arrivals(1);
    fs::remove_dir_all(host.path("out")).unwrap();
    let mut restore = other.with_store(&mount.root).start(&["restore", "key", "out"]);
    gate.await_arrivals(2);
    gate.open();
    restore.wait().ok();
    reader.wait().ok();
}
