//! Keys that travel between hosts, and a server as the remote of others.

use std::fs;
use std::thread::scope;

use crate::servers::{Fault, HttpCache};
use crate::support::{Blob, MIB, Sandbox, eventually};

fn host(sandbox: &Sandbox, name: &str, remote: &str) -> Sandbox {
    let host = sandbox.with_store(name);
    host.configure("remote", remote);
    host
}

#[test]
fn what_a_tool_wrote_is_a_hit_on_a_host_that_shares_only_the_remote() {
    let (sandbox, http) = (Sandbox::begin(), HttpCache::start());
    fs::create_dir(sandbox.path("shared")).unwrap();
    let remotes = [http.url(), format!("file://{}", sandbox.path("shared").display())];
    for (n, remote) in remotes.iter().enumerate() {
        let [first, second] = ["a", "b"].map(|name| host(&sandbox, &format!("{name}{n}"), remote));
        let (writer, large) = (first.serve(&[]), Blob::seeded(1, 3 * MIB));
        writer.put("/keys/ccache/ab/cd", &large.bytes).is(200);
        writer.put("/keys/ccache/empty", "").is(200);
        writer.with_header("x-artifact-tag: signed").put("/v8/artifacts/1", "tar").is(200);
        first.run(&["push"]).ok();

        let reader = second.serve(&[]);
        assert!(reader.get("/keys/ccache/ab/cd") == Some(large.bytes));
        assert_eq!(reader.get("/keys/ccache/empty").unwrap(), b"");
        assert_eq!(
            reader.ask("GET", "/v8/artifacts/1").says("tar").header("x-artifact-tag"),
            Some("signed")
        );
        assert_eq!(second.status()["upload_queue"], 0);
    }
}

#[test]
fn a_put_never_waits_for_the_remote_and_misses_wait_side_by_side() {
    let (sandbox, remote) = (Sandbox::begin(), HttpCache::start());
    sandbox.configure("remote", &remote.url());
    let server = sandbox.serve(&[]);
    let (client, gate) = (&*server, remote.hold("GET", "/ac/"));
    scope(|scope| {
        for n in 0..16 {
            scope.spawn(move || assert_eq!(client.get(&format!("/keys/a/{n}")), None));
        }
        gate.await_arrivals(16);
        gate.open();
    });

    let _shut = remote.hold("", "");
    server.put("/keys/a/new", "body").is(200);
    assert_eq!(server.get("/keys/a/new").unwrap(), b"body");
    assert_ne!(sandbox.status()["upload_queue"], 0);
}

#[test]
fn an_outage_is_a_miss_to_a_tool_and_an_outage_to_another_host() {
    let (sandbox, remote) = (Sandbox::begin(), HttpCache::start());
    sandbox.configure("remote", &remote.url());
    let server = sandbox.serve(&[]);
    let (other, absent) =
        (sandbox.with_store("other").with_remote(&server, &sandbox.token(&[])), Blob::of("1"));
    other.run(&["has", &absent.hex]).exits(1);

    remote.fail("", "", Fault::Hangup);
    for n in 0..200 {
        assert_eq!(server.get(&format!("/keys/a/{n}")), None);
    }
    assert!(remote.requests().len() < 30, "each miss has asked a remote that is known to be down");
    assert_eq!(server.get(&format!("/cas/{}", Blob::of("2").hex)), None);
    other.run(&["has", &Blob::of("3").hex]).exits(2).says("424");
    server.put("/keys/a/b", "kept").is(200);

    remote.heal();
    sandbox.run(&["push"]).ok();
    assert_eq!(
        host(&sandbox, "third", &remote.url()).serve(&[]).get("/keys/a/b").unwrap(),
        b"kept"
    );
}

