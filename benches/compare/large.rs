//! Large objects: reading, checking and publishing them.

use std::fs;
use std::path::PathBuf;

use crate::support::{Mount, Sandbox};
use crate::timing::{can_run, report, rounds, timed};
use crate::work::{GIB, PeerMount, large_file, quiesce, read_all};

pub fn run(sandbox: &Sandbox) {
    if !can_run("Large objects", &["openssl"]) {
        return;
    }
    let hex = large_file(&sandbox.path("large"), 1, GIB);
    let object = |mount: &Mount| [mount.path("by-digest").join(&hex)];
    let stored = [sandbox.object_file(&hex)];

    let mount = sandbox.mount(&[]);
    let mut publish = || {
        sandbox.run(&["gc", "--max-size", "0"]).ok();
        quiesce();
        timed(|| sandbox.shell(&format!("cp large {}", object(&mount)[0].display())).ok())
    };
    let mut by_hand = || {
        let _ = fs::remove_file(sandbox.path("copy"));
        quiesce();
        timed(|| {
            sandbox
                .shell(
                    "cp large draft; openssl dgst -sha256 draft; sync draft; mv draft copy; sync .",
                )
                .ok()
        })
    };
    let [ours, theirs] = rounds(5, [&mut publish, &mut by_hand]);
    report("cp of 1 GiB into the mount", &ours, "cp, openssl, sync, mv", &theirs, Some(0.9));

    for (arguments, label) in [(&[][..], ""), (&["--no-passthrough"][..], ", no passthrough")] {
        let target = |ratio| arguments.is_empty().then_some(ratio);
        // Opening checks the object and reads none of it through the mount.
        let checked = || {
            let mount = sandbox.mount(arguments);
            fs::File::open(&object(&mount)[0]).unwrap();
            mount
        };
        let [ours, disk] =
            rounds(7, [&mut || read_all(&object(&checked())), &mut || read_all(&stored)]);
        report(
            &format!("1 GiB already checked, first read{label}"),
            &ours,
            "ext4",
            &disk,
            target(1.05),
        );

        const WORK: &str = "1 GiB already checked, first read, no passthrough";
        if !arguments.is_empty() && can_run(WORK, &["bindfs"]) {
            let mut bindfs = || {
                let mut command = sandbox.program("bindfs");
                command.args(["-f", "-o", "kernel_cache"]).arg(stored[0].parent().unwrap());
                read_all(&[PeerMount::start(sandbox, &mut command).root.join(&hex)])
            };
            let [ours, theirs] = rounds(11, [&mut || read_all(&object(&checked())), &mut bindfs]);
            report(WORK, &ours, "bindfs", &theirs, Some(1.0));
        }

        let mount = checked();
        read_all(&object(&mount));
        let [ours, disk] =
            rounds(11, [&mut || read_all(&object(&mount)), &mut || read_all(&stored)]);
        report(&format!("1 GiB already checked, warm{label}"), &ours, "ext4", &disk, target(1.05));

        let [ours, theirs] = rounds(
            5,
            [&mut || read_all(&object(&sandbox.mount(arguments))), &mut || {
                openssl(sandbox, &stored) + read_all(&stored)
            }],
        );
        report(
            &format!("1 GiB not yet checked{label}"),
            &ours,
            "openssl and a read",
            &theirs,
            target(1.15),
        );
    }
}

fn openssl(sandbox: &Sandbox, files: &[PathBuf]) -> std::time::Duration {
    timed(|| {
        sandbox.spawn(sandbox.program("openssl").args(["dgst", "-sha256"]).args(files)).wait().ok()
    })
}

pub fn verify(sandbox: &Sandbox) {
    const WORK: &str = "verify of 64 objects, 1 GiB";
    if !can_run(WORK, &["openssl"]) {
        return;
    }
    let store = |seed| {
        let hex = large_file(&sandbox.path("part"), seed, GIB / 64);
        sandbox.run(&["put", "part"]).ok();
        sandbox.object_file(&hex)
    };
    let files: Vec<_> = (0..64).map(store).collect();
    let [ours, theirs] = rounds(
        7,
        [&mut || timed(|| sandbox.run(&["verify"]).ok()), &mut || openssl(sandbox, &files)],
    );
    report(WORK, &ours, "openssl", &theirs, Some(0.6));
}
