//! What one job does costs the others nothing.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::thread;

use rustix::process::{Pid, Resource, Rlimit, Signal, getrlimit, prlimit, setrlimit};

use super::helpers::{names, plant};
use crate::support::{Blob, KIB, MIB, Mount, Process, Sandbox, close, errno, eventually};

fn threads(mount: &Mount) -> usize {
    fs::read_dir(mount.worker().proc("task")).unwrap().count()
}

/// How many of this test's threads wait for an answer from a mount.
pub fn waiting_threads() -> usize {
    let own = fs::read("/proc/thread-self/comm").ok();
    let tasks = fs::read_dir("/proc/self/task").unwrap().flatten();
    let tasks = tasks.filter(|task| fs::read(task.path().join("comm")).ok() == own);
    let places = tasks.flat_map(|task| fs::read_to_string(task.path().join("wchan")));
    places.filter(|place| place.contains("request_wait") || place.contains("fuse")).count()
}

fn allow_many_descriptors() {
    let most = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most }).unwrap();
}

/// Starts a job that makes a sparse scratch file, which has to be read back to be hashed.
fn start_sparse(sandbox: &Sandbox, mount: &Mount, name: &str) -> Process {
    sandbox.spawn(sandbox.program("truncate").args(["-s", "20M"]).arg(mount.path(name)))
}

#[test]
fn those_who_wait_for_one_check_take_no_thread() {
    let test = Sandbox::begin();
    let (sandbox, failpoints) = test.steered();
    let [crowded, other, new] = [1, 2, 3].map(|seed| Blob::seeded(seed, MIB));
    [&crowded, &other].into_iter().for_each(|blob| test.put(blob));
    let mount = sandbox.mount(&[]);
    assert!(mount.object(&crowded).exists());
    let (before, checking) = (threads(&mount), failpoints.pause("copy-checked"));
    thread::scope(|scope| {
        (0..300).for_each(|_| drop(scope.spawn(|| File::open(mount.object(&crowded)).unwrap())));
        checking.wait_until_reached();
        eventually("all of them wait", || waiting_threads() >= 300);
        assert!(threads(&mount) < before + 10, "{} threads", threads(&mount));
        assert!(mount.serves(&other));
        mount.publish(&new).unwrap();
        checking.resume();
    });
}

#[test]
fn a_scratch_file_is_removed_or_replaced_while_its_close_is_hashing() {
    let test = Sandbox::begin();
    let (sandbox, failpoints) = test.steered();
    let mount = sandbox.mount(&[]);
    for script in ["rm large", "echo small > small; mv small large; rm large"] {
        let hashing = failpoints.pause("staged-rehash");
        let mut job = start_sparse(&sandbox, &mount, "staging/large");
        hashing.wait_until_reached();
        sandbox.shell(&format!("cd {:?}; {script}", mount.path("staging"))).ok();
        assert!(names(mount.path("staging")).is_empty());
        hashing.resume();
        job.wait().ok();
        eventually("its bytes are gone", || test.staged_files().is_empty());
    }
}

#[test]
fn a_rename_that_has_to_hash_keeps_no_directory_locked() {
    let test = Sandbox::begin();
    let (sandbox, failpoints) = test.steered();
    let (mount, zeros) = (sandbox.mount(&[]), Blob::of(vec![0; 20 * MIB]));
    start_sparse(&sandbox, &mount, "staging/large").wait().ok();
    let patch = File::options().write(true).open(mount.path("staging/large")).unwrap();
    patch.write_all_at(&[0], 0).unwrap();
    close(patch).unwrap();

    let hashing = failpoints.pause("staged-rehash");
    let paths = [mount.path("staging/large"), mount.object(&zeros)];
    let mut mover = sandbox.spawn(sandbox.program("mv").args(paths));
    hashing.wait_until_reached();
    fs::write(mount.path("staging/other"), "other").unwrap();
    mount.publish(&Blob::of("other")).unwrap();
    hashing.resume();
    mover.wait().ok();
    assert!(mount.serves(&zeros));
}

#[test]
fn a_job_that_is_killed_does_not_wait_for_its_verdict() {
    let test = Sandbox::begin();
    let (sandbox, failpoints) = test.steered();
    let mount = sandbox.mount(&[]);
    let hashing = failpoints.pause("staged-rehash");
    let mut closing = start_sparse(&sandbox, &mount, "staging/large");
    hashing.wait_until_reached();
    closing.signal(Signal::KILL);
    eventually("the job that was closing ends", || !closing.is_running());
    hashing.resume();

    // Here the close is that of the exit, for which the kernel sends no interrupt.
    let path = mount.path("staging/open");
    let script = format!("exec 3> {path:?}; echo opened; exec sleep 100");
    let mut writing = sandbox.spawn(sandbox.program("sh").args(["-c", &script]));
    eventually("the job has its file", || writing.stdout_so_far().contains("opened"));
    let other = File::options().write(true).open(&path).unwrap();
    other.set_len(20 * MIB as u64).unwrap();
    let hashing = failpoints.pause("staged-rehash");
    writing.signal(Signal::TERM);
    hashing.wait_until_reached();
    eventually("the job that was writing ends", || !writing.is_running());
    hashing.resume();
}

