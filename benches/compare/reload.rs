//! How long callers wait while a mount is reloaded.

use std::fs::File;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::support::Sandbox;
use crate::timing::{report, rounds, timed};
use crate::work::{quiesce, small_files};

pub fn run(sandbox: &Sandbox) {
    let most = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most }).unwrap();
    let files = small_files(&sandbox.path("source"), 10_000);
    sandbox.put_tree("source");
    let mount = sandbox.mount(&[]);
    let _open =
        Vec::from_iter(files.iter().map(|(_, blob)| File::open(mount.object(blob)).unwrap()));
    quiesce();

    let mut longest_call = || {
        let is_over = AtomicBool::new(false);
        thread::scope(|scope| {
            let caller = scope.spawn(|| {
                let blobs = files.iter().cycle().take_while(|_| !is_over.load(SeqCst));
                blobs.map(|(_, blob)| timed(|| File::open(mount.object(blob)).unwrap())).max()
            });
            thread::sleep(Duration::from_millis(200));
            mount.reload().ok();
            thread::sleep(Duration::from_millis(200));
            is_over.store(true, SeqCst);
            caller.join().unwrap().unwrap()
        })
    };
    // From a shell, since a child of this process would first have to close its 10,000 descriptors.
    let mut fresh_start = || {
        let script = r#"began=$(date +%s%N); digestfs mount fresh; ended=$(date +%s%N); digestfs unmount fresh
            began_again=$(date +%s%N); echo $((ended - began - ($(date +%s%N) - began_again)))"#;
        Duration::from_nanos(sandbox.shell(script).ok().stdout.trim().parse().unwrap())
    };
    let [ours, theirs] = rounds(15, [&mut longest_call, &mut fresh_start]);
    report(
        "Longest call in a reload, 10,000 files open",
        &ours,
        "a fresh mount's start",
        &theirs,
        Some(5.0),
    );
}
