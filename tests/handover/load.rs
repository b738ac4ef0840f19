//! Many handovers under mixed load, in a cache that is always full.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{FileExt, MetadataExt, symlink};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use fastrand::Rng;

use super::{Handover, evict_all, ledger_of};
use crate::support::{
    Blob, Client, Crashes, KIB, MIB, Mount, Relative, Sandbox, close, eventually, variable,
};

const USERS: u64 = 5;
const SIZES: [usize; 4] = [100, 5 * KIB, 200 * KIB, MIB + 1];

struct Load<'a> {
    sandbox: &'a Sandbox,
    mount: &'a Mount,
    client: Client,
    /// Pinned, and also the members of `tree`.
    blobs: Vec<Blob>,
    tree: String,
    crashes: Crashes,
    steps: AtomicU64,
    failed: AtomicU64,
    is_over: AtomicBool,
}

/// Ends the load when it is dropped, so that one thread's failure stops the others.
struct Ending<'a>(&'a AtomicBool);

impl Drop for Ending<'_> {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
    }
}

fn check(mut file: &File, blob: &Blob) -> io::Result<()> {
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes)?;
    assert!(bytes == blob.bytes, "{} wrong bytes for {}", bytes.len(), blob.hex);
    Ok(())
}

impl Load<'_> {
    fn be_a_user(&self, user: u64, mut rng: Rng) {
        let _ending = Ending(&self.is_over);
        while !self.is_over.load(SeqCst) {
            let (began, kind) = (self.crashes.now(), rng.u8(..12));
            if let Err(error) = self.step(user, kind, &mut rng) {
                assert!(
                    self.crashes.any_since(began),
                    "step {kind} failed outside a crash: {error}"
                );
                self.failed.fetch_add(1, SeqCst);
            }
            self.steps.fetch_add(1, SeqCst);
        }
    }

    fn step(&self, user: u64, kind: u8, rng: &mut Rng) -> io::Result<()> {
        let (mount, index) = (self.mount, rng.usize(..self.blobs.len()));
        let (old, new) =
            (&self.blobs[index], || Blob::seeded(fastrand::u64(..), SIZES[index % SIZES.len()]));
        let (scratch, name) =
            (mount.path(format!("staging/{user}")), mount.path(format!("refs/{user}")));
        match kind {
            0 | 1 => check(&File::open(mount.object(old))?, old),
            2 => check(&File::open(mount.path(&self.tree).join(index.to_string()))?, old),
            3 => {
                let listed =
                    fs::read_dir(mount.path(&self.tree))?.collect::<io::Result<Vec<_>>>()?;
                assert_eq!(listed.len(), self.blobs.len());
                Ok(())
            }
            4 => fs::read_dir(mount.path("by-digest"))?.try_for_each(|entry| entry.map(drop)),
            5 => mount.publish(old),
            6 => {
                let blob = new();
                let file = File::create(mount.object(&blob))?;
                self.write_backwards(&file, &blob)?;
                file.sync_all()?;
                assert!(self.sandbox.stores(&blob), "an acknowledged object is not there");
                close(file)
            }
            7 => {
                let (blob, file) = (new(), File::create(&scratch)?);
                self.write_backwards(&file, &blob).and_then(|()| close(file))?;
                let written = File::open(&scratch)?;
                check(&written, &blob)?;
                fs::rename(&scratch, mount.object(&blob))?;
                assert!(self.sandbox.stores(&blob), "an acknowledged object is not there");
                Ok(())
            }
            8 => {
                let mut file = File::create(mount.object(old))?;
                file.write_all(b"wrong")?;
                let error = close(file).expect_err("wrong bytes were accepted");
                if error.raw_os_error() == Some(libc::EBADMSG) { Ok(()) } else { Err(error) }
            }
            9 => {
                match fs::remove_file(&name) {
                    Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
                    _ => symlink(format!("../by-digest/{}", old.hex), &name)?,
                }
                check(&File::open(name)?, old)
            }
            10 => {
                assert!(self.client.get(&format!("/cas/{}", old.hex)).unwrap() == old.bytes);
                Ok(())
            }
            _ => fs::metadata(mount.object(old))
                .map(|meta| assert_eq!(meta.len(), old.bytes.len() as u64)),
        }
    }

    /// A write that a crash has failed is repeated, and those before it must not be lost.
    fn write_backwards(&self, file: &File, blob: &Blob) -> io::Result<()> {
        for (index, piece) in blob.bytes.chunks(64 * KIB).enumerate().rev() {
            let began = self.crashes.now();
            while let Err(error) = file.write_all_at(piece, (index * 64 * KIB) as u64) {
                assert_eq!(error.raw_os_error(), Some(libc::ESTALE));
                assert!(self.crashes.any_since(began));
            }
        }
        Ok(())
    }
}

