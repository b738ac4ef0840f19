//! What tidy people, backup tools and garbage do to a store.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use super::mounts_at;
use crate::support::{Blob, KIB, Sandbox, eventually};

#[test]
fn a_daemon_whose_store_is_removed_leaves_and_says_why() {
    let (test, blob) = (Sandbox::begin(), Blob::of("again"));
    // The last is what a write in the middle of the removal leaves.
    for removal in
        ["store/*", "store", "store/run", "store/run/locks.3", "store/*; mkdir store/cas"]
    {
        let (steered, failpoints) = test.steered();
        failpoints.set_background(false);
        let mut mount = steered.mount_at("mnt", &[]);
        mount.publish(&blob).unwrap();
        let _open = File::open(mount.object(&blob)).unwrap();
        test.shell(&format!("rm -rf {removal}")).ok();
        failpoints.set_background(true);
        eventually("the daemon leaves", || !mount.daemon.is_running());
        mount.daemon.wait().exits(2).says("was removed from the store");
        assert_eq!(mounts_at(&mount.root), 0);
        test.put(&blob);
    }
}

#[test]
fn backups_skip_a_store_until_its_tag_is_removed() {
    let test = Sandbox::begin();
    let blobs = ["a", "b", "c", "d", "e", "f"].map(Blob::of);
    let sandbox: &Sandbox = &test;
    std::thread::scope(|scope| {
        blobs.iter().for_each(|blob| drop(scope.spawn(|| sandbox.put(blob))))
    });
    let archived = || test.shell("tar -c --exclude-caches store | tar -t").ok().stdout;
    assert_eq!(archived(), "store/\nstore/CACHEDIR.TAG\n");
    test.run(&["verify"]).ok();
    fs::remove_file(test.store.join("CACHEDIR.TAG")).unwrap();
    test.put(&Blob::of("later"));
    assert!(archived().contains(&blobs[0].hex));
}

#[test]
fn a_long_input_is_not_echoed_whole() {
    let (test, long) = (Sandbox::begin(), "é".repeat(50 * KIB));
    test.put(&Blob::of("any"));
    let is_short = |said: String| assert!(said.len() < 2 * KIB, "{} bytes", said.len());
    for command in
        [&["get"][..], &["put"], &["unpin"], &["gc", "--max-age"], &["config", "sync"], &[]]
    {
        is_short(test.run(&[command, &[&long]].concat()).exits(2).stderr);
    }
    let long = long.repeat(9);
    for text in
        [format!("max-size = '{long}'"), format!("remote = '{long}'"), format!("'{long}' = 1")]
    {
        test.write("store/config.toml", text);
        is_short(test.run(&["status"]).exits(2).says("config.toml: line 1").stderr);
    }
}

#[test]
fn a_huge_file_among_the_events_is_not_read_whole() {
    let test = Sandbox::begin();
    test.put(&Blob::of("logged"));
    File::create(test.store.join("events/1")).unwrap().set_len(3 << 30).unwrap();
    assert!(test.shell("ulimit -d 200000; digestfs events").ok().stdout.contains("published"));
}

#[test]
fn garbage_in_the_counters_is_set_right_and_evicts_nothing() {
    let (test, [old, new]) = (Sandbox::begin(), ["old", "new"].map(Blob::of));
    test.configure("max-size", "10M");
    test.put(&old);
    // The counters, and the number of the log's segment after them.
    let state = File::options().write(true).open(test.store.join("run/state")).unwrap();
    state.write_all_at(&[0x5a; 33 * 8], 0).unwrap();
    test.put(&new);
    assert!(test.stores(&old) && test.stores(&new));
    assert_eq!((test.status()["published"].as_u64(), test.events().len()), (Some(1), 2));
}

#[test]
fn a_leftover_of_any_depth_is_cleared() {
    let test = Sandbox::begin();
    test.put(&Blob::of("any"));
    test.write(format!("store/staging/{}file", "d/".repeat(300)), "deep");
    test.shell("ulimit -n 100; digestfs gc").ok();
    assert!(test.staged_files().is_empty());
}
