//! Reads an artifact from a store, and builds it first if it is not there.
//!
//! Run `cargo run --example library -- /tmp/store` twice: only the first run builds.

use std::{env, io};

use anyhow::Context;
use digestfs::{Cache, Digest, ErrorKind, Object};

/// No collector removes the object while the result exists.
pub fn read_or_build(
    cache: &Cache,
    digest: Digest,
    build: impl FnOnce() -> Vec<u8>,
) -> digestfs::Result<Object> {
    match cache.read(digest) {
        Err(error) if error.kind() == ErrorKind::Missing => {
            // Other bytes than those expected publish nothing. The hold lasts until the read.
            let _hold = cache.put(&build()[..], Some(digest))?;
            cache.read(digest)
        }
        found => found,
    }
}

fn main() -> anyhow::Result<()> {
    let store = env::args_os().nth(1).context("give the store's directory")?;
    let cache = Cache::open_or_create(store)?;
    let digest = "5891b5b522d5df086d0ff0b110fbd9d21bb4fc7163af34d08286a2e846f6be03".parse()?;
    let mut object = read_or_build(&cache, digest, || {
        eprintln!("building {digest}");
        b"hello\n".to_vec()
    })?;
    io::copy(&mut object, &mut io::stdout())?;
    Ok(())
}
