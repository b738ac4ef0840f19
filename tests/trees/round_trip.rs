//! What goes in comes out, by every way in and out.

use super::model::{Node, Tree, file, text};
use crate::support::Sandbox;

/// `DIGESTFS_TREE_SEEDS` asks for more.
pub fn seeds() -> std::ops::Range<u64> {
    0..std::env::var("DIGESTFS_TREE_SEEDS").map_or(12, |count| count.parse().unwrap())
}

#[test]
fn generated_trees_survive_put_mount_and_get() {
    let sandbox = Sandbox::begin();
    let mount = sandbox.mount(&[]);
    let ways = [sandbox.clone(), sandbox.with_store(&mount.root)];
    for seed in seeds() {
        println!("seed {seed}");
        let tree = Tree::seeded(seed);
        let id = tree.put(&ways[seed as usize % 2]);
        tree.assert_at(mount.path(&id));
        tree.assert_at(&sandbox.mount(&["--tree", &id]).root);
        for way in &ways {
            let copy = text(sandbox.fresh_path("copy"));
            way.run(&["get", &id, &copy]).ok();
            tree.assert_at(copy);
        }
        assert_eq!(sandbox.put_tree(mount.path(&id)), id);
    }
    sandbox.run(&["verify"]).ok();
}

#[test]
fn the_empty_tree_is_always_there() {
    let sandbox = Sandbox::begin();
    let (mount, empty) = (sandbox.mount(&[]), Tree::default());
    let id = empty.id();
    empty.assert_at(mount.path(&id));
    empty.assert_at(&sandbox.mount(&["--tree", &id]).root);
    sandbox.run(&["get", &id, "copy"]).ok();
    empty.assert_at(sandbox.path("copy"));
    sandbox.run(&["put", "--pin", "nothing", "copy"]).ok();
    empty.assert_at(mount.path("pins/nothing"));
    sandbox.run(&["verify"]).ok();
}

#[test]
fn a_directory_of_many_pages_lists_each_entry_once() {
    let sandbox = Sandbox::begin();
    let tree = Tree::of((0..3000).map(|index| match index % 3 {
        0 => (format!("{index:0200}"), Node::Symlink(index.to_string())),
        _ => (index.to_string(), file("same")),
    }));
    sandbox.configure("sync", "false");
    let id = tree.put(&sandbox);
    let (whole, single) = (sandbox.mount(&[]), sandbox.mount(&["--tree", &id]));
    for path in [whole.path(&id), single.root.clone()] {
        assert_eq!(std::fs::read_dir(&path).unwrap().count(), 3000);
        tree.assert_at(path);
    }
}
