//! Loading and fetching, with each of the four features after them.

use super::world::{REF, World, large, values};
use crate::support::errno;

both_ways!(with_write, with_update, with_size, with_events);

fn with_write(world: &mut World) {
    let [ours, theirs, _] = values();
    world.connect();
    world.put(&ours);
    let write = world.hold("name-checked", &["ref", "set", "name", &ours.hex, "--if-absent"]);
    REF.offer(&world.server, &theirs);
    world.tick();
    assert_eq!(REF.read(&world.mount).unwrap(), theirs.hex);
    write.finish().exits(1);
    world.check(&[(REF, Some(&theirs))], &[(&ours, "published"), (&theirs, "")]);
}

fn with_update(world: &mut World) {
    let [late, first, second] = values();
    world.connect();
    REF.offer(&world.server, &late);
    let load = world.hold("name-loaded", &["ref", "get", "name"]);
    world.set(&first, &[]);
    world.set(&second, &["--if", &first.hex]);
    assert_eq!(load.finish().ok().stdout.trim(), second.hex);
    world.check(&[(REF, Some(&second))], &[(&second, "published"), (&late, "")]);
}

fn with_size(world: &mut World) {
    let blob = large(1);
    world.connect();
    world.offer(&blob);
    let fetch = world.hold("object-fetched", &["fetch", &blob.hex]);
    assert_eq!(errno(world.grow()), libc::ENOSPC);
    fetch.finish().ok();
    world.grow().unwrap();
    world.check(&[], &[(&blob, "fetched removed:max-size")]);
}

fn with_events(world: &mut World) {
    let [blob, ..] = values();
    world.connect();
    world.offer(&blob);
    let fetch = world.hold("object-fetched", &["fetch", &blob.hex]);
    world.put(&blob);
    world.run(&["rm", &blob.hex]).exits(1).says("busy");
    fetch.finish().ok();
    world.check(&[], &[(&blob, "published")]);
}
