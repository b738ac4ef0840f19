//! Bad input gets the specification's status, and stores nothing.

use tonic::Code;

use super::{chain, code, directory_result, inline};
use crate::support::grpc::{api, bytestream, chunks, result_of};
use crate::support::{Blob, KIB, MIB, Sandbox, eventually};

#[test]
fn a_wrong_stream_stores_nothing() {
    let test = Sandbox::begin();
    test.configure("max-size", "100M");
    let (server, blob) = (test.serve(&[]), Blob::seeded(1, 300 * KIB));
    let (grpc, [plain, packed]) = (server.grpc(), [false, true].map(|it| blob.resource(it)));
    let altered = |change: fn(&mut Vec<bytestream::WriteRequest>)| {
        let mut messages = chunks(&plain, &blob.bytes, 100 * KIB);
        change(&mut messages);
        messages
    };
    let (sized, zstd) = (
        |size: usize| format!("blobs/{}/{size}", blob.hex),
        zstd::encode_all(&*blob.bytes, 3).unwrap(),
    );
    let bomb = zstd::encode_all(&vec![0; MIB][..], 3).unwrap().repeat(10_000);
    let wrong = [
        altered(|it| it[1].data[0] ^= 1),
        altered(|it| it[0].write_offset = 1),
        altered(|it| it[1].write_offset = 0),
        altered(|it| it[2].write_offset = -1),
        altered(|it| it[2].finish_write = false),
        altered(|it| it[1].finish_write = true),
        altered(|it| it[1].resource_name = "other".into()),
        altered(|it| it[0].resource_name.clear()),
        altered(|it| it[0].resource_name = it[0].resource_name.to_uppercase()),
        altered(|it| it[0].resource_name.insert_str(0, &"x".repeat(5000))),
        altered(Vec::clear),
        chunks(&sized(300 * KIB - 1), &blob.bytes, MIB),
        chunks(&sized(300 * KIB + 1), &blob.bytes, MIB),
        chunks(&packed, &blob.bytes, MIB),
        chunks(&packed, &zstd[..zstd.len() - 1], MIB),
        chunks(&packed, &bomb, MIB),
        chunks(&packed.replace("zstd", "deflate"), &zstd, MIB),
    ];
    for (number, messages) in wrong.into_iter().enumerate() {
        assert_eq!(code(grpc.write(messages)), Code::InvalidArgument, "stream {number}");
    }
    assert_eq!(
        code(grpc.write(chunks(&sized(1 << 40), &blob.bytes, MIB))),
        Code::ResourceExhausted
    );
    assert_eq!(
        code(grpc.write(chunks(&sized(17 * MIB), &vec![0; 17 * MIB], 17 * MIB))),
        Code::ResourceExhausted
    );

    // Its client goes away in the middle.
    let (start, leaving) =
        (futures_util::stream::iter(altered(|it| it.truncate(2))), server.grpc());
    let (mut client, request) = (
        leaving.streams(),
        leaving.request(futures_util::StreamExt::chain(start, futures_util::stream::pending())),
    );
    leaving.runtime.spawn(async move { client.write(request).await });
    eventually("it has begun", || !test.staged_files().is_empty());
    drop(leaving);
    eventually("it is discarded", || test.staged_files().is_empty());
    assert_eq!(test.status()["objects"], 0);
}

#[test]
fn wrong_reads_and_batches_get_their_statuses() {
    let test = Sandbox::begin();
    let (server, blob) = (test.serve(&[]), Blob::of("bytes"));
    let grpc = server.grpc();
    test.put(&blob);
    let read = |is_zstd, offset, limit| code(grpc.read(blob.resource(is_zstd), offset, limit));
    assert_eq!([read(false, 6, 0), read(true, -1, 0)], [Code::OutOfRange; 2]);
    assert_eq!(
        [read(false, 0, -1), read(true, 0, 1), code(grpc.read("blobs/ab/2".into(), 0, 0))],
        [Code::InvalidArgument; 3]
    );
    assert_eq!(code(grpc.read(format!("blobs/{}/4", blob.hex), 0, 0)), Code::NotFound);

    let sized = |size_bytes| vec![api::Digest { size_bytes, ..blob.digest() }; 2];
    let other_function =
        grpc.request(api::FindMissingBlobsRequest { digest_function: 9, ..Default::default() });
    let codes = [
        code(grpc.missing(sized(-1))),
        code(grpc.missing(vec![api::Digest::default(); 1_000_000])),
        code(grpc.wait(grpc.cas().find_missing_blobs(other_function))),
        code(grpc.get_all(sized(i64::MAX), false)),
    ];
    assert_eq!(codes, [Code::InvalidArgument; 4]);
    assert_eq!(code(grpc.put_all(&[Blob::of(vec![0; 17 * MIB])])), Code::ResourceExhausted);
    let mut execution = api::execution_client::ExecutionClient::new(grpc.channel.clone());
    assert_eq!(
        code(grpc.wait(execution.execute(grpc.request(Default::default())))),
        Code::Unimplemented
    );
    assert_eq!(
        code(grpc.wait(grpc.cas().splice_blob(grpc.request(Default::default())))),
        Code::Unimplemented
    );
}

#[test]
fn a_tree_that_is_too_deep_and_a_forged_ref_are_no_results() {
    let test = Sandbox::begin();
    let (server, action) = (test.serve(&[]), Blob::of("action"));
    let (grpc, directories) = (server.grpc(), chain(257, &action));
    let [deep, allowed] = [0, 1].map(|top| inline(&directories[top..]));
    grpc.put_all(&[&directories[..], &[deep.clone(), allowed.clone(), action.clone()]].concat())
        .unwrap();
    assert_eq!(
        [0, 1].map(|top| code(grpc.tree(&directories[top], 0, ""))),
        [Code::InvalidArgument, Code::Ok]
    );
    for result in
        [directory_result(Some(&deep), None), directory_result(None, Some(&directories[0]))]
    {
        assert_eq!(code(grpc.set_result(&action, &result)), Code::InvalidArgument);
    }
    let (mut forged, name) =
        (result_of(std::slice::from_ref(&action)), Blob::of("digestfs ref\0release"));
    forged.output_files[0].path = "digestfs-object".into();
    assert_eq!(
        code(server.with_token(&test.token(&["--scope", "app"])).grpc().set_result(&name, &forged)),
        Code::PermissionDenied
    );
    test.run(&["ref", "get", "release"]).exits(1);
    assert_eq!(code(grpc.get_result(&action)), Code::NotFound);
    grpc.set_result(&action, &directory_result(Some(&allowed), Some(&directories[1]))).unwrap();
    grpc.get_result(&action).unwrap();
}

#[test]
fn a_reader_writes_nothing() {
    let test = Sandbox::begin();
    let (servers, blob) = ([test.serve(&[]), test.serve(&["--read-only"])], Blob::of("bytes"));
    for grpc in [servers[0].with_token(&test.token(&["--read-only"])).grpc(), servers[1].grpc()] {
        let codes = [
            code(grpc.put_all(std::slice::from_ref(&blob))),
            code(grpc.write(chunks(&blob.resource(false), &blob.bytes, KIB))),
            code(grpc.set_result(&blob, &result_of(&[]))),
        ];
        assert_eq!(
            (codes, grpc.missing(vec![blob.digest()]).unwrap().len()),
            ([Code::PermissionDenied; 3], 1)
        );
    }
    assert_eq!(
        code(servers[0].with_token("wrong").grpc().missing(Vec::new())),
        Code::Unauthenticated
    );
}
