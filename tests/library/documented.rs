//! The library's example, beside a mount of the same store.

#[path = "../../examples/library.rs"]
#[allow(dead_code, reason = "its `main` is not called here")]
mod example;

use digestfs::{Cache, Digest};

use crate::evict_all;
use crate::support::{Blob, Sandbox};

#[test]
fn the_example_builds_once_and_again_after_an_eviction() {
    let sandbox = Sandbox::begin();
    let (mount, cache) = (sandbox.mount(&[]), Cache::open(&sandbox.store).unwrap());
    let (digest, builds) = (Digest::of("built"), std::cell::Cell::new(0));
    let build = || {
        builds.set(builds.get() + 1);
        b"built".to_vec()
    };
    for expected_builds in [1, 2] {
        for _ in 0..2 {
            let object = example::read_or_build(&cache, digest, build).unwrap();
            evict_all(&sandbox);
            assert!(sandbox.stores(&Blob::of("built")));
            assert_eq!(std::io::read_to_string(object).unwrap(), "built");
        }
        assert_eq!(builds.get(), expected_builds);
        evict_all(&sandbox);
    }
    let error = example::read_or_build(&cache, digest, || b"other".to_vec()).err().unwrap();
    assert_eq!(error.kind(), digestfs::ErrorKind::Mismatch);
    example::read_or_build(&cache, digest, build).unwrap();
    assert!(mount.serves(&Blob::of("built")));
}