fn run(handover: Handover) {
    let count = variable("DIGESTFS_HANDOVERS", 40);
    let sandbox = Sandbox::begin_with_deadline(Duration::from_secs(300 + count));
    sandbox.configure("max-size", "32M");
    let blobs =
        Vec::from_iter((0..12).map(|index| Blob::seeded(index as u64, SIZES[index % SIZES.len()])));
    blobs
        .iter()
        .enumerate()
        .for_each(|(index, blob)| drop(sandbox.write(format!("tree/{index}"), &blob.bytes)));
    let tree = sandbox.put_tree("tree");
    sandbox.run(&["pin", "tree", &tree]).ok();
    let (mount, unpinned) =
        (sandbox.mount(&["--listen", "127.0.0.1:0"]), Blob::seeded(99, 2 * MIB));
    sandbox.put(&unpinned);
    let (open, keeper) =
        (File::open(mount.object(&unpinned)).unwrap(), Relative::of(mount.daemon.pid()).unwrap());
    let (descriptors, memory) =
        ([keeper.descriptors().len(), mount.open_descriptors()], keeper.memory());
    let load = Load {
        sandbox: &sandbox,
        mount: &mount,
        client: Client::of(&mount.log(), &sandbox.token(&[])),
        blobs,
        tree,
        crashes: Crashes::default(),
        steps: AtomicU64::new(0),
        failed: AtomicU64::new(0),
        is_over: AtomicBool::new(false),
    };
    let mut rng = Rng::with_seed(variable("DIGESTFS_SEED", 1));
    thread::scope(|scope| {
        let _ending = Ending(&load.is_over);
        for user in 0..USERS {
            let (load, rng) = (&load, rng.fork());
            scope.spawn(move || load.be_a_user(user, rng));
        }
        for _ in (0..count).take_while(|_| !load.is_over.load(SeqCst)) {
            let enough = load.steps.load(SeqCst) + rng.u64(20..40);
            eventually("the load goes on", || {
                load.steps.load(SeqCst) >= enough || load.is_over.load(SeqCst)
            });
            match handover {
                Handover::Reload => drop(mount.reload().ok()),
                Handover::Crash => load.crashes.during(|| mount.crash()),
            }
        }
    });

    check(&open, &unpinned).unwrap();
    assert!(sandbox.stores(&unpinned));
    drop(open);
    fs::read_dir(mount.path("staging"))
        .unwrap()
        .for_each(|it| fs::remove_file(it.unwrap().path()).unwrap());
    sandbox.run(&["unpin", "tree"]).ok();
    eventually("nothing is held or staged", || {
        let status = sandbox.status();
        status["held_bytes"] == 0
            && status["staged_bytes"] == 0
            && sandbox.staged_files().is_empty()
    });
    evict_all(&sandbox);
    let status = sandbox.status();
    assert_eq!((&status["objects"], &status["quarantined"]), (&0.into(), &0.into()));
    assert_eq!(status["worker_crashes"], if handover == Handover::Crash { count } else { 0 });
    eventually("the keeper has no more descriptors than it had", || {
        keeper.descriptors().len() <= descriptors[0] + 1
    });
    eventually("nor has the worker", || mount.open_descriptors() <= descriptors[1] + 2);
    let ledger = fs::metadata(ledger_of(&mount)).unwrap().blocks() / 2;
    println!("{count} of {handover:?}: {:?} steps, of which {:?} failed", load.steps, load.failed);
    println!(
        "keeper: {memory} KiB, then {} KiB; worker: {} KiB; ledger: {ledger} KiB",
        keeper.memory(),
        mount.worker().memory()
    );
    assert!(keeper.memory() < memory + 4096, "the keeper grows");
    assert!(!mount.log().contains("panicked"), "{}", mount.log());
    mount.unmount();
    sandbox.run(&["verify"]).ok();
}

#[test]
fn reloads_fail_no_call() {
    run(Handover::Reload);
}

#[test]
#[ignore = "needs Linux 6.18"]
fn crashes_fail_only_the_calls_in_flight_and_leak_nothing() {
    run(Handover::Crash);
}
