//! Saves and overlays of several users, through a mount.

use super::shared::{ALICE, BOB, Host, OWNER};
use crate::servers::HttpCache;
use crate::support::{Outcome, Process, Sandbox};

/// The store's owner is not root, and has a remote.
fn serve(host: &Host, server: &HttpCache, flags: &str) -> Process {
    host.allow_others();
    host.shell_as(OWNER, &format!("digestfs config remote {}", server.url())).ok();
    host.mount_as(OWNER, &format!("--allow-other {flags} mnt"))
}

fn job(host: &Host, uid: u32, script: &str) -> Outcome {
    host.shell_as(uid, &format!("export DIGESTFS_STORE=../{OWNER}/mnt; {script}"))
}

fn save(host: &Host, uid: u32, key: &str) {
    let script = format!(
        "mkdir -p work/shut; id -u > work/by; chmod 500 work/shut; digestfs save {key} work"
    );
    job(host, uid, &script).ok();
}

/// The uid that made what `uid` restores, if anything.
fn maker(host: &Host, uid: u32, arguments: &str) -> Option<u32> {
    let script = format!(
        "rm -f copy/by; digestfs restore {arguments} copy >&2 || test $? = 1; cat copy/by || true"
    );
    job(host, uid, &script).ok().stdout.trim().parse().ok()
}

fn other_host(host: &Host, server: &HttpCache) -> Sandbox {
    let other = host.with_store("other");
    other.configure("remote", &server.url());
    other
}

#[test]
#[ignore = "needs root"]
fn without_trust_a_users_saves_are_theirs_alone_and_stay_on_the_host() {
    let (host, server) = (Host::begin(), HttpCache::start());
    let _daemon = serve(&host, &server, "");
    save(&host, ALICE, "npm/1");
    job(&host, OWNER, "digestfs push --all").ok();
    assert_eq!(server.count("PUT", ""), 0);
    job(
        &host,
        ALICE,
        "cmp work/by $DIGESTFS_STORE/$(digestfs restore npm/1 x --check | cut -c-70)/work/by",
    )
    .ok();
    assert_eq!([BOB, OWNER].map(|uid| maker(&host, uid, "npm/1 --fallback npm/")), [None; 2]);
    assert_eq!(job(&host, BOB, "digestfs key ls").ok().stdout, "");
    job(&host, BOB, "digestfs key rm npm/1").exits(1);

    save(&host, OWNER, "npm/1");
    for arguments in ["npm/1", "none --fallback npm/"] {
        assert_eq!(
            [ALICE, BOB].map(|uid| maker(&host, uid, arguments)),
            [Some(ALICE), Some(OWNER)]
        );
    }
    job(&host, ALICE, "digestfs key rm npm/1").ok();
    job(&host, ALICE, "digestfs key rm npm/1").exits(2).says("--trust-users");
    assert_eq!(maker(&host, ALICE, "npm/1"), Some(OWNER));
    other_host(&host, &server).run(&["save", "far", &format!("home/{OWNER}/work")]).ok();
    assert_eq!(maker(&host, BOB, "far"), Some(OWNER));
}

#[test]
#[ignore = "needs root"]
fn with_trust_a_users_saves_are_everyones() {
    let (host, server) = (Host::begin(), HttpCache::start());
    let _daemon = serve(&host, &server, "--trust-users");
    save(&host, ALICE, "npm/1");
    assert_eq!([BOB, OWNER].map(|uid| maker(&host, uid, "npm/1")), [Some(ALICE); 2]);
    other_host(&host, &server).run(&["restore", "npm/1", "copy"]).ok();
    save(&host, BOB, "npm/1");
    assert_eq!(maker(&host, ALICE, "npm/1"), Some(BOB));
    let script = "digestfs put --preserve --pin p work; digestfs pins; digestfs why pins/p; digestfs key rm npm/1";
    assert!(job(&host, BOB, script).ok().stdout.contains(&format!("user{BOB}")));
}

#[test]
#[ignore = "needs root"]
fn a_job_can_write_in_an_overlay_on_a_tree_that_shows_as_its_own() {
    let host = Host::begin();
    host.shell("mkdir -p work/sub; echo old > work/sub/file; echo x > work/gone").ok();
    let tree = host.put_tree("work");
    let _lower = host
        .mount_at("lower", &["--tree", &tree, "--owner", &format!("user{ALICE}"), "--allow-other"]);
    let script = format!(
        "install -d -o {ALICE} upper; mkdir scratch merged
        mount -t overlay -o lowerdir=lower,upperdir=upper,workdir=scratch overlay merged"
    );
    host.shell(&script).ok();
    host.shell_as(BOB, "echo new >> ../../merged/sub/file").exits(2).says("Permission denied");
    let edit = "cd ../../merged; echo new >> sub/file; mkdir sub/more; rm gone; cat sub/file ../lower/sub/file";
    assert_eq!(host.shell_as(ALICE, edit).ok().stdout, "old\nnew\nold\n");
}

#[test]
#[ignore = "needs root and git"]
fn what_root_restores_for_a_user_is_that_users_and_git_runs_as_them() {
    let host = Host::begin();
    host.shell(
        "mkdir -p work/sub; touch work/sub/a; ln -s a work/sub/link; digestfs save key work",
    )
    .ok();
    host.shell_as(
        ALICE,
        "git init -q job; cd job; echo out > .gitignore; mkdir out; touch out/stale",
    )
    .ok();
    host.shell("mkdir spy; printf '#!/bin/sh\\nid -u >> /run/lock; exec /usr/bin/git \"$@\"' > spy/git; chmod +x spy/git; install -m 666 /dev/null /run/lock").ok();
    let restore = format!(
        "PATH=$PWD/spy:$PATH; cd home/{ALICE}/job; digestfs restore key out; digestfs restore key new/deep/out"
    );
    host.shell(&restore).ok();
    let check = format!(
        "cd job; test ! -e out/stale; find . ! -uid {ALICE} -o ! -gid {ALICE}; sort -u /run/lock"
    );
    assert_eq!(host.shell_as(ALICE, &check).ok().stdout, format!("{ALICE}\n"));

    host.shell_as(ALICE, "ln -s /var/cache job/away").ok();
    for command in ["restore", "save"] {
        host.shell(&format!("digestfs {command} key home/{ALICE}/job/away"))
            .exits(2)
            .says("not theirs");
    }
}

#[test]
#[ignore = "needs root and git"]
fn a_user_restores_over_read_only_directories_and_misses_where_sources_cannot_be_dated() {
    let host = Host::begin();
    let script = "git init -q job; cd job; echo out > .gitignore; mkdir -p out/shut/in out/blind; touch out/shut/in/a out/blind/a
        chmod -R a-w out; digestfs save key out; find out -printf '%p %m %T@\\n' | sort > ../saved
        chmod -R u+w out; mkdir -p out/shut/stale/deep; touch out/shut/stale/deep/x; echo > out/shut/in/a
        chmod -R a-w out; chmod 0 out/blind out/shut/stale/deep; digestfs restore key out
        find out -printf '%p %m %T@\\n' | sort | cmp - ../saved; chmod -R u+w out; rm -r out";
    host.shell_as(ALICE, script).ok();
    host.shell(&format!("touch -d 2010-01-01 home/{ALICE}/job/roots")).ok();
    host.shell_as(ALICE, "cd job; digestfs restore key out").exits(1).says("who owns the checkout");
    assert_eq!(host.shell_as(ALICE, "ls -A job").ok().stdout, ".git\n.gitignore\nroots\n");
}
