//! A save, read as a tree.

use std::fs;

use serde_json::json;

use super::{join, lay_out, objects};
use crate::servers::HttpCache;
use crate::support::{Blob, Sandbox};

fn save(host: &Sandbox) -> String {
    lay_out(host);
    host.shell("chmod -R a+rX work; chmod 755 work/ü*").ok();
    host.run(&["save", "key", "work", "--json"]).ok().json()["id"].as_str().unwrap().to_owned()
}

#[test]
fn its_members_become_objects_only_when_the_tree_is_read() {
    let test = Sandbox::begin();
    let (tree, secret) = (save(&test), Blob::of("secret\n"));
    let packs = objects(&test);
    test.run(&["has", &tree]).ok();
    assert_eq!(test.run(&["why", &tree, "--json"]).ok().json()["keys"], json!(["key"]));
    assert_eq!(objects(&test), packs);
    assert_eq!(test.run(&["get", &format!("{tree}/work/shut/in/file")]).ok().bytes, secret.bytes);

    test.run(&["rm", &secret.hex]).ok();
    let mount = test.mount(&[]);
    assert_eq!(test.describe(mount.path(&tree).join("work")), test.describe("work"));
    test.run(&["pin", "kept", &tree]).ok();
    test.run(&["gc", "--max-size", "1"]).ok();
    test.run(&["get", "pins/kept/work", "copy"]).ok();
    assert_eq!(test.describe("copy"), test.describe("work"));
}

#[test]
fn another_host_reads_it_by_its_digest_alone() {
    let (test, server) = (Sandbox::begin(), HttpCache::start());
    let tree = save(&join(&test, &server.url()));
    join(&test, &server.url()).run(&["has", &tree]).ok();
    let alone = join(&test, &server.url()).mount(&["--tree", &tree]);
    assert_eq!(test.describe(alone.path("work")), test.describe("work"));

    let host = join(&test, &server.url());
    let mount = host.mount(&[]);
    let read = || fs::read_to_string(mount.path(&tree).join("work/shut/in/file")).unwrap();
    assert_eq!(read(), "secret\n");
    // The remote has no such key, so it must come from the packs again.
    host.remove_once_closed(&Blob::of("secret\n"));
    assert_eq!(read(), "secret\n");
    assert_eq!(host.status()["upload_queue"], 0);
}

#[test]
fn without_a_part_it_is_no_tree() {
    let test = Sandbox::begin();
    let tree = save(&test);
    let part = objects(&test).remove(0);
    test.damage(&part);
    test.run(&["get", &tree, "copy"]).exits(1);
    assert!(!test.object_file(&part).exists() && !test.mount(&[]).path(&tree).exists());
    test.run(&["has", &tree]).exits(1);
}

#[test]
fn a_ref_takes_it_to_hosts_that_never_get_the_save() {
    let (test, server) = (Sandbox::begin(), HttpCache::start());
    let tree = save(&test);
    test.configure("remote", &server.url());
    test.shell(&format!("digestfs ref set name {tree}; digestfs push")).ok();
    assert_eq!(join(&test, &server.url()).run(&["ref", "get", "name"]).ok().stdout.trim(), tree);
}

#[test]
fn an_untrusted_users_claim_to_have_a_tree_is_believed_only_once_it_is_unpacked() {
    let (test, server) = (Sandbox::begin(), HttpCache::start());
    let publisher = join(&test, &server.url());
    test.write("plain/file", "plain");
    let (plain, absent) =
        (publisher.put_tree("plain"), format!("trees/{}", Blob::of("absent").hex));
    publisher.run(&["push"]).ok();
    let host = join(&test, &server.url());
    host.configure("max-size", "4M");
    for tree in [&plain, &absent] {
        let pack =
            json!({"digest": Blob::of("x").hex, "size": 1, "unpacked": 8 << 20, "sample": 0});
        let manifest = json!({
            "format": "digestfs save 1", "key": "key", "saved": {"secs_since_epoch": 1, "nanos_since_epoch": 0},
            "paths": [], "files": [pack], "tree": {"root": {"digest": tree[6..], "size": 1}, "packs": []},
        });
        let manifest = Blob::of(manifest.to_string());
        [&manifest, &Blob::of("x")].into_iter().for_each(|blob| host.put(blob));
        let claim = json!({"target": manifest.hex, "owner": 61001});
        host.write(host.store.join("saved-trees").join(&tree[6..]), claim.to_string());
    }
    host.run(&["get", &plain, "copy"]).ok();
    host.run(&["has", &absent]).exits(1);
}
