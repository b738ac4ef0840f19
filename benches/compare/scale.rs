//! Stores of 100,000 and 1,000,000 objects: starting, publishing and memory.

use std::fs;
use std::thread::sleep;
use std::time::Duration;

use crate::support::{Blob, KIB, Mount, Sandbox};
use crate::timing::{report, report_memory, rounds, timed};
use crate::work::quiesce;

/// Enough in each round for the scans of eviction to be part of the average.
const PUBLICATIONS: usize = 2_500;
const GOAL: u64 = 1_000_000;

fn tiny(number: u64) -> Blob {
    Blob::of(number.to_string())
}

/// Places objects by hand, which is much quicker than publishing each, and has them counted.
fn fill(sandbox: &Sandbox, objects: u64) {
    sandbox.configure("max-size", "none");
    (0..=u8::MAX).for_each(|shard| {
        fs::create_dir_all(sandbox.store.join(format!("cas/{shard:02x}"))).unwrap()
    });
    std::thread::scope(|scope| {
        for half in 0..2 {
            let blobs = (half..objects).step_by(2).map(tiny);
            scope.spawn(|| {
                blobs.for_each(|blob| {
                    fs::write(sandbox.object_file(&blob.hex), &blob.bytes).unwrap()
                })
            });
        }
    });
    quiesce();
    sandbox.status();
}

/// A field of the daemon's `/proc/PID/status`, in MiB.
fn memory(mount: &Mount, field: &str) -> f64 {
    let status = fs::read_to_string(mount.worker().proc("status")).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    line.trim_matches(|c: char| !c.is_ascii_digit()).parse::<f64>().unwrap() / 1024.0
}

/// Kills a daemon in the middle of a write, and times the next one from its start to its first read.
fn restart(sandbox: &Sandbox) -> Duration {
    let mut mount = sandbox.mount(&[]);
    fs::write(mount.path("staging/unfinished"), "half").unwrap();
    mount.kill();
    let root = mount.root.to_str().unwrap();
    let took = timed(|| {
        sandbox.run(&["mount", root]).ok();
        assert!(mount.serves(&tiny(0)));
    });
    sandbox.run(&["unmount", root]).ok();
    took
}

pub fn run(sandbox: &Sandbox) {
    let small = sandbox.with_store("small");
    fill(&small, 1_000);
    measure(&sandbox.with_store("medium"), &small, 100_000, "100,000");
    measure(&sandbox.with_store("large"), &small, GOAL, "1,000,000");
}

fn measure(sandbox: &Sandbox, small: &Sandbox, objects: u64, count: &str) {
    let target = |figure| (objects == GOAL).then_some(figure);
    fill(sandbox, objects);
    let [ours, theirs] = rounds(11, [&mut || restart(sandbox), &mut || restart(small)]);
    let work = format!("Mount to first read after SIGKILL, {count} objects");
    report(&work, &ours, "1,000 objects", &theirs, target(1.5));

    let mount = sandbox.mount(&[]);
    let before = memory(&mount, "VmRSS");
    sandbox.shell(&format!("ls -l {} >/dev/null", mount.path("by-digest").display())).ok();
    report_memory(
        &format!("Most that ls -l adds, {count} objects"),
        memory(&mount, "VmHWM") - before,
        None,
    );
    sleep(Duration::from_secs(10));
    report_memory("What is left of that after 10 s", memory(&mount, "VmRSS") - before, None);
    mount.unmount();

    let usage = || sandbox.status()["usage_bytes"].as_u64().unwrap();
    sandbox.configure("max-size", &usage().to_string());
    let (full, empty) =
        (sandbox.mount(&[]), sandbox.with_store(sandbox.fresh_path("empty")).mount(&[]));
    // The rounds are to show a cache that stays full, not one that has just been given a limit.
    let mut before = u64::MAX;
    while usage() < before {
        before = usage();
        sleep(Duration::from_secs(2));
    }
    let publish = |mount: &Mount| {
        let blobs = [(); PUBLICATIONS].map(|()| Blob::seeded(fastrand::u64(..), 4 * KIB));
        quiesce();
        timed(|| blobs.iter().for_each(|blob| mount.publish(blob).unwrap()))
    };
    let evicted = || sandbox.status()["removed"]["max-size"].as_u64().unwrap();
    // Up to where the background starts to evict again.
    let settled = evicted();
    while evicted() == settled {
        publish(&full);
    }
    let [ours, theirs] = rounds(5, [&mut || publish(&full), &mut || publish(&empty)]);
    let work = format!("Publishing into a full cache of {count} objects");
    report(&work, &ours, "an empty one", &theirs, target(1.25));
    let work = format!("Peak daemon memory while evicting, {count} objects");
    report_memory(&work, memory(&full, "VmHWM"), target(64.0));
}
