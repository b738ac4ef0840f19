//! Trees that record times and modes.

use std::fs;
use std::os::unix::fs::MetadataExt;

use super::model::collect_all;
use super::wire;
use crate::support::{Blob, Sandbox};

/// Makes `work`, with modes that a mount shows as they are.
pub fn lay_out(sandbox: &Sandbox) {
    let script =
        "mkdir -p work/empty work/shut/in; cd work; echo a > a; echo b > shut/in/b; : > nothing
        ln -s a link; chmod 775 a; chmod 444 nothing; chmod 1777 empty; chmod 555 shut
        touch -d @1500000000.123456789 a; touch -hd @1400000000.5 link; touch -d @-1.25 shut/in
        touch -d @0 nothing; touch -d @1600000000.000000001 .";
    sandbox.shell(script).ok();
}

fn put_preserved(sandbox: &Sandbox, path: &str) -> String {
    sandbox.run(&["put", "--preserve", "--json", path]).ok().json()[0]["id"]
        .as_str()
        .unwrap()
        .into()
}

#[test]
fn mounts_show_them_and_get_restores_them() {
    let test = Sandbox::begin();
    lay_out(&test);
    let plain = test.put_tree("work");
    let (tree, due) = (put_preserved(&test, "work"), test.describe("work"));
    assert_ne!(tree, plain);
    let (whole, alone) = (test.mount(&[]), test.mount(&["--tree", &tree]));
    // Before any listing, so that it is a lookup's answer.
    assert_eq!(fs::metadata(alone.path("shut/in")).unwrap().mtime(), -2);
    assert_eq!([test.describe(whole.path(&tree)), test.describe(&alone.root)], [&*due; 2]);
    assert_eq!(put_preserved(&test.with_store(&whole.root), "work"), tree);
    test.shell(&format!(
        "umask 077; digestfs get {tree} copy; mkdir here; cd here; digestfs get {tree} ."
    ))
    .ok();
    assert_eq!([test.describe("copy"), test.describe("here")], [&*due; 2]);
    assert_eq!(test.put_tree("copy"), plain);
}

#[test]
fn modes_keep_nothing_secret_and_set_id_bits_are_dropped() {
    let test = Sandbox::begin();
    test.shell("mkdir -p work/own; cd work; echo a > own/key; echo b > run; chmod 600 own/key; chmod 2700 own; chmod 4755 run").ok();
    let tree = put_preserved(&test, "work");
    let mount = test.mount(&["--tree", &tree]);
    test.run(&["get", &tree, "copy"]).ok();
    let modes = |top: &std::path::Path| {
        ["own", "own/key", "run"].map(|name| top.join(name).metadata().unwrap().mode() & 0o7777)
    };
    assert_eq!(modes(&mount.root), [0o755, 0o644, 0o755]);
    assert_eq!(modes(&test.path("copy")), [0o700, 0o600, 0o755]);
}

#[test]
fn a_pin_protects_all_of_it_even_if_it_was_written_by_hand() {
    let test = Sandbox::begin();
    let file = Blob::of("set-uid");
    let properties = wire::field(3, [1 << 3, 0xed, 0x13]);
    let root = wire::message([wire::field(
        1,
        [wire::node_of("a", &file), wire::field(6, properties)].concat(),
    )]);
    [&file, &root].into_iter().for_each(|blob| test.put(blob));
    test.run(&["pin", "kept", &wire::tree_id(&root)]).ok();
    collect_all(&test);
    test.run(&["get", "pins/kept", "copy"]).ok();
    assert_eq!(fs::metadata(test.path("copy/a")).unwrap().mode() & 0o7777, 0o755);
}

#[test]
fn properties_that_are_unknown_out_of_range_or_misplaced_make_no_tree() {
    let test = Sandbox::begin();
    let (link, mode) = (wire::symlink("a", "b"), wire::field(5, wire::field(3, [1 << 3, 1])));
    let time = |body: &[u8]| wire::field(5, wire::field(2, body));
    for fields in [
        vec![mode.clone(), link.clone()],
        vec![mode.clone(), mode],
        vec![link, wire::field(5, "")],
        vec![wire::field(5, wire::field(1, wire::field(1, "name")))],
        vec![time(&[1 << 3, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0x7f])],
        vec![time(&[2 << 3, 0xff, 0xff, 0xff, 0xff, 0x07])],
    ] {
        let root = wire::message(fields);
        test.put(&root);
        test.run(&["get", &wire::tree_id(&root), "copy"]).exits(2).says("not a tree");
    }
}

#[test]
fn an_owner_shows_on_every_entry_with_the_right_to_write() {
    let test = Sandbox::begin();
    lay_out(&test);
    for tree in [test.put_tree("work"), put_preserved(&test, "work")] {
        let mount = test.mount(&["--tree", &tree, "--owner", "61001:5"]);
        let odd = format!("find {:?} ! -uid 61001 -o ! -gid 5 -o ! -perm -200", mount.root);
        assert_eq!(test.shell(&odd).ok().stdout, "");
        assert_eq!(crate::support::errno(fs::write(mount.path("a"), "")), libc::EROFS);
        test.run(&["mount", "other", "--tree", &tree, "--owner", "no such"])
            .exits(2)
            .says("no user");
    }
}
