//! Removals reach the fleet, and writes keep their order, on every kind of remote.

use std::fs;

use rustix::process::Signal;

use super::{MINUTE, join, restored, save, scoped};
use crate::servers::{Azurite, HttpCache, Minio};
use crate::support::{Blob, Failpoints, Sandbox, eventually};

type Scenario = fn(&dyn Fn() -> Sandbox, &Failpoints);

const SCENARIOS: [Scenario; 3] =
    [a_removal_holds_everywhere, a_purge_ends_what_was_written_so_far, the_later_write_wins];

fn set_ref(host: &Sandbox, flags: &str, text: &str) {
    host.shell(&format!("printf {text} | digestfs put {flags} -")).ok();
}

fn read_ref(host: &Sandbox, name: &str) -> String {
    host.run(&["get", &format!("refs/{name}")]).exits_within(0..=1).stdout
}

fn a_removal_holds_everywhere(new_host: &dyn Fn() -> Sandbox, clock: &Failpoints) {
    let [writer, reader, late, remover] = [(); 4].map(|()| scoped(&new_host(), "app"));
    save(&writer, "deps-1", "bad").ok();
    set_ref(&writer, "--ref nightly", "bad");
    save(&late, "--no-wait deps-1", "late").ok();
    set_ref(&late, "--no-wait --ref nightly", "late");
    let reads = |host: &Sandbox| {
        restored(host, "deps-1")
            + &restored(host, "none --fallback deps-")
            + &read_ref(host, "nightly")
    };
    assert_eq!(reads(&reader), "badbadbad");

    remover.shell("digestfs key rm deps-1; digestfs ref rm nightly").ok();
    remover.run(&["key", "rm", "deps-1"]).exits(1);
    late.run(&["push"]).ok();
    writer.run(&["push", "--all"]).ok();
    clock.set_clock_ahead(MINUTE);
    for host in [&writer, &reader, &late, &remover, &scoped(&new_host(), "app")] {
        assert_eq!(restored(host, "none --fallback deps-") + &reads(host), "");
    }
    save(&reader, "deps-1", "good").ok();
    clock.set_clock_ahead(2 * MINUTE);
    assert_eq!(restored(&remover, "deps-1"), "good");

    // From below, a removal only hides it.
    scoped(&remover, "app/pr-7").run(&["key", "rm", "deps-1"]).ok();
    assert_eq!(
        ["app/pr-7", "app/pr-8"].map(|scope| reads(&scoped(&new_host(), scope))),
        ["", "goodgood"]
    );
    reader.run(&["key", "rm", "--local", "deps-1"]).ok();
    assert_eq!(reads(&scoped(&new_host(), "app")), "goodgood");
}

fn a_purge_ends_what_was_written_so_far(new_host: &dyn Fn() -> Sandbox, clock: &Failpoints) {
    clock.set_clock_ahead(3 * MINUTE);
    let [writer, late, remover] = [(); 3].map(|()| new_host());
    let (server, action) = (writer.serve(&[]), format!("/ac/{}", Blob::of("action").hex));
    let entries = ["/keys/ccache/a", &action, "/keys/go/a"];
    entries.iter().for_each(|path| drop(server.put(path, "bad").is(200)));
    [("/", "npm-1"), ("/", "pip-1"), ("lib", "npm-2")]
        .into_iter()
        .for_each(|(scope, key)| drop(save(&scoped(&writer, scope), key, "old").ok()));
    writer.run(&["push"]).ok();
    save(&late, "--no-wait npm-3", "late").ok();

    remover.shell("digestfs key rm --all npm-; digestfs key rm --all --space ccache; digestfs key rm --all --space bazel").ok();
    late.run(&["push", "--all"]).ok();
    clock.set_clock_ahead(4 * MINUTE);
    for host in [&writer, &late, &new_host()] {
        assert_eq!(
            ["none --fallback npm-", "npm-1", "pip-1"].map(|key| restored(host, key)),
            ["", "", "old"]
        );
        assert_eq!(restored(&scoped(host, "lib"), "npm-2"), "old");
        let server = host.serve(&[]);
        assert_eq!(entries.map(|path| server.get(path).is_some()), [false, false, true]);
    }
    entries.iter().for_each(|path| drop(server.put(path, "good").is(200)));
    writer.run(&["push"]).ok();
    let other = new_host().serve(&[]);
    assert_eq!(entries.map(|path| other.get(path).unwrap()), [b"good"; 3]);
}

fn the_later_write_wins(new_host: &dyn Fn() -> Sandbox, clock: &Failpoints) {
    clock.set_clock_ahead(5 * MINUTE);
    let [early, later] = [(); 2].map(|()| new_host());
    for (host, flags, text) in [(&early, "--no-wait", "early"), (&later, "", "later")] {
        save(host, &format!("{flags} order/same"), text).ok();
        save(host, &format!("{flags} order/{text}"), text).ok();
        set_ref(host, &format!("{flags} --ref order"), text);
    }
    early.run(&["push"]).ok();
    for host in [&early, &later, &new_host()] {
        assert_eq!(
            [
                restored(host, "order/same"),
                restored(host, "none --fallback order/"),
                read_ref(host, "order")
            ],
            ["later"; 3]
        );
    }
}