#[test]
fn a_body_that_is_damaged_here_comes_from_the_remote_and_a_wrong_one_there_is_a_miss() {
    let (sandbox, remote) = (Sandbox::begin(), HttpCache::start());
    sandbox.configure("remote", &remote.url());
    let (server, blob) = (sandbox.serve(&[]), Blob::of("the body"));
    server.put("/keys/a/b", &blob.bytes).is(200);
    sandbox.run(&["push"]).ok();
    sandbox.damage(&blob.hex);
    assert_eq!(server.get("/keys/a/b").unwrap(), blob.bytes);

    remote.insert(&format!("/cas/{}", blob.hex), "not that");
    assert_eq!(host(&sandbox, "other", &remote.url()).serve(&[]).get("/keys/a/b"), None);
}

/// Gives `host` a tree under a ref, a save and a key, and sends them.
fn fill(host: &Sandbox) {
    (0..100).for_each(|n| drop(host.write(format!("tree/{}/{n}", n % 7), n.to_string())));
    host.run(&["ref", "set", "tools", &host.put_tree("tree")]).ok();
    host.run(&["save", "deps-1", "tree"]).ok();
    host.serve(&[]).put("/keys/a/b", "body").is(200);
    host.run(&["push"]).ok();
}

fn finds_all(host: &Sandbox) {
    let (copy, restored) = (host.fresh_path("copy"), host.fresh_path("restored"));
    let script = format!(
        "digestfs get refs/tools {0}; diff -r tree {0}
        mkdir {1}; cd {1}; digestfs restore deps-2 tree --fallback deps- || [ $? = 1 ]; diff -r ../tree tree",
        copy.display(),
        restored.display()
    );
    host.shell(&script).ok();
    assert_eq!(host.serve(&[]).get("/keys/a/b").unwrap(), b"body");
}

#[test]
fn a_server_is_a_remote_for_refs_saves_packs_and_keys_and_passes_them_on() {
    let (sandbox, upstream) = (Sandbox::begin(), HttpCache::start());
    sandbox.configure("remote", &upstream.url());
    let server = sandbox.serve(&[]);
    fill(&sandbox.with_store("first").with_remote(&server, &sandbox.token(&[])));
    let reader = sandbox.token(&["--read-only"]);
    finds_all(&sandbox.with_store("second").with_remote(&server, &reader));
    finds_all(&sandbox);
    sandbox.run(&["push"]).ok();
    finds_all(&host(&sandbox, "beyond", &upstream.url()));

    let relay = host(&sandbox, "relay", &upstream.url());
    let relaying = relay.serve(&[]);
    finds_all(&sandbox.with_store("third").with_remote(&relaying, &relay.token(&[])));
    server.stop();
    sandbox.run(&["verify"]).ok();
}

#[test]
fn a_host_finds_what_was_stored_on_the_server_itself() {
    let sandbox = Sandbox::begin();
    (0..100).for_each(|n| drop(sandbox.write(format!("tree/{}/{n}", n % 7), n.to_string())));
    sandbox.run(&["ref", "set", "tools", &sandbox.put_tree("tree")]).ok();
    sandbox.run(&["save", "deps-1", "tree"]).ok();
    let server = sandbox.serve(&[]);
    server.put("/keys/a/b", "body").is(200);
    finds_all(&sandbox.with_store("other").with_remote(&server, &sandbox.token(&[])));
}

#[test]
fn two_servers_that_name_each_other_share_all_and_come_to_rest() {
    let sandbox = Sandbox::begin();
    let (left, right) = (sandbox.with_store("left"), sandbox.with_store("right"));
    let serve = |host: &Sandbox, peer: &Sandbox| {
        host.with_variable("DIGESTFS_TOKEN", peer.token(&[])).serve(&[])
    };
    let (at_left, at_right) = (serve(&left, &right), serve(&right, &left));
    let left = left.with_remote(&at_right, &right.token(&[]));
    let right = right.with_remote(&at_left, &left.token(&[]));
    eventually("both have read their settings", || {
        let probe = fastrand::u64(..);
        at_left.put(&format!("/keys/a/l{probe}"), "l").is(200);
        at_right.put(&format!("/keys/a/r{probe}"), "r").is(200);
        at_right.get(&format!("/keys/a/l{probe}")).or(at_left.get(&format!("/keys/a/r{probe}")));
        left.status()["uploaded"] != 0 && right.status()["uploaded"] != 0
    });

    assert_eq!(at_left.get("/keys/a/absent"), None);
    left.run(&["has", &Blob::of("absent").hex]).exits(1);
    right.run(&["ref", "get", "absent"]).exits(1);
    fill(&left);
    right.run(&["push"]).ok();
    left.run(&["push"]).ok();
    eventually("both queues are empty", || {
        [&left, &right, &left].iter().all(|host| host.status()["upload_queue"] == 0)
    });
    finds_all(&right);
}

