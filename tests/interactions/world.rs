//! One store with a mount, a remote, a follower of its events, and a clock that all of them obey.

use std::fs::File;
use std::io;
use std::thread;
use std::time::{Duration, Instant};

use serde_json::Value;

use super::books::{Verdict, balance, same, story_of};
use super::entries::Entry;
use crate::servers::HttpCache;
use crate::support::{
    Blob, Failpoints, KIB, Mount, Outcome, Pause, Process, Sandbox, Test, eventually,
};

pub const REF: Entry = Entry::Ref("name");
pub const ACTION: Entry = Entry::Action("key");
/// The store's limit is 1 MiB, so two of these do not fit.
pub const LARGE: usize = 600 * KIB;
pub const EMPTY_THE_CACHE: &[&str] = &["gc", "--max-size", "0"];

pub struct World {
    pub mount: Mount,
    pub server: HttpCache,
    /// Steers the mount, and commands that are not held.
    pub failpoints: Failpoints,
    sandbox: Sandbox,
    follower: Process,
    /// Each held command has failpoints of its own, so that no background thread takes its pause.
    held_seams: Vec<Failpoints>,
    ahead: Duration,
    _test: Test,
}

impl std::ops::Deref for World {
    type Target = Sandbox;

    fn deref(&self) -> &Sandbox {
        &self.sandbox
    }
}

/// A command that waits at a failpoint.
pub struct Held(Process, Pause);

impl Held {
    pub fn finish(mut self) -> Outcome {
        self.1.resume();
        self.0.wait()
    }
}

pub fn values() -> [Blob; 3] {
    ["first", "second", "third"].map(Blob::of)
}

pub fn large(seed: u64) -> Blob {
    Blob::seeded(seed, LARGE)
}

impl World {
    pub fn new(has_background: bool) -> Self {
        let _test = Sandbox::begin();
        let (sandbox, failpoints) = _test.steered();
        failpoints.set_background(has_background);
        sandbox.configure("max-size", "1M");
        Self {
            mount: sandbox.mount(&["--bazel"]),
            server: HttpCache::start(),
            follower: sandbox.start(&["events", "--follow", "--json"]),
            held_seams: Vec::new(),
            ahead: Duration::ZERO,
            failpoints,
            sandbox,
            _test,
        }
    }

    /// Makes the server the store's remote. Nothing is uploaded to it, unless a test asks for that.
    pub fn connect(&mut self) {
        self.configure("upload", "false");
        self.configure("remote", &self.server.url());
        // A running mount would take a moment to notice.
        let mount = self.sandbox.mount(&["--bazel"]);
        std::mem::replace(&mut self.mount, mount).unmount();
    }

    pub fn offer(&self, blob: &Blob) {
        self.server.insert(&format!("/cas/{}", blob.hex), &*blob.bytes);
    }

    pub fn advance(&mut self, by: Duration) {
        self.ahead += by;
        self.held_seams
            .iter()
            .chain([&self.failpoints])
            .for_each(|s| s.set_clock_ahead(self.ahead));
    }

    /// Makes whatever happens next plainly later than what has happened.
    pub fn tick(&mut self) {
        self.advance(Duration::from_secs(10));
    }

    /// Runs a command up to the failpoint `point`.
    #[track_caller]
    pub fn hold(&mut self, point: &str, arguments: &[&str]) -> Held {
        let (sandbox, failpoints) = self._test.steered();
        failpoints.set_clock_ahead(self.ahead);
        let (pause, mut process) = (failpoints.pause(point), sandbox.start(arguments));
        self.held_seams.push(failpoints);
        eventually(point, || {
            assert!(process.is_running(), "it ended before {point}: {}", process.stderr_so_far());
            pause.is_reached()
        });
        Held(process, pause)
    }

    /// Runs `operation` until the mount reaches `point`, then `meanwhile`, then the rest.
    pub fn hold_mount<T: Send>(
        &self,
        point: &str,
        operation: impl FnOnce() -> T + Send,
        meanwhile: impl FnOnce(),
    ) -> T {
        thread::scope(|scope| {
            let (pause, operation) = (self.failpoints.pause(point), scope.spawn(operation));
            pause.wait_until_reached();
            meanwhile();
            pause.resume();
            operation.join().unwrap()
        })
    }

    /// Stores `value`, and points [`REF`] at it.
    #[track_caller]
    pub fn set(&self, value: &Blob, flags: &[&str]) {
        self.put(value);
        self.run(&[&["ref", "set", "name", &value.hex], flags].concat()).ok();
    }

    #[track_caller]
    pub fn lease(&self, blob: &Blob) {
        self.run(&["pin", "lease", &blob.hex, "--ttl", "1h"]).ok();
    }

    #[track_caller]
    pub fn put_damaged(&self, blob: &Blob) {
        self.put(blob);
        self.damage(&blob.hex);
    }

    /// Takes a scratch file to [`LARGE`] bytes, and removes it.
    pub fn grow(&self) -> io::Result<()> {
        grow_in(&self.mount)
    }

    /// The check that ends every test: what the names hold, what happened to each object and
    /// whether it is served, and that the store's books balance.
    #[track_caller]
    pub fn check(&self, names: &[(Entry, Option<&Blob>)], stories: &[(&Blob, &str)]) {
        for (entry, value) in names {
            assert_eq!(entry.read(&self.mount), value.map(|value| value.hex.clone()), "{entry:?}");
        }
        for (blob, _) in stories.iter().filter(|(blob, _)| self.stores(blob)) {
            assert!(self.mount.serves(blob));
        }
        // The kernel reports the end of a file after its close has returned.
        let deadline = Instant::now() + Duration::from_secs(20);
        while let Err(complaint) = self.audit(stories) {
            assert!(Instant::now() < deadline, "{complaint}");
            thread::sleep(Duration::from_millis(50));
        }
        self.run(&["verify"]).ok();
    }

    fn audit(&self, stories: &[(&Blob, &str)]) -> Verdict {
        let events = self.events();
        for (blob, story) in stories {
            same(&blob.hex, &*story_of(&events, &blob.hex), *story)?;
        }
        balance(self, &events)?;
        let followed = self.follower.stdout_so_far();
        let followed = followed.lines().flat_map(serde_json::from_str::<Value>).collect();
        same("the events that were followed", followed, events)
    }
}

pub fn grow_in(mount: &Mount) -> io::Result<()> {
    let path = mount.path("staging/growing");
    let grown = File::create(&path)?.set_len(LARGE as u64);
    std::fs::remove_file(path).and(grown)
}
