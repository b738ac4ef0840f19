//! Trees that the kernel serves.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::model::{Node, Tree, file, text};
use super::round_trip::seeds;
use crate::support::{Blob, MIB, Sandbox, errno, eventually};

/// The sandbox unmounts it in the end.
#[track_caller]
fn mount(sandbox: &Sandbox, id: &str, flags: &[&str]) -> PathBuf {
    let root = sandbox.fresh_path("kernel");
    sandbox.run(&[&["mount", &text(&root), "--kernel", "--tree", id], flags].concat()).ok();
    root
}

fn is_mounted(root: &Path) -> bool {
    fs::read_to_string("/proc/thread-self/mounts").unwrap().contains(&text(root))
}

fn is_kept(sandbox: &Sandbox, id: &str) -> bool {
    sandbox.run(&["gc", "--max-size", "1K"]).ok();
    sandbox.run(&["has", "--local", id]).code == 0
}

/// Only a directory's size may differ.
#[track_caller]
fn assert_both_kinds_agree(sandbox: &Sandbox, id: &str, flags: &[&str]) -> PathBuf {
    let (kernel, fuse) =
        (mount(sandbox, id, flags), sandbox.mount(&[&["--tree", id], flags].concat()));
    let owners = |root: &Path| {
        let script = r"find . -printf '%p %U %G %n\n' ! -type d -printf '%p %s\n' | sort";
        sandbox
            .spawn(sandbox.program("sh").args(["-ec", script]).current_dir(root))
            .wait()
            .ok()
            .stdout
    };
    assert_eq!(sandbox.describe(&kernel), sandbox.describe(&fuse.root));
    assert_eq!(owners(&kernel), owners(&fuse.root));
    kernel
}

fn put_preserved(sandbox: &Sandbox, directory: impl AsRef<Path>) -> String {
    sandbox
        .run(&["put", "--preserve", &text(directory)])
        .ok()
        .stdout
        .split(' ')
        .next()
        .unwrap()
        .into()
}

/// Directories and targets of every length around the end of a block.
fn awkward_tree() -> Tree {
    let directory = |bytes: usize| {
        let names = (0..19).map(|index| format!("{index:0196}")).chain(["!".repeat(bytes)]);
        Node::Directory(Tree::of(names.map(|name| (name, file("")))))
    };
    let directories = (30..120).map(|bytes| (format!("d{bytes}"), directory(bytes)));
    let links =
        (4020..4040).chain([4095]).map(|len| (format!("l{len}"), Node::Symlink("x".repeat(len))));
    let crowd =
        Tree::of((0..7000).map(|index| (format!("-{index}"), file((index % 3).to_string()))));
    Tree::of(directories.chain(links).chain([("crowd".into(), Node::Directory(crowd))]))
}

#[test]
#[ignore = "needs root and Linux 6.5"]
fn both_kinds_of_mount_agree_on_generated_trees() {
    let sandbox = Sandbox::begin_with_deadline(Duration::from_secs(600));
    for (index, tree) in
        seeds().map(Tree::seeded).chain([Tree::default(), awkward_tree()]).enumerate()
    {
        let (id, copy) = (tree.put(&sandbox), sandbox.fresh_path("copy"));
        tree.assert_at(assert_both_kinds_agree(&sandbox, &id, &[]));
        sandbox.run(&["get", &id, &text(&copy)]).ok();
        let script = "find . -type f -size 1 -exec chmod 1640 {} +; find . -type l -exec touch -h -d 1960-01-01 {} +";
        sandbox.spawn(sandbox.program("sh").args(["-ec", script]).current_dir(&copy)).wait().ok();
        let flags: &[_] = if index % 2 == 0 {
            &["--allow-other", "--owner", "100000:7"]
        } else {
            &["--allow-other"]
        };
        assert_both_kinds_agree(&sandbox, &put_preserved(&sandbox, &copy), flags);
    }
}

#[test]
#[ignore = "needs root, Linux 6.5 and /usr/bin/python3"]
fn both_kinds_of_mount_agree_on_a_real_toolchain_which_runs() {
    let sandbox = Sandbox::begin_with_deadline(Duration::from_secs(400));
    sandbox.shell(super::toolchains::GATHER_PYTHON).ok();
    let id = put_preserved(&sandbox, "python");
    let root = assert_both_kinds_agree(&sandbox, &id, &[]);
    assert!(is_kept(&sandbox, &id));
    let script = r#"PYTHONHOME=$TREE "$TREE/bin/python3" -c 'import json; print(json.__file__)'"#;
    assert!(
        sandbox
            .with_variable("TREE", root.display())
            .shell(script)
            .ok()
            .stdout
            .starts_with(&text(root))
    );
}

