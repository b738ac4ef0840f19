//! Eviction with two other features at once.

use super::entries::EXPIRED;
use super::world::{ACTION, EMPTY_THE_CACHE, REF, World, values};
use crate::support::{Blob, KIB, Sandbox, errno, eventually};

both_ways!(repair_and_loading, repair_and_write, loading_and_write);
both_ways!(expiry_and_write, write_and_size);

fn repair_and_loading(world: &mut World) {
    let [blob, ..] = values();
    world.connect();
    world.offer(&blob);
    world.put_damaged(&blob);
    let gc = world.hold("victim-chosen", EMPTY_THE_CACHE);
    assert!(world.mount.serves(&blob));
    gc.finish().ok();
    world.check(&[], &[(&blob, "published quarantined fetched")]);
}

fn repair_and_write(world: &mut World) {
    let [blob, ..] = values();
    world.put_damaged(&blob);
    let repair = world.hold("damage-found", &["verify", "--repair"]);
    world.run(EMPTY_THE_CACHE).ok();
    // The filesystem may give the new copy the damaged one's inode number.
    world.put(&blob);
    repair.finish().exits(1);
    world.check(&[], &[(&blob, "published removed:max-size published")]);
}

fn loading_and_write(world: &mut World) {
    let [late, local, _] = values();
    world.connect();
    ACTION.offer(&world.server, &late);
    // The lookup that waits keeps its own mount's directory locked.
    let (loader, writer) = (&world.mount, Sandbox::mount(world, &["--bazel"]));
    let write_and_evict = || {
        world.server.remove(&ACTION.url_path());
        ACTION.write(world, &writer, &local);
        eventually("the entry and its result are evicted", || {
            world.run(EMPTY_THE_CACHE).ok();
            !world.stores(&local)
        });
    };
    assert_eq!(world.hold_mount("name-loaded", || ACTION.read(loader), write_and_evict), None);
    world.check(&[(ACTION, None)], &[(&local, "published removed:max-size"), (&late, "fetched")]);
}

fn expiry_and_write(world: &mut World) {
    let [old, new, _] = values();
    world.set(&old, &["--ttl", "1h"]);
    world.put(&new);
    let write = world.hold("name-checked", &["ref", "set", "name", &new.hex, "--if", &old.hex]);
    world.advance(EXPIRED);
    world.run(&["gc", "--max-age", "1h"]).ok();
    write.finish().exits(1);
    world.check(&[(REF, None)], &[(&old, "published removed:max-age"), (&new, "published")]);
}

fn write_and_size(world: &mut World) {
    // The stored copy and its staged twin leave too little room, and the twin alone would not.
    let blob = Blob::seeded(1, 300 * KIB);
    world.put(&blob);
    let mount = &world.mount;
    let grow = || assert_eq!(errno(world.grow()), libc::ENOSPC);
    world.hold_mount("publish-prepared", || mount.publish(&blob), grow).unwrap();
    world.check(&[], &[(&blob, "published")]);
}
