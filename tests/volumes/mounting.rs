//! What `--mount` mounts, and where it copies.

use super::{mount, mounted, remains, save};
use crate::host::shared::{ALICE, BOB, Host};
use crate::saves::checkout::Checkout;
use crate::saves::{lay_out, objects};
use crate::support::{Blob, Sandbox};

#[test]
#[ignore = "needs root"]
fn a_volume_shows_the_save_and_keeps_its_writes_to_itself() {
    for has_loop_devices in [false, true] {
        let test = Sandbox::begin();
        let (host, failpoints) = test.steered();
        has_loop_devices.then(|| failpoints.forbid_file_images());
        lay_out(&test);
        save(&host, "key", "work");
        ["one", "two"].into_iter().for_each(|path| mount(&host, "key", path));
        test.shell("echo more >> one/large; echo new > one/shut/in/file; chmod 0 one/nothing; rm -r one/package1").ok();
        assert_eq!(test.describe("two"), test.describe("work"));
        test.shell("findmnt -no OPTIONS one | grep nosuid,nodev; test $(find one -printf '%D\\n' | sort -u | wc -l) = 1").ok();
        host.run(&["verify"]).ok();

        mount(&host, "key", "one");
        assert_eq!((test.describe("one"), mounted(&test)), (test.describe("work"), 2));
        host.run(&["unmount", "--all", "."]).ok();
        assert_eq!((mounted(&test), remains(&host)), (0, [0, 0]));
        assert_eq!(
            test.shell("ls -A one two; losetup -a | grep $PWD || true").ok().stdout,
            "one:\n\ntwo:\n"
        );
    }
}

#[test]
#[ignore = "needs root"]
fn a_miss_gives_an_empty_volume_and_leaves_files_alone() {
    let test = Sandbox::begin();
    test.shell("mkdir -m 700 empty full; touch full/file").ok();
    test.run(&["restore", "key", "absent", "--mount"]).exits(1);
    test.run(&["restore", "key", "empty", "full", "stamp", "new/deep/", "--mount"]).exits(1);
    test.shell("mountpoint absent; mountpoint empty; mountpoint new/deep; test -e full/file; test ! -e stamp").ok();
    assert_eq!((mounted(&test), &*test.shell("stat -c %a empty").ok().stdout), (3, "700\n"));
    test.write("absent/left", "by a cancelled job");
    test.run(&["restore", "key", "absent", "--mount"]).exits(1);
    test.run(&["save", "key", "absent"]).exits(2).says("nothing to save");
    test.shell("digestfs cached c- copy --key-env A --mount -- cp -r full copy; test -e copy/file")
        .ok();
    test.write("absent/made", "by the job");
    save(&test, "key", "absent");
    mount(&test, "key", "next");
    assert_eq!(test.describe("next"), test.describe("absent"));
}

#[test]
#[ignore = "needs root"]
fn it_copies_where_a_volume_would_hide_something_and_says_why() {
    let test = Sandbox::begin();
    let job = Checkout::new(&test, "out", "mkdir src; touch src/tracked");
    job.shell("mkdir out; echo saved > out/file; digestfs save key out").ok();
    for (before, path, cause) in [
        (":", "src", "other work"),
        ("git init -q out/clone", "out", "other work"),
        ("mkdir out/disk; mount -t tmpfs none out/disk", "out", "mounted in it"),
        ("umount out/disk; mount -t tmpfs none out", "out", "mount point already"),
        ("umount out; cd out", ".", "working directory"),
    ] {
        let script = format!(
            "rm -rf out/file out/clone; {before}; digestfs restore key {path} --mount; grep saved {path}/file"
        );
        job.shell(&script).ok().says(cause);
        assert_eq!(mounted(&test), 0);
    }
    job.shell("echo stale > out/extra; digestfs restore key out --mount; mountpoint out; digestfs unmount out").ok();
    job.shell("digestfs restore key out --mount; digestfs restore key out/in --mount")
        .ok()
        .says("lies in a volume");
    job.shell("mount -t tmpfs none out; digestfs unmount --all .").exits(1).says("covered");
    job.shell("umount out; digestfs unmount out").ok();
    assert_eq!(job.files("out"), "");
}

