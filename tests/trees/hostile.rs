//! Messages that are no trees, and trees at the limits.

use std::fs;

use super::model::{Tree, collect_all, put_all};
use super::wire::{self, directory, field, file, message, node, node_of, symlink, tree_id};
use crate::support::{Blob, MIB, Mount, Sandbox, errno};

/// The exit code of a command that is given such a message as a tree.
pub const NOT_A_TREE: i32 = 2;

/// The commands get little memory and processor time, which a load on the machine does not use up.
#[track_caller]
fn assert_refused(sandbox: &Sandbox, mount: &Mount, root: &Blob, cause: &str) {
    let id = tree_id(root);
    let run = |command: &str| {
        sandbox.shell(&format!("ulimit -t 10; ulimit -d 200000; digestfs {command}"))
    };
    assert_eq!(run(&format!("has {id}")).exits(1).stdout.trim(), id, "{cause}");
    for command in [
        "get ID copy",
        "pin name ID",
        "ref set name ID",
        "hold ID -- true",
        "mount -f --tree ID mnt",
    ] {
        run(&command.replace("ID", &id)).exits(NOT_A_TREE).says("not a tree").says(cause);
    }
    assert_eq!(errno(fs::metadata(mount.path(&id))), libc::ENOENT, "{cause}");
    assert!(!sandbox.path("copy").exists());
}

#[test]
fn only_canonical_messages_are_trees() {
    let sandbox = Sandbox::begin();
    let (mount, blob) = (sandbox.mount(&[]), Blob::of("bytes"));
    let sound = message([file("a", &blob)]);
    let file_with = |more: &[u8]| field(1, [&node_of("a", &blob), more].concat());
    let padded_length = [&[sound.bytes[0], sound.bytes[1] | 0x80, 0], &sound.bytes[2..]].concat();
    let (garbage, disorder, spelling) = ("no Directory message", "out of order", "canonically");
    let cases = [
        (garbage, vec![b"plain text".to_vec()]),
        (garbage, vec![sound.bytes[..sound.bytes.len() - 1].to_vec()]),
        (garbage, vec![sound.bytes.clone(), vec![0]]),
        (garbage, vec![vec![0x0a, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0x7f]]),
        (garbage, vec![field(1, field(1, "no digest"))]),
        (garbage, vec![field(1, node("a", &blob.hex.to_uppercase(), 5))]),
        (garbage, vec![field(1, node("a", &blob.hex, u64::MAX))]),
        (garbage, vec![field(1, node("a", &blob.hex, 0))]),
        (garbage, vec![file(b"\xff", &blob)]),
        (garbage, vec![file_with(&[7 << 3 | 3; 4000])]),
        (garbage, vec![file("a", &blob), field(5, "")]),
        (spelling, vec![padded_length]),
        (spelling, vec![file_with(&[4 << 3, 0])]),
        (spelling, vec![file_with(&field(6, ""))]),
        (disorder, vec![file("b", &blob), file("a", &blob)]),
        (disorder, vec![symlink("a", "x"), file("b", &blob)]),
        ("twice", vec![file("a", &blob), file("a", &blob)]),
        ("twice", vec![file("a", &blob), directory("a", &sound)]),
        ("\"\"", vec![file("", &blob)]),
        ("\".\"", vec![directory(".", &sound)]),
        ("\"..\"", vec![directory("..", &sound)]),
        ("\"a/b\"", vec![file("a/b", &blob)]),
        ("\"a\\0\"", vec![file("a\0", &blob)]),
        ("nnn", vec![file("n".repeat(256), &blob)]),
        ("target", vec![symlink("a", "x\0")]),
        ("target", vec![symlink("a", "x".repeat(4096))]),
        ("wrong size", vec![field(1, node("a", &blob.hex, 4))]),
        ("wrong size", vec![field(2, node("a", &sound.hex, 4))]),
        (garbage, vec![directory("a", &blob)]),
    ];
    let (causes, roots): (Vec<_>, Vec<_>) =
        cases.into_iter().map(|(cause, entries)| (cause, message(entries))).unzip();
    put_all(&sandbox, &[&roots[..], &[blob, sound.clone()]].concat());
    sandbox.run(&["has", &tree_id(&sound)]).ok();
    for (cause, root) in causes.iter().zip(&roots) {
        assert_refused(&sandbox, &mount, root, cause);
        assert!(mount.serves(root), "it is still an object");
    }
}

#[test]
fn a_tree_may_have_256_levels_and_no_more() {
    let sandbox = Sandbox::begin();
    let (mount, tower) = (sandbox.mount(&[]), wire::tower(300, 1));
    // The shallow use of a subtree comes first, so that its measurements are remembered.
    let detour = message([directory("a", &tower[199]), directory("b", &tower[255])]);
    put_all(&sandbox, &[&tower[..], std::slice::from_ref(&detour)].concat());
    for root in [&tower[256], &tower[299], &detour] {
        assert_refused(&sandbox, &mount, root, "256 levels");
    }
    let id = tree_id(&tower[255]);
    assert!(mount.path(&id).join("0000/".repeat(256)).is_dir());
    sandbox.run(&["get", &id, "deep"]).ok();
    assert_eq!(sandbox.put_tree("deep"), id);
}

#[test]
fn a_tree_may_expand_to_ten_million_entries_and_no_more() {
    let sandbox = Sandbox::begin();
    let (mount, doubling) = (sandbox.mount(&[]), wire::tower(200, 2));
    let links = message((0..9999).map(|index| symlink(format!("{index:04}"), "x")));
    let most = message((0..1000).map(|index| directory(format!("{index:04}"), &links)));
    let one_more = message([most.bytes.clone(), symlink("z", "x")]);
    put_all(&sandbox, &[&doubling[..], &[links, most.clone(), one_more.clone()]].concat());
    for root in [&doubling[199], &one_more] {
        assert_refused(&sandbox, &mount, root, "10 million");
    }
    sandbox.run(&["pin", "most", &tree_id(&most)]).ok();
    collect_all(&sandbox);
    assert!(mount.path("pins/most/0999/9998").is_symlink());
    sandbox.run(&["verify"]).ok();
}

#[test]
fn a_message_may_not_exceed_64_mib() {
    let sandbox = Sandbox::begin();
    sandbox.configure("sync", "false");
    let target = "x".repeat(4000);
    let entries = (0..17_000).map(|index| symlink(format!("{index:05}"), &target));
    let long = Blob::of(Vec::from_iter(entries).concat());
    assert!(long.bytes.len() > 64 * MIB);
    sandbox.put(&long);
    assert_refused(&sandbox, &sandbox.mount(&[]), &long, "64 MiB");
}

#[test]
fn a_remote_cannot_supply_a_tree_beyond_the_limits() {
    let sandbox = Sandbox::begin();
    let (doubling, deep) = (wire::tower(30, 2), wire::tower(260, 1));
    // A store has the layout of a remote directory.
    let origin = sandbox.with_store("origin");
    put_all(&origin, &[&doubling[..], &deep].concat());
    let sample = Tree::sample().put(&origin);
    sandbox.configure("sync", "false");
    sandbox.configure("remote", &format!("file://{}", origin.store.display()));
    sandbox.run(&["fetch", &sample]).ok();
    for (root, cause) in [(&doubling[29], "10 million"), (&deep[259], "256 levels")] {
        sandbox.run(&["get", &tree_id(root), "copy"]).exits(NOT_A_TREE).says(cause);
    }
}
