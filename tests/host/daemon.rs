//! Starting, stopping and logging.

use std::fs::{self, File};
use std::io::Write;

use rustix::process::Signal;

use super::{adopt_daemons, mounts_at};
use crate::support::{Blob, MIB, Sandbox, errno, eventually};

#[test]
fn a_background_mount_serves_on_return_and_logs_where_status_says() {
    let test = Sandbox::begin();
    // The substitution returns only if the daemon has let go of the caller's pipes.
    test.shell("said=$(digestfs --store store mount new/mnt 2>&1 7>&1); test -z \"$said\"").ok();
    adopt_daemons(&test);
    let blob = Blob::of("right");
    test.write("wrong", "wrong");
    test.shell(&format!("cp wrong new/mnt/by-digest/{}", blob.hex)).exits(1);

    let log = test.status()["mounts"][0]["log"].as_str().unwrap().to_owned();
    assert!(test.run(&["status"]).ok().stdout.contains(&log));
    eventually("the rejection is logged", || fs::read_to_string(&log).unwrap().contains(&blob.hex));
    test.run(&["unmount", "new/mnt/"]).ok();
    assert!(fs::read_to_string(&log).unwrap().contains("left"));
    assert_eq!(test.status()["mounts"], serde_json::json!([]));
}

#[test]
fn a_signal_with_files_open_ends_the_daemon_and_leaves_a_clean_store() {
    let test = Sandbox::begin();
    for signal in [Signal::TERM, Signal::INT] {
        let mut mount = test.mount(&[]);
        let (read, partial) = (Blob::seeded(1, MIB), Blob::seeded(2, MIB));
        mount.publish(&read).unwrap();
        let _reader = File::open(mount.object(&read)).unwrap();
        let mut writer = File::create(mount.object(&partial)).unwrap();
        writer.write_all(&partial.bytes[..MIB / 2]).unwrap();
        let mut scratch = File::create(mount.path("staging/open")).unwrap();
        scratch.write_all(b"scratch").unwrap();
        fs::write(mount.path("staging/closed"), "scratch").unwrap();

        mount.daemon.signal(signal);
        mount.daemon.wait().ok();
        assert_eq!(mounts_at(&mount.root), 0);
        assert_eq!(test.staged_files(), [] as [std::path::PathBuf; 0]);
        assert!(crate::support::close(writer).is_err(), "a lost write was reported as a success");
        assert!(test.stores(&read) && !test.stores(&partial));
        let status = test.status();
        assert_eq!((&status["staged_bytes"], &status["held_bytes"]), (&0.into(), &0.into()));
        test.run(&["verify"]).ok();
    }
}

#[test]
fn sigterm_does_not_wait_for_a_request_that_is_stuck() {
    let test = Sandbox::begin();
    let (steered, failpoints) = test.steered();
    let mut mount = steered.mount_at("mnt", &[]);
    let pause = failpoints.pause("flush");
    test.write("file", "bytes");
    let script = format!("exec cp file mnt/by-digest/{}", Blob::of("bytes").hex);
    let mut writer = test.spawn(test.program("sh").args(["-c", &script]));
    pause.wait_until_reached();
    mount.daemon.signal(Signal::TERM);
    mount.daemon.wait().ok();
    writer.wait().exits(1);
    test.run(&["verify"]).ok();
}

#[test]
fn a_panic_fails_its_own_request_only() {
    let test = Sandbox::begin();
    let (steered, failpoints) = test.steered();
    let (mount, blob) = (steered.mount(&[]), Blob::of("survives"));
    mount.publish(&blob).unwrap();
    // More often than there are threads.
    for _ in 0..20 {
        failpoints.panic_at("open");
        assert_eq!(errno(File::open(mount.object(&blob))), libc::EIO);
        assert!(mount.serves(&blob));
    }
    assert!(mount.log().contains("panicked"));
    mount.unmount();
}

#[test]
fn a_dead_mount_is_replaced_or_unmounted() {
    let test = Sandbox::begin();
    let blob = Blob::of("kept");
    let mut first = test.mount_at("mnt", &[]);
    first.publish(&blob).unwrap();
    first.kill();
    test.with_store("mnt").run(&["has", &blob.hex]).exits(2).says("mount it again");
    let mut second = test.mount_at("mnt", &[]);
    assert!(second.serves(&blob));
    assert_eq!(mounts_at(&second.root), 1);
    second.kill();
    test.run(&["unmount", "mnt"]).ok();
    assert_eq!(mounts_at(&second.root), 0);
}

