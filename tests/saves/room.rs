//! Saves and restores where space is short, and what a changed save costs.

use super::{join, lay_out, objects, restore_mark, save_marked};
use crate::servers::HttpCache;
use crate::support::{Blob, MIB, Sandbox};

#[test]
#[ignore = "needs root"]
fn a_restore_that_runs_out_of_space_says_so_and_leaves_nothing() {
    let test = Sandbox::begin();
    lay_out(&test);
    test.shell("digestfs save key work; mkdir disk; mount -t tmpfs -o size=5m none disk").ok();
    let stored = objects(&test);
    test.run(&["restore", "key", "disk/new/copy"])
        .exits(2)
        .says("No space left")
        .says("run it again");
    assert_eq!((test.shell("ls -A disk").ok().stdout, objects(&test)), (String::new(), stored));
    test.shell("mount -o remount,size=50m disk; digestfs restore key disk/copy").ok();
    assert_eq!(test.describe("disk/copy"), test.describe("work"));
}

#[test]
#[ignore = "needs root"]
fn a_restore_evicts_from_a_store_that_has_filled_its_disk() {
    let test = Sandbox::begin();
    lay_out(&test);
    test.shell("mkdir disk; mount -t tmpfs -o size=48m none disk").ok();
    let host = test.with_store("disk/store");
    host.configure("max-size", "none");
    host.run(&["save", "key", "work"]).ok();
    let mount = host.mount(&[]);
    for (round, job) in [host.clone(), host.with_store(&mount.root)].iter().enumerate() {
        (0..25).for_each(|seed| host.put(&Blob::seeded(1000 * round as u64 + seed + 100, MIB)));
        job.run(&["restore", "key", "disk/copy"]).ok();
        assert_eq!(test.describe("disk/copy"), test.describe("work"));
        assert!(objects(&host).len() > 20, "it has evicted far more than it needs");
        test.shell("rm -r disk/copy").ok();
        host.shell("digestfs gc --max-size 1; digestfs save key work").ok();
    }
}

#[test]
#[ignore = "needs root"]
fn a_restore_knows_the_disk_of_the_store_though_its_free_space_changes() {
    let test = Sandbox::begin();
    lay_out(&test);
    test.shell("mkdir disk; mount -t tmpfs -o size=48m none disk").ok();
    let (host, failpoints) = test.with_store("disk/store").steered();
    host.configure("max-size", "none");
    host.run(&["save", "key", "work"]).ok();
    (100..125).for_each(|seed| host.put(&Blob::seeded(seed, MIB)));
    let measured = failpoints.pause("disk-measured");
    let mut restore = host.start(&["restore", "key", "disk/copy"]);
    measured.wait_until_reached();
    test.write("disk/log", vec![1; MIB]);
    measured.resume();
    restore.wait().ok();
    assert_eq!(test.describe("disk/copy"), test.describe("work"));
}

#[test]
fn a_restore_holds_every_part_before_it_writes() {
    let test = Sandbox::begin();
    (0..32)
        .for_each(|seed| drop(test.write(format!("work/{seed}"), Blob::seeded(seed, MIB).bytes)));
    test.run(&["save", "key", "work"]).ok();
    let (host, failpoints) = test.steered();
    let pauses = ["download-started", "member-copied"].map(|point| failpoints.pause(point));
    let mut restore = host.start(&["restore", "key", "copy"]);
    pauses.iter().for_each(|pause| pause.wait_until_reached());
    // Its own writes may bring this about, on the store's disk.
    test.run(&["gc", "--max-size", "1"]);
    drop(pauses);
    restore.wait().ok();
    assert_eq!(test.describe("copy"), test.describe("work"));
}

#[test]
fn a_save_that_cannot_fit_evicts_nothing_and_leaves_nothing() {
    let test = Sandbox::begin();
    test.configure("max-size", "8M");
    save_marked(&test, "other", &[]).ok();
    (0..32)
        .for_each(|seed| drop(test.write(format!("large/{seed}"), Blob::seeded(seed, MIB).bytes)));
    let (stored, mount) = (objects(&test), test.mount(&[]));
    for host in [&*test, &test.with_store(&mount.root)] {
        host.run(&["save", "key", "large"]).exits(2).says("raise max-size");
        assert_eq!(objects(&test), stored);
    }
    // What counts is its size once it is compressed.
    test.shell("rm large/*; for n in 1 2 3 4; do yes $n | head -c 8M > large/$n; done; digestfs save key large").ok();
    assert_eq!(restore_mark(&test, "other", &[]), (0, "other".into()));
}

#[test]
fn an_insertion_into_a_large_file_sends_little() {
    let (test, server) = (Sandbox::begin(), HttpCache::start());
    let save = |bytes: &[u8]| {
        let host = join(&test, &server.url());
        test.write("work/large", bytes);
        host.run(&["save", "key", "work"]).ok();
        objects(&host)
    };
    let mut bytes = Blob::seeded(1, 40 * MIB).bytes;
    let before = save(&bytes);
    bytes.splice(MIB..MIB, *b"nine more");
    let new = save(&bytes).iter().filter(|pack| !before.contains(pack)).count();
    // The manifest and the tree's pack are new in any case.
    assert!(before.len() > 12 && new <= 4, "{new} of {}", before.len());
}
