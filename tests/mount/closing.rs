//! The verdicts of `close` and `fsync`, and the ways of writing that lead up to them.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::{FileExt, OpenOptionsExt};

use libc::{EBADMSG, EEXIST, EINVAL, EPERM};
use rustix::fs::{FallocateFlags, fallocate};

use super::helpers::{create_readable, listed, map_mut, names};
use crate::support::{Blob, KIB, MIB, Sandbox, close, errno, eventually};

#[test]
fn each_close_of_a_duplicate_gives_a_verdict_and_destroys_nothing() {
    let sandbox = Sandbox::begin();
    let (mount, blob) = (sandbox.mount(&[]), Blob::seeded(1, 10 * KIB));
    let mut file = create_readable(mount.object(&blob));
    for half in blob.bytes.chunks(5 * KIB) {
        assert_eq!(errno(close(file.try_clone().unwrap())), EBADMSG);
        assert!(!mount.serves(&blob));
        assert!(names(mount.path("by-digest")).is_empty());
        file.write_all(half).unwrap();
    }
    close(file.try_clone().unwrap()).unwrap();
    assert!(sandbox.stores(&blob) && mount.serves(&blob));

    assert_eq!(errno(file.write_all(b"more")), EPERM);
    assert_eq!(errno(file.set_len(1)), EPERM);
    let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    assert_eq!(fallocate(&file, hole, 0, 4096), Err(rustix::io::Errno::PERM));
    let mut read_back = vec![0; blob.bytes.len()];
    file.read_exact_at(&mut read_back, 0).unwrap();
    assert!(read_back == blob.bytes);
    close(file).unwrap();
    assert!(mount.serves(&blob));
    mount.unmount();
    assert!(sandbox.events_of("rejected").is_empty());
}

#[test]
fn a_writer_that_forks_midway_publishes_in_the_end() {
    let sandbox = Sandbox::begin();
    let (mount, blob) = (sandbox.mount(&[]), Blob::of("firstsecond"));
    sandbox.write("a", "first");
    sandbox.write("b", "second");
    let script = format!("{{ cat a || true; cat b; }} > {}", mount.object(&blob).display());
    sandbox.shell(&script).ok().says("Bad message");
    assert!(mount.serves(&blob));
}

#[test]
fn wrong_bytes_are_discarded_logged_and_counted_once() {
    let sandbox = Sandbox::begin();
    let (mount, blob, wrong) = (sandbox.mount(&[]), Blob::of("right"), Blob::of("wrong"));
    let mut file = File::create(mount.object(&blob)).unwrap();
    file.write_all(&wrong.bytes).unwrap();
    assert_eq!(errno(close(file.try_clone().unwrap())), EBADMSG);
    assert_eq!(errno(close(file)), EBADMSG);
    eventually("the bytes are discarded", || sandbox.staged_files().is_empty());
    let [event] = &sandbox.events_of("rejected")[..] else { panic!("not one rejection") };
    assert!(event["expected"] == *blob.hex && event["actual"] == *wrong.hex, "{event}");
    assert!(mount.log().contains(&format!("expected {}, actual {}", blob.hex, wrong.hex)));
    assert!(listed(&sandbox).is_empty());
}

#[test]
fn writing_nothing_succeeds_only_where_the_object_exists() {
    let sandbox = Sandbox::begin();
    let (mount, blob) = (sandbox.mount(&[]), Blob::of("touched"));
    assert_eq!(errno(close(File::create(mount.object(&blob)).unwrap())), EBADMSG);
    assert!(!mount.serves(&blob));
    mount.publish(&blob).unwrap();
    close(File::create(mount.object(&blob)).unwrap()).unwrap();
    sandbox.shell(&format!("touch {}", mount.object(&blob).display())).ok();
    assert!(mount.serves(&blob));
}

#[test]
fn only_an_exclusive_open_fails_on_an_existing_object() {
    let sandbox = Sandbox::begin();
    let (mount, blob) = (sandbox.mount(&[]), Blob::of("once"));
    let mut file = File::create_new(mount.object(&blob)).unwrap();
    file.write_all(&blob.bytes).unwrap();
    close(file).unwrap();
    assert_eq!(errno(File::create_new(mount.object(&blob))), EEXIST);
    for flags in [0, libc::O_APPEND, libc::O_TRUNC, libc::O_CREAT] {
        let mut file =
            File::options().write(true).custom_flags(flags).open(mount.object(&blob)).unwrap();
        assert_eq!(file.metadata().unwrap().len(), 0);
        file.write_all(&blob.bytes).unwrap();
        close(file).unwrap();
    }
}