#[test]
fn of_two_mounts_that_race_for_a_mount_point_one_is_refused() {
    let test = Sandbox::begin();
    let (steered, failpoints) = test.steered();
    let pause = failpoints.pause("mount-point-checked");
    let mut late = steered.start(&["mount", "-f", "mnt"]);
    pause.wait_until_reached();
    let mount = test.mount_at("mnt", &[]);
    pause.resume();
    eventually("it decides", || !late.is_running() || late.stderr_so_far().contains("serving"));
    assert_eq!(mounts_at(&mount.root), 1);
    late.wait().exits(2).says("already mounted");
    mount.unmount();
}

#[test]
fn a_daemon_that_stops_leaves_its_successor_mounted() {
    let test = Sandbox::begin();
    let mut old = test.mount_at("mnt", &[]);
    let _keeps_it_alive = File::open(old.path("by-digest")).unwrap();
    test.shell("fusermount3 -uz mnt").ok();
    let new = test.mount_at("mnt", &[]);
    old.daemon.signal(Signal::TERM);
    old.daemon.wait().ok();
    assert_eq!(mounts_at(&new.root), 1);
    new.unmount();
}

#[test]
fn a_notify_socket_that_is_gone_does_not_stop_the_mount() {
    let test = Sandbox::begin();
    let mount = test.with_variable("NOTIFY_SOCKET", test.path("gone").display()).mount(&[]);
    mount.publish(&Blob::of("served")).unwrap();
    mount.unmount();
}

#[test]
fn mistakes_are_refused_with_their_cure() {
    let test = Sandbox::begin();
    test.write("file", "");
    test.run(&["mount", "file"]).exits(2).says("not a directory");
    test.run(&["mount", "store/mnt"]).exits(2).says("separate directories");
    test.run(&["unmount", "."]).exits(2).says("not mounted");
    assert!(!test.store.exists());

    let mount = test.mount_at("a b,c", &[]);
    test.run(&["mount", "a b,c"]).exits(2).says("already mounted");
    let open = File::open(mount.path("by-digest")).unwrap();
    test.run(&["unmount", "a b,c"]).exits(1).says("busy");
    drop(open);
    mount.unmount();
}

#[test]
fn readiness_reaches_an_abstract_socket() {
    use std::os::linux::net::SocketAddrExt;
    use std::os::unix::net::{SocketAddr, UnixDatagram};
    let test = Sandbox::begin();
    let name = test.path("notify").display().to_string();
    let socket = UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(&name).unwrap()).unwrap();
    socket.set_read_timeout(Some(std::time::Duration::from_secs(10))).unwrap();
    let _mount = test.with_variable("NOTIFY_SOCKET", format!("@{name}")).mount(&[]);
    let mut message = [0; 64];
    let length = socket.recv(&mut message).unwrap();
    assert_eq!(&message[..length], b"READY=1\n");
}

#[test]
#[ignore = "needs root"]
fn inherited_descriptors_are_closed_without_close_range() {
    use std::os::unix::process::CommandExt;
    let test = Sandbox::begin();
    let mut command = test.program("sh");
    command.args(["-ec", "exec 9> lock; flock 9; digestfs mount mnt"]);
    let as_before_linux_5_9 = || {
        let step = |code: u32, jf, k| libc::sock_filter { code: code as u16, jt: 0, jf, k };
        let mut steps = [
            step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
            step(libc::BPF_JMP | libc::BPF_JEQ, 1, libc::SYS_close_range as u32),
            step(libc::BPF_RET, 0, libc::SECCOMP_RET_ERRNO | libc::ENOSYS as u32),
            step(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
        ];
        let filter = libc::sock_fprog { len: 4, filter: steps.as_mut_ptr() };
        // SAFETY: the filter outlives the call.
        match unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &filter) } {
            0 => Ok(()),
            _ => Err(std::io::Error::last_os_error()),
        }
    };
    // SAFETY: the closure makes one system call, and allocates nothing.
    test.spawn(unsafe { command.pre_exec(as_before_linux_5_9) }).wait().ok();
    super::adopt_daemons(&test);
    test.shell("flock -n lock true").ok();
}

#[test]
fn the_tests_pass_where_interrupts_are_ignored() {
    let test = Sandbox::begin();
    if std::env::var_os("DIGESTFS_TEST_IS_NESTED").is_some() {
        test.shell("kill -INT $$").exits(-libc::SIGINT);
        return;
    }
    let nested =
        test.with_variable("DIGESTFS_TEST_IS_NESTED", std::env::current_exe().unwrap().display());
    let script = r#""$DIGESTFS_TEST_IS_NESTED" where_interrupts_are_ignored & wait $!"#;
    assert!(nested.shell(script).ok().stdout.contains("1 passed"));
}