#[test]
#[ignore = "needs root"]
fn it_copies_without_the_privilege_the_filesystem_or_the_room() {
    let host = Host::begin();
    let script = "mkdir out; echo saved > out/file; digestfs save key out; digestfs restore key in --mount; grep saved in/file";
    host.shell_as(ALICE, script).ok().says("needs root");
    // /usr is an overlay here, and cannot have another's upper layer.
    let on_overlay = host.with_store("/usr/store");
    on_overlay.shell(script).ok().says("copying");
    assert_eq!((objects(&on_overlay).len(), remains(&on_overlay)), (3, [0, 0]));

    // Making room must not take the save's own packs.
    let tight = host.with_store("tight");
    tight.configure("max-size", "12M");
    host.write("random/file", Blob::seeded(1, 8 << 20).bytes);
    tight.shell("digestfs save key random; digestfs restore key tight-copy --mount; diff -r random tight-copy").ok().says("copying");

    host.configure("max-size", "1M");
    host.shell("seq 2000000 | tr 0-9 x > out/file; digestfs save key out; digestfs restore key small --mount; cmp out/file small/file").ok().says("copying");
    assert_eq!(mounted(&host), 0);
}

#[test]
#[ignore = "needs root"]
fn damage_is_mended_from_the_packs_or_is_a_miss() {
    let test = Sandbox::begin();
    lay_out(&test);
    save(&test, "key", "work");
    let (pack, member) = (objects(&test).remove(0), Blob::of("secret\n"));
    mount(&test, "key", "out");
    test.run(&["unmount", "out"]).ok();
    // As a copy that nothing has checked yet.
    let file = test.object_file(&member.hex);
    test.shell(&format!("echo SECRET > wrong; mv wrong {file:?}")).ok();
    test.shell("digestfs restore key out --mount; mountpoint out").ok().says("quarantined");
    assert_eq!(test.describe("out"), test.describe("work"));

    test.damage(&member.hex);
    test.shell("digestfs restore key out --mount; grep secret out/shut/in/file")
        .ok()
        .says("quarantined");

    test.shell("digestfs unmount out; rmdir out; digestfs gc --max-size 0; digestfs save key work")
        .ok();
    test.damage(&pack);
    test.run(&["restore", "key", "out", "--mount"]).exits(1).says("skipping");
    assert_eq!(test.shell("ls -A out").ok().stdout, "");
}

#[test]
#[ignore = "needs root"]
fn the_files_are_the_named_owners_or_the_directorys() {
    let host = Host::begin();
    host.shell(&format!("mkdir -p out/sub; touch out/sub/file; chmod 600 out/sub/file; digestfs save key out; install -d -m 2775 -g {BOB} team")).ok();
    let owners = |path: &str, flags: &str| {
        let script = format!(
            "digestfs restore key {path} --mount {flags} >&2; stat -c '%u %g %a' {path} {path}/sub/file"
        );
        host.shell(&script).ok().stdout
    };
    assert_eq!(owners(&format!("home/{ALICE}/out"), ""), "61001 61001 755\n61001 61001 600\n");
    assert_eq!(
        owners("team/out", &format!("--owner user{ALICE}")),
        "61001 61002 2755\n61001 61002 600\n"
    );
    host.shell_as(ALICE, "echo own > out/sub/file; mv out/sub out/moved").ok();
    host.shell_as(BOB, "cat ../../team/out/sub/file").exits(1);
    let run = host.shell(&format!("digestfs cached c- new/ --key-env A --mount --owner {BOB} -- sh -c 'id -u; id -G; touch ~/own new/file'; mountpoint -q new"));
    assert_eq!(run.ok().stdout, "61002\n61002\n");
}

#[test]
#[ignore = "needs root"]
fn a_symlink_that_a_job_swaps_in_gets_no_mount_elsewhere() {
    let host = Host::begin();
    host.shell("mkdir -p out elsewhere/out; touch out/file; digestfs save key out").ok();
    let (path, swap) =
        (format!("home/{ALICE}/work/out"), "mv work was; ln -s ../../elsewhere work");
    for step in ["overlay-made", "outputs-changed", "mount-point-made"] {
        host.shell_as(ALICE, "rm -rf work was; mkdir -p work/out").ok();
        let (steered, failpoints) = host.steered();
        let (pause, mut restore) =
            (failpoints.pause(step), steered.start(&["restore", "key", &path, "--mount"]));
        pause.wait_until_reached();
        host.shell_as(ALICE, swap).ok();
        pause.resume();
        restore.wait().exits(2);
        assert_eq!(mounted(&host), 0, "{step}");
    }
    host.run(&["restore", "key", &path, "--mount"]).exits(2).says("symlink");
    host.run(&["restore", "absent", &path, "--mount"]).exits(1).says("symlink");
    assert_eq!(mounted(&host), 0);
}
