//! `get TREE DEST`.

use std::fs;
use std::os::unix::fs::symlink;

use super::hostile::NOT_A_TREE;
use super::model::{Node, Tree, collect_all, file, put_all, text};
use super::wire;
use crate::support::{Blob, MIB, Sandbox};

#[test]
fn the_copy_appears_whole_though_a_collector_runs() {
    let sandbox = Sandbox::begin();
    let ((steered, failpoints), tree) = (sandbox.steered(), Tree::grid(3, 5));
    let id = tree.put(&sandbox);
    fs::create_dir(sandbox.path("out")).unwrap();
    let pause = failpoints.pause("member-copied");
    let mut get = steered.start(&["get", &id, "out/copy"]);
    pause.wait_until_reached();
    assert!(!sandbox.path("out/copy").exists());
    tree.assert_survives_gc(&sandbox);
    pause.resume();
    get.wait().ok();
    collect_all(&sandbox);
    Tree::of([("copy", Node::Directory(tree))]).assert_at(sandbox.path("out"));
}

#[test]
fn a_damaged_member_leaves_nothing_behind() {
    let sandbox = Sandbox::begin();
    let tree = Tree::sample();
    fs::create_dir(sandbox.path("out")).unwrap();
    for member in tree.members() {
        let id = tree.put(&sandbox);
        sandbox.damage(&member.hex);
        sandbox.run(&["get", &id, "out/copy"]).exits(1).says(&member.hex);
        Tree::default().assert_at(sandbox.path("out"));
    }
}

#[test]
fn only_an_empty_directory_is_replaced() {
    let sandbox = Sandbox::begin();
    let tree = Tree::sample();
    let id = tree.put(&sandbox);
    let occupants = Tree::of([
        ("file", file("mine")),
        ("full", Node::Directory(Tree::grid(1, 1))),
        ("empty", Node::Directory(Tree::default())),
        ("link", Node::Symlink("full".into())),
        ("dangling", Node::Symlink("nowhere".into())),
    ]);
    let out = occupants.lay_out(&sandbox);
    for name in ["file", "full", "link", "link/", "dangling", "dangling/", "absent/copy"] {
        sandbox.run(&["get", &id, &format!("{out}/{name}")]).exits(2).says(name);
        occupants.assert_at(&out);
    }
    sandbox.shell(&format!("cd {out}/full; digestfs get {id} .")).exits(2).says("already exists");
    sandbox.run(&["get", &id]).exits(2).says("DEST");
    sandbox.run(&["get", &id, &format!("{out}/empty/")]).ok();
    tree.assert_at(format!("{out}/empty"));
}

#[test]
fn symlinks_lead_no_write_outside() {
    let sandbox = Sandbox::begin();
    let mount = sandbox.mount(&[]);
    let untouched = Tree::of([("victim", file("untouched"))]);
    let outside = untouched.lay_out(&sandbox);
    let victim = format!("{outside}/victim");
    let payload = Blob::of("payload");
    let inner = wire::message([wire::file("victim", &payload)]);
    let escapes = [
        wire::message([wire::directory("a", &inner), wire::symlink("a", &outside)]),
        wire::message([wire::symlink("a", &outside), wire::directory("a", &inner)]),
        wire::message([wire::file("a", &payload), wire::symlink("a", &victim)]),
        wire::message([wire::file("a/victim", &payload), wire::symlink("a", &outside)]),
        wire::message([wire::symlink("a", &outside), wire::symlink("a/new", "x")]),
        wire::message([wire::file(&victim, &payload)]),
        wire::message([wire::directory("..", &inner)]),
    ];
    put_all(&sandbox, &[&escapes[..], &[payload, inner]].concat());
    let links = Tree::of([
        ("absolute", Node::Symlink(victim)),
        ("up", Node::Symlink("..".into())),
        ("a", Node::Symlink(outside.clone())),
        ("A", Node::Directory(Tree::of([("victim", file("payload"))]))),
    ]);
    let id = links.put(&sandbox);

    let copy = format!("{outside}/copy");
    for way in [sandbox.clone(), sandbox.with_store(&mount.root)] {
        for escape in &escapes {
            way.run(&["get", &wire::tree_id(escape), &copy]).exits(NOT_A_TREE).says("not a tree");
        }
        way.run(&["get", &id, &copy]).ok();
        links.assert_at(&copy);
        fs::remove_dir_all(&copy).unwrap();
        untouched.assert_at(&outside);
    }
}

#[test]
fn a_symlink_that_takes_the_destination_meanwhile_is_not_followed() {
    let sandbox = Sandbox::begin();
    let (steered, failpoints) = sandbox.steered();
    let (id, outside) = (Tree::sample().put(&sandbox), Tree::default().lay_out(&sandbox));
    let pause = failpoints.pause("member-copied");
    let mut get = steered.start(&["get", &id, "copy"]);
    pause.wait_until_reached();
    symlink(&outside, sandbox.path("copy")).unwrap();
    pause.resume();
    get.wait().exits(2).says("copy");
    Tree::default().assert_at(outside);
}

#[test]
#[ignore = "needs root, a loop device and mkfs.xfs"]
fn copies_share_their_blocks_with_the_store_on_xfs() {
    let sandbox = Sandbox::begin();
    sandbox
        .shell("truncate -s 400M image; mkfs.xfs -q -m reflink=1 image; mkdir xfs; mount -o loop image xfs")
        .ok();
    let on_xfs = sandbox.with_store("xfs/store");
    let part = |seed: u64| (seed.to_string(), file(Blob::seeded(seed, 8 * MIB + 1).bytes));
    let tree = Tree::of((0..4).map(part));
    let id = tree.put(&on_xfs);
    let free = || {
        let space = rustix::fs::statvfs(sandbox.path("xfs")).unwrap();
        space.f_bfree * space.f_frsize
    };

    let (before, copy) = (free(), text(sandbox.path("xfs/copy")));
    on_xfs.run(&["get", &id, &copy]).ok();
    tree.assert_at(&copy);
    let taken = before.saturating_sub(free());
    assert!(taken < MIB as u64, "a copy of 32 MiB took {taken} bytes");

    sandbox.shell("printf changed | dd of=xfs/copy/0 conv=notrunc").ok();
    on_xfs.run(&["verify"]).ok();
    on_xfs.run(&["get", &id, "elsewhere"]).ok();
    tree.assert_at(sandbox.path("elsewhere"));
}
