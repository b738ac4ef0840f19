//! Two users without privileges share a third one's mount.

use std::fs;

use super::shared::{ALICE, BOB, Host, OWNER};
use crate::support::{Blob, MIB, Process, Sandbox, eventually};

/// The mount shows as `mnt` in every home.
fn shared_mount(host: &Host) -> Process {
    host.allow_others();
    host.shell(&format!("for uid in {ALICE} {BOB}; do ln -s ../{OWNER}/mnt home/$uid; done")).ok();
    host.mount_as(OWNER, "--allow-other mnt")
}

#[test]
#[ignore = "needs root"]
fn both_publish_and_read_one_digest_and_neither_removes_it() {
    let host = Host::begin();
    let _daemon = shared_mount(&host);
    let blob = Blob::seeded(1, 2 * MIB);
    host.write("file", &blob.bytes);
    let object = format!("mnt/by-digest/{}", blob.hex);
    for user in [ALICE, BOB] {
        host.shell_as(user, &format!("cp ../../file {object}; cmp ../../file {object}")).ok();
        host.shell_as(user, &format!("cp /etc/passwd {object}")).exits(1).says("Bad message");
        host.shell_as(user, &format!("rm -f {object}")).exits(1).says("not permitted");
        host.shell_as(user, &format!("chmod 0 {object}; touch {object}")).ok();
    }
    host.shell_as(ALICE, &format!("cmp ../../file {object}")).ok();
    host.shell_as(OWNER, &format!("rm -f {object}")).ok();
    assert!(!host.store_of(OWNER).stores(&blob));
}

#[test]
#[ignore = "needs root"]
fn each_user_has_scratch_names_of_their_own() {
    let host = Host::begin();
    let _daemon = shared_mount(&host);
    for name in ["mnt/staging/x", "mnt/by-digest/.x"] {
        host.shell_as(ALICE, &format!("printf alice > {name}; cat {name}")).ok();
        for other in [BOB, OWNER] {
            host.shell_as(other, &format!("cat {name}")).exits(1).says("No such file");
            host.shell_as(other, &format!("rm {name}")).exits(1).says("No such file");
            assert!(
                !host.shell_as(other, "ls -A mnt/staging mnt/by-digest").ok().stdout.contains('x')
            );
        }
        host.shell(&format!("cat home/{ALICE}/{name}")).exits(1).says("No such file");
        host.shell_as(BOB, &format!("printf bob > {name}")).ok();
        assert_eq!(host.shell_as(ALICE, &format!("cat {name}")).ok().stdout, "alice");
        assert_eq!(host.shell_as(BOB, &format!("cat {name}; rm {name}")).ok().stdout, "bob");
    }
}

#[test]
#[ignore = "needs root"]
fn only_its_creator_and_the_owner_change_a_name() {
    let host = Host::begin();
    let _daemon = shared_mount(&host);
    let [a, b] = ["a", "b"].map(Blob::of).map(|blob| {
        host.store_of(OWNER).put(&blob);
        blob.hex
    });
    let by_command =
        format!("export DIGESTFS_STORE=mnt; digestfs ref set x {a}; digestfs pin x {a}");
    host.shell_as(ALICE, &by_command).ok();
    for name in ["mnt/refs/x", "mnt/pins/x"] {
        let change = format!("ln -sfn ../by-digest/{b} {name}");
        for attempt in [&change, &format!("rm -f {name}"), &format!("mv {name} {name}2")] {
            host.shell_as(BOB, attempt).exits(1);
        }
        assert_eq!(host.shell_as(BOB, &format!("cat {name}")).ok().stdout, "a");
        assert_eq!(host.shell_as(ALICE, &format!("{change}; cat {name}")).ok().stdout, "b");
    }
    for attempt in [&format!("ref set x {a}"), "ref rm x", &format!("pin x {a}"), "unpin x"] {
        host.shell_as(BOB, &format!("digestfs --store mnt {attempt}")).exits(2);
    }
    assert_eq!(host.shell_as(BOB, "cat mnt/refs/x mnt/pins/x").ok().stdout, "bb");
    host.shell_as(OWNER, "rm mnt/refs/x mnt/pins/x").ok();
}

#[test]
#[ignore = "needs root"]
fn others_do_not_reach_the_store() {
    let host = Host::begin();
    let _daemon = shared_mount(&host);
    let store = host.store_of(OWNER).store;
    host.shell_as(ALICE, &format!("ls {store:?}")).exits(2).says("Permission denied");
    host.shell_as(ALICE, &format!("digestfs --store {store:?} ls")).exits(2).says("mount point");
    for command in ["gc", "config", "config max-size 1M"] {
        let outcome = host.shell_as(ALICE, &format!("digestfs --store mnt {command}"));
        outcome.exits(2).says("as the store's owner");
    }
}

