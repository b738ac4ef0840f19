//! Histories of a few digests that do not all fit, half of which the remote has.

use std::fs::{self, File};
use std::io::{self, Read};
use std::time::Duration;

use fastrand::Rng;
use serde_json::Value;

use super::history::{History, Time, now, time_of};
use super::model::Object;
use super::model::ObjectStep::{self, *};
use super::remote::SlowRemote;
use crate::support::{Blob, KIB, Mount, Outcome, Sandbox, eventually};

const SIZES: [usize; 6] = [40 * KIB, 80 * KIB, 120 * KIB, 200 * KIB, 260 * KIB, 300 * KIB];
const LIMIT: &str = "900K";

struct Key {
    blob: Blob,
    is_on_remote: bool,
    /// Mounts remember a removal and then fetch nothing, so one key is only read and evicted.
    is_only_read: bool,
    history: History<ObjectStep>,
}

impl Key {
    fn remote_path(&self) -> String {
        format!("/cas/{}", self.blob.hex)
    }

    /// An operation that found no room, or found the object busy, must have changed nothing.
    fn use_mount(&self, mount: &Mount, is_crashed: bool, client: usize, rng: &mut Rng) {
        let calm = is_crashed.then(super::without_crash);
        let (blob, object, start) = (&self.blob, mount.object(&self.blob), now());
        let record = |step| self.history.add_since(start, step);
        let choice = rng.u8(if self.is_only_read { 4 } else { 0 }..10);
        let outcome = match choice {
            0 | 1 => mount.publish(blob).map(|()| record(Publish)),
            2 => {
                let scratch = mount.path(format!("staging/{client}"));
                let renamed =
                    fs::write(&scratch, &blob.bytes).and_then(|()| fs::rename(&scratch, object));
                renamed.map(|()| record(Publish)).inspect_err(|_| drop(fs::remove_file(scratch)))
            }
            3 => fs::remove_file(object).map(|()| record(Unlink)),
            _ => File::open(object).map(|mut file| {
                record(Protect);
                let mut bytes = Vec::new();
                file.read_to_end(&mut bytes).unwrap();
                assert!(bytes == blob.bytes, "wrong bytes for {}", blob.hex);
                drop(calm);
                std::thread::sleep(Duration::from_micros(rng.u64(..3000)));
                // A crash that is due comes first.
                let _calm = is_crashed.then(super::without_crash);
                self.history.add_now(Release);
                drop(file);
            }),
        };
        match outcome.as_ref().map_err(io::Error::raw_os_error) {
            Ok(()) | Err(Some(libc::ENOSPC | libc::EBUSY)) => {}
            Err(Some(libc::ENOENT)) => record(Saw(false)),
            Err(_) => panic!("choice {choice} gave {outcome:?} for {}", blob.hex),
        }
    }

    fn run_command(&self, sandbox: &Sandbox, client: usize, rng: &mut Rng) {
        let (hex, pin, start) = (&*self.blob.hex, &*client.to_string(), now());
        let record = |step| self.history.add_since(start, step);
        let span = "date +%s%N; sleep 0.01; date +%s%N";
        let arguments: &[&str] = match rng.u8(if self.is_only_read { 3 } else { 0 }..9) {
            0 | 1 => &["put", hex],
            2 => &["rm", hex],
            3 => &["has", "--local", hex],
            4 => &["get", hex],
            5 => &["hold", hex, "--", "sh", "-c", span],
            6 => &["pin", pin, hex],
            7 => &["fetch", hex],
            _ => &["gc", "--max-size", "300K"],
        };
        let outcome = sandbox.run(arguments);
        match (arguments[0], outcome.code) {
            ("put", 0) => record(Publish),
            ("get", 0) if outcome.bytes == self.blob.bytes => record(Saw(true)),
            ("has" | "fetch", 0) => record(Saw(true)),
            ("rm", 0) => record(Remove),
            ("hold", 0) => {
                let times = Vec::from_iter(outcome.stdout.lines().map(|t| t.parse().unwrap()));
                self.history.add(start, times[0], Protect);
                self.history.add(times[1], times[1], Release);
            }
            ("pin", 0) => {
                record(Protect);
                std::thread::sleep(Duration::from_millis(10));
                self.history.add_now(Release);
                sandbox.run(&["unpin", pin]).ok();
            }
            ("gc", 0) => {}
            ("rm", 1) if outcome.stderr.contains("is busy") => {}
            ("has" | "rm", 1) => record(Saw(false)),
            ("get" | "hold" | "pin" | "fetch", 1) if !self.is_on_remote => record(Saw(false)),
            (_, 2) if outcome.stderr.contains("nothing more can be evicted") => {}
            _ => unexpected(arguments, &outcome),
        }
    }

