//! What each call stores and gives.

use prost::Message;
use tonic::Code;

use super::{chain, code, digests, directory_result, inline};
use crate::servers::{Fault, HttpCache};
use crate::support::grpc::{Grpc, api, bytestream, chunks, result_of};
use crate::support::{Blob, KIB, MIB, Sandbox};

#[test]
fn the_capabilities_suit_every_client_and_tell_a_reader_so() {
    let test = Sandbox::begin();
    let (server, reader) = (test.serve(&[]), test.token(&["--read-only"]));
    let found = server.grpc().capabilities("any/name").unwrap();
    assert_eq!(
        [found.low_api_version, found.high_api_version].map(|it| it.map(|it| (it.major, it.minor))),
        [Some((2, 0)), Some((2, 12))]
    );
    let cache = found.cache_capabilities.unwrap();
    assert!(
        found.execution_capabilities.is_none()
            && !cache.split_blob_support
            && !cache.splice_blob_support
    );
    assert_eq!(
        (cache.digest_functions, cache.supported_compressors, cache.max_batch_total_size_bytes),
        (vec![1], vec![1], 3 << 20)
    );
    let may_update = |client: Grpc, instance| {
        client.capabilities(instance).map(|it| {
            it.cache_capabilities.unwrap().action_cache_update_capabilities.unwrap().update_enabled
        })
    };
    assert!(
        may_update(server.grpc(), "").unwrap()
            && !may_update(server.with_token(&reader).grpc(), "").unwrap()
    );
    assert!(
        !may_update(server.anonymous().grpc(), &reader).unwrap(),
        "the instance's name may be the token"
    );
    assert_eq!(code(may_update(server.anonymous().grpc(), "main")), Code::Unauthenticated);
}

#[test]
fn blobs_of_every_size_go_both_ways_plain_and_with_zstd() {
    let test = Sandbox::begin();
    let server = test.serve(&[]);
    let grpc = server.grpc();
    let cases = [0, 1, 16 * KIB, 256 * KIB, 3 * MIB + 1]
        .into_iter()
        .flat_map(|size| [(size, false), (size, true)]);
    for (seed, (size, is_zstd)) in (0..).zip(cases) {
        let blob =
            Blob::of([Blob::seeded(seed, size - size / 2).bytes, vec![7; size / 2]].concat());
        let sent =
            if is_zstd { zstd::encode_all(&*blob.bytes, 3).unwrap() } else { blob.bytes.clone() };
        let write = |chunk| {
            grpc.write(chunks(&format!("{}/anything", blob.resource(is_zstd)), &sent, chunk))
                .unwrap()
        };
        let again = if is_zstd { -1 } else { size as i64 };
        assert_eq!(
            write(if seed % 4 < 2 { 16 * KIB } else { 2 * MIB }),
            if size == 0 { again } else { sent.len() as i64 }
        );
        assert_eq!(write(MIB), again);
        let status = grpc.request(bytestream::QueryWriteStatusRequest {
            resource_name: format!("uploads/1/{}", blob.resource(false)),
        });
        assert!(grpc.wait(grpc.streams().query_write_status(status)).unwrap().complete);

        assert!(server.get(&format!("/cas/{}", blob.hex)).unwrap() == blob.bytes);
        for offset in [0, size / 3, size] {
            let read = |is_zstd, limit| {
                grpc.read(format!("an/instance/{}", blob.resource(is_zstd)), offset as i64, limit)
                    .unwrap()
            };
            let (rest, packed) = (&blob.bytes[offset..], read(true, 0));
            assert!(
                read(false, 0) == rest && read(false, 5) == rest[..rest.len().min(5)],
                "{size} at {offset}"
            );
            assert!(
                zstd::decode_all(&*packed).unwrap() == rest
                    && zstd::zstd_safe::find_frame_compressed_size(&packed) == Ok(packed.len())
            );
        }
    }
}

#[test]
fn the_entries_of_a_batch_fail_singly() {
    let test = Sandbox::begin();
    let (server, [plain, packed, absent]) =
        (test.serve(&[]), ["plain", "packed", "absent"].map(|it| Blob::of(it.repeat(100))));
    let grpc = server.grpc();
    let entry = |blob: &Blob, data: &[u8], compressor| api::batch_update_blobs_request::Request {
        digest: Some(blob.digest()),
        data: data.into(),
        compressor,
    };
    let zstd = |bytes: &[u8]| zstd::encode_all(bytes, 3).unwrap();
    let entries = vec![
        entry(&plain, &plain.bytes, 0),
        entry(&absent, &packed.bytes, 0),
        entry(&absent, b"short", 0),
        entry(&absent, &zstd(&[0; MIB]), 1),
        entry(&absent, &absent.bytes, 2),
        Default::default(),
        entry(&packed, &zstd(&packed.bytes), 1),
    ];
    assert_eq!(grpc.update(entries).unwrap(), [0, 3, 3, 3, 3, 3, 0]);
    assert_eq!(test.status()["objects"], 2);

    let wrong_size = api::Digest { size_bytes: 7, ..plain.digest() };
    let asked = [
        digests(&[plain.clone(), absent.clone(), Blob::of(""), packed.clone()]),
        vec![wrong_size.clone()],
    ]
    .concat();
    assert_eq!(grpc.missing(asked.clone()).unwrap(), [absent.digest(), wrong_size]);
    for is_zstd in [false, true] {
        let found = grpc.get_all(asked.clone(), is_zstd).unwrap();
        assert_eq!(
            Vec::from_iter(found.iter().map(|it| it.status.as_ref().unwrap().code)),
            [0, 5, 0, 0, 5]
        );
        let bytes = if is_zstd {
            zstd::decode_all(&*found[3].data).unwrap()
        } else {
            found[3].data.clone()
        };
        assert_eq!((found[3].compressor, bytes), (i32::from(is_zstd), packed.bytes.clone()));
    }
    let counts = &test.status()["spaces"]["bazel"];
    // Only results are hits or misses.
    assert_eq!([&counts["hits"], &counts["misses"], &counts["writes"]], [0, 0, 2]);
    assert_eq!(counts["hit_bytes"], 2 * (plain.bytes.len() + packed.bytes.len()));
    test.damage(&plain.hex);
    assert_eq!(
        grpc.get_all(vec![plain.digest()], false).unwrap()[0].status.as_ref().unwrap().code,
        5
    );
}

