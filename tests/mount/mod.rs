//! Publishing, reading, holding and verifying, through real mounts and the real binary.

mod attributes;
mod closing;
mod commands;
mod damage;
mod foreign_files;
mod helpers;
mod holds;
mod isolation;
mod kills;
mod listing;
mod mounting;
mod neighbours;
mod ordinary;
mod races;
mod read_write;
mod scratch;
mod siblings;
mod tools;
mod users;

use crate::support::{Blob, MIB, Sandbox};

#[test]
fn the_main_job() {
    let sandbox = Sandbox::begin();
    let (mount, blob) = (sandbox.mount(&[]), Blob::seeded(1, MIB));
    assert!(!mount.serves(&blob));
    mount.publish(&blob).unwrap();
    assert!(mount.serves(&blob));
    mount.unmount();
    assert_eq!(sandbox.run(&["verify", "--json"]).ok().json()["objects"], 1);
}
