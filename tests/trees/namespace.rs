//! `trees/` and `exec/` in a mount.

use std::fs::{self, File, Permissions};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::Path;

use super::model::{Node, Tree};
use crate::support::{Blob, Mount, Sandbox, errno, eventually};

pub const METRICS: [&str; 2] = ["--metrics-listen", "127.0.0.1:0"];

/// The size of the daemon's inode table. The mount was started with [`METRICS`].
pub fn inodes(mount: &Mount) -> usize {
    let log = mount.log();
    let address = log.split_once("http://").unwrap().1.split_once('/').unwrap().0;
    let (mut stream, mut page) = (TcpStream::connect(address).unwrap(), String::new());
    stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
    stream.read_to_string(&mut page).unwrap();
    page.lines().find_map(|line| line.strip_prefix("digestfs_inodes ")).unwrap().parse().unwrap()
}

/// `root` serves [`Tree::sample`].
pub fn assert_unchangeable(root: &Path) {
    let (hello, new) = (root.join("hello"), root.join("new"));
    let attempts = [
        File::options().write(true).open(&hello).map(drop),
        File::create(&hello).map(drop),
        File::create(&new).map(drop),
        fs::create_dir(&new),
        symlink("hello", &new),
        fs::rename(&hello, &new),
        fs::remove_file(&hello),
        fs::remove_dir(root.join("empty")),
    ];
    assert_eq!(attempts.map(errno), [libc::EROFS; 8]);
    let _ = fs::set_permissions(&hello, Permissions::from_mode(0o777));
    Tree::sample().assert_at(root);
}

#[test]
fn trees_are_read_only_and_not_listed() {
    let sandbox = Sandbox::begin();
    let (mount, id) = (sandbox.mount(&[]), Tree::sample().put(&sandbox));
    let root = mount.path(&id);
    assert_unchangeable(&root);
    let mode = |name| fs::metadata(root.join(name)).unwrap().mode() & 0o7777;
    assert_eq!(["hello", "sub", "sub/run"].map(mode), [0o444, 0o555, 0o555]);
    Tree::default().assert_at(mount.path("trees"));
    for name in ["name", &id["trees/".len()..].to_uppercase(), &Blob::of("absent").hex] {
        assert_eq!(errno(fs::metadata(mount.path("trees").join(name))), libc::ENOENT);
    }
}

#[test]
fn exec_runs_the_objects_that_by_digest_only_reads() {
    let sandbox = Sandbox::begin();
    let (mount, shell) = (sandbox.mount(&[]), Blob::of(fs::read("/bin/sh").unwrap()));
    let program = mount.path("exec").join(&shell.hex);
    assert_eq!(errno(File::create(&program)), libc::EROFS);
    sandbox.put(&shell);
    assert_eq!(fs::metadata(&program).unwrap().mode() & 0o7777, 0o555);
    assert_eq!(errno(File::create(&program)), libc::EROFS);
    assert_eq!(errno(fs::remove_file(&program)), libc::EROFS);
    Tree::default().assert_at(mount.path("exec"));
    assert_eq!(errno(sandbox.program(mount.object(&shell)).status()), libc::EACCES);

    let script = format!("digestfs gc --max-size 0 && digestfs has {} && echo kept", shell.hex);
    let mut running = sandbox.program(program);
    std::os::unix::process::CommandExt::arg0(&mut running, "sh").args(["-c", &script]);
    assert!(sandbox.spawn(&mut running).wait().ok().stdout.ends_with("kept\n"));
}

#[test]
fn identical_subtrees_are_distinct_directories() {
    let sandbox = Sandbox::begin();
    let twin = Node::Directory(Tree::sample());
    let id = Tree::of([("a", twin.clone()), ("b", twin)]).put(&sandbox);
    let (whole, single) = (sandbox.mount(&[]), sandbox.mount(&["--tree", &id]));
    let inode = |path: &Path| fs::metadata(path).unwrap().ino();
    for root in [whole.path(&id), single.root.clone()] {
        assert_ne!(inode(&root.join("a")), inode(&root.join("b")));
        assert_ne!(inode(&root.join("a/sub")), inode(&root.join("b/sub")));
        // With one inode for both, the kernel would move the first to where it saw the second.
        let script = format!("cd {}/a/sub; ls ../../b/sub; env pwd -P", root.display());
        let expected = format!("run\n{}/a/sub\n", root.display());
        assert_eq!(sandbox.shell(&script).ok().stdout, expected);
    }
    assert_ne!(inode(&whole.path(&id).join("a")), inode(&whole.path(Tree::sample().id())));
}

