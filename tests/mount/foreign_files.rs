//! Symlinks and FIFOs in the store are never followed or served.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::Path;

use super::helpers::{evict_all, findings, listed, names, text};
use crate::support::{Blob, Sandbox};

fn fifo(path: &Path) {
    use rustix::fs::{CWD, FileType, Mode, mknodat};
    mknodat(CWD, path, FileType::Fifo, Mode::RWXU, 0).unwrap();
}

/// Puts a symlink, then a FIFO, at the part of an object's path that is `levels` above its file.
fn check_in_place_of_object(levels: usize, code: &str) {
    let (test, blob) = (Sandbox::begin(), Blob::of("the right bytes, in the wrong place"));
    for is_link in [true, false] {
        let sandbox = test.with_store(test.fresh_path("store"));
        sandbox.put(&blob);
        let file = sandbox.object_file(&blob.hex);
        let (place, outside) = (file.ancestors().nth(levels).unwrap(), test.fresh_path("outside"));
        fs::rename(place, &outside).unwrap();
        if is_link {
            symlink(&outside, place).unwrap()
        } else {
            fifo(place)
        }
        let snapshot = || test.shell(&format!("ls -lR --full-time {}", text(&outside))).ok().stdout;
        let (before, mount) = (snapshot(), sandbox.mount(&[]));

        assert!(!mount.serves(&blob));
        assert!(names(mount.path("by-digest")).is_empty() && listed(&sandbox).is_empty());
        for command in ["has", "get", "rm"] {
            sandbox.run(&[command, &blob.hex]).exits(1);
        }
        evict_all(&sandbox);
        assert_eq!(findings(&sandbox, 4), [(code.to_owned(), text(place).to_owned())]);
        assert_eq!(mount.publish(&blob).is_ok(), mount.serves(&blob));
        sandbox.run(&["verify", "--repair"]).exits_within(0..=1);
        mount.publish(&blob).unwrap();
        assert!(mount.serves(&blob) && findings(&sandbox, 0).is_empty());
        evict_all(&sandbox);
        assert_eq!(snapshot(), before);
    }
}

#[test]
fn in_place_of_an_object() {
    check_in_place_of_object(0, "not-a-file");
}

#[test]
fn in_place_of_a_shard() {
    check_in_place_of_object(1, "not-a-directory");
}

#[test]
fn in_place_of_all_shards() {
    check_in_place_of_object(2, "not-a-directory");
}

#[test]
fn in_place_of_the_staging_area() {
    let (test, blob) = (Sandbox::begin(), Blob::of("new"));
    let outside = test.write("outside/precious", "keep me").parent().unwrap().to_owned();
    for is_link in [true, false] {
        let sandbox = test.with_store(test.fresh_path("store"));
        let (mount, staging) = (sandbox.mount(&[]), sandbox.store.join("staging"));
        fs::remove_dir_all(&staging).unwrap();
        if is_link {
            symlink(&outside, &staging).unwrap()
        } else {
            fifo(&staging)
        }

        assert!(mount.publish(&blob).is_err() && File::create(mount.path("staging/a")).is_err());
        sandbox.run_with_input(&["put", "-"], &blob.bytes).exits(2).says("verify --repair");
        sandbox.run(&["gc"]);
        assert_eq!(findings(&sandbox, 4), [("not-a-directory".into(), text(&staging).into())]);
        sandbox.run(&["verify", "--repair"]).exits(1);
        mount.publish(&blob).unwrap();
        evict_all(&sandbox);
        assert_eq!(names(&outside), ["precious"]);
    }
}

#[test]
fn a_directory_that_is_no_store_is_refused_untouched() {
    let sandbox = Sandbox::begin();
    sandbox.write("store/thesis.tex", "years of work");
    for command in [&["put", "store/thesis.tex"][..], &["mount", "-f", "mount"], &["gc"], &["ls"]] {
        sandbox.run(command).exits(2).says(text(&sandbox.store));
    }
    sandbox.run(&["verify", "--repair"]).exits(8);
    assert_eq!(names(&sandbox.store), ["thesis.tex"]);
}