#[test]
fn a_ref_that_a_host_has_replaced_does_not_come_back() {
    let sandbox = Sandbox::begin();
    let (old, new, server) = (Blob::of("old"), Blob::of("new"), sandbox.serve(&[]));
    let other = sandbox.with_store("other").with_remote(&server, &sandbox.token(&[]));
    for (host, blob) in [(&*sandbox, &old), (&other, &new)] {
        host.put(blob);
        host.run(&["ref", "set", "main", &blob.hex]).ok();
    }
    other.run(&["push"]).ok();
    // As eviction may.
    sandbox.shell("find store/keys ! -type d -delete").ok();
    assert!(sandbox.run(&["ref", "get", "main"]).ok().stdout.contains(&new.hex));
}

#[test]
fn a_write_on_a_route_too_long_to_show_a_loop_is_refused() {
    let sandbox = Sandbox::begin();
    let (server, path) = (sandbox.serve(&[]), format!("/ac/{}", Blob::of("action").hex));
    server.with_header("digestfs-route: a,b,c,d").put(&path, [0x20, 1]).is(400).says("chain");
    server.with_header("digestfs-route: a,b,c").put(&path, [0x20, 1]).is(200);
}

#[test]
fn a_host_sends_its_action_results_while_the_servers_own_remote_is_down() {
    let (sandbox, upstream) = (Sandbox::begin(), HttpCache::start());
    sandbox.configure("remote", &upstream.url());
    upstream.fail("", "", Fault::Hangup);
    let (server, path) = (sandbox.serve(&[]), format!("/ac/{}", Blob::of("action").hex));
    let other = sandbox.with_store("other").with_remote(&server, &sandbox.token(&[]));
    other.serve(&[]).put(&path, [0x20, 1]).is(200);
    other.run(&["push"]).ok();
    assert_eq!(server.get(&path).unwrap(), [0x20, 1]);
}

#[test]
fn the_upload_of_a_saved_tree_does_not_roll_its_key_back() {
    let test = Sandbox::begin();
    let server = test.serve(&[]);
    let host = test.with_store("host").with_remote(&server, &test.token(&[]));
    let script = "echo old >out; tree=$(digestfs save key out --no-wait); digestfs ref set --no-wait name ${tree%% *}
        echo new >out; digestfs save key out; digestfs push; rm out";
    host.shell(script).ok();
    assert_eq!(test.shell("digestfs restore key out >&2; cat out").ok().stdout, "new\n");
}

#[test]
fn a_server_passes_on_a_file_that_it_has_only_unpacked() {
    let (test, bucket, blob) =
        (Sandbox::begin(), crate::servers::HttpCache::start(), Blob::of("member"));
    test.configure("remote", &bucket.url());
    let server = test.serve(&[]);
    let host = test.with_store("host").with_remote(&server, &test.token(&[]));
    host.write("tree/file", &blob.bytes);
    host.run(&["put", "--ref", "name", "tree"]).ok();
    test.run(&["fetch", "refs/name"]).ok();
    host.run(&["put", "tree/file"]).ok();
    test.run(&["push"]).ok();
    assert_eq!(bucket.entry(&format!("/cas/{}", blob.hex)), Some(blob.bytes));
}
