//! A tree that is in use is kept whole, and no longer than that.

use std::fs::File;
use std::thread;
use std::time::Duration;

use super::model::{Tree, collect_all};
use crate::support::{Blob, Sandbox, eventually};

#[test]
fn an_open_file_or_directory_holds_the_whole_tree() {
    let sandbox = Sandbox::begin();
    let (mount, tree) = (sandbox.mount(&[]), Tree::sample());
    for path in ["", "hello", "empty", "sub/run"] {
        let id = tree.put(&sandbox);
        let open = File::open(mount.path(&id).join(path)).unwrap();
        tree.assert_survives_gc(&sandbox);
        for member in tree.members() {
            sandbox.run(&["rm", &member.hex]).exits(1).says("busy");
        }
        drop(open);
        tree.assert_collectable(&sandbox);
    }
}

#[test]
fn a_tree_mount_holds_its_tree_until_it_ends_or_dies() {
    let sandbox = Sandbox::begin();
    let tree = Tree::grid(3, 3);
    let mount = sandbox.mount(&["--tree", &tree.put(&sandbox)]);
    tree.assert_survives_gc(&sandbox);
    tree.assert_at(&mount.root);
    mount.unmount();
    tree.assert_collectable(&sandbox);

    let mut mount = sandbox.mount(&["--tree", &tree.put(&sandbox)]);
    mount.kill();
    tree.assert_collectable(&sandbox);
}

#[test]
fn a_pin_holds_its_tree_until_it_is_removed_or_expires() {
    let sandbox = Sandbox::begin();
    let ((steered, failpoints), tree) = (sandbox.steered(), Tree::grid(3, 3));
    steered.run(&["pin", "tools", &tree.put(&steered)]).ok();
    tree.assert_survives_gc(&steered);
    steered.run(&["rm", &Blob::of("2 2").hex]).exits(1).says("tools");
    steered.run(&["unpin", "tools"]).ok();
    tree.assert_collectable(&steered);

    steered.run(&["pin", "lease", &tree.put(&steered), "--ttl", "1h"]).ok();
    tree.assert_survives_gc(&steered);
    failpoints.set_clock_ahead(Duration::from_secs(2 * 3600));
    tree.assert_collectable(&steered);
}

#[test]
fn hold_keeps_a_tree_while_its_command_runs() {
    let sandbox = Sandbox::begin();
    let (mount, tree) = (sandbox.mount(&[]), Tree::grid(3, 3));
    for way in [sandbox.clone(), sandbox.with_store(&mount.root)] {
        let id = tree.put(&sandbox);
        let store = sandbox.store.to_str().unwrap();
        way.run(&["hold", &id, "--", "digestfs", "--store", store, "gc", "--max-size", "0"]).ok();
        sandbox.run(&["has", &id]).ok();
        tree.assert_collectable(&sandbox);
    }
}

#[test]
fn a_shared_member_stays_for_the_tree_that_is_still_held() {
    let sandbox = Sandbox::begin();
    let (small, large) = (Tree::grid(1, 3), Tree::grid(3, 3));
    let mount = sandbox.mount(&["--tree", &small.put(&sandbox)]);
    sandbox.run(&["pin", "large", &large.put(&sandbox)]).ok();
    sandbox.run(&["unpin", "large"]).ok();
    small.assert_survives_gc(&sandbox);
    sandbox.run(&["has", &large.id()]).exits(1);
    small.assert_at(&mount.root);
}

#[test]
fn holding_takes_no_descriptor_per_member() {
    let sandbox = Sandbox::begin();
    let tree = Tree::grid(15, 100);
    let (source, id) = (tree.lay_out(&sandbox), tree.id());
    // Each thread may have a few files open.
    let limit = 64 + 16 * thread::available_parallelism().unwrap().get().min(64);
    let script = format!(
        "ulimit -n {limit}; digestfs put --pin tools {source}; digestfs gc --max-size 0
        digestfs hold {id} -- digestfs get {id} copy; digestfs unpin tools"
    );
    sandbox.shell(&script).ok();

    let mount = sandbox.mount(&[]);
    let before = mount.open_descriptors();
    let _open = File::open(mount.path(&id).join("d0/f0")).unwrap();
    collect_all(&sandbox);
    tree.assert_at(mount.path(&id));
    eventually("the descriptors are few", || mount.open_descriptors() < before + 10);
}