#[test]
fn a_scratch_file_that_is_patched_over_and_over_is_not_hashed_each_time() {
    let sandbox = Sandbox::begin();
    sandbox.configure("sync", "false");
    let (mount, blob) = (sandbox.mount(&[]), Blob::seeded(1, 64 * 64 * KIB));
    let bytes_read = || {
        let counts = fs::read_to_string(mount.worker().proc("io")).unwrap();
        counts.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap()
    };
    let (scratch, before) = (mount.path("staging/x"), bytes_read());
    for (index, piece) in blob.bytes.chunks(64 * KIB).enumerate().rev() {
        let file = File::options().write(true).create(true).truncate(false).open(&scratch).unwrap();
        file.write_all_at(piece, (index * 64 * KIB) as u64).unwrap();
        close(file).unwrap();
    }
    fs::rename(scratch, mount.object(&blob)).unwrap();
    let times = (bytes_read() - before) / blob.bytes.len();
    assert!(times <= 7, "the daemon read the file {times} times");
    assert!(mount.serves(&blob));
}

#[test]
fn each_user_has_a_limit_of_open_staged_files_and_of_scratch_files() {
    let sandbox = Sandbox::begin();
    sandbox.configure("sync", "false");
    allow_many_descriptors();
    let mount = sandbox.mount(&[]);
    let create = |number: usize| File::create(mount.path(format!("staging/{number}")));
    let mut open = Vec::from_iter((0..1024).map(|number| create(number).unwrap()));
    assert_eq!(errno(create(1024)), libc::EMFILE);
    assert_eq!(errno(File::create(mount.object(&Blob::of("x")))), libc::EMFILE);
    let stored = Blob::of("stored");
    plant(&sandbox, &stored.hex, &stored.bytes);
    let both_ways = File::options().read(true).write(true).open(mount.object(&stored));
    assert_eq!(errno(both_ways), libc::EMFILE);
    open.clear();
    sandbox.remove_once_closed(&stored);
    eventually("the closes have arrived", || create(1024).is_ok());
    for number in 1025..10_000 {
        eventually("an earlier close has arrived", || create(number).is_ok());
    }
    eventually("the limit is reached", || errno(create(10_000)) == libc::EDQUOT);
    fs::rename(mount.path("staging/0"), mount.path("staging/renamed")).unwrap();
    fs::remove_file(mount.path("staging/1")).unwrap();
    create(10_000).unwrap();
}

#[test]
#[ignore = "needs root"]
fn a_user_at_their_limit_leaves_a_daemon_with_few_descriptors_to_the_others() {
    let sandbox = Sandbox::begin();
    sandbox.configure("sync", "false");
    allow_many_descriptors();
    let root = sandbox.path("mount");
    let mut daemon = sandbox.command(&["mount", "-f", "--allow-other", "mount"]);
    let few = Rlimit { current: Some(256), maximum: Some(256) };
    // SAFETY: the closure makes one system call, and allocates nothing.
    unsafe { daemon.pre_exec(move || Ok(prlimit(None::<Pid>, Resource::Nofile, few).map(drop)?)) };
    let daemon = sandbox.spawn(&mut daemon);
    eventually("the mount serves", || daemon.stderr_so_far().contains("serving"));

    let large = Vec::from_iter((0..300).map(|seed| Blob::seeded(seed, 256 * KIB)));
    large.iter().for_each(|blob| plant(&sandbox, &blob.hex, &blob.bytes));
    let read = |blob: &Blob| File::open(root.join("by-digest").join(&blob.hex)).unwrap();
    let write = |number| {
        let file = File::create(root.join(format!("staging/{number}"))).unwrap();
        file.write_all_at(b"some", 0).unwrap();
        file
    };
    let open = Vec::from_iter(large.iter().map(read).chain((0..1024).map(write)));
    let script = format!("printf new | tee mount/by-digest/{}", Blob::of("new").hex);
    sandbox.spawn(sandbox.program("sh").args(["-ec", &script]).uid(4001)).wait().ok();
    let mut start = [0; 16];
    open[299].read_exact_at(&mut start, 0).unwrap();
    assert_eq!(start, large[299].bytes[..16]);
}

#[test]
fn a_rename_whose_caller_was_killed_leaves_the_next_file_of_that_name_alone() {
    let test = Sandbox::begin();
    let (sandbox, failpoints) = test.steered();
    let (mount, blob) = (sandbox.mount(&[]), Blob::of("first"));
    let scratch = mount.path("staging/x");
    fs::write(&scratch, &blob.bytes).unwrap();
    let publishing = failpoints.pause("publish-prepared");
    let mut mover = sandbox.spawn(sandbox.program("mv").args([&scratch, &mount.object(&blob)]));
    publishing.wait_until_reached();
    mover.signal(Signal::KILL);
    mover.wait();
    fs::remove_file(&scratch).unwrap();
    fs::write(&scratch, "second").unwrap();
    publishing.resume();
    eventually("the rename has let go", || test.run(&["rm", &blob.hex]).code == 0);
    assert_eq!(fs::read(&scratch).unwrap(), b"second");
}
