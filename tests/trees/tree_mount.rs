//! `mount --tree`.

use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::thread;

use rustix::mount::{MountFlags, mount_remount};
use rustix::process::Signal;

use super::model::{Node, Tree, file};
use super::namespace::{METRICS, assert_unchangeable, inodes};
use crate::support::{Blob, KIB, MIB, Mount, Sandbox, errno, eventually};

/// The state letter of each of the daemon's threads.
fn thread_states(mount: &Mount) -> Vec<char> {
    let threads = fs::read_dir(mount.worker().proc("task")).unwrap();
    let stats =
        threads.filter_map(|thread| fs::read_to_string(thread.ok()?.path().join("stat")).ok());
    stats.filter_map(|stat| stat.rsplit_once(") ")?.1.chars().next()).collect()
}

#[test]
fn the_tree_is_the_root_and_nothing_changes_it() {
    let sandbox = Sandbox::begin();
    let mount = sandbox.mount(&["--tree", &Tree::sample().put(&sandbox)]);
    assert_unchangeable(&mount.root);
    assert_eq!(errno(fs::metadata(mount.path("by-digest"))), libc::ENOENT);
    assert_eq!(
        sandbox.spawn(&mut sandbox.program(mount.path("sub/run"))).wait().ok().stdout,
        "ran\n"
    );
    sandbox.with_store(&mount.root).run_with_input(&["put", "-"], "x").exits(2).says("single tree");
    mount.unmount();
}

#[test]
fn warm_reads_reach_no_daemon() {
    let sandbox = Sandbox::begin();
    let mut tree = Tree::sample();
    tree.0.extend(Tree::grid(2, 50).0);
    tree.0.insert("large".into(), file(Blob::seeded(1, 3 * MIB).bytes));
    let mount = sandbox.mount(&["--tree", &tree.put(&sandbox)]);
    let read_all = move |root: &Path| {
        tree.assert_at(root);
        assert_eq!(errno(fs::metadata(root.join("sub/absent.h"))), libc::ENOENT);
    };
    read_all(&mount.root);
    // The first read of a file makes the kernel ask for its attributes once more.
    read_all(&mount.root);

    mount.worker().signal(Signal::STOP);
    eventually("the daemon has stopped", || {
        thread_states(&mount).iter().all(|&state| state == 'T')
    });
    let root = mount.root.clone();
    let reader = thread::spawn(move || read_all(&root));
    eventually("all is read without the daemon", || reader.is_finished());
    reader.join().unwrap();
}

/// A daemon that filled pages unasked would wait for the slow read, and no signal ends that wait.
#[test]
fn a_daemon_that_is_killed_during_a_read_leaves_and_lets_go() {
    let sandbox = Sandbox::begin();
    let (steered, failpoints) = sandbox.steered();
    let mut mount = steered.mount(&["--tree", &Tree::grid(1, 2).put(&sandbox)]);
    let (slow_read, slow_file) = (failpoints.pause("copy-checked"), mount.path("d0/f1"));
    let slow_reader = thread::spawn(move || fs::read(slow_file));
    slow_read.wait_until_reached();
    assert_eq!(fs::read_dir(mount.path("d0")).unwrap().count(), 2);
    assert_eq!(fs::read(mount.path("d0/f0")).unwrap(), b"0 0");

    mount.kill();
    assert!(slow_reader.join().unwrap().is_err());
    assert_eq!(sandbox.status()["held_bytes"], 0);
}

#[test]
fn damage_is_never_served_and_the_right_bytes_mend_it() {
    let sandbox = Sandbox::begin();
    let blobs = [1, 4 * KIB, 3 * MIB].map(|size| Blob::seeded(1, size));
    let mut tree = Tree::of(blobs.iter().map(|blob| (&blob.hex, file(&*blob.bytes))));
    tree.0.insert("-sound".into(), file("sound"));
    let mount = sandbox.mount(&["--tree", &tree.put(&sandbox)]);
    blobs.iter().for_each(|blob| sandbox.damage(&blob.hex));
    assert_eq!(fs::read_dir(&mount.root).unwrap().count(), 4);
    assert_eq!(fs::read(mount.path("-sound")).unwrap(), b"sound");
    for blob in &blobs {
        assert_eq!(errno(fs::read(mount.path(&blob.hex))), libc::EIO);
        assert!(!sandbox.stores(blob));
        sandbox.put(blob);
    }
    tree.assert_at(&mount.root);
}

