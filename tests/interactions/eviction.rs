//! Eviction, with each of the other seven.

use super::entries::{EXPIRED, cas_path, touch};
use super::world::{ACTION, EMPTY_THE_CACHE, World, large, values};

both_ways!(with_expiry, with_repair, with_loading, with_write, with_update, with_size, with_events);

fn with_expiry(world: &mut World) {
    let [blob, ..] = values();
    world.put(&blob);
    world.lease(&blob);
    world.advance(EXPIRED);
    let gc = world.hold("victim-chosen", EMPTY_THE_CACHE);
    world.lease(&blob);
    gc.finish().ok();
    assert_eq!(world.status()["pins"][0]["id"], blob.hex);
    world.check(&[], &[(&blob, "published")]);
}

fn with_repair(world: &mut World) {
    let blob = large(1);
    world.put_damaged(&blob);
    let gc = world.hold("remove-checked", EMPTY_THE_CACHE);
    world.run(&["verify", "--repair"]).exits(1);
    gc.finish().ok();
    world.check(&[], &[(&blob, "published quarantined")]);
}

fn with_loading(world: &mut World) {
    let [result, ..] = values();
    world.connect();
    ACTION.offer(&world.server, &result);
    let mount = &world.mount;
    let evict = || drop(world.run(EMPTY_THE_CACHE).ok());
    assert_eq!(world.hold_mount("name-loaded", || ACTION.read(mount), evict).unwrap(), result.hex);
    world.check(&[(ACTION, Some(&result))], &[(&result, "fetched")]);
}

fn with_write(world: &mut World) {
    let [blob, ..] = values();
    world.put(&blob);
    let gc = world.hold("remove-checked", EMPTY_THE_CACHE);
    let mount = &world.mount;
    std::thread::scope(|scope| {
        let (flush, writer) =
            (world.failpoints.pause("flush"), scope.spawn(|| mount.publish(&blob)));
        flush.wait_until_reached();
        flush.resume();
        // A close that waits for the collector shows no sign of that. This command's run is time
        // enough for one that does not wait to succeed, and so to lose its object.
        world.status();
        gc.finish().ok();
        writer.join().unwrap().unwrap();
    });
    world.check(&[], &[(&blob, "published removed:max-size published")]);
}

fn with_update(world: &mut World) {
    let [old, new, _] = values();
    ACTION.write(world, &world.mount, &old);
    // The entry is now older than its result, and so the first to go.
    world.tick();
    touch(&cas_path(&world.mount, &old)).unwrap();
    let gc = world.hold("victim-chosen", EMPTY_THE_CACHE);
    ACTION.write(world, &world.mount, &new);
    gc.finish().ok();
    let stories = [(&old, "published removed:max-size"), (&new, "published")];
    world.check(&[(ACTION, Some(&new))], &stories);
}

fn with_size(world: &mut World) {
    let blob = large(1);
    world.put(&blob);
    let gc = world.hold("victim-chosen", &["gc", "--json", "--max-size", "0"]);
    world.grow().unwrap();
    assert_eq!(gc.finish().ok().json()["removed_objects"], 0);
    world.check(&[], &[(&blob, "published removed:max-size")]);
}

fn with_events(world: &mut World) {
    let [blob, ..] = values();
    world.put(&blob);
    let gc = world.hold("victim-chosen", EMPTY_THE_CACHE);
    world.run(&["rm", &blob.hex]).ok();
    world.put(&blob);
    gc.finish().ok();
    world.check(&[], &[(&blob, "published removed:request published")]);
}
