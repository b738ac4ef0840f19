//! The work that is swept: publishing, fetching, evicting, pinning and repairing.

use std::fs;

use super::sweep::{Scenario, Work, keep_to_one_core};
use crate::servers::HttpCache;
use crate::support::{Blob, KIB, Sandbox};

fn subject() -> Blob {
    Blob::seeded(1, 100 * KIB)
}

fn is_whole(sandbox: &Sandbox) -> bool {
    fs::read(sandbox.object_file(&subject().hex)).is_ok_and(|bytes| bytes == subject().bytes)
}

fn storing<'a>(prepare: &'a dyn Fn(&Sandbox), work: Work<'a>) -> Scenario<'a> {
    Scenario { prepare, work, is_done: &is_whole, starts_damaged: false }
}

fn remote_with_subject() -> HttpCache {
    let remote = HttpCache::start();
    remote.insert(&format!("/cas/{}", subject().hex), subject().bytes);
    remote
}

/// Leaves room for the subject only if the victim is evicted.
fn crowd(sandbox: &Sandbox) {
    sandbox.put(&victim());
    sandbox.configure("max-size", "300K");
}

fn victim() -> Blob {
    Blob::seeded(2, 200 * KIB)
}

#[test]
fn publishing_with_put_and_queueing_the_upload() {
    let remote = HttpCache::start();
    let prepare = |sandbox: &Sandbox| {
        sandbox.write("file", subject().bytes);
        sandbox.configure("remote", &remote.url());
    };
    let is_done = |sandbox: &Sandbox| is_whole(sandbox) && sandbox.status()["upload_queue"] == 1;
    let put = Work::Command(&["put", "--no-wait", "file"], &[0]);
    Scenario { is_done: &is_done, ..storing(&prepare, put) }.sweep();
}

#[test]
fn a_put_that_meets_a_full_disk_does_not_evict_its_own_files() {
    let (sandbox, blobs) = (Sandbox::begin(), [subject(), victim()]);
    sandbox.write("first", &blobs[0].bytes);
    sandbox.write("second", &blobs[1].bytes);
    let put = |store: &str, fault: Option<usize>| {
        let (host, failpoints) = sandbox.with_store(store).steered();
        host.configure("sync", "false");
        match fault {
            Some(nth) => failpoints.fail_disk(nth, libc::ENOSPC, "once"),
            None => failpoints.watch_disk(),
        }
        let code = host.run(&["put", "first", "second"]).code;
        assert!(code == 2 || blobs.iter().all(|blob| host.stores(blob)));
        failpoints.disk_log()
    };
    let is_last_rename = |line: &String| line.starts_with("rename") && line.contains(&blobs[1].hex);
    let index = put("rehearsal", None).iter().position(is_last_rename).unwrap();
    assert!(is_last_rename(&put("full", Some(index + 1))[index]));
}

#[test]
fn publishing_by_close() {
    storing(&|_| {}, Work::Mounted(&|mount| mount.publish(&subject()))).sweep();
}

#[test]
fn publishing_by_rename_for_a_writer_that_ignores_close() {
    let work = Work::Mounted(&|mount| {
        fs::write(mount.path("staging/file"), subject().bytes)?;
        fs::rename(mount.path("staging/file"), mount.object(&subject()))
    });
    storing(&|_| {}, work).sweep();
}

#[test]
fn fetching_by_command() {
    let remote = remote_with_subject();
    let prepare = |sandbox: &Sandbox| sandbox.configure("remote", &remote.url());
    storing(&prepare, Work::Command(&["fetch", &subject().hex], &[0])).sweep();
}

#[test]
fn fetching_by_reading() {
    let remote = remote_with_subject();
    let work = Work::Mounted(&|mount| {
        assert!(fs::read(mount.object(&subject()))? == subject().bytes, "wrong bytes");
        Ok(())
    });
    storing(&|sandbox| sandbox.configure("remote", &remote.url()), work).sweep();
}

#[test]
fn evicting_with_gc() {
    let work = Work::Command(&["gc", "--max-size", "100K"], &[0]);
    let is_done = |sandbox: &Sandbox| !sandbox.stores(&victim());
    Scenario { is_done: &is_done, ..storing(&crowd, work) }.sweep();
}

#[test]
fn evicting_for_a_writer() {
    let is_done = |sandbox: &Sandbox| is_whole(sandbox) && !sandbox.stores(&victim());
    let work = Work::Mounted(&|mount| mount.publish(&subject()));
    Scenario { is_done: &is_done, ..storing(&crowd, work) }.sweep();
}

#[test]
fn pinning() {
    let hex = subject().hex;
    let is_done = |sandbox: &Sandbox| {
        let status = sandbox.status();
        status["pins"].as_array().unwrap().iter().any(|pin| pin["id"] == hex) && is_whole(sandbox)
    };
    let (prepare, arguments) = (|sandbox: &Sandbox| sandbox.put(&subject()), ["pin", "new", &hex]);
    Scenario { is_done: &is_done, ..storing(&prepare, Work::Command(&arguments, &[0])) }.sweep();
}

fn store_damaged(sandbox: &Sandbox) {
    sandbox.put(&subject());
    sandbox.damage(&subject().hex);
}

#[test]
fn repairing_by_publishing_again() {
    let work = Work::Mounted(&|mount| mount.publish(&subject()));
    Scenario { starts_damaged: true, ..storing(&store_damaged, work) }.sweep();
}

#[test]
fn repairing_with_verify() {
    keep_to_one_core();
    Scenario {
        prepare: &store_damaged,
        work: Work::Command(&["verify", "--repair"], &[0, 1]),
        is_done: &|sandbox| !sandbox.stores(&subject()),
        starts_damaged: true,
    }
    .sweep();
}

#[test]
fn one_failed_read_does_not_condemn_a_sound_object() {
    keep_to_one_core();
    let test = Sandbox::begin();
    let (sandbox, failpoints) = test.steered();
    sandbox.write("file", subject().bytes);
    sandbox.run(&["put", "--pin", "name", "file"]).ok();
    for arguments in [["verify", "--repair"], ["put", "file"]] {
        failpoints.watch_disk();
        sandbox.run(&arguments).ok();
        let log = failpoints.disk_log();
        let looks = (1..=log.len()).filter(|nth| log[nth - 1].contains(&subject().hex));
        for nth in looks {
            failpoints.fail_disk(nth, libc::EIO, "once");
            sandbox.run(&arguments);
            failpoints.heal_disk();
            assert_eq!(sandbox.status()["quarantined"], 0, "{arguments:?}: {}", log[nth - 1]);
        }
    }
}
