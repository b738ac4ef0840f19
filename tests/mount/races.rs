//! Many producers and readers at once.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use super::helpers::{READ_PATHS, SIZES, listed, map};
use crate::support::{Blob, KIB, MIB, Mount, Sandbox, close, eventually};

/// Starts a `tee` for each blob, through the mounts in turn, and then waits for all.
pub fn copy_at_once(sandbox: &Sandbox, mounts: &[&Mount], blobs: &[Blob]) {
    let sources: Vec<_> =
        blobs.iter().map(|blob| sandbox.write(sandbox.fresh_path("source"), &blob.bytes)).collect();
    let producers: Vec<_> = (sources.iter().zip(blobs).zip(mounts.iter().cycle()))
        .map(|((source, blob), mount)| {
            let mut command = sandbox.program("tee");
            sandbox.spawn(command.arg(mount.object(blob)).stdin(File::open(source).unwrap()))
        })
        .collect();
    producers.into_iter().for_each(|mut producer| drop(producer.wait().ok()));
}

#[test]
fn twenty_producers_of_the_same_bytes_leave_one_object() {
    let sandbox = Sandbox::begin();
    let (first, second, blob) = (sandbox.mount(&[]), sandbox.mount(&[]), Blob::seeded(1, MIB));
    copy_at_once(&sandbox, &[&first, &second], &vec![blob.clone(); 20]);
    assert!(first.serves(&blob) && second.serves(&blob));
    assert_eq!(listed(&sandbox), [blob.hex]);
    assert_eq!(sandbox.events_of("published").len(), 1);
    eventually("no staged file is left", || sandbox.staged_files().is_empty());
}

#[test]
fn racing_tools_succeed_but_for_a_cp_whose_exclusive_open_comes_late() {
    let sandbox = Sandbox::begin();
    let mount = sandbox.mount(&[]);
    let scripts = [
        "cat source > $M/by-digest/$D",
        "cp source $M/staging/$$; mv -f $M/staging/$$ $M/by-digest/$D",
        "digestfs put --expect $D source",
        // After a miss, `cp` opens with `O_EXCL`, which has to fail once another has published.
        "said=$(cp source $M/by-digest/$D 2>&1) || [ \"${said##*: }\" = 'File exists' ]",
    ];
    for (seed, script) in (0..).zip(scripts) {
        let blob = Blob::seeded(seed, 20 * KIB);
        sandbox.write("source", &blob.bytes);
        let racer = sandbox.with_variable("M", mount.root.display()).with_variable("D", &blob.hex);
        let script = format!("{script}; [ \"$(sha256sum < $M/by-digest/$D)\" = \"$D  -\" ]");
        let start = |_| racer.spawn(racer.program("sh").args(["-ec", &script]));
        let racers: Vec<_> = (0..20).map(start).collect();
        racers.into_iter().for_each(|mut racer| drop(racer.wait().ok()));
    }
    assert_eq!(sandbox.events_of("published").len(), scripts.len());
}

#[test]
fn producers_of_distinct_bytes_all_land() {
    let sandbox = Sandbox::begin();
    let mount = sandbox.mount(&[]);
    let blobs: Vec<_> = (1..=20).map(|n| Blob::seeded(n, n as usize * 30 * KIB)).collect();
    copy_at_once(&sandbox, &[&mount], &blobs);
    assert!(blobs.iter().all(|blob| mount.serves(blob)));
    assert_eq!(listed(&sandbox).len(), 20);
}

/// As [`Mount::serves`], through a mapping whose descriptor is closed.
fn serves_mapped(mount: &Mount, blob: &Blob) -> bool {
    match File::open(mount.object(blob)).map(|file| map(&file)) {
        Ok(mapping) => assert!(mapping[..] == blob.bytes, "{} wrong bytes", mapping.len()),
        Err(error) if error.kind() == ErrorKind::NotFound => return false,
        Err(error) => panic!("cannot open: {error}"),
    }
    true
}

