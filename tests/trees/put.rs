//! `put DIR`.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, symlink};
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::time::UNIX_EPOCH;

use rustix::fs::{CWD, FileType, Mode, mknodat};

use super::model::{Node, Tree, file};
use crate::support::{Blob, KIB, MIB, Sandbox};

/// `make` adds to a directory an entry whose name begins with `odd`.
#[track_caller]
fn assert_refused(sandbox: &Sandbox, cause: &str, make: impl FnOnce(&Path)) {
    let source = Tree::sample().lay_out(sandbox);
    make(&Path::new(&source).join("sub"));
    let refusal = sandbox.run(&["put", &source]).exits(2).says(&format!("{source}/sub/odd"));
    assert_eq!(refusal.says(cause).stdout, "");
    assert_eq!(sandbox.run(&["ls"]).ok().stdout, "");
}

#[test]
fn what_a_tree_cannot_hold_is_an_error_that_names_it() {
    let sandbox = Sandbox::begin();
    let raw = OsStr::from_bytes(b"odd\xff");
    assert_refused(&sandbox, "FIFO", |dir| {
        mknodat(CWD, dir.join("odd"), FileType::Fifo, Mode::RUSR, 0).unwrap()
    });
    assert_refused(&sandbox, "socket", |dir| drop(UnixListener::bind(dir.join("odd")).unwrap()));
    assert_refused(&sandbox, "UTF-8", |dir| fs::write(dir.join(raw), "").unwrap());
    assert_refused(&sandbox, "UTF-8", |dir| symlink(raw, dir.join("odd")).unwrap());
    assert_refused(&sandbox, "256 levels", |dir| {
        fs::create_dir_all(dir.join("odd").join("d/".repeat(255))).unwrap()
    });
}

#[test]
#[ignore = "needs root"]
fn a_device_is_an_error_that_names_it() {
    assert_refused(&Sandbox::begin(), "device", |dir| {
        let null = rustix::fs::makedev(1, 3);
        mknodat(CWD, dir.join("odd"), FileType::CharacterDevice, Mode::RUSR, null).unwrap()
    });
}

#[test]
fn members_are_synced_in_batches_and_the_root_is_published_last() {
    let sandbox = Sandbox::begin();
    sandbox.configure("sync", "true");
    let ((steered, failpoints), tree) = (sandbox.steered(), Tree::grid(4, 50));
    failpoints.watch_disk();
    tree.put(&steered);

    let published = sandbox.events_of("published");
    assert_eq!(published.len(), tree.members().len());
    assert_eq!(published.last().unwrap()["digest"], tree.message().hex);
    let log = failpoints.disk_log();
    let positions =
        |verb: &str| Vec::from_iter((0..log.len()).filter(|&at| log[at].starts_with(verb)));
    let (syncs, renames) = (positions("sync"), positions("rename"));
    assert!((2..10).contains(&syncs.len()), "{} syncs", syncs.len());
    assert!(syncs[0] < renames[0] && renames.last() < syncs.last());
}

#[test]
fn what_is_stored_already_is_not_written_again() {
    let sandbox = Sandbox::begin();
    let mut tree = Tree::grid(2, 10);
    tree.0.insert("large".into(), file(Blob::seeded(1, 2 * MIB).bytes));
    tree.put(&sandbox);
    tree.0.insert("new".into(), file("new"));

    let (steered, failpoints) = sandbox.steered();
    failpoints.watch_disk();
    tree.put(&steered);
    let is_staging = |line: &&String| line.starts_with("write") && !line.contains("claim");
    let log = failpoints.disk_log();
    let writes =
        Vec::from_iter(log.iter().filter(is_staging).filter(|line| line.contains("staging")));
    assert_eq!(writes.len(), 2, "only the new file and the root are new: {writes:?}");
}

#[test]
fn putting_again_mends_a_damaged_member() {
    let sandbox = Sandbox::begin();
    let tree = Tree::sample();
    tree.put(&sandbox);
    tree.members().iter().for_each(|member| sandbox.damage(&member.hex));
    let id = tree.put(&sandbox);
    tree.assert_at(sandbox.mount(&[]).path(id));
}

#[test]
fn a_file_that_changes_while_it_is_read_fails_the_put() {
    for size in [KIB, 2 * MIB] {
        let sandbox = Sandbox::begin();
        let (steered, failpoints) = sandbox.steered();
        let path = sandbox.write("source/restless", Blob::seeded(1, size).bytes);
        let writer = fs::File::options().write(true).open(&path).unwrap();
        // Or the write might fall into the same tick of the filesystem's clock.
        writer.set_modified(UNIX_EPOCH).unwrap();

        let pause = failpoints.pause("member-opened");
        let mut put = steered.start(&["put", "--pin", "tree", "source"]);
        pause.wait_until_reached();
        writer.write_all_at(b"changed", 100).unwrap();
        pause.resume();
        assert_eq!(put.wait().exits(2).says("source/restless").says("changed").stdout, "");
        assert_eq!(sandbox.status()["pins"], serde_json::json!([]));
        sandbox.run(&["verify"]).ok();
    }
}

#[test]
fn a_file_that_changes_between_hashing_and_copying_gets_no_wrong_digest() {
    let sandbox = Sandbox::begin();
    let ((steered, failpoints), blob) = (sandbox.steered(), Blob::seeded(1, 2 * MIB));
    let path = sandbox.write("source/restless", &blob.bytes);
    let pause = failpoints.pause("file-hashed");
    let mut put = steered.start(&["put", "source"]);
    pause.wait_until_reached();

    // With its size and time as they were, nothing gives the change away.
    let writer = fs::File::options().write(true).open(&path).unwrap();
    let modified = writer.metadata().unwrap().modified().unwrap();
    writer.write_all_at(b"changed", 100).unwrap();
    writer.set_modified(modified).unwrap();
    pause.resume();
    assert!(put.wait().ok().stdout.starts_with(&Tree::read(&sandbox.path("source")).id()));
    assert!(!sandbox.stores(&blob));
    sandbox.run(&["verify"]).ok();
}

#[test]
fn a_wrong_expectation_publishes_no_tree() {
    let sandbox = Sandbox::begin();
    let (tree, other) = (Tree::sample(), Tree::grid(1, 1).id());
    let source = tree.lay_out(&sandbox);
    sandbox.run(&["put", "--expect", &other, &source]).exits(1);
    assert!(!sandbox.stores(&tree.message()));
    sandbox.run(&["put", "--expect", &tree.id(), &source]).ok();
}

#[test]
fn a_tree_larger_than_the_cache_fails_instead_of_evicting_itself() {
    let sandbox = Sandbox::begin();
    sandbox.configure("max-size", "2M");
    let part = |seed: u64| (seed.to_string(), file(Blob::seeded(seed, 200 * KIB).bytes));
    let tree = Tree::of((0..20).map(part));
    sandbox.run(&["put", &tree.lay_out(&sandbox)]).exits(2).says("max-size");
    assert!(!sandbox.stores(&tree.message()));
    assert_eq!(sandbox.staged_files(), Vec::<std::path::PathBuf>::new());
    Tree::of((0..4).map(part)).put(&sandbox);
}

#[test]
fn symlinks_are_stored_and_never_followed() {
    let sandbox = Sandbox::begin();
    let outside = sandbox.write("outside/file", "outside");
    let link = |path: &Path| Node::Symlink(path.to_str().unwrap().into());
    let tree = Tree::of([("file", link(&outside)), ("directory", link(outside.parent().unwrap()))]);
    tree.put(&sandbox);
    assert!(!sandbox.stores(&Blob::of("outside")));
}
