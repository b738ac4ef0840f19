//! No build loses an output that it was promised.

use std::time::Duration;

use tonic::Code;

use super::{code, digests};
use crate::support::grpc::{bytestream, chunks, result_of};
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

#[test]
fn a_build_keeps_its_holds_when_its_calls_go_to_another_process() {
    let test = Sandbox::begin();
    let ([old, new], blob) = ([(); 2].map(|()| test.serve(&[])), Blob::of("output"));
    old.grpc().invoking("build").put_all(std::slice::from_ref(&blob)).unwrap();
    new.grpc().invoking("build").capabilities("").unwrap();
    old.stop();
    test.run(EMPTY_THE_CACHE).ok();
    assert!(test.stores(&blob));
}

#[test]
fn a_blob_that_the_remote_has_spoilt_is_missing_once_that_is_known() {
    let (test, remote) = crate::fleet::hosts::begin();
    let (server, blob) = (test.serve(&[]), Blob::of("right"));
    remote.insert(&format!("/cas/{}", blob.hex), "wrong");
    let grpc = server.grpc();
    assert_eq!(grpc.missing(vec![blob.digest()]).unwrap(), []);
    assert_eq!(code(grpc.read(blob.resource(false), 0, 0)), Code::NotFound);
    assert_eq!(grpc.missing(vec![blob.digest()]).unwrap(), [blob.digest()]);
}

#[test]
fn an_upload_mends_a_damaged_copy() {
    let test = Sandbox::begin();
    let (server, blob) = (test.serve(&[]), Blob::seeded(1, 600 * KIB));
    let (grpc, messages) = (server.grpc(), chunks(&blob.resource(false), &blob.bytes, 64 * KIB));
    grpc.write(messages.clone()).unwrap();
    test.damage(&blob.hex);
    grpc.write(messages).unwrap();
    assert!(grpc.read(blob.resource(false), 0, 0).unwrap() == blob.bytes);
}

#[test]
fn a_result_with_a_wrong_digest_is_refused_and_one_that_is_no_message_is_a_miss() {
    let test = Sandbox::begin();
    let (server, blob, action) = (test.serve(&[]), Blob::of("hello"), Blob::of("action"));
    let grpc = server.grpc();
    test.put(&blob);
    for (hash, size_bytes) in
        [(blob.hex.clone(), 6), (blob.hex.to_uppercase(), 5), (action.hex.clone(), -1)]
    {
        let mut result = result_of(std::slice::from_ref(&blob));
        result.output_files[0].digest = Some(super::api::Digest { hash, size_bytes });
        assert_eq!(code(grpc.set_result(&action, &result)), Code::InvalidArgument);
    }
    server.put(&format!("/ac/{}", action.hex), "hello world").is(200);
    assert_eq!(code(grpc.get_result(&action)), Code::NotFound);
    assert_eq!(code(grpc.tree(&blob, 0, "")), Code::InvalidArgument);
}

#[test]
fn stalled_reads_with_zstd_hold_up_no_other_call() {
    let test = Sandbox::begin();
    let (server, blob) = (test.serve(&[]), Blob::seeded(1, 8192 * KIB));
    test.put(&blob);
    let (stalled, other) = (server.grpc(), server.grpc());
    let _unread = [(); 60].map(|()| {
        let request =
            bytestream::ReadRequest { resource_name: blob.resource(true), ..Default::default() };
        stalled.runtime.block_on(stalled.streams().read(stalled.request(request))).unwrap()
    });
    assert_eq!(other.missing(vec![blob.digest(); 2000]).unwrap(), []);
    assert!(
        zstd::decode_all(&other.read(blob.resource(true), 0, 0).unwrap()[..]).unwrap()
            == blob.bytes
    );
}

#[test]
fn clients_that_need_no_token_have_the_servers_scope() {
    let test = Sandbox::begin();
    let server = test.serve(&["--no-auth", "--scope", "app/pr-7"]);
    server.anonymous().put("/keys/tool/key", "bytes").is(200);
    let found = ["app/pr-7", "app"]
        .map(|it| server.with_token(&test.token(&["--scope", it])).get("/keys/tool/key"));
    assert_eq!(found, [Some(b"bytes".into()), None]);
}
