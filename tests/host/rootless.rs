//! Mounting without root, and what is said when the host is not ready for it.

use rustix::process::Signal;

use super::shared::{ALICE, BOB, Host};
use super::{adopt_daemons, mounts_at};
use crate::support::Blob;

#[test]
#[ignore = "needs root"]
fn a_user_mounts_for_themselves_alone() {
    let host = Host::begin();
    let (hex, mount_point) = (Blob::of("mine").hex, host.path(format!("home/{ALICE}/mnt")));
    host.shell_as(ALICE, "digestfs mount mnt").ok();
    adopt_daemons(&host.store_of(ALICE));
    host.shell_as(ALICE, &format!("printf mine > file; cp file mnt/by-digest/{hex}")).ok();
    let has = format!("digestfs --store {mount_point:?} has {hex}");
    host.shell_as(ALICE, &has).ok();
    host.shell_as(BOB, &has).exits(2).says("--allow-other");
    host.shell_as(BOB, &format!("digestfs unmount {mount_point:?}")).exits(2).says("only root");
    host.shell_as(ALICE, "digestfs unmount mnt; digestfs verify").ok();
    assert_eq!(mounts_at(&mount_point), 0);

    let mut crashed = host.mount_as(ALICE, "mnt");
    crashed.signal(Signal::KILL);
    crashed.wait();
    let mut daemon = host.mount_as(ALICE, "mnt");
    host.shell_as(ALICE, &format!("cmp file mnt/by-digest/{hex}")).ok();
    let script = format!("exec 3< mnt/by-digest/{hex}; echo open; exec sleep 100");
    let reader = host.start_as(ALICE, &script);
    crate::support::eventually("it is open", || reader.stdout_so_far().contains("open"));
    daemon.signal(Signal::TERM);
    daemon.wait().ok();
    assert_eq!(mounts_at(&mount_point), 0);
}

#[test]
#[ignore = "needs root"]
fn each_thing_that_is_missing_is_named_with_its_cure() {
    let host = Host::begin();
    let refused = |flags: &str, cure: &str| {
        host.shell_as(ALICE, &format!("exec digestfs mount -f {flags} mnt")).exits(2).says(cure);
    };
    refused("--allow-other", "add the line `user_allow_other` to /etc/fuse.conf");
    host.shell("rm -f /usr/bin/fusermount /usr/bin/fusermount3").ok();
    refused("", "package fuse3");
    host.shell("chmod 600 layers/fuse").ok();
    refused("", "let this user open /dev/fuse");
    host.shell("mount -t tmpfs -o dev,mode=755 tmpfs /dev; mknod -m 666 /dev/null c 1 3").ok();
    refused("", "modprobe fuse");
}

#[test]
#[ignore = "needs root"]
fn a_user_reloads_their_own_mount_and_it_survives_a_crash() {
    let host = Host::begin();
    let (daemon, hex) = (host.mount_as(ALICE, "mnt"), Blob::of("one two three").hex);
    let script = format!(
        r#"exec 3> mnt/staging/x; printf 'one ' >&3
        digestfs reload mnt; printf 'two ' >&3
        worker=$(digestfs status | sed -n 's/.* worker \([0-9]*\),.*/\1/p')
        kill -9 $worker; while [ -e /proc/$worker ]; do sleep 0.01; done
        printf three >&3; mv mnt/staging/x mnt/by-digest/{hex}"#
    );
    host.shell_as(ALICE, &script).ok();
    let reload =
        format!("digestfs reload --credentials {:?}", host.path(format!("home/{ALICE}/mnt")));
    host.shell_as(BOB, &reload).exits(2).says("only root and the store's owner");
    host.shell(&reload).ok();
    assert_eq!(host.store_of(ALICE).status()["worker_crashes"], 1);
    assert_eq!(daemon.stderr_so_far().matches("reloaded").count(), 2);
}
