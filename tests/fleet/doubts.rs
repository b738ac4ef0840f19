//! A remote is believed only as far as it has shown.

use std::fs;
use std::time::Duration;

use super::hosts::{begin, has, join, key, offer, sample_files, sample_tree};
use crate::servers::{Fault, HttpCache};
use crate::support::{Blob, KIB, MIB, Sandbox, eventually};

#[test]
fn a_sign_in_page_is_an_error_and_uploads_stay_queued() {
    let portal = HttpCache::start();
    portal.fail("", "", Fault::Page);
    for fault in [Fault::Page, Fault::Status(200), Fault::Redirect(302, portal.url())] {
        let ((host, server), blob, absent) = (begin(), Blob::of("kept"), Blob::of("absent").hex);
        server.fail("", "", fault);
        host.run_with_input(&["put", "--ref", "name", "-"], &blob.bytes).ok();
        for command in [&["push"][..], &["has", &absent], &["get", &absent], &["ref", "get", "x"]] {
            host.run(command).exits(2).says("sign-in page");
        }
        let status = host.status();
        assert!(status["upload_queue"] == 2 && status["remote"]["reachable"] == false, "{status}");
        let mount = host.mount(&["--bazel", "--read-only"]);
        assert!(!mount.path("by-digest").join(&absent).exists());
        assert!(!mount.path(format!("bazel/ac/{}/{absent}", &absent[..2])).exists());
        server.heal();
        host.run(&["push"]).ok();
        assert!(has(&server, &blob));
    }
}

#[test]
fn a_sign_in_page_that_appears_later_is_noticed_at_once() {
    let (host, server) = begin();
    let mount = host.mount(&[]);
    assert!(!mount.serves(&Blob::of("a proper miss")));
    server.fail("", "", Fault::Page);
    assert!(!mount.object(&Blob::of("absent")).exists());
}

#[test]
fn an_upload_that_is_accepted_and_not_stored_stays_queued() {
    for fault in [Fault::Page, Fault::Status(200), Fault::Status(201)] {
        let (host, server) = begin();
        server.fail("PUT", "", fault);
        host.put(&Blob::of("swallowed"));
        host.run(&["push"]).exits(2).says("does not have it");
        assert_eq!(
            (&host.status()["upload_queue"], host.events_of("uploaded").len()),
            (&1.into(), 0)
        );
    }
}

#[test]
fn an_object_is_found_however_oddly_the_server_answers() {
    let oddities: [fn(&HttpCache); 7] = [
        |server| server.fail_times(2, "", "", Fault::Status(503)),
        |server| server.fail("HEAD", "", Fault::WrongSize(0)),
        |server| server.fail("HEAD", "", Fault::Status(200)),
        |server| server.fail("HEAD", "", Fault::Status(403)),
        |server| server.fail("HEAD", "", Fault::Status(405)),
        |server| server.fail("", "", Fault::Compress),
        |server| server.fail("", "", Fault::SlowWithoutLength(Duration::from_millis(1250))),
    ];
    for oddity in oddities {
        let (host, server) = begin();
        let (mount, blob, new) =
            (host.mount(&["--read-only"]), offer(&server, 1, KIB), Blob::of("n"));
        oddity(&server);
        assert!(mount.serves(&blob), "{}", mount.log());
        host.run(&["has", &new.hex]).exits(1);
        host.put(&new);
        host.run(&["push"]).ok();
        assert!(has(&server, &new));
    }
}

#[test]
fn a_server_whose_head_finds_nothing_still_takes_uploads() {
    let ((host, server), blob) = (begin(), Blob::of("bytes"));
    server.fail("HEAD", "", Fault::Status(404));
    host.put(&blob);
    host.run(&["push"]).ok();
    assert!(has(&server, &blob));
}

#[test]
fn no_content_is_a_miss() {
    let ((host, server), absent) = (begin(), Blob::of("absent").hex);
    server.fail("", "", Fault::Status(204));
    for command in [&["has", &absent][..], &["get", &absent], &["ref", "get", "name"]] {
        host.run(command).exits(1);
    }
}

#[test]
fn a_pause_that_the_server_asks_for_is_kept_and_is_no_outage() {
    for status in [429, 503] {
        let (host, server) = begin();
        let (mount, [first, second]) =
            (host.mount(&[]), [1, 2].map(|seed| offer(&server, seed, KIB)));
        server.fail_times(1, "", "", Fault::RetryAfter(status, "3".into()));
        // A lookup in `by-digest/` cannot wait that long, and one in `exec/` does.
        assert!(!mount.serves(&first));
        assert_eq!(fs::read(mount.path("exec").join(&second.hex)).unwrap(), second.bytes);
        assert!(mount.serves(&first), "the doubt was remembered");
        let requests = server.requests();
        assert!(requests[1].arrived - requests[0].arrived >= Duration::from_secs(3));
    }
}

