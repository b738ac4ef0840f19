//! Calls from inside the caller's tokio runtime.

use digestfs::{Cache, Digest};
use tokio::runtime::{Builder, Runtime};

use crate::support::{Blob, MIB, Sandbox};
use crate::{begin_with_remote, offer, read};

/// Neither has timers or sockets, so the cache must bring its own.
fn runtimes() -> [Runtime; 2] {
    let (current, multi) = (Builder::new_current_thread(), Builder::new_multi_thread());
    [current, multi].map(|mut builder| builder.worker_threads(1).build().unwrap())
}

/// Runs `work` in each place where a runtime runs code, with another seed each time.
fn in_every_context(work: impl Fn(u64) + Clone + Send + 'static) {
    for (runtime, seed) in runtimes().into_iter().zip([0, 10]) {
        let (task, blocking) = (work.clone(), work.clone());
        runtime.block_on(async {
            spend_budget().await;
            work(seed);
        });
        let task = runtime.spawn(async move {
            spend_budget().await;
            task(seed + 1);
        });
        runtime.block_on(task).unwrap();
        runtime.block_on(runtime.spawn_blocking(move || blocking(seed + 2))).unwrap();
    }
}

/// Leaves the task in the state where tokio's channels and timers wait for it to yield.
async fn spend_budget() {
    while tokio::task::coop::has_budget_remaining() {
        tokio::task::coop::consume_budget().await;
    }
}

#[test]
fn large_bodies_come_from_and_go_to_an_http_remote() {
    let (_sandbox, cache, server) = begin_with_remote();
    let server = std::sync::Arc::new(server);
    in_every_context(move |seed| {
        let (down, up) = (Blob::seeded(seed, 6 * MIB), Blob::seeded(seed + 100, 6 * MIB));
        let digest = offer(&server, &down);
        assert!(cache.has(digest.into()).unwrap());
        assert!(read(&cache, digest) == down.bytes);
        drop(cache.put(&up.bytes[..], None).unwrap());
        cache.push().unwrap();
        assert!(server.entry(&format!("/cas/{}", up.hex)) == Some(up.bytes));
    });
}

#[test]
fn a_cache_with_a_directory_as_its_remote_is_opened_used_and_dropped() {
    let sandbox = Sandbox::begin();
    std::fs::create_dir(sandbox.path("remote")).unwrap();
    sandbox.configure("remote", &format!("file://{}", sandbox.path("remote").display()));
    let store = sandbox.store.clone();
    in_every_context(move |seed| {
        let (cache, blob) = (Cache::open(&store).unwrap(), Blob::seeded(seed, 3 * MIB));
        drop(cache.put(&blob.bytes[..], None).unwrap());
        cache.push().unwrap();
        cache.remove(Digest::of(&blob.bytes)).unwrap();
        assert!(read(&cache, Digest::of(&blob.bytes)) == blob.bytes);
    });
}
