//! The units in systemd/.

use std::fs;
use std::os::unix::process::CommandExt;
use std::time::Duration;

use rustix::process::Signal;

use super::shared::{ALICE, BOB, Host};
use super::unit::{Service, Unit};
use super::{mounts_at, project_file};
use crate::servers::HttpCache;
use crate::support::{BINARY, Blob, Client, Sandbox, eventually};

const MOUNT: &str = "/run/digestfs/mnt";

fn install(host: &Host) {
    let source = project_file("systemd");
    let script = format!(
        "cd {source:?}
        systemd-sysusers \"$PWD/sysusers.conf\"
        install -D -m 644 -t /usr/lib/systemd/system system/*
        install -D -m 644 -t /usr/lib/systemd/user user/*
        install -D -m 600 -t /etc/digestfs options credentials"
    );
    host.shell(&script).ok();
}

fn system_command(host: &Host, name: &str) -> std::process::Command {
    Unit::read(&format!("system/{name}.service"), &[]).system_command(host)
}

#[test]
#[ignore = "needs root and systemd"]
fn systemd_finds_no_fault_in_the_units() {
    let host = Host::begin();
    install(&host);
    host.shell("digestfs generate /usr/local/made; cp /usr/local/made/man/* /usr/share/man/man1")
        .ok();
    for scope in ["system", "user"] {
        let script = format!(
            "XDG_RUNTIME_DIR=$PWD systemd-analyze verify --{scope} --recursive-errors=no \
             /usr/lib/systemd/{scope}/digestfs*"
        );
        assert_eq!(host.shell(&script).ok().stderr, "");
    }
}

#[test]
fn no_service_that_mounts_gets_a_mount_namespace() {
    let hiding = "Private Protect ReadOnly ReadWrite Inaccessible Bind Temporary Dynamic Root Mount \
                  Proc ExecPaths NoExecPaths LogNamespace";
    for name in ["systemd/system/digestfs.service", "systemd/user/digestfs.service"] {
        for line in fs::read_to_string(project_file(name)).unwrap().lines() {
            assert!(!hiding.split(' ').any(|start| line.starts_with(start)), "{name}: {line}");
        }
    }
}

#[test]
#[ignore = "needs root and systemd"]
fn the_system_service_serves_every_user_and_comes_back_after_a_crash() {
    let host = Host::begin();
    install(&host);
    let (remote, blob) = (HttpCache::start(), Blob::of("shared"));
    host.write("/etc/digestfs/credentials", "DIGESTFS_TOKEN=sesame\n");
    host.write("/etc/digestfs/options", "DIGESTFS_MOUNT_OPTIONS=--bazel\n");
    host.write("file", &blob.bytes);
    let mut service = Service::start(&host, system_command(&host, "digestfs"));
    host.with_store(MOUNT).configure("remote", &remote.url());
    let object = format!("{MOUNT}/by-digest/{}", blob.hex);
    host.shell_as(ALICE, &format!("cp ../../file {object}; test -d {MOUNT}/bazel")).ok();
    eventually("the token is used", || {
        host.with_store(MOUNT).run_with_input(&["put", "-"], fastrand::u64(..).to_string()).ok();
        remote.requests().iter().any(|sent| sent.header("authorization") == Some("Bearer sesame"))
    });
    host.shell_as(ALICE, &format!("cat /proc/{}/environ", service.process.pid())).exits(1);
    host.shell_as(ALICE, "ls /var/cache/digestfs").exits(2).says("Permission denied");

    service.process.signal(Signal::KILL);
    service.process.wait();
    let service = Service::start(&host, system_command(&host, "digestfs"));
    host.shell_as(BOB, &format!("cmp ../../file {object}")).ok();
    service.stop();
    assert_eq!(mounts_at(MOUNT), 0);
}

#[test]
#[ignore = "needs root and systemd"]
fn the_timers_services_trim_and_repair() {
    let host = Host::begin();
    install(&host);
    Service::start(&host, system_command(&host, "digestfs")).stop();
    let store = host.with_store("/var/cache/digestfs");
    let (damaged, old) = (Blob::of("damaged"), Blob::of("old"));
    store.put(&damaged);
    store.damage(&damaged.hex);
    let success =
        Unit::read("system/digestfs-verify.service", &[]).values("SuccessExitStatus")[0].parse();
    host.spawn(&mut system_command(&host, "digestfs-verify")).wait().exits(success.unwrap());
    assert!(!store.stores(&damaged));

    store.put(&old);
    store.configure("max-age", "1d");
    host.shell(&format!("touch -d '3 days ago' {:?}", store.object_file(&old.hex))).ok();
    host.spawn(&mut system_command(&host, "digestfs-gc")).wait().ok();
    assert!(!store.stores(&old));
}

#[test]
#[ignore = "needs root"]
fn the_user_service_mounts_without_privileges() {
    let host = Host::begin();
    let home = host.path(format!("home/{ALICE}"));
    let home = home.to_str().unwrap();
    let unit = Unit::read("user/digestfs.service", &[("%t", home), ("%E", home)]);
    let service = Service::start(&host, unit.command(host.program_as(ALICE, "env")));
    let blob = Blob::of("mine");
    host.shell_as(ALICE, &format!("printf mine > file; cp file digestfs/by-digest/{}", blob.hex))
        .ok();
    service.stop();
    assert!(host.store_of(ALICE).stores(&blob));
    assert_eq!(mounts_at(format!("{home}/digestfs")), 0);
}

#[test]
#[ignore = "needs root and systemd"]
fn both_units_of_the_server_serve_without_fuse_or_privileges() {
    let host = Host::begin();
    install(&host);
    let options = "DIGESTFS_SERVE_OPTIONS=--no-auth --listen 127.0.0.1:0\n";
    let home = host.path(format!("home/{ALICE}"));
    for file in [home.join("digestfs/options"), "/etc/digestfs/options".into()] {
        host.write(file, options);
    }
    host.shell("chmod 000 /dev/fuse").ok();
    let user = Unit::read("user/digestfs-serve.service", &[("%E", home.to_str().unwrap())]);
    for command in
        [system_command(&host, "digestfs-serve"), user.command(host.program_as(ALICE, "env"))]
    {
        let service = Service::start(&host, command);
        Client::of(&service.process.stderr_so_far(), "").put("/keys/a/b", "x").is(200);
        service.stop();
    }
}

#[test]
#[ignore = "needs root, systemd and user-mode-linux"]
fn under_a_running_systemd_both_units_start_reload_crash_and_stop() {
    let sandbox = Sandbox::begin_with_deadline(Duration::from_secs(400));
    let (units, scripts) = (project_file("systemd"), project_file("tests/host/booted"));
    sandbox.shell(&format!("cp -r {units:?} {scripts:?} .; strip -o digestfs {BINARY:?}")).ok();
    let (shared, init) = (sandbox.path(""), sandbox.path("booted/init"));
    // Its own process group, since it signals all of that when it halts.
    let mut machine = sandbox.program("linux.uml");
    machine.process_group(0).args([
        "mem=512M",
        "rootfstype=hostfs",
        "ro",
        "con=null",
        "con0=null,fd:1",
    ]);
    machine.args([format!("init={}", init.display()), format!("SHARED={}", shared.display())]);
    let console = sandbox.spawn(&mut machine).wait().stdout;
    let [transcript, journal] = ["transcript", "journal"]
        .map(|name| fs::read_to_string(shared.join(name)).unwrap_or_default());
    assert!(transcript.ends_with("all went well\n"), "{console}\n{journal}\n{transcript}");
}
