//! Power loss, as a copy of a mounted loop image: it has what reached the disk, and nothing else.

use std::fs::{self, File};
use std::os::unix::fs::symlink;

use crate::support::{Blob, KIB, MIB, Sandbox};

struct Filesystem {
    make: &'static str,
    /// These keep the filesystem from writing what nobody asked it to.
    options: &'static str,
}

const EXT4: Filesystem = Filesystem {
    make: "mkfs.ext4 -q -E lazy_itable_init=0,lazy_journal_init=0",
    options: "commit=600,noauto_da_alloc",
};
const XFS: Filesystem = Filesystem { make: "mkfs.xfs -q", options: "nouuid" };

impl Filesystem {
    /// Makes and mounts the disk, and gives a sandbox whose store is on it.
    fn start(&self, sandbox: &Sandbox) -> Sandbox {
        let Self { make, options } = self;
        let script = format!(
            "PATH=$PATH:/usr/sbin:/sbin; mkdir disk after; truncate -s 320M image; {make} image
             mount -o loop,{options} image disk"
        );
        sandbox.shell(&script).ok();
        let (sandbox, failpoints) = sandbox.with_store("disk/store").steered();
        failpoints.set_background(false);
        sandbox
    }

    /// Runs `check` on the store as a power loss at this moment would leave it.
    fn lose_power(&self, sandbox: &Sandbox, check: impl FnOnce(&Sandbox)) {
        let options = self.options;
        let script = format!("cp --sparse=always image copy; mount -o loop,{options} copy after");
        sandbox.shell(&script).ok();
        check(&sandbox.with_store("after/store"));
        sandbox.shell("umount after; rm copy").ok();
    }

    /// Power is lost after each step, since a later step's sync would cover for an earlier one's.
    fn keeps_all_that_was_acknowledged(&self) {
        let test = Sandbox::begin();
        let sandbox = self.start(&test);
        let blob = |seed| Blob::seeded(seed, if seed == 2 { 9 * MIB } else { 20 * KIB });
        let has = |after: &Sandbox, seed| {
            assert!(after.run(&["get", &blob(seed).hex]).ok().bytes == blob(seed).bytes);
        };
        let survives = |check: &dyn Fn(&Sandbox)| {
            fs::write(sandbox.path("disk/unsynced"), "unsynced").unwrap();
            self.lose_power(&sandbox, |after| {
                after.run(&["verify"]).ok();
                check(after);
                let unsynced = fs::read(after.path("after/unsynced")).unwrap_or_default();
                assert_ne!(unsynced, b"unsynced", "this is no power loss");
            });
            fs::remove_file(sandbox.path("disk/unsynced")).unwrap();
        };

        sandbox.put(&blob(1));
        survives(&|after| has(after, 1));
        let mount = sandbox.mount(&[]);
        mount.publish(&blob(2)).unwrap();
        survives(&|after| has(after, 2));
        fs::write(mount.path("staging/file"), blob(3).bytes).unwrap();
        fs::rename(mount.path("staging/file"), mount.object(&blob(3))).unwrap();
        survives(&|after| has(after, 3));

        (10..40).for_each(|seed| drop(sandbox.write(format!("tree/{seed}"), blob(seed).bytes)));
        let tree = sandbox.put_tree("tree");
        survives(&|after| drop(after.run(&["has", &tree]).ok()));
        sandbox.run(&["ref", "set", "name", &tree]).ok();
        survives(&|after| assert_eq!(after.run(&["ref", "get", "name"]).ok().stdout.trim(), tree));
        symlink(format!("../by-digest/{}", blob(1).hex), mount.path("pins/name")).unwrap();
        survives(&|after| drop(after.run(&["rm", &blob(1).hex]).exits(1).says("pin")));
        sandbox.run(&["unpin", "name"]).ok();
        survives(&|after| drop(after.run(&["rm", &blob(1).hex]).ok()));

        // A copy that came without a sync has to be synced by whoever publishes it again.
        sandbox.write(sandbox.object_file(&blob(4).hex), blob(4).bytes);
        mount.publish(&blob(4)).unwrap();
        survives(&|after| has(after, 4));
        sandbox.write(sandbox.object_file(&blob(5).hex), blob(5).bytes);
        sandbox.put(&blob(5));
        survives(&|after| has(after, 5));

        let fetched = blob(6);
        sandbox.write(format!("remote/cas/{}/{}", &fetched.hex[..2], fetched.hex), &fetched.bytes);
        sandbox.configure("remote", &format!("file://{}", sandbox.path("remote").display()));
        sandbox.run(&["pin", "fetched", &fetched.hex]).ok();
        survives(&|after| assert!(after.stores(&fetched)));
        sandbox.put(&blob(7));
        survives(&|after| {
            assert_eq!(after.status()["upload_queue"], 1);
            (1..=7).chain(10..40).for_each(|seed| has(after, seed));
        });
    }

    fn without_sync_objects_are_whole_or_a_miss(&self) {
        let test = Sandbox::begin();
        let sandbox = self.start(&test);
        sandbox.configure("sync", "false");
        let mount = sandbox.mount(&[]);
        let blobs = Vec::from_iter((0..30).map(|seed| Blob::seeded(seed, 100 << (seed % 14))));
        for (index, blob) in blobs.iter().enumerate() {
            if index % 2 == 0 { mount.publish(blob).unwrap() } else { sandbox.put(blob) }
        }
        sandbox.run(&["pin", "name", &blobs[0].hex]).ok();
        // One gets to the disk whole, and its sync commits the names of the rest without their bytes.
        File::open(sandbox.object_file(&blobs[29].hex)).unwrap().sync_all().unwrap();
        File::create(sandbox.path("disk/last")).unwrap().sync_all().unwrap();

        self.lose_power(&sandbox, |after| {
            let is_torn = |blob: &&Blob| {
                fs::read(after.object_file(&blob.hex)).is_ok_and(|bytes| bytes != blob.bytes)
            };
            let torn = blobs.iter().filter(is_torn).count();
            let mount = after.mount(&[]);
            let whole = blobs.iter().filter(|blob| mount.serves(blob)).count();
            println!("{whole} objects are whole, and {torn} were torn");
            assert!(whole > 0 && torn > 0, "the power loss shows nothing");
            blobs.iter().for_each(|blob| mount.publish(blob).unwrap());
            assert!(blobs.iter().all(|blob| mount.serves(blob)));
            mount.unmount();
            after.run(&["verify", "--repair"]).exits_within(0..=1);
            after.run(&["verify"]).ok();
        });
    }
}

#[test]
#[ignore = "needs root, loop devices and mkfs.ext4"]
fn ext4_keeps_all_that_was_acknowledged() {
    EXT4.keeps_all_that_was_acknowledged();
}

#[test]
#[ignore = "needs root, loop devices and mkfs.xfs"]
fn xfs_keeps_all_that_was_acknowledged() {
    XFS.keeps_all_that_was_acknowledged();
}

#[test]
#[ignore = "needs root, loop devices and mkfs.ext4"]
fn ext4_without_sync_has_objects_whole_or_not_at_all() {
    EXT4.without_sync_objects_are_whole_or_a_miss();
}

#[test]
#[ignore = "needs root, loop devices and mkfs.xfs"]
fn xfs_without_sync_has_objects_whole_or_not_at_all() {
    XFS.without_sync_objects_are_whole_or_a_miss();
}
