//! One command that holds very many objects.

use std::process::Stdio;

use super::common::*;
use crate::support::*;

#[test]
fn many_holds_take_few_locks_and_one_line_and_outlast_a_worker() {
    for is_mounted in [false, true] {
        let sandbox = Sandbox::begin();
        sandbox.configure("sync", "false");
        let blobs = blobs(0..1000, 16);
        put_aged(&sandbox, &blobs);
        let mount = is_mounted.then(|| sandbox.mount(&[]));
        let door = mount.as_ref().map_or(sandbox.clone(), |mount| sandbox.with_store(&mount.root));
        let mut command = door.command(&["hold"]);
        command.args(blobs.iter().map(|blob| &blob.hex)).args(["--", "sh", "-c", "echo held; cat"]);
        let mut holder = sandbox.spawn(command.stdin(Stdio::piped()));
        eventually("the holds begin", || holder.stdout_so_far().contains("held"));

        let holders = sandbox.status()["holders"].take();
        assert_eq!(holders.as_array().unwrap().len(), 1, "{holders}");
        assert_eq!(
            (&holders[0]["count"], &holders[0]["pid"]),
            (&1000.into(), &holder.pid().into())
        );
        assert_eq!(figure(&sandbox, "held_bytes"), 1000 * 4 * KIB);
        let locks = "for inode in $(stat -c %i store/run/locks.*); do grep \":$inode \" /proc/locks || :; done";
        assert!(sandbox.shell(locks).ok().stdout.lines().count() < 500);

        if let Some(mount) = &mount {
            mount.reload().ok();
            mount.crash();
        }
        sandbox.run(&["gc", "--max-size", "0"]).exits_within(0..=1);
        sandbox.run(&["rm", &blobs[999].hex]).exits(1).says("held");
        assert_eq!(figure(&sandbox, "objects"), 1000);
        drop(holder.child.stdin.take());
        holder.wait().ok();
        eventually("the holds end", || {
            sandbox.run(&["gc", "--max-size", "0"]);
            figure(&sandbox, "objects") == 0
        });
    }
}
