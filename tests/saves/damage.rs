//! Saves that are damaged, have lost a part, or were made to do harm.

use serde_json::{Value, json};

use super::{join, lay_out, objects, restore_mark, save_marked, wire};
use crate::servers::HttpCache;
use crate::support::{Blob, Sandbox};

#[test]
fn a_save_with_any_part_damaged_or_lost_changes_nothing_and_the_next_mends_it() {
    let test = Sandbox::begin();
    lay_out(&test);
    test.write("to/large", "old");
    test.write("sources/main.c", "");
    let before = [test.describe("to"), test.describe("sources")];
    let save = || test.run(&["save", "key", "work", "--sources", "sources", "--if-absent"]).ok();
    save();
    // The manifest is left out, since each save has another.
    let is_pack = |hex: &String| std::fs::read(test.object_file(hex)).unwrap()[0] != b'{';
    let parts = Vec::from_iter(objects(&test).into_iter().filter(is_pack));
    assert!(parts.len() > 4);
    for (number, part) in parts.iter().enumerate() {
        match number % 2 {
            0 => test.damage(part),
            _ => drop(test.run(&["rm", part]).ok()),
        }
        let outcome = test.run(&["restore", "key", "to", "--sources", "sources"]).exits(1);
        assert_eq!(outcome.says("lost its part").stdout, "");
        assert_eq!([test.describe("to"), test.describe("sources")], before);
        test.run(&["restore", "key", "to", "--check"]).exits(1);
        save();
    }
    test.run(&["restore", "key", "to"]).ok();
    assert_eq!(test.describe("to"), test.describe("work"));
}

#[test]
fn a_prefix_falls_back_to_the_next_save_that_is_whole() {
    let test = Sandbox::begin();
    save_marked(&test, "a/old", &[]).ok();
    let old = objects(&test);
    save_marked(&test, "a/new", &[]).ok();
    test.damage(objects(&test).iter().rfind(|hex| !old.contains(hex)).unwrap());
    assert_eq!(restore_mark(&test, "a/new", &["a/"]), (1, "a/old".into()));
}

/// Puts a save on the remote that is made of these messages, root first, and these bytes of files.
fn forge(server: &HttpCache, messages: &[&Blob], files: &[u8], edit: impl Fn(&mut Value)) {
    let offer = |blob: &Blob| server.insert(&format!("/cas/{}", blob.hex), blob.bytes.clone());
    let pack = |bytes: &[u8]| {
        let pack = Blob::of(zstd::bulk::compress(bytes, 1).unwrap());
        offer(&pack);
        json!([{"digest": pack.hex, "size": pack.bytes.len(), "unpacked": bytes.len(), "sample": 0}])
    };
    let tree = Vec::from_iter(messages.iter().flat_map(|message| message.bytes.clone()));
    let mut manifest = json!({
        "format": "digestfs save 1", "key": "key", "saved": {"secs_since_epoch": 1, "nanos_since_epoch": 0},
        "paths": [{"name": "top", "entry": "top"}], "files": pack(files),
        "tree": {"root": {"digest": messages[0].hex, "size": messages[0].bytes.len()}, "packs": pack(&tree)},
    });
    edit(&mut manifest);
    let manifest = Blob::of(manifest.to_string());
    offer(&manifest);
    let entry = Blob::of(format!("digestfs save\0{}", Blob::of("key").hex)).hex;
    server
        .insert(&format!("/ac/{entry}"), wire::field(2, wire::node_of("digestfs-save", &manifest)));
}

#[test]
fn a_forged_save_writes_nothing_unless_it_is_right_in_every_byte() {
    let (test, server) = (Sandbox::begin(), HttpCache::start());
    let (good, other) = (Blob::of("good"), Blob::of("last"));
    let restore = || join(&test, &server.url()).run(&["restore", "key", "job/to"]);
    let refused = |entries: Vec<Vec<u8>>, files: &[u8], edit: &dyn Fn(&mut Value)| {
        let top = wire::message(entries);
        forge(&server, &[&wire::message([wire::directory("top", &top)]), &top], files, edit);
        restore().exits(1);
        assert!(!test.path("job").exists());
    };
    let two = || vec![wire::file("a", &good), wire::file("b", &other)];
    refused(two(), b"goodevil", &|_| ());
    refused(two(), b"good", &|_| ());
    refused(two(), b"goodlast, and more", &|_| ());
    refused(two(), b"goodlast, and more", &|it| it["files"][0]["unpacked"] = 8.into());
    refused(two(), b"goodlast", &|it| it["files"][0]["unpacked"] = u32::MAX.into());
    refused(two(), b"goodlast", &|it| it["key"] = "another".into());
    refused(two(), b"goodlast", &|it| it["tree"]["root"]["size"] = u64::MAX.into());
    for name in ["..", "../escaped", "/tmp/escaped"] {
        refused(vec![wire::file(name, &good)], b"good", &|_| ());
    }
    refused(vec![wire::file("a", &good), wire::symlink("a", "..")], b"good", &|_| ());
    let linked = wire::message([wire::file("a", &good), wire::symlink("top", "/")]);
    forge(&server, &[&linked], b"good", |_| ());
    restore().exits(1).says("symlink");

    let top = wire::message(two());
    forge(&server, &[&wire::message([wire::directory("top", &top)]), &top], b"goodlast", |_| ());
    restore().ok();
    assert_eq!(test.shell("cat job/to/*").ok().stdout, "goodlast");
}

#[test]
fn a_save_of_format_2_pairs_by_last_component_unless_that_is_ambiguous() {
    let (test, server) = (Sandbox::begin(), HttpCache::start());
    let (one, two) = (Blob::of("one"), Blob::of("two"));
    let root = wire::message([wire::file("a", &one), wire::file("b", &two)]);
    let restore = |names: [&str; 2], paths: &str| {
        let saved = json!([{"name": names[0], "entry": "a"}, {"name": names[1], "entry": "b"}]);
        forge(&server, &[&root], b"onetwo", |it| it["paths"] = saved.clone());
        join(&test, &server.url()).shell(&format!("digestfs restore key {paths} >&2; cat {paths}"))
    };
    assert_eq!(restore(["lib", "bin"], "x/bin y/lib").ok().stdout, "twoone");
    restore(["dist", "dist"], "api/dist web/dist").exits(1).says("earlier release");
    restore(["dist", "bin"], "api/dist web/dist").exits(1).says("earlier release");
}

#[test]
fn an_action_entry_cannot_pass_for_a_save() {
    let test = Sandbox::begin();
    let mount = test.mount(&["--bazel"]);
    let key = Blob::of(format!("digestfs save\0{}", Blob::of("key").hex)).hex;
    let draft = mount.path("bazel/tmp/draft");
    std::fs::write(&draft, wire::field(2, wire::node_of("digestfs-save", &Blob::of("x")))).unwrap();
    let renamed = std::fs::rename(draft, mount.path(format!("bazel/ac/{}/{key}", &key[..2])));
    assert_eq!(crate::support::errno(renamed), libc::EPERM);
}