#[test]
#[ignore = "needs root, Linux 6.5 and fsck.erofs"]
fn fsck_accepts_the_images() {
    let test = Sandbox::begin();
    let (sandbox, failpoints) = test.steered();
    let device = sandbox.write("device", "");
    for tree in [Tree::default(), Tree::seeded(1), Tree::seeded(2), awkward_tree()] {
        let (id, pause) = (tree.put(&sandbox), failpoints.pause("image-written"));
        let mut mounting = sandbox.start(&[
            "mount",
            &text(sandbox.fresh_path("kernel")),
            "--kernel",
            "--tree",
            &id,
        ]);
        pause.wait_until_reached();
        let descriptors = fs::read_dir(format!("/proc/{}/fd", mounting.pid()))
            .unwrap()
            .map(|it| it.unwrap().path());
        let image = { descriptors }.find(|it| {
            text(it.read_link().unwrap()).ends_with("(deleted)")
                && it.read_link().unwrap().starts_with(&sandbox.store)
        });
        let mut fsck = sandbox.program("fsck.erofs");
        fsck.arg("--extract").arg(format!("--device={}", device.display())).arg(image.unwrap());
        assert_eq!(sandbox.spawn(&mut fsck).wait().ok().stderr, "");
        pause.resume();
        mounting.wait().ok();
    }
}

#[test]
#[ignore = "needs root, Linux 6.5 and loop devices"]
fn it_is_held_for_as_long_as_it_is_mounted_anywhere() {
    let test = Sandbox::begin();
    let (sandbox, failpoints) = test.steered();
    for by_loop_devices in [false, true] {
        if by_loop_devices {
            failpoints.forbid_file_images();
        }
        let id = Tree::sample().put(&sandbox);
        let root = mount(&sandbox, &id, &[]);
        let status = sandbox.status();
        assert!(
            status["mounts"][0]["path"] == text(&root) && status["mounts"][0]["tree"] == id,
            "{status}"
        );
        assert!(
            status["mounts"][0]["pid"].is_null() && status["held_bytes"].as_u64() > Some(0),
            "{status}"
        );
        assert_eq!(
            sandbox.run(&["why", "--json", &Blob::of("hello\n").hex]).ok().json()["mounts"][0],
            text(&root)
        );
        sandbox.run(&["rm", &Blob::of("hello\n").hex]).exits(1).says(&text(&root));
        sandbox
            .run(&["mount", &text(&root), "--kernel", "--tree", &id])
            .exits(2)
            .says("already mounted");
        sandbox.run(&["reload", &text(&root)]).ok().says("nothing to reload");
        let open = File::open(root.join("link")).unwrap();
        sandbox.run(&["unmount", &text(&root)]).exits(1).says("busy");
        drop(open);

        let (go, script) = (
            sandbox.fresh_path("go"),
            "echo copied; until [ -e $0 ]; do sleep 0.01; done; cat $1/sub/run",
        );
        let mut elsewhere = sandbox.spawn(
            sandbox.program("unshare").args(["--mount", "sh", "-ec", script]).args([&go, &root]),
        );
        eventually("it has a namespace", || elsewhere.stdout_so_far() == "copied\n");
        sandbox.run(&["unmount", &text(&root)]).ok();
        assert!(!is_mounted(&root) && is_kept(&sandbox, &id));
        sandbox.write(go, "");
        assert!(elsewhere.wait().ok().stdout.ends_with("echo ran\n"));
        eventually("the hold ends by itself", || !is_kept(&sandbox, &id));
        assert_eq!(sandbox.status()["mounts"], serde_json::json!([]));
        assert_eq!(fs::read_dir(sandbox.store.join("mounts")).unwrap().count(), 0);
        assert!(!sandbox.shell("losetup").ok().stdout.contains(&text(&sandbox.store)));
    }
}

