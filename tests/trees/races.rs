//! A collector against each way of taking hold of a tree, in both orders.

use std::fs::File;
use std::thread;

use super::model::{Tree, collect_all};
use crate::support::{Blob, Sandbox, errno, eventually};

fn wait_until_held(sandbox: &Sandbox, id: &str) {
    eventually("the tree is held", || {
        sandbox.status()["holders"].as_array().unwrap().iter().any(|holder| holder["id"] == id)
    });
}

/// Runs `work` while another process runs `gc --max-size 0` again and again.
pub fn under_gc<T: Send>(sandbox: &Sandbox, work: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| {
        let work = scope.spawn(work);
        collect_all(sandbox);
        while !work.is_finished() {
            collect_all(sandbox);
        }
        work.join().unwrap()
    })
}

#[test]
fn a_victim_that_was_chosen_before_the_tree_was_held_is_spared() {
    let sandbox = Sandbox::begin();
    let ((steered, failpoints), tree) = (sandbox.steered(), Tree::sample());
    let (mount, id) = (sandbox.mount(&[]), tree.id());
    // An open directory counts as no use, so there only the hold can save the victim.
    let protections: [&dyn Fn() -> Box<dyn std::any::Any>; 3] = [
        &|| Box::new(File::open(mount.path(&id).join("empty")).unwrap()),
        &|| Box::new(sandbox.mount(&["--tree", &id])),
        &|| Box::new(sandbox.run(&["pin", "tools", &id]).ok()),
    ];
    for protect in protections {
        tree.assert_collectable(&sandbox);
        tree.put(&sandbox);
        let pause = failpoints.pause("victim-chosen");
        let mut gc = steered.start(&["gc", "--max-size", "0"]);
        pause.wait_until_reached();
        let _protection = protect();
        pause.resume();
        gc.wait().ok();
        sandbox.run(&["has", &id]).ok();
    }
}

#[test]
fn a_removal_that_is_past_its_last_check_fails_the_holder() {
    let sandbox = Sandbox::begin();
    let ((steered, failpoints), tree) = (sandbox.steered(), Tree::sample());
    let id = tree.id();
    let commands: [&[&str]; 3] = [
        &["pin", "tools", &id],
        &["hold", &id, "--", "true"],
        &["mount", "-f", "--tree", &id, "mnt"],
    ];
    for command in commands {
        tree.put(&sandbox);
        let pause = failpoints.pause("remove-checked");
        let mut remover = steered.start(&["rm", &Blob::of("hello\n").hex]);
        pause.wait_until_reached();
        let mut holder = sandbox.start(command);
        wait_until_held(&sandbox, &id);
        pause.resume();
        remover.wait().ok();
        holder.wait().exits(1).says("missing");
    }
}

#[test]
fn a_removal_that_is_past_its_last_check_fails_the_open_of_another_member() {
    let sandbox = Sandbox::begin();
    let ((steered, failpoints), tree) = (sandbox.steered(), Tree::sample());
    let (id, mount) = (tree.put(&sandbox), sandbox.mount(&[]));
    let sibling = mount.path(&id).join("sub/run");
    assert!(sibling.is_file());

    let pause = failpoints.pause("remove-checked");
    let mut remover = steered.start(&["rm", &Blob::of("hello\n").hex]);
    pause.wait_until_reached();
    let opener = thread::spawn(move || File::open(sibling));
    eventually("the open waits for the remover", || {
        opener.is_finished()
            || sandbox.status()["holders"].to_string().contains(&tree.message().hex)
    });
    pause.resume();
    remover.wait().ok();
    assert_eq!(errno(opener.join().unwrap()), libc::ENOENT);
}

#[test]
fn no_moment_of_pinning_or_mounting_leaves_the_tree_bare() {
    let sandbox = Sandbox::begin();
    let ((steered, failpoints), tree) = (sandbox.steered(), Tree::sample());
    for point in ["tree-surveyed", "target-held"] {
        let (id, pause) = (tree.put(&sandbox), failpoints.pause(point));
        let mut pin = steered.start(&["pin", "tools", &id]);
        pause.wait_until_reached();
        tree.assert_survives_gc(&sandbox);
        pause.resume();
        pin.wait().ok();
        tree.assert_survives_gc(&sandbox);
        sandbox.run(&["unpin", "tools"]).ok();
    }
    let (id, pause) = (tree.id(), failpoints.pause("tree-surveyed"));
    let mounting = thread::spawn(move || steered.mount(&["--tree", &id]));
    pause.wait_until_reached();
    tree.assert_survives_gc(&sandbox);
    pause.resume();
    tree.assert_at(&mounting.join().unwrap().root);
}

#[test]
fn no_moment_of_a_put_leaves_its_members_bare() {
    let sandbox = Sandbox::begin();
    // A small cache has small batches, so members are published long before the root.
    sandbox.configure("max-size", "2M");
    let ((steered, failpoints), tree) = (sandbox.steered(), Tree::grid(3, 20));
    let (source, mount) = (tree.lay_out(&sandbox), steered.mount(&[]));
    for way in [steered.clone(), steered.with_store(&mount.root)] {
        for point in ["publish-prepared", "files-imported", "tree-surveyed", "target-held"] {
            // Some of it is stored already, and is only taken over.
            Tree::grid(1, 20).put(&sandbox);
            let pause = failpoints.pause(point);
            let mut put = way.start(&["put", "--pin", "tools", &source]);
            pause.wait_until_reached();
            if point == "files-imported" {
                assert!(tree.members().iter().filter(|member| sandbox.stores(member)).count() > 40);
                sandbox.run(&["has", &tree.id()]).exits(1);
            }
            collect_all(&sandbox);
            pause.resume();
            put.wait().ok();
            tree.assert_survives_gc(&sandbox);
            sandbox.run(&["unpin", "tools"]).ok();
            tree.assert_collectable(&sandbox);
        }
    }
}

#[test]
fn a_killed_put_leaves_no_tree_and_protects_nothing() {
    let sandbox = Sandbox::begin();
    sandbox.configure("max-size", "2M");
    let ((steered, failpoints), tree) = (sandbox.steered(), Tree::grid(3, 20));
    let pause = failpoints.pause("files-imported");
    let put = steered.start(&["put", "--pin", "tools", &tree.lay_out(&sandbox)]);
    pause.wait_until_reached();
    drop(put);
    sandbox.run(&["has", &tree.id()]).exits(1);
    sandbox.run(&["verify"]).ok();
    tree.assert_collectable(&sandbox);
    assert!(sandbox.staged_files().is_empty());
}

#[test]
fn put_with_a_pin_always_beats_a_running_collector() {
    let test = Sandbox::begin();
    let (sandbox, tree) = (&*test, Tree::grid(4, 15));
    sandbox.configure("max-size", "2M");
    let (source, mount) = (tree.lay_out(sandbox), sandbox.mount(&[]));
    let (ways, served) =
        ([sandbox.clone(), sandbox.with_store(&mount.root)], mount.path(tree.id()));
    under_gc(sandbox, || {
        for way in ways.iter().cycle().take(6) {
            way.run(&["put", "--pin", "tools", &source]).ok();
            tree.assert_at(&served);
            way.run(&["unpin", "tools"]).ok();
        }
    });
}
