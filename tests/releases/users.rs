//! A user who reaches the store only through a released daemon's mount.

use std::os::unix::process::CommandExt;

use crate::old_and_new;
use crate::support::Blob;

const USER: u32 = 61001;

#[test]
#[ignore = "needs root and a released program"]
fn what_the_daemon_is_too_old_for_is_an_error_that_says_to_restart_it() {
    old_and_new(|old, new| {
        let (mount, blob) = (old.mount(&["--allow-other"]), Blob::of("present"));
        old.put(&blob);
        // The build directory may be closed to other users.
        let mut through = new.with_store(&mount.root);
        through.binary = new.path("digestfs");
        new.spawn(new.program("install").arg(&new.binary).arg(&through.binary)).wait().ok();
        let run = |arguments| new.spawn(through.command(arguments).uid(USER).gid(USER)).wait();

        let get = ["get", &blob.hex];
        assert_eq!(run(&get).ok().bytes, blob.bytes);
        let refused = run(&["status"]).exits(2).says("restart");
        let mut numbers = refused.stderr.split(|c: char| !c.is_ascii_digit());
        assert!(numbers.any(|it| it == mount.daemon.pid().to_string()), "{}", refused.stderr);
    });
}