#[test]
#[ignore = "needs root and Linux 6.5"]
fn a_running_daemon_evicts_around_it_and_takes_it_after_a_plain_umount() {
    let sandbox = Sandbox::begin();
    sandbox.configure("max-size", "8M");
    let (daemon, tree) = (sandbox.mount(&[]), Tree::sample());
    let churn =
        |from| (from..from + 20).for_each(|seed| daemon.publish(&Blob::seeded(seed, MIB)).unwrap());
    churn(0);
    let id = tree.put(&sandbox);
    let root = mount(&sandbox, &id, &[]);
    churn(100);
    tree.assert_at(&root);
    sandbox.shell(&format!("umount {root:?}")).ok();
    sandbox.with_store(&daemon.root).run(&["rm", &Blob::of("hello\n").hex]).ok();
}

#[test]
#[ignore = "needs root and Linux 6.5"]
fn each_copy_is_hashed_once_and_a_damaged_one_never_shows() {
    let test = Sandbox::begin();
    let (sandbox, failpoints) = test.steered();
    let (tree, member) = (Tree::grid(2, 10), Blob::of("1 5"));
    let id = tree.put(&sandbox);
    let is_read_by_a_mount = |id: &str| {
        failpoints.watch_disk();
        mount(&sandbox, id, &[]);
        failpoints
            .disk_log()
            .iter()
            .any(|line| line.starts_with("read") && line.contains(&member.hex))
    };
    assert!(is_read_by_a_mount(&id) && !is_read_by_a_mount(&id));
    assert!(!is_read_by_a_mount(&Tree::grid(3, 10).put(&sandbox)));

    let replace =
        |bytes| fs::rename(sandbox.write("copy", bytes), sandbox.object_file(&member.hex)).unwrap();
    replace("1 6");
    let root = sandbox.path("never");
    sandbox.run(&["mount", &text(&root), "--kernel", "--tree", &id]).exits(1).says(&member.hex);
    assert!(!is_mounted(&root) && sandbox.status()["quarantined"] == 1);

    tree.put(&sandbox);
    fs::create_dir(sandbox.path("remote")).unwrap();
    sandbox.configure("remote", &format!("file://{}", sandbox.path("remote").display()));
    sandbox.run(&["push", "--all"]).ok();
    replace("1 7");
    tree.assert_at(mount(&sandbox, &id, &[]));
    let other = sandbox.with_store("other");
    other.configure("remote", &format!("file://{}", sandbox.path("remote").display()));
    tree.assert_at(mount(&other, &id, &[]));
}

#[test]
#[ignore = "needs root and Linux 6.5"]
fn a_member_that_is_removed_by_hand_is_an_error_and_no_miss() {
    let sandbox = Sandbox::begin();
    let root = mount(&sandbox, &Tree::grid(1, 3).put(&sandbox), &[]);
    fs::remove_file(sandbox.object_file(&Blob::of("0 2").hex)).unwrap();
    assert_eq!(errno(fs::read(root.join("d0/f2"))), libc::ELOOP);
    assert_eq!(errno(fs::read(root.join("d0/absent"))), libc::ENOENT);
    assert_eq!(errno(fs::write(root.join("d0/f1"), "")), libc::EROFS);
}

#[test]
#[ignore = "needs root and Linux 6.5"]
fn its_files_stay_when_its_root_goes_into_quarantine() {
    let sandbox = Sandbox::begin();
    let (tree, id) = (Tree::grid(3, 3), Tree::grid(3, 3).put(&sandbox));
    let root = mount(&sandbox, &id, &[]);
    sandbox.damage(&id["trees/".len()..]);
    sandbox.run(&["verify", "--repair"]).exits(4);
    sandbox.run(&["gc", "--max-size", "100K"]).ok();
    sandbox.run(&["rm", &Blob::of("1 1").hex]).exits(1).says("mounted at");
    tree.assert_at(root);
}

#[test]
#[ignore = "needs root and Linux 6.5"]
fn verify_names_a_mount_until_it_can_no_longer_read_a_damaged_copy() {
    let (sandbox, tree) = (Sandbox::begin(), Tree::grid(2, 2));
    let (id, member) = (tree.put(&sandbox), Blob::of("1 1"));
    let finds = |code: &str| sandbox.run(&["verify"]).exits(4).stdout.contains(code);
    let root = mount(&sandbox, &id, &[]);
    fs::remove_file(sandbox.object_file(&member.hex)).unwrap();
    assert!(finds("broken-mount"));
    tree.put(&sandbox);
    sandbox.run(&["verify"]).ok();

    tree.assert_at(&root);
    sandbox.damage(&member.hex);
    assert!(sandbox.run(&["verify", "--repair"]).exits(4).stdout.contains(&text(&root)));
    tree.put(&sandbox);
    assert!(finds("stale-mount"));
    sandbox.run(&["unmount", &text(root)]).ok();
    tree.assert_at(mount(&sandbox, &id, &[]));
    sandbox.run(&["verify"]).ok();
}

