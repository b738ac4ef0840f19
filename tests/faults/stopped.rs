//! Processes that are stopped while they have locks.

use std::fs;
use std::thread;
use std::time::{Duration, Instant};

use crate::servers::{Fault, HttpCache};
use crate::support::{Blob, Failpoints, KIB, Process, Sandbox, errno, eventually};

const PROMISED: Duration = Duration::from_secs(30);

/// Starts a command that stops itself just before the disk operation `step`.
fn stopped_at(sandbox: &Sandbox, arguments: &[&str], step: &str) -> Process {
    let (steered, failpoints) = sandbox.steered();
    failpoints.fail_disk(0, 0, &format!("stop {step}"));
    let process = steered.start(arguments);
    let state = format!("/proc/{}/status", process.pid());
    eventually("it stops", || fs::read_to_string(&state).unwrap().contains("T (stopped)"));
    process
}

/// The disk operation that takes `blob` off the upload queue.
fn dequeuing(sandbox: &Sandbox, blob: &Blob) -> String {
    format!("remove {:?}", sandbox.store.join(format!("uploads/object-{}", blob.hex)))
}

/// Each try for a lock opens a lock file.
fn lock_attempts(failpoints: &Failpoints) -> usize {
    failpoints.disk_log().iter().filter(|line| line.contains("/run/locks.")).count()
}

#[test]
fn every_wait_on_a_stopped_process_ends_in_time_and_names_it() {
    let test = Sandbox::begin();
    let sandbox: &Sandbox = &test;
    let [blob, other] = [1, 2].map(|seed| Blob::seeded(seed, KIB));
    let mut neighbours = (3..).map(|seed| Blob::seeded(seed, KIB));
    let neighbour = neighbours.find(|candidate| candidate.hex[..2] == blob.hex[..2]).unwrap();
    sandbox.configure("max-size", "10M");
    for (name, blob) in [("blob", &blob), ("other", &other), ("neighbour", &neighbour)] {
        sandbox.write(name, &blob.bytes);
    }
    sandbox.run(&["put", "blob", "other"]).ok();
    sandbox.write("unrelated", "unrelated");
    let mount = &sandbox.mount(&[]);

    // Between them they have the locks of an object, of its shard and of the pins.
    let unlink = format!("remove {:?}", sandbox.object_file(&blob.hex));
    let remover = stopped_at(sandbox, &["rm", &blob.hex], &unlink);
    let rename = format!("rename to {:?}", sandbox.store.join("pins/first"));
    let pinner = stopped_at(sandbox, &["pin", "first", &other.hex], &rename);
    let names = [&remover, &pinner].map(|process| format!("process {} (digestfs)", process.pid()));

    // Each command, and whether it cannot do without one of the locks.
    let commands: [(&[&str], bool); 11] = [
        (&["put", "blob"], true),
        (&["put", "neighbour"], true),
        (&["get", &blob.hex], true),
        (&["hold", &blob.hex, "--", "true"], true),
        (&["pin", "second", &other.hex], true),
        (&["rm", &blob.hex], true),
        (&["gc", "--max-size", "1"], true),
        (&["verify", "--repair"], true),
        (&["put", "unrelated"], false),
        (&["status"], false),
        (&["verify"], false),
    ];
    let in_time = |what: &dyn std::fmt::Debug, start: Instant| {
        assert!(start.elapsed() < PROMISED, "{what:?} took {:?}", start.elapsed());
    };
    let (start, names) = (Instant::now(), &names);
    // All are started first, as a child would close the files that this process has open.
    let running = commands.map(|(arguments, needs)| (arguments, needs, sandbox.start(arguments)));
    thread::scope(|scope| {
        for (arguments, needs_a_lock, mut process) in running {
            scope.spawn(move || {
                let outcome = process.wait();
                in_time(&arguments, start);
                let names_it = names.iter().any(|name| outcome.stderr.contains(name));
                let is_right = if outcome.code == 0 { !needs_a_lock } else { names_it };
                assert!(is_right, "{arguments:?} ended with {}: {}", outcome.code, outcome.stderr);
            });
        }
        scope.spawn(|| assert_eq!(errno(fs::read(mount.object(&blob))), libc::EIO));
        scope.spawn(|| assert_eq!(errno(mount.publish(&neighbour)), libc::EIO));
        assert!(mount.serves(&other));
    });
    in_time(&"the mount", start);
    assert!(mount.log().contains(&names[0]));

    drop((remover, pinner));
    assert!(mount.serves(&blob));
    sandbox.run(&["put", "--pin", "second", "neighbour"]).ok();
    sandbox.run(&["verify"]).ok();
}

