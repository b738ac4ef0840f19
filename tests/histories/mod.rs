//! Concurrent operations of two mounts and many commands, checked for linearizability. One mount
//! is reloaded all the while, and the other's worker is killed.
//!
//! `DIGESTFS_HISTORY_ROUNDS=50 cargo test histories:: -- --nocapture` is the long form, and
//! `DIGESTFS_SEED` picks other choices. The seed fixes each client's choices, not their interleaving.

mod anomalies;
mod history;
mod keys;
mod model;
mod names;
mod objects;
mod remote;
mod trees;

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError, RwLock, RwLockReadGuard};
use std::time::Duration;

use crate::support::{Mount, variable};
use fastrand::Rng;
use history::{Time, now};

const CLIENTS: usize = 6;

/// Runs `round`, which gives the number of steps that it checked, for each seed.
fn rounds(what: &str, round: impl Fn(u64) -> usize) {
    // They share `CRASHING`.
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    CRASHING.clear_poison();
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
    let (mut rng, taken) = (Rng::with_seed(seed), AtomicUsize::new(0));
    let turn = |client, rng: &mut Rng| {
        turn(client, rng);
        taken.fetch_add(1, Relaxed);
    };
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
            // A worker that is killed before it has done anything would count as one that cannot start.
            let due =
                (taken.load(Relaxed) + turns * CLIENTS / rng.usize(8..24)).min(turns * CLIENTS);
            while taken.load(Relaxed) < due && !clients.iter().all(|client| client.is_finished()) {
                std::thread::sleep(Duration::from_millis(5));
            }
            let _crashing = CRASHING.write().unwrap();
            crashed.crash();
        }
        println!("{} reloads and as many crashes", reloads.len());
        reloads
    })
}
