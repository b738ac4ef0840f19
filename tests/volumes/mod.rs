//! Saves that are mounted, in place of being copied.

mod ends;
mod jobs;
mod mounting;
mod random;
mod saving;

use crate::support::Sandbox;

/// The volumes that are mounted in the sandbox.
fn mounted(host: &Sandbox) -> usize {
    let script =
        "grep -c \" $PWD/.* overlay .*digestfs-tree::.*upperdir=\" /proc/self/mountinfo || true";
    host.shell(script).ok().stdout.trim().parse().unwrap()
}

/// The upper layers and the mount roots that the store has.
fn remains(host: &Sandbox) -> [usize; 2] {
    ["volumes", "mounts"]
        .map(|name| std::fs::read_dir(host.store.join(name)).map_or(0, Iterator::count))
}

/// Fails unless it has mounted without a warning.
#[track_caller]
fn mount(host: &Sandbox, key: &str, path: &str) {
    assert_eq!(host.run(&["restore", key, path, "--mount"]).ok().stderr, "");
    host.shell(&format!("mountpoint {path}")).ok();
}

#[track_caller]
fn save(host: &Sandbox, key: &str, path: &str) -> String {
    let saved = host.run(&["save", key, path]).ok();
    assert_eq!(saved.stderr, "");
    saved.stdout[..70].into()
}
