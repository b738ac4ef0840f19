//! What ordinary tools take for granted: errors, hard links, times and inode numbers.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, symlink};

use super::helpers::{names, plant};
use crate::support::{Blob, KIB, MIB, Sandbox, close, errno, eventually};

#[test]
fn a_failed_write_is_the_verdict_and_no_rejection() {
    let sandbox = Sandbox::begin();
    sandbox.configure("max-size", "1M");
    let (mount, blob) = (sandbox.mount(&["--bazel"]), Blob::seeded(1, 2 * MIB));
    let overfill = |path| {
        let mut file = File::create(path).unwrap();
        file.write_all(&blob.bytes[..KIB]).unwrap();
        assert_eq!(errno(file.write_all(&blob.bytes[KIB..])), libc::ENOSPC);
        file
    };
    assert_eq!(errno(close(overfill(mount.object(&blob)))), libc::ENOSPC);
    eventually("the file is discarded", || sandbox.staged_files().is_empty());

    let scratch = mount.path("staging/cut");
    drop(overfill(scratch.clone()));
    // No digest would show that an action's result is cut short.
    for target in [mount.object(&blob), mount.path("bazel/ac").join(&blob.hex[..2]).join(&blob.hex)]
    {
        assert_eq!(errno(fs::rename(&scratch, target)), libc::ENOSPC);
    }
    assert!(sandbox.events().iter().all(|event| event["event"] == "miss"));

    fs::write(&scratch, "other bytes").unwrap();
    assert_eq!(errno(fs::rename(&scratch, mount.object(&blob))), libc::EBADMSG);
}

#[test]
fn cp_succeeds_if_another_job_publishes_between_its_look_and_its_open() {
    let test = Sandbox::begin();
    let (sandbox, failpoints) = test.steered();
    let (mount, blob) = (sandbox.mount(&[]), Blob::seeded(1, KIB));
    let source = sandbox.write("source", &blob.bytes);
    let creating = failpoints.pause("create");
    let mut cp = sandbox.spawn(sandbox.program("cp").arg(&source).arg(mount.object(&blob)));
    creating.wait_until_reached();
    test.put(&blob);
    creating.resume();
    cp.wait().ok();
    assert_eq!(errno(File::create_new(mount.object(&blob))), libc::EEXIST);
}

#[test]
fn racing_runs_of_cp_all_succeed_and_a_poller_sees_the_object_at_once() {
    let sandbox = Sandbox::begin();
    sandbox.configure("sync", "false");
    let mount = sandbox.mount(&[]);
    for blob in (0..10).map(|seed| Blob::seeded(seed, KIB)) {
        let (source, target) = (sandbox.write("source", &blob.bytes), mount.object(&blob));
        assert!(!target.exists());
        let racers =
            [(); 12].map(|()| sandbox.spawn(sandbox.program("cp").args([&source, &target])));
        racers.into_iter().for_each(|mut racer| drop(racer.wait().ok()));
        assert!(mount.serves(&blob));
    }
    // The shell's miss is not that of the `cp` which it turns into.
    let (blob, by_digest) = (Blob::of("late"), mount.path("by-digest"));
    let hex = &blob.hex;
    let script = format!(
        "[ ! -e {by_digest:?}/{hex} ]; printf late | digestfs put -; exec cp {by_digest:?}/{hex} copy"
    );
    sandbox.shell(&script).ok();
}

#[test]
fn a_hard_link_to_a_digest_publishes_a_scratch_file() {
    let sandbox = Sandbox::begin();
    let (mount, blob) = (sandbox.mount(&[]), Blob::seeded(1, MIB));
    let scratch = mount.path("staging/x");
    fs::write(&scratch, &blob.bytes).unwrap();
    assert_eq!(errno(fs::hard_link(&scratch, mount.object(&Blob::of("other")))), libc::EBADMSG);
    assert_eq!(errno(fs::hard_link(&scratch, mount.path("by-digest/typo"))), libc::EINVAL);

    sandbox.spawn(sandbox.program("ln").args([&scratch, &mount.object(&blob)])).wait().ok();
    assert!(sandbox.stores(&blob) && mount.serves(&blob));
    assert_eq!(errno(File::create(&scratch)), libc::EPERM);
    assert!(fs::read(&scratch).unwrap() == blob.bytes);
    fs::remove_file(&scratch).unwrap();
    assert!(mount.serves(&blob) && names(mount.path("staging")).is_empty());
    sandbox.remove_once_closed(&blob);
}

#[test]
fn other_contents_have_other_times_on_one_day() {
    let sandbox = Sandbox::begin();
    let mount = sandbox.mount(&[]);
    let time = |path: String| fs::symlink_metadata(mount.path(path)).unwrap().mtime();
    let [old, new] = ["1.0", "1.1"].map(|version| {
        sandbox.write("tool/bin/cc", version);
        sandbox.write("tool/unchanged", "same");
        let _ = symlink("bin/cc", sandbox.path("tool/link"));
        let tree = sandbox.put_tree(sandbox.path("tool"));
        let paths = ["", "/bin", "/bin/cc", "/unchanged", "/link"];
        let times = HashSet::from(paths.map(|path| time(format!("{tree}{path}"))));
        assert_eq!(times.len(), 1, "a tree has one time");
        let alone = sandbox.mount(&["--tree", &tree]);
        assert!(times.contains(&fs::metadata(alone.path("bin/cc")).unwrap().mtime()));
        [time(tree), time(format!("by-digest/{}", Blob::of(version).hex))]
    });
    for (old, new) in old.into_iter().zip(new) {
        assert_ne!(old, new);
        assert!([old, new].iter().all(|time| (946_684_800..946_771_200).contains(time)));
    }
}

