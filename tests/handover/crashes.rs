//! Calls that are in flight when the worker dies, and workers that keep dying.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::thread;

use rustix::process::Signal;

use super::evict_all;
use crate::servers::HttpCache;
use crate::support::{Blob, Failpoints, MIB, Mount, Relative, Sandbox, close, errno, eventually};

/// Kills the worker when `call` has brought it to `point`.
fn crash_at<T: Send>(
    mount: &Mount,
    failpoints: &Failpoints,
    point: &str,
    call: impl FnOnce() -> T + Send,
) -> T {
    let pause = failpoints.pause(point);
    thread::scope(|scope| {
        let caller = scope.spawn(call);
        pause.wait_until_reached();
        mount.crash();
        caller.join().unwrap()
    })
}

#[test]
fn a_call_by_path_is_repeated_however_long_it_has_waited() {
    let (sandbox, remote, blob) = (Sandbox::begin(), HttpCache::start(), Blob::of("slow"));
    remote.insert(&format!("/cas/{}", blob.hex), &*blob.bytes);
    sandbox.configure("remote", &remote.url());
    let (mount, gate) = (sandbox.mount(&[]), remote.hold("GET", &blob.hex));
    thread::scope(|scope| {
        let reader = scope.spawn(|| mount.serves(&blob));
        gate.await_arrivals(1);
        (0..3000).for_each(|_| _ = rustix::fs::statfs(&mount.root).unwrap());
        let worker = mount.worker().pid;
        mount.crash();
        gate.open();
        assert!(reader.join().unwrap());
        assert!(
            mount.log().contains(&format!("process {worker}, has ended with signal: 9")),
            "{}",
            mount.log()
        );
    });
    let status = sandbox.status();
    assert_eq!(status["worker_crashes"], 1);
    assert!(
        status["mounts"][0]["pid"] == mount.daemon.pid()
            && status["mounts"][0]["worker"] == mount.worker().pid
    );
}

#[test]
fn a_lost_write_publishes_nothing_unless_a_digest_shows_that_it_was_made_good() {
    let test = Sandbox::begin();
    let (sandbox, failpoints) = test.steered();
    let (mount, blob) = (sandbox.mount(&["--bazel"]), Blob::of("onetwo"));
    let action = mount.path(format!("bazel/ac/{}/{}", &blob.hex[..2], blob.hex));
    for name in [mount.object(&blob), mount.path("bazel/tmp/x")] {
        let mut file = File::create(&name).unwrap();
        file.write_all(b"one").unwrap();
        assert_eq!(
            errno(crash_at(&mount, &failpoints, "write", || file.write_all(b"two"))),
            libc::ESTALE
        );
        if name == mount.object(&blob) {
            assert_eq!(errno(file.sync_all()), libc::EIO);
            assert!(!sandbox.stores(&blob));
            file.write_all_at(b"two", 3).and_then(|()| close(file)).unwrap();
        } else {
            // As a writer that ignores errors would, and after another handover.
            drop(file);
            mount.reload().ok();
            assert_eq!(errno(fs::rename(&name, &action)), libc::EIO);
        }
    }
    assert!(mount.serves(&blob) && !action.exists());
}

/// The kernel repeats a call only once, and opening an object for writing takes that repetition.
#[test]
fn a_writer_whose_open_has_failed_in_a_crash_can_try_again() {
    let test = Sandbox::begin();
    let (sandbox, failpoints) = test.steered();
    let (mount, blob) = (sandbox.mount(&[]), Blob::of("exists"));
    sandbox.put(&blob);
    crash_at(&mount, &failpoints, "open", || {
        assert_eq!(errno(mount.publish(&blob)), libc::ESTALE);
        mount.publish(&blob).unwrap();
    });
}

#[test]
fn a_crash_in_other_calls_casts_no_doubt_on_what_is_being_written() {
    let test = Sandbox::begin();
    let (sandbox, failpoints) = test.steered();
    let (mount, key) = (sandbox.mount(&["--bazel"]), Blob::of("key").hex);
    let mut file = File::create(mount.path("bazel/tmp/x")).unwrap();
    file.write_all(b"result").unwrap();
    crash_at(&mount, &failpoints, "statfs", || rustix::fs::statfs(&mount.root)).unwrap();
    let _open = crash_at(&mount, &failpoints, "opendir", || File::open(&mount.root)).unwrap();
    fs::rename(mount.path("bazel/tmp/x"), mount.path(format!("bazel/ac/{}/{key}", &key[..2])))
        .unwrap();
}

#[test]
fn a_file_that_was_published_just_before_the_crash_is_found_so() {
    let test = Sandbox::begin();
    let (sandbox, failpoints) = test.steered();
    let (mount, blob) = (sandbox.mount(&[]), Blob::seeded(1, MIB));
    let mut file = File::create(mount.object(&blob)).unwrap();
    file.write_all(&blob.bytes).unwrap();
    assert_eq!(
        errno(crash_at(&mount, &failpoints, "staged-published", || file.sync_all())),
        libc::ESTALE
    );
    file.sync_all().unwrap();
    assert_eq!(errno(file.write_all(b"more")), libc::EPERM);
    drop(file);
    assert!(mount.serves(&blob));
    assert_eq!(sandbox.status()["staged_bytes"], 0);
}

