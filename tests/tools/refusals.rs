//! Bad requests get a status and a cause, and change nothing.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};

use base64::prelude::{BASE64_STANDARD, Engine};

use crate::support::{Answer, Blob, MIB, Sandbox, eventually};

#[test]
fn every_route_needs_a_token_and_every_write_one_that_may() {
    let sandbox = Sandbox::begin();
    let server = sandbox.serve(&[]);
    let (token, reader) = (sandbox.token(&[]), server.with_token(&sandbox.token(&["--read-only"])));
    let blob = Blob::of([0x20, 1]);
    let [cas, ac] = ["cas", "ac"].map(|route| format!("/{route}/{}", blob.hex));
    for path in [&*cas, &ac, "/keys/a/b", "/v8/artifacts/a", "/v1/cache/a"] {
        let strangers =
            ["", &token[1..], &format!("{token}0")].map(|token| server.with_token(token));
        for stranger in strangers.iter().chain([&server.anonymous()]) {
            assert!(stranger.ask("GET", path).is(401).header("www-authenticate").is_some());
            stranger.put(path, &blob.bytes).is(401);
        }
        reader.put(path, &blob.bytes).is(403);
        assert_eq!(reader.get(path), None);
        server.put(path, &blob.bytes).is(200);
        reader.ask("DELETE", path).is(403);
        assert_eq!(reader.get(path).unwrap(), blob.bytes);
    }
    let login = BASE64_STANDARD.encode(format!("anyone:{token}"));
    server
        .anonymous()
        .with_header(&format!("Authorization: Basic {login}"))
        .put("/keys/a/c", "")
        .is(200);
}

#[test]
fn a_read_only_server_takes_no_write_and_an_open_one_stays_on_loopback() {
    let sandbox = Sandbox::begin();
    sandbox.serve(&["--read-only"]).put("/keys/a/b", "x").is(403);
    let open = sandbox.serve(&["--no-auth"]);
    open.anonymous().put("/keys/a/b", "x").is(200);
    assert!(sandbox.run(&["status"]).ok().stdout.contains(", needs no token"));
    sandbox.run(&["serve", "--listen", &open.address]).exits(2).says("cannot listen");
    sandbox.run(&["serve", "--no-auth", "--listen", "0.0.0.0:0"]).exits(2).says("loopback");
}

#[test]
fn a_bad_path_is_refused_with_its_cause() {
    let sandbox = Sandbox::begin();
    let server = sandbox.serve(&[]);
    let longest = format!("/keys/a/{}", "x".repeat(1024));
    for (path, status, cause) in [
        ("/keys/a/../b", 400, ".."),
        ("/keys/a/%2e%2e/b", 400, ".."),
        ("/keys/a/b%2Fc", 400, "slash"),
        ("/keys/a/b%00c", 400, "control"),
        ("/keys/a/b%0Ac", 400, "control"),
        ("/keys/a/%FF", 400, "UTF-8"),
        ("/keys/a%22b/c", 400, "space"),
        ("/keys/saves/a", 403, "saves"),
        ("/cas/ABC", 400, "hex"),
        ("/elsewhere", 404, "routes"),
        (&format!("{longest}x"), 414, "1,024"),
    ] {
        server.put(path, "x").is(status).says(cause);
        server.ask("GET", path).is(status);
    }
    assert_eq!(sandbox.status()["objects"], 0);
    server.put(&longest, "x").is(200);
    assert_eq!(server.get(&longest).unwrap(), b"x");
}

#[test]
fn a_body_that_is_wrong_cut_or_malformed_changes_nothing() {
    let sandbox = Sandbox::begin();
    let server = sandbox.serve(&[]);
    let claimed = format!("/cas/{}", Blob::of("right").hex);
    server.put(&claimed, "wrong").is(400);
    assert_eq!(server.get(&claimed), None);

    server.put("/keys/a/b", "before").is(200);
    let chunked = || server.with_header("Transfer-Encoding: chunked").begin("PUT", "/keys/a/b");
    for (mut stream, sent) in [
        (server.begin_put("/keys/a/b", 10), b"short".to_vec()),
        (server.begin_put("/keys/a/b", 4 * MIB), vec![1; 3 * MIB]),
        (chunked(), b"3\r\none\r\n".to_vec()),
        (chunked(), b"3\r\none\r\nzz\r\n".to_vec()),
    ] {
        stream.write_all(&sent).unwrap();
        stream.shutdown(Shutdown::Write).unwrap();
        Answer::read(stream).is(400).says("cut short");
        assert_eq!(server.get("/keys/a/b").unwrap(), b"before");
    }
    let status = sandbox.status();
    assert_eq!((&status["objects"], &status["staged_bytes"]), (&1.into(), &0.into()));
}

#[test]
fn a_body_that_can_never_fit_is_refused_before_it_is_sent() {
    let sandbox = Sandbox::begin();
    sandbox.configure("max-size", "8M");
    let server = sandbox.serve(&[]);
    server.put("/keys/a/kept", "kept").is(200);
    Answer::read(server.begin_put("/keys/a/b", 9 * MIB)).is(413).says("max-size");
    assert_eq!(server.get("/keys/a/kept").unwrap(), b"kept");
}

#[test]
fn connections_past_the_limit_are_told_to_come_back() {
    let sandbox = Sandbox::begin();
    // It takes a quarter as many connections as it may have descriptors.
    let script = "ulimit -n 128; exec digestfs serve --no-auth --listen 127.0.0.1:0";
    let daemon = sandbox.spawn(sandbox.program("sh").args(["-c", script]));
    eventually("it serves", || daemon.stderr_so_far().contains("serving"));
    let client = crate::support::Client::of(&daemon.stderr_so_far(), "");
    let connect = || TcpStream::connect(&client.address).unwrap();
    let crowd = Vec::from_iter((0..32).map(|_| connect()));
    assert_eq!(Answer::read(connect()).is(503).header("Retry-After"), Some("1"));
    client.put("/keys/a/b", vec![1; MIB]).is(503);
    drop(crowd);
    eventually("there is room again", || {
        let mut status = [0; 12];
        client.begin("GET", "/keys/a/b").read_exact(&mut status).is_ok() && status.ends_with(b"404")
    });
}

#[test]
#[ignore = "waits out the server's patience of 20 seconds"]
fn clients_that_idle_drip_or_stop_reading_are_given_up() {
    let sandbox = Sandbox::begin();
    let server = sandbox.serve(&[]);
    let large = Blob::seeded(1, 64 * MIB);
    server.put("/keys/a/large", &large.bytes).is(200);
    let mut idle = TcpStream::connect(&server.address).unwrap();
    let _unread = server.begin("GET", "/keys/a/large");
    let mut dripping = server.begin_put("/keys/a/b", MIB);
    dripping.write_all(b"x").unwrap();
    eventually("the body is held", || sandbox.status()["held_bytes"] != 0);

    Answer::read(dripping).is(408);
    idle.read_to_end(&mut Vec::new()).unwrap();
    eventually("the hold has ended", || sandbox.status()["held_bytes"] == 0);
    assert_eq!(server.get("/keys/a/b"), None);
}
