//! Tests of the transport. No remote here sees the environment of the process.

mod address;
mod azure;
mod contract;
mod directory;
mod faults;
mod http_cache;
mod s3;
#[path = "../../../tests/servers/mod.rs"]
mod servers;

use self::servers::HttpCache;
use super::{Body, Connector, Key, Remote};
use crate::policy::Policy;
use crate::{Digest, ErrorKind, Result};

const BYTES: &[u8] = b"some bytes to share";
const FULL: Policy = Policy::COMMAND;
const SECRET: &str = "hunter2";

fn remote(address: &str, variables: &[(&str, &str)]) -> Remote {
    connect(address, variables, false)
}

fn connect(address: &str, variables: &[(&str, &str)], instance_credentials: bool) -> Remote {
    let environment = variables.iter().map(|&(name, value)| (name.into(), value.into())).collect();
    let address = address.parse().unwrap();
    Remote::with(Connector { address, instance_credentials, environment, other_owner: None })
}

fn brief() -> Policy {
    FULL.briefly()
}

fn key() -> Key<'static> {
    Key::Object(Digest::of(BYTES))
}

/// An HTTP cache that holds [`BYTES`], and its client.
fn http() -> (HttpCache, Remote) {
    let server = HttpCache::start();
    server.insert(&format!("/{}", key()), BYTES);
    let address = format!("{}?token={SECRET}", server.url());
    let remote = remote(&address.replace("://", &format!("://user:{SECRET}@")), &[]);
    (server, remote)
}

/// A stand-in for S3 that holds [`BYTES`], and its client.
fn s3() -> (HttpCache, Remote) {
    let server = HttpCache::start();
    server.insert(&format!("/bucket/{}", key().sharded()), BYTES);
    let variables = [
        ("AWS_ENDPOINT_URL", &*server.url()),
        ("AWS_ACCESS_KEY_ID", "key"),
        ("AWS_SECRET_ACCESS_KEY", SECRET),
        ("AWS_SESSION_TOKEN", SECRET),
    ];
    let remote = remote("s3://bucket", &variables);
    (server, remote)
}

fn drain(body: &mut Body) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    while let Some(chunk) = body.next_chunk()? {
        bytes.extend_from_slice(chunk);
    }
    Ok(bytes)
}

fn fetch(remote: &Remote, key: Key) -> Result<Option<Vec<u8>>> {
    remote.get(FULL, key, drain)
}

/// Also checks that the error keeps [`SECRET`].
#[track_caller]
fn assert_fails<T>(outcome: Result<T>, kind: ErrorKind, words: &str) {
    let Err(error) = outcome else { panic!("expected an error with {words:?}") };
    assert_eq!(error.kind(), kind, "{error}");
    assert!(error.to_string().contains(words), "{error}");
    assert!(!format!("{error:?}").contains(SECRET), "{error}");
}