/// Six files, and their paths in the order of the listing.
fn listed_files(sandbox: &Sandbox) -> (Mount, Vec<(PathBuf, Blob)>) {
    let blobs = Vec::from_iter((0..6).map(|seed| Blob::seeded(seed, 40 * KIB)));
    let tree = Tree::of(blobs.iter().map(|blob| (&blob.hex, file(&*blob.bytes))));
    let mount = sandbox.mount(&["--tree", &tree.put(sandbox)]);
    let paths = fs::read_dir(&mount.root).unwrap().map(|entry| entry.unwrap().path());
    let blob_at = |path: &PathBuf| blobs.iter().find(|it| path.ends_with(&it.hex)).unwrap().clone();
    (mount, paths.map(|path| (path.clone(), blob_at(&path))).collect())
}

#[test]
fn a_reader_that_follows_the_listing_has_its_next_file_read_ahead() {
    let sandbox = Sandbox::begin();
    let (steered, failpoints) = sandbox.steered();
    let (_mount, files) = listed_files(&steered);
    let was_read = |n: usize| {
        failpoints
            .disk_log()
            .iter()
            .any(|it| it.starts_with("read") && it.contains(&files[n].1.hex))
    };
    failpoints.watch_disk();
    for (path, blob) in [&files[3], &files[0], &files[1]] {
        assert_eq!(fs::read(path).unwrap(), blob.bytes);
    }
    eventually("the third file is read ahead", || was_read(2));
    assert!(!was_read(4), "one read is no run");

    // The kernel asks for less than the whole file.
    let (mut third, mut start) = (fs::File::open(&files[2].0).unwrap(), [0; 10]);
    third.read_exact(&mut start).unwrap();
    assert_eq!(start, files[2].1.bytes[..10]);
    assert_eq!(fs::read(&files[2].0).unwrap(), files[2].1.bytes);
}

#[test]
fn damage_is_not_served_from_a_file_that_was_read_ahead() {
    let sandbox = Sandbox::begin();
    let (_mount, files) = listed_files(&sandbox);
    sandbox.damage(&files[3].1.hex);
    for (index, (path, blob)) in files.iter().enumerate() {
        match index {
            3 => assert_eq!(errno(fs::read(path)), libc::EIO),
            _ => assert_eq!(fs::read(path).unwrap(), blob.bytes),
        }
    }
    assert!(!sandbox.stores(&files[3].1));
}

#[test]
fn a_damaged_directory_is_an_error_and_not_a_miss() {
    let sandbox = Sandbox::begin();
    let (inner, tree) = (Tree::sample(), Tree::of([("inner", Node::Directory(Tree::sample()))]));
    let mount = sandbox.mount(&["--tree", &tree.put(&sandbox)]);
    sandbox.damage(&inner.message().hex);
    assert_eq!(errno(fs::read(mount.path("inner/hello"))), libc::EIO);
    sandbox.put(&inner.message());
    tree.assert_at(&mount.root);
}

#[test]
#[ignore = "needs root"]
fn the_inode_table_shrinks_when_the_kernel_drops_its_entries() {
    let sandbox = Sandbox::begin();
    let tree = Tree::grid(5, 100);
    let mount = sandbox.mount(&[&["--tree", &tree.put(&sandbox)], &METRICS[..]].concat());
    for _ in 0..2 {
        tree.assert_at(&mount.root);
        assert_eq!(inodes(&mount), 505);
        // A remount drops the unused entries of this one filesystem.
        let flags = MountFlags::RDONLY | MountFlags::NOSUID | MountFlags::NODEV;
        eventually("the table is empty", || {
            mount_remount(&mount.root, flags, "").unwrap();
            inodes(&mount) == 0
        });
    }
}

#[test]
#[ignore = "needs root and overlayfs"]
fn it_is_the_lower_layer_of_an_overlay() {
    let sandbox = Sandbox::begin();
    let twin = Node::Directory(Tree::sample());
    let tree = Tree::of([("a", twin.clone()), ("b", twin)]);
    let (source, lower) =
        (tree.lay_out(&sandbox), sandbox.mount_at("lower", &["--tree", &tree.put(&sandbox)]));
    // An upper layer cannot lie on overlayfs, as a container's /tmp may.
    let script = "mkdir top merged; mount -t tmpfs top top; mkdir top/upper top/work
        mount -t overlay -o lowerdir=lower,upperdir=top/upper,workdir=top/work overlay merged";
    sandbox.shell(script).ok();
    tree.assert_at(sandbox.path("merged"));
    tree.assert_survives_gc(&sandbox);

    for directory in ["merged", &source] {
        let edits = "a/sub/run >ran; echo more >>a/hello; chmod +x a/hello; rm b/link
            mv a/sub/run a/empty/; rm -r b/sub; mkdir b/sub; mv a/empty moved";
        sandbox.shell(&format!("cd {directory}; {edits}")).ok();
    }
    Tree::read(source.as_ref()).assert_at(sandbox.path("merged"));
    assert_eq!(sandbox.put_tree("merged"), sandbox.put_tree(source));
    tree.assert_at(&lower.root);
    sandbox.shell("umount merged").ok();
    lower.unmount();
}
