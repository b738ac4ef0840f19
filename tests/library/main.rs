//! The public API, as a program that depends on the crate uses it.

#[path = "../servers/mod.rs"]
mod servers;
#[path = "../support/mod.rs"]
mod support;

mod documented;
mod names;
mod objects;
mod runtimes;
mod traits;
mod upkeep;
mod values;

use std::io::Read;

use digestfs::{Cache, Digest, ErrorKind, Id, Name};
use servers::HttpCache;
use support::{Blob, Sandbox, Test};

fn begin() -> (Test, Cache) {
    let sandbox = Sandbox::begin();
    let cache = Cache::open_or_create(&sandbox.store).unwrap();
    (sandbox, cache)
}

fn begin_with_remote() -> (Test, Cache, HttpCache) {
    let (sandbox, server) = (Sandbox::begin(), HttpCache::start());
    sandbox.configure("remote", &server.url());
    let cache = Cache::open(&sandbox.store).unwrap();
    (sandbox, cache, server)
}

/// Publishes `text`, and does not hold it.
fn put(cache: &Cache, text: &str) -> Id {
    cache.put(text.as_bytes(), None).unwrap().id()
}

fn read(cache: &Cache, digest: Digest) -> Vec<u8> {
    let mut bytes = Vec::new();
    cache.read(digest).unwrap().read_to_end(&mut bytes).unwrap();
    bytes
}

/// Gives the remote an object.
fn offer(server: &HttpCache, blob: &Blob) -> Digest {
    server.insert(&format!("/cas/{}", blob.hex), blob.bytes.clone());
    Digest::of(&blob.bytes)
}

fn name(text: &str) -> Name {
    Name::new(text).unwrap()
}

fn evict_all(sandbox: &Sandbox) {
    sandbox.run(&["gc", "--max-size", "1"]).ok();
}

#[track_caller]
fn failure<T>(result: digestfs::Result<T>) -> ErrorKind {
    result.err().expect("the call succeeded").kind()
}
