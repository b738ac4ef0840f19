//! What one program protects or limits, the other's collector respects.

use std::fs::File;
use std::time::Duration;

use crate::support::{Blob, KIB, MIB, Sandbox, eventually};
use crate::{assert_gets_tree, both_ways, evict_all, hold, lay_out_tree, release};

/// Has `collector` evict all that it can, by its command and by the pressure of a write.
#[track_caller]
fn assert_keeps(collector: &Sandbox, kept: &[Blob]) {
    let loose = Blob::of("protected by nothing");
    collector.put(&loose);
    evict_all(collector);
    assert!(!collector.stores(&loose));
    collector.configure("max-size", "3M");
    (0..4).for_each(|seed| collector.put(&Blob::seeded(seed, 700 * KIB)));
    collector.configure("max-size", "none");
    assert!(kept.iter().all(|blob| collector.stores(blob)));
}

#[track_caller]
fn assert_evicts(collector: &Sandbox, blobs: &[Blob]) {
    eventually("they are evicted", || {
        evict_all(collector);
        !blobs.iter().any(|blob| collector.stores(blob))
    });
}

#[test]
#[ignore = "needs a released program"]
fn holds_of_objects_and_trees_last_until_they_end() {
    both_ways(|one, other| {
        let (files, mount) = (lay_out_tree(one), one.mount(&[]));
        for holder in [one, &one.with_store(&mount.root), &other.with_store(&mount.root)] {
            let tree = one.put_tree("tree");
            for (id, kept) in [(&tree, &files[..]), (&files[0].hex, &files[..1])] {
                one.put_tree("tree");
                let holding = hold(holder, id);
                assert_keeps(other, kept);
                other.run(&["rm", &files[0].hex]).exits(1);
                let holders = other.status()["holders"].clone();
                assert!(holders.as_array().unwrap().iter().any(|it| it["id"] == **id), "{holders}");
                release(holding);
                assert_evicts(other, &files);
            }
        }
    });
}

#[test]
#[ignore = "needs a released program"]
fn open_files_and_mounted_trees_stay() {
    both_ways(|one, other| {
        let (files, tree) = (lay_out_tree(one), one.put_tree("tree"));
        let (mount, tree_mount) = (one.mount(&[]), one.mount(&["--tree", &tree]));
        assert_keeps(other, &files);
        let open = [&files[0], &files[2]].map(|blob| File::open(mount.object(blob)).unwrap());
        tree_mount.unmount();
        assert_evicts(other, &files[1..2]);
        assert_keeps(other, &[files[0].clone(), files[2].clone()]);
        drop(open);
        assert_evicts(other, &files);
    });
}

#[test]
#[ignore = "needs a released program"]
fn pins_stay_and_leases_end() {
    both_ways(|one, other| {
        let (files, leased) = (lay_out_tree(one), [Blob::of("leased")]);
        one.run(&["put", "--pin", "tools", "tree"]).ok();
        one.run_with_input(&["put", "--pin", "job", "--ttl", "1h", "-"], &leased[0].bytes).ok();
        assert_keeps(other, &leased);
        let (later, seams) = other.steered();
        seams.set_clock_ahead(Duration::from_secs(7200));
        assert_evicts(&later, &leased);
        assert_keeps(&later, &files);
        one.run(&["unpin", "tools"]).ok();
        assert_evicts(other, &files);
    });
}

#[test]
#[ignore = "needs a released program"]
fn a_running_daemon_heeds_a_pin_that_the_other_made_since() {
    both_ways(|one, other| {
        other.configure("max-size", "4M");
        let (mount, files) = (other.mount(&[]), lay_out_tree(one));
        let fill = |seeds: std::ops::Range<u64>| {
            seeds.for_each(|seed| mount.publish(&Blob::seeded(seed, 512 * KIB)).unwrap());
        };
        fill(0..10);
        one.run(&["put", "--pin", "tools", "tree"]).ok();
        fill(10..25);
        assert!(files.iter().all(|blob| one.stores(blob)));
        assert!(!one.stores(&Blob::seeded(10, 512 * KIB)));
    });
}

#[test]
#[ignore = "needs a released program"]
fn the_files_of_a_running_put_stay() {
    both_ways(|one, other| {
        let files = lay_out_tree(one);
        // A small cache has small batches, so some of these are published, with only the claim.
        one.configure("max-size", "4M");
        let many = Vec::from_iter((0..100).map(|seed| Blob::seeded(seed, 8 * KIB)));
        many.iter().for_each(|blob| drop(one.write(format!("tree/a/{}", blob.hex), &blob.bytes)));
        let mount = one.mount(&[]);
        for writer in [one, &other.with_store(&mount.root)] {
            // This one is stored already, and is only taken over.
            other.put(&files[0]);
            let (steered, seams) = writer.steered();
            let pause = seams.pause("files-imported");
            let mut put = steered.start(&["put", "--pin", "tools", "tree"]);
            pause.wait_until_reached();
            let stored = many.iter().chain(&files).filter(|blob| one.stores(blob));
            let stored = Vec::from_iter(stored.cloned());
            assert!(stored.len() > 50, "nothing is published yet");
            evict_all(other);
            assert!(stored.iter().all(|blob| one.stores(blob)));
            pause.resume();
            assert_gets_tree(other, put.wait().ok().stdout.split(' ').next().unwrap());
            other.run(&["unpin", "tools"]).ok();
            assert_evicts(other, &stored);
        }
    });
}

#[test]
#[ignore = "needs a released program"]
fn a_limit_that_one_sets_binds_the_writers_of_both() {
    both_ways(|one, other| {
        let mounts = [one.mount(&[]), other.mount(&[])];
        one.configure("max-size", "4M");
        for mount in &mounts {
            let size = || rustix::fs::statvfs(&mount.root).map(|fs| fs.f_blocks * fs.f_frsize);
            eventually("the mount has the limit", || size().unwrap() <= 4 << 20);
        }
        for seed in 0..24 {
            let blob = Blob::seeded(seed, 512 * KIB);
            match seed as usize % 4 {
                turn @ (0 | 1) => mounts[turn].publish(&blob).unwrap(),
                turn => [one, other][turn - 2].put(&blob),
            }
            let stored = other.run(&["ls", "--json"]).ok().json_lines();
            assert!(stored.len() < 8, "{} objects of 512 KiB", stored.len());
        }
        // What one has staged leaves the other that much less.
        std::fs::write(mounts[0].path("staging/draft"), vec![1; 3 * MIB]).unwrap();
        other.run_with_input(&["put", "-"], vec![2; 2 * MIB]).exits(2);
        std::fs::remove_file(mounts[0].path("staging/draft")).unwrap();
        eventually("there is room", || {
            other.run_with_input(&["put", "-"], vec![2; 2 * MIB]).code == 0
        });
    });
}
