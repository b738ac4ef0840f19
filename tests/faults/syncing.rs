//! The order of syncs, and that a failed one is never reported as success.

use std::fs::{self, File};
use std::io::Write;

use crate::support::{Blob, Failpoints, KIB, Sandbox, close, errno};

const ERRORS: [i32; 2] = [libc::EIO, libc::ENOSPC];

/// Checks that a staged file was synced, then renamed to `path`, and that each directory from there
/// up to the store's root was synced after that.
#[track_caller]
fn check_order(sandbox: &Sandbox, failpoints: &Failpoints, path: &str) {
    let (log, path) = (failpoints.disk_log(), sandbox.store.join(path));
    let rename = log.iter().position(|line| *line == format!("rename to {path:?}"));
    let (before, after) = log.split_at(rename.unwrap_or_else(|| panic!("no rename in {log:#?}")));
    let write = before.iter().rposition(|line| line.starts_with("write ")).unwrap();
    let sync = before[write].replacen("write", "sync", 1);
    assert!(before[write..].contains(&sync), "the file is not synced first: {log:#?}");
    for directory in path.ancestors().skip(1).take_while(|above| above.starts_with(&sandbox.store))
    {
        assert!(after.contains(&format!("sync {directory:?}")), "{directory:?}: {log:#?}");
    }
}

fn place_of(blob: &Blob) -> String {
    format!("cas/{}/{}", &blob.hex[..2], blob.hex)
}

#[test]
fn the_file_is_synced_before_the_rename_and_the_directory_after() {
    let test = Sandbox::begin();
    let (sandbox, failpoints) = test.steered();
    failpoints.set_background(false);
    let (mount, blobs) = (sandbox.mount(&[]), [1, 2, 3].map(|seed| Blob::seeded(seed, KIB)));
    let step = |path: &str, work: &dyn Fn()| {
        failpoints.watch_disk();
        work();
        check_order(&sandbox, &failpoints, path);
    };
    step(&place_of(&blobs[0]), &|| sandbox.put(&blobs[0]));
    step(&place_of(&blobs[1]), &|| mount.publish(&blobs[1]).unwrap());
    step(&place_of(&blobs[2]), &|| {
        fs::write(mount.path("staging/file"), &blobs[2].bytes).unwrap();
        fs::rename(mount.path("staging/file"), mount.object(&blobs[2])).unwrap();
    });
    step("pins/name", &|| drop(sandbox.run(&["pin", "name", &blobs[0].hex]).ok()));
    step(&format!("refs/{}", Blob::of("digestfs ref\0name").hex), &|| {
        drop(sandbox.run(&["ref", "set", "name", &blobs[0].hex]).ok())
    });
}

#[test]
fn a_pin_syncs_the_name_of_what_it_fetched() {
    let test = Sandbox::begin();
    let ((sandbox, failpoints), blob) = (test.steered(), Blob::seeded(1, KIB));
    sandbox.write(format!("remote/{}", place_of(&blob)), &blob.bytes);
    sandbox.configure("remote", &format!("file://{}", sandbox.path("remote").display()));
    failpoints.watch_disk();
    sandbox.run(&["pin", "name", &blob.hex]).ok();
    check_order(&sandbox, &failpoints, &place_of(&blob));
}

/// Calls `attempt` on a fresh store for each sync that it makes and each error, with a function that
/// arms the fault. A rehearsal, in which nothing fails, finds the syncs.
fn with_each_sync_failing(attempt: impl Fn(&Sandbox, &dyn Fn(), Option<i32>)) {
    let test = Sandbox::begin();
    let run = |nth, error: Option<i32>| {
        let (sandbox, failpoints) = test.with_store(test.fresh_path("store")).steered();
        failpoints.set_background(false);
        // With something to evict, which must not pass for a cure for ENOSPC.
        sandbox.put(&Blob::of("evictable"));
        attempt(&sandbox, &|| failpoints.fail_disk(nth, error.unwrap_or(0), "once"), error);
        failpoints.heal_disk();
        sandbox.run(&["verify"]).ok();
        failpoints.disk_log()
    };
    let log = run(0, None);
    let syncs = Vec::from_iter((1..=log.len()).filter(|nth| log[nth - 1].starts_with("sync")));
    assert!(!syncs.is_empty());
    for (&nth, error) in syncs.iter().flat_map(|nth| ERRORS.map(|error| (nth, error))) {
        assert!(run(nth, Some(error))[nth - 1].starts_with("sync"), "the fault missed its sync");
    }
}

fn command_reports_each_failed_sync(setup: &str, arguments: &[&str]) {
    with_each_sync_failing(|sandbox, arm, error| {
        sandbox.shell(setup).ok();
        arm();
        let outcome = sandbox.run(arguments);
        match error {
            None => drop(outcome.ok()),
            Some(_) => assert_eq!(outcome.exits(2).says("sync").stdout, ""),
        }
    });
}

#[test]
fn put_reports_a_failed_sync() {
    command_reports_each_failed_sync("echo new > file", &["put", "--pin", "name", "file"]);
}

#[test]
fn put_reports_a_failed_sync_of_a_copy_that_was_there() {
    command_reports_each_failed_sync("echo old > file; digestfs put file", &["put", "file"]);
}

#[test]
fn put_reports_a_failed_sync_of_many_files() {
    let setup = "mkdir -p tree; for n in $(seq 20); do echo $n > tree/$n; done";
    command_reports_each_failed_sync(setup, &["put", "tree"]);
}

#[test]
fn no_later_verdict_hides_a_failed_sync() {
    let blob = Blob::seeded(1, KIB);
    with_each_sync_failing(|sandbox, arm, error| {
        let mount = sandbox.mount(&[]);
        let mut file = File::create(mount.object(&blob)).unwrap();
        file.write_all(&blob.bytes).unwrap();
        arm();
        assert_eq!(file.sync_all().err().and_then(|error| error.raw_os_error()), error);
        if error.is_some() {
            assert_eq!(errno(file.sync_all()), libc::EIO);
            assert_eq!(errno(file.sync_data()), libc::EIO);
            assert_eq!(errno(close(file)), libc::EIO);
            mount.publish(&blob).unwrap();
        }
        assert!(mount.serves(&blob));
    });
}

#[test]
fn a_rename_reports_a_failed_sync_that_close_has_reported() {
    let blob = Blob::seeded(1, KIB);
    with_each_sync_failing(|sandbox, arm, error| {
        let mount = sandbox.mount(&[]);
        let mut file = File::create(mount.path("staging/file")).unwrap();
        file.write_all(&blob.bytes).unwrap();
        arm();
        // A duplicate's close gives the verdict, and no release runs beside the rename.
        let _ignored = close(file.try_clone().unwrap());
        for _ in 0..if error.is_some() { 2 } else { 1 } {
            let renamed = fs::rename(mount.path("staging/file"), mount.object(&blob));
            assert_eq!(renamed.is_err(), error.is_some());
        }
    });
}