#[test]
fn a_result_is_the_same_over_http_keeps_to_its_scope_and_needs_all_its_outputs() {
    let test = Sandbox::begin();
    let (server, file) = (test.serve(&[]), Blob::of("file"));
    let (main, directories) = (server.grpc(), chain(2, &file));
    let (request, tree) =
        (server.with_token(&test.token(&["--scope", "app/pr-7"])).grpc(), inline(&directories));
    let results = [
        result_of(std::slice::from_ref(&file)),
        directory_result(Some(&tree), None),
        directory_result(None, Some(&directories[0])),
    ];
    for (seed, result) in (0..).zip(results) {
        let [shared, own] = [0, 10].map(|more| Blob::seeded(seed + more, 9));
        main.put_all(&[&directories[..], &[tree.clone(), file.clone()]].concat()).unwrap();
        assert_eq!(main.set_result(&shared, &result).unwrap(), result);
        server
            .with_token(&test.token(&["--scope", "app/pr-7"]))
            .put(&format!("/ac/{}", own.hex), result.encode_to_vec())
            .is(200);
        assert_eq!(server.get(&format!("/ac/{}", shared.hex)).unwrap(), result.encode_to_vec());
        assert_eq!(
            [&shared, &own].map(|it| request.get_result(it).unwrap()),
            [result.clone(), result]
        );
        assert_eq!(code(main.get_result(&own)), Code::NotFound);
        test.run(&["rm", &file.hex]).ok();
        assert_eq!(code(main.get_result(&shared)), Code::NotFound);
    }
}

#[test]
fn a_tree_that_a_client_uploads_is_paged_and_can_be_mounted() {
    let test = Sandbox::begin();
    let (server, file) = (test.serve(&[]), Blob::of("bytes"));
    let (grpc, directories) = (server.grpc(), chain(4, &file));
    assert_eq!(code(grpc.tree(&directories[0], 0, "")), Code::NotFound);
    grpc.put_all(&[&directories[..], &[file]].concat()).unwrap();
    let pages = grpc.tree(&directories[0], 2, "").unwrap();
    let found =
        Vec::from_iter(pages.iter().flat_map(|it| &it.directories).map(Message::encode_to_vec));
    assert_eq!(
        (pages.len(), found),
        (3, Vec::from_iter(directories.iter().map(|it| it.bytes.clone())))
    );
    assert_eq!(
        (
            &grpc.tree(&directories[0], 2, &pages[0].next_page_token).unwrap()[..],
            &*pages[2].next_page_token
        ),
        (&pages[1..], "")
    );
    let mount = test.mount(&["--tree", &format!("trees/{}", directories[0].hex)]);
    assert_eq!(std::fs::read(mount.path("sub/sub/sub/sub/file")).unwrap(), b"bytes");
    mount.unmount();
    test.run(&["rm", &directories[2].hex]).ok();
    assert_eq!(grpc.tree(&directories[0], 0, "").unwrap()[0].directories.len(), 2);
}

#[test]
fn a_batch_asks_the_remote_in_parallel_and_an_outage_is_a_miss() {
    let (test, remote) = (Sandbox::begin(), HttpCache::start());
    let [first, second, third] = [(); 3].map(|()| crate::saves::join(&test, &remote.url()));
    let (servers, action) = ([&first, &second, &third].map(|it| it.serve(&[])), Blob::of("action"));
    let (blobs, directories) = (
        Vec::from_iter((0..8).map(|seed| Blob::seeded(seed, KIB))),
        chain(1, &Blob::seeded(0, KIB)),
    );
    let [writer, reader, cut_off] = servers.each_ref().map(|it| it.grpc());
    writer.put_all(&[&blobs[..], &directories].concat()).unwrap();
    writer.set_result(&action, &directory_result(None, Some(&directories[0]))).unwrap();
    first.run(&["push"]).ok();
    for method in ["HEAD", "GET"] {
        // It has had the miss that makes it believe the remote.
        reader.missing(vec![Blob::of(method).digest()]).unwrap();
        let gate = remote.hold(method, "/cas/");
        std::thread::scope(|scope| {
            scope.spawn(|| match method {
                "HEAD" => assert_eq!(reader.missing(digests(&blobs)).unwrap(), []),
                _ => assert!(
                    reader
                        .get_all(digests(&blobs), false)
                        .unwrap()
                        .iter()
                        .zip(&blobs)
                        .all(|(it, blob)| it.data == blob.bytes)
                ),
            });
            gate.await_arrivals(8);
            gate.open();
        });
    }
    reader.get_result(&action).unwrap();

    remote.heal();
    remote.fail("", "", Fault::Hangup);
    assert_eq!(cut_off.missing(digests(&blobs)).unwrap().len(), 8);
    assert_eq!(
        [code(cut_off.get_result(&action)), code(cut_off.read(blobs[0].resource(false), 0, 0))],
        [Code::NotFound; 2]
    );
    assert_eq!(
        cut_off.get_all(digests(&blobs[..1]), false).unwrap()[0].status.as_ref().unwrap().code,
        5
    );
    assert_eq!(cut_off.put_all(&blobs).unwrap(), [0; 8]);
}
