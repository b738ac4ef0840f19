//! What the other commands make of trees.

use std::fs;
use std::path::Path;
use std::time::Duration;

use super::model::{Tree, collect_all};
use crate::support::{Blob, Sandbox, errno, eventually};

#[test]
fn without_any_one_member_there_is_no_tree() {
    let sandbox = Sandbox::begin();
    let (mount, tree) = (sandbox.mount(&[]), Tree::sample());
    for member in tree.members() {
        let id = tree.put(&sandbox);
        sandbox.run(&["ref", "set", "latest", &id]).ok();
        tree.assert_at(mount.path(&id));
        eventually("the member is removed", || sandbox.run(&["rm", &member.hex]).code == 0);

        assert_eq!(errno(fs::File::open(mount.path(&id).join("hello"))), libc::ENOENT);
        assert_eq!(errno(fs::read_dir(mount.path(&id))), libc::ENOENT);
        for way in [sandbox.clone(), sandbox.with_store(&mount.root)] {
            assert_eq!(way.run(&["has", &id]).exits(1).stdout.trim(), id);
            way.run(&["get", &id, "copy"]).exits(1).says(&member.hex);
            way.run(&["pin", "name", &id]).exits(1).says(&member.hex);
            way.run(&["hold", &id, "--", "true"]).exits(1);
            way.run(&["ref", "set", "other", &id]).exits(1);
            way.run(&["ref", "get", "latest"]).exits(1);
        }
        sandbox.run(&["mount", "-f", "--tree", &id, "single"]).exits(1).says(&member.hex);

        sandbox.put(&member);
        tree.assert_at(mount.path(&id));
    }
}

#[test]
fn names_lead_into_trees_and_only_pins_protect_them() {
    let sandbox = Sandbox::begin();
    let (mount, pinned, named) = (sandbox.mount(&[]), Tree::sample(), Tree::grid(1, 2));
    sandbox.run(&["put", "--pin", "tools", &pinned.lay_out(&sandbox)]).ok();
    sandbox.run(&["put", "--ref", "latest", &named.lay_out(&sandbox)]).ok();
    assert_eq!(fs::read_link(mount.path("pins/tools")).unwrap(), Path::new("..").join(pinned.id()));
    assert_eq!(sandbox.run(&["ref", "get", "latest"]).ok().stdout.trim(), named.id());
    named.assert_at(mount.path("refs/latest"));
    named.assert_collectable(&sandbox);
    let run = mount.path("pins/tools/sub/run");
    assert_eq!(sandbox.spawn(&mut sandbox.program(run)).wait().ok().stdout, "ran\n");
}

#[test]
fn verify_finds_the_gap_in_a_pinned_tree() {
    let sandbox = Sandbox::begin();
    let tree = Tree::sample();
    for member in tree.members() {
        sandbox.run(&["pin", "tools", &tree.put(&sandbox)]).ok();
        sandbox.run(&["verify"]).ok();
        fs::remove_file(sandbox.object_file(&member.hex)).unwrap();
        let report = sandbox.run(&["verify"]).exits(4).stdout;
        assert!(report.contains("tools") && report.contains(&member.hex), "{report}");
        sandbox.run(&["verify", "--repair"]).exits(4);
    }
}

#[test]
fn a_remote_supplies_the_members_that_are_missing() {
    let sandbox = Sandbox::begin();
    fs::create_dir(sandbox.path("remote")).unwrap();
    sandbox.configure("remote", &format!("file://{}", sandbox.path("remote").display()));
    let (tree, hello) = (Tree::sample(), Blob::of("hello\n"));
    let id = tree.put(&sandbox);
    sandbox.run(&["push"]).ok();
    tree.assert_collectable(&sandbox);
    sandbox.run(&["has", &id]).ok();
    sandbox.run(&["has", "--local", &id]).exits(1);

    let single = sandbox.mount(&["--tree", &id]);
    assert!(!sandbox.stores(&hello));
    tree.assert_at(&single.root);
    tree.assert_survives_gc(&sandbox);
    single.unmount();

    tree.assert_collectable(&sandbox);
    sandbox.run(&["pin", "tools", &id]).ok();
    tree.assert_survives_gc(&sandbox);
    fs::remove_file(sandbox.object_file(&hello.hex)).unwrap();
    sandbox.run(&["verify", "--repair"]).exits(1);
    assert!(sandbox.stores(&hello));
}

#[test]
fn using_one_file_counts_as_using_the_whole_tree() {
    let sandbox = Sandbox::begin();
    let (used, unused) = (Tree::sample(), Tree::grid(2, 2));
    let id = used.put(&sandbox);
    unused.put(&sandbox);
    let (later, failpoints) = sandbox.steered();
    failpoints.set_clock_ahead(Duration::from_secs(10 * 24 * 3600));
    let mount = later.mount(&[]);
    fs::read(mount.path(&id).join("hello")).unwrap();
    mount.unmount();

    later.run(&["gc", "--max-age", "5d"]).ok();
    assert!(used.members().iter().all(|member| sandbox.stores(member)));
    assert!(!unused.members().iter().any(|member| sandbox.stores(member)));
    collect_all(&later);
    sandbox.run(&["has", &id]).exits(1);
}
