//! Operations on one name that are held open between their steps.

use std::fs;
use std::thread;

use super::entries::{EXPIRED, Entry};
use crate::servers::HttpCache;
use crate::support::{Blob, Sandbox};

const REF: Entry = Entry::Ref("name");

#[test]
fn an_asker_that_is_overtaken_by_another_s_load_finds_the_name() {
    let (test, server, value) = (Sandbox::begin(), HttpCache::start(), Blob::of("value"));
    let (sandbox, failpoints) = test.steered();
    sandbox.configure("remote", &server.url());
    REF.offer(&server, &value);
    let pause = failpoints.pause("name-missed");
    let mut slow = sandbox.start(&["ref", "get", "name"]);
    pause.wait_until_reached();
    sandbox.run(&["ref", "get", "name"]).ok();
    pause.resume();
    assert_eq!(slow.wait().ok().stdout.trim(), value.hex);
    assert_eq!(server.count("GET", "/ac/"), 1);
}

#[test]
fn a_ref_that_is_retargeted_is_not_absent_for_want_of_its_old_target() {
    let (sandbox, server) = (Sandbox::begin(), HttpCache::start());
    let [old, new] = ["old", "new"].map(Blob::of);
    sandbox.configure("remote", &server.url());
    REF.offer(&server, &old);
    sandbox.run(&["ref", "get", "name"]).ok();
    server.remove(&format!("/cas/{}", old.hex));
    let gate = server.hold("HEAD", &old.hex);
    let mut reader = sandbox.start(&["ref", "get", "name"]);
    gate.await_arrivals(1);
    sandbox.run_with_input(&["put", "--ref", "name", "-"], &new.bytes).ok();
    gate.open();
    assert_eq!(reader.wait().ok().stdout, format!("{}\n", new.hex));
}

#[test]
fn a_condition_does_not_outlast_the_value_that_met_it() {
    let test = Sandbox::begin();
    let (sandbox, failpoints) = test.steered();
    let [old, new] = ["old", "new"].map(Blob::of);
    sandbox.put(&new);
    sandbox.run_with_input(&["put", "--ref", "name", "--ttl", "1h", "-"], &old.bytes).ok();
    let pause = failpoints.pause("name-checked");
    let mut writer = sandbox.start(&["ref", "set", "name", &new.hex, "--if", &old.hex]);
    pause.wait_until_reached();
    failpoints.set_clock_ahead(EXPIRED);
    sandbox.run(&["ref", "get", "name"]).exits(1);
    pause.resume();
    writer.wait().exits(1).says("absent");
}

#[test]
fn a_rename_does_not_remove_a_later_write_to_its_source() {
    let test = Sandbox::begin();
    let (sandbox, failpoints) = test.steered();
    let (mount, [old, new]) = (sandbox.mount(&[]), ["old", "new"].map(Blob::of));
    let moved = Entry::Ref("moved");
    REF.write(&sandbox, &mount, &old);
    let pause = failpoints.pause("name-checked");
    thread::scope(|scope| {
        scope.spawn(|| fs::rename(REF.path(&mount), moved.path(&mount)).unwrap());
        pause.wait_until_reached();
        REF.write(&sandbox, &mount, &new);
        pause.resume();
    });
    assert_eq!([moved.read(&mount), REF.read(&mount)], [Some(old.hex), Some(new.hex)]);
}

#[test]
fn a_write_during_the_upload_of_its_name_is_uploaded_too() {
    let (test, server) = (Sandbox::begin(), HttpCache::start());
    let (sandbox, failpoints) = test.steered();
    let [first, second] = ["first", "second"].map(Blob::of);
    sandbox.configure("remote", &server.url());
    sandbox.run_with_input(&["put", "--no-wait", "--ref", "name", "-"], &first.bytes).ok();
    let pause = failpoints.pause("name-uploaded");
    let mut push = sandbox.start(&["push"]);
    pause.wait_until_reached();
    sandbox.run_with_input(&["put", "--no-wait", "--ref", "name", "-"], &second.bytes).ok();
    pause.resume();
    push.wait().ok();
    assert_eq!(sandbox.run(&["ref", "get", "name"]).ok().stdout.trim(), second.hex);
    assert_eq!(server.value(&REF.url_path()), Some(REF.encode(&second)));
}
