//! What each route does with a good request.

use std::io::{Read, Write};

use serde_json::json;

use crate::support::{Answer, Blob, Client, KIB, MIB, Sandbox, eventually};

#[test]
fn a_key_is_written_replaced_listed_and_removed() {
    let sandbox = Sandbox::begin();
    let server = sandbox.serve(&[]);
    let path = "/keys/moon/a/b%20c/%C3%A9";
    assert_eq!(server.get(path), None);
    for size in [4 * KIB, 0, 5 * MIB + 1] {
        let blob = Blob::seeded(1, size);
        server.put(path, &blob.bytes).is(200);
        assert!(server.get(path) == Some(blob.bytes));
        let head = server.ask("HEAD", path).is(200);
        assert_eq!(head.header("content-length"), Some(&*size.to_string()));
    }
    assert_eq!(server.get("/keys/other/a/b%20c/%C3%A9"), None);
    let listed = sandbox.run(&["key", "ls", "--space", "moon"]).ok().stdout;
    assert!(listed.contains("a/b c/é"), "{listed}");

    server.ask("DELETE", path).is(204);
    server.ask("DELETE", path).is(404);
    assert_eq!(server.get(path), None);
    server.put("/keys/moon/x", "x").is(200);
    sandbox.run(&["key", "rm", "--space", "moon", "x"]).ok();
    assert_eq!(server.get("/keys/moon/x"), None);
    server.stop();
    sandbox.run(&["verify"]).ok();
}

#[test]
fn a_listening_mount_has_the_same_objects_and_actions_at_both_doors() {
    let sandbox = Sandbox::begin();
    let mount = sandbox.mount(&["--bazel", "--listen", "127.0.0.1:0"]);
    let client = Client::of(&mount.log(), &sandbox.token(&[]));
    let (by_http, by_file) = (Blob::of("by http"), Blob::of("by file"));
    client.put(&format!("/cas/{}", by_http.hex), &by_http.bytes).is(200);
    assert!(mount.serves(&by_http));
    mount.publish(&by_file).unwrap();
    assert_eq!(client.get(&format!("/cas/{}", by_file.hex)), Some(by_file.bytes));

    // A result that has only an exit code.
    let (action, result) = (Blob::of("action").hex, [0x20, 1]);
    client.put(&format!("/ac/{action}"), result).is(200);
    assert_eq!(client.get(&format!("/ac/{action}")).unwrap(), result);
    let file = mount.path(format!("bazel/ac/{}/{action}", &action[..2]));
    assert_eq!(std::fs::read(file).unwrap(), result);
}

#[test]
fn a_range_gets_those_bytes_alone() {
    let sandbox = Sandbox::begin();
    let server = sandbox.serve(&[]);
    for size in [100, 5 * MIB] {
        let blob = Blob::seeded(2, size);
        server.put("/keys/a/b", &blob.bytes).is(200);
        let ask = |range: &str| {
            server.with_header(&format!("Range: bytes={range}")).ask("GET", "/keys/a/b")
        };
        let cases =
            [("7-9", 7..10), ("33-", 33..size), ("-5", size - 5..size), ("1-99999999", 1..size)];
        for (range, span) in cases {
            let answer = ask(range).is(206);
            let described = format!("bytes {}-{}/{size}", span.start, span.end - 1);
            assert_eq!(answer.header("content-range"), Some(&*described));
            assert!(answer.body == blob.bytes[span], "{range}");
        }
        ask(&format!("{size}-")).is(416);
        assert!(ask("0-1,5-6").is(200).body == blob.bytes);
    }
}

#[test]
fn a_body_may_come_in_chunks_or_after_a_go_ahead() {
    let sandbox = Sandbox::begin();
    let server = sandbox.serve(&[]);
    let mut stream =
        server.with_header("Transfer-Encoding: chunked").begin("PUT", "/keys/a/chunked");
    stream.write_all(b"3\r\none\r\n4\r\n two\r\n0\r\n\r\n").unwrap();
    Answer::read(stream).is(200);
    assert_eq!(server.get("/keys/a/chunked").unwrap(), b"one two");

    let mut stream = server.with_header("Expect: 100-continue").begin_put("/keys/a/asked", 2);
    let mut go_ahead = [0; 25];
    stream.read_exact(&mut go_ahead).unwrap();
    assert_eq!(&go_ahead, b"HTTP/1.1 100 Continue\r\n\r\n");
    stream.write_all(b"ok").unwrap();
    Answer::read(stream).is(200);
}

#[test]
fn webdav_describes_a_key_and_keeps_its_path_out_of_the_markup() {
    let sandbox = Sandbox::begin();
    let server = sandbox.serve(&[]);
    server.ask("MKCOL", "/keys/sccache/a/").is(201);
    server
        .ask("PROPFIND", "/keys/sccache/a/")
        .is(207)
        .says("<collection/>")
        .says("<getlastmodified>");
    server.ask("PROPFIND", "/keys/sccache/a/b&c").is(404);
    server.put("/keys/sccache/a/b&c", "four").is(200);
    server.ask("PROPFIND", "/keys/sccache/a/b&c").is(207).says("a/b%26c<").says("length>4<");
}

