//! Directories with very many entries.

use std::{fs, thread};

use super::wire::{message, symlink, tree_id};
use crate::support::Sandbox;

#[test]
fn a_large_directory_is_decoded_once_for_all_who_look_into_it() {
    let test = Sandbox::begin();
    let root = message((0..40_000).map(|number| symlink(format!("{number:05}"), "target")));
    test.put(&root);
    let (sandbox, failpoints) = test.steered();
    let mount = sandbox.mount(&["--tree", &tree_id(&root)]);
    failpoints.watch_disk();
    thread::scope(|scope| {
        for number in 0..16 {
            let link = mount.path(format!("{:05}", number * 2000));
            scope.spawn(move || assert_eq!(fs::read_link(link).unwrap().as_os_str(), "target"));
        }
    });
    let is_read = |line: &&String| line.starts_with("read") && line.contains(&root.hex);
    assert_eq!(failpoints.disk_log().iter().filter(is_read).count(), 1);
}
