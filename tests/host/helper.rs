//! mount(8) and fstab.

use std::fs;

use super::shared::{ALICE, Host};
use super::{adopt_daemons, mounts_at};
use crate::support::{BINARY, Blob, Sandbox};

const INSTALL_HELPER: &str = "ln -s /usr/bin/digestfs /usr/sbin/mount.fuse.digestfs";

#[test]
#[ignore = "needs root"]
fn mount_finds_digestfs_with_or_without_its_helper() {
    let host = Host::begin();
    let blob = Blob::of("mounted");
    host.put(&blob);
    // mount.fuse3 finds a digestfs that was installed by Cargo.
    for installation in ["mkdir mnt", INSTALL_HELPER] {
        host.shell(installation).ok();
        host.shell("mount -t fuse.digestfs -o ro,allow_other \"$PWD/store\" mnt").ok();
        adopt_daemons(&host);
        let read = host.shell_as(ALICE, &format!("cat ../../mnt/by-digest/{}", blob.hex));
        assert_eq!(read.ok().bytes, blob.bytes);
        host.shell("touch mnt/staging/x").exits(1).says("Read-only");
        host.shell("umount mnt").ok();
    }
}

#[test]
#[ignore = "needs root"]
fn fstab_mounts_once() {
    let host = Host::begin();
    let (store, mount_point) = (host.store.display(), host.path("mnt"));
    let options = "defaults,nofail,allow_other,bazel,x-systemd.after=network.target";
    let line = format!("{store} {} fuse.digestfs {options} 0 0\n", mount_point.display());
    fs::write("/etc/fstab", line).unwrap();
    host.shell(&format!("{INSTALL_HELPER}; mkdir mnt; mount -a")).ok();
    adopt_daemons(&host);
    host.shell("mount -a; test -d mnt/bazel").ok();
    assert_eq!(mounts_at(&mount_point), 1);
}

#[test]
#[ignore = "needs root"]
fn a_user_mounts_an_fstab_line_that_allows_it() {
    let host = Host::begin();
    let (store, home) = (host.store_of(ALICE), host.path(format!("home/{ALICE}")));
    let (source, home) = (store.store.display(), home.display());
    fs::write("/etc/fstab", format!("{source} {home}/mnt fuse.digestfs noauto,user 0 0\n"))
        .unwrap();
    host.shell(INSTALL_HELPER).ok();
    host.shell_as(ALICE, "mkdir mnt; mount \"$PWD/mnt\"").ok();
    adopt_daemons(&store);
    let options = host.shell_as(ALICE, "findmnt -no OPTIONS mnt").ok().stdout;
    assert!(options.contains("nosuid,nodev,noexec"), "{options}");
    host.shell_as(ALICE, "digestfs unmount mnt").ok();
}

#[test]
fn the_helper_takes_the_arguments_of_mount() {
    let test = Sandbox::begin();
    std::os::unix::fs::symlink(BINARY, test.path("mount.fuse.digestfs")).unwrap();
    test.shell("./mount.fuse.digestfs store mnt -o rw,nonsense").exits(2).says("nonsense");
    assert_eq!(test.shell("./mount.fuse.digestfs store mnt -f -o rw").ok().stdout, "");
    assert!(!test.store.exists());
    test.shell("./mount.fuse.digestfs store mnt -n -o rw,nosuid").ok();
    adopt_daemons(&test);
    test.run(&["unmount", "mnt"]).ok();
}

#[test]
fn two_paths_without_a_command_mount_nothing() {
    let test = Sandbox::begin();
    let outcome = test.run(&["./store", "./mnt"]);
    if test.store.exists() {
        adopt_daemons(&test);
    }
    outcome.exits(2).says("unrecognized subcommand");
}

#[test]
fn the_helper_knows_the_options_that_mount_passes_on() {
    let test = Sandbox::begin();
    std::os::unix::fs::symlink(BINARY, test.path("mount.fuse.digestfs")).unwrap();
    let options = r#"'sync,dirsync,context="system_u:object_r:tmp_t:s0:c1,c2",ro'"#;
    test.shell(&format!("./mount.fuse.digestfs store mnt -f -o {options}")).ok();
    test.shell("./mount.fuse.digestfs store mnt -o remount,ro").exits(2).says("mount it again");
    test.shell("./mount.fuse.digestfs store mnt -o setuid=no-such").exits(2).says("names no user");
    assert!(!test.store.exists());
}

#[test]
#[ignore = "needs root"]
fn setuid_serves_as_that_user() {
    let host = Host::begin();
    let (store, home) = (host.store_of(ALICE), format!("$PWD/home/{ALICE}"));
    host.shell(INSTALL_HELPER).ok();
    host.shell_as(ALICE, "mkdir mnt").ok();
    let source = store.store.display();
    host.shell(&format!("mount -t fuse.digestfs -o sync,setuid=user{ALICE} {source} {home}/mnt"))
        .ok();
    let status = fs::read_to_string(format!("/proc/{}/status", adopt_daemons(&store)[0])).unwrap();
    assert!(status.contains(&format!("Uid:\t{ALICE}\t{ALICE}\t{ALICE}")), "{status}");
    host.shell_as(ALICE, "ls mnt/by-digest; digestfs unmount mnt").ok();
}

#[test]
#[ignore = "needs root and Linux 6.5"]
fn fstab_has_the_kernel_serve_a_users_tree_under_their_overlay_and_their_collector_spares_it() {
    let host = Host::begin();
    let (store, mount_point) =
        (host.store_of(ALICE).store, host.path(format!("home/{ALICE}/lower")));
    let put = "mkdir tree lower upper work merged; echo old > tree/file; digestfs put tree";
    let tree = host.shell_as(ALICE, put).ok().stdout.split(' ').next().unwrap().to_owned();
    for prefix in ["", "unshare --user --map-root-user --mount"] {
        let refused =
            host.shell_as(ALICE, &format!("{prefix} digestfs mount --tree {tree} --kernel lower"));
        refused.exits(2).says("needs root").says("works without --kernel");
    }
    let options = format!("tree={tree},kernel,owner={ALICE},noexec");
    fs::write(
        "/etc/fstab",
        format!("{} {} fuse.digestfs {options} 0 0\n", store.display(), mount_point.display()),
    )
    .unwrap();
    let overlay = "mount -t overlay -o lowerdir=lower,upperdir=upper,workdir=work overlay merged";
    host.shell(&format!("{INSTALL_HELPER}; mount -a; mount -a; cd home/{ALICE}; findmnt -no OPTIONS lower | grep nosuid,nodev,noexec; {overlay}")).ok();
    assert_eq!(host.shell(&format!("findmnt -n {mount_point:?}")).ok().stdout.lines().count(), 1);

    host.shell(&format!("umount {mount_point:?}")).ok();
    let job = "digestfs gc --max-size 1K > /dev/null; echo new >> merged/file; cat merged/file";
    assert_eq!(host.shell_as(ALICE, job).ok().stdout, "old\nnew\n");
    assert_eq!(host.shell(&format!("find {store:?} ! -uid {ALICE}")).ok().stdout, "");
    host.shell(&format!("umount home/{ALICE}/merged")).ok();
    host.shell_as(ALICE, &format!("digestfs gc --max-size 1K; digestfs has {tree}")).exits(1);
}
