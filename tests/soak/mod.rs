//! Mixed load on one store, while its processes are killed, stopped and reloaded at random.
//!
//! `DIGESTFS_SOAK_SECONDS=600 cargo test soak:: -- --nocapture` is the long form, and
//! `DIGESTFS_SEED` picks other choices. The seed fixes each thread's choices, not their interleaving.

mod load;

use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::{Duration, Instant};

use fastrand::Rng;
use rustix::process::Signal;

use crate::servers::HttpCache;
use crate::support::{MIB, Mount, Sandbox, eventually, variable};
use load::{Load, Target};

const LIMIT: u64 = 16 * MIB as u64;
const MOUNT_USERS: u64 = 4;
const COMMAND_USERS: u64 = 2;

/// Connections to the remote are pooled, so they are left out.
fn open_files(mount: &Mount) -> usize {
    mount.worker().descriptors().iter().filter(|target| target.is_absolute()).count()
}

/// Disturbs the daemons until `end`. `survivor` is only stopped, so that leaks add up in it.
fn disturb(load: &Load, survivor: &Mount, victim: &mut Mount, rng: &mut Rng, end: Instant) {
    while Instant::now() < end && !load.is_over.load(SeqCst) {
        thread::sleep(Duration::from_millis(rng.u64(50..400)));
        let target = load.victim.lock().unwrap().clone();
        match rng.u8(..8) {
            0 | 1 => {
                let worker = if rng.bool() { survivor.worker() } else { victim.worker() };
                worker.signal(Signal::STOP);
                thread::sleep(Duration::from_millis(rng.u64(10..400)));
                worker.signal(Signal::CONT);
                load.count("mounts stopped");
            }
            2 | 3 => {
                victim.reload().ok();
                load.count("mounts reloaded");
            }
            4 | 5 => {
                target.crashes.during(|| victim.crash());
                load.count("workers killed");
            }
            _ => {
                target.is_killed.store(true, SeqCst);
                victim.kill();
                *victim = load.sandbox.mount(&[]);
                *load.victim.lock().unwrap() = Target::of(victim);
                load.count("mounts killed");
            }
        }
    }
}

#[test]
fn mixed_load_survives_kills_stops_and_reloads() {
    let length = Duration::from_secs(variable("DIGESTFS_SOAK_SECONDS", 15));
    let seed = variable("DIGESTFS_SEED", 1);
    let sandbox = Sandbox::begin_with_deadline(length + Duration::from_secs(120));
    let remote = HttpCache::start();
    sandbox.configure("max-size", &LIMIT.to_string());
    sandbox.configure("remote", &remote.url());
    let (survivor, mut victim) = (sandbox.mount(&[]), sandbox.mount(&[]));
    let load = Load::prepare(&sandbox, &survivor, &victim);
    let files_at_start = open_files(&survivor);

    let (start, mut rng) = (Instant::now(), Rng::with_seed(seed));
    let memory_halfway = thread::scope(|scope| {
        let _ending = load.ending();
        for user in 0..MOUNT_USERS + COMMAND_USERS {
            let (load, rng) = (&load, rng.fork());
            let step = if user < MOUNT_USERS { Load::use_a_mount } else { Load::run_a_command };
            scope.spawn(move || load.repeat(step, rng));
        }
        disturb(&load, &survivor, &mut victim, &mut rng, start + length / 2);
        let halfway = survivor.worker().memory();
        disturb(&load, &survivor, &mut victim, &mut rng, start + length);
        halfway
    });

    // A crash may have failed a rename.
    for scratch in std::fs::read_dir(victim.path("staging")).unwrap() {
        std::fs::remove_file(scratch.unwrap().path()).unwrap();
    }
    eventually("no staged file is left", || sandbox.staged_files().is_empty());
    eventually("nothing is held or reserved", || {
        let status = sandbox.status();
        status["held_bytes"] == 0 && status["staged_bytes"] == 0
    });
    // The event log and the root certificates are opened on first use.
    eventually("the descriptors are closed", || open_files(&survivor) <= files_at_start + 2);
    let (memory_at_end, status) = (survivor.worker().memory(), sandbox.status());
    println!("seed {seed}, {length:?}: {:#?}", load.counts.lock().unwrap());
    println!("evicted {}, fetched {}", status["removed"]["max-size"], status["fetched"]);
    println!("open files: {files_at_start} at the start, {} at the end", open_files(&survivor));
    println!("memory: {memory_halfway} KiB halfway, {memory_at_end} KiB at the end");
    assert!(memory_at_end < memory_halfway + (64 << 10), "the daemon keeps growing");
    assert!(status["usage_bytes"].as_u64().unwrap() <= LIMIT, "{status}");
    assert_eq!(status["quarantined"], 0);
    for mount in [survivor, victim] {
        assert!(!mount.log().contains("panicked"), "{}", mount.log());
        mount.unmount();
    }
    sandbox.run(&["verify"]).ok();
}
