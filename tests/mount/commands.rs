//! `put`, `get`, `has`, `ls`, `rm` and `gc`, with good input and bad.

use std::fs;
use std::time::Duration;

use base64::Engine;
use serde_json::json;

use super::helpers::{listed, names, text};
use crate::support::{Blob, MIB, Sandbox};

#[test]
fn put_prints_what_sha256sum_prints() {
    let sandbox = Sandbox::begin();
    for name in ["in/plain", "in/two words", "in/line\nbreak", "in/back\\slash"] {
        sandbox.write(name, name);
    }
    sandbox.write("in/empty", "");
    let [ours, theirs] = ["digestfs put", "sha256sum"]
        .map(|program| sandbox.shell(&format!("echo piped | {program} in/* -")).ok().stdout);
    assert_eq!(ours, theirs);
    assert_eq!(listed(&sandbox).len(), 5);
    sandbox.run_with_input(&["has", "-"], theirs).ok();
}

#[test]
fn put_reports_bad_input_and_stores_the_rest() {
    let (sandbox, [right, wrong]) = (Sandbox::begin(), ["right", "wrong"].map(Blob::of));
    sandbox.write("right", "right");
    sandbox.write("wrong", "wrong");
    sandbox
        .run(&["put", "--expect", &right.hex, "wrong"])
        .exits(1)
        .says(&right.hex)
        .says(&wrong.hex);
    sandbox.run_with_input(&["put", "--expect", &right.hex, "-"], "wrong").exits(1);
    sandbox.run(&["put", "--expect", "abc", "right"]).exits(2).says("abc");
    sandbox.run(&["put", "--expect", &right.hex, "right", "wrong"]).exits(2).says("one PATH");
    assert!(listed(&sandbox).is_empty() && sandbox.staged_files().is_empty());
    let outcome = sandbox.run(&["put", "absent", "right"]).exits(2).says("absent");
    assert_eq!(outcome.stdout, format!("{}  right\n", right.hex));
}

#[test]
fn get_copies_to_standard_output_or_replaces_a_file() {
    let (sandbox, blob) = (Sandbox::begin(), Blob::seeded(1, MIB));
    sandbox.put(&blob);
    assert!(sandbox.run(&["get", &blob.hex]).ok().bytes == blob.bytes);
    let script = "digestfs get $D | cat > twice; digestfs get $D >> twice
                  (digestfs get $D; echo $? >&2) | true";
    assert_eq!(sandbox.with_variable("D", &blob.hex).shell(script).ok().stderr, "0\n");
    assert!(fs::read(sandbox.path("twice")).unwrap() == blob.bytes.repeat(2));
    sandbox.shell(&format!("digestfs get {} > /dev/full", blob.hex)).exits(2).says("No space");

    let copy = sandbox.write("out/copy", "old");
    sandbox.run(&["get", &Blob::of("absent").hex, "out/copy"]).exits(1).says("not in the cache");
    assert_eq!(fs::read(&copy).unwrap(), b"old");
    sandbox.run(&["get", &blob.hex, "nowhere/copy"]).exits(2).says("nowhere");
    sandbox.run(&["get", &blob.hex, "out/copy"]).ok();
    assert!(fs::read(&copy).unwrap() == blob.bytes);
    assert_eq!(names(sandbox.path("out")), ["copy"]);
    fs::write(&copy, "the copy is the user's own").unwrap();
    sandbox.run(&["verify"]).ok();
}

#[test]
fn an_id_is_taken_as_people_paste_it() {
    let (sandbox, blob) = (Sandbox::begin(), Blob::of("pasted"));
    sandbox.put(&blob);
    let hex = &blob.hex;
    let base64 = base64::engine::general_purpose::STANDARD.encode(hex::decode(hex).unwrap());
    for id in [
        hex.to_uppercase(),
        format!("sha256:{hex}"),
        format!("sha256-{base64}"),
        format!("{hex}/6"),
        format!("{hex}  some file"),
        format!("/mnt/cache/by-digest/{hex}"),
    ] {
        assert_eq!(sandbox.run(&["get", &id]).ok().stdout, "pasted");
    }
    for id in ["", &hex[1..], &format!("{hex}0"), &"g".repeat(64), "../../etc/passwd", "é"] {
        for command in ["get", "has", "rm"] {
            assert!(!sandbox.run(&[command, id]).exits(2).stderr.contains("panicked"));
        }
    }
}

