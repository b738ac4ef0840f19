//! `bazel/`, used with the system calls that Bazel makes.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::process::CommandExt;
use std::thread;
use std::time::Duration;

use super::entries::{Entry, cas_path, save, touch};
use crate::support::{Blob, KIB, Sandbox, errno, eventually};

const ACTION: Entry = Entry::Action("key");

#[test]
fn there_is_no_bazel_directory_without_the_flag() {
    let sandbox = Sandbox::begin();
    let mount = sandbox.mount(&[]);
    assert_eq!(errno(fs::metadata(mount.path("bazel"))), libc::ENOENT);
    assert_eq!(errno(fs::create_dir(mount.path("bazel"))), libc::EPERM);
}

#[test]
fn cas_is_a_view_of_the_same_objects() {
    let sandbox = Sandbox::begin();
    let (mount, [saved, put]) = (sandbox.mount(&["--bazel"]), ["saved", "put"].map(Blob::of));
    save(&mount, &cas_path(&mount, &saved), &saved.bytes).unwrap();
    save(&mount, &cas_path(&mount, &saved), &saved.bytes).unwrap();
    sandbox.put(&put);
    assert!(mount.serves(&saved));
    assert_eq!(fs::read(cas_path(&mount, &put)).unwrap(), put.bytes);
    assert_eq!(sandbox.status()["objects"], 2);
    let listed = fs::read_dir(cas_path(&mount, &put).parent().unwrap()).unwrap();
    assert_eq!(Vec::from_iter(listed.map(|entry| entry.unwrap().path())), [cas_path(&mount, &put)]);
    assert_eq!(fs::read_dir(mount.path("bazel/tmp")).unwrap().count(), 0);
    touch(&cas_path(&mount, &Blob::of(""))).unwrap();
    assert_eq!(errno(touch(&cas_path(&mount, &Blob::of("absent")))), libc::ENOENT);
}

#[test]
fn wrong_bytes_and_wrong_places_are_refused() {
    let sandbox = Sandbox::begin();
    let (mount, blob) = (sandbox.mount(&["--bazel"]), Blob::of("right"));
    assert_eq!(errno(save(&mount, &cas_path(&mount, &blob), b"wrong")), libc::EBADMSG);
    assert_eq!(sandbox.events_of("rejected").len(), 1);
    for place in ["cas/00", "ac/00", "cas", "ac"] {
        for name in [&*blob.hex, "00", "0".repeat(63).as_str()] {
            let path = mount.path(format!("bazel/{place}/{name}"));
            assert!(save(&mount, &path, &blob.bytes).is_err(), "{path:?}");
        }
    }
    assert_eq!(errno(File::create(ACTION.path(&mount))), libc::EPERM);
    assert_eq!(sandbox.status()["objects"], 0);
    ACTION.write(&sandbox, &mount, &blob);
    assert_eq!(errno(File::create(ACTION.path(&mount))), libc::EPERM);
    assert_eq!(errno(fs::rename(ACTION.path(&mount), mount.path("bazel/tmp/out"))), libc::EPERM);
    assert_eq!(ACTION.read(&mount).unwrap(), blob.hex);
}

#[test]
fn older_bazels_write_in_the_root_and_any_may_take_the_lock() {
    let sandbox = Sandbox::begin();
    let (mount, blob) = (sandbox.mount(&["--bazel"]), Blob::of("output"));
    fs::write(mount.path("bazel/uuid"), &blob.bytes).unwrap();
    fs::rename(mount.path("bazel/uuid"), cas_path(&mount, &blob)).unwrap();
    assert!(mount.serves(&blob));
    fs::create_dir_all(mount.path("bazel/gc")).unwrap();
    let lock = File::create(mount.path("bazel/gc/lock")).unwrap();
    rustix::fs::fcntl_lock(&lock, rustix::fs::FlockOperation::NonBlockingLockExclusive).unwrap();
}

#[test]
fn an_action_entry_is_replaced_atomically() {
    let sandbox = Sandbox::begin();
    sandbox.configure("sync", "false");
    let mounts = [(); 2].map(|()| sandbox.mount(&["--bazel"]));
    let values = [Blob::seeded(1, 100), Blob::seeded(2, 200 * KIB), Blob::of("")];
    ACTION.write(&sandbox, &mounts[0], &values[0]);
    let mut opened = File::open(ACTION.path(&mounts[0])).unwrap();
    thread::scope(|scope| {
        let writer = scope.spawn(|| {
            for value in values.iter().cycle().take(60) {
                ACTION.write(&sandbox, &mounts[0], value);
                assert_eq!(ACTION.read(&mounts[1]).unwrap(), value.hex);
            }
        });
        for mount in mounts.iter().cycle().take_while(|_| !writer.is_finished()) {
            let seen = ACTION.read(mount).expect("the entry was absent for a moment");
            assert!(values.iter().any(|value| value.hex == seen));
        }
    });
    let mut bytes = Vec::new();
    opened.read_to_end(&mut bytes).unwrap();
    assert_eq!(bytes, values[0].bytes);
    assert_eq!(ACTION.read_local(&sandbox.mount(&["--bazel"])).unwrap(), values[2].hex);
}

