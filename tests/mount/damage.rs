//! Damaged copies are never served, are named by `verify`, and can be mended.

use std::fs::{self, File};

use super::helpers::{READ_PATHS, SIZES, findings, names, plant, text};
use crate::support::{Blob, Sandbox};

fn resize(sandbox: &Sandbox, blob: &Blob, size: usize) {
    let file = File::options().write(true).open(sandbox.object_file(&blob.hex)).unwrap();
    file.set_len(size as u64).unwrap();
}

const DAMAGES: [fn(&Sandbox, &Blob); 4] = [
    |sandbox, blob| sandbox.damage(&blob.hex),
    |sandbox, blob| resize(sandbox, blob, blob.bytes.len() / 2),
    |sandbox, blob| resize(sandbox, blob, blob.bytes.len() + 1),
    |sandbox, blob| resize(sandbox, blob, 0),
];

/// Runs `check` on a stored object of each size with each kind of damage.
fn each_damaged(sandbox: &Sandbox, check: impl Fn(&Blob)) {
    for damage in DAMAGES {
        for blob in SIZES.map(|size| Blob::seeded(fastrand::u64(..), size)) {
            sandbox.put(&blob);
            damage(sandbox, &blob);
            check(&blob);
        }
    }
}

#[test]
fn a_damaged_copy_is_named_then_quarantined_as_a_miss_then_mended() {
    let sandbox = Sandbox::begin();
    for arguments in READ_PATHS {
        let mount = sandbox.mount(arguments);
        each_damaged(&sandbox, |blob| {
            let path = text(&sandbox.object_file(&blob.hex)).to_owned();
            assert_eq!(findings(&sandbox, 4), [("damaged-object".to_owned(), path)]);
            assert!(sandbox.stores(blob), "verify changed the store");
            assert!(!mount.serves(blob) && !sandbox.stores(blob));
            let quarantined = names(sandbox.store.join("quarantine"));
            assert!(quarantined.iter().any(|name| name.starts_with(&blob.hex)));
            mount.publish(blob).unwrap();
            assert!(mount.serves(blob));
        });
    }
}

#[test]
fn the_right_bytes_replace_a_damaged_copy_whose_size_the_kernel_knows() {
    let sandbox = Sandbox::begin();
    let mount = sandbox.mount(&[]);
    let menders: [&dyn Fn(&Blob); 2] =
        [&|blob| mount.publish(blob).unwrap(), &|blob| sandbox.put(blob)];
    for mend in menders {
        each_damaged(&sandbox, |blob| {
            let _ = fs::metadata(mount.object(blob));
            mend(blob);
            assert!(mount.serves(blob));
        });
    }
    sandbox.run(&["verify"]).ok();
}

#[test]
fn get_writes_no_byte_of_a_damaged_copy() {
    let sandbox = Sandbox::begin();
    sandbox.configure("verify-reads", "false");
    each_damaged(&sandbox, |blob| {
        assert!(sandbox.run(&["get", &blob.hex]).exits(1).bytes.is_empty());
    });
}

#[test]
fn an_empty_file_is_damage_at_lookup() {
    let sandbox = Sandbox::begin();
    sandbox.configure("verify-reads", "false");
    let (mount, blob) = (sandbox.mount(&[]), Blob::of("lost with the power"));
    plant(&sandbox, &blob.hex, b"");
    assert!(!mount.object(&blob).exists() && !sandbox.stores(&blob));
}

#[test]
fn a_check_vouches_for_one_copy_only() {
    let sandbox = Sandbox::begin();
    let mount = sandbox.mount(&[]);
    for blob in SIZES.map(|size| Blob::seeded(1, size)) {
        sandbox.put(&blob);
        assert!(mount.serves(&blob));
        fs::remove_file(sandbox.object_file(&blob.hex)).unwrap();
        plant(&sandbox, &blob.hex, &vec![7; blob.bytes.len()]);
        assert!(!mount.serves(&blob));
    }
}

#[test]
fn a_checked_copy_that_changes_its_size_is_checked_again() {
    let sandbox = Sandbox::begin();
    let mount = sandbox.mount(&[]);
    for (seed, damage) in (0..).zip(&DAMAGES[1..]) {
        for blob in SIZES.map(|size| Blob::seeded(seed, size)) {
            mount.publish(&blob).unwrap();
            assert!(mount.serves(&blob));
            damage(&sandbox, &blob);
            assert!(!mount.serves(&blob));
        }
    }
}

#[test]
fn mending_reaches_new_readers_while_the_damaged_copy_is_open() {
    let sandbox = Sandbox::begin();
    for (seed, arguments) in (0..).zip(READ_PATHS) {
        let mount = sandbox.mount(arguments);
        for blob in SIZES.map(|size| Blob::seeded(seed, size)) {
            mount.publish(&blob).unwrap();
            sandbox.damage(&blob.hex);
            let mut early = File::open(mount.object(&blob)).unwrap();
            std::io::copy(&mut early, &mut std::io::sink()).unwrap();
            sandbox.put(&blob);
            assert!(mount.serves(&blob));
        }
    }
}

#[test]
fn verify_exits_as_fsck_does() {
    let (sandbox, blob) = (Sandbox::begin(), Blob::of("checked"));
    sandbox.run(&["verify"]).exits(8).says(text(&sandbox.store));
    sandbox.run(&["fsck", "--mend"]).exits(16);
    sandbox.put(&blob);
    assert!(sandbox.run(&["fsck"]).ok().stdout.contains("clean"));
    sandbox.damage(&blob.hex);
    sandbox.write("store/cas/notes.txt", "stray");
    let report = sandbox.run(&["verify"]).exits(4).stdout;
    for part in ["damaged-object", &blob.hex, "stray-entry", "notes.txt", "cure: "] {
        assert!(report.contains(part), "{report}");
    }
    sandbox.run(&["verify", "--repair"]).exits(1);
    assert_eq!(sandbox.run(&["verify", "--json"]).ok().json()["objects"], 0);
    assert_eq!(names(sandbox.store.join("quarantine")).len(), 2);
}
