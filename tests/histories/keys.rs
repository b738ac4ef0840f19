//! Histories of one save and one tool's key in nested scopes, with removals and purges.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use porcupine_rs::Model;

use super::history::{History, Time, now};
use super::objects::unexpected;
use crate::support::Sandbox;

/// Each with the scopes that it reads, the nearest first.
const SCOPES: [(&str, &[usize]); 4] =
    [("/", &[0]), ("app", &[1, 0]), ("app/pr-7", &[2, 1, 0]), ("app/pr-8", &[3, 1, 0])];

/// One key in one scope.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Key {
    Absent,
    /// It hides the scopes above.
    Removed,
    Is(usize),
}

#[derive(Clone, Copy, Debug)]
enum Step {
    Becomes(Key),
    Purge,
    Saw(Key),
    Missed,
}

impl Model for Key {
    type State = Self;
    type Op = Step;
    type Metadata = ();

    fn init() -> Self {
        Self::Absent
    }

    fn step(&state: &Self, step: &Step) -> (bool, Self) {
        match (*step, state) {
            (Step::Becomes(new), _) => (true, new),
            (Step::Purge, Self::Is(_)) => (true, Self::Absent),
            (Step::Purge, _) => (true, state),
            (Step::Saw(seen), _) => (seen == state, state),
            (Step::Missed, _) => (!matches!(state, Self::Is(_)), state),
        }
    }
}

/// A value says in which scope it was written. A read has passed each nearer one.
fn add_read(histories: &[History<Step>], start: Time, scope: usize, text: &str) {
    let Ok(value) = text.parse::<usize>() else {
        assert_eq!(text, "");
        return histories[scope].add_since(start, Step::Missed);
    };
    let (reads, origin) = (SCOPES[scope].1, value % SCOPES.len());
    let place =
        reads.iter().position(|&it| it == origin).expect("a value has flowed up or sideways");
    reads[..place]
        .iter()
        .for_each(|&nearer| histories[nearer].add_since(start, Step::Saw(Key::Absent)));
    histories[origin].add_since(start, Step::Saw(Key::Is(value)));
}

fn round<const IS_SAVE: bool>(seed: u64) -> usize {
    let sandbox = Sandbox::begin();
    sandbox.configure("sync", "false");
    let (mounts, server) = ([sandbox.mount(&[]), sandbox.mount(&[])], sandbox.serve(&[]));
    let tools = SCOPES.map(|(scope, _)| server.with_token(&sandbox.token(&["--scope", scope])));
    let (histories, writes) = (SCOPES.map(|_| History::of(&[])), AtomicUsize::new(0));
    let space = if IS_SAVE { "saves" } else { "tool" };

    super::run_clients(seed, 60, &mounts, |_, rng| {
        let (scope, way) = (rng.usize(..SCOPES.len()), rng.usize(..3));
        let _calm = (way == 1).then(super::without_crash);
        let host = mounts.get(way).map_or(sandbox.clone(), |mount| sandbox.with_store(&mount.root));
        let (host, file) =
            (host.with_variable("DIGESTFS_SCOPE", SCOPES[scope].0), sandbox.fresh_path("file"));
        let (path, start) = (file.to_str().unwrap(), now());
        let record = |step| histories[scope].add_since(start, step);
        match rng.u8(..12) {
            0..3 => {
                let value = writes.fetch_add(1, Relaxed) * SCOPES.len() + scope;
                if IS_SAVE {
                    sandbox.write(&file, value.to_string());
                    host.run(&["save", "key", path]).ok();
                } else {
                    tools[scope].put("/keys/tool/key", value.to_string()).is(200);
                }
                record(Step::Becomes(Key::Is(value)));
            }
            3 => match host.run(&["key", "rm", "key", "--space", space]) {
                outcome if outcome.code == 0 => record(Step::Becomes(Key::Removed)),
                outcome if outcome.code == 1 => record(Step::Missed),
                outcome => unexpected(&["key", "rm"], &outcome),
            },
            4 | 5 => {
                host.run(&["key", "rm", "--all", "--space", space]).ok();
                record(Step::Purge);
            }
            _ if IS_SAVE => {
                host.run(&["restore", "key", path, "--allow-miss"]).ok();
                add_read(
                    &histories,
                    start,
                    scope,
                    &std::fs::read_to_string(file).unwrap_or_default(),
                );
            }
            _ => {
                let body = tools[scope].get("/keys/tool/key").unwrap_or_default();
                add_read(&histories, start, scope, &String::from_utf8(body).unwrap());
            }
        }
    });

    let has_passed = |(.., step): &(Time, Time, Step)| matches!(step, Step::Saw(Key::Absent));
    assert!(
        histories.iter().flat_map(History::steps).any(|it| has_passed(&it)),
        "no read went upward"
    );
    histories.iter().zip(SCOPES).map(|(history, (scope, _))| history.check::<Key>(scope)).sum()
}

#[test]
fn saves_in_scopes_are_linearizable() {
    super::rounds("saves", round::<true>);
}

#[test]
fn tools_keys_in_scopes_are_linearizable() {
    super::rounds("tools' keys", round::<false>);
}