#[test]
#[ignore = "needs rsync"]
fn rsync_notices_that_a_pin_has_moved() {
    let sandbox = Sandbox::begin();
    let pin = sandbox.mount(&[]);
    for version in ["1.0", "1.1"] {
        sandbox.write("tool/cc", version);
        let script = format!("digestfs put --pin t tool; rsync -a {:?}/ copy", pin.path("pins/t"));
        sandbox.shell(&script).ok();
        assert_eq!(fs::read_to_string(sandbox.path("copy/cc")).unwrap(), version);
        sandbox.shell("chmod -R u+w copy").ok();
    }
}

#[test]
fn inode_numbers_and_offsets_fit_32_bits_and_stay_distinct() {
    let sandbox = Sandbox::begin();
    let blobs = Vec::from_iter((0..600).map(|number| Blob::of(format!("{number}"))));
    let mount = sandbox.mount(&[]);
    blobs.iter().for_each(|blob| plant(&sandbox, &blob.hex, &blob.bytes));
    // Names that agree in more bits than an offset has.
    (0..300).for_each(|last| plant(&sandbox, &format!("{}{last:03}", "a".repeat(61)), b"x"));
    let directory = File::open(mount.path("by-digest")).unwrap();
    let mut numbers = HashSet::new();
    for entry in rustix::fs::Dir::new(directory).unwrap().map(Result::unwrap) {
        assert!(i32::try_from(entry.offset()).is_ok(), "the offset {}", entry.offset());
        assert!(numbers.insert(u32::try_from(entry.ino()).unwrap()));
    }
    assert_eq!(numbers.len(), 902);
    let scratch = File::create(mount.path("staging/x")).unwrap();
    assert!(numbers.insert(u32::try_from(scratch.metadata().unwrap().ino()).unwrap()));
}

#[test]
#[cfg(target_arch = "x86_64")]
#[ignore = "needs gcc-multilib"]
fn a_32_bit_program_lists_and_stats_objects() {
    let sandbox = Sandbox::begin();
    let mount = sandbox.mount(&[]);
    sandbox.put(&Blob::of("object"));
    sandbox.write(
        "list.c",
        r#"#include <dirent.h>
           #include <stdio.h>
           #include <sys/stat.h>
           int main(void) {
               DIR *dir = opendir("."); struct dirent *entry; struct stat meta;
               while ((entry = readdir(dir))) if (!stat(entry->d_name, &meta)) puts(entry->d_name);
           }"#,
    );
    let script = format!("gcc -m32 -o list list.c; cd {:?}; ~/list", mount.path("by-digest"));
    assert!(sandbox.shell(&script).ok().stdout.contains(&Blob::of("object").hex));
}

#[test]
#[ignore = "needs root and a loop device"]
fn without_birth_times_a_new_copy_does_not_pass_for_a_checked_one() {
    let test = Sandbox::begin();
    test.shell(
        "PATH=$PATH:/usr/sbin; mkdir disk; truncate -s 32M image
         mkfs.ext4 -q -I 128 image; mount -o loop image disk",
    )
    .ok();
    let sandbox = test.with_store("disk/store");
    let mount = sandbox.mount(&[]);
    for blob in [20 * KIB, MIB].map(|size| Blob::seeded(1, size)) {
        let (file, wrong) = (sandbox.object_file(&blob.hex), Blob::seeded(2, blob.bytes.len()));
        sandbox.put(&blob);
        assert!(mount.serves(&blob));
        let inode = fs::metadata(&file).unwrap().ino();
        // Until the daemon has closed the old file, its inode number is not free.
        eventually("nothing holds the object", || {
            sandbox.status()["holders"] == serde_json::json!([])
        });
        fs::remove_file(&file).unwrap();
        fs::write(&file, &wrong.bytes).unwrap();
        assert_eq!(fs::metadata(&file).unwrap().ino(), inode, "ext4 reuses the number");
        assert!(!mount.serves(&blob));
    }
}

/// Each walk leads to another object, and each is evicted just before it is opened.
#[test]
fn a_reader_never_gets_estale() {
    let test = Sandbox::begin();
    let (sandbox, failpoints) = test.steered();
    let (mount, blobs) = (sandbox.mount(&[]), ["one", "two"].map(Blob::of));
    blobs.iter().for_each(|blob| test.put(blob));
    test.run(&["ref", "set", "r", &blobs[0].hex]).ok();
    let first_open = failpoints.pause("open");
    let mut reader = sandbox.spawn(sandbox.program("cat").arg(mount.path("refs/r")));
    first_open.wait_until_reached();
    test.run(&["ref", "set", "r", &blobs[1].hex]).ok();
    test.run(&["rm", &blobs[0].hex]).ok();
    let second_walk = failpoints.pause("readlink");
    first_open.resume();
    second_walk.wait_until_reached();
    let second_open = failpoints.pause("open");
    second_walk.resume();
    second_open.wait_until_reached();
    test.run(&["rm", &blobs[1].hex]).ok();
    second_open.resume();
    reader.wait().exits(1).says("No such file");
}

#[test]
fn mv_succeeds_if_the_object_that_it_has_unlinked_is_published_again() {
    let test = Sandbox::begin();
    let (sandbox, failpoints) = test.steered();
    let (mount, blob) = (sandbox.mount(&[]), Blob::of("moved"));
    test.put(&blob);
    let unlinked = failpoints.pause("object-unlinked");
    let source = test.write("source", &blob.bytes);
    let mut mv = test.spawn(test.program("mv").args([&source, &mount.object(&blob)]));
    unlinked.wait_until_reached();
    test.put(&blob);
    unlinked.resume();
    mv.wait().ok();
    assert!(mount.serves(&blob));
}
