//! Nothing that a writer does reaches an object's readers.

use std::fs::{self, File};
use std::io::Write;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::time::Duration;

use libc::{EBADMSG, EPERM};
use rustix::fs::{FallocateFlags, fallocate};

use super::helpers::{READ_PATHS, SIZES, create_readable, map, map_mut};
use crate::support::{Blob, KIB, Mount, Sandbox, close, errno, eventually};

/// Runs `disturb` on objects that are open and mapped, and checks every way of reading them.
fn readers_survive(disturb: impl Fn(&Mount, &Blob)) {
    let sandbox = Sandbox::begin();
    for (seed, arguments) in (0..).zip(READ_PATHS) {
        let mount = sandbox.mount(arguments);
        for blob in SIZES.map(|size| Blob::seeded(seed, size)) {
            mount.publish(&blob).unwrap();
            let stored_inode = || fs::metadata(sandbox.object_file(&blob.hex)).unwrap().ino();
            let (reader, inode) = (File::open(mount.object(&blob)).unwrap(), stored_inode());
            let mapping = map(&reader);
            disturb(&mount, &blob);
            assert_eq!(reader.metadata().unwrap().len(), blob.bytes.len() as u64);
            assert!(mapping[..] == blob.bytes && mount.serves(&blob));
            assert!(fs::read(sandbox.object_file(&blob.hex)).unwrap() == blob.bytes);
            assert_eq!(stored_inode(), inode, "a sound copy was replaced");
        }
    }
}

#[test]
fn a_truncating_open_gets_an_inode_of_its_own() {
    readers_survive(|mount, blob| {
        let mut writer = File::create(mount.object(blob)).unwrap();
        writer.write_all(b"junk").unwrap();
        let object = fs::metadata(mount.object(blob)).unwrap();
        assert_ne!(writer.metadata().unwrap().ino(), object.ino());
        assert!(mount.serves(blob));
        assert_eq!(errno(close(writer)), EBADMSG);
        mount.publish(blob).unwrap();
    });
}

#[test]
fn truncating_never_changes_an_object() {
    readers_survive(|mount, blob| {
        let path = std::ffi::CString::new(mount.object(blob).to_str().unwrap()).unwrap();
        // SAFETY: the path is a live C string.
        assert_eq!(unsafe { libc::truncate(path.as_ptr(), 1) }, -1);
        let mut options = File::options();
        assert_eq!(
            errno(options.read(true).custom_flags(libc::O_TRUNC).open(mount.object(blob))),
            EPERM
        );
    });
}

#[test]
fn a_writers_readahead_and_holes_stay_out_of_the_readers_cache() {
    readers_survive(|mount, blob| {
        for reads in [false, true] {
            let writer = File::options().read(reads).write(true).open(mount.object(blob)).unwrap();
            let len = blob.bytes.len();
            writer.write_all_at(&vec![7; len], 0).unwrap();
            let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            fallocate(&writer, hole, 100, 9000).unwrap();
            rustix::fs::fadvise(&writer, 0, None, rustix::fs::Advice::WillNeed).unwrap();
            assert!(mount.serves(blob));
        }
    });
}

#[test]
fn a_shared_mapping_of_a_writer_never_reaches_the_store() {
    readers_survive(|mount, blob| {
        let writer = File::options().read(true).write(true).open(mount.object(blob)).unwrap();
        writer.set_len(blob.bytes.len() as u64).unwrap();
        let mut mapping = map_mut(&writer);
        mapping.copy_from_slice(&blob.bytes);
        close(writer).unwrap();
        mapping.fill(7);
        assert_eq!(errno(mapping.flush()), EPERM);
    });
}

#[test]
fn a_readers_descriptor_cannot_be_reopened_for_writing() {
    readers_survive(|mount, blob| {
        let reader = File::open(mount.object(blob)).unwrap();
        assert_eq!(
            errno(File::create(format!("/proc/thread-self/fd/{}", reader.as_raw_fd()))),
            EPERM
        );
    });
}

