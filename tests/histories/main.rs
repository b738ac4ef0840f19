//! Concurrent operations of two mounts and many commands, checked for linearizability. One mount
//! is reloaded all the while, and the other's worker is killed.
//!
//! `DIGESTFS_HISTORY_ROUNDS=50 cargo test --test histories -- --nocapture` is the long form, and
//! `DIGESTFS_SEED` picks other choices. The seed fixes each client's choices, not their interleaving.

#[path = "../support/mod.rs"]
mod support;

mod anomalies;
mod history;
mod model;
mod names;
mod objects;
mod remote;

use std::sync::{RwLock, RwLockReadGuard};
use std::time::Duration;

use fastrand::Rng;
use history::{Time, now};
use support::{Mount, variable};

const CLIENTS: usize = 6;

/// Runs `round`, which gives the number of steps that it checked, for each seed.
fn rounds(what: &str, round: impl Fn(u64) -> usize) {
    let seeds =
        (variable("DIGESTFS_SEED", 1)..).take(variable("DIGESTFS_HISTORY_ROUNDS", 1) as usize);
    let steps: usize = seeds.inspect(|seed| println!("seed {seed}")).map(round).sum();
    println!("{what}: {steps} steps are linearizable");
}

static CRASHING: RwLock<()> = RwLock::new(());

/// Keeps crashes away from a step, since a history has no place for an unknown outcome. Files that are
/// open do live through them.
fn without_crash() -> RwLockReadGuard<'static, ()> {
    CRASHING.read().unwrap()
}

/// Has all clients, each known by its number, take `turns` turns at the same time. Gives the times of the
/// reloads.
fn run_clients(
    seed: u64,
    turns: usize,
    [reloaded, crashed]: &[Mount; 2],
    turn: impl Fn(usize, &mut Rng) + Sync,
) -> Vec<(Time, Time)> {
    let mut rng = Rng::with_seed(seed);
    std::thread::scope(|scope| {
        let clients = Vec::from_iter((0..CLIENTS).map(|client| {
            let (turn, mut rng) = (&turn, rng.fork());
            scope.spawn(move || (0..turns).for_each(|_| turn(client, &mut rng)))
        }));
        let mut reloads = Vec::new();
        while !clients.iter().all(|client| client.is_finished()) {
            let began = now();
            reloaded.reload().ok();
            reloads.push((began, now()));
            std::thread::sleep(Duration::from_millis(rng.u64(..200)));
            let _crashing = CRASHING.write().unwrap();
            crashed.crash();
        }
        println!("{} reloads and as many crashes", reloads.len());
        reloads
    })
}
