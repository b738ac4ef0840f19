//! The one migration, from `v2/busy`: a store of format 2 with every kind of name, all still waiting for upload.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

use super::frozen::copy_of;
use crate::support::{Blob, Sandbox};

fn format(sandbox: &Sandbox) -> String {
    fs::read_to_string(sandbox.store.join("format")).unwrap()
}

/// Every file of the store that must last, with its bytes.
fn contents(sandbox: &Sandbox) -> String {
    let script = "cd $DIGESTFS_STORE; find . -type f ! -path './run/*' ! -path './staging/*' ! -name '.format.*' \
        -print0 | sort -z | xargs -0 sha256sum";
    sandbox.shell(script).ok().stdout
}

/// What any host that reaches the names must find.
fn assert_shared_names(host: &Sandbox) {
    let script = "digestfs get refs/nightly; digestfs get 'refs/tools é/bin/run'; digestfs get refs/relayed
        cd $(mktemp -d -p .); digestfs restore npm/main/1 out >&2; cat out/file
        cd $(mktemp -d -p ..); digestfs restore none out --fallback npm/ --allow-miss >&2; cat out/file";
    assert_eq!(host.shell(script).ok().stdout, "nightly\nrun\nrelayed\nfirst\nsecond\n");
    let server = host.serve(&[]);
    server.ask("GET", "/keys/ccache/ab/cdef").is(200).says("compiled");
    server.ask("GET", &format!("/ac/{}", Blob::of("action").hex)).is(200);
}

#[test]
fn every_kind_of_name_comes_through_and_goes_up() {
    let sandbox = copy_of("v2/busy");
    sandbox.run(&["verify"]).ok().says("migrated the store");
    assert_eq!((&*format(&sandbox), &*sandbox.run(&["status"]).ok().stderr), ("3\n", ""));
    assert_eq!(sandbox.token(&["--read-only"]), "1".repeat(64));
    assert_eq!(sandbox.run(&["get", "pins/kept"]).ok().stdout, "kept\n");
    let refs = sandbox.run(&["ref", "ls", "--json"]).ok().json();
    assert_eq!((&refs[0]["name"], &refs[1]["name"]), (&"nightly".into(), &"tools é".into()));

    fs::create_dir(sandbox.path("remote")).unwrap();
    let (remote, other) =
        (format!("file://{}", sandbox.path("remote").display()), sandbox.with_store("other"));
    sandbox.configure("remote", &remote);
    sandbox.run(&["push"]).ok();
    other.configure("remote", &remote);
    assert_shared_names(&other);
    other.run(&["restore", "private", "private"]).exits(1);
    sandbox.configure("remote", "none");
    assert_shared_names(&sandbox);
}

#[test]
#[ignore = "needs root, to act as another user"]
fn a_private_save_stays_its_users() {
    let sandbox = copy_of("v2/busy");
    sandbox.configure("remote", "none");
    let mount = sandbox.mount(&["--allow-other"]);
    sandbox.shell("chmod 755 .; cp $(command -v digestfs) .; mkdir -m 777 work").ok();
    let restore = |uid: u32| {
        let user = format!("setpriv --reuid {uid} --regid {uid} --clear-groups");
        sandbox.shell(&format!(
            "cd work; {user} ../digestfs --store {:?} restore private out; cat out/file",
            mount.path("")
        ))
    };
    restore(1001).exits(1);
    assert!(restore(1000).ok().stdout.ends_with("private\n"));
}

#[test]
#[ignore = "needs root, and erofs"]
fn a_tree_that_the_kernel_serves_stays_held() {
    let sandbox = Sandbox::begin();
    sandbox.write("tree/file", "served");
    let tree = sandbox.put_tree("tree");
    sandbox.run(&["mount", "--kernel", "--tree", &tree, "mnt"]).ok();
    // Such a mount has no process, and its files are those of format 2.
    fs::write(sandbox.store.join("format"), "2\n").unwrap();
    sandbox.run(&["gc", "--max-size", "1"]).ok().says("migrated");
    assert_eq!(fs::read_to_string(sandbox.path("mnt/file")).unwrap(), "served");
    sandbox.run(&["unmount", "mnt"]).ok();
}

