//! A remote that expires what is 30 days old breaks nothing that is new or pinned.

use std::fs;
use std::time::Duration;

use super::join;
use crate::servers::{Azurite, Minio};
use crate::support::{Blob, MIB, Sandbox, eventually};

const DAY: Duration = Duration::from_secs(24 * 3600);

fn directory_remote(test: &Sandbox) -> String {
    fs::create_dir(test.path("remote")).unwrap();
    (0..4).for_each(|seed| {
        drop(test.write(format!("tree/{seed}"), Blob::seeded(seed, 2 * MIB).bytes))
    });
    format!("file://{}", test.path("remote").display())
}

/// Makes all that the remote has older, and applies the rule.
fn pass(test: &Sandbox, days: u32) {
    test.shell(&format!("find remote -type f -exec touch -r {{}} -d '-{days} days' {{}} ';'; find remote -type f -mtime +29 -delete")).ok();
}

#[test]
fn a_new_tree_outlasts_the_old_one_that_it_shares_files_with() {
    let test = Sandbox::begin();
    let remote = directory_remote(&test);
    join(&test, &remote).run(&["put", "--loose", "tree"]).ok();
    pass(&test, 29);
    test.write("tree/new", "new");
    join(&test, &remote).run(&["put", "--loose", "--ref", "new", "tree"]).ok();
    pass(&test, 27);
    join(&test, &remote).run(&["has", &Blob::seeded(0, 2 * MIB).hex]).ok();
    join(&test, &remote).shell("digestfs get refs/new copy; diff -r tree copy").ok();
}

#[test]
fn what_is_pinned_lasts_for_good_with_its_refs_and_nothing_else_does() {
    let test = Sandbox::begin();
    let (remote, host) = (directory_remote(&test), test.with_store("host"));
    let last_look = host.store.join("run/renewed");
    host.shell("echo private | digestfs put --pin private -").ok();
    host.configure("remote", &remote);
    host.shell("digestfs put --pin tools --ref tools tree; echo file | digestfs put --pin file --ref file -; echo other | digestfs put --ref other -").ok();
    let is_renewed = || test.shell("find remote/ac -type f -mtime -1 | wc -l").ok().stdout == "3\n";
    for (week, renewer) in (1..=6).zip(["push", "gc", "serve"].into_iter().cycle()) {
        pass(&test, 8);
        // The remote's files are aged by hand, so the note of the last look has to be as well.
        fs::write(&last_look, format!("{{\"secs_since_epoch\":{week},\"nanos_since_epoch\":0}}"))
            .unwrap();
        match renewer {
            "serve" => {
                (
                    host.serve(&[]),
                    eventually("it is renewed", || fs::metadata(&last_look).unwrap().len() > 50),
                )
                    .1
            }
            command => drop(host.run(&[command]).ok()),
        }
        assert!(is_renewed(), "by {renewer}");
    }
    let cold = join(&test, &remote);
    cold.shell("digestfs get refs/tools copy; diff -r tree copy; digestfs get refs/file").ok();
    cold.run(&["has", "refs/other", &Blob::of("private\n").hex]).exits(1);
    assert!(!test.shell("find remote").ok().stdout.contains(&Blob::of("private\n").hex));
}

/// The second host has none of the bytes, so only the server can have copied them.
fn renews_by_a_copy(test: &Sandbox, remote: &str) {
    let (sandbox, clock) = test.steered();
    let (writer, other) = (join(&sandbox, remote), join(&sandbox, remote));
    test.write("file", "old");
    writer.run(&["put", "file"]).ok();
    clock.set_clock_ahead(3 * DAY);
    let outcome = other
        .with_variable("DIGESTFS_LOG", "digestfs=debug")
        .run(&["ref", "set", "name", &Blob::of("old").hex])
        .ok();
    assert!(outcome.stderr.contains("has renewed"), "{}", outcome.stderr);
    assert_eq!(join(&sandbox, remote).run(&["get", "refs/name"]).ok().stdout, "old");
}

#[test]
#[ignore = "needs minio"]
fn s3_renews_by_a_copy() {
    let (test, minio) = (Sandbox::begin(), Minio::start());
    let test = minio
        .environment()
        .iter()
        .fold(test.clone(), |host, (name, value)| host.with_variable(name, value));
    renews_by_a_copy(&test, &format!("s3://{}/ci", Minio::BUCKET));
}

#[test]
#[ignore = "needs Azurite"]
fn azure_renews_by_a_copy() {
    let (test, azurite) = (Sandbox::begin(), Azurite::start());
    let test = test.with_variable("AZURE_STORAGE_CONNECTION_STRING", azurite.connection_string());
    renews_by_a_copy(&test, &format!("az://{}/ci", Azurite::CONTAINER));
}

#[test]
fn a_new_ref_renews_a_target_that_is_not_here() {
    let test = Sandbox::begin();
    let remote = directory_remote(&test);
    let ids = join(&test, &remote).run(&["put", "tree", "tree/0"]).ok().stdout;
    pass(&test, 29);
    for (id, name) in ids.split_whitespace().step_by(2).zip(["tree", "file"]) {
        join(&test, &remote).run(&["ref", "set", name, id]).ok();
    }
    pass(&test, 27);
    join(&test, &remote)
        .shell(
            "digestfs get refs/tree copy; diff -r tree copy; digestfs get refs/file | cmp tree/0",
        )
        .ok();
}

#[test]
fn a_pin_behind_a_server_and_a_removal_outlast_the_rule() {
    let test = Sandbox::begin();
    let (remote, (sandbox, clock)) = (directory_remote(&test), test.steered());
    let (middle, stale) = (join(&sandbox, &remote), join(&sandbox, &remote));
    let server = middle.serve(&[]);
    let host = sandbox.with_store("behind").with_remote(&server, &middle.token(&[]));
    super::save(&stale, "key", "bad").ok();
    host.shell("digestfs put --pin tools --ref tools tree; digestfs key rm key").ok();
    middle.run(&["push"]).ok();
    server.stop();
    let server = middle.serve(&[]);
    let host = host.with_remote(&server, &middle.token(&[]));
    pass(&test, 20);
    clock.set_clock_ahead(DAY + DAY / 2);
    host.run(&["push"]).ok();
    middle.run(&["push"]).ok();
    pass(&test, 20);
    join(&test, &remote).shell("digestfs get refs/tools copy; diff -r tree copy").ok();
    assert_eq!(super::restored(&stale, "key"), "");
}
