//! Refs and their conditional writes, by command and through the mount.

use std::fs;
use std::os::unix::fs::symlink;

use super::common::*;
use crate::support::*;

#[track_caller]
fn target(sandbox: &Sandbox, name: &str) -> String {
    sandbox.run(&["ref", "get", name]).ok().stdout.trim_end().to_owned()
}

#[test]
fn conditions_hold_on_the_store_and_through_a_mount() {
    let test = Sandbox::begin();
    let both = blobs(0..2, KIB);
    put_aged(&test, &both);
    let (a, b) = (&*both[0].hex, &*both[1].hex);
    let mount = test.mount(&[]);
    for sandbox in [test.clone(), test.with_store(&mount.root)] {
        sandbox.run(&["ref", "set", "main", &Blob::of("absent").hex]).exits(1);
        sandbox.run(&["ref", "set", "main", a, "--if", b]).exits(1).says("absent");
        sandbox.run(&["ref", "set", "main", a, "--if-absent"]).ok();
        sandbox.run(&["ref", "set", "main", b, "--if-absent"]).exits(1).says(a);
        sandbox.run(&["ref", "set", "main", b, "--if", b]).exits(1).says(a);
        assert_eq!(target(&sandbox, "main"), a);
        sandbox.run(&["ref", "set", "main", b, "--if", a]).ok();
        assert_eq!(sandbox.run(&["ref", "ls"]).ok().stdout, format!("{b}  main\n"));
        sandbox.run(&["ref", "rm", "main"]).ok();
        sandbox.run(&["ref", "rm", "main"]).exits(1);
        sandbox.run(&["ref", "get", "main"]).exits(1);
        for name in ["", ".", "..", "a/b", &"n".repeat(256)] {
            sandbox.run(&["ref", "set", name, a]).exits(2);
        }
    }
}

#[test]
fn refs_are_symlinks_that_every_mount_sees_and_that_protect_nothing() {
    let sandbox = Sandbox::begin();
    let both = blobs(0..2, KIB);
    put_aged(&sandbox, &both);
    let (one, other) = (sandbox.mount(&[]), sandbox.mount(&[]));
    symlink(link_to(&both[0]), one.path("refs/né w")).unwrap();
    assert_eq!(fs::read(other.path("refs/né w")).unwrap(), both[0].bytes);
    assert_eq!(errno(symlink(link_to(&both[1]), other.path("refs/né w"))), libc::EEXIST);
    assert_eq!(errno(symlink("elsewhere", one.path("refs/bad"))), libc::EINVAL);
    sandbox.shell(&format!("ln -sfn {} {:?}", link_to(&both[1]), one.path("refs/né w"))).ok();
    assert_eq!(fs::read(other.path("refs/né w")).unwrap(), both[1].bytes);
    assert_eq!(names_in(&other.path("refs")), ["né w"]);
    assert_eq!(target(&sandbox, "né w"), both[1].hex);

    sandbox.remove_once_closed(&both[1]);
    assert!(names_in(&one.path("refs")).is_empty());
    assert_eq!(errno(fs::read_link(other.path("refs/né w"))), libc::ENOENT);
    sandbox.run(&["ref", "set", "né w", &both[0].hex, "--if-absent"]).ok();
    fs::remove_file(one.path("refs/né w")).unwrap();
    sandbox.run(&["ref", "get", "né w"]).exits(1);
}

#[test]
fn of_twelve_racing_conditional_writes_one_wins() {
    let sandbox = Sandbox::begin();
    let all = blobs(0..24, 100);
    put_aged(&sandbox, &all);
    // Holds every racer between its check and its write, so that all have seen the same state.
    let race = |targets: &[Blob], condition: &[&str]| {
        let (mut racers, mut pauses, mut mounts) = (Vec::new(), Vec::new(), Vec::new());
        for (index, blob) in targets.iter().enumerate() {
            let (mut steered, failpoints) = sandbox.steered();
            pauses.push(failpoints.pause("name-checked"));
            if index % 4 == 0 {
                mounts.push(steered.mount(&[]));
                steered = sandbox.with_store(&mounts.last().unwrap().root);
            }
            racers.push(steered.start(&[&["ref", "set", "main", &blob.hex], condition].concat()));
        }
        pauses.iter().for_each(Pause::wait_until_reached);
        drop(pauses);
        let mut codes: Vec<_> = racers.iter_mut().map(|racer| racer.wait().code).collect();
        let winner = &targets[codes.iter().position(|&code| code == 0).unwrap()];
        codes.sort();
        assert_eq!(codes[1..], [1; 11]);
        assert_eq!(target(&sandbox, "main"), winner.hex);
        winner.hex.clone()
    };
    let first = race(&all[..12], &["--if-absent"]);
    race(&all[12..], &["--if", &first]);
}

#[test]
fn an_expired_ref_is_absent_for_every_operation_before_any_sweep() {
    let test = Sandbox::begin();
    let (sandbox, failpoints) = test.steered();
    failpoints.set_background(false);
    let blob = Blob::of("target");
    for name in ["a", "b", "c"] {
        sandbox.run_with_input(&["put", "--ref", name, "--ttl", "1h", "-"], &blob.bytes).ok();
    }
    let mount = sandbox.mount(&[]);
    let link = mount.path("refs/a");
    assert_eq!(fs::read(&link).unwrap(), blob.bytes);
    failpoints.set_clock_ahead(HOUR);

    assert!(names_in(&mount.path("refs")).is_empty());
    assert_eq!(errno(fs::symlink_metadata(&link)), libc::ENOENT);
    assert_eq!(errno(fs::read_link(&link)), libc::ENOENT);
    assert_eq!(errno(fs::read(&link)), libc::ENOENT);
    assert_eq!(errno(fs::rename(&link, mount.path("refs/z"))), libc::ENOENT);
    assert_eq!(errno(fs::remove_file(&link)), libc::ENOENT);
    for sandbox in [sandbox.clone(), sandbox.with_store(&mount.root)] {
        sandbox.run(&["ref", "get", "a"]).exits(1);
        sandbox.run(&["ref", "rm", "a"]).exits(1);
        sandbox.run(&["ref", "set", "a", &blob.hex, "--if", &blob.hex]).exits(1);
        assert_eq!(sandbox.run(&["ref", "ls"]).ok().stdout, "");
    }
    assert_eq!(names_in(&sandbox.store.join("refs")).len(), 3, "something swept");
    sandbox.run(&["ref", "set", "b", &blob.hex, "--if-absent"]).ok();
    symlink(link_to(&blob), mount.path("refs/c")).unwrap();
    assert_eq!(names_in(&mount.path("refs")), ["b", "c"]);
}
