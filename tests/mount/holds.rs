//! What is in use is kept, and can go once it is released.

use std::fs::{self, File};
use std::process::Stdio;

use rustix::process::Signal;

use super::helpers::{READ_PATHS, SIZES, evict_all, map};
use crate::support::{Blob, MIB, Mount, Process, Sandbox, errno, eventually};

fn assert_kept(sandbox: &Sandbox, mount: &Mount, blob: &Blob) {
    let idle = Blob::of("idle");
    sandbox.put(&idle);
    evict_all(sandbox);
    sandbox.run(&["rm", &blob.hex]).exits(1).says("busy");
    assert_eq!(errno(fs::remove_file(mount.object(blob))), libc::EBUSY);
    assert!(sandbox.stores(blob) && !sandbox.stores(&idle));
}

fn assert_goes(sandbox: &Sandbox, mount: &Mount, blob: &Blob) {
    eventually("gc removes what was released", || {
        evict_all(sandbox);
        !sandbox.stores(blob)
    });
    assert!(!mount.serves(blob));
}

fn kept_while<T>(keep: impl Fn(File) -> T) {
    let sandbox = Sandbox::begin();
    for arguments in READ_PATHS {
        let mount = sandbox.mount(arguments);
        for blob in SIZES.map(|size| Blob::seeded(1, size)) {
            sandbox.put(&blob);
            let user = keep(File::open(mount.object(&blob)).unwrap());
            // Another reader's close must not end the first one's hold.
            assert!(mount.serves(&blob));
            assert_kept(&sandbox, &mount, &blob);
            drop(user);
            assert_goes(&sandbox, &mount, &blob);
        }
    }
}

#[test]
fn an_open_object_is_kept() {
    kept_while(|file| file);
}

#[test]
fn a_mapped_object_is_kept_after_its_descriptor_is_closed() {
    kept_while(|file| map(&file));
}

#[test]
fn a_running_program_is_kept() {
    let sandbox = Sandbox::begin();
    // Padded, so that it is large enough to be passed through.
    let program = Blob::of([fs::read("/bin/sh").unwrap(), vec![0; MIB]].concat());
    for arguments in READ_PATHS {
        let mount = sandbox.mount(arguments);
        sandbox.put(&program);
        let mut command = sandbox.program(mount.path("exec").join(&program.hex));
        std::os::unix::process::CommandExt::arg0(&mut command, "sh");
        let running = start_waiting(&sandbox, command.args(["-c", WAIT]));
        assert_kept(&sandbox, &mount, &program);
        drop(running);
        assert_goes(&sandbox, &mount, &program);
    }
}

/// A script that says when it runs, and then waits for its input to end.
const WAIT: &str = "echo ready; read -r line; exit 7";

fn start_waiting(sandbox: &Sandbox, command: &mut std::process::Command) -> Process {
    let process = sandbox.spawn(command.stdin(Stdio::piped()));
    eventually("the script runs", || process.stdout_so_far().contains("ready"));
    process
}

#[test]
fn hold_keeps_objects_until_its_command_ends_or_it_is_killed() {
    let sandbox = Sandbox::begin();
    let (mount, blob) = (sandbox.mount(&[]), Blob::of("held"));
    for (signal, code) in [(None, 7), (Some(Signal::TERM), 143), (Some(Signal::KILL), -9)] {
        sandbox.put(&blob);
        let mut command = sandbox.command(&["hold", &blob.hex, "--", "sh", "-c", WAIT]);
        let mut holder = start_waiting(&sandbox, &mut command);
        assert_kept(&sandbox, &mount, &blob);
        let _input = signal.map(|signal| (holder.child.stdin.take(), holder.signal(signal)));
        holder.wait().exits(code);
        assert_goes(&sandbox, &mount, &blob);
    }
}

#[test]
fn hold_leaves_ignored_signals_ignored() {
    let (sandbox, blob) = (Sandbox::begin(), Blob::of("held"));
    sandbox.put(&blob);
    let script = format!("nohup digestfs hold {} -- sh -c 'kill -HUP $$ $PPID; exit 7'", blob.hex);
    sandbox.shell(&script).exits(7);
}

#[test]
fn hold_runs_nothing_unless_it_holds_everything() {
    let (sandbox, [present, absent]) = (Sandbox::begin(), ["present", "absent"].map(Blob::of));
    sandbox.put(&present);
    sandbox
        .run(&["hold", &present.hex, &absent.hex, "--", "touch", "ran"])
        .exits(1)
        .says(&absent.hex);
    assert!(!sandbox.path("ran").exists());
    sandbox.run(&["hold", &present.hex, "--", "./nothing"]).exits(2).says("./nothing");
    sandbox.run(&["hold", &present.hex]).exits(2);
}

#[test]
fn an_open_that_meets_a_removal_is_a_miss() {
    let sandbox = Sandbox::begin();
    let ((steered, failpoints), blob) = (sandbox.steered(), Blob::of("going"));
    let mount = steered.mount(&[]);
    sandbox.put(&blob);
    let pause = failpoints.pause("open");
    std::thread::scope(|scope| {
        let reader = scope.spawn(|| mount.serves(&blob));
        pause.wait_until_reached();
        sandbox.run(&["rm", &blob.hex]).ok();
        pause.resume();
        assert!(!reader.join().unwrap());
    });
}

#[test]
fn descriptors_grow_only_with_the_distinct_objects_that_are_open() {
    let sandbox = Sandbox::begin();
    sandbox.configure("sync", "false");
    // What background threads have open at any one moment.
    const SLACK: usize = 12;
    for arguments in READ_PATHS {
        let mount = sandbox.mount(arguments);
        let blobs: Vec<_> = (0..40).map(|n| Blob::seeded(n, SIZES[n as usize % 2])).collect();
        mount.publish(&blobs[0]).unwrap();
        let idle = mount.open_descriptors() + SLACK;
        for (n, blob) in blobs.iter().enumerate() {
            mount.publish(blob).unwrap();
            assert!(mount.serves(blob));
            fs::write(mount.path(format!("staging/{n}")), "closed").unwrap();
            fs::write(mount.object(blob), "wrong").unwrap();
        }
        eventually("closed files cost no descriptors", || mount.open_descriptors() <= idle);
        let open = |blob| File::open(mount.object(blob)).unwrap();
        let readers: Vec<_> = blobs[..4].iter().cycle().take(400).map(open).collect();
        assert!(mount.open_descriptors() <= idle + 4);
        drop(readers);
    }
}
