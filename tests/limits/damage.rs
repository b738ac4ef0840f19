//! Damage to what eviction goes by: pins, directory messages, times of use and `run/state`.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::SystemTime;

use super::common::*;
use crate::support::*;

const EVICT_ALL: &[&str] = &["gc", "--max-size", "0"];

/// Pins a tree of two levels as `tools`. Gives its root and its files.
fn pinned_tree(sandbox: &Sandbox) -> (String, Vec<Blob>) {
    let files = blobs(0..3, KIB);
    for (path, blob) in ["tree/a", "tree/sub/b", "tree/sub/c"].iter().zip(&files) {
        sandbox.write(path, &blob.bytes);
    }
    let id = sandbox.put_tree("tree");
    sandbox.run(&["pin", "tools", &id]).ok();
    (id.trim_start_matches("trees/").to_owned(), files)
}

fn flip(path: &Path, offset: usize, bit: u8) {
    let file = File::options().read(true).write(true).open(path).unwrap();
    file.write_all_at(&[fs::read(path).unwrap()[offset] ^ bit], offset as u64).unwrap();
}

#[test]
fn a_flipped_bit_anywhere_in_a_pinned_root_or_its_record_loses_nothing() {
    let sandbox = Sandbox::begin();
    let (root, files) = pinned_tree(&sandbox);
    // After its target, a record has nothing that bears on this.
    for (path, end) in [(sandbox.object_file(&root), 150), (sandbox.store.join("pins/tools"), 83)] {
        for offset in (0..end).step_by(3) {
            let bit = [1, 2, 16, 64, 128][offset % 5];
            flip(&path, offset, bit);
            sandbox.run(EVICT_ALL).exits(2).says("\"tools\" is broken").says("unpin");
            assert_eq!(stored(&sandbox, &files), [true; 3], "{path:?} at {offset}");
            flip(&path, offset, bit);
        }
    }
    sandbox.run(EVICT_ALL).ok();
}

#[test]
fn a_quarantined_directory_protects_its_files_until_the_tree_is_put_again() {
    let sandbox = Sandbox::begin();
    let (_, files) = pinned_tree(&sandbox);
    sandbox.damage(sandbox.put_tree("tree/sub").trim_start_matches("trees/"));
    assert!(sandbox.run(&["verify", "--repair"]).exits(4).stdout.contains("broken-pin"));
    sandbox.configure("max-size", "1M");
    for blob in blobs(10..14, 400 * KIB) {
        sandbox.put(&blob);
    }
    sandbox.run(EVICT_ALL).exits(2).says("put the tree again");
    assert_eq!(stored(&sandbox, &files), [true; 3]);
    assert!(sandbox.run(&["status"]).ok().stdout.contains("\"tools\" is broken"));

    sandbox.put_tree("tree");
    sandbox.run(EVICT_ALL).ok();
    assert_eq!([figure(&sandbox, "objects"), figure(&sandbox, "quarantine_bytes")], [5, 0]);
}

#[test]
fn a_damaged_pin_outlasts_a_repair_and_ends_with_unpin() {
    let sandbox = Sandbox::begin();
    let (_, files) = pinned_tree(&sandbox);
    flip(&sandbox.store.join("pins/tools"), 0, 1);
    assert!(sandbox.run(&["verify", "--repair"]).exits(4).stdout.contains("unpin"));
    sandbox.run(EVICT_ALL).exits(2);
    assert_eq!(stored(&sandbox, &files), [true; 3]);
    sandbox.run(&["unpin", "tools"]).ok();
    sandbox.run(EVICT_ALL).ok();
    assert_eq!(figure(&sandbox, "usage_bytes"), 0);
}

#[test]
fn a_last_use_that_is_a_year_ahead_counts_as_now_and_then_ages() {
    let test = Sandbox::begin();
    let (sandbox, failpoints) = test.steered();
    let all = blobs(0..2, KIB);
    put_aged(&sandbox, &all);
    set_last_use(&sandbox, &all[0], SystemTime::now() + 365 * 24 * HOUR);
    for line in sandbox.run(&["ls", "--json"]).ok().json_lines() {
        let used = humantime::parse_rfc3339(line["last_used"].as_str().unwrap()).unwrap();
        assert!(used <= SystemTime::now());
    }
    sandbox.run(&["gc", "--max-age", "30m"]).ok();
    assert_eq!(stored(&sandbox, &all), [true, false]);
    failpoints.set_clock_ahead(HOUR);
    sandbox.run(&["gc", "--max-age", "30m"]).ok();
    assert!(!sandbox.stores(&all[0]));
}

fn overwrite_state(sandbox: &Sandbox, seed: u64) {
    let mut state = File::options().write(true).open(sandbox.store.join("run/state")).unwrap();
    state.write_all(&Blob::seeded(seed, state.metadata().unwrap().len() as usize).bytes).unwrap();
}

#[test]
fn garbage_in_the_shared_state_is_set_right_and_evicts_nothing() {
    let sandbox = Sandbox::begin();
    sandbox.configure("max-size", "10M");
    let all = blobs(0..8, 64 * KIB);
    put_aged(&sandbox, &all[..6]);
    overwrite_state(&sandbox, 1);
    sandbox.put(&all[6]);
    let counts = ["objects", "published", "hits", "staged_bytes", "failed_uploads"];
    assert_eq!(counts.map(|name| figure(&sandbox, name)), [7, 1, 0, 0, 0]);

    let mount = sandbox.mount(&[]);
    fs::write(mount.path("staging/scratch"), &all[7].bytes).unwrap();
    let usage = figure(&sandbox, "usage_bytes");
    overwrite_state(&sandbox, 2);
    sandbox.run(&["gc"]).ok();
    eventually("the usage is right again", || figure(&sandbox, "usage_bytes") == usage);
    fs::rename(mount.path("staging/scratch"), mount.object(&all[7])).unwrap();
    assert_eq!(counts.map(|name| figure(&sandbox, name)), [8, 1, 0, 0, 0]);
    assert_eq!(sandbox.status()["mounts"][0]["pid"], mount.daemon.pid());
    assert!(all.iter().all(|blob| mount.serves(blob)));
}
