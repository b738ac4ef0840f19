//! Repair and refresh, with each of the five features after them.

use std::fs::File;
use std::io::Write;

use super::entries::STALE;
use super::world::{REF, World, values};
use crate::support::{Blob, KIB, close};

both_ways!(with_loading, with_write, with_update, with_size, with_events);

const REPAIR: &[&str] = &["verify", "--repair"];

fn with_loading(world: &mut World) {
    let [blob, ..] = values();
    world.connect();
    world.offer(&blob);
    world.put_damaged(&blob);
    let reader = world.hold("damage-found", &["get", &blob.hex]);
    assert!(world.mount.serves(&blob));
    assert_eq!(reader.finish().ok().bytes, blob.bytes);
    assert_eq!(world.server.count("GET", &blob.hex), 1);
    world.check(&[], &[(&blob, "published quarantined fetched")]);
}

fn with_write(world: &mut World) {
    let [blob, ..] = values();
    world.put_damaged(&blob);
    let repair = world.hold("damage-found", REPAIR);
    world.mount.publish(&blob).unwrap();
    repair.finish().exits(1);
    world.check(&[], &[(&blob, "published quarantined published")]);
}

fn with_update(world: &mut World) {
    let [old, late, other] = values();
    world.connect();
    REF.offer(&world.server, &old);
    world.run(&["ref", "get", "name"]).ok();
    REF.offer(&world.server, &late);
    world.advance(STALE);
    let refresh = world.hold("name-loaded", &["ref", "get", "name"]);
    world.set(&other, &[]);
    world.set(&old, &[]);
    refresh.finish().ok();
    world.check(&[(REF, Some(&old))], &[(&old, "published"), (&late, "")]);
}

fn with_size(world: &mut World) {
    let blob = Blob::seeded(1, 100 * KIB);
    world.put_damaged(&blob);
    let mut file = File::create(world.mount.object(&blob)).unwrap();
    file.write_all(&blob.bytes.repeat(3)).unwrap();
    world.run(REPAIR).exits(1);
    assert!(world.status()["staged_bytes"].as_u64().unwrap() >= 300 << 10);
    file.set_len(blob.bytes.len() as u64).unwrap();
    close(file).unwrap();
    world.check(&[], &[(&blob, "published quarantined published")]);
}

fn with_events(world: &mut World) {
    let [blob, ..] = values();
    world.put_damaged(&blob);
    let repair = world.hold("damage-found", REPAIR);
    world.run(REPAIR).exits(1);
    repair.finish().exits(1);
    assert!(!world.mount.serves(&blob));
    world.check(&[], &[(&blob, "published quarantined")]);
}