#[test]
fn push_goes_on_through_throttling_and_refuses_an_endless_pause() {
    let ((host, server), blob) = (begin(), Blob::of("patient"));
    host.put(&blob);
    server.fail("", "", Fault::RetryAfter(429, "Fri, 01 Jan 2100 00:00:00 GMT".into()));
    host.run(&["push"]).exits(2).says("429").says("asks for a pause");
    server.heal();
    server.fail_times(5, "PUT", "", Fault::RetryAfter(503, "0".into()));
    host.run(&["push"]).ok();
    assert!(has(&server, &blob));
}

#[test]
fn a_server_that_cuts_every_body_still_delivers() {
    let (host, server) = begin();
    let (mount, blob) = (host.mount(&[]), offer(&server, 1, 8 * MIB));
    server.take_ranges();
    server.fail("GET", "", Fault::CutAfter(MIB));
    assert!(mount.serves(&blob));
    assert_eq!(server.count("GET", ""), 8);
}

#[test]
fn a_full_server_keeps_uploads_queued() {
    let ((host, server), blob) = (begin(), Blob::of("later"));
    server.fail("PUT", "", Fault::Status(507));
    host.put(&blob);
    host.run(&["push"]).exits(2).says("507");
    server.heal();
    host.run(&["push"]).ok();
    assert!(has(&server, &blob) && host.events_of("upload-failed").is_empty());
}

#[test]
fn a_command_asks_for_an_old_ref_first_and_keeps_it_only_in_an_outage() {
    let (writer, server) = begin();
    let (reader, failpoints) = join(&writer, &server.url()).steered();
    failpoints.set_background(false);
    let mount = reader.mount(&[]);
    let set = |value: &str| {
        writer.run_with_input(&["put", "--ref", "name", "-"], value).ok();
        writer.run(&["push"]).ok();
        format!("{}\n", Blob::of(value).hex)
    };
    for (way, round) in [reader.clone(), reader.with_store(&mount.root)].iter().zip(1..) {
        let get = || way.run(&["ref", "get", "name"]).ok().stdout;
        failpoints.set_clock_ahead(Duration::from_secs(200 * round));
        let old = set(&format!("old {round}"));
        assert_eq!(get(), old);
        reader.run(&["fetch", old.trim()]).ok();
        let new = set(&format!("new {round}"));
        assert_eq!(get(), old);
        failpoints.set_clock_ahead(Duration::from_secs(200 * round + 61));
        server.fail("", "", Fault::Status(500));
        assert_eq!(get(), old);
        server.heal();
        // Any answer ends the outage.
        way.run(&["has", &Blob::of("absent").hex]).exits(1);
        server.fail_times(1, "", "/ac/", Fault::RetryAfter(429, "2".into()));
        assert_eq!(get(), new);
    }
}

#[test]
fn what_was_here_before_the_remote_is_mentioned_and_goes_up_with_push_all() {
    let (host, server, blob) = (Sandbox::begin(), HttpCache::start(), Blob::of("\nearly"));
    host.run(&["push", "--all"]).exits(2);
    host.run_with_input(&["put", "--ref", "name", "-"], &blob.bytes).ok();
    host.run(&["push", "--all"]).exits(2).says("remote");
    let tree = host.put_tree(sample_tree(&host));
    host.run(&["config", "remote", &server.url()]).ok().says("push --all");
    assert_eq!(host.run(&["config", "remote", &server.url()]).ok().stderr, "");
    host.run(&["push"]).ok();
    assert_eq!(server.count("PUT", ""), 0);

    server.fail("PUT", &Blob::of("top\n").hex, Fault::Status(403));
    host.run(&["push", "--all"]).exits(2);
    assert!(server.entry(&key(&tree)).is_none(), "the root went before a member");
    server.heal();
    host.run(&["push"]).ok();
    let other = join(&host, &server.url());
    other.run(&["fetch", &tree, "refs/name"]).ok();

    // A ref that has moved on since is not moved back.
    other.run(&["ref", "set", "name", &tree]).ok();
    other.run(&["push"]).ok();
    let (mount, puts) = (host.mount(&[]), server.count("PUT", ""));
    host.with_store(&mount.root).run(&["push", "--all"]).ok();
    eventually("the queue is empty", || host.status()["upload_queue"] == 0);
    assert_eq!(server.count("PUT", ""), puts);
}

#[test]
fn push_all_makes_no_tree_of_one_that_has_lost_a_member() {
    let (host, server) = (Sandbox::begin(), HttpCache::start());
    let directory = sample_tree(&host);
    let [tree, broken, whole] = ["", "a", "b"].map(|below| host.put_tree(directory.join(below)));
    host.run(&["rm", &sample_files()[2].hex]).ok();
    host.configure("remote", &server.url());
    host.run(&["push", "--all"]).ok();
    let other = join(&host, &server.url());
    assert_eq!([tree, broken, whole].map(|id| other.run(&["has", &id]).code), [1, 1, 0]);
    assert!(has(&server, &sample_files()[1]));
}
