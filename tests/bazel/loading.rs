//! Loading and refreshing, from remotes that work and remotes that do not.

use std::fs;
use std::thread;
use std::time::Duration;

use super::entries::{Entry, STALE};
use crate::servers::{Fault, HttpCache};
use crate::support::{Blob, Failpoints, Mount, Sandbox, Test, errno, eventually};

const REF: Entry = Entry::Ref("name");
const ACTION: Entry = Entry::Action("key");

struct Host {
    mount: Mount,
    sandbox: Sandbox,
    failpoints: Failpoints,
    server: HttpCache,
    _test: Test,
}

fn host() -> Host {
    let (_test, server) = (Sandbox::begin(), HttpCache::start());
    let (sandbox, failpoints) = _test.steered();
    sandbox.configure("remote", &server.url());
    Host { mount: sandbox.mount(&["--bazel"]), sandbox, failpoints, server, _test }
}

#[test]
fn a_name_is_loaded_once_for_all_who_ask() {
    let (Host { mount, sandbox, failpoints, server, .. }, value) = (&host(), Blob::of("value"));
    REF.offer(server, &value);
    let loaded = failpoints.pause("name-loaded");
    thread::scope(|scope| {
        let reader = scope.spawn(|| REF.read(mount));
        loaded.wait_until_reached();
        let commands = [(); 4].map(|()| {
            let (asker, failpoints) = sandbox.steered();
            let missed = failpoints.pause("name-missed");
            let command = asker.start(&["ref", "get", "name"]);
            missed.wait_until_reached();
            command
        });
        loaded.resume();
        assert_eq!(reader.join().unwrap().unwrap(), value.hex);
        for mut command in commands {
            assert_eq!(command.wait().ok().stdout.trim(), value.hex);
        }
    });
    assert_eq!(server.count("GET", "/ac/"), 1);
    assert_eq!(server.count("GET", "/cas/"), 0, "the target stays where it is until it is read");
    assert_eq!(fs::read(REF.path(mount)).unwrap(), value.bytes);
}

#[test]
fn a_fresh_name_is_not_asked_for_and_a_stale_one_is_loaded_again() {
    for entry in [REF, ACTION] {
        let Host { mount, failpoints, server, .. } = &host();
        let [old, new] = ["old", "new"].map(Blob::of);
        entry.offer(server, &old);
        assert_eq!(entry.read(mount).unwrap(), old.hex);
        entry.offer(server, &new);
        failpoints.set_clock_ahead(Duration::from_secs(20));
        assert_eq!(entry.read(mount).unwrap(), old.hex);
        assert_eq!(server.count("GET", &entry.url_path()), 1);
        failpoints.set_clock_ahead(STALE);
        // Only a tool's key may be refreshed in the background.
        assert_eq!(entry.read(mount).unwrap(), if entry == REF { &*new.hex } else { &old.hex });
        eventually("the name is refreshed", || entry.read(mount).unwrap() == new.hex);
        assert_eq!(server.count("GET", &entry.url_path()), 2);
        assert_eq!(server.count("PUT", ""), 0, "what was loaded is not sent back");
    }
}

#[test]
fn a_refresh_that_fails_or_finds_nothing_keeps_the_value() {
    let (test, server) = (Sandbox::begin(), HttpCache::start());
    let ((sandbox, failpoints), value) = (test.steered(), Blob::of("value"));
    sandbox.configure("remote", &server.url());
    sandbox.run_with_input(&["put", "--ref", "name", "-"], &value.bytes).ok();
    sandbox.run(&["push"]).ok();
    let faults = [Fault::Status(404), Fault::Status(403), Fault::Reply(200, "no ref".into())];
    for (fault, round) in faults.into_iter().zip(1..) {
        failpoints.set_clock_ahead(STALE * round);
        server.heal();
        server.fail("GET", "/ac/", fault);
        for _ in 0..2 {
            assert_eq!(sandbox.run(&["ref", "get", "name"]).ok().stdout.trim(), value.hex);
        }
        assert!(server.count("GET", "/ac/") >= round as usize);
    }
}

#[test]
fn a_write_that_is_not_uploaded_is_never_replaced() {
    for entry in [REF, ACTION] {
        let Host { mount, sandbox, failpoints, server, .. } = &host();
        let [theirs, ours] = ["theirs", "ours"].map(Blob::of);
        failpoints.set_background(false);
        server.fail("PUT", "/ac/", Fault::Status(503));
        entry.offer(server, &theirs);
        assert_eq!(entry.read(mount).unwrap(), theirs.hex);
        // The write finds a refresh of its name waiting.
        failpoints.set_clock_ahead(STALE);
        assert_eq!(entry.read(mount).unwrap(), theirs.hex);
        entry.write(sandbox, mount, &ours);
        failpoints.set_clock_ahead(STALE * 2);
        assert_eq!(entry.read(mount).unwrap(), ours.hex);
        failpoints.set_background(true);
        eventually("an upload has failed", || server.count("PUT", "/ac/") > 1);
        assert_eq!(entry.read(mount).unwrap(), ours.hex);
        server.heal();
        sandbox.run(&["push"]).ok();
        assert_eq!(server.value(&entry.url_path()), Some(entry.encode(&ours)));
    }
}

