//! Modes, times, extended attributes and `df`.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::time::SystemTime;

use rustix::fs::{StatVfsMountFlags, XattrFlags, listxattr, setxattr, statvfs};
use rustix::io::Errno;

use super::helpers::{names, xattr};
use crate::support::{Blob, MIB, Sandbox, errno, eventually};

#[test]
fn modes_owners_and_times_are_constants_that_anyone_may_set() {
    let sandbox = Sandbox::begin();
    let (mount, blob) = (sandbox.mount(&[]), Blob::of("constant"));
    mount.publish(&blob).unwrap();
    let (path, executable) = (mount.object(&blob), mount.path("exec").join(&blob.hex));
    let describe = |path| {
        let meta = fs::metadata(path).unwrap();
        (meta.mode(), meta.len(), meta.uid(), meta.gid(), meta.mtime(), meta.ctime())
    };
    let before = describe(&path);
    assert_eq!((before.0, before.1, describe(&executable).0), (0o100_444, 8, 0o100_555));
    fs::set_permissions(&path, Permissions::from_mode(0o4777)).unwrap();
    chown(&path, Some(1234), Some(1234)).unwrap();
    File::open(&path).unwrap().set_modified(SystemTime::now()).unwrap();
    assert_eq!(describe(&path), before);
    assert_eq!(errno(File::create(&executable)), libc::EROFS);
    assert_eq!(errno(fs::remove_file(&executable)), libc::EROFS);
    assert!(names(mount.path("exec")).is_empty());
}

#[test]
fn touch_counts_as_a_use() {
    let sandbox = Sandbox::begin();
    let (steered, failpoints) = sandbox.steered();
    let (mount, blobs) = (steered.mount(&[]), ["by name", "by descriptor", "not"].map(Blob::of));
    blobs.iter().for_each(|blob| sandbox.put(blob));
    failpoints.set_clock_ahead(std::time::Duration::from_secs(7200));
    let [by_name, by_descriptor, _] = blobs.each_ref().map(|blob| mount.object(blob));
    sandbox.shell(&format!("touch -c {by_name:?}; touch {by_descriptor:?}")).ok();
    mount.unmount();
    steered.run(&["gc", "--max-age", "1h"]).ok();
    assert_eq!(blobs.map(|blob| sandbox.stores(&blob)), [true, true, false]);
}

#[test]
fn the_digest_is_an_attribute_that_is_not_listed_and_cannot_be_set() {
    let sandbox = Sandbox::begin();
    let (mount, blob) = (sandbox.mount(&[]), Blob::of("attributed"));
    sandbox.put(&blob);
    let path = mount.object(&blob);
    assert_eq!(xattr(&path, "user.checksum.sha256").unwrap(), blob.hex.as_bytes());
    assert_eq!(hex::encode(xattr(&path, "user.digestfs.sha256").unwrap()), blob.hex);
    assert_eq!(errno(xattr(&path, "user.other")), libc::ENODATA);
    assert_eq!(
        rustix::fs::getxattr(&path, "user.checksum.sha256", &mut [0_u8; 8][..]),
        Err(Errno::RANGE)
    );
    assert_eq!(listxattr(&path, &mut [0_u8; 128][..]), Ok(0));
    assert_eq!(setxattr(&path, "user.other", b"x", XattrFlags::empty()), Err(Errno::OPNOTSUPP));
}

#[test]
fn df_shows_the_limit_and_the_usage() {
    let sandbox = Sandbox::begin();
    sandbox.configure("max-size", "64M");
    let mount = sandbox.mount(&[]);
    let mebibytes = || {
        let df = statvfs(&mount.root).unwrap();
        [df.f_blocks, df.f_blocks - df.f_bfree].map(|blocks| blocks * df.f_frsize / MIB as u64)
    };
    assert_eq!(mebibytes(), [64, 0]);
    sandbox.put(&Blob::seeded(1, 8 * MIB));
    assert_eq!(mebibytes(), [64, 8]);
    File::create(mount.path("staging/sparse")).unwrap().set_len(16 * MIB as u64).unwrap();
    assert!(matches!(mebibytes(), [64, 24..=25]));
    fs::remove_file(mount.path("staging/sparse")).unwrap();
    eventually("the space is free again", || mebibytes() == [64, 8]);
    let flags = statvfs(&mount.root).unwrap().f_flag;
    assert!(flags.contains(StatVfsMountFlags::NOSUID | StatVfsMountFlags::NODEV));
}
