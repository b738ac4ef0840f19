//! The pairs among writes, updates in place, size changes and events.

use std::fs::File;
use std::io::Write;
use std::thread;

use super::books::story_of;
use super::entries::touch;
use super::world::{REF, World, grow_in, values};
use crate::support::{Blob, KIB, close, errno};

both_ways!(write_with_update, write_with_size, write_with_events);
both_ways!(update_with_size, update_with_events, size_with_events);

fn write_with_update(world: &mut World) {
    let [old, loser, winner] = values();
    world.set(&old, &[]);
    world.put(&loser);
    world.put(&winner);
    let write = world.hold("name-checked", &["ref", "set", "name", &loser.hex, "--if", &old.hex]);
    let link = REF.path(&world.mount);
    world.shell(&format!("ln -sfn ../by-digest/{} '{}'", winner.hex, link.display())).ok();
    write.finish().exits(1);
    world.check(&[(REF, Some(&winner))], &[(&winner, "published")]);
}

fn write_with_size(world: &mut World) {
    let blob = Blob::seeded(1, 100 * KIB);
    let mut file = File::create(world.mount.object(&blob)).unwrap();
    file.write_all(&blob.bytes).unwrap();
    let duplicate = file.try_clone().unwrap();
    thread::scope(|scope| {
        let mut cut = None;
        let start_cut = || cut = Some(scope.spawn(|| file.set_len(1)));
        world.hold_mount("publish-prepared", || close(duplicate), start_cut).unwrap();
        assert_eq!(errno(cut.unwrap().join().unwrap()), libc::EPERM);
    });
    close(file).unwrap();
    world.check(&[], &[(&blob, "published")]);
}

fn write_with_events(world: &mut World) {
    let [blob, other, _] = values();
    world.write("file", &blob.bytes);
    let put = world.hold("publish-prepared", &["put", "file"]);
    world.run_with_input(&["put", "--expect", &blob.hex, "-"], &other.bytes).exits(1);
    world.mount.publish(&blob).unwrap();
    put.finish().ok();
    world.check(&[], &[(&blob, "rejected published"), (&other, "")]);
}

fn update_with_size(world: &mut World) {
    let [oldest, next] = [1, 2].map(|seed| Blob::seeded(seed, 250 * KIB));
    for blob in [&oldest, &next] {
        world.put(blob);
        world.tick();
    }
    let mount = &world.mount;
    let use_it = || touch(&mount.object(&oldest)).unwrap();
    world.hold_mount("victim-chosen", || grow_in(mount), use_it).unwrap();
    world.check(&[], &[(&oldest, "published"), (&next, "published removed:max-size")]);
}

fn update_with_events(world: &mut World) {
    let [old, new, _] = values();
    world.connect();
    world.configure("upload", "true");
    let gate = world.server.hold("PUT", "/ac/");
    world.set(&old, &[]);
    let mut push = world.start(&["push"]);
    gate.await_arrivals(1);
    world.set(&new, &[]);
    gate.open();
    push.wait().ok();
    world
        .check(&[(REF, Some(&new))], &[(&old, "published uploaded"), (&new, "published uploaded")]);
    assert_eq!(world.server.value(&REF.url_path()), Some(REF.encode(&new)));
    assert_eq!(story_of(&world.events(), &REF.key()), "uploaded uploaded");
}

fn size_with_events(world: &mut World) {
    let [cut, grown, _] = values();
    for (blob, size) in [(&cut, cut.bytes.len()), (&grown, 300 * KIB)] {
        let mut file = File::create(world.mount.object(blob)).unwrap();
        file.write_all(&blob.bytes.repeat(2)).unwrap();
        assert_eq!(errno(close(file.try_clone().unwrap())), libc::EBADMSG);
        file.set_len(size as u64).unwrap();
        assert_eq!(close(file).is_ok(), size == blob.bytes.len());
    }
    world.check(&[], &[(&cut, "published"), (&grown, "rejected")]);
    assert_eq!(world.events_of("rejected")[0]["size"], 300 * KIB);
}
