//! Where `get` writes, and how much disk that takes.

use std::fs;
use std::os::unix::fs::MetadataExt;

use digestfs::Cache;

use crate::support::{Blob, MIB, Sandbox};

#[test]
fn a_link_to_a_descriptor_is_written_to_where_it_stands() {
    let (test, blob) = (Sandbox::begin(), Blob::of("body\n"));
    test.put(&blob);
    let script = "ln -s /proc/self/fd/1 stdout; ln -s stdout again
        { echo head; digestfs get $ID again; echo tail; } > file
        digestfs get $ID stdout >> file
        digestfs get $ID stdout | cat >> file
        test -L stdout; test -L again; cat file";
    let test = test.with_variable("ID", &blob.hex);
    assert_eq!(test.shell(script).ok().stdout, "head\nbody\ntail\nbody\nbody\n");
    // In the command, that number would be one of the store's files.
    test.shell("ln -s /proc/self/fd/7 closed; digestfs get $ID closed 7>&-").exits(2);
}

#[test]
fn a_fifo_behind_a_symlink_is_written_to_and_other_symlinks_are_replaced() {
    let (test, blob) = (Sandbox::begin(), Blob::of("new\n"));
    test.put(&blob);
    let script = "mkfifo fifo; mkdir directory; echo old > file
        for target in fifo directory file nothing; do ln -s $target to-$target; done
        digestfs get $ID to-fifo & cat fifo; wait $!; test -L to-fifo
        for link in to-directory to-file to-nothing; do
            digestfs get $ID $link; test ! -L $link; cat $link
        done
        cat file; rmdir directory; test ! -e nothing";
    let said = test.with_variable("ID", &blob.hex).shell(script).ok().stdout;
    assert_eq!(said, "new\nnew\nnew\nnew\nold\n");
}

fn sample_tree(test: &Sandbox) -> String {
    test.shell("mkdir -p tree/bin; echo cc > tree/bin/cc; ln -s bin/cc tree/link").ok();
    test.put_tree("tree")
}

#[test]
fn a_tree_fills_a_directory_that_must_stay() {
    let test = Sandbox::begin();
    let id = sample_tree(&test);
    let script = r#"mkdir a b c d e; ln -s c to-c; ln -s d to-d; ln -s e to-e
        (cd a; digestfs get $ID .; diff -r . ../tree)
        (cd b; digestfs get $ID "$PWD"; diff -r . ../tree)
        digestfs get $ID to-c; test -L to-c; diff -r c tree
        digestfs get $ID to-d/; test -L to-d; diff -r d tree"#;
    let test = test.with_variable("ID", &id);
    test.shell(script).ok();
    Cache::open(&test.store).unwrap().get(id.parse().unwrap(), test.path("to-e")).unwrap();
    test.shell("test -L to-e; diff -r e tree").ok();

    test.damage(&Blob::of("cc\n").hex);
    test.shell("mkdir f; cd f; digestfs get $ID .").exits(1);
    assert_eq!(fs::read_dir(test.path("f")).unwrap().count(), 0);
}

#[test]
#[ignore = "needs root"]
fn a_tree_fills_a_mount_point() {
    let test = Sandbox::begin();
    let script = "mkdir own bound volume; mount -t tmpfs tmpfs own; mount --bind volume bound
        for point in own bound; do digestfs get $ID $point; diff -r $point tree; done";
    test.with_variable("ID", sample_tree(&test)).shell(script).ok();
}

#[test]
fn holes_stay_holes() {
    let test = Sandbox::begin();
    let mut bytes = vec![0; 8 * MIB + 5];
    bytes[3 * MIB - 7..][..5000].fill(1);
    let blob = Blob::of(bytes);
    test.write("tree/image", &blob.bytes);
    let (tree, mount) = (test.put_tree("tree"), test.mount(&[]));
    for way in [test.clone(), test.with_store(&mount.root)] {
        let script = "rm -rf out; digestfs get $TREE out; digestfs get $ID out/file
            digestfs get $ID > out/redirected; digestfs get $ID >> out/appended
            tr '\\0' x < tree/image > out/overwritten; digestfs get $ID 1<> out/overwritten";
        way.with_variable("TREE", &tree).with_variable("ID", &blob.hex).shell(script).ok();
        for name in ["image", "file", "redirected", "appended", "overwritten"] {
            assert!(fs::read(test.path("out").join(name)).unwrap() == blob.bytes, "{name}");
        }
        for name in ["image", "file", "redirected"] {
            let taken = fs::metadata(test.path("out").join(name)).unwrap().blocks() * 512;
            assert!(taken < MIB as u64, "{name} takes {taken} bytes");
        }
    }
}
