//! With no daemon and no further settings, nothing that was put is lost.

use super::hosts::*;
use crate::servers::Fault;
use crate::support::{Blob, KIB, MIB, eventually};

#[test]
fn put_and_ref_set_upload_unless_told_not_to_wait() {
    let (host, server) = begin();
    let (blob, later) = (Blob::of("app"), Blob::of("later"));
    host.run_with_input(&["put", "--no-wait", "-"], &later.bytes).ok();
    host.run_with_input(&["put", "-"], &blob.bytes).ok();
    host.run(&["put", "--ref", "tool", sample_tree(&host).to_str().unwrap()]).ok();
    host.run(&["ref", "set", "app", &blob.hex]).ok();
    assert!(has(&server, &blob) && !has(&server, &later));

    let other = join(&host, &server.url());
    assert_eq!(other.run(&["get", "refs/tool/a/inner"]).ok().stdout, "inner\n");
    assert_eq!(other.run(&["get", "refs/app"]).ok().stdout, "app");
}

#[test]
fn in_an_outage_a_put_that_succeeds_is_kept_and_the_rest_are_refused() {
    let (host, server) = begin();
    host.configure("max-size", "8M");
    server.fail("", "", Fault::Status(403));
    let blobs = [0, 1, 2, 3].map(|seed| Blob::seeded(seed, 3 * MIB));
    let put = |blob: &Blob| host.run_with_input(&["put", "-"], &blob.bytes);
    blobs[..2].iter().for_each(|blob| drop(put(blob).ok().says("stays queued")));
    blobs[2..].iter().for_each(|blob| drop(put(blob).exits(2).says("wait for upload")));
    host.run(&["gc", "--max-size", "1M"]).exits_within(0..=1);

    server.heal();
    host.run(&["push"]).ok();
    blobs[2..].iter().for_each(|blob| drop(put(blob).ok()));
    assert!(blobs.iter().all(|blob| has(&server, blob)));
}

#[test]
fn a_size_that_the_tree_gives_bounds_the_download() {
    for is_announced in [true, false] {
        let (host, server) = begin();
        let tree = offer_loose_tree(&host, &server, &sample_tree(&host));
        let (member, resident) = (&sample_files()[0], Blob::seeded(1, 4 * MIB));
        host.configure("max-size", "20M");
        host.run_with_input(&["put", "-"], &resident.bytes).ok();
        server.insert(&key(&member.hex), vec![1; 18 * MIB]);
        if !is_announced {
            server.fail("GET", &member.hex, Fault::NoLength);
        }
        assert_ne!(host.run(&["get", &format!("{tree}/top")]).code, 0);
        assert_ne!(host.run(&["fetch", &tree]).code, 0);
        assert!(host.stores(&resident));
    }
}

#[test]
fn push_all_sends_a_file_that_looks_like_a_directory() {
    let (host, server) = begin();
    let elsewhere = host.with_store("elsewhere");
    let tree = elsewhere.put_tree(sample_tree(&host));
    let lookalike = Blob::of(elsewhere.run(&["get", tree.trim_start_matches("trees/")]).ok().bytes);
    host.configure("remote", "none");
    host.put(&lookalike);
    host.configure("remote", &server.url());
    host.run(&["push", "--all"]).ok();
    assert!(has(&server, &lookalike));
}

#[test]
fn a_cancelled_put_through_a_mount_gives_its_room_back() {
    use std::io::Write;
    let (host, _server) = begin();
    let mount = host.mount(&[]);
    let mut command = host.with_store(&mount.root).command(&["put", "-"]);
    let mut put = host.spawn(command.stdin(std::process::Stdio::piped()));
    put.child.stdin.as_mut().unwrap().write_all(&vec![1; 4096 * KIB]).unwrap();
    eventually("it takes room", || host.status()["staged_bytes"].as_u64() > Some(MIB as u64));
    put.signal(rustix::process::Signal::KILL);
    eventually("the room is free", || host.status()["staged_bytes"] == 0);
}

#[test]
fn no_store_is_made_in_the_mount_point_of_a_mount_that_is_down() {
    let (host, _server) = begin();
    let mount = host.mount(&[]);
    let through = host.with_store(&mount.root);
    mount.unmount();
    host.write("out/a", "x");
    through.run(&["save", "k", "out"]).exits(2).says("mount is down");
    assert_eq!(std::fs::read_dir(&through.store).unwrap().count(), 0);

    host.with_store("other").put(&Blob::of("x"));
    host.run(&["mount", "other"]).exits(2).says("would hide");
}

#[test]
fn an_archive_that_is_rejected_leaves_nothing_to_upload_or_to_keep() {
    let (host, _server) = begin();
    host.shell(&format!("tar -cf - -C {:?} . | gzip >tree.tgz", sample_tree(&host))).ok();
    let script =
        format!("cat tree.tgz | digestfs put --tar --archive-sha256 {} -", Blob::of("other").hex);
    host.shell(&script).exits(1);
    assert_eq!(host.status()["upload_queue"], 0);
    host.run(&["gc", "--max-size", "1"]).ok();
    assert_eq!(host.status()["objects"], 0);
}

#[test]
fn a_writer_that_finds_the_backlog_full_sends_it_to_a_healthy_remote() {
    let (host, server) = begin();
    host.configure("max-size", "8M");
    let blobs = [0, 1, 2, 3, 4].map(|seed| Blob::seeded(seed, 3 * MIB));
    blobs.iter().for_each(|blob| host.put(blob));
    host.run(&["push"]).ok();
    assert!(blobs.iter().all(|blob| has(&server, blob)));
}

#[test]
fn a_queued_ref_keeps_its_target() {
    let (host, server) = (crate::support::Sandbox::begin(), crate::servers::HttpCache::start());
    let (tree, blob) = (host.put_tree(sample_tree(&host)), Blob::of("app"));
    host.put(&blob);
    host.configure("remote", &server.url());
    host.run(&["ref", "set", "--no-wait", "tree", &tree]).ok();
    host.run(&["ref", "set", "--no-wait", "file", &blob.hex]).ok();
    host.run(&["gc", "--max-size", "1"]).ok();
    host.run(&["push"]).ok();
    let read =
        join(&host, &server.url()).shell("digestfs get refs/tree/a/inner; digestfs get refs/file");
    assert_eq!(read.ok().stdout, "inner\napp");
}

#[test]
fn a_condition_on_a_ref_is_checked_against_the_remote() {
    let (host, server) = begin();
    let [first, second, third] = ["first", "second", "third"].map(Blob::of);
    host.run_with_input(&["put", "--ref", "name", "-"], &first.bytes).ok();
    join(&host, &server.url()).run_with_input(&["put", "--ref", "name", "-"], &second.bytes).ok();
    host.put(&third);
    host.run(&["ref", "set", "--if", &first.hex, "name", &third.hex]).exits(1).says(&second.hex);
}

#[test]
fn unmount_warns_of_uploads_that_are_still_queued() {
    let (host, server) = begin();
    server.fail("PUT", "", Fault::Status(403));
    let mount = host.mount(&[]);
    mount.publish(&Blob::of("app")).unwrap();
    host.run(&["unmount", mount.path("").to_str().unwrap()]).ok().says("digestfs push");
}
