//! Trees that the kernel serves, on a real one: Python with its library, and headers to make it 5,000 files.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::small::buildbox_mounter;
use crate::support::{KIB, Sandbox};
use crate::timing::{can_run, report, rounds, timed};
use crate::work::{GIB, large_file, quiesce, read_all, walk_and_read};

const GATHER: &str = r#"mkdir -p real/bin real/lib; cp -L /usr/bin/python3 real/bin/
    cp -aL "$(/usr/bin/python3 -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')" real/lib/ || true
    find /usr/include -type f | sort | head -n $((5000 - $(find real -type f | wc -l))) | cut -c2- | tar -c -C / -T - | tar -x -C real
    tar -cf real.tar real"#;

struct KernelMount(PathBuf);

impl KernelMount {
    fn of(sandbox: &Sandbox, tree: &str) -> Self {
        let root = sandbox.fresh_path("kernel");
        sandbox.run(&["mount", root.to_str().unwrap(), "--kernel", "--tree", tree]).ok();
        Self(root)
    }
}

impl Drop for KernelMount {
    fn drop(&mut self) {
        let _ = rustix::mount::unmount(&self.0, rustix::mount::UnmountFlags::empty());
    }
}

fn list_and_read(root: &Path) -> Duration {
    timed(|| assert_eq!(walk_and_read(root, &mut [0; 128 * KIB]), 5000))
}

pub fn run(sandbox: &Sandbox) {
    const FIRST: &str = "First listing and reading of a real tree, --kernel";
    if !can_run(FIRST, &["python3", "gcc", "tar"]) {
        return;
    }
    sandbox.shell(GATHER).ok();
    let (tree, bare) = (sandbox.put_tree("real"), sandbox.path("real"));
    let mount = KernelMount::of(sandbox, &tree);
    quiesce();
    // The store's files are in the page cache, as the bare ones are.
    let warm = |root: &Path| [(); 2].map(|()| list_and_read(root))[1];
    let mut first = || {
        list_and_read(&mount.0);
        list_and_read(&KernelMount::of(sandbox, &tree).0)
    };
    let [ours, disk] = rounds(11, [&mut first, &mut || warm(&bare)]);
    report(FIRST, &ours, "warm ext4", &disk, Some(3.0));
    if can_run(FIRST, &["buildbox-fuse"]) {
        let buildbox = buildbox_mounter(sandbox, &tree);
        let [ours, theirs] = rounds(9, [&mut first, &mut || list_and_read(&buildbox().root)]);
        report(FIRST, &ours, "buildbox-fuse", &theirs, Some(0.25));
    }
    let [ours, disk] = rounds(21, [&mut || warm(&mount.0), &mut || warm(&bare)]);
    report("Warm listing and reading of that tree, --kernel", &ours, "ext4", &disk, Some(1.7));

    let mut mounting = || {
        let mut mount = None;
        quiesce();
        timed(|| mount = Some(KernelMount::of(sandbox, &tree)))
    };
    let mut unpacking = || {
        let target = sandbox.fresh_path("unpacked");
        fs::create_dir(&target).unwrap();
        quiesce();
        timed(|| {
            sandbox
                .spawn(sandbox.program("tar").args(["-xf", "real.tar", "-C"]).arg(&target))
                .wait()
                .ok()
        })
    };
    let [ours, theirs] = rounds(9, [&mut mounting, &mut unpacking]);
    report("Mounting that tree, already checked, --kernel", &ours, "tar -x", &theirs, Some(0.2));

    let with_times = sandbox.run(&["put", "--preserve", "real"]).ok().stdout;
    let mount = KernelMount::of(sandbox, with_times.split(' ').next().unwrap());
    let start_python = |root: &Path| {
        let mut python = sandbox.program(root.join("bin/python3"));
        python.env("PYTHONHOME", root).args(["-c", "import argparse, json, logging, subprocess"]);
        timed(|| sandbox.spawn(&mut python).wait().ok())
    };
    let [ours, disk] = rounds(41, [&mut || start_python(&mount.0), &mut || start_python(&bare)]);
    report("Python's start, --kernel with times", &ours, "ext4", &disk, Some(1.25));

    fs::create_dir(sandbox.path("large")).unwrap();
    let stored = [sandbox.object_file(&large_file(&sandbox.path("large/file"), 1, GIB))];
    let tree = sandbox.put_tree("large");
    let mut first = || read_all(&[KernelMount::of(sandbox, &tree).0.join("file")]);
    first();
    let [ours, disk] = rounds(15, [&mut first, &mut || read_all(&stored)]);
    report("First read of 1 GiB in a tree, --kernel", &ours, "ext4", &disk, Some(1.05));
}
