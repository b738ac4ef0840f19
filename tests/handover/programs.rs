//! Which program takes over, with which credentials, and what happens if it cannot.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::{FileExt, MetadataExt};

use rustix::process::Signal;

use crate::servers::HttpCache;
use crate::support::{BINARY, Blob, Mount, Relative, Sandbox, close, eventually};

/// A mount that was started from the symlink `installed`.
fn mount_installed(sandbox: &Sandbox) -> Mount {
    install(sandbox, BINARY);
    let mut installed = sandbox.clone();
    installed.binary = sandbox.path("installed");
    installed.mount(&[])
}

fn install(sandbox: &Sandbox, program: &str) {
    sandbox.shell(&format!("ln -sfn {program:?} installed")).ok();
}

fn reload(sandbox: &Sandbox, mount: &Mount) -> crate::support::Outcome {
    sandbox.run(&["reload", mount.root.to_str().unwrap()])
}

fn program_of(mount: &Mount) -> u64 {
    fs::metadata(mount.worker().proc("exe")).unwrap().ino()
}

#[test]
fn a_reload_takes_what_is_installed_now_and_a_crash_what_has_served() {
    let sandbox = Sandbox::begin();
    let mount = mount_installed(&sandbox);
    let first = program_of(&mount);
    sandbox.shell(&format!("cp {BINARY:?} second")).ok();
    let second = fs::metadata(sandbox.path("second")).unwrap().ino();
    install(&sandbox, "second");
    mount.crash();
    assert_eq!(program_of(&mount), first);
    reload(&sandbox, &mount).ok();
    assert_eq!(program_of(&mount), second);
    sandbox.shell("rm second installed").ok();
    mount.crash();
    assert_eq!(program_of(&mount), second);
    assert_eq!(fs::read(mount.worker().proc("comm")).unwrap(), b"digestfs\n");
}

#[test]
fn a_program_that_cannot_start_leaves_the_worker_alone() {
    let sandbox = Sandbox::begin();
    let mount = mount_installed(&sandbox);
    let worker = mount.worker().pid;
    sandbox.shell(&format!("head -c 100000 {BINARY:?} > cut; chmod +x cut; touch plain")).ok();
    for (program, cause) in [
        ("absent", "No such file"),
        ("plain", "Permission denied"),
        ("cut", "has ended"),
        ("/bin/false", "exit status: 1"),
    ] {
        install(&sandbox, program);
        reload(&sandbox, &mount).exits(2).says("installed").says(cause);
    }
    install(&sandbox, BINARY);
    let settings = sandbox.write(sandbox.store.join("config.toml"), "nonsense = 1");
    reload(&sandbox, &mount).exits(2).says("nonsense");
    fs::remove_file(settings).unwrap();
    assert_eq!((mount.worker().pid, &sandbox.status()["worker_crashes"]), (worker, &0.into()));
    sandbox.run(&["reload", "store"]).exits(2).says("not mounted");
}

#[test]
fn an_incomplete_state_is_refused_before_anything_stops() {
    let sandbox = Sandbox::begin();
    let mount = sandbox.mount(&[]);
    let (ledger, worker) =
        (File::options().write(true).open(super::ledger_of(&mount)).unwrap(), mount.worker().pid);
    ledger.write_all_at(&[1], 16).unwrap();
    mount.reload().exits(2).says("incomplete");
    assert_eq!(mount.worker().pid, worker);
    ledger.write_all_at(&[0], 16).unwrap();
    mount.reload().ok();
}

#[test]
fn the_old_program_comes_back_if_the_new_one_dies_while_it_takes_over() {
    let test = Sandbox::begin();
    let (sandbox, failpoints) = test.steered();
    let mount = mount_installed(&sandbox);
    let first = program_of(&mount);
    sandbox.shell(&format!("cp {BINARY:?} second")).ok();
    install(&sandbox, "second");
    for point in ["taking-over", "taken-over"] {
        let blob = Blob::of(point);
        let (pause, mut reload) = (failpoints.pause(point), mount.start_reload());
        pause.wait_until_reached();
        let mut writer = sandbox.spawn(
            sandbox.program("cp").arg(sandbox.write("file", point)).arg(mount.object(&blob)),
        );
        Relative::children_of(mount.daemon.pid())[0].signal(Signal::KILL);
        reload.wait().exits(2).says("signal: 9");
        writer.wait().ok();
        assert!(mount.serves(&blob) && program_of(&mount) == first);
    }
}

