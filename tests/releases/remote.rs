//! Both programs share a remote, an upload queue and their fetches.

use std::fs;

use crate::entries::{Entry, cas_path, result_naming, save};
use crate::servers::{Fault, Gate, HttpCache};
use crate::support::{Blob, MIB, Sandbox, eventually};
use crate::{add_remote, assert_gets_tree, both_ways, evict_all, lay_out_tree, offer};

const ACTION: Entry = Entry::Action("key");

fn action_output() -> Blob {
    Blob::of("output")
}

/// Queues an object, a tree, a ref to each and an action, and uploads nothing. Gives the tree.
fn queue_one_of_each(host: &Sandbox) -> String {
    let (steered, seams) = host.steered();
    seams.set_background(false);
    let (mount, output) = (steered.mount(&["--bazel"]), action_output());
    save(&mount, &cas_path(&mount, &output), &output.bytes).unwrap();
    save(&mount, &ACTION.path(&mount), &result_naming("file", &output)).unwrap();
    lay_out_tree(host);
    let tree = host.put_tree("tree");
    host.run(&["ref", "set", "tree", &tree]).ok();
    host.run_with_input(&["put", "--ref", "object", "-"], "value").ok();
    assert_eq!(host.status()["uploaded"], 0);
    tree
}

/// Checks from a new store that all of [`queue_one_of_each`] is on the remote.
fn assert_arrived(program: &Sandbox, remote: &str, tree: &str) {
    let host = program.with_store(program.fresh_path("host"));
    host.configure("remote", remote);
    assert_eq!(host.run(&["ref", "get", "tree"]).ok().stdout.trim(), tree);
    assert_gets_tree(&host, tree);
    let (mount, output) = (host.mount(&["--bazel"]), action_output());
    assert_eq!(fs::read(mount.path("refs/object")).unwrap(), b"value");
    assert_eq!(fs::read(ACTION.path(&mount)).unwrap(), result_naming("file", &output));
    assert_eq!(fs::read(cas_path(&mount, &output)).unwrap(), output.bytes);
}

#[test]
#[ignore = "needs a released program"]
fn what_one_host_pushes_the_other_reads() {
    for is_http in [true, false] {
        both_ways(|one, other| {
            let (server, directory) = (HttpCache::start(), one.path("remote"));
            fs::create_dir(&directory).unwrap();
            let remote =
                if is_http { server.url() } else { format!("file://{}", directory.display()) };
            one.configure("remote", &remote);
            let tree = queue_one_of_each(one);
            one.run(&["push"]).ok();
            assert_arrived(other, &remote, &tree);
        });
    }
}

#[test]
#[ignore = "needs a released program"]
fn what_one_queues_the_other_uploads() {
    for by_mount in [false, true] {
        both_ways(|one, other| {
            let server = add_remote(one);
            let tree = queue_one_of_each(one);
            if by_mount {
                let _mount = other.mount(&[]);
                eventually("the queue is empty", || one.status()["upload_queue"] == 0);
            } else {
                other.run(&["push"]).ok();
            }
            assert_arrived(one, &server.url(), &tree);
            let sent = server.count("PUT", "");
            one.run(&["push"]).ok();
            assert_eq!((server.count("PUT", ""), &one.status()["upload_queue"]), (sent, &0.into()));
        });
    }
}

#[test]
#[ignore = "needs a released program"]
fn an_upload_that_one_loses_fails_one_push_of_the_other() {
    both_ways(|one, other| {
        let server = add_remote(one);
        other.put(&Blob::of("evicted"));
        evict_all(one);
        other.run(&["push"]).exits(2).says("evicted");
        [one, other].into_iter().for_each(|host| drop(host.run(&["push"]).ok()));

        server.fail("PUT", "", Fault::Status(413));
        other.put(&Blob::of("refused"));
        let mount = one.mount(&[]);
        eventually("the upload is given up", || other.status()["failed_uploads"] == 1);
        mount.unmount();
        other.run(&["push"]).exits(2).says("refused");
        [one, other].into_iter().for_each(|host| drop(host.run(&["push"]).ok()));
    });
}

#[test]
#[ignore = "needs a released program"]
fn a_fetch_that_one_began_serves_the_other() {
    both_ways(|one, other| {
        let (server, blob, gate) = (add_remote(one), Blob::seeded(1, MIB), Gate::default());
        offer(&server, &blob);
        server.fail("GET", &blob.hex, Fault::HoldAfter(MIB / 2, gate.clone()));
        let mut first = one.start(&["get", &blob.hex]);
        gate.await_arrivals(1);
        let mut second = other.start(&["get", &blob.hex]);
        let about = |file| fs::read_to_string(format!("/proc/{}/{file}", second.pid())).unwrap();
        eventually("the second has opened the store, and sleeps", || {
            about("maps").contains("run/state") && about("stat").contains(") S ")
        });
        gate.open();
        assert!(first.wait().ok().bytes == blob.bytes && second.wait().ok().bytes == blob.bytes);
        assert_eq!((server.count("GET", ""), one.events_of("fetched").len()), (1, 1));
    });
}