/// With the fault at each disk operation of the migration in turn, the next command leaves what an undisturbed one does.
fn survives(errno: i32, mode: &str) {
    let original = copy_of("v2/busy");
    let (sandbox, failpoints) = original.with_store("copy").steered();
    let attempt = |fault: &dyn Fn()| {
        original.shell("rm -rf copy; cp -a store copy").ok();
        fault();
        let outcome = sandbox.run(&["config", "sync"]);
        failpoints.heal_disk();
        assert!(
            matches!(outcome.code, 0 | 2 | -9) && !outcome.stderr.contains("panicked"),
            "{}",
            outcome.stderr
        );
        let log = failpoints.disk_log();
        sandbox.run(&["config", "sync"]).ok();
        (log, contents(&sandbox))
    };
    let (log, expected) = attempt(&|| failpoints.watch_disk());
    let last = log.iter().rposition(|line| line.contains("/migration")).unwrap();
    let is_absent_shard = |line: &str| {
        let path = line.split('"').nth(1).unwrap();
        path.contains("/keys/") && !fs::exists(path.replace("/copy/", "/store/")).unwrap()
    };
    let points = Vec::from_iter((0..=last).filter(|&index| !is_absent_shard(&log[index])));
    assert!(points.len() > 60, "{log:?}");
    for index in points {
        let (_, found) = attempt(&|| failpoints.fail_disk(index + 1, errno, mode));
        assert_eq!(found, expected, "after a fault at {}", log[index]);
    }
}

#[test]
fn a_migration_that_is_killed_at_any_step_is_finished_by_the_next_command() {
    survives(0, "kill");
}

#[test]
fn a_migration_that_fills_the_disk_at_any_step_is_finished_by_the_next_command() {
    survives(libc::ENOSPC, "forever");
}

/// Does what a process of format 2 does while it has the store open, in the first slot.
fn open_as_format_2(sandbox: &Sandbox) -> File {
    let state = File::create(sandbox.write("store/run/state", "")).unwrap();
    state.write_all_at(&u64::from(std::process::id()).to_ne_bytes(), 8 * (36 + 5 * 516)).unwrap();
    let slots = File::create(sandbox.store.join("run/locks.12")).unwrap();
    let lock =
        libc::flock { l_type: libc::F_WRLCK as _, l_whence: 0, l_start: 0, l_len: 1, l_pid: 0 };
    // SAFETY: the call only reads the lock, which outlives it.
    assert_eq!(unsafe { libc::fcntl(slots.as_raw_fd(), libc::F_OFD_SETLK, &lock) }, 0);
    slots
}

#[test]
fn nothing_changes_while_an_older_process_has_the_store_open() {
    let sandbox = copy_of("v2/busy");
    let (older, before) = (open_as_format_2(&sandbox), contents(&sandbox));
    let process = format!("process {}", std::process::id());
    for command in [&["status"][..], &["gc"], &["mount", "mnt"], &["put", "store/format"]] {
        sandbox.run(command).exits(2).says(&process);
    }
    sandbox.run(&["restore", "npm/main/1", "out"]).exits(1).says(&process);
    sandbox
        .run(&["cached", "k-", "out", "--key-env", "HOME", "--", "mkdir", "out"])
        .ok()
        .says(&process);
    assert!(sandbox.path("out").is_dir());
    assert_eq!(contents(&sandbox), before);
    drop(older);
    sandbox.run(&["status"]).ok().says("migrated");
}

#[test]
fn a_damaged_record_is_named_and_kept_in_quarantine() {
    let sandbox = copy_of("v2/busy");
    sandbox.write("store/refs/nightly", "{");
    sandbox.run(&["config", "sync"]).ok().says("\"nightly\"");
    assert_eq!(sandbox.shell("cat store/quarantine/*").ok().stdout, "{");
}