#[test]
#[ignore = "needs root"]
fn an_ordinary_user_puts_trees_takes_leases_and_sets_refs_through_the_mount() {
    let host = Host::begin();
    let _daemon = shared_mount(&host);
    let owner = host.store_of(OWNER);
    host.write("tree/bin/tool", Blob::seeded(1, 2 * MIB).bytes);
    host.shell("chmod +x tree/bin/tool; ln -s bin tree/link; mkdir tree/empty; : > tree/none").ok();
    let put = "digestfs --store mnt put --pin job --ttl 1h ../../tree";
    let tree = host.shell_as(ALICE, put).ok().stdout.split(' ').next().unwrap().to_owned();
    assert_eq!(tree, host.put_tree("tree"));
    let pin = &owner.status()["pins"][0];
    assert!(pin["uid"] == ALICE && pin["expires"].is_string(), "{pin}");

    owner.run(&["gc", "--max-size", "1K"]).ok();
    host.shell_as(ALICE, &format!("digestfs --store mnt ref set --if-absent latest {tree}")).ok();
    let get = "export DIGESTFS_STORE=mnt; digestfs get $(digestfs ref get latest) copy";
    host.shell_as(BOB, &format!("{get}; diff -r ../../tree copy; test -x copy/bin/tool")).ok();

    let wait = "sh -c 'echo held; until [ -e done ]; do sleep 0.05; done'";
    let mut holder =
        host.start_as(BOB, &format!("exec digestfs --store mnt hold {tree} -- {wait}"));
    eventually("it holds", || holder.stdout_so_far().contains("held"));
    host.shell_as(ALICE, "digestfs --store mnt unpin job").ok();
    let is_there_after_gc = || {
        owner.run(&["gc", "--max-size", "1K"]).ok();
        host.shell_as(ALICE, &format!("digestfs --store mnt has {tree}")).code == 0
    };
    let was_kept = is_there_after_gc();
    host.write(format!("home/{BOB}/done"), "");
    holder.wait().ok();
    assert!(was_kept);
    eventually("the tree goes", || !is_there_after_gc());
}

#[test]
#[ignore = "needs root"]
fn root_leaves_nothing_that_the_owner_cannot_use() {
    let host = Host::begin();
    let owner = host.store_of(OWNER);
    host.shell_as(OWNER, "mkdir -p .cache/digestfs remote").ok();
    let (blob, damaged) = (Blob::of("by root"), Blob::of("to be damaged"));
    host.write("tree/file", &blob.bytes);
    owner.put(&damaged);
    owner.damage(&damaged.hex);
    owner.run(&["verify", "--repair"]).exits(1);
    let script = format!(
        "umask 077
        digestfs config remote file://$PWD/home/{OWNER}/remote
        digestfs put --pin p --ref r tree
        digestfs gc
        digestfs mount --bazel mnt"
    );
    owner.shell(&script).ok();
    super::adopt_daemons(&owner);
    owner.shell(&format!("cp tree/file mnt/by-digest/{}; digestfs unmount mnt", blob.hex)).ok();

    assert_eq!(host.shell(&format!("find {:?} ! -uid {OWNER}", owner.store)).ok().stdout, "");
    let script = format!(
        "digestfs config remote none; digestfs unpin p; digestfs ref rm r; digestfs rm {}
        echo new | digestfs put -; digestfs events; digestfs verify",
        blob.hex
    );
    host.shell_as(OWNER, &script).ok();
}

#[test]
fn a_read_only_mount_takes_no_changes_from_commands() {
    let test = Sandbox::begin();
    let blob = Blob::of("present");
    test.put(&blob);
    let mount = test.mount(&["--read-only"]);
    let through = test.with_store(&mount.root);
    assert_eq!(through.run(&["get", &blob.hex]).ok().bytes, blob.bytes);
    through.run(&["pin", "x", &blob.hex]).exits(2).says("read-only");
    through.run_with_input(&["put", "-"], "new").exits(2).says("read-only");
    assert_eq!(fs::read_dir(mount.path("pins")).unwrap().count(), 0);
}

#[test]
#[ignore = "needs root"]
fn get_fills_another_users_empty_directory_below_a_sticky_one() {
    let host = Host::begin();
    host.shell("mkdir -m 1777 sticky; mkdir -m 777 sticky/out").ok();
    let out = host.path("sticky/out");
    let script = format!(
        "mkdir tree; echo text > tree/file; digestfs put --pin tree tree; digestfs get pins/tree {out:?}"
    );
    host.shell_as(ALICE, &script).ok();
    assert_eq!(std::fs::read(out.join("file")).unwrap(), b"text\n");
}

#[test]
#[ignore = "needs root"]
fn a_user_follows_the_events_through_reloads_and_sees_each_once() {
    let host = Host::begin();
    let _daemon = shared_mount(&host);
    let follower = host.start_as(ALICE, "exec digestfs --store mnt events --follow");
    for round in 1..=3 {
        let blob = Blob::of(round.to_string());
        host.shell_as(ALICE, &format!("printf {round} | digestfs --store mnt put -")).ok();
        eventually("it follows", || follower.stdout_so_far().contains(&blob.hex));
        assert_eq!(follower.stdout_so_far().lines().count(), round);
        host.shell_as(OWNER, "digestfs reload mnt").ok();
    }
}
