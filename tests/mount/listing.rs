//! Listings of the mount.

use std::collections::BTreeSet;
use std::fs;

use super::helpers::{listed, names, plant};
use crate::support::{Blob, Sandbox};

fn plant_many(sandbox: &Sandbox, numbers: std::ops::Range<u32>) -> BTreeSet<String> {
    let blobs = numbers.map(|n| Blob::of(n.to_string()));
    blobs.inspect(|blob| plant(sandbox, &blob.hex, &blob.bytes)).map(|blob| blob.hex).collect()
}

#[test]
fn a_long_listing_has_every_object_once() {
    let sandbox = Sandbox::begin();
    let mount = sandbox.mount(&[]);
    assert_eq!(names(&mount.root), ["by-digest", "exec", "pins", "refs", "staging", "trees"]);
    let all = Vec::from_iter(plant_many(&sandbox, 0..3000));
    assert_eq!(names(mount.path("by-digest")), all);
    assert_eq!(listed(&sandbox), all);
    sandbox.shell("digestfs ls | head -n 1").ok();
    assert_eq!(sandbox.shell("(digestfs ls; echo $? >&2) | true").ok().stderr, "0\n");
}

#[test]
fn a_listing_streams_and_survives_changes_between_its_pages() {
    let sandbox = Sandbox::begin();
    let mount = sandbox.mount(&[]);
    let mut lasting = plant_many(&sandbox, 0..3000);
    let listing = fs::read_dir(mount.path("by-digest")).unwrap();
    let mut listing = listing.map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let mut seen: Vec<_> = listing.by_ref().take(100).collect();
    let last = lasting.pop_last().unwrap();
    for hex in seen.iter().chain([&last]) {
        fs::remove_file(sandbox.object_file(hex)).unwrap();
    }
    let late = plant_many(&sandbox, 3000..3100).pop_last().unwrap();
    seen.extend(listing);
    let distinct = BTreeSet::from_iter(seen.iter().cloned());
    assert_eq!(distinct.len(), seen.len());
    assert!(distinct.is_superset(&lasting));
    assert!(distinct.contains(&late) && !distinct.contains(&last), "all was read at the start");
}