fn on_remote(test: &Sandbox, remote: impl FnOnce(&Sandbox) -> (Sandbox, String)) {
    let (sandbox, clock) = test.steered();
    let (sandbox, address) = remote(&sandbox);
    SCENARIOS.iter().for_each(|scenario| scenario(&|| join(&sandbox, &address), &clock));
}

#[test]
fn on_an_http_cache() {
    let (test, server) = (Sandbox::begin(), HttpCache::start());
    on_remote(&test, |it| (it.clone(), server.url()));
}

#[test]
fn on_a_directory() {
    let test = Sandbox::begin();
    fs::create_dir(test.path("remote")).unwrap();
    on_remote(&test, |it| (it.clone(), format!("file://{}", it.path("remote").display())));
}

#[test]
fn on_a_digestfs_server() {
    let (test, mut kept) = (Sandbox::begin(), None);
    on_remote(&test, |it| {
        (it.with_variable("DIGESTFS_TOKEN", it.token(&[])), kept.insert(it.serve(&[])).url())
    });
}

#[test]
#[ignore = "needs minio"]
fn on_s3() {
    let (test, minio) = (Sandbox::begin(), Minio::start());
    let with_keys = |it: &Sandbox| {
        minio
            .environment()
            .iter()
            .fold(it.clone(), |host, (name, value)| host.with_variable(name, value))
    };
    on_remote(&test, |it| (with_keys(it), format!("s3://{}/ci", Minio::BUCKET)));
}

#[test]
#[ignore = "needs Azurite"]
fn on_azure() {
    let (test, azurite) = (Sandbox::begin(), Azurite::start());
    on_remote(&test, |it| {
        (
            it.with_variable("AZURE_STORAGE_CONNECTION_STRING", azurite.connection_string()),
            format!("az://{}/ci", Azurite::CONTAINER),
        )
    });
}

#[test]
fn a_push_that_is_held_up_in_its_last_step_does_not_roll_the_fleet_back_for_good() {
    let (test, server) = (Sandbox::begin(), HttpCache::start());
    let (sandbox, failpoints) = test.steered();
    let [slow, other] = [(); 2].map(|()| join(&sandbox, &server.url()));
    set_ref(&slow, "--no-wait --ref name", "old");
    let pause = failpoints.pause("name-compared");
    let mut push = slow.start(&["push"]);
    pause.wait_until_reached();
    set_ref(&other, "--ref name", "new");
    pause.resume();
    push.wait().ok();
    failpoints.set_clock_ahead(MINUTE);
    assert_eq!(read_ref(&other, "name"), "new");
    other.run(&["push"]).ok();
    assert_eq!(
        [read_ref(&slow, "name"), read_ref(&join(&sandbox, &server.url()), "name")],
        ["new"; 2]
    );
}

#[test]
#[ignore = "waits 10 seconds for the takeover"]
fn a_push_that_is_stopped_sends_again_what_it_has_overwritten() {
    let (test, server) = (Sandbox::begin(), HttpCache::start());
    let (host, failpoints) = join(&test, &server.url()).steered();
    set_ref(&host, "--no-wait --ref name", "old");
    let pause = failpoints.pause("name-compared");
    let mut push = host.start(&["push"]);
    pause.wait_until_reached();
    push.signal(Signal::STOP);
    set_ref(&host, "--ref name", "new");
    pause.resume();
    push.signal(Signal::CONT);
    push.wait().ok();
    assert_eq!(read_ref(&join(&test, &server.url()), "name"), "new");
}

#[test]
fn a_mounts_first_read_of_an_old_ref_is_fresh_unless_the_remote_is_down() {
    let (test, server) = (Sandbox::begin(), HttpCache::start());
    let (sandbox, clock) = test.steered();
    let (writer, mount) = (join(&sandbox, &server.url()), join(&sandbox, &server.url()).mount(&[]));
    for (days, text) in [(0, "yesterday"), (1, "today")] {
        clock.set_clock_ahead(days * 1440 * MINUTE);
        set_ref(&writer, "--ref nightly", text);
        assert_eq!(fs::read_to_string(mount.path("refs/nightly")).unwrap(), text);
    }
    clock.set_clock_ahead(3000 * MINUTE);
    server.fail("", "", crate::servers::Fault::Hangup);
    assert_eq!(fs::read_to_string(mount.path("refs/nightly")).unwrap(), "today");
}

