//! Saving and restoring a job's directories by key.

use crate::trees::wire;

mod builds;
mod cached;
pub mod checkout;
mod damage;
mod inputs;
mod keys;
mod kills;
mod mishaps;
mod outputs;
mod paths;
mod patterns;
mod random;
pub mod recipes;
mod remotes;
mod room;
mod sources;
mod times;
mod trees;

use crate::servers::HttpCache;
use crate::support::{Blob, KIB, MIB, Outcome, Sandbox};

/// Makes the directory `work`, with an entry of every kind, and files of every size that packs tell apart.
pub fn lay_out(sandbox: &Sandbox) {
    for number in 0..40 {
        sandbox.write(
            format!("work/package{}/file{number}", number / 4),
            Blob::seeded(number, 150 * KIB).bytes,
        );
    }
    sandbox.write("work/large", Blob::seeded(99, 8 * MIB + 1).bytes);
    let script = "cd work; mkdir -p empty shut/in; echo secret > shut/in/file; : > nothing; ln -s nowhere link
        echo '#!/bin/sh' > 'ü \"run\"'; chmod 750 ü*; chmod 600 shut/in/file; chmod 1777 empty
        touch -d @1500000000.123456789 nothing; touch -hd @1400000000.5 link; touch -d @-1.25 shut/in
        chmod 500 shut";
    sandbox.shell(script).ok();
}

/// Saves a directory whose one file has `key` in it.
#[track_caller]
fn save_marked(host: &Sandbox, key: &str, more: &[&str]) -> Outcome {
    let directory = host.fresh_path("marked");
    host.write(directory.join("mark"), key);
    host.run(&[&["save", key, directory.to_str().unwrap()], more].concat())
}

/// The exit code of a restore, and the mark that it brought.
#[track_caller]
fn restore_mark(host: &Sandbox, key: &str, fallbacks: &[&str]) -> (i32, String) {
    let directory = host.fresh_path("restored");
    let mut arguments = vec!["restore", key, directory.to_str().unwrap()];
    arguments.extend(fallbacks.iter().flat_map(|fallback| ["--fallback", fallback]));
    let outcome = host.run(&arguments);
    let mark = std::fs::read_to_string(directory.join("mark")).unwrap_or_default();
    assert_eq!(outcome.stdout.trim_end().split_once("  ").map_or("", |line| line.1), mark);
    (outcome.code, mark)
}

pub fn join(sandbox: &Sandbox, remote: &str) -> Sandbox {
    let host = sandbox.with_store(sandbox.fresh_path("host"));
    host.configure("remote", remote);
    host
}

/// The digests of the local objects, the largest first.
pub fn objects(host: &Sandbox) -> Vec<String> {
    let mut listed = host.run(&["ls", "--json"]).ok().json_lines();
    listed.sort_by_key(|object| std::cmp::Reverse(object["size"].as_u64()));
    listed.iter().map(|object| object["digest"].as_str().unwrap().to_owned()).collect()
}

fn uploads(server: &HttpCache) -> usize {
    server.count("PUT", "/cas/")
}
