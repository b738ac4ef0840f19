//! What is open, or half done, between two calls.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{Read, Seek, Write};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};

use super::{Handover, evict_all};
use crate::support::{Blob, KIB, MIB, Sandbox, close, errno, eventually};

#[test]
fn objects_stay_readable_and_held_until_they_are_closed() {
    let sandbox = Sandbox::begin();
    for (handover, flags) in
        Handover::BOTH.into_iter().flat_map(|it| [(it, &[][..]), (it, &["--no-passthrough"])])
    {
        let (mount, blobs) =
            (sandbox.mount(flags), [KIB, 3 * MIB].map(|size| Blob::seeded(1, size)));
        blobs.iter().for_each(|blob| sandbox.put(blob));
        let files = blobs.each_ref().map(|blob| File::open(mount.object(blob)).unwrap());
        // SAFETY: an object never changes.
        let mapping =
            unsafe { memmap2::Mmap::map(&File::open(mount.object(&blobs[1])).unwrap()) }.unwrap();
        for _ in 0..2 {
            handover.of(&mount);
            evict_all(&sandbox);
        }
        sandbox
            .run(&["rm", &blobs[0].hex])
            .exits(1)
            .says(&format!("process {} ", std::process::id()));
        for (mut file, blob) in files.into_iter().zip(&blobs) {
            assert_eq!(
                file.metadata().unwrap().ino(),
                fs::metadata(mount.object(blob)).unwrap().ino()
            );
            // The kernel refuses an open whose backing file is not that of the others.
            assert!(mount.serves(blob));
            let mut bytes = Vec::new();
            file.read_to_end(&mut bytes).unwrap();
            assert!(bytes == blob.bytes);
        }
        sandbox.run(&["rm", &blobs[1].hex]).exits(1);
        assert!(*mapping == blobs[1].bytes);
        drop(mapping);
        blobs[..2].iter().for_each(|blob| sandbox.remove_once_closed(blob));
        mount.unmount();
    }
}

#[test]
fn half_written_files_go_on() {
    let sandbox = Sandbox::begin();
    let mount = sandbox.mount(&[]);
    for (seed, handover) in (0..).step_by(10).zip(Handover::BOTH) {
        let [direct, renamed, closed, mapped, existing] =
            [1, 2, 3, 4, 5].map(|it| Blob::seeded(seed + it, 2 * MIB));
        sandbox.put(&existing);
        let create = |path| {
            File::options().read(true).write(true).create(true).truncate(false).open(path).unwrap()
        };
        let (mut first, second) =
            (create(mount.object(&direct)), create(mount.path("staging/open")));
        first.write_all(&direct.bytes[..MIB]).unwrap();
        second.write_all_at(&renamed.bytes[MIB..], MIB as u64).unwrap();
        fs::write(mount.path("staging/before"), &closed.bytes).unwrap();
        fs::rename(mount.path("staging/before"), mount.path("staging/closed")).unwrap();
        fs::set_permissions(mount.path("staging/closed"), fs::Permissions::from_mode(0o705))
            .unwrap();
        let described =
            |meta: fs::Metadata| (meta.ino(), meta.len(), meta.mode(), meta.modified().unwrap());
        let before = described(fs::metadata(mount.path("staging/closed")).unwrap());
        let third = create(mount.object(&mapped));
        third.set_len(2 * MIB as u64).unwrap();
        // SAFETY: nothing else changes the file.
        let mut mapping = unsafe { memmap2::MmapMut::map_mut(&third) }.unwrap();
        mapping[..MIB].copy_from_slice(&mapped.bytes[..MIB]);
        let (mut unchanged, mut unlinked) =
            (create(mount.object(&existing)), create(mount.path("staging/gone")));
        unlinked.write_all(b"nameless").unwrap();
        fs::remove_file(mount.path("staging/gone")).unwrap();
        let staged = sandbox.status()["staged_bytes"].clone();

        handover.of(&mount);
        evict_all(&sandbox);
        assert_eq!(sandbox.status()["staged_bytes"], staged);
        assert_eq!(described(fs::metadata(mount.path("staging/closed")).unwrap()), before);
        assert_eq!(fs::read_dir(mount.path("staging")).unwrap().count(), 2);
        first.write_all(&direct.bytes[MIB..]).unwrap();
        close(first).unwrap();
        second.write_all_at(&renamed.bytes[..MIB], 0).unwrap();
        close(second).unwrap();
        fs::rename(mount.path("staging/open"), mount.object(&renamed)).unwrap();
        fs::rename(mount.path("staging/closed"), mount.object(&closed)).unwrap();
        mapping[MIB..].copy_from_slice(&mapped.bytes[MIB..]);
        drop(mapping);
        close(third).unwrap();
        let mut bytes = Vec::new();
        unlinked.rewind().and_then(|()| unlinked.read_to_end(&mut bytes)).unwrap();
        unchanged.read_to_end(&mut bytes).unwrap();
        assert!(bytes == [b"nameless", &existing.bytes[..]].concat());
        drop((unlinked, unchanged));
        assert!([direct, renamed, closed, mapped].iter().all(|blob| mount.serves(blob)));
        eventually("nothing is staged", || {
            sandbox.status()["staged_bytes"] == 0 && sandbox.staged_files().is_empty()
        });
    }
}

