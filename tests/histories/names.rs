//! Histories of a few refs, while a racing clock keeps them expiring, loading and refreshing.

use std::fs;
use std::io;
use std::os::unix::fs::symlink;
use std::sync::Mutex;
use std::time::Duration;

use fastrand::Rng;

use super::history::{History, now};
use super::model::NameStep::{self, *};
use super::model::{ABSENT, Name, PRESENT, REMOTE_VALUE, Test, Value};
use super::objects::unexpected;
use super::remote::SlowRemote;
use crate::support::{Blob, Mount, Sandbox};

const NAMES: [&str; 2] = ["first", "second"];
const VALUES: usize = 12;
/// Longer than a ref lives, than a removal is remembered, and than a loaded name stays fresh.
const LEAP: Duration = Duration::from_secs(100);

/// The objects that names point at. They are never evicted.
struct Targets(Vec<Blob>);

impl Targets {
    fn value_of(&self, text: &str) -> Value {
        let is_named = |blob: &Blob| text.trim_end().ends_with(&blob.hex);
        self.0.iter().position(is_named).unwrap_or_else(|| panic!("nobody wrote {text}"))
    }

    fn use_mount(&self, mount: &Mount, name: &str, client: usize, rng: &mut Rng) -> NameStep {
        let (link, value) = (mount.path("refs").join(name), rng.usize(1..VALUES));
        let target = format!("../by-digest/{}", self.0[value].hex);
        let saw = |text: &str| Saw(Test::Is(Some(self.value_of(text))));
        let write = |condition| Write { condition, value, has_ttl: false };
        let outcome = match rng.u8(..10) {
            0 => symlink(target, link).map(|()| write(ABSENT)),
            1 => {
                let temporary = link.with_file_name(client.to_string());
                symlink(target, &temporary).and_then(|()| fs::rename(temporary, link)).unwrap();
                Ok(write(Test::Always))
            }
            2 | 3 => fs::remove_file(link).map(|()| Remove),
            4 | 5 => fs::read_link(link).map(|target| saw(target.to_str().unwrap())),
            _ => fs::read(link).map(|bytes| saw(&Blob::of(bytes).hex)),
        };
        outcome.unwrap_or_else(|error| match error.kind() {
            io::ErrorKind::NotFound => Saw(ABSENT),
            io::ErrorKind::AlreadyExists => Saw(PRESENT),
            _ => panic!("{error} for {name}"),
        })
    }

    /// `guess` is a value that the name had lately, so that conditions are often met.
    fn run_command(&self, sandbox: &Sandbox, name: &str, guess: Value, rng: &mut Rng) -> NameStep {
        let (value, has_ttl) = (rng.usize(1..VALUES), rng.u8(..4) == 0);
        let (verb, condition, flags): (_, _, &[&str]) = match rng.u8(..7) {
            0 => ("get", Test::Always, &[]),
            1 => ("rm", Test::Always, &[]),
            2 => ("set", Test::Always, &[]),
            3 | 4 => ("set", ABSENT, &["--if-absent"]),
            _ => ("set", Test::Is(Some(guess)), &["--if", &self.0[guess].hex]),
        };
        let mut arguments = vec!["ref", verb, name];
        if verb == "set" {
            arguments.push(&self.0[value].hex);
            arguments.extend(flags.iter().chain(["--ttl", "90s"].iter().filter(|_| has_ttl)));
        }
        let outcome = sandbox.run(&arguments);
        match (verb, outcome.code, condition) {
            ("get", 0, _) => Saw(Test::Is(Some(self.value_of(&outcome.stdout)))),
            ("rm", 0, _) => Remove,
            ("get" | "rm", 1, _) => Saw(ABSENT),
            ("set", 0, _) => Write { condition, value, has_ttl },
            ("set", 1, Test::Is(expected)) => Saw(Test::IsNot(expected)),
            _ => unexpected(&arguments, &outcome),
        }
    }
}

/// What another host that set these names would leave on a remote.
fn entries_of_another_host(sandbox: &Sandbox, target: &Blob) -> Vec<(String, Vec<u8>)> {
    let (host, directory) = (sandbox.with_store("other"), sandbox.path("shared"));
    fs::create_dir(&directory).unwrap();
    host.configure("remote", &format!("file://{}", directory.display()));
    host.put(target);
    NAMES.iter().for_each(|name| drop(host.run(&["ref", "set", name, &target.hex]).ok()));
    host.run(&["push"]).ok();
    let shards = fs::read_dir(directory.join("ac")).unwrap();
    let files = shards.flat_map(|shard| fs::read_dir(shard.unwrap().path()).unwrap());
    let entry = |file: fs::DirEntry| {
        (format!("/ac/{}", file.file_name().display()), fs::read(file.path()).unwrap())
    };
    files.map(|file| entry(file.unwrap())).collect()
}

fn round<const HAS_REMOTE: bool>(seed: u64) -> usize {
    let test = Sandbox::begin();
    let (sandbox, failpoints) = test.steered();
    let targets = Targets((0..VALUES).map(|value| Blob::of(value.to_string())).collect());
    targets.0.iter().for_each(|blob| sandbox.put(blob));
    let remote = SlowRemote::serving(entries_of_another_host(&test, &targets.0[REMOTE_VALUE]));
    if HAS_REMOTE {
        sandbox.configure("upload", "false");
        sandbox.configure("remote", &remote.url());
    }
    let mounts = [sandbox.mount(&[]), sandbox.mount(&[])];
    let (histories, ahead) = (NAMES.map(|_| History::of(&[])), Mutex::new(Duration::ZERO));
    let guesses = NAMES.map(|_| Mutex::new(REMOTE_VALUE));

    super::run_clients(seed, 250, &mounts, |client, rng| {
        if rng.u8(..4) == 0 {
            let mut ahead = ahead.lock().unwrap();
            *ahead += LEAP;
            failpoints.set_clock_ahead(*ahead);
        }
        let (index, is_crashed) = (rng.usize(..NAMES.len()), rng.bool());
        let (mount, _calm) =
            (&mounts[usize::from(is_crashed)], is_crashed.then(super::without_crash));
        let (name, guess, start) = (NAMES[index], *guesses[index].lock().unwrap(), now());
        let step = match rng.u8(..6) {
            0 => targets.run_command(&sandbox, name, guess, rng),
            1 => targets.run_command(&sandbox.with_store(&mount.root), name, guess, rng),
            _ => targets.use_mount(mount, name, client, rng),
        };
        histories[index].add_since(start, step);
        if let Write { value, .. } | Saw(Test::Is(Some(value))) = step {
            *guesses[index].lock().unwrap() = value;
        }
    });

    let loaded = Saw(Test::Is(Some(REMOTE_VALUE)));
    let saw_a_load = histories.iter().flat_map(History::steps).any(|(.., step)| step == loaded);
    assert_eq!(saw_a_load, HAS_REMOTE);
    histories.iter().zip(NAMES).map(|(history, name)| history.check::<Name<HAS_REMOTE>>(name)).sum()
}

#[test]
fn local_names_are_linearizable() {
    super::rounds("local names", round::<false>);
}

#[test]
fn names_that_load_from_a_remote_are_linearizable() {
    super::rounds("names with a remote", round::<true>);
}
