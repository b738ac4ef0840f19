//! A writer, a `put` or the daemon dies midway.

use std::fs::{self, File};
use std::io::Write;
use std::process::Stdio;

use super::helpers::listed;
use super::races::copy_at_once;
use crate::support::{Blob, KIB, MIB, Mount, Process, Sandbox, close, eventually};

/// Starts `command`, and feeds it the first half of `blob`.
fn feed_half(sandbox: &Sandbox, command: &mut std::process::Command, blob: &Blob) -> Process {
    let before = written(sandbox);
    let mut writer = sandbox.spawn(command.stdin(Stdio::piped()));
    writer.child.stdin.as_mut().unwrap().write_all(&blob.bytes[..blob.bytes.len() / 2]).unwrap();
    eventually("its bytes are staged", || written(sandbox) > before);
    writer
}

fn finish(mut writer: Process, blob: &Blob) {
    writer.child.stdin.take().unwrap().write_all(&blob.bytes[blob.bytes.len() / 2..]).unwrap();
    writer.wait().ok();
}

/// How many staged files have bytes in them.
fn written(sandbox: &Sandbox) -> usize {
    let has_bytes = |path: &_| fs::metadata(path).is_ok_and(|meta| meta.len() > 64 * KIB as u64);
    sandbox.staged_files().into_iter().filter(has_bytes).count()
}

fn fifteen_producers_follow(sandbox: &Sandbox, mount: &Mount, blob: &Blob) {
    assert!(!mount.serves(blob) && !listed(sandbox).contains(&blob.hex));
    sandbox.run(&["verify"]).ok();
    copy_at_once(sandbox, &[mount], &vec![blob.clone(); 15]);
    assert!(mount.serves(blob));
}

#[test]
fn a_killed_writer_leaves_nothing() {
    let sandbox = Sandbox::begin();
    let (mount, [dead, live]) = (sandbox.mount(&[]), [1, 2].map(|n| Blob::seeded(n, MIB)));
    let write = |blob| feed_half(&sandbox, sandbox.program("tee").arg(mount.object(blob)), blob);
    let (victim, survivor) = (write(&dead), write(&live));
    drop(victim);
    eventually("its file is discarded", || written(&sandbox) == 1);
    fifteen_producers_follow(&sandbox, &mount, &dead);
    finish(survivor, &live);
    assert!(mount.serves(&live));
}

#[test]
fn gc_sweeps_after_a_killed_put_and_spares_a_live_one() {
    let sandbox = Sandbox::begin();
    sandbox.configure("sync", "true");
    let [dead, live] = [1, 2].map(|n| Blob::seeded(n, 4 * MIB));
    let put = |blob| feed_half(&sandbox, &mut sandbox.command(&["put", "-"]), blob);
    let (victim, survivor) = (put(&dead), put(&live));
    drop(victim);
    sandbox.run(&["verify"]).ok();
    sandbox.run(&["gc", "--dry-run"]).ok();
    assert_eq!(written(&sandbox), 2);
    sandbox.run(&["gc"]).ok();
    assert_eq!(written(&sandbox), 1);
    fifteen_producers_follow(&sandbox, &sandbox.mount(&[]), &dead);
    finish(survivor, &live);
    assert!(sandbox.stores(&live));
}

#[test]
fn the_next_mount_replaces_a_killed_daemon_and_sweeps_after_it() {
    let sandbox = Sandbox::begin();
    let [dead, live, held] = [1, 2, 3].map(|n| Blob::seeded(n, MIB));
    let (mut victim, sibling) = (sandbox.mount(&[]), sandbox.mount(&[]));
    victim.publish(&held).unwrap();
    let survivor = feed_half(&sandbox, sandbox.program("tee").arg(sibling.object(&live)), &live);
    let reader = File::open(victim.object(&held)).unwrap();
    let mut writer = File::create(victim.object(&dead)).unwrap();
    writer.write_all(&dead.bytes[..MIB / 2]).unwrap();
    victim.kill();
    assert!(writer.write_all(&dead.bytes[MIB / 2..]).is_err() && close(writer).is_err());
    drop(reader);

    let next = sandbox.mount_at(&victim.root, &[]);
    eventually("only the live writer's file is left", || written(&sandbox) == 1);
    fs::remove_file(next.object(&held)).unwrap();
    fifteen_producers_follow(&sandbox, &next, &dead);
    finish(survivor, &live);
    assert!(next.serves(&live));
}

#[test]
fn a_daemon_killed_inside_close_reports_no_success() {
    let sandbox = Sandbox::begin();
    let ((steered, failpoints), blob) = (sandbox.steered(), Blob::seeded(1, KIB));
    let (mut mount, pause) = (steered.mount(&[]), failpoints.pause("publish-prepared"));
    let source = sandbox.write("source", &blob.bytes);
    let mut writer = sandbox.spawn(sandbox.program("cp").arg(source).arg(mount.object(&blob)));
    pause.wait_until_reached();
    mount.kill();
    writer.wait().exits(1);
    fifteen_producers_follow(&sandbox, &sandbox.mount_at(&mount.root, &[]), &blob);
}
