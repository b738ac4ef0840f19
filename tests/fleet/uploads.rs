//! The upload queue and `push`.

use std::fs;

use rustix::process::Signal;

use super::hosts::{begin, has, key, offer, sample_files, sample_tree};
use crate::servers::{Fault, Gate, HttpCache};
use crate::support::{Blob, KIB, MIB, Sandbox, eventually};

fn lost(host: &Sandbox) -> Vec<String> {
    let events = host.events_of("upload-failed");
    events.iter().map(|event| event["digest"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn each_object_goes_up_once_whoever_drains_the_queue() {
    let (host, server) = begin();
    let blobs = Vec::from_iter((0..40).map(|seed| Blob::seeded(seed, KIB)));
    let names = Vec::from_iter(blobs.iter().map(|blob| host.write(&blob.hex, &blob.bytes)));
    host.spawn(host.command(&["put", "--no-wait"]).args(names)).wait().ok();
    assert_eq!((server.count("", ""), &host.status()["upload_queue"]), (0, &40.into()));
    let gate = server.hold("PUT", "");
    let (_mount, pushes) = (host.mount(&[]), [host.start(&["push"]), host.start(&["push"])]);
    gate.await_arrivals(8);
    gate.open();
    pushes.into_iter().for_each(|mut push| drop(push.wait().ok()));
    assert!(blobs.iter().all(|blob| has(&server, blob)));
    assert_eq!((server.count("PUT", ""), host.events_of("uploaded").len()), (40, 40));
}

#[test]
fn with_upload_off_nothing_is_queued_and_reads_go_on() {
    let (host, server) = begin();
    host.configure("upload", "false");
    let mount = host.mount(&[]);
    mount.publish(&Blob::of("private")).unwrap();
    host.put_tree(sample_tree(&host));
    assert!(mount.serves(&offer(&server, 1, KIB)));
    host.run(&["push"]).ok();
    assert_eq!(server.count("PUT", ""), 0);
}

#[test]
fn a_root_goes_up_after_its_members() {
    let (host, server) = begin();
    let directory = sample_tree(&host);
    let (tree, [top, inner, run, other]) = (host.put_loose_tree(&directory), sample_files());
    let local = host.with_store("plain");
    let above =
        [local.put_tree(directory.join("a/deep")), local.put_tree(directory.join("a")), tree];
    let gate = server.hold("PUT", &run.hex);
    let mut push = host.start(&["push"]);
    gate.await_arrivals(1);
    eventually("the others arrive", || [&top, &inner, &other].iter().all(|b| has(&server, b)));
    assert!(above.iter().all(|id| server.count("PUT", &key(id)) == 0));
    gate.open();
    push.wait().ok();
    let puts = Vec::from_iter(server.requests().into_iter().filter(|r| r.method == "PUT"));
    let places = above.map(|id| puts.iter().position(|put| put.target == key(&id)).unwrap());
    assert!(places.is_sorted() && places[2] == puts.len() - 1, "{places:?}");
}

#[test]
fn a_refused_member_keeps_its_ancestors_off_the_remote_and_fails_one_push() {
    let (host, server) = begin();
    let directory = sample_tree(&host);
    let (tree, [top, inner, run, other]) = (host.put_loose_tree(&directory), sample_files());
    server.fail("PUT", &run.hex, Fault::Status(413));
    host.run(&["push"]).exits(2).says("lost 1 upload").says(&run.hex);
    assert!([top, inner, other].iter().all(|blob| has(&server, blob)));
    assert_eq!((server.count("PUT", &key(&tree)), &host.status()["upload_queue"]), (0, &0.into()));
    assert!(lost(&host) == [&tree[6..]] && host.stores(&run));
    host.run(&["push"]).ok();

    server.heal();
    host.put_loose_tree(&directory);
    host.run(&["push"]).ok();
    assert!(has(&server, &run) && server.entry(&key(&tree)).is_some());
}

#[test]
fn a_member_that_is_gone_or_damaged_keeps_its_ancestors_off_the_remote() {
    let losses: [fn(&Sandbox, &str); 3] = [
        |host, hex| drop(host.run(&["rm", hex]).ok()),
        |host, hex| fs::remove_file(host.object_file(hex)).unwrap(),
        |host, hex| host.damage(hex),
    ];
    for lose in losses {
        let (host, server) = begin();
        let (tree, [_, _, run, _]) = (host.put_tree(sample_tree(&host)), sample_files());
        lose(&host, &run.hex);
        host.run(&["push"]).exits(2);
        assert_eq!(server.count("PUT", &run.hex) + server.count("PUT", &key(&tree)), 0);
        assert!(lost(&host).iter().any(|hex| tree.ends_with(hex)));
        host.run(&["push"]).ok();
    }
}

#[test]
fn a_refusal_that_a_mount_meets_fails_the_next_push() {
    let (host, server) = begin();
    server.fail("PUT", "", Fault::Status(400));
    let (mount, blob) = (host.mount(&[]), Blob::of("refused"));
    mount.publish(&blob).unwrap();
    eventually("the upload is given up", || host.status()["failed_uploads"] == 1);
    mount.unmount();
    assert_eq!(lost(&host), [blob.hex]);
    host.run(&["push"]).exits(2);
    host.run(&["push"]).ok();
}

#[test]
fn a_lack_of_rights_keeps_uploads_queued() {
    for (status, cure) in [(401, "check the user"), (403, "may write")] {
        let ((host, server), blob) = (begin(), Blob::of("kept"));
        server.fail("PUT", "", Fault::Status(status));
        host.put(&blob);
        host.run(&["push"]).exits(2).says("DIGESTFS_TOKEN").says(cure);
        assert_eq!((server.count("PUT", ""), lost(&host).len()), (1, 0));
        server.heal();
        host.run(&["push"]).ok();
        assert!(has(&server, &blob));
    }
}

#[test]
fn uploads_that_keep_failing_do_not_starve_the_rest() {
    for (failing, by_mount) in [(12, false), (60, true)] {
        let (host, server) = begin();
        let blobs = Vec::from_iter((0..failing).map(|seed| Blob::seeded(seed, KIB)));
        blobs.iter().for_each(|blob| server.fail("PUT", &blob.hex, Fault::Status(403)));
        let names = Vec::from_iter(blobs.iter().map(|blob| host.write(&blob.hex, &blob.bytes)));
        host.spawn(host.command(&["put"]).args(names)).wait().ok();
        let tree = host.put_tree(sample_tree(&host));
        let has_tree = || server.entry(&key(&tree)).is_some();
        if by_mount {
            let _mount = host.mount(&[]);
            eventually("the tree arrives", has_tree);
        } else {
            host.run(&["push"]).exits(2).says("403");
            assert!(has_tree());
            assert_eq!(host.status()["upload_queue"], failing);
        }
    }
}

#[test]
fn an_upload_that_succeeds_does_not_clear_an_earlier_failure_from_status() {
    let (host, server) = begin();
    host.configure("transfers", "10");
    let mut blobs = Vec::from_iter((0..10).map(|seed| Blob::seeded(seed, KIB)));
    blobs.iter().for_each(|blob| host.put(blob));
    // They go up in this order, eight at once. With seven held, one thread takes the last three in
    // turn. The last is held too, so that no new round meets the failure again.
    blobs.sort_by(|a, b| a.hex.cmp(&b.hex));
    let (failing, succeeding, gate) = (&blobs[7], &blobs[8], Gate::default());
    server.fail("PUT", &failing.hex, Fault::Status(403));
    for held in blobs[..7].iter().chain(&blobs[9..]) {
        server.fail("PUT", &held.hex, Fault::Hold(gate.clone()));
    }
    let (steered, failpoints) = host.steered();
    let _mount = steered.mount(&[]);
    gate.await_arrivals(8);
    assert!(has(&server, succeeding));
    // Between two visits to this point, the mount renews what it tells `status`.
    for _ in 0..2 {
        let pause = failpoints.pause("notes-expired");
        pause.wait_until_reached();
    }
    let remote = &host.status()["remote"];
    assert!(remote["error"].as_str().is_some_and(|error| error.contains("403")), "{remote}");
    assert_eq!(server.count("PUT", &failing.hex), 1);

    server.heal();
    gate.open();
    eventually("status shows the recovery", || host.status()["remote"]["error"].is_null());
}

#[test]
fn what_waits_for_upload_is_evicted_last_and_then_fails_the_next_push() {
    let (host, server) = begin();
    let (waiting, fetched) = (Blob::seeded(1, MIB), offer(&server, 2, MIB));
    host.put(&waiting);
    host.let_uploads_be_evicted();
    host.run(&["fetch", &fetched.hex]).ok();
    host.run(&["gc", "--max-size", "1.5M"]).ok();
    assert!(host.stores(&waiting) && !host.stores(&fetched));
    host.run(&["gc", "--max-size", "0"]).ok();
    assert_eq!(lost(&host), [waiting.hex]);
    host.run(&["push"]).exits(2).says("evicted");
    host.run(&["push"]).ok();
}

#[test]
fn a_stalled_upload_keeps_nothing_from_being_removed_or_evicted() {
    let (host, server) = begin();
    host.configure("max-size", "4M");
    let (mount, gate) = (host.mount(&[]), server.hold("PUT", ""));
    let (removed, evicted) = (Blob::seeded(1, MIB), Blob::seeded(2, 2 * MIB));
    mount.publish(&removed).unwrap();
    gate.await_arrivals(1);
    fs::remove_file(mount.object(&removed)).unwrap();

    mount.publish(&evicted).unwrap();
    let _push = host.start(&["push"]);
    gate.await_arrivals(2);
    host.let_uploads_be_evicted();
    mount.publish(&Blob::seeded(3, 3 * MIB)).unwrap();
    assert!(!host.stores(&evicted));
}

#[test]
fn an_upload_whose_object_is_removed_fails_no_push() {
    let ((host, server), blob) = (begin(), Blob::seeded(1, MIB));
    let (steered, failpoints) = host.steered();
    host.put(&blob);
    let checked = failpoints.pause("upload-checked");
    let mut push = steered.start(&["push"]);
    checked.wait_until_reached();
    host.run(&["rm", &blob.hex]).ok();
    checked.resume();
    push.wait().ok();
    assert_eq!((server.entry(&key(&blob.hex)), lost(&host)), (None, vec![blob.hex]));
}

#[test]
fn an_upload_whose_object_is_replaced_sends_the_new_copy() {
    let ((host, server), blob) = (begin(), Blob::seeded(1, MIB));
    let (steered, failpoints) = host.steered();
    host.put(&blob);
    let checked = failpoints.pause("upload-checked");
    let mut push = steered.start(&["push"]);
    checked.wait_until_reached();
    host.run(&["rm", &blob.hex]).ok();
    host.put(&blob);
    checked.resume();
    push.wait().ok();
    assert!(has(&server, &blob));
}

fn take_over_after(signal: Signal) {
    let ((host, server), gate) = (begin(), Gate::default());
    let (tree, [_, _, run, _]) = (host.put_loose_tree(sample_tree(&host)), sample_files());
    server.fail_times(1, "PUT", &run.hex, Fault::Hold(gate.clone()));
    let first = host.start(&["push"]);
    gate.await_arrivals(1);
    // Stopped between two steps on disk, it would be reported and not taken over from.
    eventually("the other files are up", || host.events_of("uploaded").len() == 3);
    first.signal(signal);
    host.run(&["push"]).ok();
    assert!(has(&server, &run) && server.entry(&key(&tree)).is_some());
    assert_eq!(server.count("PUT", &run.hex), 2);
}

#[test]
fn push_takes_over_from_a_killed_uploader() {
    take_over_after(Signal::KILL);
}

#[test]
#[ignore = "waits 10 seconds for the takeover"]
fn push_takes_over_from_a_stopped_uploader() {
    take_over_after(Signal::STOP);
}

#[test]
fn push_ends_whatever_lies_in_the_queue() {
    let ((host, _server), blob) = (begin(), Blob::of("no tree"));
    host.put(&blob);
    let absent = Blob::of("absent").hex;
    let orphans = ["object", "tree", "ref", "action"].map(|kind| format!("{kind}-{absent}"));
    for name in orphans.into_iter().chain(["junk".into(), format!("tree-{}", blob.hex)]) {
        fs::write(host.store.join("uploads").join(name), "").unwrap();
    }
    host.run(&["push"]).exits(2).says("lost 1 upload");
    host.run(&["push"]).ok();

    host.put(&blob);
    host.configure("remote", "none");
    host.run(&["push"]).exits(2).says("there is no remote");
}

#[test]
fn what_went_to_one_remote_is_not_taken_to_be_on_the_next() {
    let ((host, first), second, blob) = (begin(), HttpCache::start(), Blob::of("bytes"));
    let (mount, witness) = (host.mount(&[]), offer(&second, 1, KIB));
    host.put(&blob);
    eventually("the upload arrives", || has(&first, &blob) && host.status()["upload_queue"] == 0);
    host.configure("remote", &second.url());
    eventually("the mount has switched", || mount.serves(&witness));
    host.run(&["ref", "set", "name", &blob.hex]).ok();
    eventually("the ref goes up", || second.count("PUT", "/ac/") > 0);
    assert!(has(&second, &blob));
}
