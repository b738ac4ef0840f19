//! Replacing a mount's worker under open files: by `reload`, and after a crash.
//!
//! `DIGESTFS_HANDOVERS=1000 cargo test handover::load -- --nocapture` is the long form.

mod builds;
mod calls;
mod crashes;
mod load;
mod open_files;
mod programs;

use crate::support::{Mount, Sandbox};

/// Each test that takes one of these runs with both.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Handover {
    Reload,
    Crash,
}

impl Handover {
    const BOTH: [Self; 2] = [Self::Reload, Self::Crash];

    #[track_caller]
    fn of(self, mount: &Mount) {
        let before = mount.worker().pid;
        match self {
            Self::Reload => drop(mount.reload().ok()),
            Self::Crash => {
                // Once this is answered, the worker has read the releases of files that were just closed.
                rustix::fs::statfs(&mount.root).unwrap();
                mount.crash();
            }
        }
        assert_ne!(mount.worker().pid, before);
    }
}

fn evict_all(sandbox: &Sandbox) {
    sandbox.run(&["gc", "--max-size", "1K"]).ok();
}

/// The keeper's descriptor of the state.
fn ledger_of(mount: &Mount) -> std::path::PathBuf {
    let descriptors = std::fs::read_dir(format!("/proc/{}/fd", mount.daemon.pid())).unwrap();
    let is_ledger = |path: &std::path::PathBuf| {
        path.read_link().is_ok_and(|target| target.to_string_lossy().starts_with("/memfd:ledger"))
    };
    descriptors.map(|entry| entry.unwrap().path()).find(is_ledger).unwrap()
}