#[test]
fn credentials_are_replaced_only_on_request_and_nothing_else_is_taken() {
    let (sandbox, remote) = (Sandbox::begin(), HttpCache::start());
    sandbox.configure("remote", &remote.url());
    let mount = sandbox
        .with_variable("DIGESTFS_TOKEN", "old-secret")
        .with_variable("AWS_REGION", "kept")
        .mount(&[]);
    let token_in_use = || {
        let blob = Blob::of(fastrand::u64(..).to_string());
        assert!(!mount.serves(&blob));
        let sent =
            remote.requests().into_iter().rfind(|sent| sent.target.contains(&blob.hex)).unwrap();
        sent.header("authorization").map(str::to_owned)
    };
    let root = mount.root.to_str().unwrap();
    let caller =
        sandbox.with_variable("DIGESTFS_TOKEN", "new-secret").with_variable("AWS_REGION", "other");
    caller.run(&["reload", root]).ok();
    assert_eq!(token_in_use().unwrap(), "Bearer old-secret");
    caller
        .with_variable("http_proxy", "http://127.0.0.1:1")
        .run(&["reload", "--credentials", root])
        .ok();
    assert_eq!(token_in_use().unwrap(), "Bearer new-secret");
    let environment = fs::read_to_string(mount.worker().proc("environ")).unwrap();
    assert!(environment.contains("AWS_REGION=kept") && !environment.contains("proxy"));
    mount.reload().ok();
    mount.crash();
    assert_eq!(token_in_use().unwrap(), "Bearer new-secret");
    sandbox.run(&["reload", "--credentials", root]).ok();
    assert_eq!(token_in_use(), None);
    assert!(!mount.log().contains("secret"));
}

#[test]
fn a_daemon_in_the_background_reloads_and_logs_to_the_store() {
    let sandbox = Sandbox::begin();
    install(&sandbox, BINARY);
    sandbox.shell("./installed --store store mount mnt").ok();
    let id_of = |role: &str| sandbox.status()["mounts"][0][role].as_u64().unwrap() as u32;
    sandbox.adopt(id_of("pid"));
    assert!(sandbox.run(&["reload", "mnt"]).ok().stderr.is_empty());
    Relative::of(id_of("worker")).unwrap().signal(Signal::ABORT);
    let log = || fs::read_to_string(sandbox.store.join("run/log")).unwrap();
    eventually("the crash is logged", || log().contains("SIGABRT"));
    sandbox
        .shell(&format!(
            "! cp /etc/passwd mnt/by-digest/{}; digestfs unmount mnt",
            Blob::of("x").hex
        ))
        .ok();
    assert!(
        log().contains(&format!("reloaded {:?}", sandbox.path("installed")))
            && log().contains("rejected"),
        "{}",
        log()
    );
}

#[test]
#[ignore = "needs DIGESTFS_OTHER_BUILD, the path of another build of this source"]
fn two_different_builds_take_over_from_each_other() {
    let other = std::env::var("DIGESTFS_OTHER_BUILD").expect("DIGESTFS_OTHER_BUILD is not set");
    assert!(fs::read(&other).unwrap() != fs::read(BINARY).unwrap());
    let sandbox = Sandbox::begin();
    let (mount, blob) = (mount_installed(&sandbox), Blob::of("one two three"));
    sandbox.write("tree/sub/file", "member");
    let member = mount.path(sandbox.put_tree("tree")).join("sub/file");
    let (open, mut draft) =
        (File::open(&member).unwrap(), File::create(mount.object(&blob)).unwrap());
    for (program, word) in [(&*other, "one "), (BINARY, "two "), (&other, "three")] {
        install(&sandbox, program);
        reload(&sandbox, &mount).ok();
        assert_eq!(program_of(&mount), fs::metadata(program).unwrap().ino());
        super::evict_all(&sandbox);
        draft.write_all(word.as_bytes()).unwrap();
        // The kernel then looks the name up again, and the new build must know it.
        std::thread::sleep(std::time::Duration::from_secs(1));
        assert_eq!(fs::metadata(&member).unwrap().ino(), open.metadata().unwrap().ino());
    }
    close(draft).unwrap();
    assert!(mount.serves(&blob) && fs::read(member).unwrap() == b"member");
}

/// The kernel gives a new mount the lowest device number that is free.
#[test]
fn a_keeper_whose_mount_has_ended_takes_no_reload_for_the_next() {
    let sandbox = Sandbox::begin();
    let lingering = [(); 4].map(|()| {
        let mount = sandbox.mount(&[]);
        mount.worker().signal(Signal::STOP);
        sandbox.shell(&format!("fusermount3 -uz {:?}", mount.root)).ok();
        mount
    });
    let mount = sandbox.mount(&[]);
    super::Handover::Reload.of(&mount);
    assert!(lingering.iter().all(|mount| !mount.log().contains("cannot hand")));
}
