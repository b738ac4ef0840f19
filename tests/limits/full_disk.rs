//! Small filesystems that really run out of blocks or inodes.

use std::fs::{self, File};
use std::io::Write;

use super::common::*;
use crate::support::*;

/// Runs `script`, which mounts a filesystem at `disk`, and gives a sandbox whose store is on it.
fn on_disk(sandbox: &Sandbox, script: &str) -> Sandbox {
    let with_sbin = sandbox.shell(&format!("PATH=$PATH:/usr/sbin:/sbin; mkdir disk; {script}"));
    with_sbin.ok();
    sandbox.with_store("disk/store")
}

const TMPFS: &str = "mount -t tmpfs -o size=24m none disk";
const FEW_INODES: &str = "mount -t tmpfs -o size=64m,nr_inodes=400 none disk";
const EXT4: &str = "truncate -s 32M image; mkfs.ext4 -q -m0 -b4096 image; mount -o loop image disk";
const XFS: &str = "truncate -s 300M image; mkfs.xfs -q image; mount -o loop image disk
    fallocate -l $(( $(df -B1 --output=avail disk | tail -1) - 24000000 )) disk/ballast";

fn free_bytes(sandbox: &Sandbox) -> usize {
    let disk = rustix::fs::statvfs(&sandbox.store).unwrap();
    (disk.f_bavail * disk.f_frsize) as usize
}

/// Takes every free block, as another program might.
fn fill_disk(sandbox: &Sandbox) {
    let mut file =
        File::options().create(true).append(true).open(sandbox.path("disk/other")).unwrap();
    for size in [256 * KIB, 4 * KIB] {
        while file.write_all(&vec![1; size]).is_ok() {}
        let _ = file.sync_all();
    }
}

fn survives_a_full_disk(script: &str) {
    let test = Sandbox::begin();
    let sandbox = on_disk(&test, script);
    sandbox.configure("min-free", "0");
    let (old, pinned) = (blobs(0..16, 512 * KIB), Blob::seeded(99, MIB));
    put_aged(&sandbox, &old);
    sandbox.run_with_input(&["put", "--pin", "keep", "-"], &pinned.bytes).ok();
    let mount = sandbox.mount(&[]);

    // The space is reserved, and then taken by someone else: only the disk can say so.
    let late = Blob::seeded(100, MIB);
    let mut file = File::create(mount.object(&late)).unwrap();
    file.set_len(MIB as u64).unwrap();
    fill_disk(&sandbox);
    file.write_all(&late.bytes).unwrap();
    close(file).unwrap();
    assert!(mount.serves(&late) && !sandbox.stores(&old[0]) && sandbox.stores(&old[15]));
    fill_disk(&sandbox);
    sandbox.put(&Blob::seeded(101, MIB));

    sandbox.run(&["gc", "--max-size", "0"]).ok();
    fill_disk(&sandbox);
    let refused = Blob::seeded(102, 2 * MIB);
    assert_eq!(errno(mount.publish(&refused)), libc::ENOSPC);
    sandbox.run_with_input(&["put", "-"], &refused.bytes).exits(2).says("space");
    fill_disk(&sandbox);
    assert!(mount.serves(&pinned));
    assert!(sandbox.run(&["get", &pinned.hex]).ok().bytes == pinned.bytes);
    assert!(sandbox.mount(&["--read-only"]).serves(&pinned));
    sandbox.run(&["status"]).ok();
    sandbox.run(&["unpin", "keep"]).ok();
    mount.publish(&Blob::seeded(103, 256 * KIB)).unwrap();

    fs::remove_file(sandbox.path("disk/other")).unwrap();
    eventually("the disk has room again", || mount.publish(&refused).is_ok());
    sandbox.run(&["verify"]).ok();
}

#[test]
#[ignore = "needs root"]
fn a_full_tmpfs_means_eviction_then_enospc_and_harms_no_read() {
    survives_a_full_disk(TMPFS);
}

#[test]
#[ignore = "needs root and mkfs.ext4"]
fn a_full_ext4_means_eviction_then_enospc_and_harms_no_read() {
    survives_a_full_disk(EXT4);
}

#[test]
#[ignore = "needs root and mkfs.xfs"]
fn a_full_xfs_means_eviction_then_enospc_and_harms_no_read() {
    survives_a_full_disk(XFS);
}

#[test]
#[ignore = "needs root"]
fn min_free_is_left_free() {
    let test = Sandbox::begin();
    let sandbox = on_disk(&test, TMPFS);
    sandbox.configure("min-free", "12M");
    let mount = sandbox.mount(&[]);
    for blob in blobs(0..60, MIB) {
        mount.publish(&blob).unwrap();
        assert!(free_bytes(&sandbox) >= 11 * MIB);
    }
    assert!(figure(&sandbox, "objects") >= 8);
    assert!(sandbox.status()["removed"]["min-free"].as_u64() >= Some(48));
}

