//! What other users' build tools get through a listening mount.

use super::shared::{ALICE, Host, OWNER};
use crate::support::{Blob, Client};

#[test]
#[ignore = "needs root"]
fn another_user_reads_and_writes_only_where_users_are_trusted_and_never_a_ref() {
    let host = Host::begin();
    host.allow_others();
    let as_alice =
        |words: &str| host.shell_as(ALICE, &format!("digestfs --store ../{OWNER}/mnt {words}"));
    let unmount = |mut daemon: crate::support::Process| {
        host.shell_as(OWNER, "digestfs unmount mnt").ok();
        daemon.wait().ok();
    };
    let daemon = host.mount_as(OWNER, "--allow-other mnt");
    as_alice("token").exits(2).says("--listen");
    unmount(daemon);

    let daemon = host.mount_as(OWNER, "--allow-other --listen 127.0.0.1:0 mnt");
    let token = as_alice("token").ok().says("read-only").stdout;
    let alice = Client::of(&daemon.stderr_so_far(), token.trim());
    alice.put("/keys/a/b", "x").is(403);
    assert_eq!(alice.get("/keys/a/b"), None);
    assert!(as_alice("env ccache").ok().stdout.contains("|read-only"));
    as_alice("token --renew").exits(2).says("owner");
    unmount(daemon);

    let daemon = host.mount_as(OWNER, "--allow-other --trust-users --listen 127.0.0.1:0 mnt");
    let token = as_alice("token").ok().stdout;
    let alice = Client::of(&daemon.stderr_so_far(), token.trim());
    alice.put("/keys/a/b", "x").is(200);
    let (other, blob) =
        (host.with_store("other").with_remote(&alice, token.trim()), Blob::of("poison"));
    other.put(&blob);
    other.run(&["ref", "set", "gcc", &blob.hex]).ok();
    other.run(&["push"]).exits(2).says("403");
    as_alice("ref get gcc").exits(1);
}
