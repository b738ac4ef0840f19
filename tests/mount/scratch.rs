//! Scratch files, and publishing by rename.

use std::fs::{self, File};
use std::io::Write;
use std::time::Duration;

use libc::{EBADMSG, EINVAL, EPERM};

use super::helpers::{names, xattr};
use crate::support::{Blob, MIB, Sandbox, close, errno, eventually};

#[test]
fn rename_gives_the_verdict_and_a_mismatch_keeps_the_file() {
    let sandbox = Sandbox::begin();
    let mount = sandbox.mount(&[]);
    for name in ["staging/any name\n", "by-digest/.hidden"] {
        let (path, blob) = (mount.path(name), Blob::of(format!("{name} and more")));
        for exists in [false, true] {
            fs::write(&path, name).unwrap();
            assert_eq!(errno(fs::rename(&path, mount.object(&blob))), EBADMSG);
            assert_eq!(errno(fs::rename(&path, mount.path("by-digest/typo"))), EINVAL);
            assert_eq!(mount.serves(&blob), exists);
            assert_eq!(fs::read_to_string(&path).unwrap(), name);
            let mut file = File::options().append(true).open(&path).unwrap();
            file.write_all(b" and more").unwrap();
            fs::rename(&path, mount.object(&blob)).unwrap();
            assert!(mount.serves(&blob) && !path.exists());
            assert_eq!(errno(file.write_all(b"late")), EPERM);
        }
        assert_eq!(errno(fs::rename(mount.object(&blob), &path)), EPERM);
    }
}

#[test]
fn scratch_files_can_be_renamed_replaced_and_removed() {
    let sandbox = Sandbox::begin();
    let mount = sandbox.mount(&[]);
    let [a, b] = ["staging/a", "staging/b"].map(|name| mount.path(name));
    fs::write(&a, "first").unwrap();
    fs::write(&b, "second").unwrap();
    assert_eq!(errno(File::create_new(&a)), libc::EEXIST);
    assert_eq!(names(mount.path("staging")), ["a", "b"]);
    fs::rename(&a, &b).unwrap();
    assert_eq!(names(mount.path("staging")), ["b"]);
    let reader = File::open(&b).unwrap();
    fs::remove_file(&b).unwrap();
    assert_eq!(std::io::read_to_string(reader).unwrap(), "first");
    eventually("their bytes are gone", || sandbox.staged_files().is_empty());
}

#[test]
fn a_scratch_file_answers_for_its_current_bytes() {
    let sandbox = Sandbox::begin();
    let mount = sandbox.mount(&[]);
    let (path, mut bytes) = (mount.path("staging/growing"), String::new());
    let mut file = File::create(&path).unwrap();
    for piece in ["", "one", "two"] {
        file.write_all(piece.as_bytes()).unwrap();
        bytes += piece;
        let hex = Blob::of(bytes.clone()).hex;
        assert_eq!(xattr(&path, "user.checksum.sha256").unwrap(), hex.as_bytes());
        assert_eq!(hex::encode(xattr(&path, "user.digestfs.sha256").unwrap()), hex);
    }
}

#[test]
fn close_does_the_slow_work_that_rename_would_do_under_the_directorys_lock() {
    let sandbox = Sandbox::begin();
    let ((steered, failpoints), blob) = (sandbox.steered(), Blob::seeded(1, MIB));
    let mount = steered.mount(&[]);
    let mut file = File::create(mount.path("staging/large")).unwrap();
    file.write_all(&blob.bytes).unwrap();
    let staged_syncs = || {
        let log = failpoints.disk_log();
        log.iter().filter(|line| line.starts_with("sync") && line.contains("staging/")).count()
    };
    failpoints.watch_disk();
    close(file).unwrap();
    assert_eq!(staged_syncs(), 1);
    fs::rename(mount.path("staging/large"), mount.object(&blob)).unwrap();
    assert_eq!(staged_syncs(), 1);
}

#[test]
fn scratch_files_go_after_an_hour_closed_and_untouched_or_at_unmount() {
    let sandbox = Sandbox::begin();
    let (steered, failpoints) = sandbox.steered();
    let mount = steered.mount(&[]);
    let staging = mount.path("staging");
    for name in ["idle", "open", "touched"] {
        fs::write(staging.join(name), name).unwrap();
    }
    // A release that came after the clock has moved would count as a touch.
    eventually("the files are released", || {
        let open = fs::read_dir(mount.worker().proc("fd")).unwrap();
        let staged = sandbox.staged_files();
        open.flatten().flat_map(|fd| fs::read_link(fd.path())).all(|path| !staged.contains(&path))
    });
    let open = File::open(staging.join("open")).unwrap();
    failpoints.set_clock_ahead(Duration::from_secs(50 * 60));
    fs::write(staging.join("touched"), "again").unwrap();
    failpoints.set_clock_ahead(Duration::from_secs(61 * 60));
    eventually("the idle file goes", || sandbox.staged_files().len() == 2);
    assert_eq!(names(&staging), ["open", "touched"]);
    drop(open);
    mount.unmount();
    assert!(sandbox.staged_files().is_empty());
}
