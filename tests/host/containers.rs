//! A mount, bound into other mount and pid namespaces.

use super::shared::{ALICE, Host};
use crate::support::{Blob, MIB};

#[test]
#[ignore = "needs root"]
fn a_container_reads_and_publishes() {
    let host = Host::begin();
    let mount = host.mount_at("mnt", &["--allow-other"]);
    let [old, new, renamed, put] = [1, 2, 3, 4].map(|seed| Blob::seeded(seed, 2 * MIB));
    mount.publish(&old).unwrap();
    for (name, blob) in [("old", &old), ("new", &new), ("renamed", &renamed), ("put", &put)] {
        host.write(name, &blob.bytes);
    }
    let job = format!(
        "test $$ = 1
        cmp old inside/by-digest/{old}
        cp old inside/by-digest/{old}
        cp new inside/by-digest/{new}
        cp renamed inside/staging/x; mv inside/staging/x inside/by-digest/{renamed}
        digestfs --store inside put --pin lease --ttl 1h put",
        old = old.hex,
        new = new.hex,
        renamed = renamed.hex,
    );
    host.write("job", job);
    let setup = format!(
        "mkdir inside; mount --bind mnt inside; umount mnt; mount -t tmpfs tmpfs store
        exec setpriv --reuid {ALICE} --regid {ALICE} --clear-groups sh -e job"
    );
    let mut unshare = host.program("unshare");
    unshare.args(["--mount", "--pid", "--kill-child", "--mount-proc", "sh", "-ec", &setup]);
    host.spawn(&mut unshare).wait().ok();
    assert!([old, new, renamed, put].iter().all(|blob| mount.serves(blob)));
    mount.unmount();
}

#[test]
#[ignore = "needs root"]
fn a_container_that_binds_the_parent_directory_follows_a_restart() {
    let host = Host::begin();
    host.shell("mkdir run inside; mount -t tmpfs tmpfs run; mount --make-shared run").ok();
    let (mut first, blob) = (host.mount_at("run/mnt", &[]), Blob::of("still here"));
    first.publish(&blob).unwrap();
    let script = format!(
        "mount --rbind run inside; echo bound
        until [ -e restarted ]; do sleep 0.05; done
        cat inside/mnt/by-digest/{}",
        blob.hex
    );
    let mut unshare = host.program("unshare");
    let mut container =
        host.spawn(unshare.args(["--mount", "--propagation", "slave", "sh", "-ec", &script]));
    crate::support::eventually("it is bound", || container.stdout_so_far().contains("bound"));
    first.kill();
    let _second = host.mount_at("run/mnt", &[]);
    host.write("restarted", "");
    assert_eq!(container.wait().ok().stdout, "bound\nstill here");
}

#[test]
#[ignore = "needs root"]
fn a_container_that_binds_the_mount_itself_works_on_through_a_crash_and_a_reload() {
    let host = Host::begin();
    let (mount, [old, new]) = (host.mount_at("mnt", &[]), ["old", "one two"].map(Blob::of));
    mount.publish(&old).unwrap();
    let script = format!(
        "mkdir inside; mount --bind mnt inside; umount mnt; cd inside/by-digest
        exec 3< {old} 4> ../staging/x; printf 'one ' >&4; echo bound
        while [ ! -e ../../go ]; do :; done
        printf two >&4; mv ../staging/x {new}; cat - {new} <&3",
        old = old.hex,
        new = new.hex
    );
    let mut unshare = host.program("unshare");
    unshare.args(["--mount", "--pid", "--kill-child", "--mount-proc", "sh", "-ec", &script]);
    let mut container = host.spawn(&mut unshare);
    crate::support::eventually("it is bound", || container.stdout_so_far().contains("bound"));
    mount.crash();
    mount.reload().ok();
    host.run(&["rm", &old.hex]).exits(1);
    host.write("go", "");
    assert_eq!(container.wait().ok().stdout, "bound\noldone two");
}