#[test]
fn a_damaged_result_is_a_miss_until_it_is_written_again() {
    let damages: [fn(&Sandbox, &str); 4] = [
        |sandbox, hex| sandbox.damage(hex),
        |sandbox, hex| fs::write(sandbox.object_file(hex), "res").unwrap(),
        |sandbox, hex| fs::write(sandbox.object_file(hex), "").unwrap(),
        |sandbox, _| {
            let record = format!("ac/{}/{}", &ACTION.key()[..2], ACTION.key());
            fs::write(sandbox.store.join(record), "{\"tar").unwrap();
        },
    ];
    for damage in damages {
        let (sandbox, result) = (Sandbox::begin(), Blob::of("result"));
        ACTION.write(&sandbox, &sandbox.mount(&["--bazel"]), &result);
        damage(&sandbox, &result.hex);
        let mount = sandbox.mount(&["--bazel"]);
        assert_eq!(ACTION.read(&mount), None);
        ACTION.write(&sandbox, &mount, &result);
        assert_eq!(ACTION.read(&mount).unwrap(), result.hex);
        sandbox.run(&["verify"]).ok();
    }
}

#[test]
fn a_damaged_blob_fails_bazel_s_test_for_existence() {
    let (sandbox, blob) = (Sandbox::begin(), Blob::of("output"));
    sandbox.put(&blob);
    sandbox.damage(&blob.hex);
    let mount = sandbox.mount(&["--bazel"]);
    for _ in 0..2 {
        assert_eq!(errno(touch(&cas_path(&mount, &blob))), libc::ENOENT);
    }
    save(&mount, &cas_path(&mount, &blob), &blob.bytes).unwrap();
    touch(&cas_path(&mount, &blob)).unwrap();
}

#[test]
fn action_entries_count_against_the_limit_and_are_evicted() {
    let sandbox = Sandbox::begin();
    sandbox.configure("max-size", "256K");
    sandbox.configure("sync", "false");
    let mount = sandbox.mount(&["--bazel"]);
    let path = |n: u32| mount.path(format!("bazel/ac/00/{n:064x}"));
    // They share one result, so only the entries themselves can fill the cache.
    for n in 0..200 {
        save(&mount, &path(n), b"result").unwrap();
    }
    assert!(sandbox.status()["usage_bytes"].as_u64().unwrap() <= 256 << 10);
    assert!(fs::read_dir(sandbox.store.join("ac/00")).unwrap().count() <= 64);
    assert!(path(199).exists() && !path(0).exists());
}

/// Of two objects and two entries that are two days old, those whose time `uid` sets stay.
fn setting_the_time_is_a_use(uid: Option<u32>) {
    let test = Sandbox::begin();
    let (sandbox, failpoints) = test.steered();
    let flags = ["--bazel", "--allow-other"];
    let mount = sandbox.mount(&flags[..1 + uid.iter().len()]);
    let [used, idle, result, idle_result] = ["used", "idle", "result", "other"].map(Blob::of);
    sandbox.put(&used);
    sandbox.put(&idle);
    ACTION.write(&sandbox, &mount, &result);
    Entry::Action("idle").write(&sandbox, &mount, &idle_result);
    failpoints.set_clock_ahead(Duration::from_secs(2 * 86_400));
    let mut command = sandbox.program("touch");
    command.arg("-c").args([cas_path(&mount, &used), ACTION.path(&mount)]);
    if let Some(uid) = uid {
        command.uid(uid);
    }
    sandbox.spawn(&mut command).wait().ok();
    eventually("the idle ones are evicted", || {
        sandbox.run(&["gc", "--max-age", "1d"]).ok();
        !sandbox.stores(&idle) && !sandbox.stores(&idle_result)
    });
    assert!(mount.serves(&used));
    assert_eq!([ACTION.read(&mount), Entry::Action("idle").read(&mount)], [Some(result.hex), None]);
}

#[test]
fn setting_the_time_is_a_use_for_the_owner() {
    setting_the_time_is_a_use(None);
}

#[test]
#[ignore = "needs root, to be another user"]
fn setting_the_time_is_a_use_for_another_user() {
    setting_the_time_is_a_use(Some(65534));
}

#[test]
#[ignore = "needs root, to be two other users"]
fn users_overwrite_each_other_s_results() {
    let sandbox = Sandbox::begin();
    let mount = sandbox.mount_at("m", &["--bazel", "--allow-other"]);
    for uid in [1001, 1002] {
        let script = format!("printf {uid} > m/bazel/tmp/new; mv -f m/bazel/tmp/new \"$0\"");
        let mut command = sandbox.program("sh");
        sandbox.spawn(command.args(["-ec", &script]).arg(ACTION.path(&mount)).uid(uid)).wait().ok();
        assert_eq!(ACTION.read(&mount).unwrap(), Blob::of(uid.to_string()).hex);
    }
}
