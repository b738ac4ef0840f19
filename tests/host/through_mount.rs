//! Reports, fetches and pushes by users who reach the store only through a mount.

use super::shared::{ALICE, BOB, Host, OWNER};
use crate::servers::{Fault, HttpCache};
use crate::support::{Blob, KIB, Outcome, Process, Sandbox, eventually};

const ROOT: u32 = 0;

/// A store of [`OWNER`] with a remote, and its mount, which admits everyone.
struct Shared {
    daemon: Process,
    server: HttpCache,
    store: Sandbox,
    host: Host,
}

impl Shared {
    fn begin() -> Self {
        Self::begin_after("")
    }

    /// The owner runs `script` before there is a remote or a mount.
    fn begin_after(script: &str) -> Self {
        Self::mounted(script, "")
    }

    /// Its users see every digest.
    fn trusting_after(script: &str) -> Self {
        Self::mounted(script, "--trust-users")
    }

    fn mounted(script: &str, flags: &str) -> Self {
        // The server first: a thread that was started in the namespace would keep this one there.
        let (server, host) = (HttpCache::start(), Host::begin());
        host.allow_others();
        host.shell_as(OWNER, &format!("{script}\ndigestfs config remote {}", server.url())).ok();
        let daemon = host.mount_as(OWNER, &format!("--allow-other {flags} mnt"));
        Self { daemon, server, store: host.store_of(OWNER), host }
    }

    fn restart(&mut self) {
        self.host.shell_as(OWNER, "digestfs unmount mnt").ok();
        self.daemon.wait().ok();
        self.daemon = self.host.mount_as(OWNER, "--allow-other mnt");
    }

    fn start(&self, uid: u32, arguments: &str) -> Process {
        let mount = self.host.path(format!("home/{OWNER}/mnt"));
        let script = format!("exec digestfs --store {mount:?} {arguments}");
        match uid {
            ROOT => self.host.spawn(self.host.program("sh").args(["-ec", &script])),
            _ => self.host.start_as(uid, &script),
        }
    }

    /// Runs a command through the mount.
    fn run(&self, uid: u32, arguments: &str) -> Outcome {
        self.start(uid, arguments).wait()
    }

    fn run_directly(&self, arguments: &str) -> Outcome {
        self.host.shell_as(OWNER, &format!("digestfs {arguments}"))
    }

    fn put(&self, uid: u32, blob: &Blob) {
        self.run(uid, &format!("put {:?}", self.host.write(&blob.hex, &blob.bytes))).ok();
    }

    /// As [`Self::put`], without the command.
    fn copy_in(&self, uid: u32, blob: &Blob) {
        let file = self.host.write(&blob.hex, &blob.bytes);
        self.host.shell_as(uid, &format!("cp {file:?} ../{OWNER}/mnt/by-digest/")).ok();
    }

    fn offer(&self, blob: &Blob) {
        self.server.insert(&format!("/cas/{}", blob.hex), blob.bytes.clone());
    }

    fn is_uploaded(&self, blob: &Blob) -> bool {
        self.server.entry(&format!("/cas/{}", blob.hex)).is_some_and(|bytes| bytes == blob.bytes)
    }

    fn await_lost_uploads(&self, count: usize) {
        eventually("the uploads are given up", || {
            self.store.events_of("upload-failed").len() == count
                && self.store.status()["upload_queue"] == 0
        });
    }

    #[track_caller]
    fn assert_one_push_fails(&self, uid: u32) {
        self.run(uid, "push").exits(2).says("lost 1 upload");
        self.run(uid, "push").ok();
    }

    /// Checks that a user gets through the mount what the owner gets directly, and gives that.
    #[track_caller]
    fn assert_same(&self, arguments: &str) -> Outcome {
        let (direct, through) = (self.run_directly(arguments), self.run(ALICE, arguments));
        let through = through.exits(direct.code);
        assert_eq!(steady(&through.stdout), steady(&direct.stdout), "{arguments}");
        assert_eq!(sorted(&through.stderr), sorted(&direct.stderr), "{arguments}");
        through
    }
}

/// Leaves out the disk's free space, which other programs change.
fn steady(output: &str) -> String {
    match output.split_once("\"free_bytes\":") {
        Some((before, after)) => [before, after.split_once(',').unwrap().1].concat(),
        None => output.split_inclusive('\n').filter(|line| !line.starts_with("disk ")).collect(),
    }
}

fn sorted(text: &str) -> Vec<&str> {
    let mut lines = Vec::from_iter(text.lines());
    lines.sort();
    lines
}

#[test]
#[ignore = "needs root"]
fn reports_are_the_same_as_on_the_store() {
    let shared = Shared::trusting_after("echo text | digestfs put --pin 'a \"pin\"' --ttl 1h -");
    for command in ["status", "ls", "events"] {
        for flag in ["", "--json"] {
            let outcome = shared.assert_same(&format!("{command} {flag}")).ok();
            assert!(outcome.stdout.contains(&Blob::of("text\n").hex), "{}", outcome.stdout);
        }
    }
}

