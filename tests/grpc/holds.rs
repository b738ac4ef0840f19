//! No build loses an output that it was promised.

use std::time::Duration;

use tonic::Code;

use super::{code, digests};
use crate::support::grpc::{chunks, result_of};
use crate::support::{Blob, KIB, Sandbox, eventually};

const EMPTY_THE_CACHE: &[&str] = &["gc", "--max-size", "0"];

#[test]
fn hits_uploads_and_what_was_called_present_are_held_until_the_build_is_quiet() {
    let test = Sandbox::begin();
    let (host, clock) = test.steered();
    let (server, blobs) =
        (host.serve(&[]), ["output", "present", "batched", "streamed", "other"].map(Blob::of));
    let (grpc, action) = (server.grpc(), Blob::of("action"));
    grpc.put_all(&[&blobs[..2], &blobs[4..]].concat()).unwrap();
    grpc.set_result(&action, &result_of(&blobs[..1])).unwrap();
    let build = grpc.invoking("build");
    build.get_result(&action).unwrap();
    assert_eq!(build.missing(digests(&blobs[1..2])).unwrap(), []);
    build.put_all(&blobs[2..3]).unwrap();
    build.write(chunks(&blobs[3].resource(false), &blobs[3].bytes, KIB)).unwrap();
    for minutes in [9, 18] {
        clock.set_clock_ahead(Duration::from_secs(60 * minutes));
        build.capabilities("").unwrap();
        host.run(EMPTY_THE_CACHE).ok();
        assert_eq!(blobs.each_ref().map(|it| host.stores(it)), [true, true, true, true, false]);
    }
    clock.set_clock_ahead(Duration::from_secs(60 * 29));
    eventually("the holds end", || {
        host.run(EMPTY_THE_CACHE).code == 0 && host.status()["objects"] == 0
    });
}

#[test]
fn what_is_called_present_is_evicted_last() {
    let test = Sandbox::begin();
    let (server, blobs) = (test.serve(&[]), [1, 2, 3].map(|seed| Blob::seeded(seed, 100 * KIB)));
    blobs.iter().for_each(|blob| test.put(blob));
    server.grpc().missing(digests(&blobs[..1])).unwrap();
    test.run(&["gc", "--max-size", "150K"]).ok();
    assert_eq!(blobs.map(|it| test.stores(&it)), [true, false, false]);
}

#[test]
fn a_blob_that_is_called_present_is_not_lost_to_a_removal_that_was_under_way() {
    let test = Sandbox::begin();
    let (server, blob, (collector, failpoints)) =
        (test.serve(&[]), Blob::of("blob"), test.steered());
    test.put(&blob);
    let (pause, mut gc) = (failpoints.pause("victim-chosen"), collector.start(EMPTY_THE_CACHE));
    pause.wait_until_reached();
    assert_eq!(server.grpc().invoking("build").missing(vec![blob.digest()]).unwrap(), []);
    pause.resume();
    gc.wait().ok();
    assert!(test.stores(&blob));
}

#[test]
fn when_holds_fill_the_cache_writes_are_refused_and_reads_go_on() {
    let test = Sandbox::begin();
    test.configure("max-size", "1M");
    let (server, [held, more]) =
        (test.serve(&[]), [1, 2].map(|seed| Blob::seeded(seed, 600 * KIB)));
    let (grpc, write) =
        (server.grpc(), |blob: &Blob| chunks(&blob.resource(false), &blob.bytes, 16 * KIB));
    grpc.invoking("build").write(write(&held)).unwrap();
    assert_eq!(code(grpc.write(write(&more))), Code::ResourceExhausted);
    assert_eq!(
        grpc.put_all(&[more, Blob::of("small")]).unwrap(),
        [Code::ResourceExhausted as i32, 0]
    );
    assert!(grpc.read(held.resource(false), 0, 0).unwrap() == held.bytes);
}

#[test]
fn thousands_of_holds_take_one_lock() {
    let test = Sandbox::begin();
    test.configure("sync", "false");
    let (server, blobs) =
        (test.serve(&[]), Vec::from_iter((0..3000).map(|it: u32| Blob::of(it.to_string()))));
    server.grpc().invoking("build").put_all(&blobs).unwrap();
    let descriptors = std::fs::read_dir(format!("/proc/{}/fdinfo", server.process.pid())).unwrap();
    let locks: usize = descriptors
        .map(|it| {
            std::fs::read_to_string(it.unwrap().path()).unwrap_or_default().matches("lock:").count()
        })
        .sum();
    test.run(EMPTY_THE_CACHE).ok();
    assert!(locks < 10 && test.status()["objects"] == 3000, "{locks} locks");
}