/// What the waiters need is locked in three ways: a tree's root, and a shard with an empty file and
/// with a damaged one in it. They are more than the threads that serve the kernel.
#[test]
fn a_read_does_not_wait_behind_others_that_wait_for_a_stopped_process() {
    let sandbox = Sandbox::begin();
    sandbox.write("tree/file", "file");
    let tree = sandbox.put_tree(sandbox.path("tree"));
    let root = tree.trim_start_matches("trees/");
    let candidates = (0..).map(|seed| Blob::seeded(seed, 100));
    let in_shard = Vec::from_iter(candidates.filter(|blob| blob.hex[..2] == root[..2]).take(40));
    let (emptied, damaged) = in_shard.split_at(20);
    emptied.iter().for_each(|blob| drop(sandbox.write(sandbox.object_file(&blob.hex), "")));
    damaged.iter().for_each(|blob| drop(sandbox.write(sandbox.object_file(&blob.hex), "wrong")));
    let unrelated = Blob::seeded(1, 300 * KIB);
    sandbox.put(&unrelated);
    let mount = sandbox.mount(&[]);
    assert!(mount.path(&tree).exists());

    let unlink = format!("remove {:?}", sandbox.object_file(root));
    let remover = stopped_at(&sandbox, &["rm", root], &unlink);
    let cat = |path| sandbox.spawn(sandbox.program("cat").arg(path));
    let members = (0..20).map(|number| cat(mount.path(format!("{tree}/{number}"))));
    let mut waiters = Vec::from_iter(damaged.iter().map(|it| cat(mount.object(it))).chain(members));
    emptied.iter().for_each(|blob| assert!(!mount.serves(blob)));
    assert!(mount.serves(&unrelated));
    assert!(waiters[..20].iter_mut().all(Process::is_running), "the read outlasted the waiters");
    drop(remover);
    waiters.iter_mut().for_each(|waiter| drop(waiter.wait().exits(1)));
}

/// Otherwise a `push` could find the queue empty and nothing failed, and report success.
#[test]
fn a_lost_upload_is_counted_before_it_leaves_the_queue() {
    for loser in [&["push"][..], &["gc", "--max-size", "0"]] {
        let (sandbox, server, blob) = (Sandbox::begin(), HttpCache::start(), Blob::of("lost"));
        server.fail("PUT", "", Fault::Status(413));
        sandbox.configure("remote", &server.url());
        sandbox.put(&blob);
        sandbox.let_uploads_be_evicted();
        let _stopped = stopped_at(&sandbox, loser, &dequeuing(&sandbox, &blob));
        let status = sandbox.status();
        assert_eq!(status["upload_queue"], 1, "{loser:?}");
        assert_eq!(status["failed_uploads"], 1, "{loser:?}");
    }
}

#[test]
#[ignore = "waits 20 seconds for a lock"]
fn a_lock_that_a_stopped_process_keeps_ends_a_round_of_uploads() {
    const AT_ONCE: usize = 8;
    let (sandbox, server) = (Sandbox::begin(), HttpCache::start());
    sandbox.configure("remote", &server.url());
    sandbox.configure("transfers", &AT_ONCE.to_string());
    let blobs = Vec::from_iter((0..25).map(|seed| Blob::seeded(seed, KIB)));
    blobs.iter().for_each(|blob| sandbox.put(blob));
    // It has the queue's lock, so no upload can be marked as done.
    let remover = stopped_at(&sandbox, &["rm", &blobs[0].hex], &dequeuing(&sandbox, &blobs[0]));
    sandbox.run(&["push"]).exits(2).says(&format!("process {} (digestfs)", remover.pid()));
    let sent = server.count("PUT", "");
    assert!((1..=AT_ONCE).contains(&sent), "the round went on for {sent} uploads");

    drop(remover);
    sandbox.run(&["push"]).ok();
    assert_eq!(server.count("PUT", ""), blobs.len() - 1);
}

#[test]
#[ignore = "waits 20 seconds for a lock"]
fn a_process_that_was_stuck_is_waited_for_again_once_it_gets_a_lock() {
    /// More than fit into the short wait for a process that is known to be stuck.
    const MANY: usize = 250;
    let (sandbox, blob) = (Sandbox::begin(), Blob::of("pinned"));
    sandbox.put(&blob);
    let ((holder, holder_seams), (waiter, waiter_seams)) = (sandbox.steered(), sandbox.steered());
    holder_seams.set_background(false);
    let mount = holder.mount(&[]);
    // The daemon keeps the lock on the pins while it is paused.
    let pin_slowly = |name: &str| {
        let (pause, mut link) = (holder_seams.pause("entry-made"), sandbox.program("ln"));
        link.args(["-s", &format!("../by-digest/{}", blob.hex)]).arg(mount.path("pins").join(name));
        let link = sandbox.spawn(&mut link);
        pause.wait_until_reached();
        (pause, link)
    };
    let (pin, culprit) = (["pin", "waiter", &blob.hex], format!("process {} ", mount.daemon.pid()));

    let (pause, mut link) = pin_slowly("first");
    sandbox.run(&pin).exits(2).says(&culprit);
    waiter_seams.watch_disk();
    waiter.run(&pin).exits(2).says(&culprit);
    assert!(lock_attempts(&waiter_seams) < MANY, "the daemon is not marked as stuck");
    pause.resume();
    link.wait().ok();

    let (pause, mut link) = pin_slowly("second");
    waiter_seams.watch_disk();
    let mut patient = waiter.start(&pin);
    eventually("it has tried often, or given up", || {
        lock_attempts(&waiter_seams) >= MANY || !patient.is_running()
    });
    pause.resume();
    link.wait().ok();
    patient.wait().ok();
}