#[test]
fn one_entry_of_a_tool_is_removed_on_every_host() {
    let (test, remote) = (Sandbox::begin(), HttpCache::start());
    let (sandbox, clock) = test.steered();
    let (host, hex) = (join(&sandbox, &remote.url()), Blob::of("action").hex);
    let (server, paths) = (host.serve(&[]), ["/keys/ccache/a".into(), format!("/ac/{hex}")]);
    paths.iter().for_each(|path| drop(server.put(path, "bad").is(200)));
    host.run(&["push"]).ok();
    join(&sandbox, &remote.url())
        .shell(&format!("digestfs key rm --space ccache a; digestfs key rm --space bazel {hex}"))
        .ok();
    clock.set_clock_ahead(MINUTE);
    eventually("the hits end", || paths.iter().all(|path| server.get(path).is_none()));
}

#[test]
fn a_write_over_a_removal_never_uncovers_what_that_hid() {
    let test = Sandbox::begin();
    let (steered, failpoints) = test.steered();
    let [reading, writing] = [&steered, &test].map(|host| host.serve(&[]));
    let token = test.token(&["--scope", "app/pr-7"]);
    writing.put("/keys/tool/key", "bad").is(200);
    test.run(&["key", "rm", "key", "--space", "tool", "--scope", "app/pr-7"]).ok();
    std::thread::scope(|scope| {
        let in_its_scope = failpoints.pause("name-missed");
        let read = scope.spawn(|| reading.with_token(&token).get("/keys/tool/key"));
        in_its_scope.wait_until_reached();
        let in_the_next = in_its_scope.resume_until_next();
        in_the_next.wait_until_reached();
        writing.with_token(&token).put("/keys/tool/key", "good").is(200);
        in_the_next.resume();
        assert_eq!(read.join().unwrap().as_deref(), Some(&b"good"[..]));
    });
}

#[test]
fn two_purges_that_cross_both_hold() {
    let (test, server) = (Sandbox::begin(), HttpCache::start());
    let new_host = || join(&test, &server.url());
    for key in ["npm-1", "pip-1"] {
        save(&new_host(), key, "bad").ok();
    }
    let held = ["npm-", "pip-"].map(|prefix| {
        let (host, failpoints) = new_host().steered();
        let (pause, remover) =
            (failpoints.pause("name-compared"), host.start(&["key", "rm", "--all", prefix]));
        pause.wait_until_reached();
        (pause, failpoints.pause("purge-written"), remover)
    });
    let held = held.map(|(compared, written, remover)| {
        compared.resume();
        written.wait_until_reached();
        (written, remover)
    });
    for mut remover in held.map(|(_resumed, remover)| remover) {
        remover.wait().ok();
    }
    assert_eq!(["npm-1", "pip-1"].map(|key| restored(&new_host(), key)), ["", ""]);
}

#[test]
fn a_clock_that_is_ahead_neither_loses_its_removal_nor_blocks_later_writes() {
    let (test, server) = (Sandbox::begin(), HttpCache::start());
    let [(ahead, its_clock), (other, clock)] =
        [(); 2].map(|()| join(&test, &server.url()).steered());
    save(&ahead, "key", "bad").ok();
    save(&other, "--no-wait key", "queued").ok();
    clock.set_clock_ahead(1440 * MINUTE);
    its_clock.set_clock_ahead(1450 * MINUTE);
    ahead.shell("digestfs key rm key; digestfs key rm --all npm-").ok();
    other.shell("digestfs push; digestfs key rm --all pip-").ok();
    save(&other, "npm-1", "good").ok();
    clock.set_clock_ahead(1442 * MINUTE);
    assert_eq!(["key", "npm-1"].map(|key| restored(&other, key)), ["", "good"]);
}

#[test]
fn a_save_that_has_expired_has_still_replaced_the_one_before() {
    let (test, server) = (Sandbox::begin(), HttpCache::start());
    let (sandbox, clock) = test.steered();
    let [stale, other] = [(); 2].map(|()| join(&sandbox, &server.url()));
    save(&stale, "key", "bad").ok();
    save(&other, "key --ttl 1h", "good").ok();
    clock.set_clock_ahead(120 * MINUTE);
    assert_eq!(restored(&stale, "key"), "");
}

#[test]
fn a_removal_follows_a_local_one_and_reaches_a_servers_hosts_within_the_minute() {
    let (test, remote) = (Sandbox::begin(), HttpCache::start());
    let (sandbox, clock) = test.steered();
    let [middle, remover] = [(); 2].map(|()| join(&sandbox, &remote.url()));
    let server = middle.serve(&[]);
    let host = sandbox.with_store("behind").with_remote(&server, &middle.token(&[]));
    save(&remover, "key", "bad").ok();
    assert_eq!(restored(&middle, "key"), "bad");
    remover.shell("digestfs key rm --local key; digestfs key rm key").ok();
    clock.set_clock_ahead(MINUTE / 2);
    assert_eq!(restored(&host, "key"), "");
}