#[test]
#[ignore = "needs root and Linux 6.5"]
fn no_new_mount_serves_a_copy_that_verify_has_found_damaged() {
    let sandbox = Sandbox::begin();
    let id = Tree::grid(2, 2).put(&sandbox);
    sandbox.run(&["unmount", &text(mount(&sandbox, &id, &[]))]).ok();
    sandbox.damage(&Blob::of("1 1").hex);
    sandbox.run(&["verify"]).exits(4);
    sandbox.run(&["mount", "mnt", "--kernel", "--tree", &id]).exits(1);
}

#[test]
#[ignore = "needs root and Linux 6.5"]
fn a_tree_that_loses_its_root_just_before_its_anchor_is_not_mounted() {
    let test = Sandbox::begin();
    let (sandbox, failpoints) = test.steered();
    let (id, pause) = (Tree::sample().put(&sandbox), failpoints.pause("tree-checked"));
    let mut mounting = sandbox.start(&["mount", "mnt", "--kernel", "--tree", &id]);
    pause.wait_until_reached();
    sandbox.damage(&id["trees/".len()..]);
    sandbox.run(&["verify", "--repair"]).exits(1);
    pause.resume();
    mounting.wait().exits(1).says(&id);
}

#[test]
#[ignore = "needs root and Linux 6.5"]
fn mounting_again_and_again_leaves_one_anchor() {
    let sandbox = Sandbox::begin();
    let id = Tree::sample().put(&sandbox);
    for _ in 0..3 {
        sandbox.run(&["unmount", &text(mount(&sandbox, &id, &[]))]).ok();
    }
    assert_eq!(fs::read_dir(sandbox.store.join("mounts")).unwrap().count(), 1);
    sandbox.configure("min-free", "1000T");
    sandbox.run(&["mount", "mnt", "--kernel", "--tree", &id]).exits(2).says("too little room");
}

#[test]
#[ignore = "needs root and Linux 6.5"]
fn a_mount_that_is_killed_halfway_leaves_nothing() {
    let test = Sandbox::begin();
    let (sandbox, failpoints) = test.steered();
    for point in ["image-written", "overlay-made"] {
        let (id, root, pause) =
            (Tree::sample().put(&sandbox), sandbox.path("mnt"), failpoints.pause(point));
        let mounting = sandbox.start(&["mount", &text(&root), "--kernel", "--tree", &id]);
        pause.wait_until_reached();
        assert!(!is_mounted(&root) && is_kept(&test, &id));
        drop(mounting);
        eventually("the hold is gone", || !is_kept(&test, &id));
    }
}

#[test]
#[ignore = "needs root and Linux 6.5"]
fn a_file_beyond_four_gibibytes_has_its_size_and_its_end() {
    let sandbox = Sandbox::begin_with_deadline(Duration::from_secs(400));
    let (size, sparse) = ((4 << 30) + 3, File::create(sandbox.write("tree/large", "")).unwrap());
    sparse.write_all_at(b"end", size - 3).unwrap();
    sandbox.configure("sync", "false");
    let (large, mut end) = (
        File::open(mount(&sandbox, &sandbox.put_tree("tree"), &[]).join("large")).unwrap(),
        [0; 9],
    );
    assert_eq!(
        (large.metadata().unwrap().len(), large.read_at(&mut end, size - 3).unwrap()),
        (size, 3)
    );
    assert_eq!(&end[..3], b"end");
}

#[test]
#[ignore = "needs root"]
fn a_private_file_stays_private_without_allow_other() {
    let sandbox = Sandbox::begin();
    sandbox
        .shell("mkdir work; echo x > work/open; echo x > work/secret; chmod 600 work/secret")
        .ok();
    let id = put_preserved(&sandbox, "work");
    for (flags, is_shared) in [(&[][..], false), (&["--allow-other"], true)] {
        let root = text(mount(&sandbox, &id, flags));
        let reads = |name| {
            let cat =
                format!("setpriv --reuid 65534 --regid 65534 --clear-groups cat {root}/{name}");
            sandbox.shell(&cat).code == 0
        };
        assert_eq!((reads("open"), reads("secret")), (true, is_shared));
    }
}