#[test]
fn a_mapping_that_outlives_publication_changes_nothing() {
    let sandbox = Sandbox::begin();
    let mount = sandbox.mount(&[]);
    for (seed, by_rename) in [(1, false), (2, true)] {
        for blob in SIZES.map(|size| Blob::seeded(seed, size)) {
            let path = if by_rename { mount.path("staging/mapped") } else { mount.object(&blob) };
            let file = create_readable(&path);
            file.set_len(blob.bytes.len() as u64).unwrap();
            let mut mapping = map_mut(&file);
            mapping.copy_from_slice(&blob.bytes);
            close(file).unwrap();
            if by_rename {
                fs::rename(path, mount.object(&blob)).unwrap();
            }
            mapping.fill(7);
            assert!(mount.serves(&blob));
            assert_eq!(errno(mapping.flush()), EPERM);
            drop(mapping);
            assert!(mount.serves(&blob));
        }
    }
    sandbox.run(&["verify"]).ok();
}

#[test]
fn two_writers_of_one_digest_share_nothing() {
    let sandbox = Sandbox::begin();
    let (mount, blob) = (sandbox.mount(&[]), Blob::seeded(1, 8 * KIB));
    for _ in ["new", "existing"] {
        let [mut right, mut wrong] = [(); 2].map(|()| create_readable(mount.object(&blob)));
        right.write_all(&blob.bytes).unwrap();
        wrong.write_all(b"wrong").unwrap();
        close(right).unwrap();
        assert_eq!(errno(close(wrong)), EBADMSG);
        assert!(mount.serves(&blob));
    }
}

#[test]
fn a_writer_may_wait_long_between_its_open_and_its_next_lookup() {
    let sandbox = Sandbox::begin();
    let ((steered, failpoints), blob) = (sandbox.steered(), Blob::of("patient"));
    let mount = steered.mount(&[]);
    sandbox.put(&blob);
    std::thread::scope(|scope| {
        let open = failpoints.pause("open");
        let writer = scope.spawn(|| mount.publish(&blob));
        open.wait_until_reached();
        // As if a slow rename had the directory locked.
        let lookup = failpoints.pause("lookup");
        open.resume();
        lookup.wait_until_reached();
        let tidying = failpoints.pause("notes-expired");
        failpoints.set_clock_ahead(Duration::from_secs(60));
        tidying.wait_until_reached();
        tidying.resume();
        failpoints.pause("notes-expired").wait_until_reached();
        lookup.resume();
        writer.join().unwrap().unwrap();
    });
}

#[test]
fn a_writer_killed_inside_its_open_leaves_nothing_behind() {
    let sandbox = Sandbox::begin();
    let ((steered, failpoints), blob) = (sandbox.steered(), Blob::of("kept"));
    let mount = steered.mount(&[]);
    sandbox.put(&blob);
    let pause = failpoints.pause("open");
    let mut writer = sandbox.spawn(sandbox.program("tee").arg(mount.object(&blob)));
    pause.wait_until_reached();
    writer.child.kill().unwrap();
    pause.resume();
    writer.wait();
    assert!(mount.serves(&blob));
    mount.publish(&blob).unwrap();
    eventually("nothing holds it", || sandbox.run(&["rm", &blob.hex]).code == 0);
    assert!(sandbox.staged_files().is_empty());
}

#[test]
#[ignore = "needs root and unshare"]
fn a_caller_outside_the_daemons_pid_namespace_cannot_rewrite_an_object() {
    let sandbox = Sandbox::begin();
    let (root, blob) = (sandbox.path("mount"), Blob::of("outside"));
    let mut command = sandbox.program("unshare");
    command.args(["--pid", "--kill-child", "digestfs", "mount", "-f"]).arg(&root);
    let daemon = sandbox.spawn(&mut command);
    eventually("the mount serves", || daemon.stderr_so_far().contains("serving"));
    let path = root.join("by-digest").join(&blob.hex);
    let mut file = File::create(&path).unwrap();
    file.write_all(&blob.bytes).unwrap();
    close(file).unwrap();
    assert_eq!(errno(File::create(&path)), EPERM);
    assert_eq!(fs::read(&path).unwrap(), blob.bytes);
}
