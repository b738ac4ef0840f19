//! The released programs beside the new one: on one store, one remote, and each other's mounts.

#[path = "../bazel/entries.rs"]
mod entries;
#[path = "../servers/mod.rs"]
mod servers;
#[path = "../support/mod.rs"]
mod support;

mod collectors;
mod mounts;
mod remote;
mod store;
mod users;

use std::path::PathBuf;

use serde_json::Value;
use servers::HttpCache;
use support::{BINARY, Blob, MIB, Process, Sandbox, eventually};

fn released_programs() -> Vec<PathBuf> {
    let list = std::env::var_os("DIGESTFS_RELEASED").filter(|list| !list.is_empty());
    let list = list.expect("set DIGESTFS_RELEASED to what .ci/build-releases prints");
    let programs = std::env::split_paths(&list).map(|path| {
        let program = path.canonicalize().unwrap_or_else(|error| panic!("{path:?}: {error}"));
        assert_ne!(program, PathBuf::from(BINARY).canonicalize().unwrap(), "that is no release");
        program
    });
    programs.collect()
}

/// Runs `test` with each release and then the new program, on a fresh store.
fn old_and_new(test: impl Fn(&Sandbox, &Sandbox)) {
    for program in released_programs() {
        let new = Sandbox::begin();
        let mut old = Sandbox::clone(&new);
        old.binary = program;
        test(&old, &new);
    }
}

/// As [`old_and_new`], and again with the roles swapped.
fn both_ways(test: impl Fn(&Sandbox, &Sandbox)) {
    let announced = |one: &Sandbox, other: &Sandbox| {
        println!("one is {:?}, and the other {:?}", one.binary, other.binary);
        test(one, other);
    };
    old_and_new(announced);
    old_and_new(|old, new| announced(new, old));
}

fn add_remote(host: &Sandbox) -> HttpCache {
    let server = HttpCache::start();
    host.configure("remote", &server.url());
    server
}

fn offer(server: &HttpCache, blob: &Blob) {
    server.insert(&format!("/cas/{}", blob.hex), blob.bytes.clone());
}

/// Makes the directory `tree`, and gives its files. One is large enough for a path of its own.
fn lay_out_tree(sandbox: &Sandbox) -> [Blob; 3] {
    let files = [Blob::of("top"), Blob::of("inner"), Blob::seeded(99, MIB + 1)];
    for (name, blob) in ["top", "sub/inner", "sub/large"].iter().zip(&files) {
        sandbox.write(format!("tree/{name}"), &blob.bytes);
    }
    // Enough of them for packs.
    (0..40)
        .for_each(|number| drop(sandbox.write(format!("tree/many/{number}"), number.to_string())));
    sandbox.shell("chmod +x tree/top; ln -s top tree/link; mkdir tree/empty").ok();
    files
}

#[track_caller]
fn assert_gets_tree(host: &Sandbox, id: &str) {
    let copy = host.fresh_path("copy");
    host.run(&["get", id, copy.to_str().unwrap()]).ok();
    host.shell(&format!("diff -r --no-dereference tree {copy:?}; test -x {copy:?}/top")).ok();
}

fn evict_all(host: &Sandbox) {
    host.run(&["gc", "--max-size", "1"]).ok();
}

/// Holds `id` until [`release`].
fn hold(host: &Sandbox, id: &str) -> Process {
    let mut command = host.command(&["hold", id, "--", "sh", "-c", "echo held; exec cat"]);
    let mut holder = host.spawn(command.stdin(std::process::Stdio::piped()));
    eventually("it holds", || {
        assert!(holder.is_running(), "cannot hold: {}", holder.stderr_so_far());
        holder.stdout_so_far().contains("held")
    });
    holder
}

#[track_caller]
fn release(mut holder: Process) {
    drop(holder.child.stdin.take());
    holder.wait().ok();
}

/// Checks that every field of `old` has the same value in `new`, which may have more.
#[track_caller]
fn assert_extends(new: &Value, old: &Value, path: &str) {
    match (new, old) {
        (Value::Object(new), Value::Object(old)) => {
            // Other programs write to the same disk.
            for (key, value) in old.iter().filter(|(key, _)| *key != "free_bytes") {
                let Some(kept) = new.get(key) else { panic!("{path}.{key} is gone") };
                assert_extends(kept, value, &format!("{path}.{key}"));
            }
        }
        (Value::Array(new), Value::Array(old)) if new.len() == old.len() => {
            for (new, old) in new.iter().zip(old) {
                assert_extends(new, old, path);
            }
        }
        _ => assert_eq!(new, old, "{path}"),
    }
}

/// Checks that both programs find the store clean, and report the same of it.
#[track_caller]
fn assert_agree(old: &Sandbox, new: &Sandbox) {
    for command in ["verify", "status", "ls", "events", "config"] {
        let [old, new] = [old, new].map(|host| host.run(&[command, "--json"]).ok().json_lines());
        assert_extends(&new.into(), &old.into(), command);
    }
}