#[test]
fn a_published_file_stays_sealed_and_a_wrong_one_is_still_refused() {
    let sandbox = Sandbox::begin();
    let mount = sandbox.mount(&[]);
    for handover in Handover::BOTH {
        let (right, wrong) = (Blob::of(format!("right {handover:?}")), Blob::of("never written"));
        let [mut sealed, mut refused] =
            [&right, &wrong].map(|blob| File::create(mount.object(blob)).unwrap());
        sealed.write_all(&right.bytes).and_then(|()| sealed.sync_all()).unwrap();
        refused.write_all(b"other bytes").unwrap();
        handover.of(&mount);
        assert_eq!(errno(sealed.write_all(b"more")), libc::EPERM);
        assert_eq!(errno(close(refused)), libc::EBADMSG);
        sandbox.run(&["rm", &right.hex]).exits(1);
        assert!(mount.serves(&right) && !mount.serves(&wrong));
    }
}

#[test]
fn a_listing_goes_on_where_it_was_although_names_have_gone() {
    let sandbox = Sandbox::begin();
    sandbox.configure("sync", "false");
    let mount = sandbox.mount(&[]);
    for handover in Handover::BOTH {
        let names =
            BTreeSet::from_iter((0..1500).map(|index| format!("a name of some length, {index}")));
        names.iter().for_each(|name| drop(File::create(mount.path("staging").join(name)).unwrap()));
        let mut listed = BTreeSet::new();
        for (index, entry) in
            fs::read_dir(mount.path("staging")).unwrap().map(Result::unwrap).enumerate()
        {
            assert!(listed.insert(entry.file_name().into_string().unwrap()));
            fs::remove_file(entry.path()).unwrap();
            if index % 500 == 10 {
                handover.of(&mount);
            }
        }
        assert_eq!(listed, names);
    }
}

#[test]
fn a_program_runs_on_from_a_tree_with_its_working_directory_there() {
    let sandbox = Sandbox::begin();
    sandbox
        .shell(
            "mkdir -p tree/sub; cp /bin/sh tree/sh; echo first > tree/sub/a; echo later > tree/b",
        )
        .ok();
    for (handover, is_alone) in Handover::BOTH.into_iter().flat_map(|it| [(it, false), (it, true)])
    {
        let id = sandbox.put_tree("tree");
        let mount = if is_alone { sandbox.mount(&["--tree", &id]) } else { sandbox.mount(&[]) };
        let (tree, go) = (mount.path(if is_alone { "" } else { &id }), sandbox.fresh_path("go"));
        let script = format!(
            "cat a; until [ -e {go:?} ]; do sleep 0.01; done; cat ../b {tree:?}/sub/a; /bin/pwd"
        );
        let mut job = sandbox.spawn(
            sandbox.program(tree.join("sh")).args(["-ec", &script]).current_dir(tree.join("sub")),
        );
        eventually("it runs", || job.stdout_so_far() == "first\n");
        handover.of(&mount);
        evict_all(&sandbox);
        sandbox.write(go, "");
        assert_eq!(
            job.wait().ok().stdout,
            format!("first\nlater\nfirst\n{}\n", tree.join("sub").display())
        );
        mount.unmount();
        evict_all(&sandbox);
        sandbox.run(&["has", &id]).exits(1);
    }
}

#[test]
fn a_command_through_the_mount_keeps_its_holds() {
    let sandbox = Sandbox::begin();
    let mount = sandbox.mount(&[]);
    let through = sandbox.with_store(&mount.root);
    sandbox.write("tree/member", "member");
    let (tree, blob) = (sandbox.put_tree("tree"), Blob::of("held"));
    sandbox.put(&blob);
    let wait = "echo held; until [ -e done ]; do sleep 0.01; done";
    let mut holder = through.start(&["hold", &tree, &blob.hex, "--", "sh", "-c", wait]);
    eventually("it holds", || holder.stdout_so_far() == "held\n");

    Handover::BOTH.into_iter().for_each(|handover| handover.of(&mount));
    evict_all(&sandbox);
    sandbox.run(&["has", &tree, &blob.hex]).ok();
    sandbox.write("done", "");
    holder.wait().ok();
    eventually("nothing is held", || sandbox.status()["held_bytes"] == 0);
}

#[test]
fn a_put_through_the_mount_goes_on_after_a_reload_and_says_so_after_a_crash() {
    let sandbox = Sandbox::begin();
    let mount = sandbox.mount(&[]);
    for handover in Handover::BOTH {
        let [first, second] = [1, 2].map(|it| Blob::of(format!("{it} {handover:?}")));
        sandbox.write("tree/a", &first.bytes);
        sandbox.write("tree/b", &second.bytes);
        // Each file has a header and one block.
        let script = "tar -c -C tree a b > archive
            { head -c 1536 archive; until [ -e go ]; do sleep 0.01; done; rm go; tail -c +1537 archive; } |
            digestfs put --pin tree --tar -";
        let through = sandbox.with_store(&mount.root);
        let mut put = sandbox.spawn(through.program("sh").args(["-ec", script]));
        let is_taken = || fs::read_dir(mount.path("staging")).unwrap().count() == 0;
        let is_staged = || {
            sandbox.staged_files().iter().any(|it| fs::read(it).is_ok_and(|it| it == first.bytes))
        };
        eventually("the first file is in the batch", || is_staged() && is_taken());
        handover.of(&mount);
        sandbox.write("go", "");
        if handover == Handover::Reload {
            put.wait().ok();
            assert!(
                fs::read(mount.path("pins/tree/a")).unwrap() == first.bytes
                    && mount.serves(&second)
            );
        } else {
            put.wait().exits(2).says("run it again");
        }
        eventually("nothing is staged", || sandbox.staged_files().is_empty());
    }
}
