//! Several users on one mount.

use std::os::unix::process::CommandExt;

use super::helpers::names;
use crate::support::{Blob, Mount, Process, Sandbox};

/// Starts `script` in the mount, as `uid`.
fn start_as(sandbox: &Sandbox, mount: &Mount, uid: u32, script: &str) -> Process {
    let script = format!("cd {:?}; {script}", mount.root);
    sandbox.spawn(sandbox.program("sh").args(["-ec", &script]).uid(uid).gid(uid))
}

#[test]
#[ignore = "needs root"]
fn others_can_publish_and_read_but_not_remove() {
    let sandbox = Sandbox::begin();
    let (mount, Blob { hex, .. }) = (sandbox.mount(&["--allow-other"]), Blob::of("shared"));
    let source = sandbox.write("source", "shared");
    for uid in [4001, 4002] {
        let script = format!(
            "f=by-digest/{hex}; cp {source:?} $f; chmod 600 $f; chown 0 $f; touch $f; cat $f"
        );
        assert_eq!(start_as(&sandbox, &mount, uid, &script).wait().ok().stdout, "shared");
        let mut remover = start_as(&sandbox, &mount, uid, &format!("rm -f by-digest/{hex}"));
        remover.wait().exits(1).says("not permitted");
    }
    let private = sandbox.mount(&[]);
    start_as(&sandbox, &private, 4001, "ls by-digest").wait().exits_within(1..=2);
}

#[test]
#[ignore = "needs root"]
fn each_user_has_scratch_names_of_their_own() {
    let sandbox = Sandbox::begin();
    sandbox.configure("sync", "false");
    let mount = sandbox.mount(&["--allow-other"]);
    let racers = [0, 4001, 4002].map(|uid| {
        let script = format!(
            "for n in $(seq 300); do
                 echo {uid} $n > staging/same; read -r line < staging/same; [ \"$line\" = \"{uid} $n\" ]
             done
             mv staging/same staging/{uid}; ls staging"
        );
        (uid, start_as(&sandbox, &mount, uid, &script))
    });
    for (uid, mut racer) in racers {
        assert_eq!(racer.wait().ok().stdout, format!("{uid}\n"));
    }
    assert_eq!(names(mount.path("staging")), ["0"]);
    assert!(!mount.path("staging/4001").exists());
}
