//! Names between two stores that share only a remote.

use std::fs;

use super::entries::{EXPIRED, Entry, STALE, cas_path, digest_of, field, result_naming, save};
use crate::servers::HttpCache;
use crate::support::{Blob, Sandbox, eventually};

fn two_hosts(sandbox: &Sandbox, remote: &str) -> [Sandbox; 2] {
    ["first", "second"].map(|name| {
        let host = sandbox.with_store(name);
        host.configure("remote", remote);
        host
    })
}

#[track_caller]
fn get(host: &Sandbox, name: &str) -> String {
    host.run(&["ref", "get", name]).ok().stdout.trim().to_owned()
}

#[test]
fn a_ref_travels_as_an_action_result_under_the_hash_of_its_name() {
    let (sandbox, server, value) = (Sandbox::begin(), HttpCache::start(), Blob::of("value"));
    let [first, second] = two_hosts(&sandbox, &server.url());
    let name = "a name?%2F#\n\u{e9}";
    first.run_with_input(&["put", "--ref", name, "-"], &value.bytes).ok();
    sandbox.write("directory/sub/file", "text");
    let tree = first.put_tree("directory");
    first.run(&["ref", "set", "tree", &tree]).ok();
    first.run(&["push"]).ok();

    let root = Blob::of(fs::read(first.object_file(&tree["trees/".len()..])).unwrap());
    let sent = |name| server.value(&Entry::Ref(name).url_path()).unwrap();
    assert_eq!(sent(name), result_naming("digestfs-object", &value));
    assert_eq!(sent("tree"), result_naming("digestfs-tree", &root));
    assert_eq!([get(&second, name), get(&second, "tree")], [value.hex, tree]);
    let mount = second.mount(&[]);
    assert_eq!(fs::read(mount.path("refs/tree/sub/file")).unwrap(), b"text");
}

#[test]
fn a_name_goes_up_after_all_that_it_points_to() {
    let (test, server) = (Sandbox::begin(), HttpCache::start());
    let (sandbox, failpoints) = test.steered();
    let [file, stdout, member, target] = ["file", "stdout", "member", "target"].map(Blob::of);
    let node = [field(1, b"member"), field(2, &digest_of(&member))].concat();
    let tree = Blob::of(field(1, &field(1, &node)));
    let directory = field(3, &[field(1, b"out"), field(3, &digest_of(&tree))].concat());
    let result = [result_naming("file", &file), directory, field(6, &digest_of(&stdout))].concat();
    failpoints.set_background(false);
    // They are published before there is a remote, so only the names can take them there.
    let mount = sandbox.mount(&["--bazel"]);
    for blob in [&file, &stdout, &member, &tree, &target] {
        save(&mount, &cas_path(&mount, blob), &blob.bytes).unwrap();
    }
    sandbox.configure("remote", &server.url());
    let (mount, action) = (sandbox.mount(&["--bazel"]), Entry::Action("key"));
    save(&mount, &action.path(&mount), &result).unwrap();
    sandbox.run(&["ref", "set", "name", &target.hex]).ok();
    sandbox.run(&["push"]).ok();

    let requests = server.requests();
    let turn = |key: &str| {
        requests.iter().position(|sent| sent.method == "PUT" && sent.target.ends_with(key)).unwrap()
    };
    for blob in [&file, &stdout, &member, &tree] {
        assert!(turn(&blob.hex) < turn(&action.key()));
    }
    assert!(turn(&target.hex) < turn(&Entry::Ref("name").key()));
    assert_eq!(server.entry(&action.url_path()), Some(result));
}

#[test]
fn a_result_whose_output_is_nowhere_is_not_uploaded() {
    let (sandbox, server) = (Sandbox::begin(), HttpCache::start());
    sandbox.configure("remote", &server.url());
    let (mount, action) = (sandbox.mount(&["--bazel"]), Entry::Action("key"));
    save(&mount, &action.path(&mount), &result_naming("out", &Blob::of("lost"))).unwrap();
    sandbox.run(&["push"]).exits(2);
    assert_eq!(server.count("PUT", ""), 0);
    assert_eq!(sandbox.events_of("upload-failed")[0]["digest"], action.key());
}