#[test]
fn turborepo_gets_its_tag_back_and_nx_its_artifact() {
    let sandbox = Sandbox::begin();
    let server = sandbox.serve(&[]);
    server.ask("GET", "/v8/artifacts/status?slug=team").is(200).says("enabled");
    server
        .with_header("x-artifact-tag: a+b/c&d==")
        .put("/v8/artifacts/0f1e?slug=team", "tar")
        .is(200);
    let found = server.ask("GET", "/v8/artifacts/0f1e?slug=team").is(200).says("tar");
    assert_eq!(found.header("x-artifact-tag"), Some("a+b/c&d=="));

    assert_eq!(server.get("/v1/cache/0f1e"), None);
    server.put("/v1/cache/0f1e", "nx").is(200);
    assert_eq!(server.get("/v1/cache/0f1e").unwrap(), b"nx");
}

#[test]
fn damage_is_a_miss_that_is_recorded_and_that_a_new_write_mends() {
    let sandbox = Sandbox::begin();
    let (server, writer) = (sandbox.serve(&[]), sandbox.serve(&[]));
    // A process hashes a large copy only if it has not written or checked it.
    for (size, writer) in [(100, &server), (3 * MIB, &writer)] {
        let blob = Blob::seeded(3, size);
        for path in ["/keys/a/b".to_owned(), format!("/cas/{}", blob.hex)] {
            sandbox.run(&["rm", &blob.hex]).exits_within(0..=1);
            writer.put(&path, &blob.bytes).is(200);
            sandbox.damage(&blob.hex);
            assert!(server.get(&path).is_none(), "{path}");
            server.put(&path, &blob.bytes).is(200);
            assert!(server.get(&path).as_ref() == Some(&blob.bytes));
        }
    }
    assert_eq!(sandbox.events_of("quarantined").len(), 4);
}

#[test]
fn each_space_is_counted_in_a_table_that_no_client_can_grow() {
    let sandbox = Sandbox::begin();
    let server = sandbox.serve(&["--metrics-listen", "127.0.0.1:0"]);
    server.get("/keys/ccache/a");
    server.put("/keys/ccache/a", "12345").is(200);
    (0..2).for_each(|_| drop(server.get("/keys/ccache/a")));
    let counts = json!({ "hits": 2, "misses": 1, "hit_bytes": 10, "writes": 1, "written_bytes": 5,
            "disk_bytes": 8192, "is_estimate": false });
    assert_eq!(sandbox.status()["spaces"], json!({ "ccache": counts }));

    (0..200).for_each(|n| drop(server.get(&format!("/keys/s{n}/a"))));
    server.put("/keys/moon/a", "1").is(200);
    let spaces = sandbox.status()["spaces"].as_object().unwrap().clone();
    assert!(spaces.len() <= 32 && spaces["moon"]["writes"] == 1, "{spaces:?}");
    assert_eq!(spaces.values().map(|counts| counts["misses"].as_u64().unwrap()).sum::<u64>(), 201);

    let log = server.process.stderr_so_far();
    let url = log.split_whitespace().find(|word| word.ends_with("/metrics")).unwrap();
    let metrics = sandbox.shell(&format!("curl -fsS {url}")).ok().stdout;
    assert!(metrics.contains("digestfs_space_hit_bytes_total{space=\"ccache\"} 10"), "{metrics}");
}

#[test]
fn keys_go_with_their_bodies() {
    let sandbox = Sandbox::begin();
    sandbox.configure("max-size", "2M");
    sandbox.configure("sync", "false");
    let server = sandbox.serve(&[]);
    for n in 0..600 {
        server.put(&format!("/keys/a/{n}"), Blob::seeded(n, 32 * KIB).bytes).is(200);
    }
    // Eviction removes emptied shards under `find`, which then fails but goes on.
    let count = |area| {
        sandbox.shell(&format!("find store/{area} ! -type d || true")).ok().stdout.lines().count()
    };
    eventually("few keys are left", || count("keys") < 200);
    assert!(server.get("/keys/a/599").is_some());
    server.stop();
    // With a limit, it might evict a body after it has looked at the key.
    sandbox.configure("max-size", "none");
    sandbox.run(&["gc"]).ok();
    assert!(count("keys") <= count("cas"));
}

#[test]
fn memory_does_not_grow_with_a_body() {
    let sandbox = Sandbox::begin();
    let server = sandbox.serve(&[]);
    let (piece, mut stream) = (vec![7; MIB], server.begin_put("/keys/a/large", 256 * MIB));
    (0..256).for_each(|_| stream.write_all(&piece).unwrap());
    Answer::read(stream).is(200);
    assert_eq!(server.get("/keys/a/large").unwrap().len(), 256 * MIB);
    let status = std::fs::read_to_string(format!("/proc/{}/status", server.process.pid())).unwrap();
    let peak = status.split_once("VmHWM:").unwrap().1.split_whitespace().next().unwrap();
    assert!(peak.parse::<usize>().unwrap() * KIB < 128 * MIB, "{peak} KiB");
}
