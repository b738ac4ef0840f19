//! Requests beside each other, beside eviction, and beside a crash.

use std::io::{Read, Write};
use std::thread::scope;

use rustix::process::Signal;

use crate::support::{Answer, Blob, KIB, MIB, Sandbox, eventually};

#[test]
fn of_two_puts_of_one_key_the_one_that_ends_last_wins_whole() {
    let sandbox = Sandbox::begin();
    let server = sandbox.serve(&[]);
    let (slow, quick) = (Blob::seeded(1, 4 * MIB), Blob::seeded(2, 4 * MIB));
    let mut stream = server.begin_put("/keys/a/b", 4 * MIB);
    stream.write_all(&slow.bytes[..3 * MIB]).unwrap();
    assert!(server.get("/keys/a/b").is_none());
    server.put("/keys/a/b", &quick.bytes).is(200);
    assert!(server.get("/keys/a/b") == Some(quick.bytes));
    stream.write_all(&slow.bytes[3 * MIB..]).unwrap();
    Answer::read(stream).is(200);
    assert!(server.get("/keys/a/b") == Some(slow.bytes));
}

#[test]
fn a_body_is_held_until_its_last_byte_is_sent() {
    let sandbox = Sandbox::begin();
    let server = sandbox.serve(&[]);
    let blob = Blob::seeded(1, 64 * MIB);
    server.put("/keys/a/b", &blob.bytes).is(200);
    let (mut stream, mut first) = (server.begin("GET", "/keys/a/b"), [0; 1]);
    stream.read_exact(&mut first).unwrap();
    sandbox.configure("max-size", "1M");
    sandbox.run(&["gc"]).exits_within(0..=1);
    assert!(sandbox.stores(&blob));
    assert!(Answer::read(first.chain(stream)).is(200).body == blob.bytes);
    eventually("it is evicted", || !sandbox.stores(&blob));
    assert!(server.get("/keys/a/b").is_none());
}

#[test]
fn a_get_saves_a_body_that_eviction_has_chosen() {
    let sandbox = Sandbox::begin();
    let (still, background) = sandbox.steered();
    background.set_background(false);
    let server = still.serve(&[]);
    let blob = Blob::seeded(1, 64 * MIB);
    server.put("/keys/a/b", &blob.bytes).is(200);
    sandbox.configure("max-size", "1M");
    let (collector, failpoints) = sandbox.steered();
    let chosen = failpoints.pause("victim-chosen");
    let mut gc = collector.start(&["gc"]);
    chosen.wait_until_reached();
    let (mut stream, mut first) = (server.begin("GET", "/keys/a/b"), [0; 1]);
    stream.read_exact(&mut first).unwrap();
    chosen.resume();
    gc.wait().exits_within(0..=1);
    assert!(sandbox.stores(&blob));
    assert!(Answer::read(first.chain(stream)).is(200).body == blob.bytes);
}

#[test]
fn the_limit_holds_and_no_byte_is_wrong_while_every_route_writes() {
    let sandbox = Sandbox::begin();
    sandbox.configure("max-size", "8M");
    let server = sandbox.serve(&[]);
    let client = &*server;
    scope(|scope| {
        let routes = ["/keys/ccache/", "/keys/gradle/", "/v8/artifacts/", "/v1/cache/", "/cas/"];
        let writers = routes.repeat(2).into_iter().enumerate().map(|(writer, route)| {
            scope.spawn(move || {
                for n in 0..40 {
                    let blob = Blob::seeded((writer * 100 + n) as u64, (1 + n * 13) * KIB);
                    let path = format!("{route}{}", blob.hex);
                    client.put(&path, &blob.bytes).is(200);
                    assert!(client.get(&path).is_none_or(|body| body == blob.bytes));
                }
            })
        });
        let writers = Vec::from_iter(writers);
        while !writers.iter().all(|writer| writer.is_finished()) {
            let usage = sandbox.status()["usage_bytes"].as_u64().unwrap();
            // A body counts twice while it is being published.
            assert!(usage <= (8 * MIB + writers.len() * 512 * KIB) as u64, "{usage}");
        }
    });
    server.stop();
    assert!(sandbox.status()["usage_bytes"].as_u64().unwrap() <= 8 * MIB as u64);
    sandbox.run(&["verify"]).ok();
}

#[test]
fn a_crowd_of_writers_shares_its_syncs_and_a_kill_loses_no_success() {
    let sandbox = Sandbox::begin();
    let (steered, failpoints) = sandbox.steered();
    failpoints.set_background(false);
    let server = steered.serve(&[]);
    let client = &*server;
    scope(|scope| {
        let syncing = [0, 1, 2].map(|n| {
            let pause = failpoints.pause("sync-alone");
            scope.spawn(move || client.put(&format!("/keys/b/{n}"), format!("first {n}")).is(200));
            pause.wait_until_reached();
            pause
        });
        failpoints.watch_disk();
        client.put("/keys/b/3", "the fourth").is(200);
        let first = failpoints.disk_log().into_iter().find(|line| line.starts_with("sync"));
        assert!(
            first.as_ref().is_some_and(|it| it.starts_with("sync the filesystem")),
            "{first:?}"
        );
        drop(syncing);
        for writer in 0..32 {
            scope.spawn(move || {
                for n in writer * 8..writer * 8 + 8 {
                    client.put(&format!("/keys/a/{n}"), n.to_string()).is(200);
                }
            });
        }
    });
    server.process.signal(Signal::KILL);
    let server = sandbox.serve(&[]);
    for n in 0..256 {
        assert_eq!(server.get(&format!("/keys/a/{n}")).unwrap(), n.to_string().as_bytes());
    }
}

#[test]
fn a_disk_that_fails_when_the_tokens_are_read_again_refuses_no_token() {
    let sandbox = Sandbox::begin();
    let (steered, failpoints) = sandbox.steered();
    let server = steered.serve(&[]);
    server.put("/keys/a/b", "body").is(200);
    failpoints.fail_disk(1, libc::EIO, "forever");
    eventually("the tokens are read again", || {
        assert_ne!(server.ask("GET", "/keys/a/b").status, 401);
        failpoints.disk_log().iter().any(|line| line.ends_with("/token\""))
    });
    failpoints.heal_disk();
    assert_eq!(server.get("/keys/a/b").unwrap(), b"body");
}

#[test]
fn a_disk_that_fails_at_any_step_of_a_put_leaves_the_old_body_or_the_new() {
    let sandbox = Sandbox::begin();
    let (steered, failpoints) = sandbox.steered();
    failpoints.set_background(false);
    let server = steered.serve(&[]);
    for nth in 1.. {
        let (old, new) = (format!("old {nth}"), format!("new {nth}"));
        server.put("/keys/a/b", &old).is(200);
        failpoints.fail_disk(nth, libc::EIO, "once");
        let is_stored = server.put("/keys/a/b", &new).status == 200;
        let steps = failpoints.disk_log().len();
        failpoints.heal_disk();
        let found = server.get("/keys/a/b").unwrap();
        assert!(found == new.as_bytes() || (!is_stored && found == old.as_bytes()), "step {nth}");
        if steps < nth {
            assert!(is_stored && nth > 4);
            break;
        }
    }
    server.stop();
    sandbox.run(&["verify"]).ok();
}