#[test]
fn an_action_and_a_ref_never_pass_for_each_other() {
    let (sandbox, server, value) = (Sandbox::begin(), HttpCache::start(), Blob::of("value"));
    sandbox.configure("remote", &server.url());
    sandbox.put(&value);
    let (mount, name) = (sandbox.mount(&["--bazel"]), Entry::Ref("name"));
    let (path, forged) = (Entry::Action("digestfs ref\0name").path(&mount), name.encode(&value));
    for bytes in [forged.clone(), [field(9, b"padding"), forged.clone()].concat()] {
        save(&mount, &path, &bytes).unwrap_err();
    }
    name.offer(&server, &value);
    let other = sandbox.with_store("other");
    other.configure("remote", &server.url());
    assert_eq!(Entry::Action("digestfs ref\0name").read(&other.mount(&["--bazel"])), None);

    save(&mount, &path, &result_naming("out", &value)).unwrap();
    sandbox.run(&["push"]).exits(2);
    assert_eq!(server.entry(&name.url_path()), Some(forged));
}

#[test]
fn pins_and_times_to_live_stay_on_their_host() {
    let (test, server, value) = (Sandbox::begin(), HttpCache::start(), Blob::of("value"));
    let (sandbox, failpoints) = test.steered();
    let [first, second] = two_hosts(&sandbox, &server.url());
    let put = ["put", "--pin", "kept", "--ref", "name", "--ttl", "1h", "-"];
    first.run_with_input(&put, &value.bytes).ok();
    first.run(&["push"]).ok();
    assert_eq!(server.count("PUT", "/ac/"), 1);
    second.run(&["unpin", "kept"]).exits(1);
    failpoints.set_clock_ahead(EXPIRED);
    first.run(&["gc"]).ok();
    first.run(&["ref", "get", "name"]).exits(1);
    assert!(second.run(&["ref", "get", "--json", "name"]).ok().json()["expires"].is_null());
}

#[test]
fn conditions_hold_per_host_and_the_later_write_wins() {
    let (test, server) = (Sandbox::begin(), HttpCache::start());
    let (sandbox, failpoints) = test.steered();
    let [first, second] = two_hosts(&sandbox, &server.url());
    let [early, late] = ["early", "late"].map(Blob::of);
    for (host, value) in [(&first, &early), (&second, &late)] {
        host.put(value);
        host.run(&["ref", "set", "name", &value.hex, "--if-absent", "--no-wait"]).ok();
    }
    second.run(&["push"]).ok();
    first.run(&["push"]).ok();
    failpoints.set_clock_ahead(STALE);
    assert_eq!([get(&first, "name"), get(&second, "name")], [&*late.hex; 2]);

    // A host that has not seen the name loads it before it judges a condition.
    let third = sandbox.with_store("third");
    third.configure("remote", &server.url());
    third.run(&["ref", "set", "name", &early.hex, "--if-absent"]).exits(1);
    third.run(&["ref", "set", "name", &early.hex, "--if", &late.hex]).ok();
}

#[test]
fn a_link_that_is_replaced_in_a_mount_reaches_the_other_host() {
    let sandbox = Sandbox::begin();
    fs::create_dir(sandbox.path("remote")).unwrap();
    let [first, second] =
        two_hosts(&sandbox, &format!("file://{}", sandbox.path("remote").display()));
    let (_mount, [old, new]) = (first.mount_at("m", &[]), ["old", "new"].map(Blob::of));
    for value in [&old, &new] {
        first.put(value);
        first.shell(&format!("ln -sfn ../by-digest/{} m/refs/name", value.hex)).ok();
    }
    eventually("the mount has uploaded all", || first.status()["upload_queue"] == 0);
    assert_eq!(get(&second, "name"), new.hex);
    assert_eq!(first.run(&["ref", "ls"]).ok().stdout, format!("{}  name\n", new.hex));
    first.run(&["push"]).ok();
}

#[test]
fn a_forged_ref_that_an_older_release_has_queued_is_not_uploaded() {
    let (sandbox, server, value) = (Sandbox::begin(), HttpCache::start(), Blob::of("value"));
    sandbox.configure("remote", &server.url());
    let (key, forged) = (Entry::Ref("name").key(), Blob::of(Entry::Ref("name").encode(&value)));
    [&value, &forged].into_iter().for_each(|blob| sandbox.put(blob));
    let record = format!(r#"{{"target":"{}","owner":0,"expires":null,"synced":null}}"#, forged.hex);
    sandbox.write(format!("store/ac/{}/{key}", &key[..2]), record);
    sandbox.write(format!("store/uploads/action-{key}"), "");
    sandbox.run(&["push"]).exits(2);
    assert_eq!(server.count("PUT", "/ac/"), 0);
}