    /// Adds what no client saw. An event is stamped just after its change, under the same lock, and
    /// to the millisecond. So the change lies between the digest's previous stamp and its own.
    fn add_unseen(
        &self,
        events: &[Value],
        remote: &SlowRemote,
        reloads: &[(Time, Time)],
        mut previous: Time,
    ) {
        let downloads = remote.downloads(&self.remote_path());
        // A reload may abandon a download, which then holds nothing, while the remote goes on sending.
        let is_undisturbed =
            |it: &&(Time, Time)| reloads.iter().all(|&(from, to)| to < it.0 || it.1 < from);
        for &(from, to) in downloads.iter().filter(is_undisturbed) {
            self.history.add(from, from, DownloadBegins);
            self.history.add(to, to, DownloadEnds);
        }
        let mut is_present = false;
        for event in events.iter().filter(|event| event["digest"] == self.blob.hex) {
            let stamp = time_of(humantime::parse_rfc3339(event["time"].as_str().unwrap()).unwrap());
            let (latest, is_arrival) = (stamp + 1_000_000, event["event"] != "removed");
            assert_ne!(is_arrival, is_present, "an event is out of order, or missing: {event}");
            if event["event"] == "fetched" {
                let ends = downloads.iter().map(|&(_, end)| end).filter(|&end| end < latest);
                self.history.add(ends.max().expect("no download").max(previous), latest, Fetched);
            } else if !is_arrival && event["cause"] != "request" {
                self.history.add(previous, latest, Remove);
            }
            (previous, is_present) = (stamp, is_arrival);
        }
    }
}

pub fn unexpected(arguments: &[&str], outcome: &Outcome) -> ! {
    panic!("{arguments:?} ended with {}: {}", outcome.code, outcome.stderr)
}

fn round(seed: u64) -> usize {
    let sandbox = Sandbox::begin();
    let keys = Vec::from_iter(SIZES.iter().enumerate().map(|(index, &size)| Key {
        blob: Blob::seeded(index as u64, size),
        is_on_remote: index % 2 == 1,
        is_only_read: index == 3,
        history: History::of(&[]),
    }));
    let on_remote = keys.iter().filter(|key| key.is_on_remote);
    let remote =
        SlowRemote::serving(on_remote.map(|key| (key.remote_path(), key.blob.bytes.clone())));
    for (key, value) in [("max-size", LIMIT), ("upload", "false"), ("remote", &remote.url())] {
        sandbox.configure(key, value);
    }
    keys.iter().for_each(|key| drop(sandbox.write(&key.blob.hex, &key.blob.bytes)));
    let follower = sandbox.start(&["events", "--json", "--follow"]);
    // A crash in the middle of an eviction may lose its event.
    let (without_background, failpoints) = sandbox.steered();
    failpoints.set_background(false);
    let (mounts, start) = ([sandbox.mount(&[]), without_background.mount(&[])], now());

    let commands: &Sandbox = &sandbox;
    let reloads = super::run_clients(seed, 400, &mounts, |client, rng| {
        let key = &keys[rng.usize(..keys.len())];
        match rng.usize(..9) {
            0 | 1 => key.run_command(commands, client, rng),
            choice => key.use_mount(&mounts[choice % 2], choice % 2 == 1, client, rng),
        }
    });
    mounts.into_iter().for_each(Mount::unmount);

    let status = sandbox.status();
    let (removed, fetched) = (&status["removed"], &status["fetched"]);
    let counts = [&removed["max-size"], &removed["request"], fetched, &status["published"]];
    let counts = counts.map(|count| count.as_u64().unwrap() as usize);
    println!("evicted, removed, fetched and published: {counts:?}");
    assert!(!counts.contains(&0), "the round was too tame to show anything");
    let of_objects = |line: &&str| line.ends_with('\n') && !line.contains(r#""moved""#);
    let logged = || follower.stdout_so_far().split_inclusive('\n').filter(of_objects).count();
    // A write that finds no room leaves a part of the bytes, which is rejected.
    let counted = counts.iter().sum::<usize>() + status["rejected"].as_u64().unwrap() as usize;
    eventually("the events match the counters", || logged() == counted);
    let log = follower.stdout_so_far();
    let events = Vec::from_iter(
        log.split_inclusive('\n')
            .filter(of_objects)
            .map(|line| serde_json::from_str(line).unwrap()),
    );
    let check = |key: &Key| {
        key.add_unseen(&events, &remote, &reloads, start);
        key.history.add_now(Saw(sandbox.stores(&key.blob)));
        key.history.check::<Object>(&key.blob.hex)
    };
    keys.iter().map(check).sum()
}

#[test]
fn objects_are_linearizable() {
    super::rounds("objects", round);
}
