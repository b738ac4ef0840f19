//! What every backend must do.

use std::io::Write;

use super::FULL;
use super::servers::{Azurite, HttpCache, Minio, Nginx};
use super::*;
use crate::error::err;
use crate::remote::Source;

fn keeps_the_contract(remote: &Remote) {
    remote.probe().unwrap();
    // The last size goes up in parts, and comes down in ranges.
    for size in [0, 1, 64 << 10, 256 << 10, 300_001, (40 << 20) + 7] {
        stores_and_serves(remote, size);
    }
    replaces_actions(remote);
    passes_on_the_receivers_error(remote);
    stores_nothing_of_a_short_file(remote);
    serves_many_threads(remote);
    assert_eq!(remote.outage(), None);
}

fn stores_and_serves(remote: &Remote, size: u64) {
    let mut bytes = vec![0; size as usize];
    fastrand::Rng::with_seed(size).fill(&mut bytes);
    let key = Key::Object(Digest::of(&bytes));
    assert_eq!(remote.size(FULL, key).unwrap(), None);
    assert_eq!(fetch(remote, key).unwrap(), None);

    let mut file = tempfile::tempfile().unwrap();
    file.write_all(&bytes).unwrap();
    for source in [Source::File(&|| file.try_clone(), size), Source::Bytes(&bytes)] {
        remote.put(FULL, key, source).unwrap();
        assert_eq!(remote.size(FULL, key).unwrap(), Some(size));
        let got = remote.get(FULL, key, |body| Ok((body.announced(), drain(body)?)));
        assert!(got.unwrap() == Some((Some(size), bytes.clone())), "{size} bytes differ");
    }
}

fn replaces_actions(remote: &Remote) {
    let name = Digest::of("name");
    for value in [&b"the first value"[..], b"second"] {
        remote.put(FULL, Key::Name(name), Source::Bytes(value)).unwrap();
        assert_eq!(fetch(remote, Key::Name(name)).unwrap().unwrap(), value);
    }
    assert_eq!(fetch(remote, Key::Object(name)).unwrap(), None);
}

fn passes_on_the_receivers_error(remote: &Remote) {
    remote.put(FULL, key(), Source::Bytes(BYTES)).unwrap();
    for kind in [ErrorKind::Mismatch, ErrorKind::Unavailable] {
        let mut calls = 0;
        let outcome = remote.get(FULL, key(), |_| {
            calls += 1;
            Err::<(), _>(crate::Error::new(kind, "mine"))
        });
        let error = outcome.unwrap_err();
        assert_eq!((error.kind(), &*error.to_string(), calls), (kind, "mine", 1));
        assert_eq!(remote.outage(), None);
    }
    let outcome = remote.get(FULL, key(), |body| drain(body).and(Err::<(), _>(err!(Full, "late"))));
    assert_fails(outcome, ErrorKind::Full, "late");
}

fn stores_nothing_of_a_short_file(remote: &Remote) {
    let (key, file) = (Key::Object(Digest::of("short")), tempfile::tempfile().unwrap());
    for size in [100_000, 9 << 20] {
        file.set_len(size - 1).unwrap();
        assert_fails(
            remote.put(FULL, key, Source::File(&|| file.try_clone(), size)),
            ErrorKind::Io,
            "local file",
        );
        assert_eq!(remote.size(FULL, key).unwrap(), None);
    }
}

fn serves_many_threads(remote: &Remote) {
    std::thread::scope(|scope| {
        for thread in 0..16 {
            scope.spawn(move || {
                let bytes = vec![thread / 2; 5000];
                let key = Key::Object(Digest::of(&bytes));
                remote.put(FULL, key, Source::Bytes(&bytes)).unwrap();
                assert_eq!(fetch(remote, key).unwrap(), Some(bytes));
            });
        }
    });
}

#[test]
fn directory() {
    let root = tempfile::tempdir().unwrap();
    keeps_the_contract(&remote(&format!("file://{}", root.path().display()), &[]));
}

#[test]
fn http_cache() {
    let server = HttpCache::start();
    keeps_the_contract(&remote(&format!("{}/ci/", server.url()), &[]));
    assert_eq!(server.entry(&format!("/ci/cas/{}", Digest::of(BYTES))).unwrap(), BYTES);
}

#[test]
#[ignore = "needs nginx"]
fn nginx() {
    let server = Nginx::start();
    keeps_the_contract(&remote(&format!("{}/ci", server.url()), &[]));
}

#[test]
#[ignore = "needs MinIO"]
fn minio() {
    let server = Minio::start();
    let variables = server.environment();
    let variables = variables.each_ref().map(|(name, value)| (*name, value.as_str()));
    keeps_the_contract(&remote(&format!("s3://{}/ci/a b+ü", Minio::BUCKET), &variables));
}

#[test]
#[ignore = "needs Azurite"]
fn azurite() {
    let server = Azurite::start();
    let variables = [("AZURE_STORAGE_CONNECTION_STRING", &*server.connection_string())];
    keeps_the_contract(&remote(&format!("az://{}/ci/a b+ü", Azurite::CONTAINER), &variables));
}