#[test]
#[ignore = "needs root"]
fn long_reports_arrive_whole() {
    let shared = Shared::trusting_after(
        "digestfs config sync false
        mkdir files; for n in $(seq 1000); do echo $n > files/$n; done
        digestfs put files/*",
    );
    // The mount would write the uses of any other object later, between two listings.
    let target = format!("../by-digest/{}", Blob::of("").hex);
    let pins = format!("for n in $(seq -f %0250g 250); do ln -s {target} mnt/pins/$n; done");
    shared.host.shell_as(OWNER, &pins).ok();
    for command in ["status", "ls", "events"] {
        for flag in ["", "--json"] {
            let outcome = shared.assert_same(&format!("{command} {flag}")).ok();
            assert!(outcome.stdout.len() > 64 * KIB, "{command}: {} bytes", outcome.stdout.len());
        }
    }
    for flag in ["", "--json"] {
        let all = shared.run_directly(&format!("events {flag}")).ok().stdout;
        let follower = shared.start(ALICE, &format!("events --follow {flag}"));
        eventually("the follower has them all", || follower.stdout_so_far() == all);
    }
}

#[test]
#[ignore = "needs root"]
fn a_follower_gets_each_event_once_as_it_happens() {
    let shared = Shared::trusting_after("");
    let mut followers =
        ["", "--json"].map(|flag| (flag, shared.start(ALICE, &format!("events --follow {flag}"))));
    for blob in ["first", "second"].map(Blob::of) {
        shared.put(BOB, &blob);
        shared.store.run(&["push"]).ok();
        for (flag, follower) in &mut followers {
            let all = shared.run_directly(&format!("events {flag}")).ok().stdout;
            assert_eq!(all.matches(&blob.hex).count(), 2, "{all}");
            eventually("the follower has them all", || {
                assert!(follower.is_running(), "{}", follower.stderr_so_far());
                follower.stdout_so_far() == all
            });
        }
    }
}

#[test]
#[ignore = "needs root"]
fn fetch_brings_objects_and_trees_and_names_what_is_missing() {
    let shared = Shared::begin();
    let (far, member) = (Blob::of("far"), Blob::of("member"));
    shared.offer(&far);
    let elsewhere = shared.host.with_store("elsewhere");
    elsewhere.configure("remote", &shared.server.url());
    shared.host.write("tree/sub/member", &member.bytes);
    let tree = elsewhere.put_tree("tree");
    elsewhere.run(&["push"]).ok();

    let absent = Vec::from_iter((0..300).map(|seed| Blob::seeded(seed, 8).hex)).join(" ");
    for flag in ["", "--json"] {
        let fetch = format!("fetch {flag} {} {tree}", far.hex);
        shared.run(ALICE, &fetch).ok();
        assert!(shared.store.stores(&far) && shared.store.stores(&member));
        shared.assert_same(&fetch).ok();
        let missing = shared.assert_same(&format!("{fetch} {absent}")).exits(1);
        assert_eq!(missing.stderr.lines().count(), 300);
        eventually("they are evicted", || {
            shared.store.run(&["gc", "--max-size", "0"]).ok();
            !shared.store.stores(&far) && !shared.store.stores(&member)
        });
    }
    shared.server.fail("", "", Fault::Status(403));
    shared.run(ALICE, &format!("fetch {}", far.hex)).exits(2).says("403");
}

#[test]
#[ignore = "needs root"]
fn the_owners_commands_are_refused_with_the_cure() {
    let (shared, blob) = (Shared::begin(), Blob::of("kept"));
    shared.put(ALICE, &blob);
    let remove = format!("rm {}", blob.hex);
    for command in ["gc --max-size 0", &remove, "config", "config max-size 1M"] {
        shared.run(ALICE, command).exits(2).says("as the store's owner");
    }
    for command in ["verify", "verify --repair"] {
        shared.run(ALICE, command).exits(8).says("as the store's owner");
    }
    assert!(shared.store.stores(&blob) && shared.store.status()["max_size"].is_null());
}

#[test]
#[ignore = "needs root"]
fn push_returns_once_the_users_uploads_have_arrived() {
    let shared = Shared::begin();
    for flag in ["", "--json"] {
        let blob = Blob::of(format!("pushed {flag}"));
        let gate = shared.server.hold("PUT", &blob.hex);
        shared.put(ALICE, &blob);
        let mut push = shared.start(ALICE, &format!("push {flag}"));
        gate.await_arrivals(1);
        shared.run(BOB, "push").ok();
        assert!(push.is_running(), "{}", push.stderr_so_far());
        gate.open();
        let pushed = push.wait().ok();
        assert!(shared.is_uploaded(&blob));
        let direct = shared.run_directly(&format!("push {flag}")).ok();
        assert_eq!((pushed.stdout, pushed.stderr), (direct.stdout, direct.stderr));
    }
}

#[test]
#[ignore = "needs root"]
fn a_refused_upload_fails_one_push_of_its_user_and_one_of_root() {
    for restarts in [false, true] {
        let mut shared = Shared::begin();
        for (publish, lost) in [Shared::put, Shared::copy_in].into_iter().zip(1..) {
            let refused = Blob::seeded(lost as u64, KIB);
            shared.server.fail("PUT", &refused.hex, Fault::Status(413));
            publish(&shared, ALICE, &refused);
            publish(&shared, BOB, &Blob::seeded(10 + lost as u64, KIB));
            shared.await_lost_uploads(lost);
            if restarts {
                shared.restart();
            }
            assert_eq!(shared.run(BOB, "push").ok().stderr, "");
            shared.assert_one_push_fails(ALICE);
            shared.assert_one_push_fails(ROOT);
        }
    }
}

#[test]
#[ignore = "needs root"]
fn an_evicted_upload_fails_one_push_of_its_user_and_one_of_root() {
    for restarts in [false, true] {
        let (mut shared, blob) = (Shared::begin(), Blob::of("evicted"));
        // A lack of rights keeps it in the queue.
        shared.server.fail("PUT", &blob.hex, Fault::Status(403));
        shared.put(ALICE, &blob);
        shared.store.let_uploads_be_evicted();
        eventually("it is evicted", || {
            shared.store.run(&["gc", "--max-size", "0"]).ok();
            !shared.store.stores(&blob)
        });
        shared.await_lost_uploads(1);
        if restarts {
            shared.restart();
        }
        assert_eq!(shared.run(BOB, "push").ok().stderr, "");
        shared.assert_one_push_fails(ALICE);
        shared.assert_one_push_fails(ROOT);
    }
}

#[test]
#[ignore = "needs root"]
fn an_object_that_two_users_published_counts_for_both() {
    for second in [Shared::put, Shared::copy_in] {
        let (shared, blob) = (Shared::begin(), Blob::of("from both"));
        let gate = shared.server.hold("HEAD", &blob.hex);
        shared.server.fail("PUT", &blob.hex, Fault::Status(413));
        shared.put(ALICE, &blob);
        gate.await_arrivals(1);
        // Not a question to the remote, since the object is here.
        second(&shared, BOB, &blob);
        gate.open();
        shared.await_lost_uploads(1);
        [BOB, ALICE, ROOT].into_iter().for_each(|uid| shared.assert_one_push_fails(uid));
    }
}

#[test]
#[ignore = "needs root"]
fn a_push_succeeds_while_another_users_upload_is_stalled() {
    let (shared, [stalled, quick]) = (Shared::begin(), ["stalled", "quick"].map(Blob::of));
    let gate = shared.server.hold("PUT", &stalled.hex);
    shared.put(BOB, &stalled);
    let mut waiting = shared.start(BOB, "push");
    gate.await_arrivals(1);
    shared.put(ALICE, &quick);
    shared.run(ALICE, "push").ok();
    assert!(shared.is_uploaded(&quick) && waiting.is_running());
    assert_eq!(shared.server.count("PUT", &stalled.hex), 1, "it waited for the stall to time out");
    gate.open();
    waiting.wait().ok();
    assert!(shared.is_uploaded(&stalled));
}

#[test]
#[ignore = "needs root"]
fn a_users_queue_entries_keep_to_the_limit() {
    let shared = Shared::begin_after(
        "mkdir files; for n in $(seq 200); do echo $n > files/$n; done
        digestfs put --pin files files; digestfs config max-size 1700K",
    );
    shared.server.fail("", "", Fault::Status(403));
    shared.host.shell(&format!("cp -r home/{OWNER}/files .; chmod -R a+rX files")).ok();
    shared.run(ALICE, "put ../../files/*").exits(2).says("max-size");
    assert!(shared.store.status()["usage_bytes"].as_u64().unwrap() <= 1700 << 10);
}

#[test]
#[ignore = "needs root"]
fn a_users_pushes_take_turns_and_end_with_the_daemon() {
    let (shared, blob) = (Shared::begin(), Blob::of("stalled"));
    let gate = shared.server.hold("PUT", &blob.hex);
    shared.put(ALICE, &blob);
    gate.await_arrivals(1);
    let pushes = [(); 60].map(|()| shared.start(ALICE, "push"));
    let syscall = |push: &Process| std::fs::read_to_string(format!("/proc/{}/syscall", push.pid()));
    let is_waiting = |push| syscall(push).unwrap().starts_with(&format!("{} ", libc::SYS_ioctl));
    eventually("all wait", || pushes.iter().all(is_waiting));
    let worker = crate::support::Relative::children_of(shared.daemon.pid()).remove(0);
    let threads = std::fs::read_dir(worker.proc("task")).unwrap().count();
    assert!(threads < 100, "{threads} threads");
    shared.daemon.signal(rustix::process::Signal::KILL);
    pushes.into_iter().for_each(|mut push| drop(push.wait().exits(2).says("mount it again")));
}
