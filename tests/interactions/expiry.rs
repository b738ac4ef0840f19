//! Expiry, with each of the six features after it.

use super::entries::{EXPIRED, STALE};
use super::world::{EMPTY_THE_CACHE, REF, World, large, values};
use crate::support::errno;

both_ways!(with_repair, with_loading, with_write, with_update, with_size, with_events);

const FOR_AN_HOUR: &[&str] = &["--ttl", "1h"];

fn with_repair(world: &mut World) {
    let [old, late, _] = values();
    world.connect();
    world.configure("upload", "true");
    world.set(&old, FOR_AN_HOUR);
    world.run(&["push"]).ok();
    REF.offer(&world.server, &late);
    world.advance(STALE);
    let refresh = world.hold("name-loaded", &["ref", "get", "name"]);
    world.advance(EXPIRED);
    refresh.finish().exits(1);
    world.check(&[(REF, None)], &[(&old, "published uploaded"), (&late, "")]);
}

fn with_loading(world: &mut World) {
    let [local, late, _] = values();
    world.connect();
    REF.offer(&world.server, &late);
    let load = world.hold("name-loaded", &["ref", "get", "name"]);
    world.server.remove(&REF.url_path());
    world.set(&local, FOR_AN_HOUR);
    world.advance(EXPIRED);
    world.run(EMPTY_THE_CACHE).ok();
    load.finish().exits(1);
    world.check(&[(REF, None)], &[(&local, "published removed:max-size"), (&late, "")]);
}

fn with_write(world: &mut World) {
    let [expired, loser, winner] = values();
    world.set(&expired, FOR_AN_HOUR);
    world.put(&loser);
    world.advance(EXPIRED);
    let write = world.hold("name-checked", &["ref", "set", "name", &loser.hex, "--if-absent"]);
    world.set(&winner, &["--if-absent"]);
    write.finish().exits(1);
    world.check(&[(REF, Some(&winner))], &[(&winner, "published")]);
}

fn with_update(world: &mut World) {
    let [old, new, _] = values();
    world.set(&old, FOR_AN_HOUR);
    world.advance(EXPIRED);
    // With this limit `gc` has a victim even if the mount's sweep has taken the ref.
    let gc = world.hold("victim-chosen", EMPTY_THE_CACHE);
    world.set(&new, &[]);
    gc.finish().ok();
    world.advance(EXPIRED);
    world.check(&[(REF, Some(&new))], &[(&old, "published removed:max-size"), (&new, "published")]);
}

fn with_size(world: &mut World) {
    let blob = large(1);
    world.put(&blob);
    world.lease(&blob);
    // The mount has now found that nothing can go, and expiry changes no file to tell it otherwise.
    assert_eq!(errno(world.grow()), libc::ENOSPC);
    world.advance(EXPIRED);
    world.grow().unwrap();
    world.check(&[], &[(&blob, "published removed:max-size")]);
}

fn with_events(world: &mut World) {
    let [blob, ..] = values();
    world.put(&blob);
    world.lease(&blob);
    world.run(&["rm", &blob.hex]).exits(1);
    world.advance(EXPIRED);
    let removal = world.hold("remove-checked", &["rm", &blob.hex]);
    let mut renewal = world.start(&["pin", "lease", &blob.hex, "--ttl", "1h"]);
    let kinds = Vec::from_iter(world.events().iter().map(|it| it["event"].clone()));
    assert_eq!(kinds, ["published", "moved"], "expiry itself is no event");
    removal.finish().ok();
    renewal.wait().exits(1);
    assert!(!world.mount.path("pins/lease").is_symlink());
    world.check(&[], &[(&blob, "published removed:request")]);
}
