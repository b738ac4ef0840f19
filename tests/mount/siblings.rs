//! What one process does to a store, as the others see it.

use std::fs;

use super::helpers::{SIZES, names, plant};
use crate::support::{Blob, Sandbox, eventually};

#[test]
fn a_publication_is_visible_at_once() {
    let sandbox = Sandbox::begin();
    let (here, there) = (sandbox.mount(&[]), sandbox.mount(&[]));
    let publishers: [&dyn Fn(&Blob); 3] =
        [&|blob| there.publish(blob).unwrap(), &|blob| sandbox.put(blob), &|blob| {
            plant(&sandbox, &blob.hex, &blob.bytes)
        }];
    for (round, publish) in publishers.iter().cycle().take(12).enumerate() {
        let blob = Blob::of(format!("theirs {round}"));
        assert!(!here.serves(&blob) && !here.path("exec").join(&blob.hex).exists());
        publish(&blob);
        if round % 2 == 1 {
            here.publish(&Blob::of(format!("ours {round}"))).unwrap();
        }
        assert!(here.serves(&blob) && here.path("exec").join(&blob.hex).exists());
        assert!(names(here.path("by-digest")).contains(&blob.hex));
    }
}

#[test]
fn no_open_gets_a_removed_copy_and_it_can_be_published_again() {
    let sandbox = Sandbox::begin();
    let (here, there) = (sandbox.mount(&[]), sandbox.mount(&[]));
    for blob in SIZES.map(|size| Blob::seeded(1, size)) {
        let read_then_remove = || {
            assert!(here.serves(&blob));
            eventually("it is removed", || fs::remove_file(there.object(&blob)).is_ok());
        };
        here.publish(&blob).unwrap();
        read_then_remove();
        assert!(!here.serves(&blob));
        there.publish(&blob).unwrap();
        // The kernel still has the removed object's entry for each of these.
        read_then_remove();
        here.publish(&blob).unwrap();
        read_then_remove();
        let file = fs::File::create_new(here.object(&blob)).unwrap();
        drop(file);
        there.publish(&blob).unwrap();
        read_then_remove();
        std::thread::sleep(std::time::Duration::from_secs(1));
        assert!(!here.object(&blob).exists(), "stat trails a removal by over a second");
    }
}
