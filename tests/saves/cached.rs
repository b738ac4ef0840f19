//! `cached`.

use std::fs;

use serde_json::json;

use crate::servers::{Fault, HttpCache};
use crate::support::{Blob, MIB, Outcome, Sandbox, eventually};

const INSTALL: &str = "sh -ec 'echo ran; mkdir -p deps; cat lock >> deps/file'";

/// Runs in a new checkout. Gives the outcome and what `deps/file` has afterwards.
fn job(host: &Sandbox, lock: &str, arguments: &str) -> (Outcome, String) {
    let checkout = host.fresh_path("job");
    host.write(checkout.join("lock"), lock);
    let outcome = host.shell(&format!(
        "cd {checkout:?}; exec digestfs cached npm- $PWD/deps --key-from lock {arguments}"
    ));
    (outcome, fs::read_to_string(checkout.join("deps/file")).unwrap_or_default())
}

#[test]
fn the_command_runs_once_for_each_lockfile_and_command() {
    let test = Sandbox::begin();
    let run = |lock, more: &str| {
        let (outcome, file) = job(&test, lock, &format!("{more} -- {INSTALL}"));
        (outcome.ok().stdout, file)
    };
    assert_eq!(run("a", ""), ("ran\n".into(), "a".into()));
    assert_eq!(run("a", ""), ("".into(), "a".into()));
    assert_eq!(run("b", ""), ("ran\n".into(), "b".into()));
    assert_eq!(run("c", "--fallback npm-"), ("ran\n".into(), "bc".into()));
    assert_eq!(run("c", ""), ("".into(), "bc".into()));
    assert_eq!(job(&test, "a", "-- echo other").0.ok().stdout, "other\n");
    let report = job(&test, "a", &format!("--json -- {INSTALL}")).0.ok().json();
    assert_eq!((&report["ran"], &report["restored"]["exact"]), (&json!(false), &json!(true)));
}

#[test]
fn it_exits_as_the_command_does_and_saves_no_failure() {
    let test = Sandbox::begin();
    test.put(&Blob::of("makes the store"));
    job(&test, "a", "-- sh -c 'mkdir deps; exit 7'").0.exits(7);
    job(&test, "a", "-- sh -c 'mkdir deps; kill -9 $$'").0.exits(137);
    job(&test, "a", "-- no-such-command").0.exits(127);
    assert_eq!(test.run(&["key", "ls"]).ok().stdout, "");
}

#[test]
fn a_cache_that_is_full_or_out_of_reach_is_only_a_warning() {
    let (test, server) = (Sandbox::begin(), HttpCache::start());
    test.configure("max-size", "1M");
    test.write("large", Blob::seeded(1, 3 * MIB).bytes);
    job(&test, "a", "-- sh -ec 'mkdir deps; cp ../large deps'").0.ok().says("cannot save");

    test.write("not-a-store/file", "");
    let (outcome, file) = job(&test.with_store("not-a-store"), "a", &format!("-- {INSTALL}"));
    assert_eq!((outcome.ok().says("is not a store").stdout, file), ("ran\n".into(), "a".into()));

    test.configure("remote", &server.url());
    server.fail("", "", Fault::Status(403));
    job(&test, "a", &format!("-- {INSTALL}")).0.ok().says("cannot restore").says("stays queued");
}

#[test]
fn a_signal_still_ends_it_once_the_command_has() {
    let test = Sandbox::begin();
    let (host, failpoints) = test.steered();
    test.write("deps/file", "x");
    let saving = failpoints.pause("member-opened");
    let mut cached = host.start(&["cached", "key", "deps", "--", "true"]);
    saving.wait_until_reached();
    cached.signal(rustix::process::Signal::TERM);
    eventually("it ends", || !cached.is_running());
    cached.wait().exits(-libc::SIGTERM);
}
