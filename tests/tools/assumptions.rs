//! What clients assume beyond their protocols.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::{Duration, SystemTime};

use crate::support::{Answer, Blob, Client, KIB, MIB, Sandbox};

fn field(number: u8, bytes: &[u8]) -> Vec<u8> {
    [&[number << 3 | 2, bytes.len().try_into().unwrap()], bytes].concat()
}

/// A message with a name, and in the field `number` the digest of `blob`.
fn naming(number: u8, blob: &Blob) -> Vec<u8> {
    let digest = [field(1, blob.hex.as_bytes()), vec![2 << 3, blob.bytes.len() as u8]].concat();
    [field(1, b"out"), field(number, &digest)].concat()
}

#[test]
fn a_hit_of_an_action_renews_its_outputs_and_is_a_miss_without_one() {
    let sandbox = Sandbox::begin();
    let mount = sandbox.mount(&["--bazel", "--listen", "127.0.0.1:0"]);
    let client = Client::of(&mount.log(), &sandbox.token(&[]));
    for (number, by_http) in [(0, true), (1, false), (2, true), (3, false)] {
        let [file, member, action] = ["f", "m", "a"].map(|it| Blob::of(format!("{it}{number}")));
        let tree = Blob::of(field(1, &field(1, &naming(2, &member))));
        let result = [field(2, &naming(2, &file)), field(3, &naming(3, &tree))].concat();
        let (outputs, long_ago) = ([&file, &member, &tree], Duration::from_secs(86400));
        let stored = |blob: &Blob| fs::File::open(sandbox.object_file(&blob.hex)).unwrap();
        for output in outputs {
            sandbox.put(output);
            stored(output).set_modified(SystemTime::now() - long_ago).unwrap();
        }
        client.put(&format!("/ac/{}", action.hex), &result).is(200);
        let hits = || match by_http {
            true => client.get(&format!("/ac/{}", action.hex)).is_some(),
            false => fs::read(mount.path(format!("bazel/ac/{:.2}/{0}", action.hex))).is_ok(),
        };
        assert!(hits());
        let age = |blob| stored(blob).metadata().unwrap().modified().unwrap().elapsed().unwrap();
        crate::support::eventually("they are renewed", || {
            outputs.iter().all(|it| age(it) < long_ago)
        });
        sandbox.run(&["rm", &outputs[number / 2].hex]).ok();
        crate::support::eventually("it is a miss", || !hits());
    }
}

#[test]
fn an_instance_name_may_come_before_bazels_routes() {
    let sandbox = Sandbox::begin();
    let (server, blob) = (sandbox.serve(&[]), Blob::of([0x20, 1]));
    for route in ["cas", "ac"] {
        server.put(&format!("/team/a/{route}/{}", blob.hex), &blob.bytes).is(200);
        assert_eq!(server.get(&format!("/{route}/{}", blob.hex)).unwrap(), blob.bytes);
    }
}

#[test]
fn nx_hears_why_it_is_refused_and_writes_an_entry_once() {
    let sandbox = Sandbox::begin();
    let server = sandbox.serve(&[]);
    let refused = server.with_token("stale").ask("GET", "/v1/cache/a").is(401).says("token");
    assert_eq!(refused.header("content-type"), Some("text/plain"));
    server.put("/v1/cache/a", "first").is(200);
    server.put("/v1/cache/a", "second").is(409);
    assert_eq!(server.get("/v1/cache/a").unwrap(), b"first");
    sandbox.damage(&Blob::of("first").hex);
    assert_eq!(server.get("/v1/cache/a"), None);
    server.put("/v1/cache/a", "third").is(200);
}

#[test]
fn a_body_that_cannot_fit_stops_neither_gradle_nor_nx() {
    let sandbox = Sandbox::begin();
    sandbox.configure("max-size", "8M");
    let server = sandbox.serve(&[]);
    for (path, status) in [("/keys/gradle/a", 202), ("/v1/cache/a", 403)] {
        let mut stream = server.begin_put(path, 9 * MIB);
        stream.write_all(&vec![1; 9 * MIB]).unwrap();
        Answer::read(stream).is(status).says("max-size");
        assert_eq!(server.get(path), None);
    }
}

#[test]
fn a_refused_put_announces_that_its_connection_ends() {
    let sandbox = Sandbox::begin();
    let server = sandbox.serve(&[]);
    let mut stream = TcpStream::connect(&server.address).unwrap();
    stream
        .write_all(b"PUT /keys/a/b HTTP/1.1\r\nHost: x\r\nContent-Length: 99999\r\n\r\n")
        .unwrap();
    assert_eq!(Answer::read(stream).is(401).header("connection"), Some("close"));
}

#[test]
#[ignore = "reads for longer than the server's patience of 20 seconds"]
fn a_client_that_reads_slowly_and_steadily_is_served() {
    let sandbox = Sandbox::begin();
    let (server, large) = (sandbox.serve(&[]), Blob::seeded(1, 32 * MIB));
    server.put("/keys/a/large", &large.bytes).is(200);
    let (mut stream, mut start) = (server.begin("GET", "/keys/a/large"), vec![0; 25 * 30 * KIB]);
    for piece in start.chunks_mut(3 * KIB) {
        stream.read_exact(piece).unwrap();
        std::thread::sleep(Duration::from_millis(100));
    }
    assert!(Answer::read(start.chain(stream)).is(200).body == large.bytes);
}

#[test]
#[ignore = "needs root"]
fn what_answers_the_network_may_not_mount() {
    let sandbox = Sandbox::begin();
    let (server, mount) = (sandbox.serve(&[]), sandbox.mount(&["--listen", "127.0.0.1:0"]));
    let may_mount = |process: std::path::PathBuf| {
        fs::read_dir(process.join("task")).unwrap().flatten().any(|task| {
            let status = fs::read_to_string(task.path().join("status")).unwrap_or_default();
            let set = status.lines().find_map(|line| line.strip_prefix("CapPrm:\t"));
            set.is_some_and(|set| u64::from_str_radix(set, 16).unwrap() & 1 << 21 != 0)
        })
    };
    assert!(!may_mount(format!("/proc/{}", server.process.pid()).into()));
    let workers = crate::support::Relative::children_of(mount.daemon.pid());
    assert_eq!(workers.iter().map(|it| may_mount(it.proc(""))).filter(|may| !may).count(), 1);
}