#[test]
#[ignore = "needs root"]
fn a_filesystem_short_of_inodes_takes_any_number_of_objects() {
    let test = Sandbox::begin();
    let sandbox = on_disk(&test, FEW_INODES);
    let free_inodes = || rustix::fs::statvfs(&sandbox.store).unwrap().f_favail;
    let mount = sandbox.mount(&[]);
    for blob in blobs(0..600, 100) {
        mount.publish(&blob).unwrap();
        assert!(free_inodes() >= 15, "{} inodes are free", free_inodes());
    }
    // Without a reserve, only the disk's own refusal tells.
    sandbox.configure("min-free", "0");
    let unwatched = sandbox.mount(&[]);
    mount.unmount();
    blobs(600..900, 100).iter().for_each(|blob| unwatched.publish(blob).unwrap());
    assert!(figure(&sandbox, "objects") > 100);
    sandbox.run(&["verify"]).ok();
}

#[test]
#[ignore = "needs root"]
fn one_put_of_more_files_than_there_are_inodes_succeeds() {
    let test = Sandbox::begin();
    let sandbox = on_disk(&test, FEW_INODES);
    let files = as_files(&sandbox, &blobs(0..600, 100));
    sandbox.spawn(sandbox.command(&["put"]).args(files)).wait().ok();
    assert!(figure(&sandbox, "objects") > 100);
}

#[test]
#[ignore = "needs root"]
fn min_free_holds_when_reserved_space_is_taken_by_another_program() {
    let test = Sandbox::begin();
    let (sandbox, failpoints) = on_disk(&test, TMPFS).steered();
    sandbox.configure("min-free", "8M");
    put_aged(&sandbox, &blobs(0..8, MIB));
    let (reserved, written) =
        (failpoints.pause("space-reserved"), failpoints.pause("publish-prepared"));
    let mut put = sandbox.start(&["put", &as_files(&sandbox, &[Blob::seeded(9, 6 * MIB)])[0]]);
    reserved.wait_until_reached();
    sandbox.write("disk/other", vec![1; 6 * MIB]);
    reserved.resume();
    written.wait_until_reached();
    assert!(free_bytes(&sandbox) >= 7 * MIB, "{} bytes are free", free_bytes(&sandbox));
    written.resume();
    put.wait().ok();
}

#[test]
#[ignore = "needs root and mkfs.btrfs"]
fn min_free_on_btrfs_evicts_only_what_is_needed() {
    let test = Sandbox::begin();
    let sandbox =
        on_disk(&test, "truncate -s 300M image; mkfs.btrfs -q image; mount -o loop image disk");
    put_aged(&sandbox, &blobs(0..60, MIB));
    let evicted = || sandbox.status()["removed"]["min-free"].as_u64().unwrap();
    let fall_short_by = |bytes: usize| {
        sandbox.shell("sync -f disk").ok();
        sandbox.configure("min-free", &(free_bytes(&sandbox) + bytes).to_string());
    };
    fall_short_by(2500 * KIB);
    for _ in 0..3 {
        sandbox.run(&["gc"]).ok();
        assert_eq!(evicted(), 3);
    }
    // Later, the count is no longer believed, and the filesystem is made to tell.
    let (later, failpoints) = sandbox.steered();
    failpoints.set_clock_ahead(HOUR);
    later.run(&["gc"]).ok();
    assert_eq!(evicted(), 3);

    // Writers and mounts also free a twentieth of the cache ahead of need.
    blobs(60..63, MIB).iter().for_each(|blob| later.put(blob));
    assert!((6..=12).contains(&evicted()), "{}", evicted());
    let before = evicted();
    fall_short_by(2500 * KIB);
    failpoints.set_clock_ahead(2 * HOUR);
    let mount = later.mount(&[]);
    eventually("the mount trims", || evicted() >= before + 3);
    mount.publish(&Blob::seeded(63, MIB)).unwrap();
    assert!(evicted() <= before + 10, "{before}, and then {}", evicted());
}

#[test]
#[ignore = "needs root"]
fn with_no_settings_the_cache_leaves_as_much_free_as_it_takes() {
    let test = Sandbox::begin();
    let sandbox = on_disk(&test, TMPFS);
    let blobs = blobs(0..30, MIB);
    blobs.iter().for_each(|blob| sandbox.put(blob));
    assert!((11 * MIB..14 * MIB).contains(&free_bytes(&sandbox)), "{}", free_bytes(&sandbox));
    assert!(sandbox.stores(&blobs[29]));
    sandbox.configure("max-size", "none");
    blobs.iter().for_each(|blob| sandbox.put(blob));
    assert!(free_bytes(&sandbox) < 8 * MIB);
}

#[test]
#[ignore = "needs root"]
fn env_finds_a_server_that_was_reloaded_on_a_full_disk() {
    let test = Sandbox::begin();
    let sandbox = on_disk(&test, TMPFS);
    let mount = sandbox.mount(&["--listen", "127.0.0.1:0"]);
    fill_disk(&sandbox);
    mount.reload().ok();
    fs::remove_file(sandbox.path("disk/other")).unwrap();
    eventually("env finds it", || sandbox.run(&["env", "nx"]).code == 0);
    eventually("status has the mount", || sandbox.status()["mounts"][0].is_object());
}
