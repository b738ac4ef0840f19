//! What is saved, and where a restore puts it.

use std::fs;
use std::os::unix::fs::MetadataExt;

use super::{lay_out, objects};
use crate::support::Sandbox;

#[test]
fn every_entry_comes_back_with_its_time_and_mode() {
    let test = Sandbox::begin();
    lay_out(&test);
    let mount = test.mount(&[]);
    let saved = test.run(&["save", "a/key", "work"]).ok().stdout;
    assert!(saved.starts_with("trees/") && saved.ends_with("  a/key\n"), "{saved}");
    assert!(objects(&test).len() < 16, "its files have become objects");
    for (host, copy) in [(&*test, "direct"), (&test.with_store(&mount.root), "new/parent/mounted")]
    {
        // The second time, all is in the way.
        for _ in 0..2 {
            assert_eq!(
                host.shell(&format!("umask 077; digestfs restore a/key {copy}")).ok().stdout,
                saved
            );
            assert_eq!(test.describe(copy), test.describe("work"));
        }
        assert_eq!(host.run(&["save", "a/key", "work"]).ok().stdout, saved);
    }
    test.run(&["verify"]).ok();
}

#[test]
fn a_restore_takes_the_paths_that_it_is_given_and_the_save_has() {
    let test = Sandbox::begin();
    ["a/out/file", "lib/file", "single"]
        .iter()
        .for_each(|path| drop(test.write(format!("from/{path}"), path)));
    test.shell("cd from; digestfs save key a/out b/out ./lib/ single")
        .ok()
        .says("\"b/out\", which is missing");
    test.write("to/unsaved/kept", "kept");
    let restore = "cd to; digestfs restore key single a/out b/out unsaved >&2; grep -r . | sort";
    let found = test.shell(restore).ok().says("leaving \"unsaved\" alone").stdout;
    assert_eq!(found, "a/out/file:a/out/file\nsingle:single\nunsaved/kept:kept\n");
    test.run(&["restore", "key", "y", "z"]).exits(1).says("none of these paths");
    test.run(&["save", "none", "absent", "gone"]).exits(2).says("nothing to save");
}

#[test]
fn what_is_in_the_way_is_replaced_and_no_symlink_is_followed() {
    let test = Sandbox::begin();
    let script = "mkdir -p work/a/b work/c outside/b to/file; cd work
        for name in a/b/x c/x file linked hard; do echo new > $name; done; ln -s file link; cd ..
        echo old > outside/x; ln -s ../outside to/a; ln -s ../outside/x to/linked; ln outside/x to/hard
        touch to/c to/link to/other; digestfs save key work";
    test.shell(script).ok();
    let outside = test.describe("outside");
    test.run(&["restore", "key", "to"]).ok();
    assert_eq!(test.describe("outside"), outside);
    test.shell("rm to/other; touch -r work to").ok();
    assert_eq!(test.describe("to"), test.describe("work"));
}

#[test]
fn a_path_within_another_is_no_way_through_the_saves_symlinks() {
    let test = Sandbox::begin();
    let script = "mkdir -p from/outer from/inner outside; ln -s ../../outside from/outer/way
        echo x > from/inner/file; cd from; digestfs save key outer inner";
    test.shell(script).ok();
    for _ in 0..2 {
        test.shell("mkdir -p to; cd to; digestfs restore key outer outer/way/inner").ok();
        assert_eq!(fs::read_dir(test.path("outside")).unwrap().count(), 0);
    }
    test.shell("cd from/outer; HOME=$PWD/.. digestfs save up . ../inner; cd ../../to/outer; HOME=$PWD/.. digestfs restore up . ../inner").ok();
    assert!(test.path("to/inner/file").exists());
}

#[test]
fn a_symlink_that_is_given_as_a_path_is_followed() {
    let test = Sandbox::begin();
    test.shell("mkdir big other; echo x > big/file; ln -s big target; ln -s other again").ok();
    test.shell("digestfs save key target; digestfs restore key again; test -L again; cmp big/file other/file").ok();
}

#[test]
fn a_saved_file_does_not_replace_a_directory_that_is_given() {
    let test = Sandbox::begin();
    test.shell("echo x > file; mkdir precious; touch precious/x; digestfs save key file").ok();
    test.run(&["restore", "key", "precious"]).exits(2).says("is a directory");
    assert!(test.path("precious/x").exists());
}

#[test]
fn exclusions_special_files_and_the_store_are_left_out() {
    let test = Sandbox::begin();
    let host = test.with_store("target/cache");
    let script = "mkdir -p target/debug/incremental target/logs target/keep; cd target; mkfifo pipe
        touch debug/incremental/x debug/app logs/x keep/a.log keep/incremental2 keep/b; cd ..
        digestfs save key ./target/ --exclude '*/incremental' --exclude '*.log' --exclude ./target/logs/ >&2
        digestfs restore key copy >&2; find copy -mindepth 1 -printf '%P\n' | sort";
    let outcome = host.shell(script).ok().says("which is a FIFO");
    assert_eq!(outcome.stdout, "debug\ndebug/app\nkeep\nkeep/b\nkeep/incremental2\n");
    host.run(&["save", "key", "target", "--exclude", "["]).exits(2).says("--exclude");
}

#[test]
fn copies_are_the_callers_own_keep_their_holes_and_lose_set_id_bits() {
    let test = Sandbox::begin();
    let script = "mkdir work; echo x > work/a; chmod 6755 work/a; ln work/a work/b; truncate -s 20M work/hole
        digestfs save key work; digestfs restore key one; echo changed > one/a; digestfs restore key two
        diff -r work two";
    test.shell(script).ok();
    assert_eq!(fs::metadata(test.path("two/a")).unwrap().mode() & 0o7777, 0o755);
    assert!(fs::metadata(test.path("two/hole")).unwrap().blocks() < 100);
}

#[test]
fn a_path_within_one_that_was_not_saved_is_restored() {
    let test = Sandbox::begin();
    test.shell("mkdir -p a/b; touch a/b/x; digestfs save key a/b; rm -r a; digestfs restore key a a/b; test -e a/b/x").ok();
}

#[test]
fn no_restore_overwrites_the_store() {
    let test = Sandbox::begin();
    let host = test.with_store("home/cache/store");
    for (number, path) in ["cache", "cache/store", "cache/store/format"].iter().enumerate() {
        test.write(format!("from{number}/{path}"), "99");
        host.run(&["save", "key", &format!("from{number}")]).ok();
        host.run(&["restore", "key", "home"]).exits(2).says("overwrite the cache");
    }
    host.shell("mkdir -p fine/cache; touch fine/cache/x; digestfs save key fine; digestfs restore key home").ok();
}