#[test]
fn fsync_gives_the_verdict_and_routine_syncs_forgive_a_mismatch() {
    let sandbox = Sandbox::begin();
    let (mount, blob) = (sandbox.mount(&[]), Blob::seeded(1, 8 * KIB));
    let mut file = create_readable(mount.object(&blob));
    file.write_all(&blob.bytes[..4 * KIB]).unwrap();
    assert_eq!(errno(file.sync_all()), EBADMSG);
    file.sync_data().unwrap();
    map_mut(&file).flush().unwrap();
    file.write_all(&blob.bytes[4 * KIB..]).unwrap();
    assert!(!sandbox.stores(&blob));
    file.sync_all().unwrap();
    assert!(sandbox.stores(&blob));

    for flag in [libc::O_SYNC, libc::O_DSYNC] {
        for reads in [false, true] {
            let blob = Blob::of(format!("{flag} {reads}"));
            let mut options = File::options();
            options.read(reads).write(true).create(true).custom_flags(flag);
            let mut file = options.open(mount.object(&blob)).unwrap();
            blob.bytes.chunks(3).for_each(|piece| file.write_all(piece).unwrap());
            close(file).unwrap();
            assert!(mount.serves(&blob));
        }
    }
}

#[test]
fn bytes_written_through_a_mapping_after_close_get_a_last_verdict() {
    let sandbox = Sandbox::begin();
    let (mount, blob) = (sandbox.mount(&[]), Blob::seeded(1, MIB + 5));
    let file = create_readable(mount.object(&blob));
    fallocate(&file, FallocateFlags::empty(), 0, blob.bytes.len() as u64).unwrap();
    let mut mapping = map_mut(&file);
    assert_eq!(errno(close(file)), EBADMSG);
    mapping.copy_from_slice(&blob.bytes);
    drop(mapping);
    eventually("the last verdict publishes", || mount.serves(&blob));
}

#[test]
fn any_pattern_of_writes_gives_the_bytes_that_a_plain_file_gets() {
    let sandbox = Sandbox::begin();
    let mount = sandbox.mount(&[]);
    // The largest crosses the size from which hashing trails the writes.
    for (seed, span) in [(1, 100), (2, 20 * KIB), (3, 20 * KIB), (4, MIB), (5, 20 * MIB)] {
        let noise = Blob::seeded(seed, span).bytes;
        let scribble = |file: &File| {
            let mut random = fastrand::Rng::with_seed(seed);
            file.write_all_at(&noise, 0).unwrap();
            for _ in 0..40 {
                let (at, len) = (random.u64(..span as u64), random.usize(1..span.min(MIB)));
                let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
                match random.u8(..6) {
                    0 => file.set_len(at).unwrap(),
                    1 => fallocate(file, hole, at, len as u64).unwrap(),
                    2 => drop(close(file.try_clone().unwrap())),
                    _ => file.write_all_at(&noise[..len], at).unwrap(),
                }
            }
            file.write_all_at(b"the end", 2 * span as u64).unwrap();
        };
        scribble(&create_readable(sandbox.path("plain")));
        let blob = Blob::of(fs::read(sandbox.path("plain")).unwrap());
        let file = create_readable(mount.object(&blob));
        scribble(&file);
        let mut read_back = vec![0; blob.bytes.len()];
        file.read_exact_at(&mut read_back, 0).unwrap();
        assert!(read_back == blob.bytes, "seed {seed}");
        close(file).unwrap();
        assert!(mount.serves(&blob));
    }
}

#[test]
fn a_mistyped_name_is_refused() {
    let sandbox = Sandbox::begin();
    let (mount, Blob { hex, .. }) = (sandbox.mount(&[]), Blob::of("typo"));
    let typos = [&hex[1..], &format!("{hex}0"), &hex.to_uppercase(), &format!("{hex}.tmp"), "a b"];
    for name in typos {
        assert_eq!(errno(File::create(mount.path("by-digest").join(name))), EINVAL, "{name}");
    }
    assert_eq!(errno(fs::create_dir(mount.path("by-digest").join(&hex))), EINVAL);
    assert_eq!(errno(File::create(mount.path(&hex))), EPERM);
    assert_eq!(errno(File::create(mount.path("exec").join(&hex))), libc::EROFS);
    assert_eq!(
        errno(File::create(mount.path("staging").join("n".repeat(256)))),
        libc::ENAMETOOLONG
    );
}

#[test]
fn the_empty_object_always_exists() {
    let sandbox = Sandbox::begin();
    let (mount, empty) = (sandbox.mount(&[]), Blob::of(""));
    assert!(mount.serves(&empty));
    mount.publish(&empty).unwrap();
    assert_eq!(errno(mount.publish(&Blob { bytes: b"x".into(), ..empty.clone() })), EBADMSG);
    assert_eq!(errno(fs::remove_file(mount.object(&empty))), EPERM);
    sandbox.run(&["rm", &empty.hex]).exits(1).says("always exists");
    sandbox.run(&["has", &empty.hex]).ok();
    assert!(sandbox.run(&["get", &empty.hex]).ok().bytes.is_empty());
    assert!(mount.serves(&empty));
}