/// Has two plain and two mapping readers read `blob` while `writers` threads run `write`.
fn read_during(mount: &Mount, blob: &Blob, writers: usize, write: impl Fn(usize) + Sync) {
    let is_over = AtomicBool::new(false);
    thread::scope(|scope| {
        for serves in [Mount::serves, serves_mapped].repeat(2) {
            let is_over = &is_over;
            scope.spawn(move || {
                while !is_over.load(Ordering::Relaxed) {
                    serves(mount, blob);
                    thread::sleep(std::time::Duration::from_millis(1));
                }
            });
        }
        let write = &write;
        let writers: Vec<_> = (0..writers).map(|n| scope.spawn(move || write(n))).collect();
        let outcomes: Vec<_> = writers.into_iter().map(|writer| writer.join()).collect();
        is_over.store(true, Ordering::Relaxed);
        assert!(outcomes.iter().all(Result::is_ok), "a writer failed");
    });
}

#[test]
fn readers_of_a_large_object_see_a_miss_or_the_whole() {
    let sandbox = Sandbox::begin();
    for (seed, arguments) in (0..).zip(READ_PATHS) {
        let (mount, blob) = (sandbox.mount(arguments), Blob::seeded(seed, 60_000_000));
        read_during(&mount, &blob, 5, |_| {
            mount.publish(&blob).unwrap();
            assert!(serves_mapped(&mount, &blob));
        });
    }
}

#[test]
fn racing_writers_renamers_and_removers_never_disturb_readers() {
    let sandbox = Sandbox::begin();
    sandbox.configure("sync", "false");
    for (arguments, size) in [(0, 0), (0, 1), (1, 1)].map(|(a, s)| (READ_PATHS[a], SIZES[s])) {
        let (mount, blob) = (sandbox.mount(arguments), Blob::seeded(1, size));
        let wrong = Blob { bytes: vec![7; size], ..blob.clone() };
        read_during(&mount, &blob, 5, |role| {
            for _ in 0..if role == 0 { 15 } else { 60 } {
                match role {
                    0 => match fs::remove_file(mount.object(&blob)).map_err(|error| error.kind()) {
                        Ok(()) | Err(ErrorKind::NotFound | ErrorKind::ResourceBusy) => {}
                        Err(kind) => panic!("cannot remove: {kind}"),
                    },
                    1 => assert_eq!(crate::support::errno(mount.publish(&wrong)), libc::EBADMSG),
                    2 => {
                        fs::write(mount.path("staging/next"), &blob.bytes).unwrap();
                        fs::rename(mount.path("staging/next"), mount.object(&blob)).unwrap();
                    }
                    _ => mount.publish(&blob).unwrap(),
                }
            }
        });
    }
    sandbox.run(&["verify"]).ok();
}

#[test]
fn a_slow_publication_keeps_nobody_waiting() {
    let sandbox = Sandbox::begin();
    let (steered, failpoints) = sandbox.steered();
    let (mount, [slow, other]) = (steered.mount(&[]), ["slow", "other"].map(Blob::of));
    let pause = failpoints.pause("publish-prepared");
    thread::scope(|scope| {
        let writer = scope.spawn(|| mount.publish(&slow));
        pause.wait_until_reached();
        assert!(!mount.serves(&slow));
        mount.publish(&other).unwrap();
        mount.publish(&slow).unwrap();
        assert!(mount.serves(&other) && !writer.is_finished());
        pause.resume();
        writer.join().unwrap().unwrap();
    });
}

#[test]
fn close_publishes_before_the_release_arrives() {
    let sandbox = Sandbox::begin();
    let (steered, failpoints) = sandbox.steered();
    let (mount, blob) = (steered.mount(&[]), Blob::of("early"));
    let mut file = File::create(mount.object(&blob)).unwrap();
    file.write_all(&blob.bytes).unwrap();
    let pause = failpoints.pause("release");
    close(file).unwrap();
    pause.wait_until_reached();
    assert_eq!(sandbox.run(&["get", &blob.hex]).ok().bytes, blob.bytes);
}