#[test]
fn a_miss_and_a_removal_are_remembered_for_a_while() {
    for entry in [REF, ACTION] {
        let (Host { mount, failpoints, server, .. }, value) = (&host(), Blob::of("value"));
        assert_eq!(entry.read(mount), None);
        entry.offer(server, &value);
        assert_eq!(entry.read(mount), None);
        failpoints.set_clock_ahead(Duration::from_secs(6));
        assert_eq!(entry.read(mount).unwrap(), value.hex);
        fs::remove_file(entry.path(mount)).unwrap();
        assert_eq!(entry.read(mount), None);
        failpoints.set_clock_ahead(Duration::from_secs(12));
        assert_eq!(entry.read(mount).unwrap(), value.hex);
    }
}

#[test]
fn an_outage_is_a_miss_for_bazel_and_an_error_for_a_ref() {
    let trickle = Fault::Trickle(Duration::from_secs(1));
    for fault in [Fault::Status(503), Fault::Hold(Default::default()), trickle] {
        let (Host { mount, sandbox, server, .. }, result) = (&host(), Blob::of("result"));
        ACTION.offer(server, &Blob::seeded(1, 1000));
        server.fail("", "", fault);
        assert_eq!(ACTION.read(mount), None);
        ACTION.write(sandbox, mount, &result);
        assert_eq!(ACTION.read(mount).unwrap(), result.hex);
        REF.write(sandbox, mount, &result);
        assert_eq!(REF.read(mount).unwrap(), result.hex);
    }
    let Host { mount, sandbox, server, .. } = &host();
    server.fail("", "", Fault::Status(503));
    assert_eq!(errno(fs::read_link(REF.path(mount))), libc::EIO);
    sandbox.run(&["ref", "get", "name"]).exits(2);
}

#[test]
fn what_is_no_ref_is_an_error_until_the_ref_is_set_again() {
    let (Host { mount, sandbox, server, .. }, value) = (&host(), Blob::of("value"));
    let other_result = super::entries::result_naming("out", &value);
    for bytes in [Vec::new(), b"<html>".to_vec(), other_result, vec![0; 1 << 20]] {
        server.insert(&REF.url_path(), bytes);
        sandbox.run(&["ref", "get", "name"]).exits(2);
    }
    REF.write(sandbox, mount, &value);
    sandbox.run(&["push"]).ok();
    assert_eq!(server.value(&REF.url_path()), Some(REF.encode(&value)));
}

#[test]
fn a_ref_whose_target_is_nowhere_is_absent() {
    let (Host { mount, sandbox, server, .. }, value) = (&host(), Blob::of("value"));
    server.insert(&REF.url_path(), REF.encode(&value));
    assert_eq!(REF.read(mount), None);
    sandbox.run(&["ref", "get", "name"]).exits(1);
    assert_eq!(sandbox.run(&["ref", "ls"]).ok().stdout, "");
    sandbox.run(&["ref", "rm", "name", "--local"]).exits(1);
}

#[test]
#[ignore = "needs root, to be two other users"]
fn a_ref_whose_target_is_nowhere_is_free_for_another_user() {
    use std::os::unix::process::CommandExt;
    let (sandbox, server) = (Sandbox::begin(), HttpCache::start());
    let [old, new] = ["old", "new"].map(Blob::of);
    sandbox.configure("remote", &server.url());
    sandbox.configure("upload", "false");
    let mount = sandbox.mount(&["--allow-other"]);
    let binary = sandbox.path("digestfs");
    fs::copy(crate::support::BINARY, &binary).unwrap();
    let set = |uid, value: &Blob| {
        let mut command = sandbox.with_store(&mount.root).program(&binary);
        sandbox.spawn(command.args(["ref", "set", "name", &value.hex]).uid(uid)).wait()
    };
    sandbox.put(&old);
    sandbox.put(&new);
    set(1001, &old).ok();
    set(1002, &new).says("belongs to uid 1001");
    sandbox.run(&["rm", &old.hex]).ok();
    set(1002, &new).ok();
}

#[test]
fn a_damaged_result_is_loaded_again() {
    let (Host { mount, sandbox, server, .. }, result) = (&host(), Blob::of("result"));
    ACTION.offer(server, &result);
    assert_eq!(ACTION.read(mount).unwrap(), result.hex);
    sandbox.damage(&result.hex);
    assert_eq!(ACTION.read(&sandbox.mount(&["--bazel"])).unwrap(), result.hex);
    assert_eq!(sandbox.events_of("quarantined").len(), 1);
}

#[test]
fn an_entry_that_loses_its_result_before_its_upload_fails_the_push() {
    let (Host { mount, sandbox, failpoints, .. }, result) = (&host(), Blob::of("result"));
    failpoints.set_background(false);
    ACTION.write(sandbox, mount, &result);
    sandbox.damage(&result.hex);
    assert_eq!(ACTION.read(&sandbox.mount(&["--bazel"])), None);
    assert_eq!(sandbox.events_of("upload-failed").len(), 1);
    sandbox.run(&["push"]).exits(2);
}