#[test]
fn listings_bring_attributes_with_them() {
    let sandbox = Sandbox::begin();
    let ((steered, failpoints), id) = (sandbox.steered(), Tree::grid(1, 300).put(&sandbox));
    let (whole, single) = (steered.mount(&[]), steered.mount(&["--tree", &id]));
    for root in [whole.path(&id), single.root.clone()] {
        let entries = Vec::from_iter(fs::read_dir(root.join("d0")).unwrap().map(Result::unwrap));
        assert_eq!(entries.len(), 300);
        let pauses = ["lookup", "getattr"].map(|operation| failpoints.pause(operation));
        let statting = std::thread::spawn(move || {
            entries.iter().for_each(|entry| assert!(entry.metadata().unwrap().len() >= 3))
        });
        eventually("the entries are examined", || {
            assert!(!pauses.iter().any(|pause| pause.is_reached()), "the kernel had to ask");
            statting.is_finished()
        });
        statting.join().unwrap();
    }
}

#[test]
#[ignore = "needs Linux 6.18 or later, and makes 60,000 files"]
fn a_long_listing_leaves_a_bounded_table_and_spares_what_is_open() {
    let sandbox = Sandbox::begin();
    let mount = sandbox.mount(&METRICS);
    let blobs: Vec<_> = (0..60_000).map(|number| Blob::of(format!("{number}"))).collect();
    blobs.iter().for_each(|blob| drop(sandbox.write(sandbox.object_file(&blob.hex), &blob.bytes)));
    let open = fs::File::open(mount.object(&blobs[7])).unwrap();
    assert_eq!(fs::read_dir(mount.path("by-digest")).unwrap().count(), blobs.len());
    eventually("the kernel has forgotten some", || inodes(&mount) < 42_000);
    assert_eq!(std::io::read_to_string(open).unwrap(), "7");
    assert!(blobs.iter().step_by(1000).all(|blob| mount.serves(blob)));
}

#[test]
fn the_inode_table_shrinks_when_the_kernel_forgets() {
    let sandbox = Sandbox::begin();
    let (mount, tree) = (sandbox.mount(&METRICS), Tree::grid(5, 100));
    let root = mount.path(tree.put(&sandbox));
    tree.assert_at(&root);
    assert!(inodes(&mount) > 500);
    // The kernel drops all that lies below a name which it finds gone.
    tree.assert_collectable(&sandbox);
    eventually("the table is empty", || !root.exists() && inodes(&mount) == 0);
}

#[test]
fn a_damaged_member_is_an_error_and_then_its_tree_is_gone() {
    let sandbox = Sandbox::begin();
    let (id, mount) = (Tree::sample().put(&sandbox), sandbox.mount(&[]));
    sandbox.damage(&Blob::of("hello\n").hex);
    assert_eq!(errno(fs::read(mount.path(&id).join("hello"))), libc::EIO);
    assert_eq!(errno(fs::read(mount.path(&id).join("sub/run"))), libc::ENOENT);
    sandbox.put(&Blob::of("hello\n"));
    Tree::sample().assert_at(mount.path(&id));
}

#[test]
fn a_lookup_in_a_tree_that_has_been_evicted_is_a_miss() {
    use rustix::fs::{AtFlags, Mode, OFlags, open, statat};
    let sandbox = Sandbox::begin();
    let (tree, mount) = (Tree::sample(), sandbox.mount(&[]));
    let id = tree.put(&sandbox);
    // This keeps the kernel's entry, and holds nothing.
    let below = open(mount.path(&id).join("sub"), OFlags::PATH, Mode::empty()).unwrap();
    tree.assert_collectable(&sandbox);
    let found = statat(&below, "run", AtFlags::empty());
    assert_eq!(found.unwrap_err().raw_os_error(), libc::ENOENT);
}

#[test]
fn an_open_directory_lists_its_entries_although_its_tree_has_lost_another_member() {
    let sandbox = Sandbox::begin();
    let (id, mount) = (Tree::sample().put(&sandbox), sandbox.mount(&[]));
    let listing = fs::read_dir(mount.path(&id).join("sub")).unwrap();
    sandbox.damage(&Blob::of("hello\n").hex);
    assert_eq!(errno(fs::read(mount.path(&id).join("hello"))), libc::EIO);
    assert_eq!(Vec::from_iter(listing.map(|entry| entry.unwrap().file_name())), ["run"]);
}