#[test]
#[ignore = "needs Linux 6.18"]
fn a_close_that_is_lost_in_a_crash_ends_its_hold_all_the_same() {
    let test = Sandbox::begin();
    let (sandbox, failpoints) = test.steered();
    let mount = sandbox.mount(&[]);
    let [closed, kept] = [1, 2].map(|seed| Blob::seeded(seed, 2 * MIB));
    let trees = ["closed", "kept"].map(|name| {
        sandbox.put_tree(sandbox.write(format!("{name}/file"), name).parent().unwrap())
    });
    [&closed, &kept].into_iter().for_each(|blob| sandbox.put(blob));
    let open = |path| File::open(path).unwrap();
    let _kept = [open(mount.object(&kept)), open(mount.path(&trees[1]))];
    let mut draft = File::create(mount.object(&Blob::of("other"))).unwrap();
    draft.write_all(b"wrong").unwrap();
    for (point, file) in [
        ("release", open(mount.object(&closed))),
        ("releasedir", open(mount.path(&trees[0]))),
        ("release", draft),
    ] {
        crash_at(&mount, &failpoints, point, || drop(file));
    }
    mount.reload().ok();
    eventually("all that was closed is gone", || {
        evict_all(&sandbox);
        !sandbox.stores(&closed)
            && sandbox.run(&["has", &trees[0]]).code == 1
            && sandbox.staged_files().is_empty()
    });
    sandbox.run(&["has", &kept.hex, &trees[1]]).ok();
}

#[test]
fn nothing_can_be_evicted_while_there_is_no_worker() {
    let test = Sandbox::begin();
    let (sandbox, failpoints) = test.steered();
    let (mount, blob) = (sandbox.mount(&[]), Blob::of("open"));
    sandbox.put(&blob);
    let _open = File::open(mount.object(&blob)).unwrap();
    fs::write(mount.path("staging/x"), "scratch").unwrap();
    for point in ["taking-over", "taken-over"] {
        let pause = failpoints.pause(point);
        Relative::children_of(mount.daemon.pid())[0].signal(Signal::KILL);
        pause.wait_until_reached();
        evict_all(&test);
        assert!(test.stores(&blob));
        // The next worker dies here too, unless this is the last.
        if point == "taking-over" {
            std::mem::forget(pause);
        }
    }
    assert_eq!(fs::read(mount.path("staging/x")).unwrap(), b"scratch");
}

#[test]
fn a_worker_that_keeps_dying_is_given_up_on_after_growing_pauses() {
    let sandbox = Sandbox::begin();
    let (mut mount, blob) = (sandbox.mount(&[]), Blob::of("open"));
    sandbox.put(&blob);
    let open = File::open(mount.object(&blob)).unwrap();
    fs::write(mount.path("staging/x"), "scratch").unwrap();
    // No worker can start with this.
    let settings = sandbox.write(sandbox.store.join("config.toml"), "nonsense = 1");
    let worker = mount.worker();
    worker.signal(Signal::KILL);
    worker.wait();
    assert!(open.read_at(&mut [0], 0).is_err());
    let ended =
        mount.daemon.wait().exits(2).says("nonsense").says("20 in a row").says("mount it again");
    ["at once", "in 10ms", "in 20ms", "in 2s"]
        .into_iter()
        .fold(ended, |it, when| it.says(&format!("starts {when}\n")));
    assert_eq!(fs::read_dir(&mount.root).unwrap().count(), 0);
    fs::remove_file(settings).unwrap();
    assert_eq!(sandbox.staged_files().len(), 0);
    sandbox.run(&["rm", &blob.hex]).ok();
}

#[test]
fn killing_the_keeper_ends_its_workers_even_if_they_are_stopped() {
    let sandbox = Sandbox::begin();
    let (mount, blob) = (sandbox.mount(&["--listen", "127.0.0.1:0"]), Blob::of("open"));
    sandbox.put(&blob);
    let (open, workers) =
        (File::open(mount.object(&blob)).unwrap(), Relative::children_of(mount.daemon.pid()));
    assert_eq!(workers.len(), 2);
    workers.iter().for_each(|worker| worker.signal(Signal::STOP));
    mount.daemon.signal(Signal::KILL);
    workers.iter().for_each(Relative::wait);
    assert_eq!(errno(open.read_at(&mut [0], 0)), libc::ENOTCONN);
    sandbox.run(&["rm", &blob.hex]).ok();
}

#[test]
fn a_signal_ends_the_mount_in_the_middle_of_a_reload() {
    let test = Sandbox::begin();
    let (sandbox, failpoints) = test.steered();
    let mut mount = sandbox.mount(&[]);
    fs::write(mount.path("staging/x"), "scratch").unwrap();
    let (pause, mut reload) = (failpoints.pause("taking-over"), mount.start_reload());
    pause.wait_until_reached();
    mount.daemon.signal(Signal::TERM);
    mount.daemon.wait().ok();
    reload.wait().exits(2).says("being stopped");
    assert_eq!((fs::read_dir(&mount.root).unwrap().count(), sandbox.staged_files().len()), (0, 0));
}
