//! Scopes, removals, saves and trees, each against the feature that could undo it.

use super::world::{EMPTY_THE_CACHE, World};
use crate::support::Sandbox;

both_ways!(removal_with_loading, purge_with_loading, removal_with_eviction, scope_with_loading);
both_ways!(save_with_eviction, tree_with_eviction);

fn save(host: &Sandbox, scope: &str, text: &str) {
    host.write("out/file", text);
    host.run(&["save", "key", "out", "--scope", scope]).ok();
}

/// Nothing for a miss.
fn restored(host: &Sandbox, scope: &str) -> String {
    let script = format!(
        "rm -rf in; digestfs restore key in --scope {scope} --allow-miss >&2; cat in/file || true"
    );
    host.shell(&script).ok().stdout
}

fn offer_save(world: &mut World, scope: &str) {
    let other = world.with_store("other");
    other.configure("remote", &world.server.url());
    save(&other, scope, "theirs");
    world.connect();
}

fn removal_with_loading(world: &mut World) {
    offer_save(world, "app");
    let restore = world.hold("name-loaded", &["restore", "key", "in", "--scope", "app"]);
    save(world, "app", "ours");
    world.run(&["key", "rm", "key", "--scope", "app"]).ok();
    restore.finish().exits(1);
    assert_eq!(restored(world, "app"), "");
    world.check(&[], &[]);
}

fn purge_with_loading(world: &mut World) {
    offer_save(world, "app");
    let restore = world.hold("name-loaded", &["restore", "key", "in", "--scope", "app"]);
    world.run(&["key", "rm", "--all", "--scope", "app"]).ok();
    restore.finish().exits(1);
    assert_eq!(restored(world, "app"), "");
    world.check(&[], &[]);
}

fn removal_with_eviction(world: &mut World) {
    offer_save(world, "app");
    assert_eq!(restored(world, "app"), "theirs");
    let gc = world.hold("victim-chosen", EMPTY_THE_CACHE);
    world.run(&["key", "rm", "key", "--scope", "app"]).ok();
    gc.finish().ok();
    world.tick();
    assert_eq!(restored(world, "app"), "");
    world.check(&[], &[]);
}

fn scope_with_loading(world: &mut World) {
    offer_save(world, "app");
    let restore = world.hold("name-loaded", &["restore", "key", "in", "--scope", "app/pr-7"]);
    save(world, "app/pr-7", "ours");
    restore.finish().ok();
    assert_eq!(
        ["app/pr-7", "app", "/"].map(|scope| restored(world, scope)),
        ["ours", "theirs", ""]
    );
    world.check(&[], &[]);
}

fn save_with_eviction(world: &mut World) {
    world.write("out/file", "ours");
    let saving = world.hold("name-checked", &["save", "key", "out"]);
    world.run(EMPTY_THE_CACHE).ok();
    saving.finish().ok();
    assert_eq!(restored(world, "/"), "ours");
    world.check(&[], &[]);
}

fn tree_with_eviction(world: &mut World) {
    world.write("tree/sub/file", "member");
    let tree = world.put_tree("tree");
    let gc = world.hold("victim-chosen", EMPTY_THE_CACHE);
    let open = std::fs::File::open(world.mount.path(&tree)).unwrap();
    gc.finish().ok();
    assert_eq!(std::fs::read(world.mount.path(&tree).join("sub/file")).unwrap(), b"member");
    drop(open);
    world.check(&[], &[]);
}