#[test]
fn has_prints_what_is_missing() {
    let (sandbox, [here, absent]) = (Sandbox::begin(), ["here", "absent"].map(Blob::of));
    sandbox.put(&here);
    assert_eq!(sandbox.run(&["has", &here.hex]).ok().stdout, "");
    let list = format!("\u{feff}{}\r\n\n{}", here.hex, absent.hex);
    assert_eq!(sandbox.run_with_input(&["has", "-"], list).exits(1).stdout.trim(), absent.hex);
    let answer = sandbox.run(&["has", "--json", &here.hex, &absent.hex]).exits(1).json();
    assert_eq!(answer, json!({ "missing": [absent.hex] }));
    sandbox.run_with_input(&["has", "-"], vec![b'a'; MIB]).exits(2).says("line 1");
}

#[test]
fn rm_removes_what_it_can_but_nothing_after_a_bad_line() {
    let (sandbox, [a, b, absent]) = (Sandbox::begin(), ["a", "b", "absent"].map(Blob::of));
    sandbox.put(&a);
    sandbox.put(&b);
    sandbox.run_with_input(&["rm", "-"], format!("{}\noops\n", a.hex)).exits(2).says("line 2");
    assert!(sandbox.stores(&a));
    sandbox.run(&["rm", &absent.hex, &a.hex]).exits(1).says(&absent.hex);
    let [left] = &sandbox.run(&["ls", "--json"]).ok().json_lines()[..] else { panic!("not one") };
    assert!(left["digest"] == *b.hex && left["size"] == 1, "{left}");
    sandbox.run(&["rm", &b.hex]).ok();
    assert!(listed(&sandbox).is_empty());
}

#[test]
fn gc_evicts_the_least_recently_used_first() {
    let sandbox = Sandbox::begin();
    let ((steered, failpoints), blobs) =
        (sandbox.steered(), [1, 2, 3].map(|n| Blob::seeded(n, MIB)));
    let hours = |count: u64| failpoints.set_clock_ahead(Duration::from_secs(count * 3600));
    for (hour, blob) in (0..).zip(&blobs) {
        hours(hour);
        steered.put(blob);
    }
    hours(5);
    let mount = steered.mount(&[]);
    assert!(mount.serves(&blobs[0]));
    mount.unmount();
    let stored = || blobs.each_ref().map(|blob| sandbox.stores(blob));

    let plan = steered.run(&["gc", "--max-size", "2.5M", "--dry-run", "--json"]).ok().json();
    assert_eq!(plan["would_remove"], json!([blobs[1].hex]));
    steered.run(&["gc", "--max-size", "lots"]).exits(2).says("lots");
    steered.run(&["gc", "--max-age", "soon"]).exits(2).says("soon");
    assert_eq!(stored(), [true; 3]);
    steered.run(&["gc", "--max-size", "2.5M"]).ok();
    assert_eq!(stored(), [true, false, true]);
    steered.run(&["gc", "--max-age", "2h"]).ok();
    assert_eq!(stored(), [true, false, false]);
}

#[test]
fn only_commands_that_add_something_make_a_store() {
    let (sandbox, Blob { hex, .. }) = (Sandbox::begin(), Blob::of("any"));
    let hold = ["hold", &hex, "--", "true"];
    for command in [&["ls"][..], &["gc"], &["has", &hex], &["get", &hex], &["rm", &hex], &hold] {
        sandbox.run(command).exits(2).says(text(&sandbox.store));
    }
    assert!(!sandbox.store.exists());
    sandbox.shell("unset DIGESTFS_STORE; XDG_CACHE_HOME=$PWD/xdg digestfs put - < /dev/null").ok();
    assert_eq!(sandbox.shell("stat -c %a xdg/digestfs").ok().stdout, "700\n");
}
