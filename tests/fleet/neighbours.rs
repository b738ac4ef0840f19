//! What one user sets up harms no other, and refs cost no more as they grow in number.

use std::fs;
use std::os::unix::fs::symlink;
use std::time::Duration;

use super::hosts::{begin, join, offer};
use crate::servers::Fault;
use crate::support::{Blob, Sandbox, eventually};

/// A `Directory` message whose one entry is the directory `below`.
fn above(below: &Blob) -> Blob {
    let field = |number: u8, body: &[u8]| [&[number << 3 | 2, body.len() as u8], body].concat();
    let size = if below.bytes.is_empty() { vec![] } else { vec![2 << 3, below.bytes.len() as u8] };
    let digest = [field(1, below.hex.as_bytes()), size].concat();
    Blob::of(field(2, &[field(1, b"d"), field(2, &digest)].concat()))
}

#[test]
fn a_ref_to_a_tree_that_grows_too_deep_is_dropped() {
    let (host, server) = begin();
    let levels = std::iter::successors(Some(Blob::of("")), |below| Some(above(below)));
    let levels = Vec::from_iter(levels.skip(1).take(4000));
    host.put(&levels[3999]);
    host.run(&["ref", "set", "--no-wait", "deep", &format!("trees/{}", levels[3999].hex)]).ok();
    levels.iter().for_each(|level| drop(host.write(host.object_file(&level.hex), &level.bytes)));
    host.run(&["push"]).exits(2).says("lost 2 upload");
    assert!(host.events_of("upload-failed")[0]["reason"].as_str().unwrap().contains("256 levels"));
    assert_eq!(server.count("PUT", "/ac/"), 0);
    host.run(&["push"]).ok();
}

#[test]
fn no_symlink_in_a_directory_remote_is_followed() {
    let (sandbox, blob) = (Sandbox::begin(), Blob::of("bytes"));
    for planted in ["tmp", "cas", &format!("cas/{}", &blob.hex[..2])] {
        let (remote, elsewhere) = (sandbox.fresh_path("remote"), sandbox.fresh_path("elsewhere"));
        fs::create_dir_all(remote.join(planted).parent().unwrap()).unwrap();
        fs::create_dir(&elsewhere).unwrap();
        symlink(&elsewhere, remote.join(planted)).unwrap();
        let host = join(&sandbox, &format!("file://{}", remote.display()));
        host.put(&blob);
        host.run(&["push"]).exits(2);
        assert_eq!(fs::read_dir(elsewhere).unwrap().count(), 0);
    }
}

#[test]
#[ignore = "needs root"]
fn root_lends_another_users_remote_no_credentials_and_no_rights() {
    let (host, server) = begin();
    host.put(&Blob::of("bytes"));
    host.shell("chown -R 4001 store; mkdir -m 775 roots theirs; chown 4001 theirs").ok();
    server.fail("", "", Fault::Status(401));
    let pushed = host.with_variable("DIGESTFS_TOKEN", "secret").run(&["push"]);
    assert!(server.requests().iter().all(|request| request.header("authorization").is_none()));
    pushed.exits(2).says("401").says("run it as uid 4001");

    host.configure("remote", &format!("file://{}", host.path("roots").display()));
    host.run(&["push"]).exits(2).says("run it as uid 4001");
    assert_eq!(fs::read_dir(host.path("roots")).unwrap().count(), 0);
    host.configure("remote", &format!("file://{}", host.path("theirs").display()));
    host.run(&["push"]).ok();
    assert_eq!(host.shell("find theirs ! -uid 4001").ok().stdout, "");
}

#[test]
fn refs_are_listed_without_the_remote() {
    let (host, server) = begin();
    host.configure("upload", "false");
    host.run(&["ref", "set", "far", &offer(&server, 1, 10).hex]).ok();
    let (_mount, asked) = (host.mount_at("m", &[]), server.count("", ""));
    server.fail("", "", Fault::Status(503));
    assert_eq!(host.shell("ls m/refs").ok().stdout, "far\n");
    assert!(host.run(&["ref", "ls"]).ok().stdout.ends_with("  far\n"));
    assert_eq!(server.count("", ""), asked);
}

#[test]
fn a_ref_goes_up_without_a_listing_unless_its_entry_is_empty() {
    let ((host, server), blob) = (begin(), Blob::of("value"));
    let (steered, failpoints) = host.steered();
    // The first of a day looks for what to renew.
    host.run(&["push"]).ok();
    host.run_with_input(&["put", "--no-wait", "--ref", "name", "-"], &blob.bytes).ok();
    failpoints.watch_disk();
    steered.run(&["push"]).ok();
    assert!(!failpoints.disk_log().contains(&format!("list {:?}", host.store.join("refs"))));

    host.run(&["ref", "set", "--no-wait", "name", &blob.hex]).ok();
    host.shell("truncate -s 0 store/uploads/ref-*").ok();
    host.run(&["push"]).ok();
    assert_eq!(server.count("PUT", "/ac/"), 2);
}

#[test]
fn a_survey_stands_until_a_member_is_gone() {
    let (test, member) = (Sandbox::begin(), Blob::of("member"));
    let (host, failpoints) = test.steered();
    host.write("tree/file", &member.bytes);
    host.run(&["put", "--ref", "name", "tree"]).ok();
    failpoints.set_background(false);
    let mount = host.mount(&[]);
    let listed = || fs::read_dir(mount.path("refs")).unwrap().count();
    assert_eq!(listed(), 1);
    // Past the time for which a survey is trusted unseen, which no failpoint moves.
    std::thread::sleep(Duration::from_millis(1200));
    failpoints.watch_disk();
    assert_eq!(listed(), 1);
    assert!(!failpoints.disk_log().iter().any(|line| line.contains(&member.hex)));
    failpoints.heal_disk();
    fs::remove_file(host.object_file(&member.hex)).unwrap();
    eventually("the ref is absent", || listed() == 0);
}

#[test]
fn a_repair_leaves_a_sound_object_that_it_cannot_open_just_now() {
    let (test, blob) = (Sandbox::begin(), Blob::of("sound"));
    test.put(&blob);
    // A lease, as a stopped remover would have, fails every open with EAGAIN.
    let file = fs::File::open(test.object_file(&blob.hex)).unwrap();
    let fd = std::os::fd::AsRawFd::as_raw_fd(&file);
    const F_SETSIG: libc::c_int = 10;
    // SAFETY: both commands take integers, and the file is open.
    let leased = unsafe {
        [libc::fcntl(fd, F_SETSIG, libc::SIGURG), libc::fcntl(fd, libc::F_SETLEASE, libc::F_WRLCK)]
    };
    assert_eq!(leased, [0, 0]);
    test.run(&["verify", "--repair"]).exits(8);
    assert!(test.stores(&blob));
}

#[test]
fn a_message_that_went_up_as_a_file_does_not_vouch_for_its_members() {
    let (host, server) = begin();
    let inner = above(&Blob::of(""));
    let (root, _mount) = (above(&inner), host.mount(&[]));
    host.write(host.object_file(&inner.hex), &inner.bytes);
    host.put(&root);
    eventually("the file is up", || host.status()["upload_queue"] == 0);
    host.run(&["ref", "set", "name", &format!("trees/{}", root.hex)]).ok();
    eventually("the ref goes up", || host.status()["upload_queue"] == 0);
    let other = super::hosts::join(&host, &server.url());
    other.run(&["fetch", "refs/name"]).ok();
    assert!(other.stores(&inner));
}
