//! Pins and refs.

use std::time::Duration;

use digestfs::{Cache, Digest, ErrorKind};

use crate::support::Sandbox;
use crate::{begin, begin_with_remote, evict_all, failure, name, put, read};

const HOUR: Duration = Duration::from_secs(3600);

fn two_hours_later(sandbox: &Sandbox) -> Sandbox {
    let (later, failpoints) = sandbox.steered();
    failpoints.set_clock_ahead(2 * HOUR);
    later
}

#[test]
fn pin_protects_until_unpin() {
    let (sandbox, cache) = begin();
    let id = put(&cache, "text");
    cache.pin(&name("tools"), id, None).unwrap();
    evict_all(&two_hours_later(&sandbox));
    assert!(cache.has(id).unwrap());
    cache.unpin(&name("tools")).unwrap();
    evict_all(&sandbox);
    assert!(!cache.has(id).unwrap());
    assert_eq!(failure(cache.unpin(&name("tools"))), ErrorKind::Missing);
    assert_eq!(failure(cache.pin(&name("tools"), id, None)), ErrorKind::Missing);
}

#[test]
fn a_lease_and_a_ref_end_after_their_time() {
    let (sandbox, cache) = begin();
    let (leased, named) = (put(&cache, "leased"), put(&cache, "named"));
    cache.pin(&name("job"), leased, Some(HOUR)).unwrap();
    cache.set_ref(&name("set"), named, Some(HOUR)).unwrap();
    cache.swap_ref(&name("swapped"), None, named, Some(HOUR)).unwrap();
    let later = two_hours_later(&sandbox);
    for name in ["set", "swapped"] {
        sandbox.run(&["ref", "get", name]).ok();
        later.run(&["ref", "get", name]).exits(1);
    }
    evict_all(&sandbox);
    assert!(cache.has(leased).unwrap());
    evict_all(&later);
    assert!(!cache.has(leased).unwrap());
}

#[test]
fn a_ref_is_set_read_and_removed_and_protects_nothing() {
    let ((_sandbox, cache), latest) = (begin(), name("latest"));
    assert_eq!(cache.get_ref(&latest).unwrap(), None);
    let (first, second) = (put(&cache, "first"), put(&cache, "second"));
    for id in [first, second] {
        cache.set_ref(&latest, id, None).unwrap();
        assert_eq!(cache.get_ref(&latest).unwrap(), Some(id));
    }
    cache.remove_ref(&latest).unwrap();
    assert_eq!(cache.get_ref(&latest).unwrap(), None);
    assert_eq!(failure(cache.remove_ref(&latest)), ErrorKind::Missing);
    cache.set_ref(&latest, first, None).unwrap();
    cache.remove(first.digest()).unwrap();
    assert_eq!(failure(cache.set_ref(&latest, first, None)), ErrorKind::Missing);
}

#[test]
fn swap_ref_writes_only_over_what_it_expects() {
    let ((_sandbox, cache), latest) = (begin(), name("latest"));
    let (first, second) = (put(&cache, "first"), put(&cache, "second"));
    assert_eq!(failure(cache.swap_ref(&latest, Some(first), second, None)), ErrorKind::Conflict);
    cache.swap_ref(&latest, None, first, None).unwrap();
    for wrong in [None, Some(second)] {
        assert_eq!(failure(cache.swap_ref(&latest, wrong, second, None)), ErrorKind::Conflict);
        assert_eq!(cache.get_ref(&latest).unwrap(), Some(first));
    }
    cache.swap_ref(&latest, Some(first), second, None).unwrap();
    assert_eq!(cache.get_ref(&latest).unwrap(), Some(second));
}

#[test]
fn get_ref_finds_what_another_host_pushed() {
    let (sandbox, cache, server) = begin_with_remote();
    let id = put(&cache, "text");
    cache.set_ref(&name("latest"), id, None).unwrap();
    cache.push().unwrap();
    let other = sandbox.with_store("other");
    other.configure("remote", &server.url());
    let other = Cache::open(&other.store).unwrap();
    assert_eq!(other.get_ref(&name("latest")).unwrap(), Some(id));
    assert_eq!(read(&other, Digest::of("text")), b"text");
}
